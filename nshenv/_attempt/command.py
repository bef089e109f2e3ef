"""Running a command as an attempt, as `nshenv run` does. It must find out which Python runs the user's code."""

import os
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from .._model.document import Document, edited, merged, value_at
from .._model.markers import Scope
from .._observer.log import WAIT_FOR_VERDICT
from .._observer.variables import for_watch, unwatched
from .._probes.interpreter import KnownPython
from .._secrets.redaction import redact_arguments
from .._sections.capture import capture_document
from .._sections.table import FIELDS
from .._system import environ
from .._system.errors import NshenvError, harmless_writes
from .._system.folders import is_site_folder
from .._system.foreground import collecting_signals, run_as_a_shell_would, status_if_not_runnable
from .._system.inherited import Inherited, variables_for
from .._system.text import encodable, printable
from .._system.time_limit import deadline_in, or_warning
from .._watch.processes import Process, Role, checkout_of, expected_process, files_named_by, is_helper
from .._watch.report import Ending, WatchedCommand, project_of, started
from .attempt import TOO_LATE, Attempt
from .drift import EVERY_KIND, KNOWN_WITHOUT_PYTHON
from .options import Options
from .ranks import find_ranks

_DEFAULT_FOLDER = Path("runs")
_MISMATCH = 1
_MOST_INTERPRETERS = 20


def _new_run_dir() -> Path:
    """Make `runs/<time>`, with a number after it if another run began within the same second."""
    stem = time.strftime("%Y%m%d-%H%M%S")
    folder = _DEFAULT_FOLDER / stem
    number = 1
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if _DEFAULT_FOLDER.is_dir():
                number += 1
                folder = _DEFAULT_FOLDER / f"{stem}-{number}"
                continue
        except OSError:
            pass  # Writing the record will say why.
        return folder


def _environment_key(python: str, path: Sequence[object], host: str, variables: dict[str, str]) -> object:
    """Return what tells one environment from another, or from itself after an install."""
    entries = tuple(map(str, path))
    sites = [entry for entry in entries if is_site_folder(entry) and os.path.isdir(entry)]
    install_times = tuple(os.stat(site).st_mtime_ns for site in sites)
    return python, entries, install_times, host, variables.get("CUDA_VISIBLE_DEVICES")


def _with_command_of(document: Document, process: Process) -> Document:
    values = {"argv": redact_arguments(process.argv), "cwd": process.cwd}
    return edited(document, encodable(values), now_known=values)


def _with_seed_unknown(document: Document) -> Document:
    """Return a record that does not call the seed absent, since the program may yet set one."""
    unset = [name for name in ("seed", "seed_workers") if document.get(name) is None]
    return edited(document, {}, not_recorded=unset)


def _capture_before(attempt: Attempt, argv: list[str], expected: Process | None) -> Document:
    """Return the first record, which describes an interpreter only if the command names one."""
    found: dict[str, Any] = {"git_root": checkout_of(argv), "skip": ["argv"]}
    if attempt.options.lock and not attempt.options.capture.get("inputs"):
        found |= attempt.options.lock.capture_options()
    if expected:
        return _with_command_of(attempt.capture(**found, python=expected.python), expected)
    found["skip"] += [*FIELDS.top_names(Scope.INTERPRETER), "hardware.cuda"]
    return attempt.capture(**found)


class _Supervisor:
    """Describes and judges the Pythons that a command starts.

    It decides once: before the command starts if that names its Python, and otherwise while the first Python
    program waits to run its first line. What it finds later stops nothing, and fails the command at its end.
    """

    def __init__(
        self, attempt: Attempt, command: WatchedCommand, first: Document, logs_in: Path, *, is_judged: bool
    ) -> None:
        """`first` is the record from before the command starts, and `is_judged` whether it has had its verdict."""
        self._attempt = attempt
        self._command = command
        self._first = first
        self._child: subprocess.Popen[bytes] | None = None
        self._is_decided = is_judged
        self._judged = first if is_judged else None
        """The description of the interpreter that has had the verdict."""
        self._late_mismatch: NshenvError | None = None
        self._by_environment: dict[object, Document] = {}
        self._by_process: dict[int, Document] = {}
        if is_judged:
            python = str(first["python_executable"])
            key = _environment_key(python, first["python_path"] or (), os.uname().nodename, dict(os.environ))
            self._by_environment[key] = first
        is_gated = attempt.options.can_refuse and not is_judged
        self.watch = attempt.make_watch(command, logs_in=logs_in, is_gated=is_gated)
        self.watch.may_run = self._may_run
        attempt.describe = self._described

    def on_start(self, child: "subprocess.Popen[bytes]") -> None:
        self._child = child
        self.watch.start(child.pid, self._attempt.save_unpushed)

    # Describing

    def _capture(self, process: Process, names: Collection[str]) -> Document:
        """Return some fields as a process would have captured them at its start."""
        skip = [name for name in FIELDS.top if name not in names]
        if process.host != os.uname().nodename:
            skip += FIELDS.top_names(Scope.NODE)
        given: dict[str, Any] = {
            **self._attempt.options.capture,
            "inputs": None,
            "base_dir": self._attempt.folder,
        }
        with environ.replaced({**dict.fromkeys(os.environ), **process.variables}):
            return capture_document(**given, builds=True, python=process.python, skip=skip)

    def _capture_interpreter(self, process: Process) -> Document:
        return self._capture(process, FIELDS.top_names(Scope.INTERPRETER, Scope.NODE))

    def _described(self, document: Document, process: Process) -> Document:
        """Return a record with the interpreter, the variables and the arguments of a process."""
        if id(process) not in self._by_process:
            self._by_process[id(process)] = self._capture_interpreter(process)
        document = merged(
            document, self._by_process[id(process)], FIELDS.top_names(Scope.INTERPRETER, Scope.NODE)
        )
        was_captured = "schema_version" in self._first
        if not was_captured or process.variables != unwatched(os.environ):
            names = FIELDS.top_names(Scope.PROCESS)
            document = merged(document, self._capture(process, names), names)
        world_size = value_at(document, "launcher", "world_size") if document.get("launcher") else 1
        run = document["run"] | {"world_size": world_size}
        return edited(_with_command_of(document, process), {"run": run}, now_known=["run.world_size"])

    # Judging

    def _judge(self, process: Process, drift: Sequence[str]) -> NshenvError | None:
        document = self._described(self._first, process)
        document = started(document, self._command, process, document["run"]["world_size"])
        self._attempt.deadline = deadline_in(self._attempt.options.timeout)
        return self._attempt.judge([_with_seed_unknown(document)], drift=drift, variables=process.variables)

    def _note_late(self, process: Process, mismatch: NshenvError | None) -> None:
        if mismatch and not self._late_mismatch:
            self._late_mismatch = NshenvError(f"{mismatch}\nThe command started {process.python}. {TOO_LATE}")

    def _has_work_begun(self, process: Process) -> bool:
        """Return whether the first Python program, or something before it, may already be doing the job's work."""
        # Well before the process gives up, since the answer takes a while to reach another node.
        if not process.is_waiting or time.time() > process.started + WAIT_FOR_VERDICT * 0.75:
            return True
        # As in `python -c "import train; train.main()"`.
        if any(earlier.has_sources for earlier in self.watch.collector.processes.values()):
            return True
        return is_helper(process)

    def _decide(self, process: Process) -> None:
        """Judge the first Python program, and refuse the command if none of its work has begun."""
        try:
            mismatch = self._judge(process, EVERY_KIND)
            self._judged = self._by_process[id(process)]
            if mismatch and not self._has_work_begun(process):
                self._attempt.refuse(mismatch)
                if self._child:
                    self._child.terminate()
            else:
                self._note_late(process, mismatch)
        finally:
            if not self._attempt.refusal:
                self._is_decided = True
                self.watch.logs.open_gate()

    def _may_run(self, process: Process) -> bool:
        # A shell script may ask some other Python a question or two before it starts the run.
        if self._attempt.refusal or process.role < Role.SNIPPET:
            return not self._attempt.refusal
        path = process.python.description.path if isinstance(process.python, KnownPython) else ()
        host = process.host if process.is_first_rank else ""
        key = _environment_key(process.python, path, host, process.variables)
        has_room = len(self._by_environment) < _MOST_INTERPRETERS
        is_new = key not in self._by_environment and process.is_first_rank and has_room
        if is_new:
            self._by_environment[key] = self._capture_interpreter(process)
        if key in self._by_environment:
            self._by_process[id(process)] = self._by_environment[key]

        is_run = process.role is Role.PROGRAM or process.argv[-1:] == self._command.argv[-1:]
        if is_run and not self._is_decided:
            self._decide(process)
        elif is_run and is_new and self._attempt.options.lock:
            # Earlier attempts describe only their main interpreter, so drift waits until ours is known.
            self._note_late(process, self._judge(process, drift=()))
        if is_run and is_new:
            self._attempt.save()
        return not self._attempt.refusal

    def late_mismatch(self) -> NshenvError | None:
        """Return why a command that ran to its end has failed all the same. Rank 0 answers for all ranks."""
        lock = self._attempt.options.lock
        main = self.watch.main_process()
        if lock and main and main.role >= Role.SNIPPET and self._attempt.run:
            interpreter = self._by_process.get(id(main))
            if interpreter is not None and interpreter is not self._judged:
                self._note_late(main, self._judge(main, drift=()))
                self._judged = interpreter
        if self._late_mismatch:
            return self._late_mismatch
        if lock and self._judged is None and self._attempt.writes:
            return NshenvError(
                f"{lock.name} was not checked, since no Python process of the command was observed"
            )
        drift = self._attempt.late_drift()
        return NshenvError(f"{drift}\n{TOO_LATE}") if drift else None


def _begin(argv: list[str], run_dir: Path | None, options: Options) -> tuple[Attempt, _Supervisor | None]:
    """Write the attempt's first record. A refused attempt gets no supervisor."""
    ranks = find_ranks()
    folder = run_dir or (_new_run_dir() if ranks.own == 0 else _DEFAULT_FOLDER)
    attempt = Attempt(options, folder, ranks, may_join=False)
    expected = expected_process(argv)
    needs_record = attempt.writes or options.can_refuse
    document = _capture_before(attempt, argv, expected) if needs_record else {}
    command = WatchedCommand(argv, os.getcwd(), project_of(document))
    document = started(document, command, expected, ranks.count if expected else None)

    is_judged = expected is not None and needs_record
    mismatch = None
    if is_judged:
        mismatch = attempt.judge([_with_seed_unknown(document)], variables=unwatched(os.environ))
    elif options.on_drift == "error":
        # The command's Python may never be observed.
        mismatch = attempt.judge([document], lock=False, drift=KNOWN_WITHOUT_PYTHON)
    if mismatch:
        attempt.refuse(mismatch)
    if attempt.writes:
        attempt.write(document, with_unpushed=False)
    if attempt.refusal:
        return attempt, None

    supervisor = _Supervisor(attempt, command, document, run_dir or _DEFAULT_FOLDER, is_judged=is_judged)
    if attempt.writes and not expected:
        for path in files_named_by(argv):
            supervisor.watch.usage.add_named(path, "argument")
    return attempt, supervisor


def _fail(mismatch: NshenvError, status: int = 0) -> int:
    """Say why a command fails, and return the status for that, unless it has failed with its own."""
    with harmless_writes():
        print("nshenv:", "\n".join(map(printable, str(mismatch).splitlines())), file=sys.stderr)
    return status or _MISMATCH


def run_command(argv: list[str], run_dir: Path | None, options: Options, inherited: Inherited) -> int:
    """Run a command under a watch, and return the status to exit with, which is -N for signal N."""
    status = status_if_not_runnable(argv[0])
    if status is not None:
        return status
    failure = "The command runs unwatched"
    begun = or_warning(failure, deadline_in(options.timeout), lambda: _begin(argv, run_dir, options))
    attempt, supervisor = begun or (None, None)
    refusal = attempt.refusal if attempt else options.unchecked_lock()
    if refusal:
        return _fail(refusal)

    variables = variables_for(argv[0])
    with collecting_signals(inherited) as relay:
        if attempt is None or supervisor is None:
            return run_as_a_shell_would(argv, relay, variables)
        watch = supervisor.watch
        if relay.listener.id:
            watch.setting.signal_listener = f"{os.getpid()} {relay.listener.id}"
        status = run_as_a_shell_would(argv, relay, variables | for_watch(watch.setting), supervisor.on_start)
        watch.finish(Ending(_MISMATCH if attempt.refusal else status))
        if attempt.refusal:
            return _fail(attempt.refusal)
        failure = "The completed record could not be compared"
        found = or_warning(failure, deadline_in(options.timeout), lambda: [supervisor.late_mismatch()])
    mismatch = found[0] if found else options.unchecked_lock()
    return _fail(mismatch, status) if mismatch else status

"""The attempt of a command, as `nshenv run` records it. It must find out which Python runs the user's code."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from packaging.utils import canonicalize_name

from .._code.saved_code import saved_or_warning
from .._model.document import Document, edited, merged, value_at
from .._model.markers import Scope
from .._observer.log import WAIT_FOR_VERDICT
from .._observer.variables import unwatched
from .._probes.interpreter import KnownPython
from .._secrets.redaction import redact_arguments
from .._sections.capture import capture_document
from .._sections.table import FIELDS
from .._system import environ
from .._system.arguments import paths_named_by
from .._system.errors import NshenvError, harmless_writes
from .._system.folders import is_site_folder
from .._system.text import encodable, printable
from .._system.time_limit import deadline_in
from .._watch.classify import Category, Use, Used
from .._watch.explain import explanation
from .._watch.launch import Watch, WatchedCommand
from .._watch.processes import Ending, Process, Role, expected_process, is_helper
from .._watch.report import project_of, started
from .attempt import TOO_LATE, Attempt
from .drift import EVERY_KIND, KNOWN_WITHOUT_PYTHON
from .options import Options
from .start import Redirect, Start

_MOST_INTERPRETERS = 20
_OF_INTERPRETER = FIELDS.top_names(Scope.INTERPRETER, Scope.NODE)
_OF_PROCESS = FIELDS.top_names(Scope.PROCESS)


def _environment_key(python: str, path: Sequence[object], host: str, variables: dict[str, str]) -> object:
    """Return what tells one environment from another, or from itself after an install."""
    entries = tuple(map(str, path))
    sites = [entry for entry in entries if is_site_folder(entry) and os.path.isdir(entry)]
    install_times = tuple(os.stat(site).st_mtime_ns for site in sites)
    return python, entries, install_times, host, variables.get("CUDA_VISIBLE_DEVICES")


def _with_command_of(document: Document, process: Process) -> Document:
    values = {"argv": redact_arguments(process.argv), "cwd": process.cwd}
    return edited(document, encodable(values), now_known=values)


def _as_if_not_begun(document: Document) -> Document:
    """Return a record that does not call absent what the program may yet set, such as its seed."""
    names = set(FIELDS.top_names(Scope.PROGRAM)).intersection(_OF_PROCESS)
    return edited(document, {}, not_recorded=[name for name in names if document.get(name) is None])


class CommandAttempt(Attempt):
    """Describes and judges the Pythons that a command starts.

    It decides once: before the command starts if that names its Python, and otherwise while the first Python
    program waits to run its first line. What it finds later stops nothing, and fails the command at its end.
    """

    watch: Watch

    def __init__(self, start: Start, options: Options) -> None:
        """Capture the attempt's first record, and judge it."""
        super().__init__(options, start.folder, start.ranks)
        self._start = start
        self._own_file = start.file
        self._kept = start.kept
        self._read_ahead = start.read
        self._child: subprocess.Popen[bytes] | None = None
        self._judged: Document | None = None
        """The description of the interpreter that has had the verdict."""
        self._late_mismatch: NshenvError | None = None
        self._by_environment: dict[object, Document] = {}
        self._by_process: dict[int, Document] = {}

        self._expected = expected = expected_process(start.argv)
        needs_record = self.writes or options.can_refuse
        first = self._capture_first(expected) if needs_record else {}
        self._command = WatchedCommand(start.argv, os.getcwd(), project_of(first))
        first = started(first, self._command, expected, start.ranks.size if expected else None, start.began)
        self.document = first
        self._is_decided = expected is not None and needs_record
        if self._is_decided:
            self.refuse(self.judge([_as_if_not_begun(first)], variables=unwatched(os.environ)))
            self._judged = first
            python = str(first["python_executable"])
            key = _environment_key(python, first["python_path"] or (), os.uname().nodename, dict(os.environ))
            self._by_environment[key] = first
        elif options.on_drift == "error":
            # The command's Python may never be observed.
            self.refuse(self.judge([first], lock=False, drift=KNOWN_WITHOUT_PYTHON))

    def begin(self) -> "CommandAttempt":
        """Write the first record and, unless the attempt is refused, make its watch."""
        start = self._start
        if self.writes:
            self.deadline = deadline_in(self.options.timeout) if start.logs else self.deadline
            self.write(self.document, with_unpushed=False)
        if self.refusal:
            return self
        watch = self.make_watch(self._command, start.logs_in, start.logs)
        watch.may_run = self._may_run
        if self.options.can_refuse and not self._is_decided:
            watch.logs.close_gate()
        watch.usage.everything = {} if self.options.explains else None
        watch.add_program(start.argv[0])
        if not watch.library and not self._expected:
            for path in filter(os.path.isfile, paths_named_by(start.argv, self._command.cwd)):
                watch.usage.add_named(path, Use.ARGUMENT)
        watch.standard_input = start.standard_input
        self._add_redirects(start.redirects)
        return self

    def _add_redirects(self, redirects: Iterable[Redirect]) -> None:
        for descriptor, path, info in redirects:
            with contextlib.suppress(OSError):
                is_input = self.watch.usage.add(Used.of(path, Use.OPEN, info)) is Category.INPUT
                if descriptor == 0 and is_input:
                    self.watch.redirected_file = path

    def on_start(self, child: "subprocess.Popen[bytes]") -> None:
        self._child = child
        self.watch.start(self._save_unpushed)

    def end(self, status: int) -> None:
        """Complete the record of a command that has ended."""
        self.watch.finish(Ending(status), lambda: self._add_redirects(self._start.redirects_read_further()))
        if self.options.explains and self.writes and not self.refusal:
            with harmless_writes():
                print(*map(printable, explanation(self.watch)), sep="\n", file=sys.stderr)

    def _save_unpushed(self) -> None:
        """Commits cannot change, so the command need not wait for this."""
        if self.run and self._limits:
            deadline = deadline_in(self.options.timeout)
            self.run.save_code(saved_or_warning(self.document, self._limits, deadline))

    def save(self) -> None:
        was_cleared = self.run is not None and not self.run.file.exists()
        super().save()
        if was_cleared:
            self._save_unpushed()

    # Describing

    def _capture_first(self, expected: Process | None) -> Document:
        """Return the first record, which describes an interpreter only if the command names one."""
        found: dict[str, Any] = {"git_root": self._start.git_root, "skip": ["argv"]}
        if self.options.lock and not self.options.capture.get("inputs"):
            found |= self.options.lock.capture_options()
        if expected:
            document = self._noting_installs(self.capture(**found, python=expected.python))
            return _with_command_of(document, expected)
        found["skip"] += [*FIELDS.top_names(Scope.INTERPRETER), "hardware.cuda"]
        return self.capture(**found)

    def _noting_installs(self, document: Document) -> Document:
        """Return the description of the command's own Python, with the packages that changed before they were read."""
        names = map(canonicalize_name, self._start.changed_installs(document.get("python_path") or ()))
        message = "it was installed or removed just after the command started"
        return edited(document, {}, problems={f"python_packages.{name}": message for name in sorted(names)})

    def _capture_for(self, process: Process, names: Collection[str]) -> Document:
        """Return some fields as a process would have captured them at its start."""
        skip = [name for name in FIELDS.top if name not in names]
        if process.host != os.uname().nodename:
            skip += FIELDS.top_names(Scope.NODE)
        given: dict[str, Any] = {**self.options.capture, "inputs": None, "base_dir": self.folder}
        with environ.replaced({**dict.fromkeys(os.environ), **process.variables}):
            document = capture_document(**given, builds=True, python=process.python, skip=skip)
        is_the_command = self._expected and self._child and self._child.pid == process.id
        return self._noting_installs(document) if is_the_command else document

    def described_by(self, process: Process) -> Document:
        """Return the record with the interpreter, the variables and the arguments of a process."""
        if id(process) not in self._by_process:
            self._by_process[id(process)] = self._capture_for(process, _OF_INTERPRETER)
        document = merged(self.document, self._by_process[id(process)], _OF_INTERPRETER)
        was_captured = "schema_version" in self.document
        if not was_captured or process.variables != unwatched(os.environ):
            document = merged(document, self._capture_for(process, _OF_PROCESS), _OF_PROCESS)
        world_size = value_at(document, "launcher", "world_size") if document.get("launcher") else 1
        run = document["run"] | {"world_size": world_size}
        return edited(_with_command_of(document, process), {"run": run}, now_known=["run.world_size"])

    # Judging

    def _judge_process(self, process: Process, drift: Sequence[str] = ()) -> NshenvError | None:
        document = self.described_by(process)
        document = started(document, self.watch.command, process, document["run"]["world_size"])
        self.deadline = deadline_in(self.options.timeout)
        return self.judge([_as_if_not_begun(document)], drift=drift, variables=process.variables)

    def _note_late(self, process: Process, mismatch: NshenvError | None) -> None:
        if mismatch and not self._late_mismatch:
            self._late_mismatch = NshenvError(f"{mismatch}\nThe command started {process.python}. {TOO_LATE}")

    def _has_work_begun(self, process: Process) -> bool:
        """Return whether the first Python program, or something before it, may already be doing the job's work."""
        # Well before the process gives up, since the answer takes a while to reach another node.
        if not process.is_waiting or time.time() > process.started + WAIT_FOR_VERDICT * 0.75:
            return True
        # An earlier one has sources after `python -c "import train; train.main()"`.
        return any(earlier.has_sources for earlier in self.watch.processes) or is_helper(process)

    def _decide(self, process: Process) -> None:
        """Judge the first Python program, and refuse the command if none of its work has begun."""
        try:
            mismatch = self._judge_process(process, EVERY_KIND)
            self._judged = self._by_process[id(process)]
            if mismatch and not self._has_work_begun(process):
                self.refuse(mismatch)
                if self._child:
                    self._child.terminate()
            else:
                self._note_late(process, mismatch)
        finally:
            if not self.refusal:
                self._is_decided = True
                self.watch.logs.open_gate()

    def _may_run(self, process: Process) -> bool:
        # A shell script may ask some other Python a question or two before it starts the run.
        if self.refusal or process.role < Role.SNIPPET:
            return not self.refusal
        path = process.python.description.path if isinstance(process.python, KnownPython) else ()
        host = process.host if process.is_first_rank else ""
        key = _environment_key(process.python, path, host, process.variables)
        has_room = len(self._by_environment) < _MOST_INTERPRETERS
        is_new = key not in self._by_environment and process.is_first_rank and has_room
        if is_new:
            self._by_environment[key] = self._capture_for(process, _OF_INTERPRETER)
        if key in self._by_environment:
            self._by_process[id(process)] = self._by_environment[key]

        is_run = process.role is Role.PROGRAM or process.argv[-1:] == self.watch.command.argv[-1:]
        if is_run and not self._is_decided:
            self._decide(process)
        elif is_run and is_new and self.options.lock:
            # Earlier attempts describe only their main interpreter, so drift waits until ours is known.
            self._note_late(process, self._judge_process(process))
        if is_run and is_new:
            self.save()
        return not self.refusal

    def late_mismatch(self) -> NshenvError | None:
        """Return why a command that ran to its end has failed all the same. Rank 0 answers for all ranks."""
        lock = self.options.lock
        main = self.watch.main_process()
        if lock and main and main.role >= Role.SNIPPET and self.run:
            self.described_by(main)  # One that ran without the observer has not been described yet.
            interpreter = self._by_process.get(id(main))
            if interpreter is not None and interpreter is not self._judged:
                self._note_late(main, self._judge_process(main))
                self._judged = interpreter
        if lock and self._judged is None and self.writes and not self._late_mismatch:
            cause = "no Python process of the command was observed"
            return NshenvError(f"{lock.name} was not checked, since {cause}")
        return self._late_mismatch or self.late_drift()

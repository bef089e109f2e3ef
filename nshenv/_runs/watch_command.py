"""Watching a command from outside, as `nshenv run` does."""

import logging
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._compare.gate import MismatchError
from .._git.patch import Limits
from .._model.annotations import our_value
from .._observer.variables import for_watch, unwatched
from .._probes.interpreter import KnownPython, is_site_folder
from .._reproduce.saved_code import saved_or_warning, saved_path_for
from .._sections.root import EnvironmentConfig
from .._system import environ
from .._system.errors import NshenvError, describe
from .._system.files import read_start, write_together
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.redaction import redact_arguments
from .._system.text import encodable
from .._system.time_limit import deadline_in, or_warning
from .attempt import Attempt
from .history import History, UnsharedCode
from .policy import Policy
from .ranks import own_rank, world_size
from .watching import report
from .watching.arguments import absolute, paths_named_by
from .watching.editing import edited, merged
from .watching.from_within import project_of
from .watching.logs import Ranks
from .watching.processes import Process, Role, as_python_command
from .watching.report import Ending
from .watching.watch import Subject, Watch

_OF_INTERPRETER = (
    "python_executable", "python_path", "python_version", "python_implementation", "python_packages", "conda", "torch",
    "snapshot", "hardware", "linux",
)  # fmt: skip
_OF_NODE = ("hardware", "linux")
_OF_VARIABLES = ("environment_variables", "launcher", "slurm", "lsf", "pbs", "seed", "seed_workers")
_UNKNOWN_WITHOUT_PYTHON = (*(name for name in _OF_INTERPRETER if name not in _OF_NODE), "hardware.cuda")
_MOST_INTERPRETERS = 20
_DEFAULT_FOLDER = "runs"
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Job:
    """A command, and what the user asked of its watch."""

    command: list[str]
    run_dir: Path | None
    policy: Policy
    limits: Limits | None
    timeout: float
    outputs: Sequence[str] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """More options of the capture."""


def _state_of(python: str, path: Sequence[object], host: str, variables: dict[str, str]) -> object:
    """Return what tells one environment from another, or from itself after an install."""
    sites = [
        (str(entry), os.stat(str(entry)).st_mtime_ns)
        for entry in path
        if is_site_folder(str(entry)) and os.path.isdir(str(entry))
    ]
    return python, tuple(map(str, path)), tuple(sites), host, variables.get("CUDA_VISIBLE_DEVICES")


def _with_command_of(record: EnvironmentConfig, process: Process) -> EnvironmentConfig:
    values = {"argv": encodable(redact_arguments(process.argv)), "cwd": Path(encodable(process.cwd))}
    return edited(record, values, now_known=["argv", "cwd"])


def _without_later_seed(record: EnvironmentConfig) -> EnvironmentConfig:
    """Return a record that does not call the seed absent, since the program may yet set one."""
    return edited(
        record, {}, not_recorded=[name for name in ("seed", "seed_workers") if getattr(record, name) is None]
    )


class _OfCommand(Watch):
    """A watch that learns which interpreter runs the user's code, describes it, and may refuse it."""

    def __init__(
        self, job: Job, subject: Subject, ranks: Ranks, first: EnvironmentConfig, is_judged: bool
    ) -> None:
        super().__init__(subject, job.run_dir or Path(_DEFAULT_FOLDER), ranks, is_gated=job.policy.can_refuse)
        self.refusal: NshenvError | None = None
        self.command_process: subprocess.Popen[bytes] | None = None
        self.is_judged = is_judged
        self._job, self._first = job, first
        self._by_state: dict[object, EnvironmentConfig] = {}
        self._by_process: dict[int, EnvironmentConfig] = {}
        if is_judged:
            state = _state_of(
                str(first.python_executable), first.python_path or (), os.uname().nodename, dict(os.environ)
            )
            self._by_state[state] = first

    def _capture(self, process: Process, names: Collection[str]) -> EnvironmentConfig:
        """Return some fields as the process would have captured them at its start."""
        skip = [name for name in EnvironmentConfig.model_fields if name not in names]
        if process.host != os.uname().nodename:
            skip += _OF_NODE
        options: dict[str, Any] = {
            **self._job.options,
            "inputs": None,
            "base_dir": self.subject.history.folder,
            "builds": True,
        }
        with environ.replaced({**dict.fromkeys(os.environ), **process.variables}):
            return EnvironmentConfig.from_current_environment(
                **options, python=process.python, skip=skip, timeout=self._job.timeout
            )

    def _variables_of(self, process: Process) -> EnvironmentConfig:
        """Return the fields that follow from a process's variables, which are often nshenv's own."""
        is_as_ours = process.variables == unwatched(os.environ) and self._first.schema_version
        return self._first if is_as_ours else self._capture(process, _OF_VARIABLES)

    def described(self, record: EnvironmentConfig, main: Process | None) -> EnvironmentConfig:
        if main is None:
            return record
        if id(main) not in self._by_process:
            self._by_process[id(main)] = self._capture(main, _OF_INTERPRETER)
        record = merged(record, self._by_process[id(main)], _OF_INTERPRETER)
        record = _with_command_of(merged(record, self._variables_of(main), _OF_VARIABLES), main)
        size = record.launcher.world_size if record.launcher is not None else 1
        run = our_value(record, "run").model_copy(
            update={"world_size": size, "interpreter_flags": main.flags}
        )
        return edited(record, {"run": run}, now_known=["run.world_size"])

    def _judge(self, process: Process) -> None:
        record = self.described(self._first, process)
        run = report.started(
            record,
            self._job.command,
            self.subject.cwd,
            process,
            self.subject.project,
            our_value(record, "run").world_size,
        )
        attempt = Attempt(self._job.policy, None, deadline_in(self._job.timeout))
        self.refusal = attempt.verdict(
            _without_later_seed(run), self.subject.history, writes=self.subject.file is not None
        )
        self.is_judged = True
        if self.refusal and self.command_process:
            self.command_process.terminate()

    def may_run(self, process: Process) -> bool:
        # A shell script may ask some other Python a question or two before it starts the run.
        if self.refusal or process.role < Role.SNIPPET:
            return not self.refusal
        path = process.python.description.path if isinstance(process.python, KnownPython) else ()
        state = _state_of(
            process.python, path, "" if not process.is_first_rank else process.host, process.variables
        )
        is_new = (
            state not in self._by_state and process.is_first_rank and len(self._by_state) < _MOST_INTERPRETERS
        )
        if is_new:
            self._by_state[state] = self._capture(process, _OF_INTERPRETER)
        if state in self._by_state:
            self._by_process[id(process)] = self._by_state[state]
        is_run = process.role is Role.PROGRAM or process.argv[-1:] == self._job.command[-1:]
        if is_run and (not self.is_judged or (is_new and self._job.policy.can_refuse)):
            self._judge(process)
        if is_new and is_run:
            self.save()
        return not self.refusal

    def on_started(self) -> None:
        """Save the unpushed commits. They cannot change, so the command need not wait for this."""
        subject = self.subject
        if subject.record is not None and subject.file and subject.limits:
            saved = saved_or_warning(subject.record, subject.limits, deadline_in(self._job.timeout))
            write_together([saved.as_file(saved_path_for(subject.file))] if saved else [])

    def refusal_text(self) -> str | None:
        return str(self.refusal) if self.refusal else super().refusal_text()


def _new_run_dir() -> Path:
    """Make `runs/<time>`, with a number after it if another run began within the same second."""
    stem, number = time.strftime("%Y%m%d-%H%M%S"), 1
    while True:
        folder = Path(_DEFAULT_FOLDER, stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
            if folder.parent.is_dir():
                continue
        except OSError:
            pass  # Writing the record will say why.
        return folder


def _described_if_ours(python: str) -> str:
    """Return an interpreter's path. If it is the one that runs nshenv, it need not be started to be asked."""
    is_ours = os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(
        python, sys.executable
    )
    if (
        not is_ours
        or sys.flags.ignore_environment
        or sys.flags.no_user_site
        or getattr(sys.flags, "safe_path", False)
    ):
        return python
    # The first entry is the folder of nshenv's own script.
    return KnownPython.of(python, sys.version, platform.python_implementation(), sys.prefix, sys.path[1:])


def _expected_process(command: list[str]) -> Process | None:
    """Return the process that will run the user's code, if the command shows which that is."""
    as_python = as_python_command(command)
    if as_python is None:
        return None
    process = Process(
        0, "", 0.0, as_python, os.getcwd(), {}, _described_if_ours(os.path.abspath(as_python[0]))
    )
    return process if process.role > Role.WORKER else None


def _checkout_of(command: Sequence[str]) -> Path | None:
    """Return the folder of the command's script, if a repository holds it."""
    scripts = (Path(absolute(part, os.getcwd())) for part in command if part.endswith((".py", ".sh")))
    script = next(
        (
            path.resolve()
            for path in scripts
            if os.path.isfile(path) and not any(map(is_site_folder, path.parts))
        ),
        None,
    )
    is_in_repository = script and any(os.path.lexists(folder / ".git") for folder in script.parents)
    return script.parent if script and is_in_repository else None


def _begin(job: Job) -> _OfCommand | NshenvError:
    """Write the attempt's first record and return its watch, or return why the command may not run."""
    ranks = Ranks(own_rank(), world_size())
    writes, expected = ranks.own == 0, _expected_process(job.command)
    history = History(job.run_dir or (_new_run_dir() if writes else _DEFAULT_FOLDER))
    attempt = Attempt(job.policy, job.limits if writes else None, deadline_in(job.timeout))
    options = {**job.options, "base_dir": history.folder, "git_root": _checkout_of(job.command)}
    if job.policy.gate and not options.get("inputs"):
        options |= job.policy.gate.capture_options()
    options |= (
        {"python": expected.python, "skip": ["argv"]}
        if expected
        else {"skip": ["argv", *_UNKNOWN_WITHOUT_PYTHON]}
    )
    record = (
        attempt.capture(EnvironmentConfig, options)
        if writes or job.policy.can_refuse
        else EnvironmentConfig()
    )
    project = project_of(record)
    record = _with_command_of(record, expected) if expected else record
    record = report.started(
        record, job.command, os.getcwd(), expected, project, ranks.count if expected else None
    )
    is_judged = expected is not None and (writes or job.policy.can_refuse)
    refusal = attempt.verdict(_without_later_seed(record), history, writes=writes) if is_judged else None
    if writes:
        attempt.write(history, record, UnsharedCode(attempt.patch(record)), refusal)
    if refusal:
        return refusal
    subject = Subject(
        job.command,
        os.getcwd(),
        record if writes else None,
        history,
        history.own_file if writes else None,
        project,
        job.outputs,
        job.limits,
    )
    watch = _OfCommand(job, subject, ranks, record, is_judged)
    if writes and not expected:
        makefiles = ["Makefile", "makefile"] if os.path.basename(job.command[0]) == "make" else []
        for path in paths_named_by([*job.command, *makefiles], os.getcwd()):
            if os.path.isfile(path):
                watch.collector.usage.add_named(path, "argument")
    return watch


def _as_a_shell_runs(command: list[str]) -> list[str]:
    """Return a command with `sh` before it if it is a script with no first line that names its interpreter."""
    program = shutil.which(command[0]) or command[0]
    start = (read_start(program, 128) if os.access(program, os.R_OK) else None) or b"\0"
    return command if start.startswith(b"#!") or b"\0" in start else ["/bin/sh", program, *command[1:]]


def run_command(job: Job) -> int:
    """Run a command under a watch and return its status, which is -N for signal N. Raise if it is refused."""
    program = job.command[0]
    if shutil.which(program) is None:
        exists = "/" in program and os.path.exists(program)
        _log.error(
            "%s: %s",
            encodable(redact_arguments([program])[0]),
            "it is not executable" if exists else "no such command",
        )
        return _NOT_EXECUTABLE if exists else _NOT_FOUND
    watch = (
        or_warning("The command runs unwatched", deadline_in(job.timeout), lambda: _begin(job))
        or job.policy.unchecked_lock()
    )
    if isinstance(watch, NshenvError):
        raise MismatchError(str(watch), watch.diff)

    def on_start(process: "subprocess.Popen[bytes]") -> None:
        if watch:
            watch.command_process = process
            watch.start(process.pid)

    variables = {**os.environ, **for_watch(watch.setting)} if watch else None
    with collecting_signals() as received:
        try:
            status = run_in_foreground(_as_a_shell_runs(job.command), received, variables, on_start)
        except OSError as error:
            _log.error("%s", describe(error))
            status = _NOT_EXECUTABLE
        if watch:
            watch.finish(Ending(1 if watch.refusal else status))
    if watch and watch.refusal:
        raise MismatchError(str(watch.refusal), watch.refusal.diff)
    if watch and job.policy.gate and not watch.is_judged:
        _log.warning(
            "%s was not checked, since no Python process of the command was observed", job.policy.gate.name
        )
    return status

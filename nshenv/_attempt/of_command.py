"""A watch of a command from outside, which must find out which Python runs the user's code."""

import os
import subprocess
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._code.patch import Limits
from .._code.saved_code import saved_or_warning, saved_path_for
from .._observer.log import WAIT_FOR_VERDICT
from .._observer.variables import unwatched
from .._probes.interpreter import KnownPython
from .._secrets.redaction import redact_arguments
from .._sections.root import EnvironmentConfig
from .._storage.save import to_document
from .._system import environ
from .._system.errors import NshenvError
from .._system.files import write_together
from .._system.folders import is_site_folder
from .._system.text import encodable
from .._system.time_limit import deadline_in
from .._watch import report
from .._watch.editing import edited, merged
from .._watch.logs import Ranks
from .._watch.processes import Process, Role, is_helper
from .._watch.watch import Subject, Watch
from .attempt import Attempt
from .policy import Policy

_OF_INTERPRETER = (
    "python_executable", "python_path", "python_version", "python_implementation", "python_packages", "conda", "torch",
    "snapshot", "hardware", "linux",
)  # fmt: skip
_OF_NODE = ("hardware", "linux")
_OF_VARIABLES = ("environment_variables", "launcher", "slurm", "lsf", "pbs", "seed", "seed_workers")
UNKNOWN_WITHOUT_PYTHON = (*(name for name in _OF_INTERPRETER if name not in _OF_NODE), "hardware.cuda")
_MOST_INTERPRETERS = 20


@dataclass(frozen=True)
class Job:
    """A command, and what the user asked of its watch."""

    command: list[str]
    run_dir: Path | None
    policy: Policy
    limits: Limits | None
    timeout: float
    outputs: Sequence[str]
    options: dict[str, Any]
    """More options of the capture."""


def _state_of(python: str, path: Sequence[object], host: str, variables: dict[str, str]) -> object:
    """Return what tells one environment from another, or from itself after an install."""
    sites = [
        (str(entry), os.stat(str(entry)).st_mtime_ns)
        for entry in path
        if is_site_folder(str(entry)) and os.path.isdir(str(entry))
    ]
    return python, tuple(map(str, path)), tuple(sites), host, variables.get("CUDA_VISIBLE_DEVICES")


def with_command_of(record: EnvironmentConfig, process: Process) -> EnvironmentConfig:
    """Return a record with a process's arguments and working directory."""
    values = {"argv": encodable(redact_arguments(process.argv)), "cwd": Path(encodable(process.cwd))}
    return edited(record, values, now_known=["argv", "cwd"])


def without_later_seed(record: EnvironmentConfig) -> EnvironmentConfig:
    """Return a record that does not call the seed absent, since the program may yet set one."""
    unset = [name for name in ("seed", "seed_workers") if getattr(record, name) is None]
    return edited(record, {}, not_recorded=unset)


class WatchOfCommand(Watch):
    """A watch that learns which interpreter runs the user's code, describes it, and may refuse it.

    A gate decides once: before the command starts if that names its Python, and otherwise while the first Python
    program waits to run its first line. What is found later is a `late_mismatch`, and stops nothing.
    """

    def __init__(
        self,
        job: Job,
        subject: Subject,
        logs_in: Path,
        ranks: Ranks,
        first: EnvironmentConfig,
        is_judged: bool,
    ) -> None:
        """`first` is the record from before the command started, and `is_judged` whether it had its verdict."""
        super().__init__(subject, logs_in, ranks, is_gated=job.policy.can_refuse and not is_judged)
        self.refusal: NshenvError | None = None
        self.late_mismatch: NshenvError | None = None
        self.command_process: subprocess.Popen[bytes] | None = None
        self._judged = first if is_judged else None
        """The description of the interpreter that has had the verdict."""
        self._is_decided = is_judged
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
        """Return the fields that follow from a process's variables, which are often those of this process."""
        was_captured = self._first.schema_version is not None
        if was_captured and process.variables == unwatched(os.environ):
            return self._first
        return self._capture(process, _OF_VARIABLES)

    def described(self, record: EnvironmentConfig, main: Process | None) -> EnvironmentConfig:
        if main is None:
            return record
        if id(main) not in self._by_process:
            self._by_process[id(main)] = self._capture(main, _OF_INTERPRETER)
        record = merged(record, self._by_process[id(main)], _OF_INTERPRETER)
        record = with_command_of(merged(record, self._variables_of(main), _OF_VARIABLES), main)
        size = record.launcher.world_size if record.launcher is not None else 1
        run = record.run.model_copy(update={"world_size": size, "interpreter_flags": main.flags})
        return edited(record, {"run": run}, now_known=["run.world_size"])

    def _verdict(self, process: Process, policy: Policy) -> NshenvError | None:
        record = self.described(self._first, process)
        run = report.started(
            record,
            self._job.command,
            self.subject.cwd,
            process,
            self.subject.project,
            record.run.world_size,
        )
        attempt = Attempt(policy, None, deadline_in(self._job.timeout))
        return attempt.verdict(
            without_later_seed(run), self.subject.history, writes=self.subject.file is not None
        )

    def _note_late(self, process: Process, mismatch: NshenvError | None) -> None:
        if mismatch and not self.late_mismatch:
            self.late_mismatch = NshenvError(
                f"the command was not stopped, as its work had begun when it started {process.python}. "
                f"There, {mismatch}"
            )

    def _has_work_begun(self, process: Process) -> bool:
        """Return whether the first Python program, or something before it, may already be doing the job's work."""
        # Well before the process gives up, since the answer takes a while to reach another node.
        if not process.is_waiting or time.time() > process.started + WAIT_FOR_VERDICT * 0.75:
            return True
        # As in `python -c "import train; train.main()"`.
        if any(earlier.has_sources for earlier in self.collector.processes.values()):
            return True
        return is_helper(process)

    def _decide(self, process: Process) -> None:
        """Judge the first Python program, and refuse the command if none of its work has begun."""
        try:
            mismatch = self._verdict(process, self._job.policy)
            self._judged = self._by_process[id(process)]
            if mismatch and not self._has_work_begun(process):
                self.refusal = mismatch
                if self.command_process:
                    self.command_process.terminate()
            else:
                self._note_late(process, mismatch)
        finally:
            if not self.refusal:
                self._is_decided = True
                self.logs.open_gate()

    def may_run(self, process: Process) -> bool:
        # A shell script may ask some other Python a question or two before it starts the run.
        if self.refusal or process.role < Role.SNIPPET:
            return not self.refusal
        path = process.python.description.path if isinstance(process.python, KnownPython) else ()
        host = process.host if process.is_first_rank else ""
        state = _state_of(process.python, path, host, process.variables)
        is_new = (
            state not in self._by_state and process.is_first_rank and len(self._by_state) < _MOST_INTERPRETERS
        )
        if is_new:
            self._by_state[state] = self._capture(process, _OF_INTERPRETER)
        if state in self._by_state:
            self._by_process[id(process)] = self._by_state[state]
        is_run = process.role is Role.PROGRAM or process.argv[-1:] == self._job.command[-1:]
        if is_run and not self._is_decided:
            self._decide(process)
        elif is_run and is_new and self._job.policy.gate:
            # Earlier attempts describe only their main interpreter, so drift waits until ours is known.
            self._note_late(process, self._verdict(process, replace(self._job.policy, on_drift="ignore")))
        if is_new and is_run:
            self.save()
        return not self.refusal

    def on_started(self) -> None:
        """Save the unpushed commits. They cannot change, so the command need not wait for this."""
        subject = self.subject
        if subject.record is not None and subject.file and subject.limits:
            saved = saved_or_warning(
                to_document(subject.record), subject.limits, deadline_in(self._job.timeout)
            )
            write_together([saved.as_file(saved_path_for(subject.file))] if saved else [])

    def on_ended(self) -> None:
        """Judge the interpreter that the record describes, if the verdict was on another or there was none."""
        main = self.main_process()
        if main is None or main.role < Role.SNIPPET or self.refusal or not self._job.policy.can_refuse:
            return
        if self._judged is None or self._by_process.get(id(main)) is not self._judged:
            self._note_late(main, self._verdict(main, self._job.policy))
            self._judged = self._by_process[id(main)]

    def unchecked_lock(self) -> NshenvError | None:
        """Return the error for a lock that no interpreter was checked against. Rank 0 answers for all ranks."""
        gate = self._job.policy.gate
        if gate is None or self._judged is not None or self.subject.record is None:
            return None
        return NshenvError(
            f"{gate.name} was not checked, since no Python process of the command was observed"
        )

    def refusal_text(self) -> str | None:
        return str(self.refusal) if self.refusal else super().refusal_text()

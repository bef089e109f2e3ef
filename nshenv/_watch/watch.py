"""One watch, from the attempt's first record to its last."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._attempt.history import History
from .._code.patch import Limits
from .._code.saved_code import has_no_repository, sources_as_saved
from .._compare.run_fields import run_field
from .._model import capture
from .._observer.log import GUARD_VARIABLE
from .._probes.digests import BUDGET_SECONDS, Budget
from .._probes.inputs import Project
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._storage.any_record import AnyRecord
from .._storage.load import from_text
from .._storage.save import to_document
from .._system.errors import describe
from .._system.files import write_together
from .._system.text import listing, printable
from .._system.time_limit import POLL, deadline_in, in_background, or_warning, remaining
from .classify import Places
from .editing import merged
from .logs import Collector, LogFolder, Ranks
from .processes import Process, main_among
from .report import Ending, Report
from .usage import Usage

# What a `record_run` or a callback within the command knows better than the watch.
_FROM_WITHIN = (
    "config", "model", "datamodule", "seed", "seed_workers", "log_dir", "checkpoint_dir", "stdio_dir", "torch",
    "params", "inputs", "subclass_fields", "problems", "not_recorded",
)  # fmt: skip
_LONGEST_PAUSE = 1.0
_FIRST_SAVE = 60.0
_LONGEST_BETWEEN_SAVES = 1800.0
_SHORTEST_BETWEEN_LOOKS = 0.6
_LONGEST_BETWEEN_LOOKS = 10.0
_WAIT_FOR_RANKS = 10.0
_TIME_TO_FINISH = 20.0

_log = logging.getLogger("nshenv")


def project_of(record: EnvironmentConfig | None) -> Project:
    """Return the folders from which a record's paths are relative."""
    root = record.git.root if record is not None and record.git is not None else None
    with capture.join():
        return Project.find(root) if root and root.exists() else Project((os.getcwd(),))


@dataclass
class Subject:
    """What is watched, and where its record goes."""

    command: list[str]
    cwd: str
    record: EnvironmentConfig | None
    """As it was at the start; None on a rank that writes none."""
    history: History
    file: Path | None
    project: Project
    outputs: Sequence[str]
    limits: Limits | None
    """Those of the patch; None if no code is to be saved."""


class Watch:
    """Follows a run in a thread, and completes its record. No failure of its own reaches the run."""

    def __init__(self, subject: Subject, logs_in: Path, ranks: Ranks, *, is_gated: bool = False) -> None:
        self.subject, self._ranks, self._is_gated = subject, ranks, is_gated
        self.logs = LogFolder(logs_in, ranks)
        self.setting, started_ns = self.logs.begin(is_gated, subject.file)
        usage = Usage(
            Places((*subject.project.folders, subject.cwd), str(subject.history.folder)), started_ns
        )
        if subject.limits and subject.record is not None and has_no_repository(to_document(subject.record)):
            usage.room_for_contents = subject.limits.patch
        self._saved_sources: dict[str, bytes] = {}
        self.collector = Collector(self.logs, usage, self._on_process)
        self.collector.add_outputs(list(subject.outputs))
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    # What a watch of a command does otherwise

    def on_started(self) -> None:
        """Do what could wait until the run had started."""

    def may_run(self, process: Process) -> bool:
        """Learn of a new Python process, and return whether it may run."""
        return True

    def on_ended(self) -> None:
        """Do what must wait until all the logs are read."""

    def main_process(self) -> Process | None:
        """Return the process that stands for the run."""
        return main_among([*self.collector.processes.values(), *self.collector.unobserved.values()])

    def described(self, record: EnvironmentConfig, main: Process | None) -> EnvironmentConfig:
        """Return the first record, with the environment of the process that turned out to be the run."""
        return record

    def refusal_text(self) -> str | None:
        """Return why the attempt was stopped, if it was."""
        return next((note["refusal"] for note in self.collector.joined if note["refusal"]), None)

    # Following

    def _on_process(self, log: str | None, process: Process) -> None:
        may_run = True
        try:
            may_run = self.may_run(process)
        finally:
            if log and process.is_waiting:
                self.logs.answer(log, may_run)

    def _carefully(self, step: Callable[[], object]) -> object:
        try:
            return step()
        except Exception as error:
            self.collector.usage.unseen.add(f"watching failed: {describe(error)[:200]}")
            return None

    def _follow(self, top: int) -> None:
        """Read the logs often while they grow, and look and save ever more seldom."""
        began = time.monotonic()
        self._carefully(self.on_started)
        pause, next_look, next_save = POLL, began + _SHORTEST_BETWEEN_LOOKS / 2, began + _FIRST_SAVE
        while not self._stopping.wait(pause):
            before = time.monotonic()
            has_news = self._carefully(self.collector.read_logs)
            now = time.monotonic()
            # A thousand ranks' logs take a while even to list.
            pause = POLL if has_news else max(min(1.1 * pause, _LONGEST_PAUSE), min(20 * (now - before), 10))
            if now >= next_look and self.subject.file:
                self._carefully(lambda: self.collector.look_at_processes(top))
                next_look = now + min(max((now - began) / 3, _SHORTEST_BETWEEN_LOOKS), _LONGEST_BETWEEN_LOOKS)
            if now >= next_save:
                self._carefully(self.save)
                next_save = now + min(now - began, _LONGEST_BETWEEN_SAVES)

    def start(self, top: int) -> None:
        """Begin to follow the process `top` and its descendants."""
        if self.subject.file or self._is_gated:
            self._thread = in_background(lambda: self._follow(top), or_now=False)
        if self._thread is None:
            self.logs.open_gate()  # Nobody would answer.

    # Writing

    def _with_joined(self, record: EnvironmentConfig) -> EnvironmentConfig:
        """Return the record with what the last `record_run` or callback within the run has added."""
        if not self.collector.joined:
            return record
        inner = from_text(self.collector.joined[-1]["joined"], "the record from within the run", AnyRecord)
        ours = [name for name in EnvironmentConfig.model_fields if name not in _FROM_WITHIN]
        ours += [name for name in ("params", "inputs") if getattr(inner, name) is None]
        result = merged(inner, record, ours)
        if result.inputs is not None:
            result.inputs = {**(record.inputs or {}), **result.inputs}
        return result

    def save(self, ending: Ending | None = None, budget: Budget | None = None) -> None:
        """Replace the attempt's record by one with all that is known now."""
        subject, main = self.subject, self.main_process()
        if subject.record is None or subject.file is None:
            return
        record = self.described(subject.record, main)
        joined = self._carefully(lambda: self._with_joined(record))
        run = record.run or EnvironmentRunConfig()
        project = Project((*self.collector.usage.writes.snapshots, *subject.project.folders))
        report = Report(self.collector, project, main)
        base = joined if isinstance(joined, EnvironmentConfig) else record
        whole = report.complete(
            base, run, subject.command, subject.cwd, ending, budget or Budget(deadline_in(0))
        )
        subject.history.replace(subject.file, whole, self.refusal_text())
        outputs = run_field(whole, "outputs") or {}
        absent = [name for name, digest in outputs.items() if digest == "missing"]
        if absent and ending and not ending.exit_code and not os.environ.get(GUARD_VARIABLE):
            _log.warning("These declared outputs are not there: %s", printable(listing(absent)))
        contents = self.collector.usage.contents
        if subject.limits and contents != self._saved_sources:
            self._saved_sources = dict(contents)
            saved = sources_as_saved(to_document(whole), self._saved_sources, subject.limits)
            write_together(
                [saved.as_file(subject.history.saved_code_path(subject.file))] if saved else [],
                overwrite=True,
            )

    def _await_other_ranks(self, ending: Ending | None) -> None:
        given_up = deadline_in(0 if ending is None or ending.exit_code else _WAIT_FOR_RANKS)
        begun, done = self.logs.other_ranks()
        while done < begun and remaining(given_up):
            time.sleep(POLL)
            begun, done = self.logs.other_ranks()
        if done < self._ranks.count - 1:
            self.collector.usage.unseen.add(
                f"only {done + 1} of its {self._ranks.count} ranks were watched to their end"
            )

    def _finish(self, ending: Ending | None) -> None:
        if self._thread:
            self._thread.join()
        if self.subject.file:
            self._carefully(lambda: self._await_other_ranks(ending))
            self._carefully(self.collector.read_logs)
            self.collector.note_missing_logs()
            self._carefully(self.on_ended)
            end_of_hashing = self.collector.usage.hasher.finish()
            self.save(ending, Budget(max(end_of_hashing, deadline_in(BUDGET_SECONDS / 5))))

    def finish(self, ending: Ending | None) -> None:
        """Complete the record, and remove the logs. With no `ending`, the record says that the run did not end."""
        self._stopping.set()
        try:
            or_warning(
                "The run's record could not be completed",
                deadline_in(_TIME_TO_FINISH),
                lambda: self._finish(ending),
            )
        finally:
            self.collector.usage.hasher.stop()
            or_warning("The watch's logs could not be removed", deadline_in(0), self.logs.close)

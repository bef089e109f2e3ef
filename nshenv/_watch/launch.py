"""Starting a watch, following its run in a thread, and ending it."""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .._model.document import Document
from .._observer import observer
from .._observer.variables import for_watch
from .._probes.digests import BUDGET_SECONDS, Budget
from .._probes.inputs import Project, as_paths
from .._probes.params import flatten
from .._secrets.redaction import redact
from .._storage.finding import attempt_number
from .._system import environ
from .._system.errors import describe
from .._system.files import PathLike, read_text
from .._system.time_limit import POLL, deadline_in, in_background, or_warning, remaining
from .classify import Places
from .logs import Collector, LogFolder, Ranks
from .processes import Process, main_among
from .report import Ending, Report, WatchedCommand
from .usage import Usage

Paths = PathLike | Iterable[PathLike]

# All in seconds.
_LONGEST_PAUSE = 1.0
_FIRST_SAVE = 60.0
_LONGEST_BETWEEN_SAVES = 1800.0
_SHORTEST_BETWEEN_LOOKS = 0.6
_LONGEST_BETWEEN_LOOKS = 10.0
_WAIT_FOR_RANKS = 10.0
_TIME_TO_DECLARE = 10.0
_TIME_TO_FINISH = 20.0

_START_TIME_FIELD = 19


def ending_by(error: BaseException | None) -> Ending:
    """Return how a process would end if this exception reached its top."""
    if error is None:
        return Ending(0)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return Ending(error.code or 0)
    status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return Ending(status, (type(error).__name__, str(error)))


def _process_start_ns() -> int:
    """Return when this process started. psutil's answer may be a second early, which is too much here."""
    status = read_text("/proc/self/stat")
    if not status:
        import psutil

        return int(psutil.Process().create_time() * 1e9)
    ticks = int(status.rpartition(")")[2].split()[_START_TIME_FIELD]) + 1
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return int((booted + ticks / os.sysconf("SC_CLK_TCK")) * 1e9)


class Watch:
    """Follows a run in a thread. No failure of its own reaches the run."""

    def __init__(
        self,
        command: WatchedCommand,
        run_dir: Path,
        ranks: Ranks,
        record_file: Path | None,
        save: Callable[[Ending | None], None],
        *,
        logs_in: Path | None = None,
        is_gated: bool = False,
    ) -> None:
        """Make the folder for the logs.

        Args:
            record_file: The attempt's record; None on a rank that writes none.
            save: Called now and then, and at the end, to write what `report` gives.
            logs_in: Where the logs go, if the ranks do not all know `run_dir`.
            is_gated: Whether each new Python process waits for `may_run`, until the gate of `logs` is opened.
        """
        self.may_run: Callable[[Process], bool] = lambda _: True
        """Hears of each new Python process."""
        self.logs = LogFolder(logs_in or run_dir, ranks)
        self.setting, started_ns = self.logs.begin(is_gated, record_file)
        places = Places((*command.project.folders, command.cwd), str(run_dir))
        self.usage = Usage(places, started_ns)
        self.collector = Collector(self.logs, self.usage, self._on_process)
        self._command = command
        self._ranks = ranks
        self._save = save
        self._writes = record_file is not None
        self._is_gated = is_gated
        self._is_from_within = False
        self._process_id = os.getpid()
        self._end_of_hashing = 0.0
        self._stop_observing = contextlib.ExitStack()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def main_process(self) -> Process | None:
        """Return the process that stands for the run."""
        processes = list(self.collector.processes.values())
        if self._is_from_within:
            return next((process for process in processes if process.id == self._process_id), None)
        return main_among([*processes, *self.collector.unobserved.values()])

    def report(self, document: Document, ending: Ending | None) -> Document:
        """Return a record with all that is known of its run. Without an `ending`, the run is still going."""
        project = Project((*self.usage.writes.snapshots, *self._command.project.folders))
        report = Report(self.collector, self._command._replace(project=project), self.main_process())
        return report.complete(document, ending, Budget(self._end_of_hashing))

    def carefully(self, step: Callable[[], object]) -> object:
        """Return what a step returns. If it fails, the record says so."""
        try:
            return step()
        except Exception as error:
            self.usage.unseen.add(f"watching failed: {describe(error)[:200]}")
            return None

    def _on_process(self, log: str | None, process: Process) -> None:
        may_run = True
        try:
            may_run = self.may_run(process)
        finally:
            if log and process.is_waiting:
                self.logs.answer(log, may_run)

    def _follow(self, top: int, first_step: Callable[[], object]) -> None:
        """Read the logs often while they grow, and look and save ever more seldom."""
        began = time.monotonic()
        self.carefully(first_step)
        pause = POLL
        next_look = began + _SHORTEST_BETWEEN_LOOKS / 2
        next_save = began + _FIRST_SAVE
        while not self._stopping.wait(pause):
            before = time.monotonic()
            joined = self.collector.joined
            has_news = self.carefully(self.collector.read_logs)
            now = time.monotonic()
            # A thousand ranks' logs take a while even to list.
            pause = POLL if has_news else max(min(1.1 * pause, _LONGEST_PAUSE), min(20 * (now - before), 10))
            if now >= next_look and self._writes:
                self.carefully(lambda: self.collector.look_at_processes(top))
                next_look = now + min(max((now - began) / 3, _SHORTEST_BETWEEN_LOOKS), _LONGEST_BETWEEN_LOOKS)
            if now >= next_save or self.collector.joined is not joined:
                self.carefully(lambda: self._save(None))
                next_save = now + min(now - began, _LONGEST_BETWEEN_SAVES)

    def start(self, top: int, first_step: Callable[[], object] = lambda: None) -> None:
        """Begin to follow the process `top` and its descendants. `first_step` is work that need not delay them."""
        if self._writes or self._is_gated:
            self._thread = in_background(lambda: self._follow(top, first_step), or_now=False)
        if self._thread is None:
            self.logs.open_gate()  # Nobody would answer.

    def start_from_within(self) -> None:
        """Begin to observe this process, and those that it starts."""
        self._is_from_within = True
        self.collector.loaded_after_ns = _process_start_ns()
        try:
            observing = observer.start(self.setting, self._command.argv, self._command.cwd)
        except OSError as error:
            if error.errno is None:
                raise  # It is a signal handler's.
            self.usage.unseen.add(f"its log could not be written ({error.strerror})")
        else:
            self._stop_observing.callback(observing.stop)
            observing.add_loaded_modules()
        self._stop_observing.enter_context(environ.replaced(for_watch(self.setting)))
        self.start(self._process_id)

    def _await_other_ranks(self, ending: Ending | None) -> None:
        given_up = deadline_in(0 if ending is None or ending.exit_code else _WAIT_FOR_RANKS)
        begun, done = self.logs.other_ranks()
        while done < begun and remaining(given_up):
            time.sleep(POLL)
            begun, done = self.logs.other_ranks()
        if done < self._ranks.count - 1:
            self.usage.unseen.add(
                f"only {done + 1} of its {self._ranks.count} ranks were watched to their end"
            )

    def _save_last(self, ending: Ending | None) -> None:
        if self._thread:
            self._thread.join()
        if not self._writes:
            return
        self.carefully(lambda: self._await_other_ranks(ending))
        self.carefully(self.collector.read_logs)
        self.collector.note_missing_logs()
        # The outputs get some time even if the inputs have taken all of it.
        self._end_of_hashing = max(self.usage.hasher.finish(), deadline_in(BUDGET_SECONDS / 5))
        self._save(ending)

    def finish(self, ending: Ending | None) -> None:
        """Complete the record, and remove the logs. With no `ending`, the record says that the run did not end."""
        if os.getpid() != self._process_id:
            return  # This process was forked meanwhile.
        self._stop_observing.close()
        self._stopping.set()
        try:
            failure = "The run's record could not be completed"
            or_warning(failure, deadline_in(_TIME_TO_FINISH), lambda: self._save_last(ending))
        finally:
            self.usage.hasher.stop()
            or_warning("The watch's logs could not be removed", deadline_in(0), self.logs.close)


def enclosing_observer(folder: Path, filename: str) -> Any:
    """Return the observer of the watch that already records into this folder under this name, if there is one."""
    for observing in observer.observers():
        above, name = os.path.split(observing.setting.record)
        if attempt_number(name, filename) is not None and os.path.realpath(above) == os.path.realpath(folder):
            return observing
    return None


def _declaration(params: object, inputs: Paths, outputs: Paths) -> dict[str, Any]:
    note: dict[str, Any] = {"params": None, "failures": {}, "inputs": [], "unseen": []}
    if params is not None:
        values, failures = flatten(params)
        note["params"] = json.dumps(values)
        note["failures"] = {key: describe(error) for key, error in failures.items()}
    for path in as_paths(inputs):
        if "://" in path:
            note["unseen"].append(f"its input {redact(path)} is a URL, which has no digest")
        else:
            note["inputs"].append(path)
    note["outputs"] = list(as_paths(outputs))
    return note


def declare(params: object = None, inputs: Paths = (), outputs: Paths = ()) -> None:
    """Add to the watch that is under way, be it `nshenv run` or `nshenv.watch`. With none, do nothing.

    Args:
        params: Hyperparameters, as for a capture. A later value replaces an earlier one of the same key.
        inputs: Files and folders that the run reads, such as those that only native code opens.
        outputs: Files and folders whose digests are taken when the run ends.
    """
    if not observer.observers():
        return
    failure = "What was declared is not recorded"
    note = or_warning(failure, deadline_in(_TIME_TO_DECLARE), lambda: _declaration(params, inputs, outputs))
    if note is None:
        note = _declaration(None, (), ()) | {"unseen": ["a declaration could not be read"]}
    for observing in observer.observers():
        observing.note(**note)

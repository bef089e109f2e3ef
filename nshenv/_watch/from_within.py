"""A watch of the process that runs it."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import TypeVar

from .._attempt.history import History
from .._code.patch import Limits
from .._observer import observer
from .._observer.variables import for_watch
from .._probes.invocation import python_command
from .._sections.root import EnvironmentConfig
from .._system import environ
from .._system.files import read_text
from .._system.time_limit import deadline_in, or_warning
from . import report
from .logs import Ranks
from .processes import Process
from .report import Ending
from .watch import Subject, Watch, project_of

_Record = TypeVar("_Record", bound=EnvironmentConfig)

_FAILURE = "The run is not watched"
_TIME_TO_BEGIN = 10.0
_START_TIME_FIELD = 19


def _process_start_ns() -> int:
    """Return when this process started. psutil's answer may be a second early, which is too much here."""
    status = read_text("/proc/self/stat")
    if not status:
        import psutil

        return int(psutil.Process().create_time() * 1e9)
    ticks = int(status.rpartition(")")[2].split()[_START_TIME_FIELD]) + 1
    return int(
        (time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")) * 1e9
    )


def as_started(record: _Record, world_size: int) -> _Record:
    """Return this process's record as it is when a watch of it begins."""

    def start() -> _Record:
        command, cwd = python_command()
        main = Process(os.getpid(), "", 0.0, command, cwd, {}, sys.executable)
        return report.started(record, command, cwd, main, project_of(record), world_size)

    result = or_warning(_FAILURE, deadline_in(_TIME_TO_BEGIN), start)
    return record if result is None else result


def ending_by(error: BaseException | None) -> Ending:
    """Return how a process would end if this exception reached its top."""
    if error is None:
        return Ending(0)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return Ending(error.code or 0)
    return Ending(
        -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, (type(error).__name__, str(error))
    )


class _OfThisProcess(Watch):
    def main_process(self) -> Process | None:
        return next((item for item in self.collector.processes.values() if item.id == os.getpid()), None)


class WatchFromWithin:
    """Observes this process and those that it starts, until `finish`. If it cannot, that is a warning."""

    def __init__(
        self,
        record: EnvironmentConfig | None,
        history: History,
        ranks: Ranks,
        outputs: Sequence[str],
        limits: Limits | None,
        unseen: Sequence[str],
    ) -> None:
        """`record` is the one that `history` has just written; None on the other ranks."""
        self._undo, self._process = contextlib.ExitStack(), os.getpid()

        def prepare() -> Watch:
            file = history.own_file if record is not None else None
            subject = Subject(*python_command(), record, history, file, project_of(record), outputs, limits)
            watch = _OfThisProcess(subject, history.folder, ranks)
            watch.collector.loaded_after_ns = _process_start_ns()
            watch.collector.usage.unseen.update(unseen)
            return watch

        is_recorded = ranks.own != 0 or history.own_file is not None
        self._watch = or_warning(_FAILURE, deadline_in(_TIME_TO_BEGIN), prepare) if is_recorded else None
        if self._watch is None:
            return
        try:
            observing = observer.start(
                self._watch.setting, self._watch.subject.command, self._watch.subject.cwd
            )
        except OSError as error:
            if error.errno is None:
                raise  # It is a signal handler's.
            self._watch.collector.usage.unseen.add(f"its log could not be written ({error.strerror})")
        else:
            self._undo.callback(observing.stop)
            observing.add_loaded_modules()
        self._undo.enter_context(environ.replaced(for_watch(self._watch.setting)))
        self._watch.start(self._process)

    def finish(self, ending: Ending | None) -> None:
        """Stop observing, and complete the record. In a process that was forked meanwhile, do nothing."""
        watch, self._watch = self._watch, None
        if watch and os.getpid() == self._process:
            self._undo.close()
            watch.finish(ending)

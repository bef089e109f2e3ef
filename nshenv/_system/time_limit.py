"""Deadlines, and work that is given up when it stalls.

A read from a dead mount cannot be interrupted, so work that touches files runs in a thread while its caller
waits. Python runs signal handlers in the main thread alone, so this also keeps what a job's handler raises
out of every `except` within the work: it arises in the waiting caller, and goes up from there.
"""

import _thread
import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from .._observer.log import OWN_THREADS
from .errors import NshenvError, warn

T = TypeVar("T")

POLL = 0.05
"""Seconds between two looks at something that is awaited."""
LEAST_TIME = 1.0
"""Seconds that any step may take, even when the deadline has passed."""
NO_ANSWER = "there was no answer within the time limit"
_TIME_TO_CLEAN_UP = 1.0


class TimeLimitError(NshenvError):
    """Something did not end in the time that it had."""


class _Abandoned(BaseException):
    """Ends a thread whose caller has gone on without it."""


def deadline_in(seconds: float) -> float:
    """Return the moment, on the monotonic clock, that lies `seconds` ahead."""
    return time.monotonic() + seconds


def remaining(deadline: float) -> float:
    """Return the seconds until a deadline; 0 once it has passed."""
    return min(max(deadline - time.monotonic(), 0.0), threading.TIMEOUT_MAX)


def half_of(deadline: float) -> float:
    """Return the deadline for a step after which others still have as much to do."""
    return deadline_in(0.5 * remaining(deadline))


def most_of(deadline: float) -> float:
    """Return the deadline for the main step, after which only its result is left to deal with."""
    return deadline_in(0.8 * remaining(deadline))


class _Worker(Generic[T]):
    """A thread that does steps in order, and shows whether it is getting on."""

    def __init__(self, steps: Sequence[Callable[[], T]]) -> None:
        self.results: list[T] = []
        self.signs_of_life = 0
        self.is_abandoned = False
        self._steps = steps
        self._error: BaseException | None = None
        self._is_done = False
        # A bare lock, since an exception from a signal handler can leave an `Event` or a `join` broken.
        self._running = threading.Lock()
        self._running.acquire()

    def _work(self) -> None:
        _worker.set(self)
        try:
            for step in self._steps:
                keep_alive()
                self.results.append(step())
        except BaseException as error:
            self._error = error
        finally:
            self._is_done = True
            self._running.release()

    def _wait(self, is_stalled: Callable[[float], bool]) -> bool:
        """Return True when the steps are done, or False when `is_stalled` says so of the seconds of silence."""
        # Silence is counted in polls and not by the clock, which runs on while a job is suspended.
        silence = 0.0
        signs = self.signs_of_life
        while not self._running.acquire(timeout=POLL):
            keep_alive()
            silence = silence + POLL if signs == self.signs_of_life else 0.0
            signs = self.signs_of_life
            if silence >= LEAST_TIME and is_stalled(silence):
                return False
        return True

    def run(self, is_stalled: Callable[[float], bool]) -> list[T]:
        """Return the results of the steps up to the first that stalls, or raise what a step raised."""
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._work,), name=OWN_THREADS, daemon=True
        )
        try:
            if not _started(thread):
                return [step() for step in self._steps]
            has_ended = self._wait(is_stalled)
        except BaseException:
            self.is_abandoned = True
            if not self._is_done:
                self._running.acquire(timeout=_TIME_TO_CLEAN_UP)  # It ends and reaps its child processes.
            raise
        self.is_abandoned = True
        if has_ended:
            thread.join()
            if self._error:
                raise self._error
        return self.results[:]


_worker: contextvars.ContextVar[_Worker[Any] | None] = contextvars.ContextVar("nshenv_worker", default=None)


def _started(thread: threading.Thread) -> bool:
    """Start a thread. Return False if the process may have no more, or is shutting down.

    `Thread.start` turns what a signal handler raises within it into an error of its own. So a bare thread calls
    it, since no handler runs there.
    """
    is_over = threading.Lock()
    is_over.acquire()

    def start() -> None:
        try:
            with contextlib.suppress(RuntimeError):
                thread.start()
        finally:
            is_over.release()

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError as error:
        is_from_handler = error.__traceback__ is not None and error.__traceback__.tb_next is not None
        if is_from_handler:
            raise
        return False
    is_over.acquire()
    return thread.ident is not None


def is_supervised() -> bool:
    """Return whether this code runs as a step of `each` or `within`."""
    return _worker.get() is not None


def keep_alive() -> None:
    """Show that a long step is getting on. If its caller has given it up, end it here."""
    worker = _worker.get()
    if worker is None:
        return
    if worker.is_abandoned:
        raise _Abandoned
    worker.signs_of_life += 1


def require_time_left(deadline: float, what: str) -> None:
    """As `keep_alive`, but raise `TimeLimitError` once the deadline has passed."""
    keep_alive()
    if not remaining(deadline):
        raise TimeLimitError(f"{what} did not finish within the time limit")


def within(deadline: float, work: Callable[[], T]) -> T:
    """Return what `work` returns. Raise `TimeLimitError` if it has stalled and the deadline has passed.

    What `work` raises is raised here too. A caller that goes on after any error catches it inside `work`,
    since around this call it would also catch what a signal handler raises.
    """
    results = _Worker([work]).run(lambda _: not remaining(deadline))
    if not results:
        raise TimeLimitError(NO_ANSWER)
    return results[0]


def or_warning(failure: str, deadline: float, work: Callable[[], T]) -> T | None:
    """Return what `work` returns. If it raises or stalls, log `failure` with the cause and return None."""

    def attempt() -> T | None:
        try:
            return work()
        except Exception as error:
            warn(failure, error)
            return None

    try:
        return within(deadline, attempt)
    except TimeLimitError as error:
        warn(failure, error)
        return None


def in_background(work: Callable[[], None], *, or_now: bool = True) -> threading.Thread | None:
    """Start `work` in a thread that does not keep the process alive. If there can be none, do it `or_now`."""
    thread = threading.Thread(target=work, name=OWN_THREADS, daemon=True)
    if _started(thread):
        return thread
    if or_now:
        work()
    return None


def each(
    deadline: float, steps: Sequence[Callable[[], T]], most_stalls: int | None = None
) -> list[T | TimeLimitError]:
    """Return the result of each step, or an error in place of one that stalled.

    A step has stalled when it has been silent for half of the time that was left. After `most_stalls`, the
    other steps are not tried.
    """
    results: list[T | TimeLimitError] = []
    stalls = 0
    while len(results) < len(steps) and stalls != most_stalls:
        results += _Worker(steps[len(results) :]).run(lambda silence: silence >= remaining(deadline))
        if len(results) < len(steps):
            results.append(TimeLimitError(NO_ANSWER))
            stalls += 1
    untried = TimeLimitError("it was not read, as others gave no answer within the time limit")
    return results + [untried] * (len(steps) - len(results))

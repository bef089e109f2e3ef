"""Deadlines, and work that is given up when it stalls.

A read from a dead mount cannot be interrupted, so work that touches files runs in a thread while its caller
waits. Python runs signal handlers in the main thread alone, so this also keeps what a job's handler raises
out of every `except` within the work: it arises in the waiting caller, and goes up from there.
"""

import _thread
import collections
import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from .._observer.log import OWN_THREADS
from .errors import NshenvError, warn

T = TypeVar("T")
Item = TypeVar("Item")

DEFAULT_TIMEOUT = 30.0
"""Seconds for a capture."""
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


def most_of(deadline: float, least: float = 0.0) -> float:
    """Return the deadline for the main step, after which only its result is left to deal with."""
    return deadline_in(max(0.8 * remaining(deadline), least))


class _Worker:
    """What a thread that does steps, and its waiting caller, know of each other."""

    silence: float = 0.0
    """Seconds since its last sign of life. They are counted in polls, as the clock runs on in a suspended job."""
    is_abandoned: bool = False
    is_done: bool = False
    error: BaseException | None = None


_worker: contextvars.ContextVar[_Worker | None] = contextvars.ContextVar("nshenv_worker", default=None)


def _supervise(steps: Sequence[Callable[[], T]], is_stalled: Callable[[float], bool]) -> list[T]:
    """Return the results of the steps up to the first that is silent for too long, or raise what a step raised."""
    worker = _Worker()
    results = []
    # A bare lock, since an exception from a signal handler can leave an `Event` or a `join` broken.
    running = threading.Lock()
    running.acquire()

    def work() -> None:
        _worker.set(worker)
        try:
            for step in steps:
                keep_alive()
                results.append(step())
        except BaseException as error:
            worker.error = error
        worker.is_done = True
        running.release()

    try:
        thread = in_background(functools.partial(contextvars.copy_context().run, work), or_now=False)
        if thread is None:
            return [step() for step in steps]
        while not running.acquire(timeout=POLL):
            keep_alive()
            worker.silence += POLL
            if worker.silence >= LEAST_TIME and is_stalled(worker.silence):
                worker.is_abandoned = True
                return results[:]
    except BaseException:
        worker.is_abandoned = True
        if not worker.is_done:
            running.acquire(timeout=_TIME_TO_CLEAN_UP)  # It ends and reaps its child processes.
        raise
    thread.join()
    if worker.error:
        raise worker.error
    return results


_recent_threads: collections.deque[threading.Thread] = collections.deque(maxlen=32)
"""Keeps a `Thread` from being freed in the main thread. That runs a callback, and Python drops what a signal handler
raises within a callback. Here a later thread frees it."""


def in_background(work: Callable[[], None], *, or_now: bool = True) -> threading.Thread | None:
    """Start `work` in a thread that does not keep the process alive.

    If the process may have no more threads, or is shutting down, do it `or_now`, and return None.
    """

    def work_as_ours() -> None:
        _recent_threads.append(threading.current_thread())
        # A watch's native library tells our threads by the name that the system has for them.
        with contextlib.suppress(OSError), open("/proc/thread-self/comm", "wb", buffering=0) as name:
            name.write(OWN_THREADS.encode())
        work()

    thread = threading.Thread(target=work_as_ours, name=OWN_THREADS, daemon=True)
    is_over = threading.Lock()
    is_over.acquire()

    def start() -> None:
        try:
            with contextlib.suppress(RuntimeError):
                thread.start()
        finally:
            is_over.release()

    # `Thread.start` turns what a signal handler raises within it into an error of its own. So in place of the main
    # thread a bare one calls it, since no handler runs there.
    try:
        if is_supervised():
            start()
        else:
            _thread.start_new_thread(start, ())
        is_over.acquire()
    except RuntimeError as error:
        is_from_handler = error.__traceback__ is not None and error.__traceback__.tb_next is not None
        if is_from_handler:
            raise
    if thread.ident is not None:
        return thread
    if or_now:
        work()
    return None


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
    worker.silence = 0.0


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
    results = _supervise([work], lambda _: not remaining(deadline))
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

    results = _supervise([attempt], lambda _: not remaining(deadline))
    if not results:
        warn(failure, TimeLimitError(NO_ANSWER))
    return results[0] if results else None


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
        results += _supervise(steps[len(results) :], lambda silence: silence >= remaining(deadline))
        if len(results) < len(steps):
            results.append(TimeLimitError(NO_ANSWER))
            stalls += 1
    untried = TimeLimitError("it was not read, as others gave no answer within the time limit")
    return results + [untried] * (len(steps) - len(results))


def try_each(deadline: float, action: Callable[[Item], T], items: Sequence[Item]) -> list[T | Exception]:
    """Return an action's result for each of many files, or its error. None is begun late, or after two stalls."""

    def attempt(item: Item) -> T | Exception:
        try:
            require_time_left(deadline, "reading")
            return action(item)
        except Exception as error:
            return error

    return [*each(deadline, [functools.partial(attempt, item) for item in items], most_stalls=2)]

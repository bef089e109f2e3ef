"""Errors and messages: one line, no credentials, and no harm from a broken standard error."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .._observer.patches import after_import
from .._secrets.redaction import redact
from .text import encodable, printable

if TYPE_CHECKING:
    import logging

Progress = Callable[[str], None]
"""Is told each step as it begins."""


class NshenvError(Exception):
    """Something nshenv was asked to do cannot be done. The message says why.

    Example:
        try:
            record = nshenv.load("model.pt")
        except nshenv.NshenvError as error:
            sys.exit(str(error))
    """

    diff: Any = None
    """The differences, if the error is a `MismatchError`; otherwise None."""


class MissingExtraError(NshenvError, ImportError):
    """An integration was imported without the package that it integrates."""

    def __init__(self, extra: str) -> None:
        super().__init__(
            f"nshenv.{extra} needs the {extra} package: install nshenv with its extra, nshenv[{extra}], "
            f"as in `pip install './nshenv[{extra}]'`"
        )


def describe(error: BaseException) -> str:
    """A message for `error` that holds no credentials."""
    if isinstance(error, NshenvError):
        text = str(error)
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        text = f"{type(error).__name__}: {error}"
    return redact(encodable(text))


def logger() -> "logging.Logger":
    """Return nshenv's logger. It is for the modules that `nshenv run` waits for, as `logging` is slow to import."""
    import logging

    return logging.getLogger("nshenv")


def warn(what: str, error: Exception) -> None:
    """Log what went wrong, and why, on one line and without credentials."""
    logger().warning("%s", printable(f"{what}: {describe(error)}"))


@contextlib.contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _discard_sigpipe() -> None:
    if signal.SIGPIPE in signal.sigpending():
        signal.sigwait([signal.SIGPIPE])


def _can_flush() -> bool:
    try:
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError) as error:
        if isinstance(error, TimeoutError):
            raise  # It is a signal handler's.
        return False
    return True


@contextlib.contextmanager
def harmless_writes() -> Iterator[None]:
    """Within the block, a write to a standard error that is full, dead or closed has no effect."""
    with signals_blocked([signal.SIGPIPE]), contextlib.ExitStack() as afterwards:
        if signal.SIGPIPE not in signal.sigpending():
            afterwards.callback(_discard_sigpipe)  # A job may have set that signal to end it.
        # What the job itself has left in the buffer is not ours to discard.
        was_empty = _can_flush()
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise  # It is a signal handler's.
        except ValueError:
            if not getattr(sys.stderr, "closed", False):
                raise
        raw = getattr(getattr(sys.stderr, "buffer", None), "raw", None)
        if was_empty and not _can_flush() and raw is not None:
            # Python would try the buffer again at exit, and then exit with 120. It has no way to be cleared, so for
            # one flush its file takes everything and writes nothing.
            raw.write = len
            try:
                _can_flush()
            finally:
                del raw.write


def log_progress(step: str) -> None:
    """Log a step at INFO level, for callers that have no status line."""
    logger().info("%s", printable(step))


def _guard_handlers(logging: Any) -> None:
    """The handlers are the job's, so this goes around them all."""
    log = logging.getLogger("nshenv")
    log.callHandlers = harmless_writes()(log.callHandlers)


after_import("logging", _guard_handlers)

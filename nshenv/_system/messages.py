"""Writing nshenv's messages so that a broken standard error costs the message and nothing else."""

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def _without_sigpipe() -> Iterator[None]:
    """Discard the SIGPIPE of a write within the block. A job may have set that signal to end it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    was_pending = signal.SIGPIPE in signal.sigpending()
    try:
        yield
    finally:
        if not was_pending and signal.SIGPIPE in signal.sigpending():
            signal.sigwait([signal.SIGPIPE])
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _can_flush() -> bool:
    try:
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError) as error:
        if isinstance(error, TimeoutError):
            raise  # It is a signal handler's.
        return False
    return True


def _discard_buffered() -> None:
    """Empty the buffer of standard error. Python would try it again at exit, and then exit with 120."""
    raw = getattr(getattr(sys.stderr, "buffer", None), "raw", None)
    if raw is None:
        return
    # A buffer has no way to be cleared, so for one flush its file takes everything and writes nothing.
    raw.write = len
    try:
        _can_flush()
    finally:
        del raw.write


@contextlib.contextmanager
def harmless_writes() -> Iterator[None]:
    """Within the block, a write to a standard error that is full, dead or closed has no effect."""
    with _without_sigpipe():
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
        if was_empty and not _can_flush():
            _discard_buffered()


def protect(logger: logging.Logger) -> None:
    """Make a logger's writes harmless. Its handlers are the job's, so this goes around them all."""
    call_handlers = logger.callHandlers

    def call_harmlessly(record: logging.LogRecord) -> None:
        with harmless_writes():
            call_handlers(record)

    logger.callHandlers = call_harmlessly  # type: ignore[method-assign]

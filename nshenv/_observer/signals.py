"""Telling `nshenv run` which signals the command has handled."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A program gets these from its own timers and children, often many times a second.
_NOT_REPORTED = (_signal.SIGALRM, _signal.SIGVTALRM, _signal.SIGPROF, _signal.SIGCHLD, _signal.SIGIO)


class _ReportingHandler:
    """A program's signal handler, which first repeats the signal to nshenv's listener."""

    def __init__(self, handler: Any, parent: int, listener: int) -> None:
        self.handler = handler
        self._parent = parent
        self._listener = listener

    def __call__(self, number: int, frame: Any) -> Any:
        try:
            # A forked child has another parent. And once nshenv is gone, the listener's id may be a stranger's.
            if os.getppid() == self._parent:
                os.kill(self._listener, number)
        except (ProcessLookupError, PermissionError):
            pass
        try:
            return self.handler(number, frame)
        except BaseException as error:
            if error.__traceback__:
                error.__traceback__ = error.__traceback__.tb_next  # Leave this frame out of the traceback.
            raise


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _ReportingHandler) else handler


def report_handled(parent: int, listener: int) -> None:
    """If this process is the command itself, wrap each handler that it installs. It is never shown a wrapper.

    `pkill -f train.py` signals both it and `nshenv run`. nshenv must then not pass its own signal on, and only the
    command can know that it has had one.
    """
    # Without `sigwaitinfo`, the listener could not tell our reports from other signals.
    if os.getppid() != parent or not hasattr(_signal, "sigwaitinfo"):
        return
    set_handler = _signal.signal
    get_handler = _signal.getsignal

    def signal(number: int, handler: Any) -> Any:
        if callable(handler) and number not in _NOT_REPORTED:
            handler = _ReportingHandler(handler, parent, listener)
        return _unwrapped(set_handler(number, handler))

    def getsignal(number: int) -> Any:
        return _unwrapped(get_handler(number))

    signal.__doc__ = set_handler.__doc__
    getsignal.__doc__ = get_handler.__doc__
    _signal.signal = signal
    _signal.getsignal = getsignal
    # Python has installed this one already. A second KeyboardInterrupt would cut short the job's cleaning up.
    if get_handler(_signal.SIGINT) is _signal.default_int_handler:
        signal(_signal.SIGINT, _signal.default_int_handler)

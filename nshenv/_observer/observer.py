"""Telling a watch what this process does, from an audit hook, and `nshenv run` which signals it has handled."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import os
import stat
import sys
import time

from . import log, torch_state
from .open_files import files_being_read, opens_for_writing
from .variables import Setting, settings, unwatched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_EVENTS = frozenset(
    ("open", "exec", "import", "os.rename", "os.mkdir", "sqlite3.connect", "ctypes.dlopen", "sys.excepthook")
)
_SECONDS_TO_SETTLE = 30.0
_FREE_SAMPLES = 200
"""torch's state is read at each of this many new files, and after that once a second at most."""
_MAX_ERROR = 4000
# A program gets these from its own timers and children, often many times a second.
_NOT_REPORTED = (_signal.SIGALRM, _signal.SIGVTALRM, _signal.SIGPROF, _signal.SIGCHLD, _signal.SIGIO)


def observers() -> list[Any]:
    """Return this process's observers. They hang on `sys`, since this file may be loaded under two names."""
    found: list[Any] = vars(sys).setdefault("_nshenv_observers", [])
    return found


def _is_folder(path: Any) -> bool:
    return not isinstance(path, int) and os.access(os.path.join(os.fsdecode(path), "."), os.F_OK)


class Observer:
    """Logs, for one watch, what this process and those forked from it do."""

    def __init__(self, setting: Setting, command: list[str] | None = None, cwd: str | None = None) -> None:
        """Begin to observe. An audit hook cannot be removed, so one serves all observers."""
        self.setting = setting
        self.start_variables = dict(os.environ)
        self.log = log.Log(setting)
        self._gate = os.path.join(setting.folder, setting.tag + log.GATE)
        self.must_wait = self._is_gate_closed()
        self._torch = torch_state.TorchState()
        self._last_state: object = None
        self._thread = _thread.get_ident()
        self._process = os.getpid()
        self._began = time.monotonic()
        self._samples = 0
        self._next_sample = 0.0
        self._has_failed = False
        options = [f"-X{name}={value}" for name, value in sorted(sys._xoptions.items())]
        # The names are those of the watch's `Process`, here and in each `update`.
        process = {
            "id": self._process,
            "host": os.uname().nodename,
            "started": time.time(),
            "command": command or list(getattr(sys, "orig_argv", [sys.executable, *sys.argv])),
            "cwd": cwd or os.getcwd(),
            "variables": unwatched(os.environ),
            "flags": ["-O"] * sys.flags.optimize + options,
            "is_piped": os.access("/dev/stdin", os.F_OK) and stat.S_ISFIFO(os.stat("/dev/stdin").st_mode),
            "is_waiting": self.must_wait,
        }
        interpreter = (sys.executable, sys.version, sys.implementation.name, sys.prefix, list(sys.path))
        self.log.note(process=process, interpreter=interpreter, base_prefix=sys.base_prefix)
        observers().append(self)
        if not hasattr(sys, "_nshenv_hook"):
            vars(sys)["_nshenv_hook"] = True
            torch_state.add_audit_hook(_tell_observers, _EVENTS)

    def carefully(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Do something for the watch. Its failure is logged, if that can be done, and never reaches the program."""
        try:
            action(*arguments, **options)
        except Exception as error:
            if torch_state.is_from_signal_handler(error):
                raise
            # The program's own call is about to fail on such a path too.
            is_of_path = isinstance(error, (FileNotFoundError, UnicodeError))
            if not self._has_failed and not is_of_path:
                self._has_failed = True
                reason = f"watching a process failed ({type(error).__name__})"
                self.carefully(self.log.write, log.MISSED, reason.encode())

    def note(self, **note: object) -> None:
        """Tell the watch something that the program declared."""
        self.carefully(self.log.note, **note)

    def _sample_torch(self, *, is_last: bool = False) -> None:
        now = time.monotonic()
        if _thread.get_ident() != self._thread or (now < self._next_sample and not is_last):
            return
        self._samples += 1
        self._next_sample = float("inf")  # Reading the state may itself open a file.
        try:
            state = self._torch.read(is_settled=is_last or now > self._began + _SECONDS_TO_SETTLE)
        finally:
            self._next_sample = now + 1 if self._samples > _FREE_SAMPLES else now
        if state is not None and state != self._last_state:
            self._last_state = state
            self.log.note(update={"torch" if os.getpid() == self._process else "forked_torch": state})

    def _opened(self, path: Any, mode: str | None, flags: int) -> None:
        is_written = opens_for_writing(mode, flags)
        if isinstance(path, int) or (is_written and _is_folder(path)):
            return  # `tempfile` opens its files through their folder.
        is_updated = flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
        kind = log.WRITTEN if is_written and not (is_updated and os.access(path, os.F_OK)) else log.READ
        if self.log.add(kind, path) and "-packages" not in str(path):
            self._sample_torch()

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Log what an audit event says."""
        first = arguments[0]
        if event == "open":
            self._opened(*arguments)
        elif event == "exec":
            self.log.add(log.SOURCE, first.co_filename)
        elif event == "import":
            self._torch.notice_import()
            self.log.add(log.SOURCE, arguments[1])  # Only a compiled module comes with its file.
        elif event == "ctypes.dlopen":
            self.log.add(log.FOUND_OPEN, first)
        elif event == "sqlite3.connect":
            self.log.add(log.READ if os.access(first, os.F_OK) or first == ":memory:" else log.WRITTEN, first)
        elif event == "os.rename":
            self.log.add(log.MADE if _is_folder(first) else log.WRITTEN, arguments[1])
        elif event == "os.mkdir" and not _is_folder(first):
            self.log.add(log.MADE, first)
        elif event == "sys.excepthook":
            _, kind, error, _ = arguments
            self.log.note(update={"error": (time.time(), kind.__name__, str(error)[-_MAX_ERROR:])})

    def add_loaded_modules(self) -> None:
        """Log the modules that were imported before this observer began."""
        for module in list(sys.modules.values()):
            if isinstance(module, type(sys)):
                # Not `getattr`, which would make a lazy module load.
                file = object.__getattribute__(module, "__dict__").get("__file__")
                self.carefully(self.log.add, log.EARLIER_SOURCE, file)

    def _is_gate_closed(self) -> bool:
        """Return whether the watch holds the lock on its gate. The system releases it if the watch is killed."""
        try:
            descriptor = os.open(self._gate, os.O_RDONLY)
        except OSError as error:
            if error.errno is None:
                raise  # It is a signal handler's.
            return False
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except OSError:
            return True  # It is locked, or this file system has no locks and the file alone must tell.
        finally:
            os.close(descriptor)
        return False

    def await_verdict(self) -> None:
        """Wait until the watch has checked this interpreter against its lock, and exit if it is refused."""
        name = os.path.basename(self.log.path)
        given_up = time.monotonic() + log.WAIT_FOR_VERDICT
        while time.monotonic() < given_up:
            is_closed = self._is_gate_closed()
            # A listing, since a network file system remembers for a while that a name was not there.
            names = os.listdir(self.setting.folder)
            if name + log.REFUSED in names:
                self.carefully(os.unlink, self.log.path + log.REFUSED)  # The watch waits for this.
                os._exit(1)
            if name + log.GO_ON in names or not is_closed:
                return
            time.sleep(0.02)
        os.unlink(self._gate)  # The watch does not answer, so spare the next process the wait.

    def _log_last_state(self) -> None:
        for path in files_being_read("self"):
            self.log.add(log.FOUND_OPEN, path)
        if os.getpid() == self._process:
            shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
            cells = shell.history_manager.input_hist_raw[1:] if shell else ()
            self.log.note(update={"has_ended": True, "cells": list(map(str, cells))})
        # Where there is no /proc, this ends here.
        with open("/proc/self/status", "rb") as status:
            peak = sum(int(line.split()[1]) << 10 for line in status if line.startswith(b"VmHWM:"))
        self.log.note(peak_memory=peak)

    def stop(self) -> None:
        """Log the last state, and stop observing."""
        if self in observers():
            observers().remove(self)
            self.carefully(self._sample_torch, is_last=True)
            self.carefully(self._log_last_state)


def _tell_observers(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and type(arguments[0]) is str:
        if arguments[0].endswith(".pyc"):
            return  # Its source is named when it is run.
        for observer in observers():
            if arguments[0] == observer.log.path:
                return
    if event == "exec" and getattr(arguments[0], "co_filename", "<").startswith("<"):
        return  # Code that was made at run time, as for each dataclass.
    if not log.is_own_thread():
        for observer in observers()[:]:
            observer.carefully(observer.hear, event, arguments)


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


def _report_handled_signals(parent: int, listener: int) -> None:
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


def start_from_environment() -> None:
    """Observe this process, from its start to its exit, for each watch that its variables name."""
    if os.environ.get(log.GUARD_VARIABLE):
        from .guard import Guard

        torch_state.add_audit_hook(Guard(os.environ[log.GUARD_VARIABLE]).check)
    for setting in settings():
        if os.path.isdir(setting.folder):
            observer = Observer(setting)
            # A shell may have redirected a file to this process.
            observer.carefully(observer.log.add, log.READ, os.path.realpath("/proc/self/fd/0"))
            atexit.register(observer.stop)
            if setting.signal_listener:
                observer.carefully(_report_handled_signals, *map(int, setting.signal_listener.split()))
            if observer.must_wait:
                observer.carefully(observer.await_verdict)

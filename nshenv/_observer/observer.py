"""Telling a watch what this process does, from an audit hook."""

from __future__ import annotations

import _thread
import atexit
import os
import stat
import sys
import time

from . import torch_state
from .log import (
    EARLIER_SOURCE,
    FOUND_OPEN,
    GATE,
    GO_ON,
    GUARD_VARIABLE,
    MADE,
    MISSED,
    OWN_THREADS,
    READ,
    REFUSED,
    SOURCE,
    WAIT_FOR_VERDICT,
    WATCH_VARIABLE,
    WRITTEN,
    Log,
    Setting,
    settings_in,
)
from .open_files import mapped_files, open_files, opens_for_writing
from .paths import PathLog
from .signals import report_handled_signals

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


def observers() -> list[Any]:
    """Return this process's observers. They hang on `sys`, since this file may be loaded under two names."""
    found: list[Any] = vars(sys).setdefault("_nshenv_observers", [])
    return found


def _is_from_signal_handler(error: BaseException) -> bool:
    """Return whether an exception came out of a function that was given the frame which it interrupted."""
    step = error.__traceback__
    while step and step.tb_next:
        given = list(step.tb_next.tb_frame.f_locals.values())
        given += [item for value in given if type(value) is tuple for item in value]
        if any(value is step.tb_frame for value in given):
            return True
        step = step.tb_next
    return False


def _is_folder(path: Any) -> bool:
    return not isinstance(path, int) and os.access(os.path.join(os.fsdecode(path), "."), os.F_OK)


def _peak_memory() -> int:
    """Return the most memory that this process has had, in bytes; 0 where there is no /proc."""
    if not os.access("/proc/self/status", os.R_OK):
        return 0
    with open("/proc/self/status", "rb") as status:
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith(b"VmHWM:"))


def _notebook_cells() -> list[str]:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return [] if shell is None else [str(cell) for cell in shell.history_manager.input_hist_raw[1:]]


def _is_gate_closed(setting: Setting) -> bool:
    """Return whether a watch holds the lock on its gate. The system releases it if the watch is killed."""
    if not setting.is_gated:
        return False
    try:
        descriptor = os.open(os.path.join(setting.folder, setting.tag + GATE), os.O_RDONLY)
    except OSError:
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError:
        return True  # It is locked, or this file system has no locks and the file alone must tell.
    finally:
        os.close(descriptor)
    return False


class Observer:
    """Logs, for one watch, what this process and those forked from it do."""

    def __init__(self, setting: Setting, command: list[str] | None, cwd: str | None) -> None:
        self.setting, self.start_variables = setting, dict(os.environ)
        self._log = Log(setting)
        self.log_path = self._log.path
        self.must_wait = _is_gate_closed(setting)
        self._paths = PathLog(self._log)
        self._torch = torch_state.TorchState()
        self._last_state: object = None
        self._thread, self._process, self._began = _thread.get_ident(), os.getpid(), time.monotonic()
        self._samples, self._next_sample = 0, 0.0
        self._has_failed = False
        self._log.note(
            process=self._process,
            host=os.uname().nodename,
            time=time.time(),
            command=command or list(getattr(sys, "orig_argv", [sys.executable, *sys.argv])),
            cwd=cwd or os.getcwd(),
            variables=self.start_variables,
            interpreter=(sys.executable, sys.version, sys.implementation.name, sys.prefix, list(sys.path)),
            is_piped=os.access("/dev/stdin", os.F_OK) and stat.S_ISFIFO(os.stat("/dev/stdin").st_mode),
            is_waiting=self.must_wait,
            base_prefix=sys.base_prefix,
            flags=["-O"] * sys.flags.optimize
            + [f"-X{name}={value}" for name, value in sorted(sys._xoptions.items())],
        )

    def carefully(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Do something for the watch. Its failure is logged, if that can be done, and never reaches the program."""
        try:
            action(*arguments, **options)
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            # The program's own call is about to fail on such a path too.
            is_of_path = isinstance(error, (FileNotFoundError, UnicodeError))
            if not self._has_failed and not is_of_path:
                self._has_failed = True
                self.carefully(
                    self._log.write, MISSED, f"watching a process failed ({type(error).__name__})".encode()
                )

    def note(self, **note: object) -> None:
        """Tell the watch something that the program declared."""
        self.carefully(self._log.note, **note)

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
            self._log.note(torch=state, is_forked=os.getpid() != self._process)

    def _opened(self, path: Any, mode: str | None, flags: int) -> None:
        is_written = opens_for_writing(mode, flags)
        if is_written and _is_folder(path):
            return  # `tempfile` opens its files so.
        is_updated = flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
        kind = WRITTEN if is_written and not (is_updated and os.access(path, os.F_OK)) else READ
        if self._paths.add(kind, path) and "-packages" not in str(path):
            self._sample_torch()

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Log what an audit event says."""
        first = arguments[0]
        if event == "open":
            if not isinstance(first, int):
                self._opened(*arguments)
        elif event == "exec":
            self._paths.add(SOURCE, first.co_filename)
        elif event == "import":
            self._torch.notice_import()
            if arguments[1]:  # Only a compiled module comes with its file.
                self._paths.add(SOURCE, arguments[1])
        elif event == "ctypes.dlopen":
            self._paths.add(FOUND_OPEN, first)
        elif event == "sqlite3.connect":
            self._paths.add(READ if os.access(first, os.F_OK) or first == ":memory:" else WRITTEN, first)
        elif event == "os.rename":
            self._paths.add(MADE if _is_folder(first) else WRITTEN, arguments[1])
        elif event == "os.mkdir":
            if not _is_folder(first):
                self._paths.add(MADE, first)
        else:
            _, kind, error, _ = arguments
            self._log.note(error=(kind.__name__, str(error)[-_MAX_ERROR:]), time=time.time())

    def add_loaded_modules(self) -> None:
        """Log the modules that were imported before this observer began."""
        for module in list(sys.modules.values()):
            if isinstance(module, type(sys)):
                # Not `getattr`, which would make a lazy module load.
                self.carefully(
                    self._paths.add,
                    EARLIER_SOURCE,
                    object.__getattribute__(module, "__dict__").get("__file__"),
                )

    def add_standard_input(self) -> None:
        """Log the file that a shell has redirected to this process, if it has."""
        self._paths.add(READ, os.readlink("/proc/self/fd/0"))

    def await_verdict(self) -> None:
        """Wait until the watch has checked this interpreter against its lock, and exit if it is refused."""
        folder, name = os.path.split(self._log.path)
        given_up = time.monotonic() + WAIT_FOR_VERDICT
        while time.monotonic() < given_up:
            is_closed = _is_gate_closed(self.setting)
            # A listing, since a network file system remembers for a while that a name was not there.
            names = os.listdir(folder)
            if name + REFUSED in names:
                os._exit(1)
            if name + GO_ON in names or not is_closed:
                return
            time.sleep(0.02)
        # The watch does not answer, so spare the next process the wait.
        os.unlink(os.path.join(folder, self.setting.tag + GATE))

    def _log_last_state(self) -> None:
        for path, is_written in {**mapped_files("self"), **open_files("self")}.items():
            if not is_written:
                self._paths.add(FOUND_OPEN, path)
        self._log.note(
            peak_memory=_peak_memory(), cells=_notebook_cells(), has_ended=os.getpid() == self._process
        )

    def stop(self) -> None:
        """Log the last state, and stop observing."""
        if self in observers():
            observers().remove(self)
            self.carefully(self._sample_torch, is_last=True)
            self.carefully(self._log_last_state)


_guards: list[Callable[[str, tuple[Any, ...]], None]] = []
_awaiting_torch: list[Callable[[], bool]] = []


def _meet_torch() -> None:
    _awaiting_torch[:] = [step for step in _awaiting_torch if not step()]


def _tell_observers(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and type(arguments[0]) is str:
        if arguments[0].endswith(".pyc"):
            return  # Its source is named when it is run.
        for observer in observers():
            if arguments[0] == observer.log_path:
                return
    if event == "exec" and getattr(arguments[0], "co_filename", "<").startswith("<"):
        return  # Code that was made at run time, as for each dataclass.
    threading = sys.modules.get("threading")
    thread = getattr(threading, "_active", {}).get(_thread.get_ident())
    if getattr(thread, "name", None) == OWN_THREADS:
        return
    for observer in observers()[:]:
        observer.carefully(observer.hear, event, arguments)
        if event == "import" and _awaiting_torch and "torch" in sys.modules:
            observer.carefully(_meet_torch)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    # Python calls this for every audit event, even `id`, so it does one test and no more.
    if event in _EVENTS:
        _tell_observers(event, arguments)


def _on_torch_save(path: Any) -> None:
    for listener in (*_guards, _hook):
        listener("open", (path, "wb", 0))


def start(setting: Setting, command: list[str] | None = None, cwd: str | None = None) -> Observer:
    """Begin to observe this process for a watch. The hook cannot be removed, so one serves all observers."""
    observer = Observer(setting, command, cwd)
    observers().append(observer)
    if not hasattr(sys, "_nshenv_hook"):
        vars(sys)["_nshenv_hook"] = _hook
        _awaiting_torch.append(
            lambda: all(torch_state.hide_from_compiler(hook.__code__) for hook in (_hook, *_guards))
        )
        _awaiting_torch.append(lambda: torch_state.report_saves(_on_torch_save))
        observer.carefully(_meet_torch)
        sys.addaudithook(_hook)
    return observer


def start_from_environment() -> None:
    """Observe this process, from its start to its exit, for each watch that its variables name."""
    if os.environ.get(GUARD_VARIABLE):
        from .guard import Guard

        guard = Guard(os.environ[GUARD_VARIABLE])
        sys.addaudithook(guard.check)
        _guards.append(guard.check)
    for setting in settings_in(os.environ.get(WATCH_VARIABLE, "")):
        if os.path.isdir(setting.folder):
            observer = start(setting)
            observer.carefully(observer.add_standard_input)
            atexit.register(observer.stop)
            if setting.signal_listener:
                observer.carefully(report_handled_signals, *map(int, setting.signal_listener.split()))
            if observer.must_wait:
                observer.carefully(observer.await_verdict)

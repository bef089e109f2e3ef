"""Telling a watch what only a Python knows of itself: its interpreter, arguments, seeds, and how it ended."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from . import audit, log, signals, torch_state
from .libraries import Libraries, notebook_cells
from .patches import is_from_signal_handler
from .variables import NO_STEPS, Setting, settings, unwatched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SECONDS_TO_SETTLE = 30.0
_FREE_SAMPLES = 50
"""The seeds and switches are read this often, and after that once a second at most."""
_SECONDS_BETWEEN_METRICS = 5.0
_WAIT_TO_BE_ENDED = 60.0
_MAX_ERROR = 4000


def observers() -> list[Any]:
    """Return this process's observers. They hang on `sys`, since this file may be loaded under two names."""
    found: list[Any] = vars(sys).setdefault("_nshenv_observers", [])
    return found


def _tell_observers(method: str, *arguments: Any) -> None:
    for observer in observers()[:]:
        observer.carefully(getattr(observer, method), *arguments)


def _uncaught_error() -> tuple[float, str, str] | None:
    """Return the time, and the class and message of the exception that is ending this process, if one is."""
    error = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    # A test runner or a notebook leaves one there that it has caught.
    if error is None or traceback is None or traceback.tb_frame.f_back is not None:
        return None
    return time.time(), type(error).__name__, str(error)[-_MAX_ERROR:]


class Observer:
    """Logs, for one watch, what this process and those forked from it do."""

    def __init__(
        self, setting: Setting, has_library: bool, command: Any = None, cwd: str | None = None
    ) -> None:
        """Begin to observe. `has_library` says whether the native library logs this process's files for this watch."""
        self.setting = setting
        self.start_variables = dict(os.environ)
        self.log = log.Log(setting)
        self._has_library = has_library
        self._gate = os.path.join(setting.folder, setting.tag + log.GATE)
        self.must_wait = self._is_gate_closed()
        self._last_state: object = None
        self._thread = _thread.get_ident()
        self._began = time.monotonic()
        self._is_working = False
        self._samples = 0
        self._next_sample = 0.0
        self._new_metrics: dict[str, str] = {}
        self._metrics_calls = 0
        self._next_metrics = 0.0
        self._has_failed = False
        options = [f"-X{name}={value}" for name, value in sorted(sys._xoptions.items())]
        # The names are those of the watch's `Process`, here and in each `update`.
        process = {
            "id": self.log.process_id,
            "host": os.uname().nodename,
            "started": time.time(),
            "command": command or list(getattr(sys, "orig_argv", [sys.executable, *sys.argv])),
            "cwd": cwd or os.getcwd(),
            "flags": ["-O"] * sys.flags.optimize + options,
            "standard_input": os.stat("/dev/stdin").st_ino if os.access("/dev/stdin", os.F_OK) else None,
            "has_library": has_library,
            "is_waiting": self.must_wait,
        }
        interpreter = (sys.executable, sys.version, sys.implementation.name, sys.prefix, list(sys.path))
        variables = unwatched(os.environ)
        self.log.note_with_variables(
            variables, process=process, interpreter=interpreter, base_prefix=sys.base_prefix
        )

        # Neither a patch nor an audit hook can be taken back, so one of each serves all observers.
        if not hasattr(sys, "_nshenv_libraries"):
            vars(sys)["_nshenv_libraries"] = Libraries(_tell_observers)
        self._libraries: Libraries = vars(sys)["_nshenv_libraries"]
        if not has_library and not hasattr(sys, "_nshenv_hook"):
            vars(sys)["_nshenv_hook"] = True
            audit.add_hook(_on_audit_event, audit.FILE_EVENTS)
        self._marks: Any = None
        self._autocast: set[Any] = set()
        if setting.steps != NO_STEPS:
            self._libraries.follow_optimizers()
        observers().append(self)

    def carefully(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Do something for the watch. Its failure is logged, if that can be done, and never reaches the program."""
        try:
            action(*arguments, **options)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            # The program's own call is about to fail on such a path too.
            is_of_path = isinstance(error, (FileNotFoundError, UnicodeError))
            if self._has_failed or is_of_path:
                return
            self._has_failed = True
            if isinstance(error, OSError):
                self.carefully(self.log.mark_incomplete)
            else:
                self.carefully(
                    self.log.write, log.MISSED, f"watching a process failed ({type(error).__name__})"
                )

    def note(self, **note: object) -> None:
        """Tell the watch something that the program declared."""
        self.carefully(self.log.note, **note)

    # What the libraries and the audit hook tell

    def log_state(self, is_working: bool = False, is_last: bool = False) -> None:
        """Log the seeds, if they have changed. So too torch's switches, once the program has set itself up."""
        now = time.monotonic()
        if _thread.get_ident() != self._thread or (now < self._next_sample and not is_last):
            return
        self._samples += 1
        self._next_sample = now + 1 if self._samples > _FREE_SAMPLES else now
        self._is_working = self._is_working or is_working or is_last
        is_settled = is_last or now > self._began + _SECONDS_TO_SETTLE
        torch = torch_state.read(self._libraries.torchs_own_seed, is_settled=is_settled)
        if torch and not self._is_working:
            torch["switches"] = None
        state: dict[str, object] = {"torch": torch, "seeds": dict(self._libraries.seeds)}
        if os.getpid() != self.log.process_id:
            state = {"forked_torch": torch} if torch else {}
        if state and state != self._last_state:
            self._last_state = state
            self.log.note(update=state)

    def seeded(self, generator: str, seed: object) -> None:
        self._libraries.set_seed(generator, seed)
        self.log_state()

    def made_without_seed(self, library: str) -> None:
        self._libraries.add_unseeded(library)

    def built(self, builder: Any) -> None:
        """Log the files from which a builder of `datasets` has made its data set, now or in an earlier run."""
        for files in (builder.config.data_files or {}).values():
            for file in map(str, files):
                if "://" not in file:
                    self.log.add(log.READ, file)
            # Those of a repository on the hub differ only after its revision.
            remote = {"/".join(file.split("/")[:5]) for file in map(str, files) if file.startswith("hf://")}
            if remote:
                self.log.note(hub=sorted(remote))

    def add_model(self, model: object) -> None:
        """Note a module that was built before this observer began."""
        if hasattr(model, "_parameters") and self._libraries.modules is not None:
            self._libraries.modules[id(model)] = model

    def _marker(self) -> Any:
        if self._marks is None:
            from .marks import Marks

            self._marks = Marks(lambda **mark: self.log.note(marked=mark, by=os.getpid()))
        return self._marks

    def before_step(self, optimizer: Any, torch: Any) -> None:
        if self.setting.steps == NO_STEPS:
            return
        track = self._mark(
            lambda marks: marks.before_step(
                optimizer, torch, self._libraries.modules, torch_state.is_first_rank
            )
        )
        if track and track.weights is not None:
            self.log_state(is_working=True)
        if track and self.setting.steps == f"{track.step - 1}@{track.number}":
            self._stop_here()

    def after_step(self, optimizer: Any, torch: Any) -> None:
        self._mark(lambda marks: marks.after_step(optimizer, torch, self._autocast))

    def entered_autocast(self, dtype: Any) -> None:
        self._autocast.add(dtype)

    def loaded_state(self, optimizer: Any) -> None:
        self._mark(lambda marks: marks.loaded(optimizer))

    def _mark(self, action: Callable[[Any], Any]) -> Any:
        """Do something for the marks. A failure costs only those: all else of the run is still seen."""
        try:
            return action(self._marker())
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return None

    def _stop_here(self) -> None:
        """Wait for `nshenv rerun --steps` to end the whole job, which is not to save, evaluate or requeue."""
        if torch_state.is_first_rank():
            self.log_state(is_last=True)
            self.log.note(stops=True)
        given_up = time.monotonic() + _WAIT_TO_BE_ENDED
        while time.monotonic() < given_up and os.path.isdir(self.setting.folder):
            time.sleep(0.1)
        os._exit(1)

    def add_metrics(self, values: Any, prefix: str = "") -> None:
        """Log the numbers in a mapping: at first each time, and later every few seconds and at the end."""
        for name, value in values.items():
            if hasattr(value, "items"):
                self.add_metrics(value, f"{prefix}{name}.")
            elif getattr(value, "ndim", 0) == 0 or getattr(value, "shape", ()) == (1,):
                value = value.item() if hasattr(value, "item") else value
                if isinstance(value, (int, float)) and not isinstance(value, bool):
                    self._new_metrics[f"{prefix}{name}"] = repr(value)  # A literal has no way to spell `nan`.
        self._metrics_calls += 1
        if self._metrics_calls <= _FREE_SAMPLES or time.monotonic() > self._next_metrics:
            self._log_metrics()

    def add_lightnings_metrics(self, trainer: Any) -> None:
        # The public property may compute metrics, which is a collective call.
        self.add_metrics(trainer._logger_connector._callback_metrics)
        self._log_metrics()

    def _log_metrics(self) -> None:
        self._next_metrics = time.monotonic() + _SECONDS_BETWEEN_METRICS
        metrics, self._new_metrics = self._new_metrics, {}
        if metrics and torch_state.is_first_rank():
            self.log.note(metrics=metrics)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._has_library and arguments[0] != self.log.path:
            audit.log_event(self.log, event, arguments)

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
        path = f"{self.log.path}.{self.log.process_id}"
        name = os.path.basename(path)
        given_up = time.monotonic() + log.WAIT_FOR_VERDICT
        while time.monotonic() < given_up:
            is_closed = self._is_gate_closed()
            # A listing, since a network file system remembers for a while that a name was not there.
            names = os.listdir(self.setting.folder)
            if name + log.REFUSED in names:
                self.carefully(os.unlink, path + log.REFUSED)  # The watch waits for this.
                os._exit(1)
            if name + log.GO_ON in names or not is_closed:
                return
            time.sleep(0.02)
        os.unlink(self._gate)  # The watch does not answer, so spare the next process the wait.

    def _log_last_state(self) -> None:
        if not self._has_library:
            for path in audit.loaded_libraries():
                self.log.add(log.LIBRARY, path)
        peak = 0
        if os.access("/proc/self/status", os.R_OK):
            with open("/proc/self/status", "rb") as status:
                peak = sum(int(line.split()[1]) << 10 for line in status if line.startswith(b"VmHWM:"))
        ending = {"has_ended": True, "cells": notebook_cells(), "unseeded": self._libraries.unseeded()}
        update = ending if os.getpid() == self.log.process_id else {}
        error = _uncaught_error()
        self.log.note(update={**update, "error": error} if error else update, peak_memory=peak)

    def stop(self) -> None:
        """Log the last state, and stop observing."""
        if self in observers():
            observers().remove(self)
            self.carefully(self.log_state, is_last=True)
            self.carefully(self._log_metrics)
            self.carefully(self._log_last_state)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not audit.is_noise(event, arguments) and not log.is_own_thread():
        _tell_observers("hear", event, arguments)


def start_from_environment(has_library: bool) -> None:
    """Observe this process, from its start to its exit, for each watch that its variables name."""
    for setting in settings():
        if os.path.isdir(setting.folder):
            observer = Observer(setting, has_library)
            if not has_library:
                # A shell may have redirected a file to this process.
                observer.carefully(observer.log.add, log.READ, os.path.realpath("/proc/self/fd/0"))
            atexit.register(observer.stop)
            if setting.signal_listener:
                observer.carefully(signals.report_handled, *map(int, setting.signal_listener.split()))
            if observer.must_wait:
                observer.carefully(observer.await_verdict)

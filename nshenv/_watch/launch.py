"""The watch: following a run in a thread, and collecting what its logs and its processes tell."""

import ast
import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._code import frozen
from .._observer import log
from .._observer.observer import Observer, observers
from .._observer.open_files import files_being_read
from .._probes.inputs import BUDGET_SECONDS, Project, as_paths
from .._probes.params import flatten
from .._secrets.redaction import redact
from .._system import environ
from .._system.arguments import is_python, paths_named_by, program_in
from .._system.errors import describe
from .._system.files import PathLike, read_text, write_atomically
from .._system.time_limit import POLL, deadline_in, in_background, or_warning
from .classify import Place, Places, Used
from .logs import LogFolder
from .processes import Ending, Process, Role, reaches_observer, role_of
from .usage import FOUND_OPEN, Usage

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

_MOST_PROCESSES = 2000
_START_TIME_FIELD = 19


class WatchedCommand(NamedTuple):
    """The command that a watch follows."""

    argv: list[str]
    cwd: str
    project: Project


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
    """All that is known of a run so far. One thread at a time may use it, and no failure of its own reaches the run."""

    def __init__(self, command: WatchedCommand, run_dir: Path, logs: LogFolder) -> None:
        self.command = command
        self.logs = logs
        self.usage = Usage(Places((*command.project.folders, command.cwd), str(run_dir)), logs.started_ns)
        self.save: Callable[[], None] = lambda: None
        """Is called now and then, and at the end, on the rank that has a record to write."""
        self.may_run: Callable[[Process], bool] = lambda _: True
        """Hears of each new Python process."""
        self.ending: Ending | None = None
        """None while the run goes on, or if it is not known to have ended."""
        self.processes: dict[str, Process] = {}
        """The observed ones, by the name of their log."""
        self.unobserved: dict[int, Process] = {}
        """Those that run the user's code and have written no log, by process id."""
        self.params: dict[str, Any] | None = None
        self.problems: dict[str, str] = {}
        self.joined: dict[str, Any] = {}
        """What a `record_run` or a callback that joined the attempt has said, such as its record."""
        self.peak_memory = 0
        self._loaded_after_ns = 0
        """For a watch from within, when its process started."""
        self._without_log: dict[int, Process] = {}
        self._found_open: set[str] = set()
        self._told_data_sets: set[str] = set()
        self._writes = bool(logs.setting.record)
        self._process_id = os.getpid()
        self._stop_observing = contextlib.ExitStack()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def main_process(self) -> Process | None:
        """Return the process that stands for the run, which for a watch from within is this one."""
        if self._loaded_after_ns:
            return next((process for process in self.processes.values() if process.id == os.getpid()), None)
        return max([*self.processes.values(), *self.unobserved.values()], key=Process.weight, default=None)

    # Reading the logs

    def _add_process(self, name: str, note: dict[str, Any]) -> None:
        process = Process.from_note(note)
        self.usage.places.add_python((note["interpreter"][3], note["base_prefix"]), process.variables)
        self.usage.places.add_working_folder(process.cwd)
        # The log that tells of a snapshot's making may be read before or after this.
        snapshot = frozen.snapshot_on(process.variables.get("PYTHONPATH", "").split(os.pathsep))
        if snapshot and str(snapshot) not in self.usage.writes.snapshots:
            self.usage.writes.snapshots.append(str(snapshot))
        if len(self.processes) < _MOST_PROCESSES:
            self.processes[name] = process
        if process.role > Role.WORKER:
            for path in paths_named_by(process.argv[1:], process.cwd):
                self.usage.add_named(path, "argument")
        may_run = True
        try:
            may_run = self.may_run(process)
        finally:
            if process.is_waiting:
                self.logs.answer(name, may_run)

    def _declare(self, note: dict[str, Any]) -> None:
        if note["params"] is not None:
            self.params = {**(self.params or {}), **json.loads(note["params"])}
        self.problems |= note["problems"]
        self.usage.writes.outputs.update(note["outputs"])
        for path in note["inputs"]:
            if "://" in path:
                self.usage.unseen.add(f"its input {redact(path)} is a URL, which has no digest")
            else:
                self.usage.add_named(path, "declaration")

    def _take_note(self, name: str, note: dict[str, Any]) -> None:
        if "process" in note:
            self._add_process(name, note)
        elif "peak_memory" in note:
            self.peak_memory = max(self.peak_memory, note["peak_memory"])
        elif "outputs" in note:
            self._declare(note)
        elif "joined" in note:
            # A later one does not take back a refusal.
            self.joined = self.joined | {key: value for key, value in note.items() if value}
        elif name in self.processes:
            vars(self.processes[name]).update(note["update"])

    def _take_entry(self, name: str, kind: bytes, body: bytes) -> None:
        usage = self.usage
        process = self.processes.get(name)
        if kind == log.NOTE:
            if self.logs.is_own(name):
                self._take_note(name, ast.literal_eval(log.unseal(body, self.logs.setting.key)))
        elif kind == log.MISSED:
            usage.unseen.add(body.decode())
        elif kind == log.WRITTEN:
            usage.writes.add_file(os.path.normpath(os.fsdecode(body)))
        elif kind == log.MADE:
            usage.writes.add_made_folder(os.path.normpath(os.fsdecode(body)))
        elif process and process.role is Role.TOOL:
            return
        elif kind in (log.SOURCE, log.EARLIER_SOURCE):
            loaded_after_ns = self._loaded_after_ns if kind == log.EARLIER_SOURCE else 0
            place = usage.add_source(Used.parse(body, "open"), loaded_after_ns)
            if process:
                process.has_sources = process.has_sources or place is Place.USER
                process.package_files += place is Place.PACKAGE
        else:
            usage.add_read(Used.parse(body, "open" if kind == log.READ else FOUND_OPEN))

    def _read_logs(self) -> bool:
        """Take in what was logged since the last call. Return whether there was anything."""
        has_news = False
        for name, kind, body in self.logs.new_entries():
            has_news = True
            try:
                self._take_entry(name, kind, body)
            except Exception as error:
                self.usage.unseen.add(f"a log's entry could not be used ({type(error).__name__})")
        self.usage.take_digests()
        if self.usage.data_sets != self._told_data_sets:
            self._told_data_sets = set(self.usage.data_sets)
            listing = b"".join(os.fsencode(folder) + b"/\0" for folder in self._told_data_sets)
            write_atomically(self.logs.path / log.ROLLED_UP, listing, overwrite=True)
        return has_news

    # Looking from outside

    def _is_observed(self, process: Process) -> bool:
        """Return whether a process has a log, or was forked from one that has."""
        observed = self.processes.values()
        return any(known.id == process.id or known.command[1:] == process.command[1:] for known in observed)

    def _look_at(self, child: Any) -> set[str]:
        """Note whether a process is a Python that may have escaped the observer. Return the files that it reads."""
        command = child.cmdline()
        self.peak_memory = max(self.peak_memory, child.memory_info().rss)
        if not command or not is_python(command[0]):
            return set()
        role = role_of(command[0], program_in(command))
        files = set() if role is Role.TOOL else files_being_read(child.pid)
        is_new = child.pid not in self._without_log and len(self._without_log) < _MOST_PROCESSES
        if role is Role.PROGRAM and is_new:
            process = Process.from_outside(child, command)
            if not self._is_observed(process):
                self._without_log[child.pid] = process
                if not reaches_observer(command, child.environ()):
                    self.unobserved[child.pid] = process
                    self.may_run(process)
        return files

    def _look_at_processes(self, top: int) -> None:
        """Look at a process and its descendants on this node, for what their logs cannot tell."""
        import psutil

        found_open: set[str] = set()
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(top)
            for child in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    found_open |= self._look_at(child)
        for path in found_open - self._found_open:
            with contextlib.suppress(OSError):
                self.usage.add_read(Used.of(path, FOUND_OPEN, os.stat(path)))
        self._found_open = found_open

    # Following

    def _carefully(self, step: Callable[[], object]) -> object:
        """Return what a step returns. If it fails, the record says so."""
        try:
            return step()
        except Exception as error:
            self.usage.unseen.add(f"watching failed: {describe(error)[:200]}")
            return None

    def _follow(self, top: int, first_step: Callable[[], object]) -> None:
        """Read the logs often while they grow, and look and save ever more seldom."""
        began = time.monotonic()
        self._carefully(first_step)
        pause = POLL
        next_look = began + _SHORTEST_BETWEEN_LOOKS / 2
        next_save = began + _FIRST_SAVE
        while not self._stopping.wait(pause):
            before = time.monotonic()
            joined = self.joined
            has_news = self._carefully(self._read_logs)
            now = time.monotonic()
            # A thousand ranks' logs take a while even to list.
            pause = POLL if has_news else max(min(1.1 * pause, _LONGEST_PAUSE), min(20 * (now - before), 10))
            if now >= next_look and self._writes:
                self._carefully(lambda: self._look_at_processes(top))
                next_look = now + min(max((now - began) / 3, _SHORTEST_BETWEEN_LOOKS), _LONGEST_BETWEEN_LOOKS)
            if now >= next_save or self.joined is not joined:
                self._carefully(self.save)
                next_save = now + min(now - began, _LONGEST_BETWEEN_SAVES)

    def start(self, top: int, first_step: Callable[[], object] = lambda: None) -> None:
        """Begin to follow the process `top` and its descendants. `first_step` is work that need not delay them."""
        if self._writes or self.logs.is_gated:
            self._thread = in_background(lambda: self._follow(top, first_step), or_now=False)
        if self._thread is None:
            self.logs.open_gate()  # Nobody would answer.

    def start_from_within(self) -> None:
        """Begin to observe this process, and those that it starts."""
        self._loaded_after_ns = _process_start_ns()
        try:
            observer = Observer(self.logs.setting, self.command.argv, self.command.cwd)
        except OSError as error:
            if error.errno is None:
                raise  # It is a signal handler's.
            self.usage.unseen.add(f"its log could not be written ({error.strerror})")
        else:
            self._stop_observing.callback(observer.stop)
            observer.add_loaded_modules()
        self._stop_observing.enter_context(environ.replaced(self.logs.setting.as_variables()))
        self.start(self._process_id)

    def _save_last(self, ending: Ending | None) -> None:
        if self._thread:
            self._thread.join()
        if not self._writes:
            return
        watched = 1 + self.logs.await_other_ranks(_WAIT_FOR_RANKS if ending and not ending.exit_code else 0)
        size = self.logs.ranks.size
        if watched < size:
            self.usage.unseen.add(f"only {watched} of its {size} ranks were watched to their end")
        self._carefully(self._read_logs)
        # These have now had all their lives to write a log.
        for process in self._without_log.values():
            if not self._is_observed(process):
                self.unobserved[process.id] = process
        self.usage.hasher.finish(BUDGET_SECONDS)
        self.ending = ending
        self.save()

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
            self.usage.hasher.finish(0)
            or_warning("The watch's logs could not be removed", deadline_in(0), self.logs.close)


def declare(params: object = None, inputs: Paths = (), outputs: Paths = ()) -> None:
    """Add to the watch that is under way, be it `nshenv run` or `nshenv.watch`. With none, do nothing.

    Args:
        params: Hyperparameters, as for a capture. A later value replaces an earlier one of the same key.
        inputs: Files and folders that the run reads, such as those that only native code opens.
        outputs: Files and folders whose digests are taken when the run ends.
    """
    if not observers():
        return

    def read() -> dict[str, object]:
        values, failures = ({}, {}) if params is None else flatten(params)
        return {
            "params": None if params is None else json.dumps(values),
            "problems": {f"params.{key}": describe(error) for key, error in failures.items()},
            "inputs": as_paths(inputs),
            "outputs": as_paths(outputs),
        }

    note = or_warning("What was declared is not recorded", deadline_in(_TIME_TO_DECLARE), read)
    for observer in observers():
        if note:
            observer.note(**note)
        else:
            observer.carefully(observer.log.write, log.MISSED, b"a declaration could not be read")

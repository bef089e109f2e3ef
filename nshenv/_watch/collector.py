"""Following a run: reading its logs as they grow, and looking at its processes from outside."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Callable
from typing import Any

from .._code import frozen
from .._observer import log
from .._observer.open_files import mapped_files, open_files
from .._observer.variables import unwatched
from .arguments import absolute, paths_named_by
from .logs import LogFolder, Sighting
from .places import Place
from .processes import Process, Role, is_python, program_in, reaches_observer, role_of
from .usage import Usage

_MOST_PROCESSES = 2000
_MOST_GLIMPSED = 20_000


class Collector:
    """All that is known of a run so far. One thread at a time may use it."""

    def __init__(
        self, logs: LogFolder, usage: Usage, on_process: Callable[[str | None, Process], None]
    ) -> None:
        """`on_process` is called for each new Python process, with the name of its log if it has one."""
        self.usage = usage
        self.processes: dict[str, Process] = {}
        """The observed ones, by the name of their log."""
        self.unobserved: dict[int, Process] = {}
        """Those that run the user's code and have written no log, by process id."""
        self.params: dict[str, Any] | None = None
        self.param_failures: dict[str, str] = {}
        self.outputs: list[str] = []
        self.joined: list[dict[str, Any]] = []
        """The notes of each `record_run` or callback that joined the attempt."""
        self.forked_torch: dict[str, dict[str, Any]] = {}
        self.peak_memory = 0
        self.loaded_after_ns = 0
        """For a watch from within, when its process started."""
        self._logs, self._on_process = logs, on_process
        self._suspects: dict[int, Process] = {}
        self._glimpsed: set[str] = set()
        self._told_data_sets: set[str] = set()

    def add_outputs(self, paths: list[str]) -> None:
        self.outputs += (path for path in paths if path not in self.outputs)
        for path in paths:
            self.usage.writes.add_folder(path)

    def _add_process(self, name: str, note: dict[str, Any]) -> None:
        process = Process.from_note(note)
        self.usage.places.add_python((note["interpreter"][3], note["base_prefix"]), process.variables)
        self.usage.places.add_working_folder(process.cwd)
        snapshot = frozen.snapshot_on(process.variables.get("PYTHONPATH", "").split(os.pathsep))
        if snapshot:
            self.usage.writes.add_snapshot(str(snapshot))
        if len(self.processes) < _MOST_PROCESSES:
            self.processes[name] = process
        if process.role > Role.WORKER:
            for path in paths_named_by(process.argv[1:], process.cwd):
                self.usage.add_named(path, "argument")
        self._on_process(name, process)

    def _declare(self, note: dict[str, Any]) -> None:
        if note["params"] is not None:
            self.params = {**(self.params or {}), **json.loads(note["params"])}
        self.param_failures |= note["failures"]
        self.usage.unseen.update(note["unseen"])
        for path in note["inputs"]:
            self.usage.add_named(path, "declaration")
        self.add_outputs(note["outputs"])

    def _take_note(self, name: str, note: dict[str, Any]) -> None:
        process = self.processes.get(name)
        self.peak_memory = max(self.peak_memory, note.get("peak_memory", 0))
        if "process" in note:
            self._add_process(name, note)
        elif "outputs" in note:
            self._declare(note)
        elif "joined" in note:
            self.joined.append(note)
        elif "torch" in note and note["is_forked"]:
            self.forked_torch[name] = note["torch"]
        elif process and "torch" in note:
            process.torch = note["torch"]
        elif process and "error" in note:
            process.error = (note["time"], *note["error"])
        elif process and note.get("has_ended"):
            process.has_ended, process.cells = True, note["cells"]

    def _take_entry(self, name: str, kind: bytes, body: bytes) -> None:
        usage, process = self.usage, self.processes.get(name)
        if kind == log.NOTE:
            if self._logs.is_own(name):
                self._take_note(name, self._logs.open_note(body))
        elif kind == log.MISSED:
            usage.unseen.add(body.decode())
        elif kind in (log.WRITTEN, log.MADE):
            add = usage.writes.add_file if kind == log.WRITTEN else usage.writes.add_made_folder
            add(absolute(os.fsdecode(body), "/"))
        elif process and process.role is Role.TOOL:
            return
        elif kind in (log.SOURCE, log.EARLIER_SOURCE):
            place = usage.add_source(
                Sighting.parse(body), self.loaded_after_ns if kind == log.EARLIER_SOURCE else 0
            )
            if process:
                process.has_sources = process.has_sources or place is Place.USER
                process.package_files += place is Place.PACKAGE
        else:
            usage.add_read(Sighting.parse(body), "open" if kind == log.READ else "glimpse")

    def read_logs(self) -> bool:
        """Take in what was logged since the last call. Return whether there was anything."""
        has_news = False
        for name, kind, body in self._logs.new_entries():
            has_news = True
            try:
                self._take_entry(name, kind, body)
            except Exception as error:
                self.usage.unseen.add(f"a log's entry could not be used ({type(error).__name__})")
        self.usage.take_digests()
        if self.usage.data_sets != self._told_data_sets:
            self._told_data_sets = set(self.usage.data_sets)
            self._logs.tell_rolled_up(sorted(self._told_data_sets))
        return has_news

    def _glimpse(self, process_id: int) -> None:
        for path, is_written in (mapped_files(process_id) | open_files(process_id)).items():
            if not is_written and path not in self._glimpsed:
                if len(self._glimpsed) >= _MOST_GLIMPSED:
                    self._glimpsed.clear()
                self._glimpsed.add(path)
                with contextlib.suppress(OSError):
                    self.usage.add_read(Sighting.now(path), "glimpse")

    def _is_observed(self, process: Process) -> bool:
        """Return whether a process has a log, or was forked from one that has."""
        return any(
            known.id == process.id or known.command[1:] == process.command[1:]
            for known in self.processes.values()
        )

    def _look_at(self, child: Any) -> None:
        """Note what a process has open, and whether it is a Python that may have escaped the observer."""
        command = child.cmdline()
        self.peak_memory = max(self.peak_memory, child.memory_info().rss)
        if not command or not is_python(command[0]):
            return
        role = role_of(command[0], program_in(command))
        if role is not Role.TOOL:
            self._glimpse(child.pid)
        if role is Role.PROGRAM and child.pid not in self._suspects and len(self._suspects) < _MOST_PROCESSES:
            variables, cwd = child.environ(), child.cwd()
            folders = [absolute(folder, cwd) for folder in variables.get("PATH", "").split(os.pathsep)]
            python = (
                absolute(command[0], cwd)
                if "/" in command[0]
                else shutil.which(command[0], path=os.pathsep.join(folders))
            )
            process = Process(
                child.pid,
                os.uname().nodename,
                time.time(),
                command,
                cwd,
                unwatched(variables),
                python or child.exe(),
            )
            if self._is_observed(process):
                return
            self._suspects[child.pid] = process
            if not reaches_observer(command, variables):
                self.unobserved[child.pid] = process
                self._on_process(None, process)

    def look_at_processes(self, top: int) -> None:
        """Look at a process and its descendants on this node, for what their logs cannot tell."""
        import psutil

        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(top)
            for child in (parent, *parent.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    self._look_at(child)

    def settle_suspects(self) -> None:
        """Count as unobserved each process that has had all its life to write a log, and has not."""
        self.unobserved |= {
            key: process for key, process in self._suspects.items() if not self._is_observed(process)
        }

"""The folder in which a run's processes write their logs, and collecting what those say as they grow."""

import ast
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._code import frozen
from .._observer import log
from .._observer.log import GATE, GO_ON, REFUSED, ROLLED_UP, Setting, unseal
from .._observer.open_files import mapped_files, open_files
from .._system.arguments import is_python, paths_named_by, program_in
from .._system.files import MIB, TEMPORARY_SUFFIX, write_atomically
from .._system.time_limit import keep_alive
from .classify import FileState, Place
from .processes import Process, Role, reaches_observer, role_of
from .usage import FOUND_OPEN, Usage

# What the ranks of one launch have in common, and another launch has not.
_LAUNCH_VARIABLES = (
    "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "PBS_JOBID", "LSB_JOBID", "PALS_APID",
)  # fmt: skip
_AGE_OF_LEFTOVER = 120.0
_BEGUN = ".begun"
_DONE = ".done"
_MOST_PROCESSES = 2000
_MOST_FOUND_OPEN = 20_000


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that each watch their own part of one attempt."""

    own: int
    count: int


def _entries_in(path: str | Path, offset: int = 0) -> Iterator[bytes]:
    """Yield the complete entries of a log, from an offset on."""
    with open(path, "rb") as file:
        file.seek(offset)
        rest = b""
        while chunk := file.read(MIB):
            *entries, rest = (rest + chunk).split(b"\0")
            for entry in entries:
                keep_alive()
                yield entry


def writes_left_in(run_dir: Path) -> Iterator[str]:
    """Yield the written files and new folders in the logs that killed watches have left in a run's folder."""
    for path in run_dir.glob(f".watch-*{TEMPORARY_SUFFIX}/*.log"):
        with contextlib.suppress(OSError):
            for entry in _entries_in(path):
                if entry[:1] in (log.WRITTEN, log.MADE):
                    yield os.path.normpath(os.fsdecode(entry[1:]))


class LogFolder:
    """Where the observers of one attempt write. The watches of all its ranks share it, and rank 0's reads it."""

    def __init__(self, parent: Path, ranks: Ranks) -> None:
        self.tag = os.urandom(4).hex()
        self._key = os.urandom(32).hex()
        self._ranks = ranks
        self._offsets: dict[str, int] = {}
        self._gate: int | None = None
        launch = repr([os.environ.get(name) for name in _LAUNCH_VARIABLES])
        name = hashlib.sha256(launch.encode()).hexdigest()[:8] if ranks.count > 1 else self.tag
        self.path = Path(os.path.abspath(parent), f".watch-{name}{TEMPORARY_SUFFIX}")
        try:
            self._prepare()
        except OSError:
            self.path = Path(tempfile.mkdtemp(prefix=".watch-", suffix=TEMPORARY_SUFFIX))
            self._prepare()

    def _prepare(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self._ranks.own == 0:
            # A launch that was killed may have had the same variables.
            for file in self.path.iterdir():
                if file.stat().st_mtime < time.time() - _AGE_OF_LEFTOVER:
                    file.unlink(missing_ok=True)
        (self.path / ".gitignore").write_text("*\n")

    def begin(self, is_gated: bool, record: Path | None) -> tuple[Setting, int]:
        """Return what the observers must know, and the present time by the file system's clock."""
        marker = self.path / (self.tag + _BEGUN)
        marker.touch()
        if is_gated:
            self._close_gate()
        setting = Setting(self.tag, self._key, "yes" if is_gated else "", str(self.path), str(record or ""))
        return setting, marker.stat().st_mtime_ns

    def _close_gate(self) -> None:
        """Have each new Python process wait for `answer`, for as long as this process lives."""
        self._gate = os.open(self.path / (self.tag + GATE), os.O_WRONLY | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            os.lockf(self._gate, os.F_TLOCK, 0)

    def open_gate(self) -> None:
        """Let every process run, now and from now on."""
        gate, self._gate = self._gate, None
        if gate is not None:
            os.close(gate)
            with contextlib.suppress(OSError):
                (self.path / (self.tag + GATE)).unlink()

    def is_own(self, name: str) -> bool:
        """Return whether a log is from this rank's processes, whose notes it can open."""
        return name.startswith(self.tag)

    def new_entries(self) -> Iterator[tuple[str, bytes, bytes]]:
        """Yield the log's name, the kind and the body of each entry that was written since the last call."""
        # Known logs first, so that a new process is judged with all that came before it.
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name not in self._offsets):
            is_wanted = entry.name.endswith(".log") and (self._ranks.own == 0 or self.is_own(entry.name))
            if not is_wanted or entry.stat().st_size == self._offsets.get(entry.name, 0):
                continue
            for item in _entries_in(entry.path, self._offsets.setdefault(entry.name, 0)):
                self._offsets[entry.name] += len(item) + 1
                yield entry.name, item[:1], item[1:]

    def open_note(self, body: bytes) -> dict[str, Any]:
        return dict(ast.literal_eval(unseal(body, self._key)))

    def answer(self, name: str, may_run: bool) -> None:
        """Give its verdict to a process that waits for one."""
        (self.path / (name + (GO_ON if may_run else REFUSED))).touch()

    def tell_rolled_up(self, folders: list[str]) -> None:
        listing = b"".join(os.fsencode(folder) + b"\0" for folder in folders)
        write_atomically(self.path / ROLLED_UP, listing, overwrite=True)

    def other_ranks(self) -> tuple[int, int]:
        """Return how many other ranks have begun to watch, and how many have finished."""
        names = [name for name in os.listdir(self.path) if not self.is_own(name)]
        return sum(name.endswith(_BEGUN) for name in names), sum(name.endswith(_DONE) for name in names)

    def close(self) -> None:
        """Remove the folder; on another rank than 0, say that this one has finished."""
        if self._ranks.own == 0:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        with contextlib.suppress(OSError):
            (self.path / (self.tag + _DONE)).touch()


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
        self.joined: dict[str, Any] | None = None
        """The note of the last `record_run` or callback that joined the attempt."""
        self.refusal: str | None = None
        """Why one of those stopped the attempt, if one did."""
        self.may_be_uploaded = False
        """Whether one of those is a `Trainer`'s."""
        self.forked_torch: dict[str, dict[str, Any]] = {}
        self.peak_memory = 0
        self.loaded_after_ns = 0
        """For a watch from within, when its process started."""
        self._logs = logs
        self._on_process = on_process
        self._without_log: dict[int, Process] = {}
        self._found_open: set[str] = set()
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
            self.joined = note
            self.refusal = self.refusal or note["refusal"]
            self.may_be_uploaded = self.may_be_uploaded or note["may_be_uploaded"]
        elif "torch" in note and note["is_forked"]:
            self.forked_torch[name] = note["torch"]
        elif process and "torch" in note:
            process.torch = note["torch"]
        elif process and "error" in note:
            process.error = (note["time"], *note["error"])
        elif process and note.get("has_ended"):
            process.has_ended = True
            process.cells = note["cells"]

    def _take_entry(self, name: str, kind: bytes, body: bytes) -> None:
        usage = self.usage
        process = self.processes.get(name)
        if kind == log.NOTE:
            if self._logs.is_own(name):
                self._take_note(name, self._logs.open_note(body))
        elif kind == log.MISSED:
            usage.unseen.add(body.decode())
        elif kind == log.WRITTEN:
            usage.writes.add_file(os.path.normpath(os.fsdecode(body)))
        elif kind == log.MADE:
            usage.writes.add_made_folder(os.path.normpath(os.fsdecode(body)))
        elif process and process.role is Role.TOOL:
            return
        elif kind in (log.SOURCE, log.EARLIER_SOURCE):
            loaded_after_ns = self.loaded_after_ns if kind == log.EARLIER_SOURCE else 0
            place = usage.add_source(FileState.parse(body), loaded_after_ns)
            if process:
                process.has_sources = process.has_sources or place is Place.USER
                process.package_files += place is Place.PACKAGE
        else:
            usage.add_read(FileState.parse(body), "open" if kind == log.READ else FOUND_OPEN)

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

    def _add_open_files(self, process_id: int) -> None:
        for path, is_written in (mapped_files(process_id) | open_files(process_id)).items():
            if not is_written and path not in self._found_open:
                if len(self._found_open) >= _MOST_FOUND_OPEN:
                    self._found_open.clear()
                self._found_open.add(path)
                with contextlib.suppress(OSError):
                    self.usage.add_read(FileState.now(path), FOUND_OPEN)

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
            self._add_open_files(child.pid)
        if (
            role is Role.PROGRAM
            and child.pid not in self._without_log
            and len(self._without_log) < _MOST_PROCESSES
        ):
            process = Process.from_outside(child, command)
            if self._is_observed(process):
                return
            self._without_log[child.pid] = process
            if not reaches_observer(command, child.environ()):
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

    def note_missing_logs(self) -> None:
        """Count as unobserved each process that has had all its life to write a log, and has not."""
        for process_id, process in self._without_log.items():
            if not self._is_observed(process):
                self.unobserved[process_id] = process

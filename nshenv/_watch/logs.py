"""The folder in which a run's processes write their logs, and through which its watches answer them and each other."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._observer import log
from .._observer.variables import Setting
from .._probes import launcher
from .._regex import regex
from .._system.files import MIB, TEMPORARY_SUFFIX, new_hash
from .._system.time_limit import POLL, deadline_in, keep_alive, remaining

# What the ranks of one launch have in common, and another launch has not.
_LAUNCH_VARIABLES = (
    "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "PBS_JOBID", "LSB_JOBID", "PALS_APID",
)  # fmt: skip
_AGE_OF_LEFTOVER = 120.0
_WAIT_FOR_REFUSED = 2.0
_SPREAD_OF_STARTS = 5.0
"""Seconds after which a rank that has not begun to watch is taken to have no watch."""
_BEGUN = ".begun"
_DONE = ".done"
_INNER_FOLDER = ".git"
"""The logs name every file that was read. Under this name neither git nor an upload to the model hub takes them."""
_ENTRY = regex(rb"([A-Z])([0-9]+)" + 4 * rb" (-?[0-9]+)" + rb" (.*)", re.DOTALL)


class Ranks(NamedTuple):
    """This process's place among those that each watch their own part of one attempt."""

    own: int
    size: int

    @classmethod
    def find(cls, rank: int | None = None) -> "Ranks":
        """Return the place as given, else as a process group or a launcher tells it, else rank 0 of 1."""
        own = launcher.own_rank() if rank is None else int(rank)
        return cls(own, max(launcher.world_size(), own + 1))


class Entry(NamedTuple):
    """One entry of a log. For a process, the numbers mean other things: see `log.PROCESS`."""

    kind: str
    process: tuple[str, int]
    """The log's name, and the process's id."""
    size: int
    modified_ns: int
    changed_ns: int
    inode: int
    text: str


def entries_in(path: str | Path, offset: int = 0) -> Iterator[tuple[Entry, int]]:
    """Yield the complete entries of a log from an offset on, each with the offset of its end."""
    name = os.path.basename(path)
    with open(path, "rb") as file:
        file.seek(offset)
        rest = b""
        while chunk := file.read(MIB):
            *items, rest = (rest + chunk).split(b"\0")
            keep_alive()
            for item in items:
                offset += len(item) + 1
                # A full disk may have cut one short. Its writer has said so.
                match = _ENTRY.fullmatch(item)
                if match:
                    kind, process, *numbers, text = match.groups()
                    size, modified, changed, inode = map(int, numbers)
                    place = (name, int(process))
                    yield (
                        Entry(kind.decode(), place, size, modified, changed, inode, os.fsdecode(text)),
                        offset,
                    )


def writes_left_in(run_dir: Path) -> Iterator[str]:
    """Yield the written files and new folders in the logs that killed watches have left in a run's folder."""
    for path in run_dir.glob(f".watch-*{TEMPORARY_SUFFIX}/{_INNER_FOLDER}/*.log"):
        with contextlib.suppress(OSError):
            for entry, _ in entries_in(path):
                if entry.kind in (log.WRITTEN, log.MADE, log.MOVED):
                    yield entry.text


class LogFolder:
    """Where the observers of one attempt write. The watches of all its ranks share it, and rank 0's reads it."""

    def __init__(self, parent: Path, ranks: Ranks, record: Path | None) -> None:
        self.ranks = ranks
        self.is_gated = False
        self._tag = os.urandom(4).hex()
        self._offsets: dict[str, int] = {}
        self._enough: set[str] = set()
        self._gate = contextlib.ExitStack()
        self._all_have_begun = deadline_in(_SPREAD_OF_STARTS)
        launch = repr([os.environ.get(name) for name in _LAUNCH_VARIABLES])
        name = new_hash(data=launch.encode()).hexdigest()[:8] if ranks.size > 1 else self._tag
        self.path = Path(os.path.abspath(parent), f".watch-{name}{TEMPORARY_SUFFIX}", _INNER_FOLDER)
        try:
            self._prepare()
        except OSError:
            import tempfile

            self.path = Path(tempfile.mkdtemp(prefix=".watch-", suffix=TEMPORARY_SUFFIX), _INNER_FOLDER)
            self._prepare()
        self.setting = Setting(str(self.path), self._tag, os.urandom(32).hex(), str(record or ""))
        others = self.path.glob(f"*{_BEGUN}") if ranks.own == 0 else ()
        self.started_ns = min(file.stat().st_mtime_ns for file in (self._begun, *others))
        """When the first of the ranks whose logs this one reads began, by the file system's clock."""

    @property
    def _begun(self) -> Path:
        return self.path / (self._tag + _BEGUN)

    def _prepare(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if self.ranks.own == 0:
            # A launch that was killed may have had the same variables.
            for file in self.path.iterdir():
                if file.stat().st_mtime < time.time() - _AGE_OF_LEFTOVER:
                    file.unlink(missing_ok=True)
        (self.path / log.WHOLE).touch()
        self._begun.touch()

    def close_gate(self) -> None:
        """Have each new Python process wait for `answer`, for as long as this process lives."""
        self.is_gated = True
        gate = self.path / (self._tag + log.GATE)
        file = self._gate.enter_context(open(gate, "wb"))  # noqa: SIM115
        self._gate.callback(gate.unlink, missing_ok=True)
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            os.lockf(file.fileno(), os.F_TLOCK, 0)

    def open_gate(self) -> None:
        """Let every process run, now and from now on."""
        with contextlib.suppress(OSError):
            self._gate.close()

    def answer(self, process: tuple[str, int], may_run: bool) -> None:
        """Give its verdict to a process that waits for one."""
        name, process_id = process
        (self.path / f"{name}.{process_id}{log.GO_ON if may_run else log.REFUSED}").touch()

    def say_enough(self, items: Iterable[str]) -> None:
        """Tell the processes where they need log no more. See `log.ENOUGH`."""
        new = [item for item in items if item not in self._enough]
        if new and self.ranks.own == 0:
            self._enough.update(new)
            with open(self.path / log.ENOUGH, "ab") as file:
                file.write(b"".join(os.fsencode(item) + b"\0" for item in new))

    def is_whole(self) -> bool:
        """Return whether every process could write all that it had to."""
        return all((self.path / name).exists() for name in (log.WHOLE, *self._offsets))

    def is_own(self, name: str) -> bool:
        """Return whether a log is from this rank's processes, whose notes it can open."""
        return name.startswith(self._tag)

    def new_entries(self) -> Iterator[Entry]:
        """Yield each entry that was written since the last call."""
        # Known logs first, so that a new process is judged with all that came before it.
        for file in sorted(os.scandir(self.path), key=lambda file: file.name not in self._offsets):
            is_wanted = file.name.endswith(".log") and (self.ranks.own == 0 or self.is_own(file.name))
            if is_wanted and file.stat().st_size != self._offsets.get(file.name, 0):
                for entry, end in entries_in(file.path, self._offsets.get(file.name, 0)):
                    self._offsets[file.name] = end
                    yield entry

    def await_other_ranks(self, seconds: float) -> int:
        """Wait a while for the other ranks that watch, or may yet begin to. Return how many have finished."""
        given_up = deadline_in(seconds)
        while True:
            endings = [file.suffix for file in self.path.glob("*") if not self.is_own(file.name)]
            expected = self.ranks.size - 1 if remaining(self._all_have_begun) else endings.count(_BEGUN)
            if endings.count(_DONE) >= expected or not remaining(given_up):
                return endings.count(_DONE)
            time.sleep(POLL)

    def close(self) -> None:
        """Remove the folder; on another rank than 0, say that this one has finished."""
        # A refused process that found no folder would run. One that was killed meanwhile never takes its answer.
        given_up = deadline_in(_WAIT_FOR_REFUSED)
        while any(self.path.glob(f"*{log.REFUSED}")) and remaining(given_up):
            keep_alive()
            time.sleep(POLL)
        if self.ranks.own == 0:
            shutil.rmtree(self.path.parent, ignore_errors=True)
            return
        with contextlib.suppress(OSError):
            # If rank 0 came so late that it took this one's files for leftovers, the log is lost too.
            if self._begun.exists():
                (self.path / (self._tag + _DONE)).touch()

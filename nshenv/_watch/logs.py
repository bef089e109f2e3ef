"""The folder of a watch, and reading the logs in it as they grow."""

import ast
import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._observer.log import GATE, GO_ON, REFUSED, ROLLED_UP, Setting, unseal
from .._system.files import MIB, TEMPORARY_SUFFIX, write_atomically
from .._system.time_limit import keep_alive

# What the ranks of one launch have in common, and another launch has not.
_LAUNCH_VARIABLES = (
    "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT",
    "MASTER_ADDR", "MASTER_PORT", "PMIX_NAMESPACE", "PBS_JOBID", "LSB_JOBID", "PALS_APID",
)  # fmt: skip
_AGE_OF_LEFTOVER = 120.0
_BEGUN, _DONE = ".begun", ".done"


class Sighting(NamedTuple):
    """A file as it was when a process used it."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def parse(cls, body: bytes) -> "Sighting":
        size, modified, changed, path = body.split(b" ", 3)
        return cls(os.path.normpath(os.fsdecode(path)), int(size), int(modified), int(changed))

    @classmethod
    def now(cls, path: str) -> "Sighting":
        info = os.stat(path)
        return cls(path, info.st_size, info.st_mtime_ns, info.st_ctime_ns)

    def is_unchanged(self) -> bool:
        """Return whether the file is still as it was seen."""
        try:
            return Sighting.now(self.path)[:3] == self[:3]
        except OSError:
            return False


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that each watch their own part of one attempt."""

    own: int
    count: int


class LogFolder:
    """Where the observers of one attempt write. The watches of all its ranks share it, and rank 0's reads it."""

    def __init__(self, parent: Path, ranks: Ranks) -> None:
        self._ranks, self.tag, self._key = ranks, os.urandom(4).hex(), os.urandom(32).hex()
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

    def is_own(self, log: str) -> bool:
        """Return whether a log is from this rank's processes, whose notes it can open."""
        return log.startswith(self.tag)

    def new_entries(self) -> Iterator[tuple[str, bytes, bytes]]:
        """Yield the log's name, the kind and the body of each entry that was written since the last call."""
        # Known logs first, so that a new process is judged with all that came before it.
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name not in self._offsets):
            is_wanted = entry.name.endswith(".log") and (self._ranks.own == 0 or self.is_own(entry.name))
            if not is_wanted or entry.stat().st_size == self._offsets.get(entry.name, 0):
                continue
            with open(entry.path, "rb") as file:
                file.seek(self._offsets.get(entry.name, 0))
                rest = b""
                while chunk := file.read(MIB):
                    *items, rest = (rest + chunk).split(b"\0")
                    for item in items:
                        keep_alive()
                        self._offsets[entry.name] = self._offsets.get(entry.name, 0) + len(item) + 1
                        yield entry.name, item[:1], item[1:]

    def open_note(self, body: bytes) -> dict[str, Any]:
        return dict(ast.literal_eval(unseal(body, self._key)))

    def answer(self, log: str, may_run: bool) -> None:
        """Give its verdict to a process that waits for one."""
        (self.path / (log + (GO_ON if may_run else REFUSED))).touch()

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

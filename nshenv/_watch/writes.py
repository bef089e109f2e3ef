"""What a run wrote, so that its own products are not taken for its inputs."""

import itertools
import os
from collections import Counter

from .._observer.paths import MOST_PER_FOLDER
from .logs import Sighting
from .places import ancestors

# Native code writes these, unseen. One that is newer than the run's start is taken for the run's own.
_WRITTEN_NATIVELY = (
    ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".h5", ".hdf5", ".parquet", ".arrow", ".mdb", ".db",
    ".onnx", ".so", ".log", ".out", ".err", ".lock", "-wal", "-shm", "-journal",
)  # fmt: skip
_MOST_REMEMBERED = 100_000
_ENTRIES_LOOKED_AT = 2000


class Writes:
    """The files and folders that a run wrote, in bounded memory."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self.files: set[str] = set()
        self.folders: Counter[str] = Counter()
        """The number of files that were written directly in each folder."""
        self.made_folders: set[str] = set()
        self.own_folders: set[str] = set()
        """Folders that the run made, or that are declared as its output."""
        self.snapshots: list[str] = []
        """Each holds the run's code and is no product, even if the run made it or a folder above it."""

    def add_file(self, path: str) -> None:
        if len(self.files) < _MOST_REMEMBERED and path not in self.files:
            self.files.add(path)
            self.folders[os.path.dirname(path)] += 1

    def add_made_folder(self, path: str) -> None:
        if len(self.made_folders) < _MOST_REMEMBERED:
            self.made_folders.add(path)
        self.add_folder(path)

    def add_folder(self, path: str) -> None:
        if path in self.snapshots:
            return
        if len(self.own_folders) < _MOST_REMEMBERED and self.own_folders.isdisjoint(ancestors(path)):
            self.own_folders.add(path)

    def add_snapshot(self, path: str) -> None:
        """Note a snapshot. The log that tells of its making may be read before or after this."""
        if path not in self.snapshots:
            self.snapshots.append(path)
            self.own_folders.discard(path)

    def _is_in_own_folder(self, path: str) -> bool:
        folders = [path, *ancestors(path)]
        for depth, folder in enumerate(folders):
            if folder in self.snapshots:
                within = folders[:depth]
                return not (self.own_folders.isdisjoint(within) and self.made_folders.isdisjoint(within))
        return not self.own_folders.isdisjoint(folders)

    def produced(self, file: Sighting) -> bool:
        """Return whether a file, as it was when it was read, came from the run itself."""
        if file.changed_ns < self._started_ns:
            return False
        return (
            file.path in self.files
            or (file.path.endswith(_WRITTEN_NATIVELY) and file.modified_ns >= self._started_ns)
            or self.folders.get(os.path.dirname(file.path), 0) >= MOST_PER_FOLDER
            or self._is_in_own_folder(file.path)
        )

    def _is_new(self, path: str) -> bool:
        try:
            info = os.stat(path)
        except OSError:
            return False
        return min(info.st_mtime_ns, info.st_ctime_ns) >= self._started_ns

    def touched(self, path: str) -> bool:
        """Return whether the run wrote this file, or into this folder. The times on disk tell of native code."""
        below = path + "/"
        if path in self.files or any(
            f"{folder}/".startswith(below) for folder in (*self.folders, *self.own_folders)
        ):
            return True
        if not os.path.isdir(path):
            return self._is_new(path)
        with os.scandir(path) as entries:
            inner = [entry.path for entry in itertools.islice(entries, _ENTRIES_LOOKED_AT)]
        return any(map(self._is_new, (path, *inner)))

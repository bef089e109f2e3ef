"""What a run has written, in bounded memory."""

import contextlib
import itertools
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from .._code.frozen import MANIFEST
from .._observer import log
from .._system.time_limit import keep_alive
from .logs import Entry
from .paths import ancestors, is_within

# An audit hook does not see native code write these. One that is newer than the run's start is taken for the run's.
WRITTEN_NATIVELY = (
    ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".h5", ".hdf5", ".parquet", ".arrow", ".mdb", ".db",
    ".onnx", ".so", ".log", ".out", ".err", ".lock", "-wal", "-shm", "-journal",
)  # fmt: skip
_CROWD = 1000
"""From this many written files on, their folder stands for them."""
_FILES_BETWEEN_COUNTS = 4000
_MOST_REMEMBERED = 100_000
_ENTRIES_LOOKED_AT = 2000


class Writes:
    """The files and folders that a run wrote. `is_broad` tells the folders that hold far more than a run's files."""

    def __init__(self, started_ns: int, is_broad: Callable[[str], bool]) -> None:
        self.started_ns = started_ns
        self.files: dict[str, int] = {}
        """With the inode of each, or 0. By that a file is known again after a rename that the watch did not see."""
        self.earlier_sizes: dict[str, int] = {}
        """Of the files that were there, and that it opened to add to."""
        self.folders: set[str] = set()
        """Those in which files were written."""
        self.made_folders: set[str] = set()
        self.crowded: set[str] = set()
        """The folders in which it wrote too many files to list. All that changes there is taken for the run's."""
        self.declared: set[str] = set()
        """The files and folders that are declared as its output."""
        self.snapshots: list[str] = []
        """The code in each is no product, even if the run made it or a folder above it."""
        self.are_all_seen = True
        """False if a process has only the audit hook."""
        self.is_overflowing = False
        self._is_broad = is_broad
        self._inodes: set[int] = set()
        self._moved_folders: set[str] = set()
        self._next_count = _FILES_BETWEEN_COUNTS

    def _add_file(self, path: str, inode: int) -> None:
        if self.crowded and not self.crowded.isdisjoint(ancestors(path)):
            return
        if len(self.files) >= _MOST_REMEMBERED:
            self.is_overflowing = True
            return
        self._inodes.discard(self.files.get(path, 0))
        self.files[path] = inode
        if inode:
            self._inodes.add(inode)
        self.folders.add(os.path.dirname(path))
        if len(self.files) >= self._next_count:
            self._find_crowds()

    def add(self, entry: Entry) -> None:
        """Take in an entry that tells of a change."""
        path = entry.text
        is_folder = entry.kind == log.MADE or entry.size < 0
        if entry.kind == log.REMOVED:
            self._inodes.discard(entry.inode)  # Another process's file may get it next.
        elif (
            entry.kind == log.MOVED
            and entry.modified_ns < self.started_ns
            and entry.inode not in self._inodes
        ):
            return  # An old file has a new name.
        elif not is_folder:
            is_appended = entry.kind == log.WRITTEN and entry.size > 0 and entry.changed_ns < self.started_ns
            if is_appended and len(self.earlier_sizes) < _CROWD:
                self.earlier_sizes.setdefault(path, entry.size)
            self._add_file(path, entry.inode)
        elif len(self.made_folders) < _MOST_REMEMBERED:
            self.made_folders.add(path)
            if entry.kind == log.MOVED or not entry.inode:
                self._moved_folders.add(path)

    def _find_crowds(self) -> None:
        """Forget the files that are gone, and let the innermost folders that hold very many stand for theirs."""
        self.files = {path: inode for path, inode in self.files.items() if os.path.lexists(path)}
        counts = Counter(folder for path in self.files for folder in ancestors(path))
        full = {folder for folder, count in counts.items() if count >= _CROWD and not self._is_broad(folder)}
        self.crowded |= full.difference(*map(ancestors, full))
        for path in [path for path in self.files if not self.crowded.isdisjoint(ancestors(path))]:
            del self.files[path]
        self._inodes &= set(self.files.values())
        self.folders = {os.path.dirname(path) for path in self.files} | self.crowded
        self._next_count = len(self.files) + _FILES_BETWEEN_COUNTS

    def produced(self, path: str, modified_ns: int, changed_ns: int, inode: int) -> bool:
        """Return whether a file, in the state in which it was read, came from the run itself."""
        if changed_ns < self.started_ns:
            return False
        if path in self.files or inode in self._inodes:
            return True
        for folder in (path, *ancestors(path)):
            if folder in self.snapshots:
                return False
            is_guessed = not self.are_all_seen and (folder in self.made_folders or folder in self.declared)
            if folder in self.crowded or is_guessed:
                return True
        return not self.are_all_seen and modified_ns >= self.started_ns and path.endswith(WRITTEN_NATIVELY)

    def is_frozen_code(self, path: str) -> bool:
        """Return whether a path was copied into a snapshot, and not written there afterwards."""
        for snapshot in self.snapshots:
            with contextlib.suppress(OSError):
                if is_within(path, snapshot):
                    return os.stat(path).st_ctime_ns <= os.stat(f"{snapshot}/{MANIFEST}").st_ctime_ns
        return False

    def touched(self, path: str) -> bool:
        """Return whether the run wrote this file, or into this folder."""
        folders = (*self.folders, *self.made_folders, *self.declared)
        if path in self.files or any(is_within(folder, path) for folder in folders):
            return True
        # The times on disk tell of what a hook has missed.
        items = () if self.are_all_seen else [path, *(entry.path for entry in first_entries(path))]
        return any(map(self._is_new, items))

    def _is_new(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            info = os.stat(path)
            return min(info.st_mtime_ns, info.st_ctime_ns) >= self.started_ns
        return False

    def _under_other_names(self, folders: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Yield the files that it wrote in these folders and renamed by a raw system call, as safetensors does."""
        for folder in folders:
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    keep_alive()
                    if entry.inode() in self._inodes and entry.path not in self.files:
                        yield entry.path, entry.inode()

    def left_behind(self) -> list[str]:
        """Return the files that it changed and that are there now, and the folders that stand for many."""
        gone = [
            path for path, inode in self.files.items() if inode in self._inodes and not os.path.lexists(path)
        ]
        found = list(self._under_other_names(set(map(os.path.dirname, gone))))
        for path, inode in found:
            self._add_file(path, inode)
        for top in self._moved_folders:
            for folder, _, names in os.walk(top):
                keep_alive()
                for path in (os.path.join(folder, name) for name in names):
                    with contextlib.suppress(OSError):
                        info = os.lstat(path)
                        if self.produced(path, info.st_mtime_ns, info.st_ctime_ns, info.st_ino):
                            self._add_file(path, info.st_ino)
        if len(self.files) >= _CROWD:
            self._find_crowds()
        changed = []
        for path in self.files:
            with contextlib.suppress(OSError):
                info = os.stat(path)
                if stat.S_ISREG(info.st_mode) and info.st_ctime_ns >= self.started_ns:
                    changed.append(path)
        return sorted([*changed, *filter(os.path.isdir, self.crowded)])


def first_entries(folder: str) -> list[os.DirEntry[str]]:
    """Return the first entries of a folder; none if it cannot be listed."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, _ENTRIES_LOOKED_AT))
    return []

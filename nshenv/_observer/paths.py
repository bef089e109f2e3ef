"""Logging each file that a process reads, runs or writes, once, in bounded memory."""

from __future__ import annotations

import os
import stat

from .log import MADE, MISSED, READ, ROLLED_UP, WRITTEN, Log, file_body
from .variables import is_first_rank

MOST_PER_FOLDER = 256
"""Reads, or writes, of one suffix in one folder that are logged. The watch then counts the folder as a whole."""

_MOST_REMEMBERED = 20_000
_MOST_ENTRIES = 2_000_000
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGES = "-packages" + os.sep
_NEVER_OF_INTEREST = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")


class PathLog:
    """Decides which paths are news, and writes those to the log."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._seen: set[tuple[bytes, str]] = set()
        self._counts: dict[tuple[bytes, str, str], int] = {}
        self._entries = 0
        self._rolled_up: set[str] = set()
        self._ignored = (*_NEVER_OF_INTEREST, os.path.dirname(log.path))
        # A thousand ranks need not each list the same thousands of modules.
        self._names_packages_only = not is_first_rank(os.environ)

    def _forget(self) -> None:
        """Make room, and learn which folders the watch has heard enough of."""
        self._seen.clear()
        self._counts = {key: count for key, count in self._counts.items() if count >= MOST_PER_FOLDER}
        listing = os.path.join(os.path.dirname(self._log.path), ROLLED_UP)
        if os.access(listing, os.R_OK):
            with open(listing, "rb") as file:
                self._rolled_up = set(os.fsdecode(file.read()).split("\0")[:-1])

    def _is_rolled_up(self, folder: str) -> bool:
        while folder and self._rolled_up:
            if folder in self._rolled_up:
                return True
            folder = folder.rpartition(os.sep)[0]
        return False

    def _is_news(self, kind: bytes, path: str) -> bool:
        above, is_of_package, rest = path.rpartition(_PACKAGES)
        if is_of_package and self._names_packages_only:
            path = above + _PACKAGES + rest.partition(os.sep)[0]
        if (kind, path) in self._seen or (WRITTEN, path) in self._seen:
            return False
        if path.startswith(self._ignored) or (path.startswith(_STANDARD_LIBRARY) and not is_of_package):
            return False
        if kind in (READ, WRITTEN, MADE):
            folder, _, name = path.rpartition(os.sep)
            suffix = name.rpartition(".")[2] if "." in name else ""
            group = (kind, folder, suffix if suffix[:1].isalpha() else "")
            count = self._counts.get(group, 0)
            if count >= MOST_PER_FOLDER or (kind == READ and self._is_rolled_up(folder)):
                return False
            is_failed_read = kind == READ and not os.access(path, os.F_OK)
            self._counts[group] = count if is_failed_read else count + 1
        if len(self._seen) >= _MOST_REMEMBERED:
            self._forget()
        self._seen.add((kind, path))
        self._entries += 1
        if self._entries == _MOST_ENTRIES:
            self._log.write(MISSED, b"a process opened more files than can be followed")
        return self._entries < _MOST_ENTRIES

    def add(self, kind: bytes, given: object) -> bool:
        """Log a path as a process gave it, unless it is known. Return whether it was logged."""
        if not isinstance(given, (str, bytes, os.PathLike)):
            return False
        path = os.fsdecode(given)
        if "__pycache__" in path or "\0" in path:
            return False
        path = path if path.startswith(os.sep) else os.path.join(os.getcwd(), path)
        if not self._is_news(kind, path):
            return False
        if kind in (WRITTEN, MADE):
            self._log.write(kind, os.fsencode(path))
            return True
        if not os.access(path, os.R_OK):
            self._seen.discard((kind, path))  # It may be there at the next try.
            self._entries -= 1
            return False
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode):
            self._log.write(kind, file_body(path, info))
        return True

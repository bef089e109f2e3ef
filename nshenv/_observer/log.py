"""The log in which watched processes tell the watch what they do. Those on one host append to one file, in order.

An entry is a letter for its kind, a process id, four numbers and a text, with spaces between them and a NUL on each
side. For a file, the numbers are its size (-1 for a folder), its times of modification and change in nanoseconds,
and its inode. The native library writes most entries; this module is for what only Python can tell.

The log lies in the run's folder, which other nodes can reach, and stays there if everything is killed. So notes,
which hold arguments and variables as they are, are sealed with a key that is only in the command's environment.
"""

from __future__ import annotations

import _thread
import os
import stat
import sys

from .variables import Setting, is_first_rank

OWN_THREADS = "nshenv"
"""The name of nshenv's threads, whose reads are not the run's."""

READ, SOURCE, LIBRARY, LISTED, EXECUTED = "R", "S", "L", "F", "X"
EARLIER_SOURCE = "E"
"""A module that was loaded before a watch from within began."""
WRITTEN, MADE, REMOVED = "W", "M", "D"
UPDATED = "B"
"""A file that was opened for both reading and writing, and not emptied."""
MOVED = "V"
"""The new name of a file or folder that was renamed or linked."""
PROCESS = "P"
"""A program has started. The numbers are its parent, its session and whether it is a Python."""
MISSED = "U"
"""A reason why the log is not complete."""
NOTE = "N"
"""A sealed dict of Python literals."""

ENOUGH = "enough"
"""The file in which the watch lists where it needs no more entries: `R` or `W`, and `folder/` or `folder/*.suffix`."""
WHOLE = "whole"
"""The file that a process removes if it could not log something."""
GO_ON, REFUSED = ".go-on", ".refused"
"""The endings, after a log's name and a process id, of the file by which the watch gives that process its verdict."""
GATE = ".gate"
"""The ending, after a watch's tag, of the file that it keeps locked while new processes must wait for a verdict."""
WAIT_FOR_VERDICT = 120.0
"""Seconds after which a process runs without one."""

_NONCE_SIZE = 16
_MOST_REMEMBERED = 20_000
_ENTRIES_BETWEEN_LOOKS = 256
_LARGEST_DIFFERENCE = 2000
"""Bytes of variables by which a process may differ from those that are shared, before it shares its own."""
_NEVER_LOGGED = ("/proc/", "/sys/", "/dev/null", "/dev/urandom")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGES = "-packages" + os.sep


def is_own_thread() -> bool:
    """Return whether this is one of nshenv's threads, without importing `threading`."""
    thread = getattr(sys.modules.get("threading"), "_active", {}).get(_thread.get_ident())
    return getattr(thread, "name", None) == OWN_THREADS


def _mixed(data: bytes, key: str, nonce: bytes) -> bytes:
    """Return the data XORed with a SHAKE-256 stream, which both seals and opens it."""
    try:
        from _sha3 import shake_256  # type: ignore[import-not-found]
    except ImportError:
        from hashlib import shake_256  # This one loads OpenSSL, which the process may not want yet.

    stream = shake_256(key.encode() + nonce).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def seal(data: bytes, key: str) -> bytes:
    nonce = os.urandom(_NONCE_SIZE)
    return nonce + _mixed(data, key, nonce)


def unseal(sealed: bytes, key: str) -> bytes:
    return _mixed(sealed[_NONCE_SIZE:], key, sealed[:_NONCE_SIZE])


def _content_of(path: str) -> bytes:
    if not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.read()


class Log:
    """One Python's end of the log. It names each path once, in bounded memory.

    The file is opened for each entry. A descriptor that stayed open would take a number from the program, such as
    that of a closed standard input, and the program could close it or write to it.
    """

    def __init__(self, setting: Setting) -> None:
        self.path = os.path.join(setting.folder, f"{setting.tag}-{os.uname().nodename}.log")
        self.process_id = os.getpid()
        """A forked child goes on under its parent's."""
        self._setting = setting
        self._seen: set[tuple[str, str]] = set()
        self._enough: tuple[str, ...] = ()
        # A thousand ranks need not each list the same thousands of modules.
        self._names_packages_only = not is_first_rank(os.environ)
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600))

    def write(self, kind: str, text: str, numbers: tuple[int, int, int, int] = (0, 0, 0, 0)) -> None:
        entry = os.fsencode(f"\0{kind}{self.process_id} {' '.join(map(str, numbers))} {text}\0")
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        try:
            if os.write(descriptor, entry) < len(entry):
                self.mark_incomplete()
        finally:
            os.close(descriptor)

    def mark_incomplete(self) -> None:
        os.unlink(os.path.join(self._setting.folder, WHOLE))

    def note(self, **note: object) -> None:
        self.write(NOTE, seal(ascii(note).encode(), self._setting.key).hex())

    def note_with_variables(self, variables: dict[str, str], **note: object) -> None:
        """Write a note with only those variables that differ from a set which an earlier process has shared."""
        file = f"{self.path}.variables"
        name, *shared = os.fsdecode(unseal(_content_of(file), self._setting.key)).split("\0")
        own = [f"{key}={value}" for key, value in variables.items()]
        added = set(own).difference(shared)
        removed = [entry.partition("=")[0] for entry in set(shared).difference(own)]
        if name and sum(map(len, [*added, *removed])) <= _LARGEST_DIFFERENCE:
            self.note(variables=(name, list(added), removed), **note)
            return
        name = os.urandom(4).hex()
        self.note(shared=(name, own), variables=(name, [], []), **note)
        with open(f"{file}.{name}", "wb") as new:
            new.write(seal(os.fsencode("\0".join([name, *own])), self._setting.key))
        os.rename(new.name, file)

    def _is_news(self, kind: str, path: str) -> bool:
        above, is_of_package, rest = path.rpartition(_PACKAGES)
        if is_of_package and self._names_packages_only:
            path = above + _PACKAGES + rest.partition(os.sep)[0]
        if (kind, path) in self._seen or path.startswith((*_NEVER_LOGGED, self._setting.folder)):
            return False
        if path.startswith(_STANDARD_LIBRARY) and not is_of_package:
            return False
        if kind in (READ, WRITTEN):
            of_suffix = f"{os.path.dirname(path)}/*{os.path.splitext(path)[1]}"
            if (kind + path).startswith(self._enough) or kind + of_suffix in self._enough:
                return False
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add((kind, path))
        if len(self._seen) % _ENTRIES_BETWEEN_LOOKS == 0:
            listed = _content_of(os.path.join(self._setting.folder, ENOUGH))
            self._enough = tuple(os.fsdecode(listed).split("\0")[:-1])
        return True

    def add(self, kind: str, given: object) -> None:
        """Log a path as a process gave it, unless it is known. What is to be written need not exist yet."""
        if not isinstance(given, (str, bytes, os.PathLike)):
            return
        path = os.fsdecode(given)
        if "__pycache__" in path or "\0" in path:
            return
        path = os.path.abspath(path)
        if not self._is_news(kind, path):
            return
        if kind in (WRITTEN, MADE):
            self.write(kind, path)
        elif not os.access(path, os.R_OK):
            self._seen.discard((kind, path))  # It may be there at the next try.
        else:
            info = os.stat(path)
            if stat.S_ISREG(info.st_mode):
                self.write(kind, path, (info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino))

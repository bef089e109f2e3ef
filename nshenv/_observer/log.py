"""The log in which a watched process tells the watch what it does: one file each, appended to as things happen.

An entry is a letter for its kind, a body and a NUL. The log lies in the run's folder, which other nodes can
reach, and stays there if everything is killed. So notes, which hold arguments and variables as they are, are
sealed with a key that is only in the command's environment.
"""

from __future__ import annotations

import _thread
import os
import stat
import sys

from .folders import KERNEL_FOLDERS
from .variables import Setting, is_first_rank

GUARD_VARIABLE = "NSHENV_GUARD"
OWN_THREADS = "nshenv"
"""The name of nshenv's threads, whose reads are not the run's."""

READ, SOURCE, EARLIER_SOURCE, FOUND_OPEN = b"R", b"S", b"E", b"G"
"""The body of these is a file's size, its times of modification and change in nanoseconds, and its path."""
WRITTEN, MADE = b"W", b"M"
"""The path of a file that is written, or of a folder that is new."""
MISSED = b"U"
"""A reason why the log is not complete."""
NOTE = b"N"
"""A sealed dict of Python literals."""

ROLLED_UP = "rolled-up"
"""The file in which the watch lists the folders whose reads it needs no more, each with a slash."""
GO_ON, REFUSED = ".go-on", ".refused"
"""The endings, after a log's name, of the file by which the watch answers a process that waits for its verdict."""
GATE = ".gate"
"""The ending, after a watch's tag, of the file that it keeps locked while new processes must wait for a verdict."""
WAIT_FOR_VERDICT = 120.0
"""Seconds after which a process runs without one."""
MOST_PER_FOLDER = 256
"""Reads, or writes, of one suffix in one folder that are logged. The watch then counts the folder as a whole."""

_NONCE_SIZE = 16
_MOST_REMEMBERED = 20_000
_MOST_ENTRIES = 2_000_000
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


def unseal(body: bytes, key: str) -> str:
    """Return the text of a note's dict."""
    data = bytes.fromhex(body.decode())
    return _mixed(data[_NONCE_SIZE:], key, data[:_NONCE_SIZE]).decode()


class Log:
    """One process's log, which those forked from it append to as well. It names each path once, in bounded memory.

    It is opened for each entry. A descriptor that stayed open would take a number from the program, such as that
    of a closed standard input, and the program could close it or write to it.
    """

    def __init__(self, setting: Setting) -> None:
        self.path = os.path.join(setting.folder, f"{setting.tag}-{os.getpid()}-{os.urandom(4).hex()}.log")
        self._setting = setting
        self._seen: set[tuple[bytes, str]] = set()
        self._counts: dict[tuple[bytes, str, str], int] = {}
        self._entries = 0
        self._rolled_up: tuple[str, ...] = ()
        self._ignored = (*KERNEL_FOLDERS, "/dev/null", "/dev/urandom", setting.folder)
        # A thousand ranks need not each list the same thousands of modules.
        self._names_packages_only = not is_first_rank(os.environ)

    def write(self, kind: bytes, body: bytes) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.write(descriptor, kind + body + b"\0")
        finally:
            os.close(descriptor)

    def note(self, **note: object) -> None:
        nonce = os.urandom(_NONCE_SIZE)
        self.write(NOTE, (nonce + _mixed(ascii(note).encode(), self._setting.key, nonce)).hex().encode())

    def _forget(self) -> None:
        """Make room, and learn which folders the watch has heard enough of."""
        self._seen.clear()
        self._counts = {key: count for key, count in self._counts.items() if count >= MOST_PER_FOLDER}
        listing = os.path.join(self._setting.folder, ROLLED_UP)
        if os.access(listing, os.R_OK):
            with open(listing, "rb") as file:
                self._rolled_up = tuple(os.fsdecode(file.read()).split("\0")[:-1])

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
            if count >= MOST_PER_FOLDER or (kind == READ and path.startswith(self._rolled_up)):
                return False
            is_failed_read = kind == READ and not os.access(path, os.F_OK)
            self._counts[group] = count if is_failed_read else count + 1
        if len(self._seen) >= _MOST_REMEMBERED:
            self._forget()
        self._seen.add((kind, path))
        self._entries += 1
        if self._entries == _MOST_ENTRIES:
            self.write(MISSED, b"a process opened more files than can be followed")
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
            self.write(kind, os.fsencode(path))
            return True
        if not os.access(path, os.R_OK):
            self._seen.discard((kind, path))  # It may be there at the next try.
            self._entries -= 1
            return False
        info = os.stat(path)
        if stat.S_ISREG(info.st_mode):
            state = b"%d %d %d " % (info.st_size, info.st_mtime_ns, info.st_ctime_ns)
            self.write(kind, state + os.fsencode(path))
        return True

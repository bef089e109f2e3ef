"""The log in which a watched process tells the watch what it does: one file each, appended to as things happen.

An entry is a letter for its kind, a body and a NUL. The log lies in the run's folder, which other nodes can
reach, and stays there if everything is killed. So notes, which hold arguments and variables as they are, are
sealed with a key that is only in the command's environment.
"""

from __future__ import annotations

import os

WATCH_VARIABLE = "NSHENV_WATCH"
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
"""The file in which the watch lists the folders whose reads it needs no more."""
GO_ON, REFUSED = ".go-on", ".refused"
"""The endings, after a log's name, of the file by which the watch answers a process that waits for its verdict."""
GATE = ".gate"
"""The ending, after a watch's tag, of the file that it keeps locked while new processes must wait for a verdict."""
WAIT_FOR_VERDICT = 120.0
"""Seconds after which a process runs without one."""

_NONCE_SIZE = 16
_FIELDS = ("tag", "key", "is_gated", "folder", "record", "signal_listener")


class Setting:
    """What a process must know of one watch. `WATCH_VARIABLE` holds one for each watch that encloses it."""

    def __init__(
        self, tag: str, key: str, is_gated: str, folder: str, record: str, signal_listener: str = ""
    ) -> None:
        self.tag = tag
        """Starts the name of each log that `key` opens. The ranks of one launch share a folder."""
        self.key = key
        self.is_gated = is_gated
        """Not empty if a process may have to wait for the watch's verdict before it runs."""
        self.folder = folder
        self.record = record
        """The path of the attempt's record; empty if this watch writes none."""
        self.signal_listener = signal_listener
        """The process ids of `nshenv run` and of its signal listener; empty for a watch from within."""

    def as_text(self) -> str:
        return ",".join(os.fsencode(getattr(self, name)).hex() for name in _FIELDS)


def settings_in(text: str) -> list[Setting]:
    """Return the settings in a value of `WATCH_VARIABLE`."""
    return [Setting(*(os.fsdecode(bytes.fromhex(part)) for part in item.split(","))) for item in text.split()]


def _mixed(data: bytes, key: str, nonce: bytes) -> bytes:
    """Return the data XORed with a SHAKE-256 stream, which both seals and opens it."""
    try:
        from _sha3 import shake_256  # type: ignore[import-not-found]
    except ImportError:
        from hashlib import shake_256  # This one loads OpenSSL, which the process may not want yet.

    stream = shake_256(key.encode() + nonce).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def seal(note: dict[str, object], key: str) -> bytes:
    nonce = os.urandom(_NONCE_SIZE)
    return (nonce + _mixed(ascii(note).encode(), key, nonce)).hex().encode()


def unseal(body: bytes, key: str) -> str:
    """Return the text of a note's dict."""
    data = bytes.fromhex(body.decode())
    return _mixed(data[_NONCE_SIZE:], key, data[:_NONCE_SIZE]).decode()


def file_body(path: str, info: os.stat_result) -> bytes:
    return b"%d %d %d %b" % (info.st_size, info.st_mtime_ns, info.st_ctime_ns, os.fsencode(path))


class Log:
    """One process's log, which those forked from it append to as well.

    It is opened for each entry. A descriptor that stayed open would take a number from the program, such as that
    of a closed standard input, and the program could close it or write to it.
    """

    def __init__(self, setting: Setting) -> None:
        self.path = os.path.join(setting.folder, f"{setting.tag}-{os.getpid()}-{os.urandom(4).hex()}.log")
        self._key = setting.key

    def write(self, kind: bytes, body: bytes) -> None:
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.write(descriptor, kind + body + b"\0")
        finally:
            os.close(descriptor)

    def note(self, **note: object) -> None:
        self.write(NOTE, seal(note, self._key))

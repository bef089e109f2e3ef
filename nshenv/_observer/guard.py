"""Keeping a rerun's Python processes from changing the original run's files.

`nshenv rerun` refuses beforehand where it can see that the run's code names those files. This audit hook is for
the paths that only show while it runs. It does not reach other programs or native code.
"""

from __future__ import annotations

import errno
import marshal
import os
import stat
import sys

from . import torch_state
from .log import GUARD_VARIABLE
from .open_files import opens_for_writing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

EVENTS = frozenset((
    "open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree", "sqlite3.connect",
))  # fmt: skip

_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/", "/bin/", "/lib/", "/lib64/", "/var/log/", "/var/run/")
_TOOLS_FOLDERS = frozenset(("__pycache__", "site-packages", "dist-packages", "node_modules", "conda-meta"))
_CACHE_VARIABLE_ENDINGS = ("_CACHE", "_CACHE_DIR", "_CACHE_HOME", "_CACHE_PATH", "_EXTENSIONS_DIR")
_CACHE_VARIABLES = ("HF_HOME", "TORCH_HOME", "MPLCONFIGDIR", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR")
_ADVICE = "nshenv rerun does not change the original run's files; move them aside to go on"


def is_housekeeping(path: str) -> bool:
    """Return whether a path is the system's, a cache or a lock. Every run writes those, and none is a result."""
    below = os.path.join(path, "")
    if below.startswith(_SYSTEM_FOLDERS) and not below.startswith("/usr/src/"):
        return True
    if path.endswith(".lock") or path.startswith(os.path.expanduser("~/.")):
        return True
    for part in path.split(os.sep):
        if part in _TOOLS_FOLDERS or part in (".git", ".cache") or part.startswith("torchinductor_"):
            return True
    for name, value in os.environ.items():
        is_cache = name in _CACHE_VARIABLES or name.endswith(_CACHE_VARIABLE_ENDINGS)
        if is_cache and os.path.isabs(value) and below.startswith(os.path.join(value, "")):
            return True
    return False


def _entry(path: Any, folder_descriptor: int | None = None) -> str:
    """Return the real place of a directory entry. A link stands for itself, since removing it spares its target."""
    name = os.fsdecode(path)
    if folder_descriptor not in (None, -1):
        name = os.path.join(f"/proc/self/fd/{folder_descriptor}", name)
    folder, name = os.path.split(os.path.abspath(name))
    return os.path.join(os.path.realpath(folder), name)


def _sqlite_file(name: str) -> str | None:
    """Return the file that a connection may write to; None if it is in memory or read-only."""
    if not name.startswith("file:"):
        return None if name in ("", ":memory:") else name
    from urllib.parse import unquote, urlsplit

    address = urlsplit(name)
    if {"mode=ro", "mode=memory", "immutable=1"} & set(address.query.split("&")):
        return None
    return unquote(address.path)


def _changed_by(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """Return the real paths that an event would change."""
    path = arguments[0]
    if not isinstance(path, (str, bytes, os.PathLike)):
        return []  # A descriptor, which was checked when it was opened.
    if event == "open" and not opens_for_writing(*arguments[1:]):
        return []
    if event in ("open", "os.truncate"):
        return [os.path.realpath(os.fsdecode(path))]
    if event == "sqlite3.connect":
        file = _sqlite_file(os.fsdecode(path))
        return [os.path.realpath(file)] if file else []
    if event == "os.rename":
        return [_entry(path, arguments[2]), _entry(arguments[1], arguments[3])]
    # The last argument is the folder from which the name is relative. Before Python 3.11, `rmtree` has none.
    entry = _entry(path, arguments[-1] if len(arguments) > 1 else None)
    if event == "os.mkdir" and os.path.lexists(entry):
        return []
    return [entry]


class Guard:
    """Outside the rerun's own folder, it refuses two kinds of change.

    One is any change to a protected path, which the original's record names. The other is a change to a file
    that was written between the original's start and the rerun's. That covers the results which the record
    does not name, as when the run was killed before it could be completed.
    """

    def __init__(self, variable: str) -> None:
        """The folders in `variable` are real paths that end with a slash. `marshal` costs a process no import."""
        self._own_folder, self._protected, *times_ns = marshal.loads(bytes.fromhex(variable))
        self._since_original = range(*times_ns)

    def _may_be_a_result(self, file: str) -> bool:
        try:
            info = os.lstat(file)
        except (OSError, ValueError):
            return False
        is_recent = stat.S_ISREG(info.st_mode) and info.st_mtime_ns in self._since_original
        return is_recent and not is_housekeeping(file)

    def _is_refused(self, event: str, path: str) -> bool:
        below = os.path.join(path, "")
        if below.startswith(self._own_folder):
            return False
        # sqlite opens for writing even to read, so a database that is older than the original run is an input.
        if event != "sqlite3.connect" and below.startswith(self._protected):
            return True
        if event in ("os.rename", "shutil.rmtree"):
            if any(item.startswith(below) for item in self._protected):
                return True
            for folder, _, names in () if os.path.islink(path) else os.walk(path):
                if any(self._may_be_a_result(os.path.join(folder, name)) for name in names):
                    return True
        return self._may_be_a_result(path)

    def check(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Raise `PermissionError`, which stops the call, if it would change a file of the original run."""
        if event not in EVENTS:
            return
        for path in _changed_by(event, arguments):
            if self._is_refused(event, path):
                raise PermissionError(errno.EACCES, _ADVICE, path)


def start_without_observer() -> None:
    """Guard this process, unless the observer is about to. The restored environment calls this at start-up."""
    startup_folder = os.path.join(os.path.dirname(__file__), "startup")
    if startup_folder not in sys.path:
        torch_state.add_audit_hook(Guard(os.environ[GUARD_VARIABLE]).check)

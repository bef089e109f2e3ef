"""Python's audit hook, which stands in for the native library in a process that has not loaded it.

It hears only of what Python itself opens.
"""

from __future__ import annotations

import os
import sys

from . import log
from .patches import after_import, hide_from_compiler, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

FILE_EVENTS = frozenset(
    ("open", "exec", "import", "os.rename", "os.mkdir", "sqlite3.connect", "ctypes.dlopen")
)
_FIELDS_OF_A_MAPPING = 6


def opens_for_writing(mode: str | None, flags: int) -> bool:
    """Return whether the mode or the flags in an `open` audit event let the file be changed."""
    return bool(flags & (os.O_WRONLY | os.O_RDWR)) or (mode or "r")[0] in "wax"


def loaded_libraries() -> list[str]:
    """Return this process's shared libraries; none where there is no /proc."""
    if not os.access("/proc/self/maps", os.R_OK):
        return []
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps.read().splitlines() if b" r-xp " in line and b".so" in line]
    return [os.fsdecode(line.split(None, _FIELDS_OF_A_MAPPING - 1)[-1]) for line in lines]


def _audit_save(target: Any, *_: Any, **_options: Any) -> None:
    """`torch.save` writes from C++, and so raises no event by itself."""
    if isinstance(target, (str, os.PathLike)):
        sys.audit("open", target, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)


def add_hook(listener: Callable[[str, Any], None], events: Container[str]) -> None:
    """Add a hook for some audit events. It also hears of `torch.save`, and torch.compile leaves it alone."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Python calls this for every audit event, even `id`, so it does no more than it must.
        if event in events:
            listener(event, arguments)

    hide_from_compiler(hook)
    after_import(
        "torch.serialization", lambda module: wrap(module, "_open_zipfile_writer", before=_audit_save)
    )
    sys.addaudithook(hook)


def _is_folder(path: Any) -> bool:
    return not isinstance(path, int) and os.access(os.path.join(os.fsdecode(path), "."), os.F_OK)


def is_noise(event: str, arguments: tuple[Any, ...]) -> bool:
    """Return whether an event is of bytecode, whose source is named when it is run, or of code made at run time."""
    if event == "exec":
        return bool(getattr(arguments[0], "co_filename", "<").startswith("<"))
    return event == "open" and type(arguments[0]) is str and arguments[0].endswith(".pyc")


def log_event(into: log.Log, event: str, arguments: tuple[Any, ...]) -> None:
    """Log what one of `FILE_EVENTS` says."""
    first = arguments[0]
    if event == "open":
        _, mode, flags = arguments
        is_updated = flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND | os.O_EXCL)
        if not opens_for_writing(mode, flags):
            into.add(log.READ, first)
        elif not isinstance(first, int) and not _is_folder(
            first
        ):  # `tempfile` opens files through their folder.
            into.add(log.UPDATED if is_updated and os.access(first, os.F_OK) else log.WRITTEN, first)
    elif event == "exec":
        into.add(log.SOURCE, first.co_filename)
    elif event == "import":
        into.add(log.LIBRARY, arguments[1])  # Only a compiled module comes with its file.
    elif event == "ctypes.dlopen":
        into.add(log.LIBRARY, first)
    elif event == "sqlite3.connect":
        into.add(log.UPDATED if os.access(first, os.F_OK) else log.WRITTEN, first)
    elif event == "os.rename":
        into.add(log.MADE if _is_folder(first) else log.WRITTEN, arguments[1])
    elif event == "os.mkdir" and not _is_folder(first):
        into.add(log.MADE, first)

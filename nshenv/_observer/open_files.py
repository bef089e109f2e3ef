"""The files that a process has mapped or open, which is all that shows of what native code reads."""

from __future__ import annotations

import os
import stat

_FIELDS_OF_A_MAPPING = 6


def opens_for_writing(mode: str | None, flags: int) -> bool:
    """Return whether the mode or the flags in an `open` audit event let the file be changed."""
    return bool(flags & (os.O_WRONLY | os.O_RDWR)) or (mode or "r")[0] in "wax"


def mapped_files(process: int | str) -> dict[str, bool]:
    """Return each mapped file, with whether the process writes to it. It is empty where there is no /proc."""
    found: dict[str, bool] = {}
    try:
        with open(f"/proc/{process}/maps", "rb") as maps:
            lines = maps.read().splitlines()
    except OSError:
        return found
    for fields in (line.split(None, _FIELDS_OF_A_MAPPING - 1) for line in lines if b"/" in line):
        path, permissions = os.fsdecode(fields[-1]), fields[1]
        if path.startswith("/") and not path.endswith(" (deleted)"):
            found[path] = found.get(path, False) or (b"w" in permissions and b"s" in permissions)
    return found


def files_being_read(process: int | str) -> set[str]:
    """Return the regular files that are mapped or open, and not just for writing."""
    is_written = mapped_files(process)
    folder = f"/proc/{process}/fd"
    try:
        links = [f"{folder}/{descriptor}" for descriptor in os.listdir(folder)]
    except OSError:
        links = []
    for link in links:
        try:
            path = os.readlink(link)
            if path.startswith("/") and not path.endswith(" (deleted)") and os.path.isfile(link):
                # The link's own mode tells how the file was opened.
                is_written[path] = not os.lstat(link).st_mode & stat.S_IRUSR
        except OSError:
            continue  # It has been closed since.
    return {path for path in is_written if not is_written[path]}

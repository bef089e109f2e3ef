"""Keeping a rerun from changing the original run's files, whatever paths its code has written into it."""

from __future__ import annotations

import errno
import os

from .open_files import opens_for_writing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree")


def as_variable(own_folder: str, protected: list[str]) -> str:
    """Return the value of `GUARD_VARIABLE`: the rerun's own folder, and then the paths that it may not change."""
    return " ".join(os.fsencode(os.path.realpath(path)).hex() for path in (own_folder, *protected))


class Guard:
    def __init__(self, variable: str) -> None:
        own, *protected = (os.path.join(os.fsdecode(bytes.fromhex(item)), "") for item in variable.split())
        self._own, self._protected = own, tuple(protected)

    def _changed_by(self, event: str, arguments: tuple[Any, ...]) -> list[str]:
        """Return the real paths that an event would change."""
        if event == "open":
            path, mode, flags = arguments
            if isinstance(path, int) or not opens_for_writing(mode, flags):
                return []
            return [os.path.realpath(os.fsdecode(path))]
        # The last argument is the folder from which a name is relative, as within `rmtree`, which is asked itself.
        if event != "os.truncate" and arguments[-1] not in (None, -1):
            return []
        given = [path for path in arguments[: 2 if event == "os.rename" else 1] if not isinstance(path, int)]
        paths = [os.path.abspath(os.fsdecode(path)) for path in given]
        if event == "os.mkdir":
            paths = [path for path in paths if not os.access(path, os.F_OK)]
        return [
            os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in paths
        ]

    def check(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Raise `PermissionError`, which stops the call, if it would change a protected path."""
        if event not in EVENTS:
            return
        for path in self._changed_by(event, arguments):
            below = os.path.join(path, "")
            holds_one = event != "open" and any(item.startswith(below) for item in self._protected)
            if (below.startswith(self._protected) or holds_one) and not below.startswith(self._own):
                advice = "nshenv rerun does not change the original run's files; move them aside to go on"
                raise PermissionError(errno.EACCES, advice, path)

"""Folders that are being filled, and what a killed process left of one."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

MARKER = ".nshenv-unfinished"


def _try_lock(file: IO[bytes]) -> bool:
    """Lock a file until it is closed or this process ends. Return False if another process holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # The file system has no locks.
    return True


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Mark a folder, which is made if need be, as unfinished until a block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / MARKER, "ab") as marker:
        if not _try_lock(marker):
            raise BlockingIOError(0, "another process is filling it", os.fspath(folder))
        yield
    (folder / MARKER).unlink(missing_ok=True)


def is_abandoned(folder: Path) -> bool:
    """Return whether a folder is marked as unfinished, and the process that was filling it is gone."""
    try:
        with open(folder / MARKER, "r+b") as marker:
            return _try_lock(marker)
    except OSError:
        return False

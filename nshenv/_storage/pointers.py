"""Pointers to records, so that a run is found wherever its folder lies.

Each is a file that holds one path. They lie in the repository's git folder or, for a run with none, in the user's
state folder. Every attempt writes a file of its own, so that no lock is needed.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from .._system import environ
from .._system.files import PathLike, read_text, write_atomically

_LONGEST_PATH = 4096


def _in_state_folder() -> Path:
    return Path(environ.text("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "nshenv", "runs")


def _in_git_folder(place: PathLike) -> Path | None:
    """Return the folder of pointers of the repository that holds a path. All its worktrees share that."""
    path = Path(os.path.abspath(place))
    for checkout in (path, *path.parents):
        git = checkout / ".git"
        with contextlib.suppress(OSError):
            if git.is_file():
                git = checkout / (read_text(git) or "").removeprefix("gitdir: ")
            if (git / "HEAD").exists():
                return Path(os.path.normpath(git / (read_text(git / "commondir") or ""))) / "nshenv" / "runs"
    return None


def leave_pointer(record: Path, project: PathLike) -> None:
    """Point to a record from its project. Within the checkout the path is relative, so that both may be moved."""
    folder = _in_git_folder(project)
    if folder is None or not os.access(folder.parents[1], os.W_OK):
        folder = _in_state_folder()
    is_within = folder.parents[1].name == ".git" and record.is_relative_to(folder.parents[2])
    target = os.fsencode(os.path.relpath(record, folder) if is_within else record)
    write_atomically(folder / hashlib.sha256(target).hexdigest()[:20], target, overwrite=True)


def folders_of_pointers(place: PathLike) -> list[Path]:
    """Return where the runs that concern a path have left their pointers."""
    return list(
        filter(None, [_in_git_folder(place), _in_git_folder(os.path.realpath(place)), _in_state_folder()])
    )


def records_pointed_to(folder: Path) -> Iterator[str]:
    """Yield the path in each pointer of a folder, whether or not a record is still there."""
    with contextlib.suppress(OSError), os.scandir(folder) as pointers:
        for pointer in pointers:
            with contextlib.suppress(OSError):
                target = None if pointer.name.startswith(".") else read_text(pointer.path, _LONGEST_PATH)
                if target:
                    yield os.path.normpath(os.path.join(folder, target))

"""Git commands that leave the repository as it is, run no hook, and ignore the user's display settings."""

import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._system.errors import NshenvError
from .._system.files import MIB, PathLike
from .._system.process import Child

TIME_OUTSIDE_A_JOB = 3600
"""Seconds for a command that the user waits for, such as a fetch."""

_SETTINGS = (
    "core.fsmonitor=",
    f"core.hooksPath={os.devnull}",
    "core.splitIndex=false",
    "color.ui=false",
    "diff.autoRefreshIndex=false",
    "status.showUntrackedFiles=all",
)
_OPTIONS = ("--no-pager", "--literal-pathspecs")
NEW_REPOSITORIES = {"GIT_DEFAULT_HASH": "sha1"}
"""A new repository can fetch only commits of its own hash, so the user's default must not choose that."""
_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LANGUAGE": "C", "LC_ALL": "C"}
# Git sets these for its hooks. Inherited, they would aim every command at the hook's repository.
_LOCATION_VARIABLES = (
    "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_DIFF_OPTS",
)  # fmt: skip

_BATCH = 8 * MIB
_ROOM_PER_HEADER = 128


def executable() -> str:
    path = shutil.which("git")
    if not path:
        raise NshenvError("git is not installed, or not on PATH")
    return path


def command_line(folder: PathLike, arguments: Sequence[str], settings: Sequence[str] = ()) -> list[str]:
    """Return a git command for `folder`. `settings` are `name=value` overrides of git's configuration."""
    overrides = (part for item in (*_SETTINGS, *settings) for part in ("-c", item))
    return [executable(), "-C", os.fspath(folder), *_OPTIONS, *overrides, *arguments]


def variables() -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    return inherited | _VARIABLES | NEW_REPOSITORIES


def start(
    folder: PathLike,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    stdin: bytes = b"",
) -> Child:
    """Start a git command in `folder`, and return it without waiting."""
    command = command_line(folder, arguments, settings)
    return Child(command, label=f"git {arguments[0]}", env={**variables(), **(env or {})}, stdin=stdin)


def run(folder: PathLike, *arguments: str, deadline: float, **options: Any) -> bytes:
    """As `start`, but return the command's output. Raise `NshenvError` if it fails."""
    return start(folder, *arguments, **options).finish(deadline).output()


def as_input(items: Iterable[str], end: str = "\0") -> bytes:
    """Return a list as a command reads it from its input."""
    return os.fsencode("".join(item + end for item in items))


def is_repository(folder: Path) -> bool:
    """Return whether a folder is the top of a working tree. A linked one, or a submodule, has a file for `.git`."""
    return os.path.isfile(f"{folder}/.git") or os.path.lexists(f"{folder}/.git/HEAD")


class Blob(NamedTuple):
    """A file in a commit."""

    id: str
    size: int
    mode: str = ""


def read_blobs(folder: Path, blobs: Mapping[str, Blob], deadline: float) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the content of each file. A bounded amount is read at a time."""
    waiting = list(blobs)
    while waiting:
        batch = [waiting.pop()]
        total = blobs[batch[0]].size
        while waiting and total + blobs[waiting[-1]].size <= _BATCH:
            batch.append(waiting.pop())
            total += blobs[batch[-1]].size
        child = start(folder, "cat-file", "--batch", stdin=as_input((blobs[path].id for path in batch), "\n"))
        answer = io.BytesIO(child.finish(deadline, total + _ROOM_PER_HEADER * len(batch)).output())
        for path in batch:
            # Each blob follows a line that describes it, and is followed by a line break.
            answer.readline()
            yield path, answer.read(blobs[path].size)
            answer.readline()

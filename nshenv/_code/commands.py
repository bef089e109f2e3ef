"""Git commands that leave the repository as it is, run no hook, and ignore the user's display settings."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._system import process
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike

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
_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LANGUAGE": "C", "LC_ALL": "C"}
# Git sets these for its hooks. Inherited, they would aim every command at the hook's repository.
_LOCATION_VARIABLES = (
    "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_DIFF_OPTS",
)  # fmt: skip

_BATCH = 8 * MIB
_ROOM_PER_HEADER = 128


def executable() -> str:
    """Return the path of the git program, or raise an error that says it is missing."""
    path = shutil.which("git")
    if not path:
        raise NshenvError("git is not installed, or not on PATH")
    return path


def command_line(folder: PathLike, arguments: Sequence[str], settings: Sequence[str] = ()) -> list[str]:
    """Return a git command for `folder`. `settings` are `name=value` overrides of git's configuration."""
    overrides = (part for item in (*_SETTINGS, *settings) for part in ("-c", item))
    return [executable(), "-C", os.fspath(folder), *_OPTIONS, *overrides, *arguments]


def variables() -> dict[str, str]:
    """Return the environment variables with which git is run."""
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    return inherited | _VARIABLES


def start(
    folder: PathLike,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    stdin: bytes = b"",
) -> process.Child:
    """Start a git command in `folder`, and return it without waiting."""
    command = command_line(folder, arguments, settings)
    return process.start(
        command, label=f"git {arguments[0]}", env={**variables(), **(env or {})}, stdin=stdin
    )


def run(
    folder: PathLike,
    *arguments: str,
    deadline: float,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    stdin: bytes = b"",
) -> bytes:
    """Run a git command in `folder` and return its output. Raise `NshenvError` if it fails."""
    return start(folder, *arguments, env=env, settings=settings, stdin=stdin).finish(deadline).output()


def read_blobs(folder: Path, sizes: Mapping[str, int], deadline: float) -> Iterator[tuple[str, bytes]]:
    """Yield the id and the content of each blob, given their sizes by id. A bounded amount is read at a time."""
    waiting = list(sizes)
    while waiting:
        batch = [waiting.pop()]
        total = sizes[batch[0]]
        while waiting and total + sizes[waiting[-1]] <= _BATCH:
            batch.append(waiting.pop())
            total += sizes[batch[-1]]
        child = start(folder, "cat-file", "--batch", stdin="\n".join([*batch, ""]).encode())
        data = child.finish(deadline, total + _ROOM_PER_HEADER * len(batch)).output()
        position = 0
        for blob in batch:
            # Each blob follows a line that describes it, and is followed by a line break.
            begin = data.index(b"\n", position) + 1
            yield blob, data[begin : begin + sizes[blob]]
            position = begin + sizes[blob] + 1

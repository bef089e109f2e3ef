"""Git commands that leave the repository as it is, run no hook, and ignore the user's display settings."""

import os
import shutil
from collections.abc import Mapping, Sequence

from .._system import process
from .._system.errors import NshenvError
from .._system.files import PathLike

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


def executable() -> str:
    """Return the path of the git program, or raise an error that says it is missing."""
    path = shutil.which(os.environ.get("GIT_PYTHON_GIT_EXECUTABLE") or "git")
    if not path:
        raise NshenvError("git is not installed, or not on PATH")
    return path


def start(
    folder: PathLike,
    *arguments: str,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    stdin: bytes = b"",
    may_prompt: bool = False,
) -> process.Child:
    """Start a git command in `folder`, and return it without waiting.

    `settings` are `name=value` overrides of git's configuration. With `may_prompt`, git keeps the terminal,
    where it can ask for a password.
    """
    inherited = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    overrides = (part for item in (*_SETTINGS, *settings) for part in ("-c", item))
    return process.start(
        [executable(), "-C", os.fspath(folder), *_OPTIONS, *overrides, *arguments],
        label=f"git {arguments[0]}",
        env={**inherited, **_VARIABLES, **(env or {})},
        stdin=stdin,
        may_prompt=may_prompt,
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

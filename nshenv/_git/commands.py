"""Git commands that leave the repository as it is and ignore the user's display settings."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from .._system import process
from .._system.errors import NshenvError
from .._system.files import PathLike

_SETTINGS = (
    "core.fsmonitor=",
    "core.splitIndex=false",
    "color.ui=false",
    "diff.autoRefreshIndex=false",
    "status.showUntrackedFiles=all",
)
_OPTIONS = ("--no-pager", "--literal-pathspecs")
_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1"}
# Git sets these for its hooks. Inherited, they would aim every command at the hook's repository.
_LOCATION_VARIABLES = (
    "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_DIFF_OPTS",
)  # fmt: skip


def executable() -> str:
    """The git program, or an error that says it is missing."""
    if found := shutil.which(os.environ.get("GIT_PYTHON_GIT_EXECUTABLE") or "git"):
        return found
    raise NshenvError("git is not installed, or not on PATH")


def _gitpython(deadline: float) -> Any:
    if "git" not in sys.modules:
        # Importing GitPython runs this command with no time limit, so see first that it returns.
        process.run([executable(), "version"], deadline, label="git version").output()
    import git

    return git.Git()


def start(
    folder: PathLike,
    *arguments: str,
    deadline: float,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    has_input: bool = False,
    may_prompt: bool = False,
) -> process.Child:
    """Start a git command in `folder`."""
    env = {**_VARIABLES, **(env or {})}
    overrides = (part for item in (*_SETTINGS, *settings) for part in ("-c", item))
    command = [executable(), "-C", os.fspath(folder), *_OPTIONS, *overrides, *arguments]
    # GitPython can add variables but not remove them.
    if unwanted := [name for name in _LOCATION_VARIABLES if name in os.environ and name not in env]:
        command = ["env", *(part for name in unwanted for part in ("-u", name)), *command]
    handle = _gitpython(deadline).execute(
        command,
        as_process=True,
        env=env,
        istream=subprocess.PIPE if has_input else None,
        start_new_session=not may_prompt,
    )
    # GitPython's handle waits for its process, with no limit, when it is collected.
    child, handle.proc = handle.proc, None
    return process.Child(child, f"git {arguments[0]}")


def run(
    folder: PathLike,
    *arguments: str,
    deadline: float,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    stdin: bytes | None = None,
) -> bytes:
    """The output of a git command that must succeed."""
    child = start(
        folder, *arguments, deadline=deadline, env=env, settings=settings, has_input=stdin is not None
    )
    return child.finish(deadline, stdin or b"").output()


def line(folder: PathLike, *arguments: str, deadline: float) -> str:
    """The one line that a git command prints."""
    return os.fsdecode(run(folder, *arguments, deadline=deadline)).removesuffix("\n")

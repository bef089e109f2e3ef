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
    """Return the path of the git program, or raise an error that says it is missing."""
    path = shutil.which(os.environ.get("GIT_PYTHON_GIT_EXECUTABLE") or "git")
    if not path:
        raise NshenvError("git is not installed, or not on PATH")
    return path


def _gitpython_runner(deadline: float) -> Any:
    """Return GitPython's object for running commands, importing GitPython on first use."""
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
    """Start a git command in `folder`, and return it without waiting.

    `settings` are `name=value` overrides of git's configuration. With `has_input`, standard input is a
    pipe. With `may_prompt`, git keeps the terminal, where it can ask for a password.
    """
    env = {**_VARIABLES, **(env or {})}
    overrides = (part for item in (*_SETTINGS, *settings) for part in ("-c", item))
    command = [executable(), "-C", os.fspath(folder), *_OPTIONS, *overrides, *arguments]
    # GitPython can add variables but not remove them.
    unwanted = [name for name in _LOCATION_VARIABLES if name in os.environ and name not in env]
    if unwanted:
        removals = (part for name in unwanted for part in ("-u", name))
        command = ["env", *removals, *command]
    handle = _gitpython_runner(deadline).execute(
        command,
        as_process=True,
        env=env,
        istream=subprocess.PIPE if has_input else None,
        start_new_session=not may_prompt,
    )
    # GitPython's handle waits for its process, with no limit, when it is collected.
    child = handle.proc
    handle.proc = None
    return process.Child(child, f"git {arguments[0]}")


def run(
    folder: PathLike,
    *arguments: str,
    deadline: float,
    env: Mapping[str, str] | None = None,
    settings: Sequence[str] = (),
    stdin: bytes | None = None,
) -> bytes:
    """Run a git command in `folder` and return its output. Raise `NshenvError` if it fails."""
    child = start(
        folder, *arguments, deadline=deadline, env=env, settings=settings, has_input=stdin is not None
    )
    return child.finish(deadline, stdin or b"").output()


def line(folder: PathLike, *arguments: str, deadline: float) -> str:
    """Run a git command and return the one line that it prints, without the line end."""
    return os.fsdecode(run(folder, *arguments, deadline=deadline)).removesuffix("\n")

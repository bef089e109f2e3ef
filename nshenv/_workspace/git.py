"""Running git for a workspace, through GitPython, which nothing else imports."""

import os
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from .._code import commands
from .._observer.variables import unwatched
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.process import Finished

FETCH = ("fetch", "--quiet", "--update-shallow", "--no-recurse-submodules")

# A record's URL must not name a transport that runs a command, such as `ext::`.
_ALLOWED_PROTOCOLS = "file:git:http:https:ssh"
_NOBODY_SIGNS = "anonymous <> 946684800 +0000"


def try_git(folder: PathLike, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> Finished:
    """Run git through GitPython, with no hooks. It keeps the terminal, where it may ask for a password."""
    command = commands.command_line(folder, arguments, settings)
    variables = unwatched(commands.variables()) | {"GIT_ALLOW_PROTOCOL": _ALLOWED_PROTOCOLS}
    # GitPython can add to this process's variables, but cannot take one away.
    unwanted = [f"-u{name}" for name in os.environ if name not in variables]
    if unwanted:
        command = ["env", *unwanted, *command]
    try:
        from git import Git, GitCommandNotFound
    except ImportError as error:
        raise NshenvError(f"restoring code needs GitPython and a working git: {error}") from error
    label = f"git {arguments[0]}"
    try:
        # GitPython's own timeout is a thread, which would keep an interrupted nshenv from exiting.
        running = Git().execute(command, istream=subprocess.PIPE, as_process=True, env=variables)
    except GitCommandNotFound as error:
        raise NshenvError(f"cannot run {command[0]}") from error
    child = running.proc
    assert child is not None
    try:
        out, err = child.communicate(stdin, timeout=commands.TIME_OUTSIDE_A_JOB)
    except subprocess.TimeoutExpired:
        raise NshenvError(f"{label} did not end within {commands.TIME_OUTSIDE_A_JOB} seconds") from None
    finally:
        child.kill()
    return Finished(label, child.returncode, out, err)


def git(folder: PathLike, *arguments: str, settings: Sequence[str] = (), stdin: bytes = b"") -> bytes:
    """Run git and return its output. Raise `NshenvError` if it fails."""
    return try_git(folder, *arguments, settings=settings, stdin=stdin).output()


def git_text(folder: PathLike, *arguments: str) -> str:
    """Run git and return its output as stripped text."""
    return os.fsdecode(git(folder, *arguments)).strip()


def switch_to(folder: Path, commit: str, origin: str | None = None) -> None:
    """Check out a commit. Git LFS asks `origin` for its files."""
    settings = [f"remote.origin.url={origin}"] if origin else []
    options = ("--quiet", "--force", "--detach", "--no-recurse-submodules")
    git(folder, "checkout", *options, commit, settings=settings)


def nobodys_commit(folder: Path) -> str:
    """Commit a repository's index with no parent, author or date of its own, and return the commit's id."""
    tree = git(folder, "write-tree").decode().strip()
    text = f"tree {tree}\nauthor {_NOBODY_SIGNS}\ncommitter {_NOBODY_SIGNS}\n\nThe run's code\n"
    return git(folder, "hash-object", "-w", "-t", "commit", "--stdin", stdin=text.encode()).decode().strip()


class Commit(NamedTuple):
    id: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.subject}"


def log(folder: Path, *selection: str) -> list[Commit]:
    """Return the commits that some options of `git log` select, oldest first."""
    options = ("--reverse", "--topo-order", "--no-show-signature", "-z", "--format=%H %s")
    text = git(folder, "log", *options, *selection, "--").decode(errors="replace")
    return [Commit(*line.split(" ", 1)) for line in text.split("\0")[:-1]]


def join_histories(folder: Path, other: Path, commits: Collection[str]) -> str | None:
    """Fetch another repository's HEAD. Return the common ancestor of two commits, if they have one."""
    git(folder, *FETCH, "--no-tags", "--", str(other), "HEAD:refs/nshenv/other")
    found = try_git(folder, "merge-base", *commits)
    return None if found.code == 1 else found.output().decode().strip()

"""What git says is dirty in a working tree and its submodules."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._system.files import chunks_of, open_regular
from . import commands, output
from .output import GITLINK, Status


@dataclass
class Worktree:
    """The dirty paths of a repository and its submodules, relative to the top repository's root."""

    changed: list[str] = field(default_factory=list)
    untracked: list[str] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)
    """The status of the top repository (under "") and of each dirty submodule (under "its/path/")."""


def read_status(folder: Path, deadline: float) -> Status:
    """Return what `git status` says of the repository at `folder`."""
    return output.parse_status(commands.run(folder, *output.STATUS, deadline=deadline))


def read_worktree(root: Path, deadline: float, status: Status | None = None) -> Worktree:
    """Return what git says is dirty, in submodules too. `status` is the root's, if already read."""
    tree = Worktree()

    def visit(prefix: str, status: Status) -> None:
        tree.statuses[prefix] = status
        tree.changed += (prefix + path for path in status.entries)
        tree.untracked += (prefix + path for path in status.untracked)
        for path, entry in status.entries.items():
            if entry.mode == GITLINK and os.path.lexists(root / prefix / path / ".git"):
                visit(f"{prefix}{path}/", read_status(root / prefix / path, deadline))

    visit("", status or read_status(root, deadline))
    return tree


def read_chunks(location: str | Path) -> Iterator[bytes]:
    """Yield a file's bytes or a link's target, as git would store them with no filter."""
    if os.path.islink(location):
        yield os.fsencode(os.readlink(location))
        return
    with open_regular(location) as file:
        yield from chunks_of(file)

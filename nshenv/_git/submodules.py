"""The repositories that a checkout tracks within itself, whether or not .gitmodules declares them."""

import os
from pathlib import Path

from .._system.files import read_text
from . import commands, output
from .output import GITLINK
from .worktree import Worktree, read_chunks

_GITLINK_IN_INDEX = int(GITLINK, 8).to_bytes(4, "big")


def may_have_any(folder: Path) -> bool:
    """Saves most captures a git command. `git add` of a clone makes a submodule with no .gitmodules."""
    if (folder / ".gitmodules").is_file():
        return True
    git_folder = folder / ".git"
    if git_folder.is_file():
        git_folder = folder / (read_text(git_folder) or "").removeprefix("gitdir: ")
    index = git_folder / "index"
    return index.is_file() and any(_GITLINK_IN_INDEX in chunk for chunk in read_chunks(index))


def read(root: Path, tree: Worktree, deadline: float, prefix: str = "") -> dict[str, str]:
    """The commit of each submodule that is checked out, at any depth; a parent precedes its children."""
    folder, commits = root / prefix, {}
    index = output.parse_index(commands.run(folder, *output.INDEX, deadline=deadline))
    for path, (mode, commit) in index.items():
        if mode == GITLINK and os.path.lexists(folder / path / ".git"):
            status = tree.statuses.get(f"{prefix}{path}/")
            commits[prefix + path] = (status and status.commit) or commit
            if may_have_any(folder / path):
                commits |= read(root, tree, deadline, f"{prefix}{path}/")
    return commits

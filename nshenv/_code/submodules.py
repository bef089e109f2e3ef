"""The repositories that a checkout tracks within itself, whether or not .gitmodules declares them."""

import os
from pathlib import Path

from .._system.files import read_text
from . import commands, output
from .output import GITLINK
from .worktree import Worktree, read_chunks

# A submodule's mode, as git's index file stores it.
_GITLINK_IN_INDEX = int(GITLINK, 8).to_bytes(4, "big")


def may_have_any(folder: Path) -> bool:
    """Return whether the repository at `folder` may have submodules, judging by its files alone.

    This saves most captures a git command. The index is searched too, because `git add` of a clone makes
    a submodule with no .gitmodules.
    """
    if (folder / ".gitmodules").is_file():
        return True
    git_folder = folder / ".git"
    if git_folder.is_file():
        pointer = read_text(git_folder) or ""
        git_folder = folder / pointer.removeprefix("gitdir: ")
    # A split index keeps most of its entries in a second file.
    indexes = [git_folder / "index", *git_folder.glob("sharedindex.*")]
    return any(_has_gitlink(index) for index in indexes if index.is_file())


def _has_gitlink(index: Path) -> bool:
    tail = b""
    for chunk in read_chunks(index):
        if _GITLINK_IN_INDEX in tail + chunk:
            return True
        tail = chunk[-len(_GITLINK_IN_INDEX) :]
    return False


def read(root: Path, tree: Worktree, deadline: float, prefix: str = "") -> dict[str, str]:
    """Return the commit of each submodule that is checked out, by path.

    Submodules at any depth below `prefix` count, and a parent precedes its children.
    """
    folder, commits = root / prefix, {}
    index = output.parse_index(commands.run(folder, *output.INDEX, deadline=deadline))
    for path, (mode, commit_in_index) in index.items():
        if mode == GITLINK and os.path.lexists(folder / path / ".git"):
            # Only a dirty submodule has a status. Any other is at the commit that the index names.
            status = tree.statuses.get(f"{prefix}{path}/")
            checked_out = status.commit if status else None
            commits[prefix + path] = checked_out or commit_in_index
            if may_have_any(folder / path):
                commits |= read(root, tree, deadline, f"{prefix}{path}/")
    return commits

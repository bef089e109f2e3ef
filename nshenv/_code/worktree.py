"""What is dirty in a working tree and its submodules, including the edits that `git status` is told to hide."""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._system.files import chunks_of, open_regular, read_start, read_text
from .._system.time_limit import keep_alive
from . import commands, output
from .output import GITLINK, IndexEntry, Status, StatusEntry

# A submodule's mode, as git's index file stores it.
_GITLINK_IN_INDEX = int(GITLINK, 8).to_bytes(4, "big")
# An index of a later version may have `skip-worktree` marks, or is compressed.
_PLAIN_INDEX_START = b"DIRC\0\0\0\2"
# In a plain index: an entry's mode, its owner, size and id, and then the `assume-unchanged` bit.
_ASSUMED_UNCHANGED = rb"(?s)\x00\x00(?:\x81[\xa4\xed]|[\xa0\xe0]\x00).{12}.{%d}[\x80-\xff]"
_LONGEST_MATCH = 64
_IS_SPARSE = ("config", "--type=bool", "--default=false", "--get", "core.sparseCheckout")
_FOR_A_COPY_OF_THE_INDEX = ("core.ignoreStat=false", "core.sparseCheckout=false", "index.sparse=false")


@dataclass
class Worktree:
    """The dirty paths of a repository and its submodules, relative to the top repository's root."""

    changed: list[str] = field(default_factory=list)
    untracked: list[str] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)
    """The status of the top repository (under "") and of each dirty submodule (under "its/path/")."""


def _git_folder(folder: Path) -> Path:
    """Return where the repository at `folder` keeps its index. A submodule or a linked worktree points to it."""
    if not (folder / ".git").is_file():
        return folder / ".git"
    pointer = read_text(folder / ".git") or ""
    return folder / pointer.removeprefix("gitdir: ")


def _index_files(folder: Path) -> list[Path]:
    git_folder = _git_folder(folder)
    # A split index keeps most of its entries in a second file.
    return [file for file in (git_folder / "index", *git_folder.glob("sharedindex.*")) if file.is_file()]


def _has_match(file: Path, pattern: bytes) -> bool:
    tail = b""
    for chunk in read_chunks(file):
        if re.search(pattern, tail + chunk):
            return True
        tail = chunk[-_LONGEST_MATCH:]
    return False


def may_have_submodules(folder: Path) -> bool:
    """Return whether a repository may have submodules. Judging by its files saves most captures a git command."""
    if (folder / ".gitmodules").is_file():
        return True
    # `git add` of a clone makes a submodule with no .gitmodules.
    return any(_has_match(index, re.escape(_GITLINK_IN_INDEX)) for index in _index_files(folder))


def _may_hide_edits(folder: Path, commit: str | None) -> bool:
    """Return whether a repository may have files marked `assume-unchanged` or `skip-worktree`, by its files too."""
    for index in _index_files(folder):
        if commit is None or read_start(index, len(_PLAIN_INDEX_START)) != _PLAIN_INDEX_START:
            return True
        if _has_match(index, _ASSUMED_UNCHANGED % (len(commit) // 2)):
            return True
    return False


def _read_status(folder: Path, deadline: float) -> Status:
    return output.parse_status(commands.run(folder, *output.STATUS, deadline=deadline))


def _read_index(folder: Path, deadline: float) -> dict[str, IndexEntry]:
    return output.parse_index(commands.run(folder, *output.INDEX, deadline=deadline))


def _marked_paths(folder: Path, index: dict[str, IndexEntry], deadline: float) -> list[str]:
    """Return the paths that git is told not to look at, but for those that a sparse checkout leaves out."""

    @functools.cache
    def is_sparse() -> bool:
        return commands.run(folder, *_IS_SPARSE, deadline=deadline).strip() == b"true"

    @functools.cache
    def has_folder(name: str) -> bool:
        return os.path.isdir(folder / name)

    paths = []
    for path, entry in index.items():
        if entry.skips_worktree:
            keep_alive()
            is_present = has_folder(os.path.dirname(path)) and os.path.lexists(folder / path)
            if is_present or not is_sparse():
                paths.append(path)
        elif entry.is_assumed_unchanged:
            paths.append(path)
    return paths


def _hidden_edits(folder: Path, marked: list[str], deadline: float) -> dict[str, StatusEntry]:
    """Return the status of the marked paths that are dirty. Git is asked with a copy of its index, unmarked."""
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        # Git trusts the times in an index only as far as the index's own time allows, so that is kept.
        env = {"GIT_INDEX_FILE": str(shutil.copy2(_git_folder(folder) / "index", scratch))}
        git = functools.partial(
            commands.run, folder, deadline=deadline, env=env, settings=_FOR_A_COPY_OF_THE_INDEX
        )
        listed = os.fsencode("".join(f"{path}\0" for path in marked))
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            git("update-index", option, "-z", "--stdin", stdin=listed)
        entries = output.parse_status(git(*output.TRACKED_STATUS)).entries
    return {path: entries[path] for path in marked if path in entries}


def _statuses_below(root: Path, prefix: str, status: Status, deadline: float) -> dict[str, Status]:
    """Return one repository's status with its hidden edits, followed by those of its dirty submodules."""
    folder = root / prefix
    entries = dict(status.entries)
    statuses = {prefix: replace(status, entries=entries)}
    index = {}
    if _may_hide_edits(folder, status.commit) or may_have_submodules(folder):
        index = _read_index(folder, deadline)
    marked = _marked_paths(folder, index, deadline)
    if marked:
        entries.update(_hidden_edits(folder, marked, deadline))

    submodules = {path for path, entry in entries.items() if entry.mode == GITLINK}
    submodules.update(path for path, entry in index.items() if entry.mode == GITLINK and path not in entries)
    for path in sorted(submodules):
        if not os.path.lexists(folder / path / ".git"):
            continue
        inner_prefix = f"{prefix}{path}/"
        if path in entries:
            statuses |= _statuses_below(root, inner_prefix, _read_status(folder / path, deadline), deadline)
            continue
        # Git calls it clean, which leaves only what it hides.
        commit = index[path].id
        inner = _statuses_below(root, inner_prefix, Status(commit), deadline)
        if inner[inner_prefix].entries:
            entries[path] = StatusEntry(head_mode=GITLINK, head_id=commit, mode=GITLINK)
            statuses |= inner
    return statuses


def read_worktree(root: Path, deadline: float, status: Status | None = None) -> Worktree:
    """Return what is dirty, in submodules too. `status` is what `git status` says of the root, if already read."""
    tree = Worktree(statuses=_statuses_below(root, "", status or _read_status(root, deadline), deadline))
    for prefix, inner in tree.statuses.items():
        tree.changed += (prefix + path for path in inner.entries)
        tree.untracked += (prefix + path for path in inner.untracked)
    return tree


def submodule_commits(root: Path, tree: Worktree, deadline: float, prefix: str = "") -> dict[str, str]:
    """Return the commit of each submodule that is checked out, at any depth. A parent precedes its children."""
    folder = root / prefix
    if not may_have_submodules(folder):
        return {}
    commits = {}
    for path, entry in _read_index(folder, deadline).items():
        if entry.mode == GITLINK and os.path.lexists(folder / path / ".git"):
            # Only a dirty submodule has a status. Any other is at the commit that the index names.
            status = tree.statuses.get(f"{prefix}{path}/", Status())
            commits[prefix + path] = status.commit or entry.id
            commits |= submodule_commits(root, tree, deadline, f"{prefix}{path}/")
    return commits


def read_chunks(location: str | Path) -> Iterator[bytes]:
    """Yield a file's bytes or a link's target, as git would store them with no filter."""
    if os.path.islink(location):
        yield os.fsencode(os.readlink(location))
        return
    with open_regular(location) as file:
        yield from chunks_of(file)

"""How a working tree and its submodules differ from their commits."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._system.errors import NshenvError
from .._system.files import MIB, READ_FLAGS
from .._system.process import remaining
from . import commands, output
from .code_rule import CodeRule
from .output import ABSENT, GITLINK, Entry, Status

_NEW = Entry(head_mode=ABSENT, head_id="", mode=ABSENT)
# Git LFS would copy each edited file into the repository, and its filter removes no difference.
_NO_LFS = ("filter.lfs.process=", "filter.lfs.clean=", "filter.lfs.required=false")


@dataclass(frozen=True)
class Change:
    """The present state of a path that differs from its commit."""

    mode: str
    """Git's file mode; `ABSENT` for a deleted path."""
    digest: str = ""
    """SHA-256 of the content, or a submodule's commit."""
    size: int = 0
    is_tracked: bool = True
    repository: str = ""
    """The submodule that holds the path, with a closing slash; empty for the top one."""

    @property
    def state(self) -> str:
        return f"{self.mode} {self.digest}"


@dataclass
class Worktree:
    """Paths are relative to the top repository's root."""

    changed: list[str] = field(default_factory=list)
    untracked: list[str] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)
    """Of the top repository (under "") and of each dirty submodule (under its path and a slash)."""


def read_status(folder: Path, deadline: float) -> Status:
    return output.parse_status(commands.run(folder, *output.STATUS, deadline=deadline))


def read_worktree(root: Path, deadline: float, status: Status | None = None) -> Worktree:
    """What git says is dirty, in submodules too."""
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
    """A file's bytes or a link's target, as git would store them with no filter."""
    if os.path.islink(location):
        yield os.fsencode(os.readlink(location))
        return
    with open(os.open(location, READ_FLAGS), "rb", buffering=0) as file:
        while chunk := file.read(MIB):
            yield chunk


def _check_time(deadline: float) -> None:
    if not remaining(deadline):
        raise NshenvError("the changed files could not be read within the time limit")


def _file_change(
    location: str, entry: Entry, mode: str | None, prefix: str, deadline: float
) -> Change | None:
    """`mode` is git's for a tracked file, and None for an untracked one."""
    try:
        info = None if mode == ABSENT else os.lstat(location)
    except (FileNotFoundError, NotADirectoryError):
        info = None
    if info is None or not (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
        return None if entry.head_mode == ABSENT else Change(ABSENT, repository=prefix)
    content = hashlib.sha256()
    blob = hashlib.new(
        "sha256" if len(entry.head_id) == 64 else "sha1", b"blob %d\0" % info.st_size, usedforsecurity=False
    )
    for index, chunk in enumerate(read_chunks(location)):
        content.update(chunk)
        blob.update(chunk)
        if index:
            _check_time(deadline)
    on_disk = "120000" if stat.S_ISLNK(info.st_mode) else "100755" if info.st_mode & 0o100 else "100644"
    # An edit that was staged and then undone leaves the code as committed.
    if (mode or on_disk, blob.hexdigest()) == (entry.head_mode, entry.head_id):
        return None
    return Change(mode or on_disk, content.hexdigest(), info.st_size, mode is not None, prefix)


def _unchanged_once_filtered(folder: Path, entries: Mapping[str, Entry], deadline: float) -> list[str]:
    """The files whose difference git's filters remove, such as line ends or a notebook's outputs.

    `git status` lists those whose size changed until they are staged, and then no more.
    """
    paths = [path for path, entry in entries.items() if entry.head_mode == entry.mode in output.FILE_MODES]
    if not paths:
        return []
    child = commands.start(folder, *output.FILTERED_IDS, deadline=deadline, settings=_NO_LFS, has_input=True)
    # If a filter fails, the answers stop there, and the other files count as changed.
    ids = os.fsdecode(child.finish(deadline, output.quoted_lines(paths)).out).split()
    return [path for path, blob in zip(paths, ids, strict=False) if blob == entries[path].head_id]


def read_changes(tree: Worktree, rule: CodeRule, deadline: float) -> dict[str, Change]:
    """The code that differs from the commit. Whether an edit is staged makes no difference."""
    changes: dict[str, Change] = {}
    for prefix, status in tree.statuses.items():
        modes: dict[str, str | None] = {path: entry.mode for path, entry in status.entries.items()}
        for index, path in enumerate(status.untracked, 1):
            if rule.is_code(prefix + path):
                modes[path] = None
            if index % 256 == 0:
                _check_time(deadline)
        for index, (path, mode) in enumerate(modes.items(), 1):
            entry = status.entries.get(path, _NEW)
            if mode == GITLINK:
                inner = tree.statuses.get(f"{prefix}{path}/")
                moved = inner.commit if inner and inner.commit != entry.head_id else None
                change = Change(GITLINK, moved, repository=prefix) if moved else None
            else:
                change = _file_change(os.path.join(rule.root, prefix + path), entry, mode, prefix, deadline)
            if change:
                changes[prefix + path] = change
            if index % 256 == 0:
                _check_time(deadline)
        edited = {path: entry for path, entry in status.entries.items() if prefix + path in changes}
        for path in _unchanged_once_filtered(rule.root / prefix, edited, deadline):
            del changes[prefix + path]
    return changes


def states_of(changes: Mapping[str, Change]) -> dict[str, str]:
    return {path: change.state for path, change in changes.items()}


def digest_of(states: Mapping[str, str]) -> str | None:
    """SHA-256 over `path NUL state NUL`, sorted by the path's bytes; None when nothing changed."""
    if not states:
        return None
    lines = sorted(os.fsencode(f"{path}\0{state}\0") for path, state in states.items())
    return hashlib.sha256(b"".join(lines)).hexdigest()

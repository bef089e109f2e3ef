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

_NOT_IN_COMMIT = Entry(head_mode=ABSENT, head_id="", mode=ABSENT)
# Git LFS would copy each edited file into the repository, and its filter removes no difference.
_NO_LFS = ("filter.lfs.process=", "filter.lfs.clean=", "filter.lfs.required=false")
_SHA256_ID_LENGTH = 64
_PATHS_PER_TIME_CHECK = 256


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
        """The mode and the digest, in the form that `digest_of` hashes and a patch's header keeps."""
        return f"{self.mode} {self.digest}"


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
    with open(os.open(location, READ_FLAGS), "rb", buffering=0) as file:
        while chunk := file.read(MIB):
            yield chunk


def _require_time_left(deadline: float) -> None:
    if not remaining(deadline):
        raise NshenvError("the changed files could not be read within the time limit")


def _git_mode(info: os.stat_result) -> str:
    """Return the mode that git would give a link or a regular file."""
    if stat.S_ISLNK(info.st_mode):
        return "120000"
    return "100755" if info.st_mode & stat.S_IXUSR else "100644"


def _file_change(
    location: str, entry: Entry, mode: str | None, prefix: str, deadline: float
) -> Change | None:
    """Return how the file at `location` differs from its commit; None if it does not.

    `mode` is git's for a tracked file, and None for an untracked one.
    """
    try:
        info = None if mode == ABSENT else os.lstat(location)
    except (FileNotFoundError, NotADirectoryError):
        info = None
    if info is None or not (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
        return None if entry.head_mode == ABSENT else Change(ABSENT, repository=prefix)
    # One pass gives both the content's digest and the id that git would give the file.
    content = hashlib.sha256()
    git_algorithm = "sha256" if len(entry.head_id) == _SHA256_ID_LENGTH else "sha1"
    blob = hashlib.new(git_algorithm, b"blob %d\0" % info.st_size, usedforsecurity=False)
    for index, chunk in enumerate(read_chunks(location)):
        content.update(chunk)
        blob.update(chunk)
        if index > 0:
            _require_time_left(deadline)
    present_mode = mode or _git_mode(info)
    # An edit that was staged and then undone leaves the code as committed.
    if (present_mode, blob.hexdigest()) == (entry.head_mode, entry.head_id):
        return None
    return Change(
        present_mode, content.hexdigest(), info.st_size, is_tracked=mode is not None, repository=prefix
    )


def _submodule_change(status: Status | None, entry: Entry, prefix: str) -> Change | None:
    """Return a submodule's move away from the commit that its parent names; None if it has not moved."""
    if status is None or not status.commit or status.commit == entry.head_id:
        return None
    return Change(GITLINK, status.commit, repository=prefix)


def _unchanged_once_filtered(folder: Path, entries: Mapping[str, Entry], deadline: float) -> list[str]:
    """Return the files whose difference git's filters remove, such as line ends or a notebook's outputs.

    `git status` lists those whose size changed until they are staged, and then no more.
    """
    paths = [
        path
        for path, entry in entries.items()
        if entry.mode == entry.head_mode and entry.mode in output.FILE_MODES
    ]
    if not paths:
        return []
    child = commands.start(folder, *output.FILTERED_IDS, deadline=deadline, settings=_NO_LFS, has_input=True)
    # If a filter fails, the answers stop there, and the other files count as changed.
    ids = os.fsdecode(child.finish(deadline, output.quoted_lines(paths)).out).split()
    return [path for path, blob in zip(paths, ids, strict=False) if blob == entries[path].head_id]


def _code_paths(status: Status, prefix: str, rule: CodeRule, deadline: float) -> dict[str, str | None]:
    """Return one repository's dirty paths that are code, each with git's mode, or None if untracked."""
    modes: dict[str, str | None] = {path: entry.mode for path, entry in status.entries.items()}
    for count, path in enumerate(status.untracked, 1):
        if rule.is_code(prefix + path):
            modes[path] = None
        if count % _PATHS_PER_TIME_CHECK == 0:
            _require_time_left(deadline)
    return modes


def read_changes(tree: Worktree, rule: CodeRule, deadline: float) -> dict[str, Change]:
    """Return the code that differs from the commit, by path. Staging an edit makes no difference."""
    changes: dict[str, Change] = {}
    for prefix, status in tree.statuses.items():
        modes = _code_paths(status, prefix, rule, deadline)
        for count, (path, mode) in enumerate(modes.items(), 1):
            entry = status.entries.get(path, _NOT_IN_COMMIT)
            if mode == GITLINK:
                change = _submodule_change(tree.statuses.get(f"{prefix}{path}/"), entry, prefix)
            else:
                change = _file_change(os.path.join(rule.root, prefix + path), entry, mode, prefix, deadline)
            if change:
                changes[prefix + path] = change
            if count % _PATHS_PER_TIME_CHECK == 0:
                _require_time_left(deadline)
        edited = {path: entry for path, entry in status.entries.items() if prefix + path in changes}
        for path in _unchanged_once_filtered(rule.root / prefix, edited, deadline):
            del changes[prefix + path]
    return changes


def states_of(changes: Mapping[str, Change]) -> dict[str, str]:
    """Return the state of each change by path, as `digest_of` takes them."""
    return {path: change.state for path, change in changes.items()}


def digest_of(states: Mapping[str, str]) -> str | None:
    """Return the SHA-256 over `path NUL state NUL`, sorted by the path's bytes; None if nothing changed."""
    if not states:
        return None
    lines = sorted(os.fsencode(f"{path}\0{state}\0") for path, state in states.items())
    return hashlib.sha256(b"".join(lines)).hexdigest()

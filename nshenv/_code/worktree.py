"""The code in a working tree and its submodules that differs from the commit, read once in bounded time and memory.

That includes the edits which `git status` is told to hide.
"""

import contextlib
import functools
import itertools
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from .._system.errors import NshenvError, describe
from .._system.files import MIB, chunks_of, new_hash, open_regular, read_bytes, read_text
from .._system.text import listing
from .._system.time_limit import LEAST_TIME, keep_alive, most_of, remaining, require_time_left, try_each
from . import commands, output
from .code_rule import CodeRule, set_aside_bulk_data
from .output import ABSENT, GITLINK, IndexEntry, Status, StatusEntry

# A submodule's mode, as git's index file stores it.
_GITLINK_IN_INDEX = int(GITLINK, 8).to_bytes(4, "big")
# An index of a later version may have `skip-worktree` marks, or is compressed.
_PLAIN_INDEX_START = b"DIRC\0\0\0\2"
# In a plain index: an entry's mode, its owner, size and id, and then the `assume-unchanged` bit.
_ASSUMED_UNCHANGED = rb"(?s)\x00\x00(?:\x81[\xa4\xed]|[\xa0\xe0]\x00).{12}.{%d}[\x80-\xff]"
_IS_SPARSE = ("config", "--type=bool", "--default=false", "--get", "core.sparseCheckout")
_FOR_A_COPY_OF_THE_INDEX = ("core.ignoreStat=false", "core.sparseCheckout=false", "index.sparse=false")
# Git LFS would copy each edited file into the repository, and its filter removes no difference.
_NO_LFS = ("filter.lfs.process=", "filter.lfs.clean=", "filter.lfs.required=false")
_NOT_IN_COMMIT = StatusEntry(head_mode=ABSENT, head_id="", mode=ABSENT)
_SHA256_ID_LENGTH = 64
_MOST_UNTRACKED_FILES = 50_000
_LARGE_FILE = 4 * MIB
"""Files above this size are read after all others."""
_SAMPLE_FOR_RATE = 256 * MIB
_EDITED_BEYOND_PATCH = 16 * MIB


class Limits(NamedTuple):
    """The largest untracked file that goes into a patch, and the largest patch, in bytes."""

    untracked_file: int = 1 * MIB
    patch: int = 10 * MIB

    @property
    def edited_bytes(self) -> int:
        """How much of the edited files is diffed at all. A small edit to a large file makes a small patch."""
        return self.patch + _EDITED_BEYOND_PATCH


class Worktree:
    """What git says of a repository and its submodules. Paths are relative to the top repository's root."""

    def __init__(self) -> None:
        self.changed: list[str] = []
        self.untracked: list[str] = []
        self.statuses: dict[str, Status] = {}
        """The status of the top repository (under "") and of each dirty submodule (under "its/path/")."""
        self.submodules: dict[str, str] = {}
        """The commit of each submodule that is checked out, at any depth. A parent precedes its children."""


def _index_files(folder: Path) -> list[Path]:
    """Return a repository's index and, if that is split, the file that keeps most of its entries."""
    git_folder = folder / ".git"
    if git_folder.is_file():  # A submodule or a linked worktree points to it.
        git_folder = folder / (read_text(git_folder) or "").removeprefix("gitdir: ")
    return [file for file in (git_folder / "index", *git_folder.glob("sharedindex.*")) if file.is_file()]


def may_have_submodules(folder: Path) -> bool:
    """Return whether a repository may have submodules. Judging by its files saves most captures a git command."""
    if (folder / ".gitmodules").is_file():
        return True
    # `git add` of a clone makes a submodule with no .gitmodules.
    return any(_GITLINK_IN_INDEX in read_bytes(index) for index in _index_files(folder))


def _may_hide_edits(folder: Path, commit: str | None) -> bool:
    """Return whether a repository may have files marked `assume-unchanged` or `skip-worktree`, by its files too."""
    for index in map(read_bytes, _index_files(folder)):
        if commit is None or not index.startswith(_PLAIN_INDEX_START):
            return True
        if re.search(_ASSUMED_UNCHANGED % (len(commit) // 2), index):
            return True
    return False


def _hidden_edits(folder: Path, index: dict[str, IndexEntry], deadline: float) -> dict[str, StatusEntry]:
    """Return the dirty paths that git is told not to look at, but for those that a sparse checkout leaves out."""
    git = functools.partial(commands.run, folder, deadline=deadline)
    is_sparse = functools.cache(lambda: git(*_IS_SPARSE).strip() == b"true")
    has_folder = functools.cache(lambda name: os.path.isdir(folder / name))
    marked = []
    for path, entry in index.items():
        if entry.skips_worktree:
            keep_alive()
            is_present = has_folder(os.path.dirname(path)) and os.path.lexists(folder / path)
            if is_present or not is_sparse():
                marked.append(path)
        elif entry.is_assumed_unchanged:
            marked.append(path)
    if not marked:
        return {}
    import tempfile  # Few need it, and `nshenv run` would wait for it.

    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        # Git is asked with an unmarked copy of its index. It trusts the times in one only as far as the index's own
        # time allows, so that is kept.
        env = {"GIT_INDEX_FILE": str(shutil.copy2(_index_files(folder)[0], scratch))}
        git = functools.partial(git, env=env, settings=_FOR_A_COPY_OF_THE_INDEX)
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            git("update-index", option, "-z", "--stdin", stdin=commands.as_input(marked))
        entries = output.parse_status(git(*output.TRACKED_STATUS)).entries
    return {path: entries[path] for path in marked if path in entries}


def _add_statuses(tree: Worktree, folder: Path, prefix: str, status: Status | None, deadline: float) -> None:
    """Add one repository's status with its hidden edits, and then those of its submodules."""
    status = status or output.parse_status(commands.run(folder, *output.STATUS, deadline=deadline))
    index = {}
    if _may_hide_edits(folder, status.commit) or may_have_submodules(folder):
        index = output.parse_index(commands.run(folder, *output.INDEX, deadline=deadline))
    entries = status.entries
    entries |= _hidden_edits(folder, index, deadline)
    tree.statuses[prefix] = status
    if prefix and status.commit:
        tree.submodules[prefix[:-1]] = status.commit

    modes = {path: entry.mode for path, entry in (index | entries).items()}
    for path in sorted(path for path, mode in modes.items() if mode == GITLINK):
        if not os.path.lexists(folder / path / ".git"):
            continue
        # One that git calls clean is at the commit that the index names, which leaves only what it hides.
        known = None if path in entries else Status(index[path].id)
        _add_statuses(tree, folder / path, f"{prefix}{path}/", known, deadline)
        if known and tree.statuses[f"{prefix}{path}/"].entries:
            entries[path] = StatusEntry(head_mode=GITLINK, head_id=index[path].id, mode=GITLINK)
        elif known:
            del tree.statuses[f"{prefix}{path}/"]


def read_worktree(root: Path, deadline: float, status: Status | None = None) -> Worktree:
    """Return what is dirty, in submodules too. `status` is what `git status` says of the root, if already read."""
    tree = Worktree()
    _add_statuses(tree, root, "", status, deadline)
    for prefix, inner in tree.statuses.items():
        tree.changed += (prefix + path for path in inner.entries)
        tree.untracked += (prefix + path for path in inner.untracked)
    return tree


class FileChange:
    """The present state of a path that differs from its commit. It is filled in as the file is read."""

    def __init__(
        self,
        path: str,
        mode: str,
        repository: str,
        is_tracked: bool = True,
        head_mode: str = ABSENT,
        head_id: str | None = None,
        digest: str = "",
    ) -> None:
        self.path = path
        self.mode = mode
        """Git's file mode; `ABSENT` for a deleted path."""
        self.repository = repository
        """The submodule that holds the path, with a closing slash; empty for the top one."""
        self.is_tracked = is_tracked
        self.head_mode = head_mode
        self.head_id = head_id
        """Git's id of the committed content; None for a new file."""
        self.digest = digest
        """SHA-256 of the content, or a submodule's commit."""
        self.size = 0
        self.permissions = 0o777
        self.modified_ns = 0

    def __eq__(self, other: object) -> bool:
        """All counts but the time: a file that was only touched is the same."""
        timeless = {"modified_ns": 0}
        return isinstance(other, FileChange) and vars(self) | timeless == vars(other) | timeless

    @property
    def state(self) -> str:
        """The mode and the digest, in the form that `digest_of` hashes and a patch's header keeps."""
        return f"{self.mode} {self.digest}"

    @property
    def urgency(self) -> int:
        """Its turn when time or room is short: Python and tracked edits, other code, then JSON."""
        if self.is_tracked or self.path.endswith(".py"):
            return 0
        return 2 if self.path.endswith(".json") else 1


class Changes:
    """One reading of a working tree, which serves the record and the patch alike."""

    def __init__(self, tree: Worktree, rule: CodeRule) -> None:
        self.tree = tree
        self.rule = rule
        self.found: dict[str, FileChange] = {}
        self.contents: dict[str, bytes] = {}
        """The bytes that were hashed, of the files that may fit into a patch."""
        self.unread: dict[str, str] = {}
        """The code files that could not be read, each with the reason."""
        self.bulk_data: dict[str, int] = {}
        """The folders and series of JSON files that were taken for data, each with its number of files."""
        self.other_untracked: list[str] = []
        """The rest of the untracked files that are not code."""

    def states(self) -> dict[str, str]:
        """Return the state of each change by path, as `digest_of` takes them."""
        return {path: change.state for path, change in self.found.items()}


class KeptCode:
    """The changes that a capture read, with the bytes of those that may fit into a patch."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.by_root: dict[Path, Changes] = {}


kept_code: ContextVar[KeptCode | None] = ContextVar("nshenv_kept_code", default=None)
"""Where the capture under way is to keep the changes, if anywhere."""


@contextlib.contextmanager
def keeping_code(kept: KeptCode | None) -> Iterator[KeptCode | None]:
    """Have the captures in a block keep what they read in `kept`. With None no patch is wanted, and nothing is kept."""
    token = kept_code.set(kept)
    try:
        yield kept
    finally:
        kept_code.reset(token)


def digest_of(states: Mapping[str, str]) -> str | None:
    """Return the SHA-256 over `path NUL state NUL`, sorted by the path's bytes; None if nothing changed."""
    if not states:
        return None
    lines = sorted(os.fsencode(f"{path}\0{state}\0") for path, state in states.items())
    return str(new_hash(data=b"".join(lines)).hexdigest())


def require_all_read(changes: Changes) -> None:
    """Raise an error that names the code which could not be read, if there is any."""
    if changes.unread:
        reason = next(iter(changes.unread.values()))
        raise NshenvError(f"not all the changed code was read ({reason}): {listing(changes.unread)}")


def _read_chunks(location: str) -> Iterator[bytes]:
    """Yield a file's bytes or a link's target, as git would store them with no filter."""
    if os.path.islink(location):
        yield os.fsencode(os.readlink(location))
        return
    with open_regular(location) as file:
        yield from chunks_of(file)


class _ChangeReader:
    def __init__(self, changes: Changes, deadline: float, limits: Limits | None) -> None:
        self._changes = changes
        self._deadline = deadline
        self._limits = limits
        self._room = {"edited": limits.edited_bytes, "new": limits.patch} if limits else {}

    def _unread(self, path: str, prefix: str, is_tracked: bool) -> FileChange:
        # After `git rm --cached`, a path is both deleted and untracked. The file on disk decides.
        entry = self._changes.tree.statuses[prefix].entries.get(path.removeprefix(prefix), _NOT_IN_COMMIT)
        head_id = None if entry.head_mode in (ABSENT, GITLINK) else entry.head_id
        return FileChange(path, entry.mode, prefix, is_tracked, entry.head_mode, head_id)

    def turns(self) -> Iterator[list[FileChange]]:
        """Yield the tracked files that are dirty, and then by urgency the untracked ones that are named like code."""
        changes = self._changes
        tracked = []
        for prefix, status in changes.tree.statuses.items():
            for name, entry in status.entries.items():
                path = prefix + name
                inner = changes.tree.statuses.get(f"{path}/")
                if entry.mode != GITLINK:
                    tracked.append(self._unread(path, prefix, is_tracked=True))
                elif inner and inner.commit and inner.commit != entry.head_id:
                    changes.found[path] = FileChange(path, GITLINK, prefix, digest=inner.commit)
        yield tracked

        named = []
        for prefix, status in changes.tree.statuses.items():
            paths = [prefix + path for path in status.untracked]
            for path in set_aside_bulk_data(paths, changes.rule, changes.bulk_data):
                keep_alive()
                has_time = remaining(self._deadline) > 0
                if not changes.rule.has_code_name(path) or (has_time and changes.rule.in_output_folder(path)):
                    changes.other_untracked.append(path)
                else:
                    named.append(self._unread(path, prefix, is_tracked=False))
        named.sort(key=lambda change: change.urgency)
        for change in named[_MOST_UNTRACKED_FILES:]:
            changes.unread[change.path] = f"there are over {_MOST_UNTRACKED_FILES:,} untracked code files"
        for _, turn in itertools.groupby(named[:_MOST_UNTRACKED_FILES], key=lambda change: change.urgency):
            yield list(turn)

    def look_at(self, change: FileChange) -> bool:
        """Note a file's size and mode. Return whether it is code."""
        if not change.is_tracked and not self._changes.rule.is_code(change.path):
            self._changes.other_untracked.append(change.path)
            return False
        try:
            info = os.lstat(f"{self._changes.rule.root}/{change.path}")
        except (FileNotFoundError, NotADirectoryError):
            info = None
        if info is None or stat.S_IFMT(info.st_mode) not in (stat.S_IFREG, stat.S_IFLNK):
            change.mode = ABSENT
            return True
        if not change.is_tracked:
            regular = "100755" if info.st_mode & stat.S_IXUSR else "100644"
            change.mode = "120000" if stat.S_ISLNK(info.st_mode) else regular
        change.size = info.st_size
        change.permissions = stat.S_IMODE(info.st_mode)
        change.modified_ns = info.st_mtime_ns
        return True

    def _takes_room(self, change: FileChange) -> bool:
        """Decide by its size whether a file's bytes are kept for the patch."""
        if self._limits is None or (not change.is_tracked and change.size > self._limits.untracked_file):
            return False
        kind = "edited" if change.head_id else "new"
        if change.size > self._room[kind]:
            return False
        self._room[kind] -= change.size
        return True

    def _read_content(self, change: FileChange) -> None:
        path = change.path
        content = new_hash()
        git_algorithm = "sha256" if len(change.head_id or "") == _SHA256_ID_LENGTH else "sha1"
        blob = new_hash(git_algorithm, b"blob %d\0" % change.size)
        is_kept = self._takes_room(change)
        kept = bytearray()
        done = 0
        began = time.monotonic()
        for chunk in _read_chunks(f"{self._changes.rule.root}/{path}"):
            require_time_left(self._deadline, "reading")
            content.update(chunk)
            if change.head_id:
                blob.update(chunk)
            done += len(chunk)
            is_kept = is_kept and done <= change.size + MIB  # It may be growing.
            if is_kept:
                kept += chunk
            time_needed = (time.monotonic() - began) * (change.size - done) / done
            if done >= _SAMPLE_FOR_RATE and time_needed > remaining(self._deadline):
                raise NshenvError("it is too large to read within the time limit")
        # An edit that was staged and then undone leaves the code as committed.
        if (change.mode, blob.hexdigest()) == (change.head_mode, change.head_id):
            self._changes.found.pop(path, None)
            return
        change.digest = content.hexdigest()
        self._changes.found[path] = change
        if is_kept:
            self._changes.contents[path] = bytes(kept)

    def read(self, change: FileChange) -> None:
        """Add a file to the changes, unless it is as committed."""
        if change.mode != ABSENT:
            with contextlib.suppress(FileNotFoundError):  # Another process may have removed it since.
                self._read_content(change)
                return
        if change.head_mode != ABSENT:
            deletion = FileChange(change.path, ABSENT, change.repository, head_id=change.head_id)
            self._changes.found[change.path] = deletion

    def for_each(self, action: Callable[[FileChange], object], files: list[FileChange]) -> list[FileChange]:
        """Return the files for which an action gives True, the smallest first. One where it fails is unread."""
        passed = []
        for change, result in zip(files, try_each(self._deadline, action, files), strict=True):
            if isinstance(result, Exception):
                self._changes.unread[change.path] = getattr(result, "strerror", None) or describe(result)
            elif result:
                passed.append(change)
        return sorted(passed, key=lambda change: change.size)


def _drop_unchanged_once_filtered(changes: Changes, prefix: str, deadline: float) -> None:
    """Drop the files whose difference git's filters remove, such as line ends or a notebook's outputs.

    `git status` lists those whose size changed until they are staged, and then no more.
    """
    edits = []
    for name, entry in changes.tree.statuses[prefix].entries.items():
        change = changes.found.get(prefix + name)
        if change and change.mode in output.FILE_MODES and change.mode == entry.mode == entry.head_mode:
            edits.append(change)
    if not edits:
        return
    folder = changes.rule.root / prefix
    listed = output.quoted_lines([change.path.removeprefix(prefix) for change in edits])
    try:
        child = commands.start(folder, "hash-object", "--stdin-paths", settings=_NO_LFS, stdin=listed)
        # If a filter fails, the answers stop there, and the other files count as changed.
        ids = os.fsdecode(child.finish(deadline).out).split()
    except NshenvError as error:
        changes.unread |= {change.path: str(error) for change in edits}
        return
    for change, blob in zip(edits, ids, strict=False):
        if blob == change.head_id:
            del changes.found[change.path]
            changes.contents.pop(change.path, None)


def read_changes(tree: Worktree, rule: CodeRule, deadline: float, limits: Limits | None = None) -> Changes:
    """Return the code that differs from the commit. Staging an edit makes no difference.

    With `limits`, the bytes of the files that may fit into a patch are kept.
    """
    changes = Changes(tree, rule)
    # The rest of the time is for asking git about its filters.
    reader = _ChangeReader(changes, most_of(deadline, LEAST_TIME), limits)
    large = []
    for files in reader.turns():
        code = reader.for_each(reader.look_at, files)
        large += [change for change in code if change.size > _LARGE_FILE]
        reader.for_each(reader.read, [change for change in code if change.size <= _LARGE_FILE])
    reader.for_each(reader.read, sorted(large, key=lambda change: change.size))
    for prefix in tree.statuses:
        _drop_unchanged_once_filtered(changes, prefix, deadline)
    return changes

"""The code that differs from the commit: its digest, and reading it once, in bounded time and memory."""

import functools
import hashlib
import os
import stat
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from .._system import time_limit
from .._system.errors import NshenvError, describe
from .._system.files import MIB
from .._system.text import listing
from .._system.time_limit import TimeLimitError
from . import commands, output
from .code_rule import CodeRule, set_aside_bulk_data
from .output import ABSENT, GITLINK, StatusEntry
from .patch import Limits
from .worktree import Worktree, read_chunks

_NOT_IN_COMMIT = StatusEntry(head_mode=ABSENT, head_id="", mode=ABSENT)
# Git LFS would copy each edited file into the repository, and its filter removes no difference.
_NO_LFS = ("filter.lfs.process=", "filter.lfs.clean=", "filter.lfs.required=false")
_SHA256_ID_LENGTH = 64
_MOST_UNTRACKED_FILES = 50_000
_MOST_STALLS = 2
_LARGE_FILE = 4 * MIB
"""Files above this size are read after all others."""
_SAMPLE_FOR_RATE = 256 * MIB


@dataclass(frozen=True, slots=True)
class FileChange:
    """The present state of a path that differs from its commit."""

    mode: str
    """Git's file mode; `ABSENT` for a deleted path."""
    digest: str = ""
    """SHA-256 of the content, or a submodule's commit."""
    size: int = 0
    is_tracked: bool = True
    repository: str = ""
    """The submodule that holds the path, with a closing slash; empty for the top one."""
    head_id: str | None = None
    """Git's id of the committed content; None for a new file."""
    permissions: int = 0o777
    modified_ns: int = field(default=0, compare=False)

    @property
    def state(self) -> str:
        """The mode and the digest, in the form that `digest_of` hashes and a patch's header keeps."""
        return f"{self.mode} {self.digest}"


@dataclass
class Changes:
    """One reading of a working tree, which serves the record and the patch alike."""

    tree: Worktree
    rule: CodeRule
    found: dict[str, FileChange] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    """The bytes that were hashed, of the files that may fit into a patch."""
    unread: dict[str, str] = field(default_factory=dict)
    """The code files that could not be read, each with the reason."""
    bulk_data: dict[str, int] = field(default_factory=dict)
    """The folders and series of JSON files that were taken for data, each with its number of files."""
    other_untracked: list[str] = field(default_factory=list)
    """The rest of the untracked files that are not code."""

    def states(self) -> dict[str, str]:
        """Return the state of each change by path, as `digest_of` takes them."""
        return {path: change.state for path, change in self.found.items()}


def digest_of(states: Mapping[str, str]) -> str | None:
    """Return the SHA-256 over `path NUL state NUL`, sorted by the path's bytes; None if nothing changed."""
    if not states:
        return None
    lines = sorted(os.fsencode(f"{path}\0{state}\0") for path, state in states.items())
    return hashlib.sha256(b"".join(lines)).hexdigest()


def urgency(path: str, is_tracked: bool) -> int:
    """Return a file's turn when time or room is short: Python and tracked edits, other code, then JSON."""
    if is_tracked or path.endswith(".py"):
        return 0
    return 2 if path.endswith(".json") else 1


def require_all_read(changes: Changes) -> None:
    """Raise an error that names the code which could not be read, if there is any."""
    if changes.unread:
        reason = next(iter(changes.unread.values()))
        raise NshenvError(f"not all the changed code was read ({reason}): {listing(changes.unread)}")


@dataclass(slots=True)
class _DirtyFile:
    """A dirty path that is code."""

    path: str
    prefix: str
    entry: StatusEntry
    is_tracked: bool
    size: int = 0
    modified_ns: int = 0
    file_mode: int | None = None
    """The system's mode of a regular file or a link; None if there is none at this path."""

    def git_mode(self) -> str:
        if self.is_tracked:
            return self.entry.mode
        if stat.S_ISLNK(self.file_mode or 0):
            return "120000"
        return "100755" if (self.file_mode or 0) & stat.S_IXUSR else "100644"

    def head_id(self) -> str | None:
        return None if self.entry.head_mode in (ABSENT, GITLINK) else self.entry.head_id


class _ChangeReader:
    def __init__(self, changes: Changes, deadline: float, limits: Limits | None) -> None:
        self.changes = changes
        self._deadline = deadline
        self._limits = limits
        self._room_for_new = limits.patch if limits else 0
        self._room_for_edits = limits.edited_bytes if limits else 0

    def _require_time(self) -> None:
        if not time_limit.remaining(self._deadline):
            raise TimeLimitError("the time limit was reached")

    def tracked_files(self) -> list[_DirtyFile]:
        """Return the tracked files that are dirty. A submodule that has moved is a change at once."""
        changes = self.changes
        files = []
        for prefix, status in changes.tree.statuses.items():
            for path, entry in status.entries.items():
                inner = changes.tree.statuses.get(f"{prefix}{path}/")
                if entry.mode != GITLINK:
                    files.append(_DirtyFile(prefix + path, prefix, entry, is_tracked=True))
                elif inner and inner.commit and inner.commit != entry.head_id:
                    changes.found[prefix + path] = FileChange(GITLINK, inner.commit, repository=prefix)
        return files

    def sort_untracked(self) -> list[tuple[str, str]]:
        """Return each untracked path that is named like code, with its submodule, the most needed first."""
        changes = self.changes
        named = []
        for prefix, status in changes.tree.statuses.items():
            paths = [prefix + path for path in status.untracked]
            for path in set_aside_bulk_data(paths, changes.rule, changes.bulk_data):
                time_limit.keep_alive()
                has_time = time_limit.remaining(self._deadline) > 0
                if not changes.rule.has_code_name(path) or (has_time and changes.rule.in_output_folder(path)):
                    changes.other_untracked.append(path)
                else:
                    named.append((path, prefix))
        named.sort(key=lambda item: urgency(item[0], is_tracked=False))
        too_many = (path for path, _ in named[_MOST_UNTRACKED_FILES:])
        changes.unread |= dict.fromkeys(
            too_many, f"there are over {_MOST_UNTRACKED_FILES:,} untracked code files"
        )
        return named[:_MOST_UNTRACKED_FILES]

    def look_at(self, file: _DirtyFile) -> bool:
        """Note a file's size and mode. Return whether it is code."""
        self._require_time()
        if not file.is_tracked and not self.changes.rule.is_code(file.path):
            self.changes.other_untracked.append(file.path)
            return False
        if file.is_tracked and file.entry.mode == ABSENT:
            return True
        try:
            info = os.lstat(f"{self.changes.rule.root}/{file.path}")
        except (FileNotFoundError, NotADirectoryError):
            return True
        if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            file.size, file.modified_ns, file.file_mode = info.st_size, info.st_mtime_ns, info.st_mode
        return True

    def _takes_room(self, file: _DirtyFile) -> bool:
        """Decide by its size whether a file's bytes are kept for the patch."""
        if self._limits is None or (not file.is_tracked and file.size > self._limits.untracked_file):
            return False
        if file.head_id() and file.size <= self._room_for_edits:
            self._room_for_edits -= file.size
            return True
        if not file.head_id() and file.size <= self._room_for_new:
            self._room_for_new -= file.size
            return True
        return False

    def _hash(self, file: _DirtyFile, is_kept: bool) -> tuple[str, str, bytes | None]:
        """Return a file's SHA-256, the id that git would give it, and its bytes if they are kept."""
        content = hashlib.sha256()
        done = 0
        began = time.monotonic()
        git_algorithm = "sha256" if len(file.entry.head_id) == _SHA256_ID_LENGTH else "sha1"
        blob = hashlib.new(git_algorithm, b"blob %d\0" % file.size, usedforsecurity=False)
        kept = bytearray()
        for chunk in read_chunks(f"{self.changes.rule.root}/{file.path}"):
            self._require_time()
            content.update(chunk)
            if file.head_id():
                blob.update(chunk)
            done += len(chunk)
            is_kept = is_kept and done <= file.size + MIB  # It may be growing.
            if is_kept:
                kept += chunk
            time_needed = (time.monotonic() - began) * (file.size - done) / done
            if done >= _SAMPLE_FOR_RATE and time_needed > time_limit.remaining(self._deadline):
                raise TimeLimitError("it is too large to read within the time limit")
        return content.hexdigest(), blob.hexdigest(), bytes(kept) if is_kept else None

    def read(self, file: _DirtyFile) -> bool:
        """Add a file to the changes, unless it is as committed."""
        self._require_time()
        try:
            hashed = None if file.file_mode is None else self._hash(file, self._takes_room(file))
        except FileNotFoundError:
            hashed = None  # Another process has removed it since.
        if hashed is None:
            if file.entry.head_mode != ABSENT:
                self.changes.found[file.path] = FileChange(
                    ABSENT, repository=file.prefix, head_id=file.head_id()
                )
            return True
        digest, blob_id, content = hashed
        # An edit that was staged and then undone leaves the code as committed.
        if (file.git_mode(), blob_id) == (file.entry.head_mode, file.entry.head_id):
            self.changes.found.pop(file.path, None)
        else:
            permissions = stat.S_IMODE(file.file_mode or 0)
            self.changes.found[file.path] = FileChange(
                file.git_mode(),
                digest,
                file.size,
                file.is_tracked,
                file.prefix,
                file.head_id(),
                permissions,
                file.modified_ns,
            )
            if content is not None:
                self.changes.contents[file.path] = content
        return True

    def for_each(self, action: Callable[[_DirtyFile], bool], files: list[_DirtyFile]) -> list[_DirtyFile]:
        """Return the files for which an action gives True. One at which it fails or stalls is noted as unread."""

        def attempt(file: _DirtyFile) -> bool | str:
            try:
                return action(file)
            except TimeLimitError as error:
                return str(error)
            except OSError as error:
                return error.strerror or describe(error)

        results = time_limit.each(
            self._deadline, [functools.partial(attempt, f) for f in files], _MOST_STALLS
        )
        for file, result in zip(files, results, strict=True):
            if not isinstance(result, bool):
                self.changes.unread[file.path] = str(result)
        return [file for file, result in zip(files, results, strict=True) if result is True]


def _drop_unchanged_once_filtered(changes: Changes, prefix: str, deadline: float) -> None:
    """Drop the files whose difference git's filters remove, such as line ends or a notebook's outputs.

    `git status` lists those whose size changed until they are staged, and then no more.
    """
    entries = changes.tree.statuses[prefix].entries
    paths = [
        path
        for path, entry in entries.items()
        if prefix + path in changes.found
        and changes.found[prefix + path].mode == entry.mode
        and entry.mode == entry.head_mode
        and entry.mode in output.FILE_MODES
    ]
    if not paths:
        return
    try:
        child = commands.start(
            changes.rule.root / prefix,
            *output.FILTERED_IDS,
            settings=_NO_LFS,
            stdin=output.quoted_lines(paths),
        )
        # If a filter fails, the answers stop there, and the other files count as changed.
        ids = os.fsdecode(child.finish(deadline).out).split()
    except NshenvError as error:
        changes.unread |= dict.fromkeys((prefix + path for path in paths), str(error))
        return
    for path, blob in zip(paths, ids, strict=False):
        if blob == entries[path].head_id:
            del changes.found[prefix + path]
            changes.contents.pop(prefix + path, None)


def read_changes(tree: Worktree, rule: CodeRule, deadline: float, limits: Limits | None = None) -> Changes:
    """Return the code that differs from the commit. Staging an edit makes no difference.

    With `limits`, the bytes of the files that may fit into a patch are kept.
    """
    least = time_limit.deadline_in(time_limit.LEAST_TIME)
    # The rest of the time is for asking git about its filters.
    reader = _ChangeReader(Changes(tree, rule), max(time_limit.most_of(deadline), least), limits)
    large: list[_DirtyFile] = []

    def read_small(files: list[_DirtyFile]) -> None:
        code = sorted(reader.for_each(reader.look_at, files), key=lambda file: file.size)
        large.extend(file for file in code if file.size > _LARGE_FILE)
        reader.for_each(reader.read, [file for file in code if file.size <= _LARGE_FILE])

    read_small(reader.tracked_files())
    turns: dict[int, list[_DirtyFile]] = {}
    for path, prefix in reader.sort_untracked():
        # After `git rm --cached`, a path is both deleted and untracked. The file on disk decides.
        entry = tree.statuses[prefix].entries.get(path.removeprefix(prefix), _NOT_IN_COMMIT)
        turns.setdefault(urgency(path, is_tracked=False), []).append(
            _DirtyFile(path, prefix, entry, is_tracked=False)
        )
    for files in turns.values():
        read_small(files)
    reader.for_each(reader.read, sorted(large, key=lambda file: file.size))
    for prefix in tree.statuses:
        _drop_unchanged_once_filtered(reader.changes, prefix, deadline)
    return reader.changes

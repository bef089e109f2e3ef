"""Making a patch from a working tree, within its limits."""

import hashlib
import logging
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from .._system.errors import NshenvError
from .._system.files import MIB
from .._system.process import TooMuchOutputError
from .._system.text import listing
from . import commands, worktree
from .code_rule import looks_secret
from .output import ABSENT, GITLINK, Status
from .patch import Limits, Patch
from .worktree import Change, Worktree

_log = logging.getLogger("nshenv")
# Diffing needs both versions of a file in memory.
_MAX_DIFFED_FILE = 256 * MIB
# Roughly the bytes that a new file's header takes in a diff, besides two mentions of its path.
_DIFF_HEADER_SIZE = 200
_DIFF_OPTIONS = (
    "--cached",
    "--patch",
    "--binary",
    "--full-index",
    "--no-renames",
    "--ignore-submodules=none",
)
_EMPTY_TREE = b"tree 0\0"


class _ScratchIndex:
    """An index and an object store in the folder `scratch`, so that the repository's are not written.

    It serves one repository: the submodule at `prefix` below `root`, or for "" the top one.
    """

    def __init__(self, root: Path, prefix: str, status: Status, scratch: str, deadline: float) -> None:
        self._root = root
        self._prefix = prefix
        self._folder = root / prefix
        self._commit = status.commit
        self._scratch = scratch
        self._deadline = deadline
        self._algorithm = commands.line(self._folder, "rev-parse", "--show-object-format", deadline=deadline)
        objects = self._folder / commands.line(
            self._folder, "rev-parse", "--git-path", "objects", deadline=deadline
        )
        os.makedirs(os.path.join(scratch, "objects", "info"))
        Path(scratch, "objects", "info", "alternates").write_bytes(os.fsencode(objects) + b"\n")
        self._env = {
            "GIT_INDEX_FILE": os.path.join(scratch, "index"),
            "GIT_OBJECT_DIRECTORY": os.path.join(scratch, "objects"),
        }

    def _store_blob(self, content: bytes) -> str:
        """Write `content` to the object store and return its id.

        `git add` would pass it through line-end and LFS filters.
        """
        blob = b"blob %d\0%b" % (len(content), content)
        blob_id = hashlib.new(self._algorithm, blob, usedforsecurity=False).hexdigest()
        # Git files an object under the first two digits of its id.
        folder = Path(self._scratch, "objects", blob_id[:2])
        folder.mkdir(exist_ok=True)
        (folder / blob_id[2:]).write_bytes(zlib.compress(blob, zlib.Z_BEST_SPEED))
        return blob_id

    def store(self, path: str, change: Change) -> bytes:
        """Store a changed file, and return the index entry that `diff` takes for it."""
        if change.mode == ABSENT:
            blob_id = "00" * hashlib.new(self._algorithm).digest_size
        else:
            content = b"".join(worktree.read_chunks(self._root / path))
            if hashlib.sha256(content).hexdigest() != change.digest:
                raise NshenvError(f"{path} changed while the patch was being made")
            blob_id = self._store_blob(content)
        return os.fsencode(f"{change.mode} {blob_id}\t{path.removeprefix(self._prefix)}\0")

    def diff(self, entries: list[bytes], limit: int) -> bytes | None:
        """Return the diff that these entries make to the commit; None if it is over `limit` bytes."""
        folder, deadline, env = self._folder, self._deadline, self._env
        base = self._commit or hashlib.new(self._algorithm, _EMPTY_TREE).hexdigest()
        commands.run(folder, "read-tree", base, deadline=deadline, env=env)
        commands.run(
            folder, "update-index", "-z", "--index-info", deadline=deadline, env=env, stdin=b"".join(entries)
        )
        prefixes = (f"--src-prefix=a/{self._prefix}", f"--dst-prefix=b/{self._prefix}")
        child = commands.start(
            folder, "diff-index", *_DIFF_OPTIONS, *prefixes, base, "--", deadline=deadline, env=env
        )
        try:
            return child.finish(deadline, limit=limit).output()
        except TooMuchOutputError:
            return None


def _paths_that_may_fit(changes: dict[str, Change], tree: Worktree, limits: Limits) -> Iterator[str]:
    """Yield the changed paths, smallest file first, without those that are sure not to fit."""
    room = limits.patch
    max_tracked_size = max(limits.patch, _MAX_DIFFED_FILE)
    for path, change in sorted(changes.items(), key=lambda item: (item[1].size, item[0])):
        max_size = max_tracked_size if change.is_tracked else limits.untracked_file
        if change.size > max_size:
            continue
        # A new file goes into the patch whole. The size of an edit is not known until it is diffed.
        entry = tree.statuses[change.repository].entries.get(path.removeprefix(change.repository))
        is_new = entry is None or entry.head_mode == ABSENT
        if is_new:
            room -= change.size + _DIFF_HEADER_SIZE + 2 * len(path)
            if room < 0:
                continue
        yield path


def build(root: Path, tree: Worktree, changes: dict[str, Change], limits: Limits, deadline: float) -> Patch:
    """Return a patch of as many of `changes` as fit within `limits`; the rest are in its `left_out`."""
    # A submodule's commit is in the record, not in the patch.
    files = {path: change for path, change in changes.items() if change.mode != GITLINK}
    candidates = list(_paths_that_may_fit(files, tree, limits))
    body = bytearray()
    kept: set[str] = set()

    def add_what_fits(index: _ScratchIndex, entries: list[tuple[str, bytes]]) -> None:
        """Add all of these files to the patch if they fit, else try each half in turn."""
        diff = index.diff([entry for _, entry in entries], limits.patch - len(body))
        if diff is not None:
            body.extend(diff)
            kept.update(path for path, _ in entries)
        elif len(entries) > 1:
            middle = len(entries) // 2
            add_what_fits(index, entries[:middle])
            add_what_fits(index, entries[middle:])

    for prefix, status in tree.statuses.items():
        paths = [path for path in candidates if files[path].repository == prefix]
        if not paths:
            continue
        with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
            index = _ScratchIndex(root, prefix, status, scratch, deadline)
            add_what_fits(index, [(path, index.store(path, files[path])) for path in paths])
    secrets = listing(sorted(path for path in kept if looks_secret(path) and files[path].mode != ABSENT))
    if secrets:
        _log.warning(
            "The patch holds, as plain text, edits to tracked files that look like secrets: %s", secrets
        )
    left_out = {path: files[path].state for path in sorted(files.keys() - kept)}
    changes_sha256 = worktree.digest_of(worktree.states_of(changes))
    return Patch(str(changes_sha256), left_out, bytes(body))

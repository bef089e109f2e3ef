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


class _ScratchIndex:
    """An index and an object store of our own, so that the repository's are not written."""

    def __init__(self, root: Path, prefix: str, status: Status, scratch: str, deadline: float) -> None:
        self._root, self._prefix, self._deadline = root, prefix, deadline
        self._folder, self._commit, self._scratch = root / prefix, status.commit, scratch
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

    def entry(self, path: str, change: Change) -> bytes:
        """Store a file as a blob. `git add` would pass it through line-end and LFS filters."""
        blob_id = "0" * hashlib.new(self._algorithm).digest_size * 2
        if change.mode != ABSENT:
            content = b"".join(worktree.read_chunks(self._root / path))
            if hashlib.sha256(content).hexdigest() != change.digest:
                raise NshenvError(f"{path} changed while the patch was being made")
            blob = b"blob %d\0%b" % (len(content), content)
            blob_id = hashlib.new(self._algorithm, blob, usedforsecurity=False).hexdigest()
            folder = Path(self._scratch, "objects", blob_id[:2])
            folder.mkdir(exist_ok=True)
            (folder / blob_id[2:]).write_bytes(zlib.compress(blob, 1))
        return os.fsencode(f"{change.mode} {blob_id}\t{path.removeprefix(self._prefix)}\0")

    def diff(self, entries: list[bytes], limit: int) -> bytes | None:
        """None if it is longer than `limit`."""
        folder, deadline, env = self._folder, self._deadline, self._env
        base = self._commit or hashlib.new(self._algorithm, b"tree 0\0").hexdigest()
        commands.run(folder, "read-tree", base, deadline=deadline, env=env)
        commands.run(
            folder, "update-index", "-z", "--index-info", deadline=deadline, env=env, stdin=b"".join(entries)
        )
        options = (
            "--cached",
            "--patch",
            "--binary",
            "--full-index",
            "--no-renames",
            "--ignore-submodules=none",
        )
        prefixes = (f"--src-prefix=a/{self._prefix}", f"--dst-prefix=b/{self._prefix}")
        child = commands.start(
            folder, "diff-index", *options, *prefixes, base, "--", deadline=deadline, env=env
        )
        try:
            return child.finish(deadline, limit=limit).output()
        except TooMuchOutputError:
            return None


def _candidates(changes: dict[str, Change], tree: Worktree, limits: Limits) -> Iterator[str]:
    """The smallest first, without those that are sure not to fit."""
    room = limits.patch
    for path, change in sorted(changes.items(), key=lambda item: (item[1].size, item[0])):
        entry = tree.statuses[change.repository].entries.get(path.removeprefix(change.repository))
        if change.size > (
            max(limits.patch, _MAX_DIFFED_FILE) if change.is_tracked else limits.untracked_file
        ):
            continue
        if entry is None or entry.head_mode == ABSENT:
            room -= change.size + 200 + 2 * len(path)
            if room < 0:
                continue
        yield path


def build(root: Path, tree: Worktree, changes: dict[str, Change], limits: Limits, deadline: float) -> Patch:
    # A submodule's commit is in the record, not in the patch.
    files = {path: change for path, change in changes.items() if change.mode != GITLINK}
    candidates, body, kept = list(_candidates(files, tree, limits)), bytearray(), set[str]()

    def add(index: _ScratchIndex, entries: list[tuple[str, bytes]]) -> None:
        """All of these if they fit, else each half in turn."""
        if (part := index.diff([entry for _, entry in entries], limits.patch - len(body))) is not None:
            body.extend(part)
            kept.update(path for path, _ in entries)
        elif len(entries) > 1:
            add(index, entries[: len(entries) // 2])
            add(index, entries[len(entries) // 2 :])

    for prefix, status in tree.statuses.items():
        if paths := [path for path in candidates if files[path].repository == prefix]:
            with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
                index = _ScratchIndex(root, prefix, status, scratch, deadline)
                add(index, [(path, index.entry(path, files[path])) for path in paths])
    if secrets := listing(sorted(path for path in kept if looks_secret(path) and files[path].mode != ABSENT)):
        _log.warning(
            "The patch holds, as plain text, edits to tracked files that look like secrets: %s", secrets
        )
    left_out = {path: files[path].state for path in sorted(files.keys() - kept)}
    return Patch(str(worktree.digest_of(worktree.states_of(changes))), left_out, bytes(body))

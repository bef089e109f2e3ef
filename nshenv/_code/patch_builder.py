"""Making a patch from one reading of a working tree, with a fixed number of git commands for each repository."""

import os
import stat
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from .._system.time_limit import keep_alive, remaining, share_of
from .blobs import read_blobs
from .changes import Changes, digest_of, urgency
from .output import ABSENT, GITLINK
from .patch import Limits, Patch
from .scratch_index import ScratchIndex, Span
from .secret_check import Candidate, held_back

_BYTES_TO_TELL_BINARY = 8000
# The shares of the time after which no more files are checked or added, so that git has time for those that were.
_CHECKING_SHARE = 0.25
_STAGING_SHARE = 0.5


def _is_binary(content: bytes) -> bool:
    return b"\0" in content[:_BYTES_TO_TELL_BINARY]


def _widest_mode(changes: Changes, paths: Iterable[str]) -> int:
    """Return the permissions under which nobody can read the patch who cannot read one of these files."""
    mode = 0o777
    folders: set[Path] = set()
    for path in paths:
        mode &= changes.found[path].permissions | stat.S_IRWXU
        folders.update(Path(path).parents)
    for folder in folders:
        location = changes.rule.root / folder
        folder_mode = os.stat(location).st_mode if os.path.isdir(location) else 0o777
        for entering, everything in ((stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO)):
            if not folder_mode & entering:
                mode &= ~everything
    return mode


class _Builder:
    def __init__(self, changes: Changes, limits: Limits, deadline: float, allowed: Collection[str]) -> None:
        self._changes, self._limits, self._deadline = changes, limits, deadline
        self._allowed = allowed
        self._committed_room = 2 * limits.edited_bytes
        self.parts: dict[str, tuple[Path, Span]] = {}
        """Where the diff of each file lies."""
        self.held_back: set[str] = set()

    def _may_fit(self, path: str, committed_size: int | None) -> bool:
        """Decide by sizes whether a file is worth a diff, which holds its old content as well as its new."""
        if committed_size is None or committed_size > min(self._committed_room, self._limits.edited_bytes):
            return False
        content = self._changes.contents.get(path, b"")
        if len(content) > self._limits.edited_bytes // 2 and _is_binary(content):
            return False
        self._committed_room -= committed_size
        return True

    def diff_repository(self, prefix: str, paths: Sequence[str], scratch: Path) -> None:
        """Diff those of one repository's files that may go into the patch."""
        changes = self._changes
        root = changes.rule.root
        last_check = share_of(self._deadline, _CHECKING_SHARE)
        last_staging = share_of(self._deadline, _STAGING_SHARE)
        index = ScratchIndex(root, prefix, changes.tree.statuses[prefix].commit, scratch, self._deadline)
        committed_sizes = index.committed_sizes({path: changes.found[path] for path in paths})
        chosen: list[str] = []

        def candidates() -> Iterator[Candidate]:
            """Choose the files that there is time and room for, and yield all that their diffs could show."""
            for path in paths:
                if urgency(path, changes.found[path].is_tracked) and not remaining(last_check):
                    break
                if self._may_fit(path, committed_sizes.get(path, 0)):
                    chosen.append(path)
                    yield Candidate(path, changes.contents.get(path, b""), [root / path])
            # A diff also shows lines of the committed file: those that were removed, and their neighbours.
            paths_by_blob: dict[str, list[str]] = {}
            for path in chosen:
                if blob := changes.found[path].head_id:
                    paths_by_blob.setdefault(blob, []).append(path)
            sizes = {blob: committed_sizes[same[0]] or 0 for blob, same in paths_by_blob.items()}
            for blob, content in read_blobs(root / prefix, sizes, self._deadline):
                yield from (Candidate(path, content) for path in paths_by_blob[blob])

        self.held_back |= set(held_back(candidates(), self._deadline)).difference(self._allowed)
        for path in chosen:
            if urgency(path, changes.found[path].is_tracked) and not remaining(last_staging):
                break
            if path not in self.held_back:
                index.stage(path, changes.found[path], changes.contents.get(path, b""))
        self.parts |= {path: (index.diff_file, span) for path, span in index.diff().items()}

    def fitting_parts(self) -> dict[str, bytes]:
        """Return the diff of each file that has room, the most needed and then the smallest first."""
        found, room, chosen = self._changes.found, self._limits.patch, {}
        paths = [path for path in self.parts if path in found]
        for path in sorted(
            paths, key=lambda path: (urgency(path, found[path].is_tracked), self.parts[path][1][1])
        ):
            keep_alive()
            file, (start, size) = self.parts[path]
            if size <= room:
                room -= size
                with open(file, "rb") as diff:
                    diff.seek(start)
                    chosen[path] = diff.read(size)
        return chosen


def build(changes: Changes, limits: Limits, deadline: float, allowed: Collection[str] = ()) -> Patch:
    """Return a patch of as many of `changes` as fit within `limits`; the rest are in its `left_out`.

    The paths in `allowed` go in even if they hold a credential.
    """
    # A submodule's commit is in the record, not in the patch.
    files = {path: change for path, change in changes.found.items() if change.mode != GITLINK}
    candidates = [path for path, change in files.items() if path in changes.contents or change.mode == ABSENT]
    candidates.sort(key=lambda path: (urgency(path, files[path].is_tracked), files[path].size))
    builder = _Builder(changes, limits, deadline, allowed)
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        for number, prefix in enumerate(changes.tree.statuses):
            paths = [path for path in candidates if files[path].repository == prefix]
            if paths:
                builder.diff_repository(prefix, paths, Path(scratch, str(number)))
        parts = builder.fitting_parts()
    return Patch(
        changes_sha256=str(digest_of(changes.states())),
        left_out={path: files[path].state for path in sorted(files.keys() - parts.keys())},
        body=b"".join(parts[path] for path in builder.parts if path in parts),
        secrets=tuple(sorted(builder.held_back)),
        widest_mode=_widest_mode(changes, parts),
    )

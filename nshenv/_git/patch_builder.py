"""Making a patch from one reading of a working tree, with five git commands for each repository."""

import logging
import os
import stat
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._system.own_secrets import own_secrets
from .._system.secret_forms import holds_credential
from .._system.text import listing
from .._system.time_limit import keep_alive, remaining, share_of
from .changes import Changes, digest_of, urgency
from .code_rule import looks_secret
from .output import ABSENT, GITLINK
from .patch import Limits, Patch
from .scratch_index import ScratchIndex, Span

_log = logging.getLogger("nshenv")
_BYTES_TO_TELL_BINARY = 8000
# The share of the time after which no more files are added, so that git has time for those that were.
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
    def __init__(self, changes: Changes, limits: Limits, deadline: float) -> None:
        self._changes, self._limits, self._deadline = changes, limits, deadline
        self._own_secrets = own_secrets()
        self._committed_room = 2 * limits.edited_bytes
        self.parts: dict[str, tuple[Path, Span]] = {}
        """Where the diff of each file lies."""
        self.with_credentials: list[str] = []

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
        changes, last_call = self._changes, share_of(self._deadline, _STAGING_SHARE)
        commit = changes.tree.statuses[prefix].commit
        index = ScratchIndex(changes.rule.root, prefix, commit, scratch, self._deadline)
        committed_sizes = index.committed_sizes({path: changes.found[path] for path in paths})
        for path in paths:
            change, content = changes.found[path], changes.contents.get(path, b"")
            if urgency(path, change.is_tracked) and not remaining(last_call):
                break
            if not change.is_tracked and holds_credential(path, content, self._own_secrets):
                self.with_credentials.append(path)
            elif self._may_fit(path, committed_sizes.get(path, 0)):
                index.stage(path, change, content)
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

    def warn_of_tracked_secrets(self, parts: dict[str, bytes]) -> None:
        """Name the tracked files whose diff shows a credential, or that are named as secrets are."""
        found = self._changes.found
        secrets = [
            path
            for path, diff in sorted(parts.items())
            if found[path].is_tracked
            and (
                (looks_secret(path) and found[path].mode != ABSENT)
                or holds_credential(path, diff, self._own_secrets)
            )
        ]
        if secrets:
            _log.warning(
                "The patch holds, as plain text, edits to tracked files that look like secrets: %s",
                listing(secrets),
            )


def build(changes: Changes, limits: Limits, deadline: float) -> Patch:
    """Return a patch of as many of `changes` as fit within `limits`; the rest are in its `left_out`."""
    # A submodule's commit is in the record, not in the patch.
    files = {path: change for path, change in changes.found.items() if change.mode != GITLINK}
    candidates = [path for path, change in files.items() if path in changes.contents or change.mode == ABSENT]
    candidates.sort(key=lambda path: (urgency(path, files[path].is_tracked), files[path].size))
    builder = _Builder(changes, limits, deadline)
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        for number, prefix in enumerate(changes.tree.statuses):
            paths = [path for path in candidates if files[path].repository == prefix]
            if paths:
                builder.diff_repository(prefix, paths, Path(scratch, str(number)))
        parts = builder.fitting_parts()
    builder.warn_of_tracked_secrets(parts)
    return Patch(
        changes_sha256=str(digest_of(changes.states())),
        left_out={path: files[path].state for path in sorted(files.keys() - parts.keys())},
        body=b"".join(parts[path] for path in builder.parts if path in parts),
        secrets=tuple(sorted(builder.with_credentials)),
        widest_mode=_widest_mode(changes, parts),
    )

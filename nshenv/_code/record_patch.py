"""The patch that goes with a record which was just captured.

A capture keeps what it read of a working tree, so that the record and the patch describe the same bytes.
"""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._secrets.redaction import mask_within, own_secrets
from .._system.errors import NshenvError
from .._system.files import AlreadyExistsError, Content, write_together
from .._system.text import encodable, printable
from .._system.time_limit import LEAST_TIME, deadline_in, half_of, or_warning, remaining
from . import frozen
from .changes import Changes
from .patch import Limits, Patch, bulk_data_note, digest_in, left_out_notes, patch_path_for, untracked_notes
from .patch_builder import build

_log = logging.getLogger("nshenv")
_DIGEST_FIELD = "git.changes_sha256"


@dataclass
class KeptCode:
    """The changes that a capture read, with the bytes of those that may fit into a patch."""

    limits: Limits
    by_root: dict[Path, Changes] = field(default_factory=dict)


_kept: ContextVar[KeptCode | None] = ContextVar("nshenv_kept_code", default=None)


@contextlib.contextmanager
def keeping_code(limits: Limits | None) -> Iterator[KeptCode | None]:
    """Have the captures in a block keep what they read. Without `limits` no patch is wanted, and nothing is kept."""
    kept = KeptCode(limits) if limits else None
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


def kept_code() -> KeptCode | None:
    """Return where the capture under way is to keep the changes, if anywhere."""
    return _kept.get()


def patch_digest(git: Mapping[str, Any] | None) -> str | None:
    """Return the digest that the patch of a git section must have; None if there is no patch to have."""
    if git is None:
        return None
    return git.get("changes_sha256") or git.get("partial_changes_sha256")


def _name_what_is_not_code(changes: Changes, deadline: float) -> None:
    if changes.bulk_data:
        _log.warning("%s", bulk_data_note(changes.bulk_data))
    if _log.isEnabledFor(logging.INFO):
        in_time = itertools.takewhile(lambda _: remaining(deadline), sorted(changes.other_untracked))
        for note in untracked_notes(filter(changes.rule.may_be_missed, in_time)):
            _log.info("%s", note)


def _snapshot_of(document: Mapping[str, Any], root: str) -> Path | None:
    """Return the snapshot that stands in for the record's checkout, if one does."""
    folder = (document.get("snapshot") or {}).get("snapshot_dir")
    if folder is None or not frozen.is_snapshot(Path(folder)):
        return None
    source = frozen.read_manifest(Path(folder)).source
    return Path(folder) if Path(root).is_relative_to(source) else None


def _patch_of_checkout(root: str, kept: KeptCode, deadline: float) -> Patch | None:
    for folder, changes in kept.by_root.items():
        as_recorded = mask_within(encodable(str(folder)), own_secrets())
        if root in (str(folder), as_recorded):
            _name_what_is_not_code(changes, min(half_of(deadline), deadline_in(LEAST_TIME)))
            return build(changes, kept.limits, deadline) if changes.found else None
    return None


def _patch_for(document: Mapping[str, Any], kept: KeptCode, deadline: float) -> Patch | None:
    git = document.get("git") or {}
    if not git.get("root") or _DIGEST_FIELD in (document.get("not_recorded") or ()):
        return None
    for problem in document.get("problems") or ():
        if problem.get("field") == _DIGEST_FIELD:
            if not patch_digest(git):
                raise NshenvError(problem["message"])
            _log.warning("The patch lacks some of the uncommitted changes: %s", printable(problem["message"]))
            break

    snapshot = _snapshot_of(document, git["root"])
    if snapshot:
        patch = Patch.read(snapshot / frozen.PATCH) if (snapshot / frozen.PATCH).exists() else None
        cause = "the snapshot was edited; to keep the run restorable, edit the checkout and take another"
    else:
        patch = _patch_of_checkout(git["root"], kept, deadline)
        cause = "the record's git section is not the one that was read"
    if (patch.changes_sha256 if patch else None) != patch_digest(git):
        raise NshenvError(cause)
    if patch:
        for note in left_out_notes(patch):
            _log.warning("%s", note)
    return patch


def patch_or_warning(document: Mapping[str, Any], kept: KeptCode | None, deadline: float) -> Patch | None:
    """Return the patch of a record that was captured under `keeping_code`; None if its code is all committed.

    A failure is a warning, since a record without its patch is better than no record.
    """
    if kept is None:
        return None
    failure = "The uncommitted changes were not saved as a patch"
    return or_warning(failure, deadline, lambda: _patch_for(document, kept, deadline))


def save_with_patch(
    document: Mapping[str, Any], file: Content, kept: KeptCode | None, overwrite: bool, deadline: float
) -> Path | None:
    """Write a record's `file` and, unless `kept` is None, its patch: both, or neither. Return the patch's path."""
    if file.path.suffix == ".patch":
        raise NshenvError(
            f"{file.path} is the name of a record's patch; end the record's own name with .json"
        )
    if not overwrite and file.path.is_file():
        raise AlreadyExistsError(file.path)
    patch = patch_or_warning(document, kept, deadline)
    patch_path = patch_path_for(file.path)
    if patch is None:
        write_together([file], overwrite=overwrite)
        if overwrite and digest_in(patch_path) not in (None, patch_digest(document.get("git"))):
            patch_path.unlink()  # It belonged to the record that was replaced.
        return None
    if not overwrite and os.path.lexists(patch_path):
        raise AlreadyExistsError(patch_path)
    write_together([file, patch.as_file(patch_path)], overwrite=overwrite)
    return patch_path

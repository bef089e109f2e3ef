"""The patch that goes with a record which was just captured."""

import itertools
import logging
import os
from pathlib import Path

from .._code import frozen
from .._code.changes import Changes
from .._code.patch import Patch, bulk_data_note, digest_in, left_out_notes, patch_path_for, untracked_notes
from .._code.patch_builder import build
from .._probes.kept_code import KeptCode
from .._secrets.own_secrets import mask_within, own_secrets
from .._sections.git import GitRepositoryConfig
from .._sections.root import EnvironmentConfig
from .._storage.save import to_json
from .._system.errors import NshenvError
from .._system.files import AlreadyExistsError, Content, write_together
from .._system.text import encodable, printable
from .._system.time_limit import or_warning, remaining, share_of

_log = logging.getLogger("nshenv")
# The share of the time that may go into naming files which are not code.
_NOTES_SHARE = 0.05


def patch_digest(section: GitRepositoryConfig | None) -> str | None:
    """Return the digest that the patch of a record's checkout must have; None if there is no patch to have."""
    return None if section is None else section.changes_sha256 or section.partial_changes_sha256


def _name_what_is_not_code(changes: Changes, deadline: float) -> None:
    if changes.bulk_data:
        _log.warning("%s", bulk_data_note(changes.bulk_data))
    if _log.isEnabledFor(logging.INFO):
        in_time = itertools.takewhile(lambda _: remaining(deadline), sorted(changes.other_untracked))
        for note in untracked_notes(filter(changes.rule.may_be_missed, in_time)):
            _log.info("%s", note)


def _snapshot_of(record: EnvironmentConfig, root: Path) -> Path | None:
    """Return the snapshot that stands in for the record's checkout, if one does."""
    snapshot = None if record.snapshot is None else record.snapshot.snapshot_dir
    if snapshot is None or not frozen.is_snapshot(snapshot):
        return None
    return snapshot if root.is_relative_to(frozen.read_manifest(snapshot).source) else None


def _patch_for(record: EnvironmentConfig, kept: KeptCode, deadline: float) -> Patch | None:
    section = record.git
    if section is None or section.root is None or "git.changes_sha256" in (record.not_recorded or ()):
        return None
    failures = [item.message for item in record.problems or () if item.field == "git.changes_sha256"]
    if failures and not patch_digest(section):
        raise NshenvError(failures[0])
    if failures:
        _log.warning("%s", printable(f"The patch lacks some of the uncommitted changes: {failures[0]}"))
    snapshot = _snapshot_of(record, section.root)
    if snapshot:
        patch = Patch.read(snapshot / frozen.PATCH) if (snapshot / frozen.PATCH).exists() else None
        cause = "the snapshot was edited; to keep the run restorable, edit the checkout and take another"
    else:
        as_recorded = {mask_within(encodable(root), own_secrets()): root for root in kept.by_root}
        changes = kept.by_root.get(as_recorded.get(section.root, section.root))
        if changes:
            _name_what_is_not_code(changes, share_of(deadline, _NOTES_SHARE))
        patch = build(changes, kept.limits, deadline) if changes and changes.found else None
        cause = "the record's git section is not the one that was read"
    if (patch.changes_sha256 if patch else None) != patch_digest(section):
        raise NshenvError(cause)
    for note in left_out_notes(patch) if patch else ():
        _log.warning("%s", note)
    return patch


def patch_or_warning(record: EnvironmentConfig, kept: KeptCode | None, deadline: float) -> Patch | None:
    """Return the patch of a record that was captured under `keeping_code`; None if its code is all committed.

    A failure is a warning, since a record without its patch is better than no record.
    """
    if kept is None:
        return None
    failure = "The uncommitted changes were not saved as a patch"
    return or_warning(failure, deadline, lambda: _patch_for(record, kept, deadline))


def save_with_patch(
    record: EnvironmentConfig, path: Path, kept: KeptCode | None, overwrite: bool, deadline: float
) -> Path | None:
    """Write a record and, unless `kept` is None, its patch beside it: both, or neither. Return the patch's path."""
    if path.suffix == ".patch":
        raise NshenvError(f"{path} is the name of a record's patch; end the record's own name with .json")
    if not overwrite and path.is_file():
        raise AlreadyExistsError(path)
    patch, patch_path = patch_or_warning(record, kept, deadline), patch_path_for(path)
    if patch and not overwrite and os.path.lexists(patch_path):
        raise AlreadyExistsError(patch_path)
    files = [Content(path, to_json(record).encode()), *([patch.as_file(patch_path)] if patch else [])]
    write_together(files, overwrite=overwrite)
    if not patch and overwrite and digest_in(patch_path) not in (None, patch_digest(record.git)):
        patch_path.unlink()  # It belonged to the record that was replaced.
    return patch_path if patch else None

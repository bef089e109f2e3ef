"""The patch that goes with a record which was just captured."""

import logging
import os
from pathlib import Path

from .._git import frozen, worktree
from .._git.code_rule import CodeRule
from .._git.patch import Limits, Patch, digest_in, patch_path_for, too_large_note, untracked_notes
from .._git.patch_builder import build
from .._probes.checkout import source_files
from .._probes.request import RUN_DIRECTORIES
from .._sections.root import EnvironmentConfig
from .._storage.save import save
from .._system.errors import NshenvError, describe
from .._system.files import AlreadyExistsError, write_atomically
from .._system.process import deadline_in
from .._system.text import printable

_log = logging.getLogger("nshenv")


def code_rule_of(record: EnvironmentConfig, root: Path) -> CodeRule:
    """The rule as it stood when this process captured the record."""
    outputs = filter(None, (getattr(record, name) for name in RUN_DIRECTORIES))
    model_source = None if record.model is None else record.model.source_file_path
    return CodeRule(root, outputs, source_files(model_source))


def _from_checkout(record: EnvironmentConfig, root: Path, limits: Limits) -> Patch | None:
    rule, deadline = code_rule_of(record, root), deadline_in(60)
    tree = worktree.read_worktree(root, deadline)
    changes = worktree.read_changes(tree, rule, deadline)
    for note in untracked_notes(p for p in tree.untracked if p not in changes and rule.may_be_missed(p)):
        _log.info("%s", note)
    return build(root, tree, changes, limits, deadline) if changes else None


def patch_for(record: EnvironmentConfig, limits: Limits) -> Patch | None:
    """The patch of a record that was just captured; None if its code is all committed."""
    section = record.git
    if section is None or section.root is None or not section.is_dirty:
        return None
    if "git.changes_sha256" in (record.not_recorded or ()):
        return None  # Nothing would tie the patch to the record.
    snapshot = None if record.snapshot is None else record.snapshot.snapshot_dir
    if (
        snapshot
        and frozen.is_snapshot(snapshot)
        and section.root.is_relative_to(frozen.read_manifest(snapshot).source)
    ):
        patch = Patch.read(snapshot / frozen.PATCH) if (snapshot / frozen.PATCH).exists() else None
        cause = "the snapshot was edited; to keep the run restorable, edit the checkout and take another"
    else:
        patch = _from_checkout(record, section.root, limits)
        cause = "the code changed after the record was captured"
    if (patch and patch.changes_sha256) != section.changes_sha256:
        raise NshenvError(cause)
    if patch and (note := too_large_note(patch)):
        _log.warning("%s", note)
    return patch


def patch_or_warning(record: EnvironmentConfig, limits: Limits) -> bytes | None:
    """A record without its patch is better than no record."""
    try:
        patch = patch_for(record, limits)
    except Exception as error:
        _log.warning("The uncommitted changes were not saved as a patch: %s", printable(describe(error)))
        return None
    return patch.to_bytes() if patch else None


def save_with_patch(record: EnvironmentConfig, path: Path, limits: Limits | None, overwrite: bool) -> None:
    """Write a record and, unless `limits` is None, its patch beside it."""
    if path.suffix == ".patch":
        raise NshenvError(f"{path} is the name of a record's patch; end the record's own name with .json")
    if not overwrite and path.is_file():
        raise AlreadyExistsError(path)
    patch = patch_or_warning(record, limits) if limits else None
    if patch and not overwrite and os.path.lexists(patch_path_for(path)):
        raise AlreadyExistsError(patch_path_for(path))
    save(record, path, overwrite=overwrite)
    if patch:
        write_atomically(patch_path_for(path), patch, overwrite=overwrite)
        _log.info("Wrote the uncommitted changes to %s", patch_path_for(path))
    elif overwrite and digest_in(patch_path_for(path)) not in (
        None,
        getattr(record.git, "changes_sha256", None),
    ):
        patch_path_for(path).unlink()  # It belonged to the record that was replaced.

"""Making the patch that goes with a record, with a fixed number of git commands for each repository.

A capture keeps what it read of a working tree, so that the record and the patch describe the same bytes.
"""

import functools
import hashlib
import itertools
import logging
import os
import stat
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._secrets.redaction import mask_within, own_secrets
from .._system.errors import NshenvError
from .._system.files import AlreadyExistsError, Content, write_together
from .._system.text import encodable, printable
from .._system.time_limit import LEAST_TIME, deadline_in, half_of, keep_alive, or_warning, remaining
from . import commands, frozen
from .commands import Blob, as_input, read_blobs
from .output import ABSENT, GITLINK, split_diff
from .patch import Patch, bulk_data_note, digest_in, left_out_notes, patch_path_for, untracked_notes
from .secret_check import Candidate, held_back
from .worktree import Changes, FileChange, KeptCode, Limits, digest_of

_DIFF_OPTIONS = ("--cached", "-p", "--binary", "--full-index", "--no-renames", "--ignore-submodules=none")
_SIZES = ("cat-file", "--batch-check=%(objectsize)")
_BINARY_START = 8000
_DIGEST_FIELD = "git.changes_sha256"

_log = logging.getLogger("nshenv")


def _store(objects: Path, algorithm: str, kind: bytes, content: bytes) -> str:
    """Write an object to a store of git's and return its id. `git add` would pass it through filters."""
    header = b"%b %d\0" % (kind, len(content))
    digest = hashlib.new(algorithm, header, usedforsecurity=False)
    digest.update(content)
    name = digest.hexdigest()
    packer = zlib.compressobj(zlib.Z_NO_COMPRESSION)
    # Git files an object under the first two digits of its id.
    (objects / name[:2]).mkdir(exist_ok=True)
    with open(objects / name[:2] / name[2:], "wb") as file:
        file.writelines((packer.compress(header), packer.compress(content), packer.flush()))
    return name


def _in_time(files: list[FileChange], deadline: float) -> Iterator[FileChange]:
    """Yield the files, and once a deadline has passed only the most needed, so that git has time for those."""
    for change in files:
        keep_alive()
        if remaining(deadline) or not change.urgency:
            yield change


def _candidates(
    changes: Changes, limits: Limits, chosen: list[FileChange], last_check: float, deadline: float
) -> Iterator[Candidate]:
    """Add to `chosen` the files that there is time and room for, and yield all that their diffs could show."""
    # A diff holds a file's old content as well as its new.
    room = 2 * limits.edited_bytes
    files = [file for file in changes.found.values() if file.path in changes.contents or file.mode == ABSENT]
    files.sort(key=lambda file: (file.urgency, file.size))
    for prefix in changes.tree.statuses:
        folder = changes.rule.root / prefix
        own = [file for file in files if file.repository == prefix]
        ids = {file.path: file.head_id for file in own if file.head_id}
        sizes = {}
        if ids:
            answer = commands.run(folder, *_SIZES, stdin=as_input(ids.values(), "\n"), deadline=deadline)
            sizes = dict(zip(ids, answer.splitlines(), strict=True))
        committed = {}
        for file in _in_time(own, last_check):
            content = changes.contents.get(file.path, b"")
            is_large_binary = len(content) > limits.edited_bytes // 2 and b"\0" in content[:_BINARY_START]
            size = sizes.get(file.path, b"0")  # It is no number if a partial clone lacks the content.
            if size.isdigit() and int(size) <= min(room, limits.edited_bytes) and not is_large_binary:
                room -= int(size)
                chosen.append(file)
                yield Candidate(file.path, content, [changes.rule.root / file.path])
                if file.head_id:
                    committed[file.path] = Blob(file.head_id, int(size))
        # A diff also shows lines of the committed file: those that were removed, and their neighbours.
        yield from itertools.starmap(Candidate, read_blobs(folder, committed, deadline))


def _diff(changes: Changes, prefix: str, files: Iterable[FileChange], deadline: float) -> memoryview:
    """Return the diff of some files of one repository. Git is given an index and an object store of our own."""
    folder = changes.rule.root / prefix
    git = functools.partial(commands.run, folder, deadline=deadline)
    facts = os.fsdecode(git("rev-parse", "--show-object-format", "--git-path", "objects"))
    algorithm, _, own_objects = facts.partition("\n")
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        objects = Path(scratch, "objects")
        (objects / "info").mkdir(parents=True)
        (objects / "info" / "alternates").write_bytes(os.fsencode(folder / own_objects))
        base = changes.tree.statuses[prefix].commit or _store(objects, algorithm, b"tree", b"")
        entries = []
        for file in files:
            # The mode of a deleted file takes it out of the index, whatever its id.
            blob = _store(objects, algorithm, b"blob", changes.contents.get(file.path, b""))
            entries.append(f"{file.mode} {blob}\t{file.path.removeprefix(prefix)}")
        env = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_OBJECT_DIRECTORY": str(objects)}
        git = functools.partial(git, env=env, settings=["core.quotePath=true"])
        git("read-tree", base)
        git("update-index", "-z", "--index-info", stdin=as_input(entries))
        prefixes = (f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}")
        git("diff-index", *_DIFF_OPTIONS, *prefixes, f"--output={scratch}/diff", base, "--")
        return memoryview(Path(scratch, "diff").read_bytes())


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


def build(changes: Changes, limits: Limits, deadline: float, allowed: Collection[str] = ()) -> Patch:
    """Return a patch of as many of `changes` as fit within `limits`; the rest are in its `left_out`.

    The paths in `allowed` go in even if they hold a credential.
    """
    last_staging = half_of(deadline)
    chosen: list[FileChange] = []
    candidates = _candidates(changes, limits, chosen, half_of(last_staging), deadline)
    secrets = set(held_back(candidates, deadline)).difference(allowed)
    parts: dict[str, memoryview] = {}
    for prefix in changes.tree.statuses:
        own = [file for file in chosen if file.repository == prefix and file.path not in secrets]
        if own:
            parts |= split_diff(_diff(changes, prefix, _in_time(own, last_staging), deadline))
    parts = {path: part for path, part in parts.items() if path in changes.found}
    room = limits.patch
    for path in sorted(parts, key=lambda path: (changes.found[path].urgency, len(parts[path]))):
        if len(parts[path]) <= room:
            room -= len(parts[path])
        else:
            del parts[path]
    # A submodule's commit is in the record, not in the patch.
    files = {path: change for path, change in changes.found.items() if change.mode != GITLINK}
    return Patch(
        changes_sha256=str(digest_of(changes.states())),
        left_out={path: files[path].state for path in sorted(files.keys() - parts.keys())},
        body=b"".join(parts.values()),
        secrets=tuple(sorted(secrets)),
        widest_mode=_widest_mode(changes, parts),
    )


def patch_digest(git: Mapping[str, Any] | None) -> str | None:
    """Return the digest that the patch of a git section must have; None if there is no patch to have."""
    git = git or {}
    return git.get("changes_sha256") or git.get("partial_changes_sha256")


def _patch_of_checkout(changes: Changes, limits: Limits, deadline: float) -> Patch | None:
    """As `build`, after naming what is not code."""
    if changes.bulk_data:
        _log.warning("%s", bulk_data_note(changes.bulk_data))
    if _log.isEnabledFor(logging.INFO):
        last_naming = min(half_of(deadline), deadline_in(LEAST_TIME))
        in_time = itertools.takewhile(lambda _: remaining(last_naming), sorted(changes.other_untracked))
        for note in untracked_notes(filter(changes.rule.may_be_missed, in_time)):
            _log.info("%s", note)
    return build(changes, limits, deadline) if changes.found else None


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

    patch = None
    folder = (document.get("snapshot") or {}).get("snapshot_dir")
    snapshot = Path(folder) if folder and frozen.is_snapshot(Path(folder)) else None
    if snapshot and Path(git["root"]).is_relative_to(frozen.read_manifest(snapshot).source):
        cause = "the snapshot was edited; to keep the run restorable, edit the checkout and take another"
        if (snapshot / frozen.PATCH).exists():
            patch = Patch.read(snapshot / frozen.PATCH)
    else:
        cause = "the record's git section is not the one that was read"
        for root, changes in kept.by_root.items():
            if git["root"] in (str(root), mask_within(encodable(str(root)), own_secrets())):
                patch = _patch_of_checkout(changes, kept.limits, deadline)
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
    patch_path = patch_path_for(file.path)
    if patch_path == file.path:
        raise NshenvError(
            f"{file.path} is the name of a record's patch; end the record's own name with .json"
        )
    if not overwrite and file.path.is_file():
        raise AlreadyExistsError(file.path)
    patch = patch_or_warning(document, kept, deadline)
    if patch:
        write_together([file, patch.as_file(patch_path)], overwrite=overwrite)
        return patch_path
    write_together([file], overwrite=overwrite)
    if overwrite and digest_in(patch_path) not in (None, patch_digest(document.get("git"))):
        patch_path.unlink()  # It belonged to the record that was replaced.
    return None

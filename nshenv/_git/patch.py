"""The patch file: a record's uncommitted code, in a form that `git apply` takes."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._system.errors import NshenvError
from .._system.files import MIB, read_start
from .._system.text import listing
from .code_rule import looks_secret

_HEADER = b"# nshenv patch "
_SCHEMA_VERSION = 1
_BYTES_TO_FIND_DIGEST = 256

# How many names a note lists.
_MAX_TOO_LARGE_NAMES = 50
_MAX_SECRET_NAMES = 50
_MAX_NOT_CODE_NAMES = 10
# A top folder with this many files left out is named in place of them.
_CROWDED_FOLDER_FILES = 4


@dataclass(frozen=True)
class Limits:
    """The largest untracked file that goes into a patch, and the largest patch, in bytes."""

    untracked_file: int = 1 * MIB
    patch: int = 10 * MIB


@dataclass(frozen=True)
class Patch:
    """A diff from a record's commit to its code, and what the diff had no room for."""

    changes_sha256: str
    """The record's digest of its changes, which ties the patch to the record."""
    left_out: dict[str, str]
    """The state of each changed file that was too large, by path."""
    body: bytes

    def to_bytes(self) -> bytes:
        """Return the content of the patch's file: a header line, then the diff.

        Git ignores the header, as it does a commit message.
        """
        header = {
            "schema_version": _SCHEMA_VERSION,
            "changes_sha256": self.changes_sha256,
            "sha256": hashlib.sha256(self.body).hexdigest(),
            "left_out": self.left_out,
        }
        return _HEADER + json.dumps(header).encode() + b"\n" + self.body

    @classmethod
    def read(cls, path: Path) -> "Patch":
        """Return the patch in a file. Raise `NshenvError` if it was altered or is from a newer nshenv."""
        line, _, body = path.read_bytes().partition(b"\n")
        try:
            header = json.loads(line.removeprefix(_HEADER))
            if header["schema_version"] > _SCHEMA_VERSION:
                raise NshenvError(f"{path} is from a newer nshenv; upgrade nshenv")
            if header["sha256"] == hashlib.sha256(body).hexdigest():
                return cls(header["changes_sha256"], dict(header["left_out"]), body)
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise NshenvError(
            f"{path} does not match its digest, so it was altered; give the original with --patch, "
            "or restore the commit alone with --no-patch"
        )


def digest_in(path: Path) -> str | None:
    """Return the `changes_sha256` of a patch that nshenv wrote; None for any other file."""
    if not os.path.isfile(path):
        return None
    start = read_start(path, _BYTES_TO_FIND_DIGEST) or b""
    match = re.match(re.escape(_HEADER) + rb'.*"changes_sha256": "([0-9a-f]{64})"', start)
    return match[1].decode() if match else None


def too_large_note(patch: Patch) -> str | None:
    """Return a message that names the files too large for the patch; None if all fitted."""
    names = listing(patch.left_out, _MAX_TOO_LARGE_NAMES)
    return f"Too large for the patch (see --max-file-size and --max-patch-size): {names}" if names else None


def _collapse_crowded_folders(paths: list[str]) -> list[str]:
    """Return the paths, with one name such as `data/ (12 files)` for all those in a crowded top folder."""
    top_folders = [path.partition("/")[0] for path in paths]
    counts = Counter(top_folders)
    names = (
        path if counts[top] < _CROWDED_FOLDER_FILES else f"{top}/ ({counts[top]} files)"
        for path, top in zip(paths, top_folders, strict=True)
    )
    return list(dict.fromkeys(names))


def untracked_notes(left_out: Iterable[str]) -> Iterator[str]:
    """Yield messages that name the untracked files which a patch or a snapshot does not hold."""
    left_out = list(left_out)
    secrets = [path for path in left_out if looks_secret(path)]
    if secrets:
        yield f"Untracked files left out, as they look like secrets: {listing(secrets, _MAX_SECRET_NAMES)}"
    others = [path for path in left_out if not looks_secret(path)]
    if others:
        shown = listing(_collapse_crowded_folders(others), _MAX_NOT_CODE_NAMES)
        yield f"Untracked files left out, as they are not code (`git add` changes that): {shown}"


def patch_path_for(record: Path) -> Path:
    """Return the path of the patch that belongs beside a record."""
    return record.with_suffix(".patch")

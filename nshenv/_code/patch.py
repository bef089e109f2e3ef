"""The patch file: a record's uncommitted code, in a form that `git apply` takes."""

import hashlib
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._system.errors import NshenvError
from .._system.files import Content, read_bytes, read_start
from .._system.text import listing
from .code_rule import looks_secret
from .secret_check import held_back_note

_HEADER = b"# nshenv patch "
_SCHEMA_VERSION = 1
_BYTES_TO_FIND_DIGEST = 256

# How many names a note lists.
_MAX_NAMES = 50
_MAX_NOT_CODE_NAMES = 10
# A top folder with this many files left out is named in place of them.
_CROWDED_FOLDER_FILES = 4


@dataclass(frozen=True)
class Patch:
    """A diff from a record's commit to its code, and what the diff had no room for."""

    changes_sha256: str
    """The record's digest of its changes, which ties the patch to the record."""
    left_out: dict[str, str]
    """The state of each changed file that the diff lacks, by path."""
    body: bytes
    secrets: tuple[str, ...] = ()
    """Those of `left_out` that `secret_check` held back. The others were too large."""
    widest_mode: int = 0o777
    """The permissions that the patch's file may have, so that it shows no file to more people."""
    is_plain: bool = False
    """Whether another tool made it. Its digest is then that of its text, and not of the code that it gives."""

    def as_file(self, path: Path) -> Content:
        return Content(path, self.to_bytes(), self.widest_mode)

    def to_bytes(self) -> bytes:
        """Return the content of the patch's file: a header line, then the diff.

        Git ignores the header, as it does a commit message.
        """
        header = {
            "schema_version": _SCHEMA_VERSION,
            "changes_sha256": self.changes_sha256,
            "sha256": hashlib.sha256(self.body).hexdigest(),
            "left_out": self.left_out,
            **({"secrets": self.secrets} if self.secrets else {}),
        }
        return _HEADER + json.dumps(header).encode() + b"\n" + self.body

    @classmethod
    def read(cls, path: Path) -> "Patch":
        """Return the patch in a file. Raise `NshenvError` if it was altered or is from a newer nshenv."""
        return cls.parse(read_bytes(path), path, stat.S_IMODE(path.stat().st_mode))

    @classmethod
    def parse(cls, data: bytes, path: Path, mode: int = 0o777) -> "Patch":
        """As `read`, for the content of a file that errors call `path`."""
        line, _, body = data.partition(b"\n")
        try:
            header = json.loads(line.removeprefix(_HEADER))
            if header["schema_version"] > _SCHEMA_VERSION:
                raise NshenvError(f"{path} is from a newer nshenv; upgrade nshenv")
            if header["sha256"] == hashlib.sha256(body).hexdigest():
                secrets = tuple(map(str, header.get("secrets", ())))
                is_plain = header["changes_sha256"] == header["sha256"]
                return cls(header["changes_sha256"], dict(header["left_out"]), body, secrets, mode, is_plain)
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


def left_out_notes(patch: Patch) -> Iterator[str]:
    too_large = [path for path in patch.left_out if path not in patch.secrets]
    if len(too_large) > _MAX_NAMES:
        too_large = _collapse_crowded_folders(too_large)
    if too_large:
        yield f"Too large for the patch (see --max-file-size and --max-patch-size): {listing(too_large, _MAX_NAMES)}"
    if patch.secrets:
        yield held_back_note(patch.secrets)


def bulk_data_note(data_sets: Mapping[str, int]) -> str:
    names = listing((f"{name} ({count:,} files)" for name, count in data_sets.items()), _MAX_NOT_CODE_NAMES)
    return f"Untracked JSON files left out, as so many are data and not code (have git ignore them): {names}"


def _collapse_crowded_folders(paths: list[str]) -> list[str]:
    """Return the paths, with one name such as `data/ (12 files)` for all those in a crowded top folder."""
    counts = Counter(path.partition("/")[0] for path in paths)
    names = []
    for path in paths:
        top = path.partition("/")[0]
        names.append(path if counts[top] < _CROWDED_FOLDER_FILES else f"{top}/ ({counts[top]} files)")
    return list(dict.fromkeys(names))


def untracked_notes(left_out: Iterable[str]) -> Iterator[str]:
    """Yield messages that name the untracked files which a patch or a snapshot does not hold."""
    left_out = list(left_out)
    secrets = [path for path in left_out if looks_secret(path)]
    if secrets:
        yield f"Untracked files left out, as they look like secrets: {listing(secrets, _MAX_NAMES)}"
    others = [path for path in left_out if not looks_secret(path)]
    if others:
        shown = listing(_collapse_crowded_folders(others), _MAX_NOT_CODE_NAMES)
        yield f"Untracked files left out, as they are not code (`git add` changes that): {shown}"


def patch_path_for(record: Path) -> Path:
    return record.with_suffix(".patch")


def not_uploaded(path: Path) -> Path:
    """Return a path under a name that `Trainer.push_to_hub` leaves out."""
    return path.with_name(f"_{path.name}")

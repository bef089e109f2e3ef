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
_VERSION = 1


@dataclass(frozen=True)
class Limits:
    """In bytes."""

    untracked_file: int = 1 * MIB
    patch: int = 10 * MIB


@dataclass(frozen=True)
class Patch:
    changes_sha256: str
    """The record's, which ties the two together."""
    left_out: dict[str, str]
    """The state of each changed file that was too large, by path."""
    body: bytes

    def to_bytes(self) -> bytes:
        """Git ignores the first line, as it does a commit message."""
        header = {
            "schema_version": _VERSION,
            "changes_sha256": self.changes_sha256,
            "sha256": hashlib.sha256(self.body).hexdigest(),
            "left_out": self.left_out,
        }
        return _HEADER + json.dumps(header).encode() + b"\n" + self.body

    @classmethod
    def read(cls, path: Path) -> "Patch":
        line, _, body = path.read_bytes().partition(b"\n")
        try:
            header = json.loads(line.removeprefix(_HEADER))
            if header["schema_version"] > _VERSION:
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
    """The `changes_sha256` of a patch that nshenv wrote; None for any other file."""
    start = read_start(path, 256) if os.path.isfile(path) else None
    match = start and re.match(re.escape(_HEADER) + rb'.*"changes_sha256": "([0-9a-f]{64})"', start)
    return match[1].decode() if match else None


def too_large_note(patch: Patch) -> str | None:
    names = listing(patch.left_out, 50)
    return f"Too large for the patch (see --max-file-size and --max-patch-size): {names}" if names else None


def untracked_notes(left_out: Iterable[str]) -> Iterator[str]:
    """Name untracked files that a patch or a snapshot does not hold. A crowded folder is named once."""
    left_out = list(left_out)
    if secrets := list(filter(looks_secret, left_out)):
        yield f"Untracked files left out, as they look like secrets: {listing(secrets, 50)}"
    others = [path for path in left_out if not looks_secret(path)]
    counts = Counter(path.partition("/")[0] for path in others)
    tops = (path.partition("/")[0] for path in others)
    names = (
        path if counts[top] < 4 else f"{top}/ ({counts[top]} files)"
        for path, top in zip(others, tops, strict=True)
    )
    if others:
        shown = listing(dict.fromkeys(names), 10)
        yield f"Untracked files left out, as they are not code (`git add` changes that): {shown}"


def patch_path_for(record: Path) -> Path:
    """Where a record's patch lies."""
    return record.with_suffix(".patch")

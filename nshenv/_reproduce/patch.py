"""The patch file: a record's uncommitted code, in a form that `git apply` takes."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._system.code_rule import looks_secret
from .._system.errors import NshenvError
from .._system.files import MIB, read_start
from .._system.text import listing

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


def is_patch_for(path: Path, changes_sha256: str) -> bool:
    start = read_start(path, 256) or b""
    return start.startswith(_HEADER) and changes_sha256.encode() in start


def too_large_note(patch: Patch) -> str | None:
    names = listing(patch.left_out, 50)
    return f"Too large for the patch (see --max-file-size and --max-patch-size): {names}" if names else None


def untracked_notes(untracked: list[str], is_kept: Callable[[str], bool]) -> Iterator[str]:
    """Name the untracked files that neither a patch nor a snapshot holds."""
    if secrets := [path for path in untracked if looks_secret(path) and not is_kept(path)]:
        yield f"Left out, as they look like secrets: {listing(secrets, 50)}"
    if others := [path for path in untracked if not looks_secret(path) and not is_kept(path)]:
        yield f"Left out, as they are untracked and not code: {listing(others, 10)}"


def beside(record: Path) -> Path:
    """Where a record's patch lies."""
    return record.with_suffix(".patch")

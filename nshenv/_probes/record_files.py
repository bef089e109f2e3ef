"""A package's RECORD: the files that its installer put down, and their hashes."""

import base64
import bisect
import csv
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .._system.files import hash_file, read_bytes

# What differs between two installs of one wheel.
_INSTALLERS_OWN = re.compile(rb"[^/]*-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_\w+\.json),")
_TOP_NAME = re.compile(rb"[^/,]*.?", re.DOTALL)


@dataclass(frozen=True)
class ListedFile:
    """One line of a RECORD."""

    path: str
    """Relative to the folder that the package is installed in."""
    hash: str
    """Such as `sha256=` and the digest in base 64."""
    size: int

    def is_on_disk(self, site: str | os.PathLike[str]) -> bool:
        """Return whether the file there has this content."""
        algorithm, _, expected = self.hash.partition("=")
        if algorithm not in hashlib.algorithms_guaranteed or algorithm.startswith("shake"):
            return True  # Nothing says otherwise.
        try:
            digest = hash_file(os.path.join(site, self.path), algorithm)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False
        # A few wheels have it in hexadecimal.
        spellings = (base64.urlsafe_b64encode(digest.digest()).decode().rstrip("="), digest.hexdigest())
        return expected.rstrip("=") in spellings


def lines_of(metadata_folder: str) -> list[bytes] | None:
    """Return the lines of a RECORD that any install of the same wheel has, sorted; None if there is none."""
    try:
        data = read_bytes(os.path.join(metadata_folder, "RECORD"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    lines = data.splitlines()
    if b".pyc," in data:
        lines = [line for line in lines if line.find(b".pyc,") < 0]
    lines = sorted(filter(None, lines))
    # Scripts, under `../`, hold the interpreter's path.
    for top in [top for top in top_names(lines) if top == b"../" or top.endswith(b"-info/")]:
        span = _span_of(lines, top)
        lines[span] = [line for line in lines[span] if top != b"../" and not _INSTALLERS_OWN.match(line)]
    return lines


def digest_of(lines: list[bytes]) -> str:
    """Return the digest of a RECORD's lines, which names the build."""
    return hashlib.sha256(b"\n".join(lines)).hexdigest()


def parsed(lines: Iterable[bytes]) -> Iterator[ListedFile]:
    """Yield the files that these lines list with a hash."""
    for row in csv.reader(line.decode(errors="surrogateescape").replace("\0", "") for line in lines):
        if len(row) == 3 and row[1]:
            yield ListedFile(row[0], row[1], int(row[2]) if row[2].isdecimal() else 0)


def _span_of(lines: list[bytes], start: bytes) -> slice:
    return slice(bisect.bisect_left(lines, start), bisect.bisect_left(lines, start + b"\xff"))


def starting_with(lines: list[bytes], start: bytes) -> list[bytes]:
    """Return those of the sorted lines that begin so."""
    return lines[_span_of(lines, start)]


def top_names(lines: list[bytes]) -> Iterator[bytes]:
    """Yield how the sorted lines begin: each top folder with its slash, and each top file with its comma."""
    index = 0
    while index < len(lines):
        top = _TOP_NAME.match(lines[index])[0]  # type: ignore[index]
        yield top
        index = max(bisect.bisect_left(lines, top + b"\xff", index), index + 1)

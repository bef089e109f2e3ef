"""Parsers for the files that describe an installed package: METADATA, direct_url.json and RECORD."""

import base64
import bisect
import csv
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .._secrets.redaction import redact_address
from .._system.errors import NshenvError
from .._system.files import hash_file, read_bytes

_HEADER = re.compile(
    r"\n(?=[NVSALRnvsalr])(?i:(name|version|summary|author(?:-email)?|license(?:-expression)?|requires-dist)):"
    r"(.*(?:\n[ \t].*)*)"
)
_LICENSE_CLASSIFIER = re.compile(r"\nClassifier: License ::(.+)")
# The marker's variable, and not the same letters in a quoted value or in a URL.
_EXTRA = re.compile(r"extra(?=[\s=!)]|$)")
_MAX_LINE = 200

# What differs between two installs of one wheel.
_INSTALLERS_OWN = re.compile(rb"[^/]*-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_\w+\.json),")
_TOP_NAME = re.compile(rb"[^/,]*.?", re.DOTALL)


def end_of_headers(data: bytes) -> int:
    """Return where the description begins, or -1."""
    end = data.find(b"\n\n")
    if b"\r" not in data:
        return end
    windows_end = data.find(b"\r\n\r\n", 0, len(data) if end < 0 else end)
    return end if windows_end < 0 else windows_end


def decode(data: bytes) -> str:
    """Return the text of a metadata file, which the standard says is UTF-8."""
    return data.decode("utf-8-sig", errors="replace")


def _requirement(text: str) -> str:
    return redact_address(text) if "@" in text or "://" in text else text


@dataclass(frozen=True)
class Headers:
    """What a package says of itself. The names are those of the record's fields."""

    name: str
    version: str
    summary: str | None
    author: str | None
    license: str | None
    requires: list[str]


def parse_headers(data: bytes) -> Headers:
    """Return the headers of METADATA or PKG-INFO. A folded requirement is whole; other text keeps its first line."""
    end = end_of_headers(data)
    text = "\n" + decode(data if end < 0 else data[:end])
    found: dict[str, str] = {}
    requires = []
    for key, folded in _HEADER.findall(text):
        key = key.lower()
        if key != "requires-dist":
            first_line = folded.partition("\n")[0].strip()
            if first_line and first_line != "UNKNOWN":
                found.setdefault(key, first_line[:_MAX_LINE])
        elif folded.strip() and not _EXTRA.search(folded.partition(";")[2]):
            lines = filter(None, map(str.strip, folded.split("\n")))
            requires.append(_requirement(" ".join(lines)))
    if "name" not in found or "version" not in found:
        raise NshenvError("its metadata gives no name or no version")
    license_ = found.get("license-expression") or found.get("license")
    classifier = None if license_ else _LICENSE_CLASSIFIER.search(text)
    if classifier:
        license_ = classifier[1].rpartition("::")[2].strip()[:_MAX_LINE]
    author = found.get("author") or found.get("author-email")
    return Headers(found["name"], found["version"], found.get("summary"), author, license_, requires)


def parse_egg_requirements(data: bytes) -> list[str]:
    """Return the requirements in an egg-info's requires.txt, where `[extra:marker]` heads a group."""
    requires, extra, marker = [], "", ""
    for line in filter(None, map(str.strip, decode(data).splitlines())):
        if line.startswith("["):
            extra, _, marker = line.strip("[]").partition(":")
        elif not extra:
            requires.append(_requirement(f"{line}; {marker}" if marker else line))
    return requires


@dataclass(frozen=True)
class DirectURL:
    """Where a package came from, if not from an index."""

    url: str | None = None
    commit: str | None = None
    subdirectory: str | None = None
    editable: bool = False


def parse_direct_url(data: bytes) -> DirectURL:
    """Return the origin in direct_url.json (PEP 610).

    `packaging` has a parser only from version 26, and to require that would change users' environments.
    """
    try:
        fields = json.loads(data)
        vcs = fields.get("vcs_info") or {}
        # Other version control systems are named in the URL, as pip names them; git goes without saying.
        system = "" if vcs.get("vcs", "git") == "git" else f"{vcs['vcs']}+"
        editable = bool((fields.get("dir_info") or {}).get("editable"))
        return DirectURL(
            redact_address(system + fields["url"]), vcs.get("commit_id"), fields.get("subdirectory"), editable
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise NshenvError("its direct_url.json is damaged") from None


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
        spellings = (base64.urlsafe_b64encode(digest).decode().rstrip("="), digest.hex())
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

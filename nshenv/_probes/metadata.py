"""Finding the packages on an interpreter's path and reading their metadata, without importing anything."""

import base64
import bisect
import contextlib
import csv
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from .._model.capture import current
from .._regex import regex
from .._secrets.redaction import redact_address
from .._system.errors import NshenvError, describe
from .._system.files import MIB, hash_file, read_bytes, read_start, read_text
from .._system.folders import PROJECT_FILES, is_site_folder
from .._system.time_limit import LEAST_TIME, most_of, try_each
from . import once
from .interpreter import interpreter

_HEADER = regex(
    r"\n(?=[NVSALRnvsalr])(?i:(name|version|summary|author(?:-email)?|license(?:-expression)?|requires-dist)):"
    r"(.*(?:\n[ \t].*)*)"
)
_LICENSE_CLASSIFIER = regex(r"\nClassifier: License ::(.+)")
# The marker's variable, and not the same letters in a quoted value or in a URL.
_EXTRA = regex(r"extra(?=[\s=!)]|$)")
_MAX_LINE = 200
_SOURCE_FOLDERS = ("src", "lib", "python")
_CONDA_BUILD_PATH = regex(r"/(conda-bld|feedstock_root|croot|rattler-build_[^/]*)/")
_FIRST_READ_SIZE = 8192
_MAX_METADATA_SIZE = 4 * MIB
_MAX_INSTALLER_LENGTH = 100
_FILES_TO_TELL_THE_WINNER = 50
# Just below the whole, so that a copy with no RECORD wins only if some of the other's files are not there.
_SHARE_WITHOUT_RECORD = 0.99

# What differs between two installs of one wheel.
_INSTALLERS_OWN = regex(rb"[^/]*-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_\w+\.json),")
_TOP_NAME = regex(rb"[^/,]*.?", re.DOTALL)


def _end_of_headers(data: bytes) -> int:
    """Return where the description begins, or -1."""
    end = data.find(b"\n\n")
    if b"\r" not in data:
        return end
    windows_end = data.find(b"\r\n\r\n", 0, len(data) if end < 0 else end)
    return end if windows_end < 0 else windows_end


def _decode(data: bytes) -> str:
    """Return the text of a metadata file, which the standard says is UTF-8."""
    return data.decode("utf-8-sig", errors="replace")


def _requirement(text: str) -> str:
    return redact_address(text) if "@" in text or "://" in text else text


class Headers(NamedTuple):
    """What a package says of itself. The names are those of the record's fields."""

    name: str
    version: str
    summary: str | None
    author: str | None
    license: str | None
    requires: list[str]


def parse_headers(data: bytes) -> Headers:
    """Return the headers of METADATA or PKG-INFO. A folded requirement is whole; other text keeps its first line."""
    end = _end_of_headers(data)
    text = "\n" + _decode(data if end < 0 else data[:end])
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
    for line in filter(None, map(str.strip, _decode(data).splitlines())):
        if line.startswith("["):
            extra, _, marker = line.strip("[]").partition(":")
        elif not extra:
            requires.append(_requirement(f"{line}; {marker}" if marker else line))
    return requires


class DirectURL(NamedTuple):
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


class ListedFile(NamedTuple):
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


def the_one_on_disk(rivals: Sequence[ListedFile], site: Path) -> ListedFile | None:
    """Return which of several packages' entries for one path the file is. A large library is known by its size."""
    try:
        size = os.path.getsize(site / rivals[0].path)
    except OSError:
        return None
    fitting = [file for file in rivals if file.size in (size, 0)]
    if len(fitting) == 1 and fitting[0].size > MIB:
        return fitting[0]
    return next((file for file in fitting if file.is_on_disk(site)), None)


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
    return lines[_span_of(lines, start)]


def top_names(lines: list[bytes]) -> Iterator[bytes]:
    """Yield how the sorted lines begin: each top folder with its slash, and each top file with its comma."""
    index = 0
    while index < len(lines):
        top = _TOP_NAME.match(lines[index])[0]  # type: ignore[index]
        yield top
        index = max(bisect.bisect_left(lines, top + b"\xff", index), index + 1)


def local_path(url: str | None) -> Path | None:
    """Return the path that a `file:` URL names; None for any other URL."""
    if not url or not url.startswith("file:"):
        return None
    return Path(unquote(re.sub(r"^file:(//[^/]*)?", "", url), errors="surrogateescape"))


def is_project(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in PROJECT_FILES)


def _project_folder(location: Path) -> Path | None:
    """Return the source project that a path entry is, or is the `src` folder of; None if neither."""
    folders = (location, location.parent) if location.name in _SOURCE_FOLDERS else (location,)
    return next(filter(is_project, folders), None)


class Distribution:
    """One installed copy of a package."""

    def __init__(self, location: Path, folder_name: str, is_zipped: bool, is_develop: bool) -> None:
        self.location = location
        """The entry of the interpreter's path in which it was found."""
        self.metadata_folder = f"{location}{os.sep}{folder_name}"
        self._folder_name = folder_name
        self._is_zipped = is_zipped
        is_egg = not folder_name.endswith(".dist-info")
        self._is_develop = is_develop and is_egg
        """Installed by `setup.py develop`, which leaves no direct_url.json."""

        headers_file = "PKG-INFO" if is_egg else "METADATA"
        data = self._read_headers(f"/{headers_file}")
        if is_egg and not data and not os.path.isdir(self.metadata_folder):
            data = self._read_headers("")  # The egg-info may itself be the file.
        if not data:
            raise NshenvError(f"its {headers_file} is missing or empty")
        self.headers = parse_headers(data)
        if is_egg and not self.headers.requires:
            self.headers.requires.extend(parse_egg_requirements(self._read("/requires.txt") or b""))
        self.version = self.headers.version
        self.installer = _decode(self._read("/INSTALLER") or b"").strip()[:_MAX_INSTALLER_LENGTH] or None
        self._direct_url = self._read("/direct_url.json")
        self.has_origin = self._is_develop or self._direct_url is not None

    def _read(self, name: str, size: int = 65536) -> bytes | None:
        """Return the start of a file in the metadata folder; None if there is no such file."""
        if not self._is_zipped:
            return read_start(self.metadata_folder + name, size)
        with contextlib.suppress(KeyError), zipfile.ZipFile(self.location) as archive:
            return archive.open(self._folder_name + name).read(size)
        return None

    def _read_headers(self, name: str) -> bytes | None:
        """Most of a METADATA file is its description, which is read only if the headers are long."""
        data = self._read(name, _FIRST_READ_SIZE)
        is_cut = data and len(data) == _FIRST_READ_SIZE and _end_of_headers(data) < 0
        return self._read(name, _MAX_METADATA_SIZE) if is_cut else data

    @cached_property
    def origin(self) -> DirectURL:
        """Where this copy was installed from; empty for one from an index or a conda channel."""
        if self._is_develop:
            project = _project_folder(self.location) or self.location
            return DirectURL(project.as_uri(), editable=True)
        if self._direct_url is None:
            return DirectURL()
        origin = parse_direct_url(self._direct_url)
        url = origin.url or ""
        # A conda package names the folder that it was built in, on the builder's machine.
        is_built_by_conda = self.installer == "conda" or _CONDA_BUILD_PATH.search(url) is not None
        if is_built_by_conda and url.startswith("file:") and not origin.editable:
            return DirectURL()
        return origin

    def editable_folder(self) -> Path | None:
        """Return the project folder of an editable install; None for any other install."""
        try:
            origin = self.origin
        except NshenvError:
            return None  # Reported under the package's own fields.
        folder = local_path(origin.url) if origin.editable else None
        return folder / str(origin.subdirectory or "") if folder else None


class Installed(NamedTuple):
    """The packages on an interpreter's path, keyed by normalised name."""

    copies: dict[str, list[Distribution]]
    """Each package's copies, in the order in which Python would find them."""
    broken: dict[str, str]
    """Why a copy could not be read."""


def _names_in(entry: str) -> list[str]:
    """Return the names at the top of an entry of the path, which may be a zip."""
    if os.path.isfile(entry) and zipfile.is_zipfile(entry):
        with zipfile.ZipFile(entry) as archive:
            return list({name.partition("/")[0] for name in archive.namelist()})
    try:
        return os.listdir(entry)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []  # Python cannot import from it either.


def _copies_on_path() -> Iterator[tuple[Path, str, bool, bool]]:
    """Yield the arguments of `Distribution` for each metadata folder, in the order of the path."""
    entries: dict[str, str] = {}
    for entry in filter(os.path.exists, interpreter().installed_path):
        entries.setdefault(os.path.realpath(entry), entry)
    listings = {entry: _names_in(entry) for entry in entries.values()}
    # The egg-links come first, as PYTHONPATH may put the folder that one points to before the one that holds it.
    develop_folders = set()
    for entry, names in listings.items():
        for name in names:
            if name.endswith(".egg-link") and (link := read_text(os.path.join(entry, name))):
                develop_folders.add(os.path.realpath(os.path.join(entry, link.splitlines()[0])))
    for real_path, entry in entries.items():
        location = Path(os.path.abspath(entry))
        is_zipped = os.path.isfile(entry)
        is_develop = real_path in develop_folders
        names = [name for name in listings[entry] if name.endswith((".dist-info", ".egg-info", "EGG-INFO"))]
        # Within a folder, a dist-info comes before an egg-info that an older installer left.
        for name in sorted(names, key=lambda name: (not name.endswith(".dist-info"), name)):
            # pip parks a package under a leading `~` while it replaces it, and leaves that behind if interrupted.
            is_parked = name.startswith(("~", "."))
            # Building a project leaves an egg-info in its source tree, which is not an installation.
            may_be_leftover = name.endswith(".egg-info") and not is_develop and not is_site_folder(entry)
            if not is_parked and not (may_be_leftover and _project_folder(location)):
                yield location, name, is_zipped, is_develop


def _put_winner_first(copies: list[Distribution]) -> None:
    """Reorder the copies that were installed over each other in one folder, by whose files are on disk."""
    listed: dict[Distribution, set[ListedFile]] = {}
    for copy in copies:
        if copy.location == copies[0].location:
            listed[copy] = set()
            with contextlib.suppress(OSError):
                listed[copy].update(parsed(lines_of(copy.metadata_folder) or ()))

    def share_on_disk(copy: Distribution) -> float:
        # Files that only the loser had stay behind, so those with a rival of the same path tell most.
        others = {file for rival in listed if rival is not copy for file in listed[rival]}
        own = [file for file in listed[copy] - others if file.path.endswith(".py")]
        contested = {file.path for file in others}
        own.sort(key=lambda file: (file.path not in contested, file.path))
        telling = own[:_FILES_TO_TELL_THE_WINNER]
        if not telling:
            return _SHARE_WITHOUT_RECORD
        return sum(file.is_on_disk(copy.location) for file in telling) / len(telling)

    copies[: len(listed)] = sorted(listed, key=share_on_disk, reverse=True)


@once
def installed() -> Installed:
    """Return every package on the path of the interpreter being described."""
    copies = list(_copies_on_path())
    result = Installed({}, {})
    outcomes = try_each(most_of(current().deadline, LEAST_TIME), lambda copy: Distribution(*copy), copies)
    for (location, name, _, _), found in zip(copies, outcomes, strict=True):
        if isinstance(found, Exception):
            guess = name.rpartition(".")[0].partition("-")[0]  # As in `name-1.0.dist-info`.
            result.broken[canonicalize_name(guess or name)] = f"{location / name}: {describe(found)}"
        else:
            result.copies.setdefault(canonicalize_name(found.headers.name), []).append(found)
    for package in result.copies.values():
        if len(package) > 1 and package[0].location == package[1].location:
            _put_winner_first(package)
    return result

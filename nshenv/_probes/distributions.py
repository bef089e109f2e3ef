"""Finding the installed packages on an interpreter's path, without importing anything."""

import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from .._system.errors import NshenvError, describe
from .._system.files import MIB, READ_FLAGS, read_start, read_text
from . import metadata
from .interpreter import interpreter, is_site_folder
from .metadata import Headers, Origin

_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_CONDA_BUILD_PATH = re.compile(r"/(conda-bld|feedstock_root|croot|rattler-build_[^/]*)/")

Reader = Callable[[str], bytes | None]
"""Gives the start of a file in a package's metadata folder; for "", of the entry itself."""


@dataclass
class Distribution:
    """One installed copy of a package."""

    location: Path
    headers: Headers
    installer: str | None
    direct_url: bytes | None
    is_develop: bool
    """Installed by `setup.py develop`, which leaves no direct_url.json."""

    @property
    def version(self) -> str:
        return self.headers.version

    @cached_property
    def origin(self) -> Origin:
        if self.is_develop:
            return Origin((_project_folder(self.location) or self.location).as_uri(), editable=True)
        if self.direct_url is None:
            return Origin()
        origin = metadata.parse_direct_url(self.direct_url)
        url = origin.url or ""
        built_by_conda = self.installer == "conda" or _CONDA_BUILD_PATH.search(url)
        return Origin() if url.startswith("file:") and built_by_conda and not origin.editable else origin

    def editable_folder(self) -> Path | None:
        try:
            origin = self.origin
        except NshenvError:
            return None  # Reported under the package's own fields.
        folder = local_path(origin.url) if origin.editable else None
        return folder and folder / str(origin.subdirectory or "")


@dataclass
class Installed:
    """Keyed by normalised name."""

    copies: dict[str, list[Distribution]] = field(default_factory=dict)
    """In the order in which Python would find them."""
    broken: dict[str, str] = field(default_factory=dict)
    """Why a copy could not be read."""


def local_path(url: str | None) -> Path | None:
    """The path that a `file:` URL names."""
    if not url or not url.startswith("file:"):
        return None
    from urllib.parse import unquote

    path = unquote(re.sub(r"^file:(//[^/]*)?", "", url), errors="surrogateescape")
    return Path(path[1:] if os.name == "nt" and path[2:3] == ":" else path)


def is_project(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in _PROJECT_FILES)


def _project_folder(location: Path) -> Path | None:
    """The source project that a path entry is, or is the `src` folder of."""
    folders = (location, location.parent) if location.name in ("src", "lib", "python") else (location,)
    return next(filter(is_project, folders), None)


def _read_headers(path: str) -> bytes | None:
    """Stops at the description, which is most of a METADATA file."""
    try:
        descriptor = os.open(path, READ_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data = b""
        while chunk := os.read(descriptor, max(len(data), 4096)):
            data += chunk
            if metadata.end_of_headers(data) >= 0 or len(data) > 4 * MIB:
                break
        return data
    finally:
        os.close(descriptor)


def _is_metadata(name: str) -> bool:
    # pip parks a package under a leading `~` while it replaces it, and leaves that behind if interrupted.
    return name.endswith((".dist-info", ".egg-info", "EGG-INFO")) and not name.startswith(("~", "."))


def _folder_reader(folder: str) -> Reader:
    def read(name: str) -> bytes | None:
        if not name:
            return _read_headers(folder) if os.path.isfile(folder) else None
        path = f"{folder}{os.sep}{name}"
        return _read_headers(path) if name in ("METADATA", "PKG-INFO") else read_start(path)

    return read


def _zip_reader(archive: zipfile.ZipFile, folder: str) -> Reader:
    def read(name: str) -> bytes | None:
        try:
            with archive.open(f"{folder}/{name}" if name else folder) as file:
                return file.read(4 * MIB)
        except KeyError:
            return None

    return read


def _names_in(entry: str) -> list[str]:
    try:
        return os.listdir(entry)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []  # A zip, or a folder that Python cannot import from either.


def _develop_folders(listings: dict[str, list[str]]) -> Iterator[str]:
    """Where the egg-links point. PYTHONPATH may put such a folder before the one that holds its link."""
    for entry, names in listings.items():
        for name in names:
            if name.endswith(".egg-link") and (link := read_text(os.path.join(entry, name))):
                yield os.path.realpath(os.path.join(entry, link.splitlines()[0]))


def _metadata_folders(entry: str, names: list[str]) -> Iterator[tuple[str, Reader]]:
    if not names and os.path.isfile(entry) and zipfile.is_zipfile(entry):
        with zipfile.ZipFile(entry) as archive:
            tops = {name.partition("/")[0] for name in archive.namelist()}
            yield from ((top, _zip_reader(archive, top)) for top in sorted(filter(_is_metadata, tops)))
    # Within a folder, a dist-info comes before an egg-info that an older installer left.
    for name in sorted(filter(_is_metadata, names), key=lambda name: (name[-9:] != "dist-info", name)):
        yield name, _folder_reader(f"{entry}{os.sep}{name}")


def _read_distribution(location: Path, name: str, read: Reader, is_develop: bool) -> Distribution:
    is_egg = not name.endswith(".dist-info")
    if not (data := (read("PKG-INFO") or read("")) if is_egg else read("METADATA")):
        raise NshenvError(f"its {'PKG-INFO' if is_egg else 'METADATA'} is missing or empty")
    headers = metadata.parse_headers(data)
    if is_egg and not headers.requires:
        headers.requires.extend(metadata.parse_egg_requirements(read("requires.txt") or b""))
    installer = metadata.decode(read("INSTALLER") or b"").strip()[:100] or None
    return Distribution(location, headers, installer, read("direct_url.json"), is_develop and is_egg)


def installed() -> Installed:
    """Every package on the path of the interpreter being described."""
    listings = {entry: _names_in(entry) for entry in interpreter().installed_path}
    result, seen, develop = Installed(), set(), set(_develop_folders(listings))
    for entry, names in listings.items():
        if (real := os.path.realpath(entry)) in seen:
            continue
        seen.add(real)
        location = Path(os.path.abspath(entry))
        for name, read in _metadata_folders(entry, names):
            # Building a project leaves an egg-info in its source tree, which is not an installation.
            is_leftover = name.endswith(".egg-info") and real not in develop and not is_site_folder(entry)
            if is_leftover and _project_folder(location):
                continue
            try:
                found = _read_distribution(location, name, read, real in develop)
            except (NshenvError, OSError, zipfile.BadZipFile) as error:
                guess = canonicalize_name(name.rpartition(".")[0].partition("-")[0] or name)
                result.broken[guess] = f"{location / name}: {describe(error)}"
            else:
                result.copies.setdefault(canonicalize_name(found.headers.name), []).append(found)
    return result

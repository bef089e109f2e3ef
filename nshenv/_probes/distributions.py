"""Finding the installed packages on an interpreter's path, without importing anything."""

import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from packaging.utils import canonicalize_name

from .._model.capture import current
from .._system import time_limit
from .._system.errors import NshenvError, describe
from .._system.files import MIB, READ_FLAGS, read_start, read_text
from .._system.folders import PROJECT_FILES, is_site_folder
from . import metadata
from .interpreter import interpreter
from .metadata import DirectURL, Headers, ListedFile

_SOURCE_FOLDERS = ("src", "lib", "python")
_CONDA_BUILD_PATH = re.compile(r"/(conda-bld|feedstock_root|croot|rattler-build_[^/]*)/")
_FIRST_READ_SIZE = 4096
_MAX_METADATA_SIZE = 4 * MIB
_MAX_INSTALLER_LENGTH = 100
_MOST_STALLS = 2
_FILES_TO_TELL_THE_WINNER = 50
# Just below the whole, so that a copy with no RECORD wins only if some of the other's files are not there.
_SHARE_WITHOUT_RECORD = 0.99

_MetadataReader = Callable[[str], bytes | None]
"""Gives the start of a file in a package's metadata folder; for "", of the entry itself."""


@dataclass
class Distribution:
    """One installed copy of a package."""

    location: Path
    """The entry of the interpreter's path in which it was found."""
    headers: Headers
    installer: str | None
    direct_url: bytes | None
    is_develop: bool
    """Installed by `setup.py develop`, which leaves no direct_url.json."""
    metadata_folder: str

    @property
    def version(self) -> str:
        return self.headers.version

    @cached_property
    def origin(self) -> DirectURL:
        """Where this copy was installed from; empty for one from an index or a conda channel."""
        if self.is_develop:
            project = _project_folder(self.location) or self.location
            return DirectURL(project.as_uri(), editable=True)
        if self.direct_url is None:
            return DirectURL()
        origin = metadata.parse_direct_url(self.direct_url)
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
        if folder is None:
            return None
        return folder / str(origin.subdirectory or "")


@dataclass
class Installed:
    """The packages on an interpreter's path, keyed by normalised name."""

    copies: dict[str, list[Distribution]] = field(default_factory=dict)
    """Each package's copies, in the order in which Python would find them."""
    broken: dict[str, str] = field(default_factory=dict)
    """Why a copy could not be read."""


def local_path(url: str | None) -> Path | None:
    """Return the path that a `file:` URL names; None for any other URL."""
    if not url or not url.startswith("file:"):
        return None
    from urllib.parse import unquote

    return Path(unquote(re.sub(r"^file:(//[^/]*)?", "", url), errors="surrogateescape"))


def is_project(folder: Path) -> bool:
    """Return whether a folder is the top of a Python project's source."""
    return any(os.path.isfile(folder / name) for name in PROJECT_FILES)


def _project_folder(location: Path) -> Path | None:
    """Return the source project that a path entry is, or is the `src` folder of; None if neither."""
    folders = (location, location.parent) if location.name in _SOURCE_FOLDERS else (location,)
    return next(filter(is_project, folders), None)


def _read_headers(path: str) -> bytes | None:
    """Return enough of a metadata file to hold its headers; None if there is no such file.

    Reading stops at the description, which is most of a METADATA file.
    """
    try:
        descriptor = os.open(path, READ_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data = b""
        while chunk := os.read(descriptor, max(len(data), _FIRST_READ_SIZE)):
            data += chunk
            if metadata.end_of_headers(data) >= 0 or len(data) > _MAX_METADATA_SIZE:
                break
        return data
    finally:
        os.close(descriptor)


def _is_metadata_name(name: str) -> bool:
    # pip parks a package under a leading `~` while it replaces it, and leaves that behind if interrupted.
    return name.endswith((".dist-info", ".egg-info", "EGG-INFO")) and not name.startswith(("~", "."))


def _folder_reader(folder: str) -> _MetadataReader:
    """Return a reader for a metadata folder on disk. An egg-info may be a single file instead."""

    def read(name: str) -> bytes | None:
        if not name:
            return _read_headers(folder) if os.path.isfile(folder) else None
        path = f"{folder}{os.sep}{name}"
        return _read_headers(path) if name in ("METADATA", "PKG-INFO") else read_start(path)

    return read


def _zip_reader(archive: str, folder: str) -> _MetadataReader:
    """Return a reader for a metadata folder in a zip."""

    def read(name: str) -> bytes | None:
        try:
            with (
                zipfile.ZipFile(archive) as opened,
                opened.open(f"{folder}/{name}" if name else folder) as file,
            ):
                return file.read(_MAX_METADATA_SIZE)
        except KeyError:
            return None

    return read


def _names_in(entry: str) -> list[str]:
    try:
        return os.listdir(entry)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []  # A zip, or a folder that Python cannot import from either.


def _develop_folders(listings: dict[str, list[str]]) -> Iterator[str]:
    """Yield the folders that the egg-links point to, given the names in each path entry.

    They are gathered first, as PYTHONPATH may put such a folder before the one that holds its link.
    """
    for entry, names in listings.items():
        for name in names:
            if not name.endswith(".egg-link"):
                continue
            link = read_text(os.path.join(entry, name))
            if link:
                yield os.path.realpath(os.path.join(entry, link.splitlines()[0]))


def _metadata_folders(entry: str, names: list[str]) -> Iterator[tuple[str, _MetadataReader]]:
    """Yield the name and a reader of each metadata folder in a path entry, which may be a zip."""
    if not names and os.path.isfile(entry) and zipfile.is_zipfile(entry):
        with zipfile.ZipFile(entry) as archive:
            tops = {name.partition("/")[0] for name in archive.namelist()}
        yield from ((top, _zip_reader(entry, top)) for top in sorted(filter(_is_metadata_name, tops)))
    # Within a folder, a dist-info comes before an egg-info that an older installer left.
    metadata_names = filter(_is_metadata_name, names)
    for name in sorted(metadata_names, key=lambda name: (not name.endswith(".dist-info"), name)):
        yield name, _folder_reader(f"{entry}{os.sep}{name}")


def _read_distribution(location: Path, name: str, read: _MetadataReader, is_develop: bool) -> Distribution:
    """Return the package that the metadata folder `name` describes."""
    is_egg = not name.endswith(".dist-info")
    headers_file = "PKG-INFO" if is_egg else "METADATA"
    data = read(headers_file)
    if is_egg and not data:
        data = read("")  # The egg-info may itself be the file.
    if not data:
        raise NshenvError(f"its {headers_file} is missing or empty")
    headers = metadata.parse_headers(data)
    if is_egg and not headers.requires:
        headers.requires.extend(metadata.parse_egg_requirements(read("requires.txt") or b""))
    installer = metadata.decode(read("INSTALLER") or b"").strip()
    return Distribution(
        location=location,
        headers=headers,
        installer=installer[:_MAX_INSTALLER_LENGTH] or None,
        direct_url=read("direct_url.json"),
        is_develop=is_develop and is_egg,
        metadata_folder=f"{location}{os.sep}{name}",
    )


def _guess_package_name(folder_name: str) -> str:
    """Return the normalised name of a package from that of its folder, such as `name-1.0.dist-info`."""
    stem = folder_name.rpartition(".")[0]
    return canonicalize_name(stem.partition("-")[0] or folder_name)


def _copies_on_path() -> Iterator[tuple[Path, str, _MetadataReader, bool]]:
    """Yield the arguments of `_read_distribution` for each metadata folder, in the order of the path."""
    listings = {entry: _names_in(entry) for entry in interpreter().installed_path}
    develop_folders = set(_develop_folders(listings))
    seen: set[str] = set()
    for entry, names in listings.items():
        real_path = os.path.realpath(entry) if names or os.path.isfile(entry) else None
        if real_path is None or real_path in seen:
            continue
        seen.add(real_path)
        is_develop = real_path in develop_folders
        location = Path(os.path.abspath(entry))
        for name, read in _metadata_folders(entry, names):
            # Building a project leaves an egg-info in its source tree, which is not an installation.
            may_be_leftover = name.endswith(".egg-info") and not is_develop and not is_site_folder(entry)
            if not (may_be_leftover and _project_folder(location)):
                yield location, name, read, is_develop


def _distribution_or_error(
    location: Path, name: str, read: _MetadataReader, is_develop: bool
) -> Distribution | Exception:
    try:
        return _read_distribution(location, name, read, is_develop)
    except (NshenvError, OSError, zipfile.BadZipFile) as error:
        return error


def _listed_files(copy: Distribution) -> set[ListedFile]:
    """Return the files in a copy's RECORD; none if it has no RECORD that can be read."""
    try:
        return set(metadata.parsed(metadata.lines_of(copy.metadata_folder) or ()))
    except OSError:
        return set()


def _put_winner_first(copies: list[Distribution]) -> None:
    """Reorder the copies that were installed over each other in one folder, by whose files are on disk."""
    rivals = [copy for copy in copies if copy.location == copies[0].location]
    listed = [_listed_files(copy) for copy in rivals]

    def share_on_disk(index: int) -> float:
        # Files that only the loser had stay behind, so those with a rival of the same path tell most.
        others = {file for number, files in enumerate(listed) if number != index for file in files}
        own = [file for file in listed[index] - others if file.path.endswith(".py")]
        contested = {file.path for file in others}
        own.sort(key=lambda file: (file.path not in contested, file.path))
        telling = own[:_FILES_TO_TELL_THE_WINNER]
        if not telling:
            return _SHARE_WITHOUT_RECORD
        return sum(file.is_on_disk(copies[0].location) for file in telling) / len(telling)

    order = sorted(range(len(rivals)), key=share_on_disk, reverse=True)
    copies[: len(rivals)] = [rivals[index] for index in order]


def installed() -> Installed:
    """Return every package on the path of the interpreter being described."""
    copies = list(_copies_on_path())
    result = Installed()
    deadline = max(time_limit.most_of(current().deadline), time_limit.deadline_in(time_limit.LEAST_TIME))

    def read_in_time(copy: tuple[Path, str, _MetadataReader, bool]) -> Distribution | Exception:
        if not time_limit.remaining(deadline):
            return NshenvError("it was not read within the time limit")
        return _distribution_or_error(*copy)

    outcomes = time_limit.each(deadline, [partial(read_in_time, copy) for copy in copies], _MOST_STALLS)
    for (location, name, _, _), found in zip(copies, outcomes, strict=True):
        if isinstance(found, Exception):
            result.broken[_guess_package_name(name)] = f"{location / name}: {describe(found)}"
        else:
            result.copies.setdefault(canonicalize_name(found.headers.name), []).append(found)
    for package in result.copies.values():
        if len(package) > 1 and package[0].location == package[1].location:
            _put_winner_first(package)
    return result

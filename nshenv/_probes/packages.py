"""The values of a record's `python_packages`: each package, its build, and whether its files are that build's."""

import contextlib
import functools
import hashlib
import itertools
import operator
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from .._model.capture import current, shared
from .._regex import regex
from .._system.errors import NshenvError
from . import metadata, once
from .git import checkout_of_editable, editable_checkout, start_reading
from .inputs import editable_source_sha256
from .metadata import Distribution, ListedFile, installed

# Careless wheels put these beside their package. Which copy survives is chance, and nobody imports them.
_STRAY_FOLDERS = (b"tests/", b"test/", b"docs/", b"doc/", b"examples/", b"benchmarks/", b"scripts/")
_COMPILED_FILES_HASH = regex(rb"\.so[0-9.]*,.*")
_CODE_FILE = regex(r"\.(py|pyd|so[0-9.]*)$")
_FILES_TO_TELL_THE_WINNER = 3


def _lines_of(copy: Distribution) -> list[bytes] | None:
    return shared(metadata.lines_of, copy.metadata_folder)


def _build(copy: Distribution) -> str | None:
    """Return the digest of a package's RECORD. An editable install's only points to the code, and so is no build."""
    lines = None if copy.editable_folder() else _lines_of(copy)
    return None if lines is None else metadata.digest_of(lines)


def _code_build(copy: Distribution) -> str | None:
    """As `_build`, without what a compiler or a build's back end writes."""
    lines = None if copy.editable_folder() else _lines_of(copy)
    if lines is None:
        return None
    digest = hashlib.sha256()
    for top in metadata.top_names(lines):
        text = b"" if top.endswith(b"-info/") else b"\n".join(metadata.starting_with(lines, top))
        digest.update(_COMPILED_FILES_HASH.sub(b"", text))
    return digest.hexdigest()


def _disputed(first: list[bytes], second: list[bytes]) -> list[tuple[ListedFile, ListedFile]]:
    """Return the code that two lists both have, with different contents, the smallest first."""
    theirs = {file.path: file for file in metadata.parsed(second)}
    disputed = []
    for file in metadata.parsed(first):
        if _CODE_FILE.search(file.path) and theirs.get(file.path, file).hash != file.hash:
            disputed.append((file, theirs[file.path]))
    return sorted(disputed, key=lambda pair: pair[0].size + pair[1].size)


@once
def _overwriters() -> dict[Distribution, set[str]]:
    """Return, for each package that another was installed over, those others. The files on disk say who won."""
    owners: dict[tuple[Path, bytes], list[Distribution]] = {}
    for name in sorted(installed().copies):
        copy = installed().copies[name][0]
        with contextlib.suppress(OSError):  # Reported under that package's `build`.
            for top in metadata.top_names(_lines_of(copy) or []):
                owners.setdefault((copy.location, top), []).append(copy)
    found: dict[Distribution, set[str]] = {}
    for (site, top), copies in owners.items():
        if len(copies) == 1 or top in _STRAY_FOLDERS:
            continue
        lines = {copy: metadata.starting_with(_lines_of(copy) or [], top) for copy in copies}
        paths = {copy: {line.partition(b",")[0] for line in lines[copy]} for copy in copies}
        for first, second in itertools.combinations(copies, 2):
            if paths[first].isdisjoint(paths[second]):
                continue
            for of_first, of_second in _disputed(lines[first], lines[second])[:_FILES_TO_TELL_THE_WINNER]:
                winner = metadata.the_one_on_disk([of_first, of_second], site)
                if winner is of_first:
                    found.setdefault(second, set()).add(canonicalize_name(first.headers.name))
                elif winner is of_second:
                    found.setdefault(first, set()).add(canonicalize_name(second.headers.name))
    return found


def edited_files(name: str) -> list[str] | None:
    """Return a package's files that are gone or not what its RECORD says; None if it has no RECORD.

    A file that another installed package also lists, and that is that package's, is not edited.
    """
    copy = installed().copies[name][0]
    lines = _lines_of(copy)
    if lines is None:
        return None
    firsts = (copies[0] for copies in installed().copies.values())
    neighbours = [other for other in firsts if other is not copy and other.location == copy.location]
    edited = []
    for file in metadata.parsed(lines):
        # conda rewrites the paths within libraries as it installs them.
        if (copy.installer == "conda" and not file.path.endswith(".py")) or file.is_on_disk(copy.location):
            continue
        start = f"{file.path},".encode(errors="surrogateescape")
        rivals = (metadata.starting_with(_lines_of(other) or [], start) for other in neighbours)
        if not any(rival.is_on_disk(copy.location) for rival in metadata.parsed(itertools.chain(*rivals))):
            edited.append(file.path)
    return edited


_BUILD_READERS = {
    "build": _build,
    "code_build": _code_build,
    "overwritten_by": lambda copy: sorted(_overwriters().get(copy, ())) or None,
}
"""What is read only on request, since it takes as long as all the rest."""


@functools.lru_cache(maxsize=4096)
def version_by_value(text: str) -> str:
    """Return a version in one of the spellings that PEP 440 takes for it: `3.7` and `3.7.0.0` are `3.7.0`."""
    try:
        version = Version(text)
    except InvalidVersion:
        return text
    release = [*version.release, 0, 0]
    while len(release) > 3 and release[-1] == 0:
        release.pop()
    epoch = f"{version.epoch}!" if version.epoch else ""
    return epoch + ".".join(map(str, release)) + str(version).removeprefix(version.base_version)


def _values_of(copies: list[Distribution], with_builds: bool) -> dict[str, Any]:
    """Describe the copy of a package that Python would import."""
    state = current()
    first, *others = copies
    values: dict[str, Any] = {
        **first.headers._asdict(),
        "path": first.location,
        "installer": first.installer,
        "editable": False,
        "shadowed": [f"{other.version} in {other.location}" for other in others] or None,
    }
    if first.has_origin:
        for field in metadata.DirectURL._fields:
            reader = operator.attrgetter(f"origin.{field}")
            values[field] = state.read(field, functools.partial(reader, first))
    folder = first.editable_folder()
    if folder:
        values["git"] = state.read("git", lambda: checkout_of_editable(folder))
        if values["git"] is None and not state.is_unknown("git") and folder.is_dir():
            digest = functools.partial(editable_source_sha256, folder, state.run_dirs.values())
            values["source_sha256"] = state.read("source_sha256", digest)
    if with_builds:
        for field, read in _BUILD_READERS.items():
            values[field] = state.read(field, functools.partial(read, first))
    return values


def installed_packages(with_builds: bool = False) -> dict[str, dict[str, Any]]:
    state = current()
    found = installed()
    if not with_builds:
        state.not_recorded += [f"python_packages.*.{field}" for field in _BUILD_READERS]
    for name, reason in found.broken.items():
        state.fail(f"{name}.shadowed" if name in found.copies else name, NshenvError(reason))
    for copies in found.copies.values():
        folder = copies[0].editable_folder()
        if folder:
            start_reading(functools.partial(editable_checkout, folder))
    packages = {}
    for name, copies in sorted(found.copies.items()):
        values = state.read(name, functools.partial(_values_of, copies, with_builds))
        if values is not None:
            packages[name] = values
    return packages

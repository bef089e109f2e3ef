"""The values of a record's `python_packages`: each package, its build, and whether its files are that build's."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from .._model.capture import current, shared
from .._system.errors import NshenvError
from . import metadata
from .checkout import editable_checkout
from .digests import editable_source_sha256
from .distributions import Distribution, installed
from .git import checkout_of_editable, start_reading
from .metadata import ListedFile

# Careless wheels put these beside their package. Which copy survives is chance, and nobody imports them.
_STRAY_FOLDERS = (b"tests/", b"test/", b"docs/", b"doc/", b"examples/", b"benchmarks/", b"scripts/")
_COMPILED_FILES_HASH = re.compile(rb"\.so[0-9.]*,.*")
_CODE_SUFFIXES = (".py", ".so", ".pyd")
_FILES_TO_TELL_THE_WINNER = 3


def lines_of(name: str) -> list[bytes] | None:
    """Return the RECORD of the copy of a package that Python would import."""
    return shared(metadata.lines_of, shared(installed).copies[name][0].metadata_folder)


def _lines_of_build(name: str) -> list[bytes] | None:
    """As `lines_of`, but None for an editable install, whose RECORD only points to the code."""
    return None if shared(installed).copies[name][0].editable_folder() else lines_of(name)


def build_of(name: str) -> str | None:
    """Return the digest of a package's RECORD; None if it has none, or is editable."""
    lines = _lines_of_build(name)
    return None if lines is None else metadata.digest_of(lines)


def code_build_of(name: str) -> str | None:
    """Return the digest of a package's RECORD without what a compiler or a build's back end writes."""
    lines = _lines_of_build(name)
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
    pairs = ((file, theirs.get(file.path, file)) for file in metadata.parsed(first))
    disputed = [
        pair for pair in pairs if pair[0].hash != pair[1].hash and pair[0].path.endswith(_CODE_SUFFIXES)
    ]
    return sorted(disputed, key=lambda pair: pair[0].size + pair[1].size)


def _packages_sharing_a_top_name() -> Iterator[tuple[Path, bytes, list[str]]]:
    owners: dict[tuple[Path, bytes], list[str]] = {}
    for name, copies in sorted(shared(installed).copies.items()):
        try:
            lines = lines_of(name) or []
        except OSError:
            continue  # Reported under that package's `build`.
        for top in metadata.top_names(lines):
            owners.setdefault((copies[0].location, top), []).append(name)
    return (
        (site, top, names)
        for (site, top), names in owners.items()
        if len(names) > 1 and top not in _STRAY_FOLDERS
    )


def overwriters() -> dict[str, list[str]]:
    """Return, for each package that another was installed over, those others. The files on disk say who won."""
    found: dict[str, set[str]] = {}
    for site, top, names in _packages_sharing_a_top_name():
        lines = {name: metadata.starting_with(lines_of(name) or [], top) for name in names}
        paths = {name: {line.partition(b",")[0] for line in lines[name]} for name in names}
        for first, second in itertools.combinations(names, 2):
            if paths[first].isdisjoint(paths[second]):
                continue
            disputed = _disputed(lines[first], lines[second])
            for of_first, of_second in disputed[:_FILES_TO_TELL_THE_WINNER]:
                if of_first.is_on_disk(site):
                    found.setdefault(second, set()).add(first)
                elif of_second.is_on_disk(site):
                    found.setdefault(first, set()).add(second)
    return {name: sorted(winners) for name, winners in found.items()}


def edited_files(name: str) -> list[str] | None:
    """Return a package's files that are gone or not what its RECORD says; None if it has no RECORD.

    A file that another installed package also lists, and that is that package's, is not edited.
    """
    packages, lines = shared(installed).copies, lines_of(name)
    if lines is None:
        return None
    copy = packages[name][0]
    # conda rewrites the paths within libraries as it installs them.
    listed = (
        file for file in metadata.parsed(lines) if copy.installer != "conda" or file.path.endswith(".py")
    )

    def is_of_another(path: str) -> bool:
        start = f"{path},".encode(errors="surrogateescape")
        neighbours = (
            other for other in packages if other != name and packages[other][0].location == copy.location
        )
        rivals = (metadata.starting_with(lines_of(other) or [], start) for other in neighbours)
        return any(file.is_on_disk(copy.location) for lines in rivals for file in metadata.parsed(lines))

    return [
        file.path for file in listed if not file.is_on_disk(copy.location) and not is_of_another(file.path)
    ]


_BUILD_READERS = {
    "build": build_of,
    "code_build": code_build_of,
    "overwritten_by": lambda name: shared(overwriters).get(name),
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


def _values_of(name: str, copies: list[Distribution], with_builds: bool) -> dict[str, Any]:
    """Describe the copy of a package that Python would import."""
    state = current()
    first, *others = copies
    values: dict[str, Any] = {
        **vars(first.headers),
        "path": first.location,
        "installer": first.installer,
        "editable": False,
        "shadowed": [f"{other.version} in {other.location}" for other in others] or None,
    }
    if first.direct_url is not None or first.is_develop:
        for field in ("url", "commit", "subdirectory", "editable"):
            values[field] = state.read(field, functools.partial(_origin_field, first, field))
    folder = first.editable_folder()
    if folder:
        values["git"] = state.read("git", lambda: checkout_of_editable(folder))
        if values["git"] is None and not state.is_unknown("git") and folder.is_dir():
            outputs = state.run_dirs.values()
            values["source_sha256"] = state.read(
                "source_sha256", lambda: editable_source_sha256(folder, outputs)
            )
    if with_builds:
        for field, reader in _BUILD_READERS.items():
            values[field] = state.read(field, functools.partial(reader, name))
    return values


def _origin_field(copy: Distribution, field: str) -> Any:
    return getattr(copy.origin, field)


def installed_packages(with_builds: bool = False) -> dict[str, dict[str, Any]]:
    """Return the values of every package, by its normalised name."""
    state = current()
    found = shared(installed)
    if not with_builds:
        state.not_recorded += [f"python_packages.*.{field}" for field in _BUILD_READERS]
    for name, reason in found.broken.items():
        state.fail(f"{name}.shadowed" if name in found.copies else name, NshenvError(reason))
    for copies in found.copies.values():
        folder = copies[0].editable_folder()
        if folder:
            start_reading(editable_checkout, folder)
    packages = {}
    for name, copies in sorted(found.copies.items()):
        values = state.read(name, functools.partial(_values_of, name, copies, with_builds))
        if values is not None:
            packages[name] = values
    return packages

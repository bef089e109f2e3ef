"""Which build of each package is installed, and whether its files are still that build's."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from .._model.capture import shared
from . import record_files
from .distributions import installed
from .record_files import ListedFile

# Careless wheels put these beside their package. Which copy survives is chance, and nobody imports them.
_STRAY_FOLDERS = (b"tests/", b"test/", b"docs/", b"doc/", b"examples/", b"benchmarks/", b"scripts/")
_COMPILED_FILES_HASH = re.compile(rb"\.so[0-9.]*,.*")
_CODE_SUFFIXES = (".py", ".so", ".pyd")
_FILES_TO_TELL_THE_WINNER = 3


def lines_of(name: str) -> list[bytes] | None:
    """Return the RECORD of the copy of a package that Python would import."""
    return shared(record_files.lines_of, shared(installed).copies[name][0].metadata_folder)


def _lines_of_build(name: str) -> list[bytes] | None:
    """As `lines_of`, but None for an editable install, whose RECORD only points to the code."""
    return None if shared(installed).copies[name][0].editable_folder() else lines_of(name)


def build_of(name: str) -> str | None:
    """Return the digest of a package's RECORD; None if it has none, or is editable."""
    lines = _lines_of_build(name)
    return None if lines is None else record_files.digest_of(lines)


def code_build_of(name: str) -> str | None:
    """Return the digest of a package's RECORD without what a compiler or a build's back end writes."""
    lines = _lines_of_build(name)
    if lines is None:
        return None
    digest = hashlib.sha256()
    for top in record_files.top_names(lines):
        text = b"" if top.endswith(b"-info/") else b"\n".join(record_files.starting_with(lines, top))
        digest.update(_COMPILED_FILES_HASH.sub(b"", text))
    return digest.hexdigest()


def _disputed(first: list[bytes], second: list[bytes]) -> list[tuple[ListedFile, ListedFile]]:
    """Return the code that two lists both have, with different contents, the smallest first."""
    theirs = {file.path: file for file in record_files.parsed(second)}
    pairs = ((file, theirs.get(file.path, file)) for file in record_files.parsed(first))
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
        for top in record_files.top_names(lines):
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
        lines = {name: record_files.starting_with(lines_of(name) or [], top) for name in names}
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
        file for file in record_files.parsed(lines) if copy.installer != "conda" or file.path.endswith(".py")
    )

    def is_of_another(path: str) -> bool:
        start = f"{path},".encode(errors="surrogateescape")
        neighbours = (
            other for other in packages if other != name and packages[other][0].location == copy.location
        )
        rivals = (record_files.starting_with(lines_of(other) or [], start) for other in neighbours)
        return any(file.is_on_disk(copy.location) for lines in rivals for file in record_files.parsed(lines))

    return [
        file.path for file in listed if not file.is_on_disk(copy.location) and not is_of_another(file.path)
    ]

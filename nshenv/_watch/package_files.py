"""Which packages a run's files belong to, and which of those files were edited."""

import os

from packaging.utils import canonicalize_name

from .._probes import record_files
from .._probes.digests import sha256_of
from .._probes.record_files import ListedFile
from .._system.files import MIB, read_text
from .logs import Sighting

# Python loads these for every process of an environment, whatever it runs.
_START_UP_FILES = ("_distutils_hack/", "_virtualenv.py", "__editable__")
_LARGEST_HASHED = 2 * MIB
"""A larger library is checked by its size alone."""


class _Site:
    """The RECORDs in one folder of packages."""

    def __init__(self, folder: str) -> None:
        self.by_top_name: dict[bytes, list[tuple[str, list[bytes]]]] = {}
        self.by_conda: set[str] = set()
        for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            lines = record_files.lines_of(f"{folder}/{entry}") if entry.endswith(".dist-info") else None
            if lines:
                name = canonicalize_name(entry.partition("-")[0])
                if read_text(f"{folder}/{entry}/INSTALLER") == "conda":
                    self.by_conda.add(name)
                for top in record_files.top_names(lines):
                    self.by_top_name.setdefault(top, []).append((name, lines))

    def listings_of(self, path: str) -> list[tuple[str, ListedFile]]:
        """Return each package that lists a file, with its line."""
        start = os.fsencode(path) + b","
        top, slash, _ = start.partition(b"/")
        return [
            (name, file)
            for name, lines in self.by_top_name.get(top + slash, ())
            for file in record_files.parsed(record_files.starting_with(lines, start))
        ]


class PackageFiles:
    """The packages that a run used, and their loaded files that are not as installed."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.edited: dict[str, str | None] = {}
        """The digest of each by its path among the packages; None if it changed again before it could be read."""
        self._sites: dict[str, _Site] = {}
        self._seen: set[str] = set()

    def add(self, site: str, path: str, sighting: Sighting, is_code: bool) -> bool:
        """Note a file that was used. Return False for code that no package lists, which is a source like any other."""
        if sighting.path in self._seen or path.startswith(_START_UP_FILES) or "-info/" in path:
            return True
        if site not in self._sites:
            self._sites[site] = _Site(site)
        listings = self._sites[site].listings_of(path)
        if not listings:
            return not is_code
        self._seen.add(sighting.path)
        names = {name for name, _ in listings}
        self.used |= names
        # conda rewrites the paths within libraries as it installs them.
        if names & self._sites[site].by_conda and not path.endswith(".py"):
            return True
        is_hashed = path.endswith(".py") or sighting.size <= _LARGEST_HASHED
        is_as_listed = any(
            file.is_on_disk(site) if is_hashed else file.size in (0, sighting.size) for _, file in listings
        )
        digest = None if is_as_listed or not sighting.is_unchanged() else sha256_of(sighting.path)
        if not sighting.is_unchanged():
            self.edited[path] = None
        elif digest:
            self.edited[path] = digest
        return True

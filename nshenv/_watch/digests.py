"""The digests of the files that a run uses: large ones in a thread, and those of packages against their RECORD."""

import math
import os
import queue
from collections.abc import Callable

from packaging.utils import canonicalize_name

from .._probes import metadata
from .._probes.digests import BUDGET_SECONDS, Budget, Digest
from .._probes.inputs import digest_input
from .._probes.metadata import ListedFile
from .._system.errors import NshenvError, describe
from .._system.files import MIB, read_text, sha256_of
from .._system.time_limit import LEAST_TIME, deadline_in, in_background, remaining
from .classify import FileState

CHANGED_TOO_SOON = "it changed before its digest could be taken"

DigestOrReason = Digest | str
"""A digest, or why there is none."""

_MOST_SECONDS_FOR_ONE = 600.0
# Python loads these for every process of an environment, whatever it runs.
_START_UP_FILES = ("_distutils_hack/", "_virtualenv.py", "__editable__")
_LARGEST_HASHED = 2 * MIB
"""A larger library is checked by its size alone."""


def digest_or_reason(
    path: str, budget: Budget, counts: Callable[[str, os.stat_result], bool] = lambda *_: True
) -> DigestOrReason:
    """Return the digest of a file, or of those files of a folder that count."""
    try:
        return digest_input(path, budget, counts)
    except (OSError, NshenvError) as error:
        return describe(error)


def digest_as_seen(state: FileState, budget: Budget) -> DigestOrReason:
    """Return the digest of a file as it was when it was seen."""
    digest = digest_or_reason(state.path, budget)
    return digest if state.is_unchanged() else CHANGED_TOO_SOON


class Hasher:
    """A thread that works through large files and folders, so that small ones need not wait behind them."""

    def __init__(self, started_ns: int, is_produced: Callable[[FileState], bool]) -> None:
        self._results: dict[str, DigestOrReason] = {}
        self._started_ns = started_ns
        self._is_produced = is_produced
        self._budget = Budget(math.inf)
        self._end = math.inf
        self._waiting: queue.SimpleQueue[FileState | str | None] = queue.SimpleQueue()
        self._unwanted: set[str] = set()
        self._thread = in_background(self._work, or_now=False)

    def add(self, item: FileState | str) -> None:
        """Queue a file as it was seen, or a folder."""
        path = item if isinstance(item, str) else item.path
        if path not in self._results:
            self._results[path] = "it could not be read within the time for hashing"
            self._waiting.put(item)

    def result_for(self, path: str) -> DigestOrReason:
        return self._results.get(path, "its digest was not taken")

    def drop(self, path: str) -> None:
        """Pass over something queued that a larger data set now covers."""
        self._unwanted.add(path)

    def _digest_folder(self, folder: str) -> DigestOrReason:
        has_changed = False

        def counts(path: str, info: os.stat_result) -> bool:
            nonlocal has_changed
            if info.st_mtime_ns < self._started_ns:
                return True
            is_produced = self._is_produced(FileState(path, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
            # A time in the future tells nothing; an archive may have brought it.
            has_changed = has_changed or (not is_produced and info.st_ctime_ns >= self._started_ns)
            return not is_produced

        digest = digest_or_reason(folder, self._budget, counts)
        return CHANGED_TOO_SOON if has_changed else digest

    def _work(self) -> None:
        for item in iter(self._waiting.get, None):
            self._budget.deadline = min(deadline_in(_MOST_SECONDS_FOR_ONE), self._end)
            if isinstance(item, FileState) and item.path not in self._unwanted:
                self._results[item.path] = digest_as_seen(item, self._budget)
            elif isinstance(item, str) and item not in self._unwanted:
                self._results[item] = self._digest_folder(item)

    def stop(self, seconds: float = 0) -> None:
        """Have the thread end within some seconds."""
        self._end = self._budget.deadline = deadline_in(seconds)
        self._waiting.put(None)

    def finish(self) -> float:
        """Give what is left the budget's time, and wait for it. Return when that time ends."""
        self.stop(BUDGET_SECONDS)
        if self._thread:
            self._thread.join(remaining(self._end) + LEAST_TIME)
        return self._end


class _Site:
    """The RECORDs in one folder of packages."""

    def __init__(self, folder: str) -> None:
        self.by_top_name: dict[bytes, list[tuple[str, list[bytes]]]] = {}
        self.by_conda: set[str] = set()
        if not os.path.isdir(folder):
            return
        for entry in sorted(os.listdir(folder)):
            if entry.endswith(".dist-info"):
                self._add(canonicalize_name(entry.partition("-")[0]), f"{folder}/{entry}")

    def _add(self, name: str, metadata_folder: str) -> None:
        lines = metadata.lines_of(metadata_folder) or []
        if read_text(f"{metadata_folder}/INSTALLER") == "conda":
            self.by_conda.add(name)
        for top in metadata.top_names(lines):
            self.by_top_name.setdefault(top, []).append((name, lines))

    def listings_of(self, path: str) -> list[tuple[str, ListedFile]]:
        """Return each package that lists a file, with its line."""
        start = os.fsencode(path) + b","
        top, slash, _ = start.partition(b"/")
        return [
            (name, file)
            for name, lines in self.by_top_name.get(top + slash, ())
            for file in metadata.parsed(metadata.starting_with(lines, start))
        ]


class PackageFiles:
    """The packages that a run used, and their loaded files that are not as installed."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.edited: dict[str, DigestOrReason] = {}
        """By path among the packages."""
        self._sites: dict[str, _Site] = {}
        self._seen: set[str] = set()

    def add(self, site: str, path: str, state: FileState, is_code: bool) -> bool:
        """Note a file that was used. Return False for code that no package lists, which is a source like any other."""
        if state.path in self._seen or path.startswith(_START_UP_FILES) or "-info/" in path:
            return True
        if site not in self._sites:
            self._sites[site] = _Site(site)
        listings = self._sites[site].listings_of(path)
        if not listings:
            return not is_code
        self._seen.add(state.path)
        names = {name for name, _ in listings}
        self.used |= names
        # conda rewrites the paths within libraries as it installs them.
        if names & self._sites[site].by_conda and not path.endswith(".py"):
            return True
        if path.endswith(".py") or state.size <= _LARGEST_HASHED:
            is_as_listed = any(listed.is_on_disk(site) for _, listed in listings)
        else:
            is_as_listed = any(listed.size in (0, state.size) for _, listed in listings)
        if not is_as_listed and state.is_unchanged():
            self.edited[path] = Digest("file", sha256=sha256_of(state.path))
        if not state.is_unchanged():
            self.edited[path] = CHANGED_TOO_SOON
        return True

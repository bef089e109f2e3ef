"""What a run has used so far, gathered from the entries of its logs, and the digests of it."""

import hashlib
import math
import os
import queue
import re
from collections import deque
from collections.abc import Callable

from packaging.utils import canonicalize_name

from .._code.code_rule import is_named_like_secret
from .._probes import metadata
from .._probes.inputs import (
    SMALL_FILE,
    Budget,
    Digest,
    add_hub_entry,
    digest_input,
    files_of_suffix,
    hub_entry,
    suffix_of,
)
from .._system.errors import NshenvError, describe
from .._system.files import MIB, read_bytes, read_text, sha256_of
from .._system.time_limit import LEAST_TIME, deadline_in, in_background, keep_alive
from . import classify
from .classify import MANY_FILES, PACKAGE_FILE, Place, Places, Used, Writes, ancestors
from .processes import is_launcher

DigestOrReason = Digest | str
"""A digest, or why there is none."""

FOUND_OPEN = "glimpse"
"""What a record's `found_by` says of a file that a process had open or mapped when the watch looked."""

_CERTAINTY = (FOUND_OPEN, "argument", "open", "declaration")
"""The ways in which a file is found, from the least sure to be an input."""
_CHANGED_TOO_SOON = "it changed before its digest could be taken"
_MOST_FILES = 20_000
_ROLL_UP_EVERY = 2000
_MOST_SECONDS_FOR_ONE = 600.0
_LARGEST_HASHED_AT_ONCE = 16 * MIB
_LARGEST_OF_A_PACKAGE = 2 * MIB
"""A larger library of a package is checked by its size alone."""
_LIBRARY = re.compile(r"\.(so(\.[0-9.]+)?|dylib)$")
_COMPILED_MODULE = re.compile(r"\.(cpython-[^/]*|abi3)\.so$")
# Python loads these for every process of an environment, whatever it runs.
_START_UP_FILES = ("_distutils_hack/", "_virtualenv.py", "__editable__")

# What the text of a script tells of a run, and no audit event does.
_PYTHON_OR_CONFIG = (".py", ".yaml", ".yml")
_SHELL_OR_MAKE = (".sh", ".bash", ".sbatch", "Makefile", "makefile")
_ASKS_FOR_VARIABLES = re.compile(rb"environ|getenv|expandvars")
_NAMED_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["'](\w+)["']|oc\.env:(\w+)""")
_CAPITALS = re.compile(rb"""["']([A-Z][A-Z0-9_]*)["']|\$\{?([A-Z][A-Z0-9_]*)""")
_SOURCED = re.compile(
    rb"""(?m)(?:^|[;&]\s*|^\s+)(?:source|\.|include|(?:ba)?sh) +["']?([\w./-]+)["']?\s*(?:$|[;&#\s])"""
)
_REPLACED_PATH = re.compile(rb"(?m)^[^#\n]*\bPYTHONPATH=(?!\S*PYTHONPATH)")
_READS_STANDARD_INPUT = re.compile(rb"sys\.stdin\b(?!\.isatty|\.fileno)|\bfileinput\b|(?<![\w.])input\(")


def digest_or_reason(
    path: str, budget: Budget, counts: Callable[[str, os.stat_result], bool] = lambda *_: True
) -> DigestOrReason:
    """Return the digest of a file, or of those files of a folder that count."""
    try:
        return digest_input(path, budget, counts)
    except (OSError, NshenvError) as error:
        return describe(error)


class Hasher:
    """A thread that works through large files and folders, so that small ones need not wait behind them."""

    def __init__(self, writes: Writes) -> None:
        self.waiting: queue.SimpleQueue[Used | None] = queue.SimpleQueue()
        self._writes = writes
        self._budget = Budget(math.inf)
        self.end = math.inf
        self._thread = in_background(self._work, or_now=False)

    def digest_as_seen(self, used: Used, budget: Budget) -> DigestOrReason:
        """Return the digest of a file as it was when it was seen, or of a folder without what the run produced."""
        has_changed = False

        def counts(path: str, info: os.stat_result) -> bool:
            nonlocal has_changed
            if info.st_mtime_ns < self._writes.started_ns:
                return True
            is_produced = self._writes.produced(Used.of(path, "open", info))
            # A time in the future tells nothing; an archive may have brought it.
            has_changed = has_changed or (not is_produced and info.st_ctime_ns >= self._writes.started_ns)
            return not is_produced

        digest = digest_or_reason(used.path, budget, counts)
        return _CHANGED_TOO_SOON if has_changed or (used.size >= 0 and not used.is_unchanged()) else digest

    def _work(self) -> None:
        for used in iter(self.waiting.get, None):
            self._budget.deadline = min(deadline_in(_MOST_SECONDS_FOR_ONE), self.end)
            if used.needs_digest:
                used.result = self.digest_as_seen(used, self._budget)

    def finish(self, seconds: float) -> None:
        """Give what is left some seconds, and wait for it if there are any."""
        self.end = self._budget.deadline = deadline_in(seconds)
        self.waiting.put(None)
        if self._thread and seconds:
            self._thread.join(seconds + LEAST_TIME)


class PackageFiles:
    """The packages that a run used, and their loaded files that are not as installed."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        self.edited: dict[str, DigestOrReason] = {}
        """By path among the packages."""
        self._records: dict[str, dict[bytes, list[tuple[str, list[bytes]]]]] = {}
        """For each folder of packages and each top name in it, the packages with their RECORDs' lines."""
        self._by_conda: set[tuple[str, str]] = set()
        self._seen: set[str] = set()

    def _read_records(self, site: str) -> None:
        self._records[site] = {}
        for entry in os.listdir(site) if os.path.isdir(site) else ():
            if entry.endswith(".dist-info"):
                name = canonicalize_name(entry.partition("-")[0])
                lines = metadata.lines_of(f"{site}/{entry}") or []
                if read_text(f"{site}/{entry}/INSTALLER") == "conda":
                    self._by_conda.add((site, name))
                for top in metadata.top_names(lines):
                    self._records[site].setdefault(top, []).append((name, lines))

    def add(self, used: Used) -> bool:
        """Note a file among the packages that was used. Return whether it belongs there."""
        match = PACKAGE_FILE.fullmatch(used.path)
        assert match is not None
        site, path = match.groups()
        if used.path in self._seen or path.startswith(_START_UP_FILES) or "-info/" in path:
            return True
        if site not in self._records:
            self._read_records(site)
        start = os.fsencode(path) + b","
        top, slash, _ = start.partition(b"/")
        listings = {}
        for name, lines in self._records[site].get(top + slash, ()):
            for listed in metadata.parsed(metadata.starting_with(lines, start)):
                listings[listed] = name
                self.used.add(name)
        if not listings:
            return False
        self._seen.add(used.path)
        # conda rewrites the paths within libraries as it installs them.
        if not path.endswith(".py") and any((site, name) in self._by_conda for name in listings.values()):
            return True
        if path.endswith(".py") or used.size <= _LARGEST_OF_A_PACKAGE:
            is_as_listed = any(listed.is_on_disk(site) for listed in listings)
        else:
            is_as_listed = any(listed.size in (0, used.size) for listed in listings)
        if not is_as_listed and used.is_unchanged():
            self.edited[path] = Digest("file", sha256=sha256_of(used.path))
        if not used.is_unchanged():
            self.edited[path] = _CHANGED_TOO_SOON
        return True


class Usage:
    """The files that a run used, by what they are to it. Each gets its digest soon after it is first seen."""

    def __init__(self, places: Places, started_ns: int) -> None:
        self.places = places
        self.writes = Writes(started_ns)
        self.packages = PackageFiles()
        self.hasher = Hasher(self.writes)
        self.sources: dict[str, Used] = {}
        self.reads: dict[str, Used] = {}
        self.libraries: dict[str, Used] = {}
        self.folders: dict[str, Used] = {}
        """The data sets, and the folders that were declared or given as arguments."""
        self.data_sets: set[str] = set()
        self.system_libraries: set[str] = set()
        self.package_libraries: set[str] = set()
        self.hub: dict[str, Digest] = {}
        self.variable_names: set[str] = set()
        self.unseen: set[str] = set()
        self.secret_files: set[str] = set()
        """The project's files that were read and, being named as secrets are, get no digest."""
        self.may_read_standard_input = False
        self.contents: dict[str, bytes] = {}
        """The sources as they were loaded, for a run with no repository, while there is room."""
        self.room_for_contents = -1
        self._fresh: deque[Used] = deque()
        self._reads_at_last_roll_up = 0

    def _keep(self, table: dict[str, Used], used: Used) -> None:
        known = table.get(used.path)
        if known:
            known.found_by = max(known.found_by, used.found_by, key=_CERTAINTY.index)
        elif len(table) >= _MOST_FILES:
            self.unseen.add(f"it used over {_MOST_FILES:,} files that form no data set")
        else:
            table[used.path] = used
            self._fresh.append(used)

    def add_source(self, used: Used, loaded_after_ns: int) -> Place:
        """Note code that was loaded. `loaded_after_ns` is 0, but for code that was loaded before the watch began."""
        if 0 < loaded_after_ns < used.modified_ns:
            used.result = "it was edited after the process started, and loaded before the watch began"
            used.needs_digest = False
        place = self.places.place_of(used.path)
        # Code that no package lists is a source like any other.
        if place is Place.USER or (place is Place.PACKAGE and not self.packages.add(used)):
            self._keep(self.sources, used)
        return place

    def _is_in_data_set(self, path: str) -> bool:
        if not self.data_sets:
            return False
        same_suffix = files_of_suffix(os.path.dirname(path), suffix_of(path))
        return not self.data_sets.isdisjoint((same_suffix, *ancestors(path)))

    def _add_library(self, used: Used, place: Place) -> None:
        if place is Place.PACKAGE:
            self.package_libraries.add(used.path)
        elif place is Place.SYSTEM and not _COMPILED_MODULE.search(used.path):
            self.system_libraries.add(used.path)
        elif place is Place.USER:
            # One in the project is its code, like a compiled module.
            self._keep(self.sources if self.places.is_in_project(used.path) else self.libraries, used)

    def add_read(self, used: Used) -> None:
        """Note a file that was read, or that an argument or a declaration names."""
        path = used.path
        if self._is_in_data_set(path) and used.found_by != "declaration":
            return
        place = self.places.place_of(path)
        if place is Place.PACKAGE:
            self.packages.add(used)
        if used.found_by == FOUND_OPEN and _LIBRARY.search(path):
            self._add_library(used, place)
        elif place is Place.HUB:
            self.add_named(path, used.found_by)
        elif used.found_by == "declaration" or (place is Place.USER and not is_named_like_secret(path)):
            self._keep(self.reads, used)
        elif place is Place.USER and self.places.is_in_project(path) and len(self.secret_files) < MANY_FILES:
            self.secret_files.add(path)
        if len(self.reads) >= self._reads_at_last_roll_up + _ROLL_UP_EVERY:
            self._roll_up()

    def add_named(self, path: str, found_by: str) -> None:
        """Note a path that was declared as an input, that an argument may name, or that is in the hub's cache."""
        is_declared = found_by == "declaration"
        may_be_data = not self.places.is_broad(path) and self.places.place_of(path) is Place.USER
        entry = hub_entry(path)
        if entry:
            add_hub_entry(self.hub, *entry)
        elif os.path.isfile(path):
            if is_declared or not is_launcher(path):
                self.add_read(Used.of(path, found_by, os.stat(path)))
        elif is_declared or (os.path.isdir(path) and may_be_data):
            self._keep(self.folders, Used(path, found_by))

    def _roll_up(self) -> None:
        """Replace the files of each data set by its folder, and forget those that the run produced."""
        files = []
        for path, used in list(self.reads.items()):
            if self.writes.produced(used):
                self.reads.pop(path).needs_digest = False
            elif used.found_by != "declaration" and path not in self.sources:
                files.append(path)
        if len(files) >= MANY_FILES:
            found = classify.data_sets_among(files, self.data_sets, self.places.is_broad)
            self.data_sets = classify.outermost(found)
            for path in filter(self._is_in_data_set, files):
                self.reads.pop(path).needs_digest = False
            for folder in found - self.data_sets:
                if folder in self.folders and self.folders[folder].found_by == "open":
                    self.folders.pop(folder).needs_digest = False
            for folder in self.data_sets:
                self._keep(self.folders, Used(folder, "open"))
        self._reads_at_last_roll_up = len(self.reads)

    def _learn_from(self, path: str, content: bytes) -> None:
        """Note the variables and the other scripts that a source, a config or a shell script mentions."""
        names = _NAMED_VARIABLE.findall(content)
        if path.endswith(".py") and _ASKS_FOR_VARIABLES.search(content):
            names += _CAPITALS.findall(content)  # `os.environ` may go by another name.
        self.variable_names.update((first or second).decode() for first, second in names)
        if path.endswith(".py") and _READS_STANDARD_INPUT.search(content):
            self.may_read_standard_input = True
        if not path.endswith(_SHELL_OR_MAKE):
            return
        if _REPLACED_PATH.search(content):
            script = os.path.basename(path)
            self.unseen.add(f"{script} replaces PYTHONPATH, so a Python may have run unobserved")
        for name in _SOURCED.findall(content):
            for folder in (os.getcwd(), os.path.dirname(path)):
                file = os.path.normpath(os.path.join(folder, name.decode()))
                if os.path.isfile(file):
                    self.add_named(file, "argument")
                    break

    def _script_digest(self, used: Used) -> DigestOrReason:
        """Return the digest of a script or a config, and look into it as well."""
        try:
            content = read_bytes(used.path)
        except OSError:
            return _CHANGED_TOO_SOON
        if used.path in self.sources and len(content) <= self.room_for_contents:
            self.contents[used.path] = content
            self.room_for_contents -= len(content)
        if not PACKAGE_FILE.fullmatch(used.path):
            self._learn_from(used.path, content)
        digest = Digest("file", len(content), sha256=hashlib.sha256(content).hexdigest())
        return digest if used.is_unchanged() else _CHANGED_TOO_SOON

    def take_digests(self) -> None:
        """Hash the small files that are new since the last call, and queue the large ones and the folders."""
        if self._fresh:
            self._roll_up()
        while self._fresh:
            keep_alive()
            used = self._fresh.popleft()
            if not used.needs_digest:
                continue
            if not 0 <= used.size <= _LARGEST_HASHED_AT_ONCE:
                self.hasher.waiting.put(used)
            elif used.size <= SMALL_FILE and used.path.endswith(_PYTHON_OR_CONFIG + _SHELL_OR_MAKE):
                used.result = self._script_digest(used)
            else:
                used.result = self.hasher.digest_as_seen(used, Budget(math.inf))

"""What a run has used so far, gathered from the entries of its logs."""

import hashlib
import math
import os
import re
from dataclasses import dataclass

from .._code.code_rule import is_named_like_secret
from .._probes.digests import SMALL_FILE, Budget, Digest
from .._probes.inputs import add_hub_entry, files_of_suffix, hub_entry, suffix_of
from .._system.files import MIB, read_bytes
from .._system.time_limit import keep_alive
from .classify import (
    MANY_FILES,
    FileState,
    Place,
    Places,
    Writes,
    ancestors,
    data_sets_among,
    is_library,
    is_within,
    package_file,
)
from .digests import CHANGED_TOO_SOON, DigestOrReason, Hasher, PackageFiles, digest_as_seen

FOUND_OPEN = "glimpse"
"""What a record's `found_by` says of a file that a process had open or mapped when the watch looked."""

_CERTAINTY = (FOUND_OPEN, "argument", "open", "declaration")
"""The ways in which a file is found, from the least sure to be an input."""
_MOST_FILES = 20_000
_ROLL_UP_EVERY = 2000
_LARGEST_HASHED_AT_ONCE = 16 * MIB
_COMPILED_MODULE = re.compile(r"\.(cpython-[^/]*|abi3)\.so$")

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


@dataclass
class UsedFile:
    """A file that the run used."""

    state: FileState
    found_by: str
    result: DigestOrReason | None = None
    """None while it waits for its digest, or if that is left to the hasher's thread."""


class Usage:
    """The files that a run used, by what they are to it. Each gets its digest soon after it is first seen."""

    def __init__(self, places: Places, started_ns: int) -> None:
        self.places = places
        self.writes = Writes(started_ns)
        self.packages = PackageFiles()
        self.hasher = Hasher(started_ns, self.writes.produced)
        self.sources: dict[str, UsedFile] = {}
        self.reads: dict[str, UsedFile] = {}
        self.libraries: dict[str, UsedFile] = {}
        self.system_libraries: set[str] = set()
        self.package_libraries: set[str] = set()
        self.data_sets: set[str] = set()
        self.named_folders: dict[str, str] = {}
        """The folders that were declared or given as arguments, each with which of the two."""
        self.hub: dict[str, Digest] = {}
        self.variable_names: set[str] = set()
        self.unseen: set[str] = set()
        self.secret_files: set[str] = set()
        """The project's files that were read and, being named as secrets are, get no digest."""
        self.may_read_standard_input = False
        self.contents: dict[str, bytes] = {}
        """The sources as they were loaded, for a run with no repository, while there is room."""
        self.room_for_contents = -1
        self._fresh: list[UsedFile] = []
        self._reads_at_last_roll_up = 0

    def _keep(self, table: dict[str, UsedFile], state: FileState, found_by: str) -> None:
        known = table.get(state.path)
        if known and _CERTAINTY.index(found_by) > _CERTAINTY.index(known.found_by):
            known.found_by = found_by
        elif not known and len(table) >= _MOST_FILES:
            self.unseen.add(f"it used over {_MOST_FILES:,} files that form no data set")
        elif not known:
            table[state.path] = UsedFile(state, found_by)
            self._fresh.append(table[state.path])

    def add_source(self, state: FileState, loaded_after_ns: int = 0) -> Place:
        """Note code that was loaded. `loaded_after_ns` is for code that was loaded before the watch began."""
        place = self.places.place_of(state.path)
        within = package_file(state.path)
        is_source = place is Place.USER
        if place is Place.PACKAGE and within:
            is_source = not self.packages.add(*within, state, is_code=True)
        if is_source:
            self._keep(self.sources, state, "open")
        used = self.sources.get(state.path)
        if used and used.result is None and 0 < loaded_after_ns < state.modified_ns:
            used.result = "it was edited after the process started, and loaded before the watch began"
        return place

    def _is_in_data_set(self, path: str) -> bool:
        if not self.data_sets:
            return False
        same_suffix = files_of_suffix(os.path.dirname(path), suffix_of(path))
        return not self.data_sets.isdisjoint((same_suffix, *ancestors(path)))

    def _add_library(self, state: FileState, place: Place) -> None:
        if place is Place.PACKAGE:
            self.package_libraries.add(state.path)
        elif place is Place.SYSTEM and not _COMPILED_MODULE.search(state.path):
            self.system_libraries.add(state.path)
        elif place is Place.USER and self.places.is_in_project(state.path):
            self._keep(self.sources, state, FOUND_OPEN)  # It is the project's code, like a compiled module.
        elif place is Place.USER:
            self._keep(self.libraries, state, FOUND_OPEN)

    def add_read(self, state: FileState, found_by: str) -> None:
        """Note a file that was read, or that an argument or a declaration names."""
        path = state.path
        if self._is_in_data_set(path) and found_by != "declaration":
            return
        place = self.places.place_of(path)
        within = package_file(path)
        if place is Place.PACKAGE and within:
            self.packages.add(*within, state, is_code=False)
        if found_by == FOUND_OPEN and is_library(path):
            self._add_library(state, place)
        elif place is Place.HUB:
            self.add_hub_path(path)
        elif found_by == "declaration" or (place is Place.USER and not is_named_like_secret(path)):
            self._keep(self.reads, state, found_by)
        elif (
            place is Place.USER
            and is_within(path, self.places.project)
            and len(self.secret_files) < MANY_FILES
        ):
            self.secret_files.add(path)
        if len(self.reads) >= self._reads_at_last_roll_up + _ROLL_UP_EVERY:
            self.roll_up()

    def add_hub_path(self, path: str) -> bool:
        """Note a repository in the Hugging Face cache. Return whether the path is in one."""
        entry = hub_entry(path)
        if entry:
            add_hub_entry(self.hub, *entry)
        return entry is not None

    def add_named(self, path: str, found_by: str) -> None:
        """Note a path that was declared as an input, or that an argument may name."""
        if self.add_hub_path(path):
            return
        if os.path.isfile(path):
            self.add_read(FileState.now(path), found_by)
            return
        is_data = (
            os.path.isdir(path)
            and not self.places.is_broad(path)
            and self.places.place_of(path) is Place.USER
        )
        if is_data or found_by == "declaration":
            if self.named_folders.get(path) != "declaration":
                self.named_folders[path] = found_by
            self.hasher.add(path)

    def roll_up(self) -> None:
        """Replace the files of each data set by its folder, and forget those that the run produced."""
        self.reads = {
            path: used
            for path, used in self.reads.items()
            if used.found_by == "declaration" or not self.writes.produced(used.state)
        }
        files = [
            path
            for path, used in self.reads.items()
            if used.found_by != "declaration" and path not in self.sources
        ]
        if len(files) >= MANY_FILES:
            found = data_sets_among(files, self.data_sets, self.places.is_broad)
            self.data_sets = {folder for folder in found if found.isdisjoint(ancestors(folder))}
            for path in filter(self._is_in_data_set, files):
                del self.reads[path]
                self.hasher.drop(path)
            for folder in found - self.data_sets:
                self.hasher.drop(folder)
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
            self.unseen.add(
                f"{os.path.basename(path)} replaces PYTHONPATH, so a Python may have run unobserved"
            )
        for name in _SOURCED.findall(content):
            for folder in (os.getcwd(), os.path.dirname(path)):
                file = os.path.normpath(os.path.join(folder, name.decode()))
                if os.path.isfile(file):
                    self.add_named(file, "argument")
                    break

    def _small_digest(self, state: FileState) -> DigestOrReason:
        """Return a small file's digest. Scripts and configs are looked into as well."""
        if state.size > SMALL_FILE or not state.path.endswith(_PYTHON_OR_CONFIG + _SHELL_OR_MAKE):
            return digest_as_seen(state, Budget(math.inf))
        try:
            content = read_bytes(state.path)
        except OSError:
            return CHANGED_TOO_SOON
        if state.path in self.sources and len(content) <= self.room_for_contents:
            self.contents[state.path] = content
            self.room_for_contents -= len(content)
        if not package_file(state.path):
            self._learn_from(state.path, content)
        digest = Digest("file", len(content), sha256=hashlib.sha256(content).hexdigest())
        return digest if state.is_unchanged() else CHANGED_TOO_SOON

    def take_digests(self) -> None:
        """Hash the small files that are new since the last call, and queue the large ones and the data sets."""
        if self._fresh:
            self.roll_up()
        self._fresh.reverse()
        while self._fresh:
            keep_alive()
            used = self._fresh.pop()
            path = used.state.path
            is_wanted = path in self.sources or path in self.reads or path in self.libraries
            if used.result is not None or not is_wanted:
                continue
            if used.state.size > _LARGEST_HASHED_AT_ONCE:
                self.hasher.add(used.state)
            else:
                used.result = self._small_digest(used.state)
        for folder in self.data_sets:
            self.hasher.add(folder)

    def result_of(self, used: UsedFile) -> DigestOrReason:
        """Return a file's digest, or why it has none."""
        return used.result or self.hasher.result_for(used.state.path)

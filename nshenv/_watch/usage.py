"""What a run has used so far, gathered from the entries of its logs."""

import hashlib
import itertools
import math
import os
import re
from dataclasses import dataclass

from .._code.code_rule import is_named_like_secret
from .._probes.digests import SMALL_FILE, Budget, Digest
from .._probes.inputs import add_hub_entry, files_of_suffix, hub_entry, suffix_of
from .._system.files import MIB, read_bytes
from .._system.time_limit import keep_alive
from . import mentions
from .data_sets import MANY_FILES, data_sets_among
from .hashing import CHANGED_TOO_SOON, Hasher, Result, digest_of_sighting
from .logs import Sighting
from .package_files import PackageFiles
from .places import Place, Places, ancestors, is_library, is_within, package_file
from .writes import Writes

_CERTAINTY = ("glimpse", "argument", "open", "declaration")
"""The ways in which a file is found, from the least sure to be an input."""
_MOST_FILES = 20_000
_ROLL_UP_EVERY = 2000
_LARGEST_HASHED_AT_ONCE = 16 * MIB
_COMPILED_MODULE = re.compile(r"\.(cpython-[^/]*|abi3)\.so$")


@dataclass
class Used:
    """A file that the run used."""

    sighting: Sighting
    found_by: str
    result: Result | None = None
    """None while it waits for its digest, or if that is left to the hasher's thread."""


class Usage:
    """The files that a run used, by what they are to it. Each gets its digest soon after it is first seen."""

    def __init__(self, places: Places, started_ns: int) -> None:
        self.places, self.writes, self.packages = places, Writes(started_ns), PackageFiles()
        self.hasher = Hasher(started_ns, self.writes.produced)
        self.sources: dict[str, Used] = {}
        self.reads: dict[str, Used] = {}
        self.libraries: dict[str, Used] = {}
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
        self._fresh: list[Used] = []
        self._reads_at_last_roll_up = 0

    def _keep(self, table: dict[str, Used], sighting: Sighting, found_by: str) -> None:
        known = table.get(sighting.path)
        if known and _CERTAINTY.index(found_by) > _CERTAINTY.index(known.found_by):
            known.found_by = found_by
        elif not known and len(table) >= _MOST_FILES:
            self.unseen.add(f"it used over {_MOST_FILES:,} files that form no data set")
        elif not known:
            table[sighting.path] = Used(sighting, found_by)
            self._fresh.append(table[sighting.path])

    def add_source(self, sighting: Sighting, loaded_after_ns: int = 0) -> Place:
        """Note code that was loaded. `loaded_after_ns` is for code that was loaded before the watch began."""
        place, within = self.places.place_of(sighting.path), package_file(sighting.path)
        is_source = place is Place.USER
        if place is Place.PACKAGE and within:
            is_source = not self.packages.add(*within, sighting, is_code=True)
        if is_source:
            self._keep(self.sources, sighting, "open")
        used = self.sources.get(sighting.path)
        if used and used.result is None and 0 < loaded_after_ns < sighting.modified_ns:
            used.result = "it was edited after the process started, and loaded before the watch began"
        return place

    def _is_in_data_set(self, path: str) -> bool:
        if not self.data_sets:
            return False
        return not self.data_sets.isdisjoint(
            (files_of_suffix(os.path.dirname(path), suffix_of(path)), *ancestors(path))
        )

    def _add_library(self, sighting: Sighting, place: Place) -> None:
        if place is Place.PACKAGE:
            self.package_libraries.add(sighting.path)
        elif place is Place.SYSTEM and not _COMPILED_MODULE.search(sighting.path):
            self.system_libraries.add(sighting.path)
        elif place is Place.USER:
            # One in the project is its code, like a compiled module.
            self._keep(
                self.sources if self.places.is_in_project(sighting.path) else self.libraries,
                sighting,
                "glimpse",
            )

    def add_read(self, sighting: Sighting, found_by: str) -> None:
        """Note a file that was read, or that an argument or a declaration names."""
        path = sighting.path
        if self._is_in_data_set(path) and found_by != "declaration":
            return
        place, within = self.places.place_of(path), package_file(path)
        if place is Place.PACKAGE and within:
            self.packages.add(*within, sighting, is_code=False)
        if found_by == "glimpse" and is_library(path):
            self._add_library(sighting, place)
        elif place is Place.HUB:
            self.add_hub_path(path)
        elif found_by == "declaration" or (place is Place.USER and not is_named_like_secret(path)):
            self._keep(self.reads, sighting, found_by)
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
            self.add_read(Sighting.now(path), found_by)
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
            if used.found_by == "declaration" or not self.writes.produced(used.sighting)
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
        self.variable_names.update(mentions.variables_in(path, content))
        if path.endswith(".py") and mentions.reads_standard_input(content):
            self.may_read_standard_input = True
        if mentions.is_shell(path):
            if mentions.replaces_python_path(content):
                self.unseen.add(
                    f"{os.path.basename(path)} replaces PYTHONPATH, so a Python may have run unobserved"
                )
            for name in mentions.files_run_by(content):
                places = (
                    os.path.normpath(os.path.join(folder, name))
                    for folder in (os.getcwd(), os.path.dirname(path))
                )
                for file in itertools.islice(filter(os.path.isfile, places), 1):
                    self.add_named(file, "argument")

    def _small_digest(self, sighting: Sighting) -> Result:
        """Return a small file's digest. Scripts and configs are looked into as well."""
        if sighting.size > SMALL_FILE or not sighting.path.endswith(mentions.TEXT_SUFFIXES):
            return digest_of_sighting(sighting, Budget(math.inf))
        try:
            content = read_bytes(sighting.path)
        except OSError:
            return CHANGED_TOO_SOON
        if sighting.path in self.sources and len(content) <= self.room_for_contents:
            self.contents[sighting.path] = content
            self.room_for_contents -= len(content)
        if not package_file(sighting.path):
            self._learn_from(sighting.path, content)
        digest = Digest("file", len(content), sha256=hashlib.sha256(content).hexdigest())
        return digest if sighting.is_unchanged() else CHANGED_TOO_SOON

    def take_digests(self) -> None:
        """Hash the small files that are new since the last call, and queue the large ones and the data sets."""
        if self._fresh:
            self.roll_up()
        self._fresh.reverse()
        while self._fresh:
            keep_alive()
            used = self._fresh.pop()
            path = used.sighting.path
            if used.result is not None or not any(
                path in table for table in (self.sources, self.reads, self.libraries)
            ):
                continue
            if used.sighting.size > _LARGEST_HASHED_AT_ONCE:
                self.hasher.add(used.sighting)
            else:
                used.result = self._small_digest(used.sighting)
        for folder in self.data_sets:
            self.hasher.add(folder)

    def result_of(self, used: Used) -> Result:
        """Return a file's digest, or why it has none."""
        return used.result or self.hasher.results.get(used.sighting.path, "its digest was not taken")

"""The files of a run as its record names them: sources, inputs, packages, libraries and outputs."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

from .._model.document import Document
from .._probes.digests import Budget, Digest
from .._probes.distributions import local_path
from .._probes.inputs import Project, input_entry
from .._probes.params import THE_REST
from .._secrets.redaction import mask_within
from .classify import Place, ancestors, is_within, package_file
from .digests import DigestOrReason, digest_or_reason
from .logs import Collector
from .usage import FOUND_OPEN, UsedFile

_MOST_INPUTS = 1000
_MOST_SOURCES = 3000
_MOST_WRITTEN = 1000
_MOST_FOLDERS = 100


def _as_text(digest: Digest) -> str:
    if digest.type == "missing":
        return "missing"
    return digest.sha256 or f"inexact:{digest.sample_sha256}"


def _digest_of_all(items: object) -> str:
    return hashlib.sha256(ascii(items).encode()).hexdigest()


def _with_rest_as_one(inputs: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return no more inputs than a record lists, folders first, and one entry for all the others."""
    items = sorted(inputs.items(), key=lambda item: (item[1]["type"] == "file", item[0]))
    listed = dict(items[:_MOST_INPUTS])
    rest = [(name, fields["sha256"], fields["sample_sha256"]) for name, fields in items[_MOST_INPUTS:]]
    if rest:
        listed[THE_REST] = input_entry(Digest("rest", None, len(rest), _digest_of_all(rest)), "open")
    return listed


class FileFields:
    """Turns one collector's files into fields, and keeps what could not be known of them."""

    def __init__(self, collector: Collector, project: Project, secrets: list[str]) -> None:
        self.problems: dict[str, str] = {}
        self.not_recorded: list[str] = []
        self._collector = collector
        self._usage = collector.usage
        self._places = collector.usage.places
        self._writes = collector.usage.writes
        self._project = project
        self._secrets = secrets
        self._sources = self._not_produced(self._usage.sources)

    def _not_produced(self, files: Mapping[str, UsedFile]) -> dict[str, UsedFile]:
        return {path: used for path, used in files.items() if not self._writes.produced(used.state)}

    def _name_of(self, path: str) -> str:
        within = package_file(path)
        name = f"site-packages/{within[1]}" if within else self._project.name_of(path)
        return str(mask_within(name, self._secrets))

    def _digests(self, field: str, results: Mapping[str, DigestOrReason]) -> dict[str, str]:
        """Return the digests that could be taken, by name. Each other one is a problem."""
        known = []
        for name, result in sorted(results.items()):
            if isinstance(result, Digest):
                known.append((name, _as_text(result)))
            else:
                self.problems[f"run.{field}.{name}"] = result
        if len(known) > _MOST_SOURCES:
            known[_MOST_SOURCES:] = [(THE_REST, _digest_of_all(known[_MOST_SOURCES:]))]
        return dict(known)

    # What the run used

    def sources(self) -> dict[str, str]:
        """Return the digest of each source that the run did not itself write, and of a notebook's cells."""
        results = {self._name_of(path): self._usage.result_of(used) for path, used in self._sources.items()}
        cells = (cell for process in self._collector.processes.values() for cell in process.cells)
        for number, cell in enumerate(cells, 1):
            results[f"<cell {number}>"] = Digest("file", sha256=hashlib.sha256(os.fsencode(cell)).hexdigest())
        return self._digests("sources", results)

    def _is_input(self, path: str, used: UsedFile) -> bool:
        if used.found_by == "declaration":
            return True
        if used.found_by == "argument" and self._writes.touched(path):
            return False
        # An argument may have been looked at before its interpreter's folders were known.
        if self._places.place_of(path) is not Place.USER:
            return False
        return path not in self._usage.sources and not self._writes.produced(used.state)

    def _found_inputs(self) -> dict[str, tuple[DigestOrReason, str]]:
        """Return each input that the watch found by its path, with its digest and how it was found."""
        usage = self._usage
        folders = dict.fromkeys(usage.data_sets, "open")
        for folder, found_by in usage.named_folders.items():
            if found_by == "declaration" or not self._writes.touched(folder):
                folders[folder] = found_by
        found = {folder: (usage.hasher.result_for(folder), found_by) for folder, found_by in folders.items()}

        # The system names an open file by its real path, which the run may have reached through a link.
        opened = {os.path.realpath(path) for path, used in usage.reads.items() if used.found_by != FOUND_OPEN}
        for path, used in usage.reads.items():
            is_repeat = used.found_by == FOUND_OPEN and path in opened
            if not is_repeat and self._is_input(path, used):
                found[path] = (usage.result_of(used), used.found_by)
        return found

    def inputs(self, declared: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Return the declared inputs and those that the watch found, without what an enclosing one covers."""
        found = self._found_inputs()
        is_exact = {
            path: isinstance(result, Digest) and result.is_exact for path, (result, _) in found.items()
        }
        for name, fields in declared.items():
            is_exact[self._project.path_of(name)] = bool(fields.get("is_exact"))

        inputs = {name: input_entry(digest, "open") for name, digest in self._usage.hub.items()}
        for path, (result, found_by) in sorted(found.items()):
            above = [is_exact[folder] for folder in ancestors(path) if folder in is_exact]
            is_covered = any(above) or (above and path in self._usage.data_sets)
            name = self._name_of(path)
            if name in declared or (is_covered and found_by != "declaration"):
                continue
            if isinstance(result, Digest):
                inputs[name] = input_entry(result, found_by)
            else:
                self.problems[f"inputs.{name}"] = result
                inputs[name] = dict.fromkeys(input_entry(Digest("file"), found_by)) | {"found_by": found_by}

        inputs = _with_rest_as_one(inputs)
        for name, fields in inputs.items():
            if fields["is_exact"] is False:
                self.not_recorded.append(f"inputs.{name}.sha256")
        for name in map(self._name_of, self._usage.secret_files):
            if name not in inputs and name not in declared:
                self.not_recorded.append(f"inputs.{name}")
        return dict(sorted({**inputs, **declared}.items()))

    def packages(self, document: Document) -> list[str]:
        """Return the packages that were used. One that lists no files cannot be shown to be unused."""
        used = set(self._usage.packages.used)
        # A snapshot's files stand for those of its checkout.
        names = map(self._project.name_of, self._sources)
        sources = [os.path.realpath(self._project.path_of(name)) for name in names]
        for name, package in (document.get("python_packages") or {}).items():
            folder = local_path(package.get("url")) if package.get("editable") else None
            if folder:
                real_folder = os.path.realpath(folder)
                is_used = any(is_within(path, (real_folder,)) for path in sources)
            else:
                is_used = package.get("build") is None
            if is_used:
                used.add(name)
        return sorted(used)

    def edited_files(self) -> dict[str, str]:
        """Return the digest of each loaded file of a package that is not as it was installed."""
        return self._digests("edited_files", self._usage.packages.edited)

    def libraries(self) -> dict[str, str]:
        """Return the digest of each of the user's shared libraries that is no Python module."""
        modules = {os.path.realpath(path) for path in self._usage.sources}
        results = {}
        for path, used in self._not_produced(self._usage.libraries).items():
            if path not in modules:
                results[os.path.basename(path)] = self._usage.result_of(used)
        return self._digests("libraries", results)

    # What the run wrote

    def _is_left_behind(self, path: str) -> bool:
        folder = os.path.dirname(path)
        is_scratch = self._places.is_temporary(folder) and not self._places.is_broad(folder)
        return self._places.place_of(path) is Place.USER and not is_scratch and os.path.lexists(path)

    def written_paths(self) -> list[str]:
        """Return the outermost folders that the run made, and the files that it wrote outside those."""
        made = self._writes.made_folders
        names = []
        for path in (*sorted(made), *sorted(self._writes.files)):
            if made.isdisjoint(ancestors(path)) and self._is_left_behind(path):
                names.append(self._name_of(path))
        return sorted(names[:_MOST_WRITTEN])

    def written_folders(self) -> list[str]:
        """Return the outermost folders that the run wrote to and left behind."""
        places = self._places
        folders = set()
        for folder in (*self._writes.folders, *self._writes.own_folders):
            if (
                places.place_of(folder) is Place.USER
                and not places.is_temporary(folder)
                and os.path.isdir(folder)
            ):
                folders.add(folder)
        enclosing = {folder for folder in folders if not places.is_broad(folder)}
        names = [self._name_of(folder) for folder in folders if enclosing.isdisjoint(ancestors(folder))]
        return sorted(names, key=lambda name: (not os.path.isabs(name), name))[:_MOST_FOLDERS]

    def expected_folders(self) -> list[str]:
        """Return the folders that the run wrote into and found there, which a rerun must provide."""
        made = self._writes.made_folders
        parents = {*self._writes.folders, *map(os.path.dirname, (*made, *self._collector.outputs))}
        names = []
        for folder in parents:
            was_there = made.isdisjoint((folder, *ancestors(folder)))
            if was_there and self._is_left_behind(folder) and not self._places.is_broad(folder):
                names.append(self._name_of(folder))
        return sorted(names)[:_MOST_FOLDERS]

    def written_outside(self) -> list[str]:
        """Return where the run's files lie outside the project, also if a link in the project leads there."""
        paths = set()
        for path in map(os.path.realpath, self._writes.files):
            if not is_within(path, self._project.folders) and self._is_left_behind(path):
                paths.add(path)
        while len(paths) > _MOST_FOLDERS:
            paths = set(map(os.path.dirname, paths))
        return sorted(paths)

    def outputs(self, budget: Budget) -> dict[str, str]:
        """Return the digest of each declared output as it is now."""
        results = {self._name_of(path): digest_or_reason(path, budget) for path in self._collector.outputs}
        return self._digests("outputs", results)

    def is_output(self, path: str) -> bool:
        """Return whether a path is where the run writes, and holds nothing that it read."""
        reads = self._not_produced(self._usage.reads)
        opened = [file for file, used in reads.items() if used.found_by != "argument"]
        if any(is_within(file, (path,)) for file in (*opened, *self._usage.data_sets, *self._sources)):
            return False
        return path in self._collector.outputs or self._writes.touched(path)

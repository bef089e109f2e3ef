"""The files of a run as its record names them: sources, inputs, packages, libraries and outputs."""

import hashlib
import os
from collections.abc import Mapping

from .._probes.digests import Budget, Digest
from .._probes.distributions import local_path
from .._probes.inputs import Project, digest_input
from .._probes.params import THE_REST
from .._secrets.redaction import mask_within
from .._sections.inputs import EnvironmentInputConfig
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError, describe
from .classify import Place, ancestors, is_within, package_file
from .digests import DigestOrReason
from .logs import Collector

_MOST_INPUTS = 1000
_MOST_SOURCES = 3000
_MOST_FOLDERS = 100


def _as_text(digest: Digest) -> str:
    if digest.type == "missing":
        return "missing"
    return digest.sha256 or f"inexact:{digest.sample_sha256}"


def _digest_of_all(items: object) -> str:
    return hashlib.sha256(ascii(items).encode()).hexdigest()


class Files:
    """Turns one collector's files into fields, and keeps what could not be known of them."""

    def __init__(self, collector: Collector, project: Project, secrets: list[str]) -> None:
        self._collector, self._usage = collector, collector.usage
        self._project, self._secrets = project, secrets
        self.problems: dict[str, str] = {}
        self.not_recorded: list[str] = []
        produced = self._usage.writes.produced
        self._sources = {path: used for path, used in self._usage.sources.items() if not produced(used.state)}

    def _name_of(self, path: str) -> str:
        within = package_file(path)
        return str(
            mask_within(
                f"site-packages/{within[1]}" if within else self._project.name_of(path), self._secrets
            )
        )

    def _digests(self, field: str, results: Mapping[str, DigestOrReason]) -> dict[str, str]:
        """Return the digests that could be taken, by name. Each other one is a problem."""
        self.problems |= {
            f"run.{field}.{name}": result for name, result in results.items() if isinstance(result, str)
        }
        known = [
            (name, _as_text(result)) for name, result in sorted(results.items()) if isinstance(result, Digest)
        ]
        rest = known[_MOST_SOURCES:]
        return dict(known[:_MOST_SOURCES]) | ({THE_REST: _digest_of_all(rest)} if rest else {})

    def sources(self) -> dict[str, str]:
        """Return the digest of each source that the run did not itself write, and of a notebook's cells."""
        results = {self._name_of(path): self._usage.result_of(used) for path, used in self._sources.items()}
        cells = (cell for process in self._collector.processes.values() for cell in process.cells)
        for number, cell in enumerate(cells, 1):
            results[f"<cell {number}>"] = Digest("file", sha256=hashlib.sha256(os.fsencode(cell)).hexdigest())
        return self._digests("sources", results)

    def _found_inputs(self) -> dict[str, tuple[DigestOrReason, str]]:
        """Return each input that the watch found by its path, with its digest and how it was found."""
        usage = self._usage
        folders = dict.fromkeys(usage.data_sets, "open")
        folders |= {
            folder: how
            for folder, how in usage.named_folders.items()
            if how == "declaration" or not usage.writes.touched(folder)
        }
        found = {
            folder: (usage.hasher.results.get(folder, "its digest was not taken"), how)
            for folder, how in folders.items()
        }
        opened = {os.path.realpath(path) for path, used in usage.reads.items() if used.found_by != "glimpse"}
        for path, used in usage.reads.items():
            is_output = used.found_by == "argument" and usage.writes.touched(path)
            # An argument may have been looked at before its interpreter's folders were known.
            is_known = (
                usage.places.place_of(path) is not Place.USER
                or path in usage.sources
                or (used.found_by == "glimpse" and path in opened)
            )
            if used.found_by == "declaration" or not (
                is_output or is_known or usage.writes.produced(used.state)
            ):
                found[path] = (usage.result_of(used), used.found_by)
        return found

    def inputs(self, declared: Mapping[str, EnvironmentInputConfig]) -> dict[str, EnvironmentInputConfig]:
        """Return the declared inputs and those that the watch found, without what an enclosing one covers."""
        found = self._found_inputs()
        whole = {path: isinstance(result, Digest) and result.is_exact for path, (result, _) in found.items()}
        whole |= {self._project.path_of(name): bool(item.is_exact) for name, item in declared.items()}
        inputs = {
            name: EnvironmentInputConfig._of(digest, "open") for name, digest in self._usage.hub.items()
        }
        for path, (result, how) in sorted(found.items()):
            above = [whole[folder] for folder in ancestors(path) if folder in whole]
            is_covered = any(above) or (above and path in self._usage.data_sets)
            name = self._name_of(path)
            if name in declared or (is_covered and how != "declaration"):
                continue
            if isinstance(result, str):
                self.problems[f"inputs.{name}"] = result
            inputs[name] = (
                EnvironmentInputConfig(found_by=how)
                if isinstance(result, str)
                else EnvironmentInputConfig._of(result, how)
            )
        items = sorted(inputs.items(), key=lambda item: (item[1].type == "file", item[0]))
        inputs = dict(items[:_MOST_INPUTS])
        rest = [(name, item.sha256, item.sample_sha256) for name, item in items[_MOST_INPUTS:]]
        if rest:
            inputs[THE_REST] = EnvironmentInputConfig._of(
                Digest("rest", None, len(rest), _digest_of_all(rest)), "open"
            )
        self.not_recorded += [
            f"inputs.{name}.sha256" for name, item in inputs.items() if item.is_exact is False
        ]
        secrets = {self._name_of(path) for path in self._usage.secret_files} - {*inputs, *declared}
        self.not_recorded += (f"inputs.{name}" for name in secrets)
        return dict(sorted({**inputs, **declared}.items()))

    def packages(self, record: EnvironmentConfig) -> list[str]:
        """Return the packages that were used. One that lists no files cannot be shown to be unused."""
        used = set(self._usage.packages.used)
        # A snapshot's files stand for those of its checkout.
        sources = [
            os.path.realpath(self._project.path_of(self._project.name_of(path))) for path in self._sources
        ]

        def is_run_from(folder: str) -> bool:
            return any(is_within(path, (folder,)) for path in sources)

        for name, package in (record.python_packages or {}).items():
            folder = local_path(package.url) if package.editable else None
            is_used = is_run_from(os.path.realpath(folder)) if folder else package.build is None
            if is_used:
                used.add(name)
        return sorted(used)

    def written_folders(self) -> list[str]:
        """Return the outermost folders that the run wrote to and left behind."""
        writes, places = self._usage.writes, self._usage.places
        made = (folder for folder in writes.own_folders if os.path.isdir(folder))
        folders = {
            folder
            for folder in (*writes.folders, *made)
            if places.place_of(folder) is Place.USER
            and not places.is_temporary(folder)
            and os.path.isdir(folder)
        }
        outermost = (
            folder
            for folder in folders
            if not any(above in folders and not places.is_broad(above) for above in ancestors(folder))
        )
        names = sorted(map(self._name_of, outermost), key=lambda name: (not os.path.isabs(name), name))
        return names[:_MOST_FOLDERS]

    def _is_left_behind(self, path: str) -> bool:
        places = self._usage.places
        is_scratch = places.is_temporary(os.path.dirname(path)) and not places.is_broad(os.path.dirname(path))
        return places.place_of(path) is Place.USER and not is_scratch and os.path.lexists(path)

    def expected_folders(self) -> list[str]:
        """Return the folders that the run wrote into and found there, which a rerun must provide."""
        writes = self._usage.writes
        parents = {
            *writes.folders,
            *(os.path.dirname(path) for path in (*writes.made_folders, *self._collector.outputs)),
        }
        found = (folder for folder in parents if writes.made_folders.isdisjoint((folder, *ancestors(folder))))
        kept = (
            folder
            for folder in found
            if self._is_left_behind(folder) and not self._usage.places.is_broad(folder)
        )
        return sorted(map(self._name_of, kept))[:_MOST_FOLDERS]

    def written_outside(self) -> list[str]:
        """Return where the run's files lie outside the project, also if a link in the project leads there."""
        real = {os.path.realpath(path) for path in self._usage.writes.files}
        paths = {
            path for path in real if not is_within(path, self._project.folders) and self._is_left_behind(path)
        }
        while len(paths) > _MOST_FOLDERS:
            paths = set(map(os.path.dirname, paths))
        return sorted(paths)

    def outputs(self, budget: Budget) -> dict[str, str]:
        """Return the digest of each declared output as it is now."""
        results: dict[str, DigestOrReason] = {}
        for path in self._collector.outputs:
            try:
                results[self._name_of(path)] = digest_input(path, budget)
            except (OSError, NshenvError) as error:
                results[self._name_of(path)] = describe(error)
        return self._digests("outputs", results)

    def is_output(self, path: str) -> bool:
        """Return whether a path is where the run writes, and holds nothing that it read."""
        usage = self._usage
        read = (
            file
            for file, used in usage.reads.items()
            if used.found_by != "argument" and not usage.writes.produced(used.state)
        )
        is_read = any(is_within(file, (path,)) for file in (*read, *usage.data_sets, *self._sources))
        return not is_read and (path in self._collector.outputs or usage.writes.touched(path))

    def edited_files(self) -> dict[str, str]:
        """Return the digest of each loaded file of a package that is not as it was installed."""
        return self._digests("edited_files", self._usage.packages.edited)

    def libraries(self) -> dict[str, str]:
        """Return the digest of each of the user's shared libraries that is no Python module."""
        usage = self._usage
        modules = {os.path.realpath(path) for path in usage.sources}
        results = {
            os.path.basename(path): usage.result_of(used)
            for path, used in usage.libraries.items()
            if path not in modules and not usage.writes.produced(used.state)
        }
        return self._digests("libraries", results)

"""The sources and inputs that a record lists: where each lay, and finding it as it was."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import SITE_PREFIX, member_of
from .._probes.inputs import Budget, digest_input, files_below, split_files_of_suffix, suffix_of
from .._probes.params import THE_REST
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._system.errors import NshenvError
from .._system.files import MIB
from .._system.text import with_raw_bytes

SLOW_TO_CHECK = 16 * MIB


def watched(record: EnvironmentConfig) -> EnvironmentRunConfig:
    """Return what the watch recorded; all null if the run had no watch."""
    return EnvironmentRunConfig() if record.run is None else record.run


def project_root(record: EnvironmentConfig) -> Path:
    """Return the folder from which a record's names are relative: its checkout, or else where it was started."""
    checkout = None if record.git is None else record.git.root
    return Path(with_raw_bytes(str(checkout or watched(record).cwd or record.cwd or "/")))


def normalized(path: Path) -> Path:
    """Return a path without `..`, and with its links unresolved."""
    return Path(os.path.normpath(path))


def files_in(folder: Path) -> dict[str, Path]:
    """Return the files in a folder at any depth, without git's own, by their paths from it."""
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*"))}
    return {name: file for name, file in files.items() if file.is_file() and ".git" not in name.split("/")}


@dataclass(frozen=True)
class RecordedFile:
    """A source or an input of a run. An input may be a folder."""

    name: str
    is_source: bool
    sha256: str | None = None
    sample_sha256: str | None = None
    size: int = 0
    count: int = 1
    """0 for a folder that was empty."""

    @property
    def has_digest(self) -> bool:
        return bool(self.sha256 or self.sample_sha256) and self.name != THE_REST

    @property
    def is_compiled(self) -> bool:
        return self.is_source and self.name.endswith((".so", ".dylib"))

    @property
    def is_in_package(self) -> bool:
        return self.name.startswith(SITE_PREFIX)


def _library_path(record: EnvironmentConfig, name: str) -> str | None:
    """Return where a shared library lay, if a recorded variable shows that."""
    variables = record.environment_variables or {}
    places = [Path(folder, name) for folder in variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    places += (Path(file) for file in variables.get("LD_PRELOAD", "").split(":") if file.endswith(name))
    for place in places:
        path = normalized((record.cwd or project_root(record)) / place)
        if len(places) == 1 or os.path.isfile(path):
            return str(path)
    return None


def recorded_files(record: EnvironmentConfig) -> list[RecordedFile]:
    """Return the run's sources and then its inputs, without those from the Hugging Face cache."""
    run = watched(record)
    inputs = record.inputs or {}
    # A name in angle brackets is a notebook's cell.
    sources = {name: digest for name, digest in (run.sources or {}).items() if not name.startswith("<")}
    sources |= {SITE_PREFIX + name: digest for name, digest in (run.edited_files or {}).items()}
    for name, digest in (run.libraries or {}).items():
        if path := _library_path(record, name):
            sources[path] = digest
    files = []
    for name, digest in sources.items():
        if digest.startswith("inexact:"):
            files.append(RecordedFile(name, True, sample_sha256=digest.removeprefix("inexact:")))
        else:
            files.append(RecordedFile(name, True, sha256=digest or None))
    # A file that could not be hashed is known only from its problem.
    for problem in record.problems or ():
        field = problem.field or ""
        for prefix, start in (("run.sources.", ""), ("run.edited_files.", SITE_PREFIX), ("inputs.", "")):
            name = field.removeprefix(prefix)
            if name != field and name not in inputs and "://" not in name:
                files.append(RecordedFile(start + name, is_source=prefix != "inputs."))
    for name, item in inputs.items():
        if item.type not in ("hub", "missing"):
            count = 1 if item.file_count is None else item.file_count
            files.append(RecordedFile(name, False, item.sha256, item.sample_sha256, item.size or 0, count))
    for file in files:
        member_of(file.name)  # Refuses a name that leads outside.
    return files


@dataclass(frozen=True)
class Copy:
    """A place that holds a recorded file or folder as it was."""

    path: Path
    older_than_ns: float = math.inf
    """Newer files in a folder were added by the run or after it, and are no part of the input."""

    def includes(self, _: str, info: os.stat_result) -> bool:
        return info.st_mtime_ns < self.older_than_ns

    def matches(self, file: RecordedFile) -> bool:
        """Return whether it has a file's recorded digest."""
        if not file.has_digest:
            return False
        budget = Budget.unhurried(is_exact=bool(file.sha256))
        try:
            if file.size and self.path.is_file() and self.path.stat().st_size != file.size:
                return False
            digest = digest_input(str(self.path), budget, self.includes)
        except (OSError, NshenvError):
            return False
        if file.sha256:
            return file.sha256 == digest.sha256
        return file.sample_sha256 == digest.sample_sha256

    def files_as(self, target: Path) -> Iterator[tuple[Path, Path]]:
        """Yield each file, and the path that it would have if the whole were at `target`."""
        if self.path.is_file():
            yield self.path, target
            return
        folder, suffix = split_files_of_suffix(str(self.path))
        if suffix is not None:
            target = target.parent  # A group such as `(.csv files)` is no path of its own.
        for file, info in files_below(folder, Budget(math.inf), is_deep=suffix is None):
            if self.includes(file, info) and suffix in (None, suffix_of(file)):
                yield Path(file), target / os.path.relpath(file, folder)

"""The sources and inputs that a record lists: finding each as it was, and copying it into a workspace."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import SITE_PREFIX, member_of
from .._code.code_rule import is_named_like_secret
from .._probes.digests import Budget, files_below
from .._probes.inputs import digest_input, split_files_of_suffix, suffix_of
from .._probes.params import THE_REST
from .._sections.root import EnvironmentConfig
from .._system import environ
from .._system.errors import NshenvError
from .._system.files import MIB
from .layout import Layout, project_root, snapshot_of, watched

_LARGEST_COPIED = 256 * MIB
_SLOW_TO_CHECK = 16 * MIB


@dataclass(frozen=True)
class RecordedFile:
    """A source or an input of a run. An input may be a folder."""

    name: str
    is_source: bool
    sha256: str | None = None
    sample_sha256: str | None = None
    size: int | None = None
    count: int = 1

    @property
    def has_digest(self) -> bool:
        return bool(self.sha256 or self.sample_sha256) and self.name != THE_REST

    @property
    def is_slow_to_check(self) -> bool:
        return (self.size or 0) >= _SLOW_TO_CHECK

    @property
    def is_compiled(self) -> bool:
        return self.is_source and self.name.endswith((".so", ".dylib"))

    @property
    def is_in_package(self) -> bool:
        return self.name.startswith(SITE_PREFIX)


def _source(name: str, digest: str) -> RecordedFile:
    if digest.startswith("inexact:"):
        return RecordedFile(name, True, sample_sha256=digest.removeprefix("inexact:"))
    return RecordedFile(name, True, sha256=digest or None)


def _library_path(record: EnvironmentConfig, name: str) -> str:
    """Return where a shared library lay, if a recorded variable shows that."""
    variables = record.environment_variables or {}
    places = [Path(folder, name) for folder in variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    places += (Path(file) for file in variables.get("LD_PRELOAD", "").split(":") if file.endswith(name))
    cwd = record.cwd or project_root(record)
    paths = [os.path.normpath(cwd / place) for place in places]
    for path in paths:
        if len(paths) == 1 or os.path.isfile(path):
            return path
    return f"/unknown/{name}"


def recorded_files(record: EnvironmentConfig) -> list[RecordedFile]:
    """Return the run's sources and then its inputs, without those from the Hugging Face cache."""
    run = watched(record)
    inputs = record.inputs or {}
    files = []
    for name, digest in (run.sources or {}).items():
        if not name.startswith("<"):  # A notebook's cells.
            files.append(_source(name, digest))
    for name, digest in (run.edited_files or {}).items():
        files.append(_source(SITE_PREFIX + name, digest))
    for name, digest in (run.libraries or {}).items():
        files.append(_source(_library_path(record, name), digest))
    # A file that could not be hashed is known only from its problem.
    for problem in record.problems or ():
        path = problem.field or ""
        for prefix, start in (("run.sources.", ""), ("run.edited_files.", SITE_PREFIX), ("inputs.", "")):
            name = path.removeprefix(prefix)
            if name != path and name not in inputs and "://" not in name:
                files.append(RecordedFile(start + name, is_source=prefix != "inputs."))
    for name, item in inputs.items():
        if item.type not in ("hub", "missing"):
            count = item.file_count or 1
            files.append(RecordedFile(name, False, item.sha256, item.sample_sha256, item.size, count))
    for file in files:
        member_of(file.name)  # Refuses a name that leads outside.
    return files


def secrets_read_by(record: EnvironmentConfig) -> list[str]:
    """Return the files, such as `.env`, that the run read and that its record names without a digest."""
    paths = (path for path in record.not_recorded or () if path.startswith("inputs."))
    names = (path.removeprefix("inputs.") for path in paths if not path.endswith(".sha256"))
    return [name for name in names if is_named_like_secret(name)]


def hub_revisions(record: EnvironmentConfig) -> dict[str, str]:
    """Return the revision of each repository that the run took from the Hugging Face cache."""
    return {name: item.revision for name, item in (record.inputs or {}).items() if item.revision}


def uncached_revisions(record: EnvironmentConfig) -> Iterator[str]:
    """Yield a message for each Hugging Face repository whose recorded revision is not in the cache here."""
    home = os.environ.get("HF_HOME") or f"{environ.cache_home()}/huggingface"
    cache = Path(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")
    for name, revision in hub_revisions(record).items():
        if not any(cache.glob(f"*/snapshots/{os.path.basename(revision)}")):
            yield f"The Hugging Face cache here lacks revision {revision} of {name}; a download may give another"


@dataclass(frozen=True)
class Copy:
    """A place that holds a recorded file or folder as it was."""

    path: Path
    older_than_ns: float = math.inf
    """Newer files in a folder were added by the run or after it, and are no part of the input."""

    @property
    def is_whole(self) -> bool:
        return self.older_than_ns == math.inf

    def includes(self, _: str, info: os.stat_result) -> bool:
        return info.st_mtime_ns < self.older_than_ns

    def files(self) -> Iterator[tuple[Path, Path]]:
        """Yield each file, with its path from the folder that holds `path`."""
        if self.path.is_file():
            yield self.path, Path(self.path.name)
            return
        folder, suffix = split_files_of_suffix(str(self.path))
        for file, info in files_below(folder, Budget(math.inf), is_deep=suffix is None):
            if self.includes(file, info) and suffix in (None, suffix_of(file)):
                yield Path(file), Path(file).relative_to(self.path.parent)


def _has_recorded_digest(file: RecordedFile, copy: Copy) -> bool:
    # A file that is known by its samples alone is not read whole.
    budget = Budget(math.inf, 1 << 62 if file.sha256 else -1)
    try:
        if file.size is not None and copy.path.is_file() and copy.path.stat().st_size != file.size:
            return False
        digest = digest_input(str(copy.path), budget, copy.includes)
    except (OSError, NshenvError):
        return False
    if file.sha256:
        return file.sha256 == digest.sha256
    return file.sample_sha256 == digest.sample_sha256


def find_copy(file: RecordedFile, places: Sequence[Path], record: EnvironmentConfig) -> Copy | None:
    """Return the first of some places that holds what the run had. A folder may also hold what the run added."""
    if not file.has_digest:
        return None
    started_at = watched(record).started_at
    for path in places:
        candidates = [Copy(path)]
        if started_at and not path.is_file():
            candidates.append(Copy(path, started_at.timestamp() * 1e9))
        for copy in candidates:
            if _has_recorded_digest(file, copy):
                return copy
    return None


def original_places(file: RecordedFile, record: EnvironmentConfig, layout: Layout) -> list[Path]:
    """Return where the original run had a file."""
    if file.is_in_package:
        sites = dict.fromkeys(item.path for item in (record.python_packages or {}).values() if item.path)
        return [site / file.name.removeprefix(SITE_PREFIX) for site in sites]
    places = [layout.original(file.name)]
    if snapshot := snapshot_of(record):
        places.append(snapshot / file.name)
    return places


def files_in(folder: Path) -> list[Path]:
    """Return the files in a folder at any depth, without git's own."""
    files = (file for file in folder.rglob("*") if ".git" not in file.relative_to(folder).parts)
    return sorted(filter(Path.is_file, files))


def saved_sources(unpacked: Path) -> dict[str, Path]:
    """Return the files of an unpacked zip by their recorded names, for a run whose record lists no sources."""
    files = {}
    for part, start in (("files", ""), ("outside", "/")):
        for file in files_in(unpacked / part):
            files[start + file.relative_to(unpacked / part).as_posix()] = file
    return files


def copy_file(source: Path, target: Path, layout: Layout) -> None:
    """Copy a file into a workspace, and write through no link."""
    layout.make_way_to(target)
    target.unlink(missing_ok=True)  # uv links a package's files to its cache.
    shutil.copy2(source, target)


def put(file: RecordedFile, copy: Copy, target: Path, layout: Layout, *, may_link: bool) -> dict[Path, Path]:
    """Copy a recorded file or folder to its place, or link a large one. Return the source of each new path."""
    layout.make_way_to(target)
    # A group such as `(.csv files)` is no path of its own.
    is_group = not copy.path.exists()
    is_large = (file.size or 0) > _LARGEST_COPIED
    if may_link and is_large and copy.is_whole and not is_group and not os.path.lexists(target):
        target.symlink_to(copy.path.resolve())
        return {target: copy.path}
    copied = {}
    for source, relative in copy.files():
        # The top folder, or the one file, may have another name here.
        place = target.parent / relative if is_group else target.joinpath(*relative.parts[1:])
        copy_file(source, place, layout)
        copied[place] = source
    return copied

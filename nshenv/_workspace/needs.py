"""The files that a record knows its run needed, finding them unaltered, and putting them in place."""

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import SITE_PREFIX, member_of
from .._code.code_rule import is_named_like_secret
from .._model.knowledge import failed_paths
from .._probes.digests import Budget, Digest, files_below
from .._probes.inputs import digest_input, split_files_of_suffix, suffix_of
from .._probes.params import THE_REST
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import MIB
from .layout import Layout

_LARGEST_COPIED = 256 * MIB
_SLOW_TO_CHECK = 16 * MIB
_COMPILED = (".so", ".pyd", ".dylib")


@dataclass(frozen=True)
class Need:
    """A source or an input."""

    name: str
    is_source: bool
    sha256: str | None = None
    sample_sha256: str | None = None
    size: int | None = None
    count: int = 1

    @property
    def is_known(self) -> bool:
        """Whether there is a digest by which to recognise it."""
        return bool(self.sha256 or self.sample_sha256) and self.name != THE_REST

    @property
    def is_slow_to_check(self) -> bool:
        return (self.size or 0) >= _SLOW_TO_CHECK

    @property
    def is_compiled(self) -> bool:
        return self.is_source and self.name.endswith(_COMPILED)

    def is_like(self, digest: Digest) -> bool:
        """Return whether a digest agrees with the recorded one, as far as that goes."""
        return self.sha256 == digest.sha256 if self.sha256 else self.sample_sha256 == digest.sample_sha256


def _source(name: str, text: str | None) -> Need:
    kind, _, digest = (text or "").rpartition(":")
    return Need(name, True, sample_sha256=digest) if kind else Need(name, True, sha256=digest or None)


def _library_path(record: EnvironmentConfig, name: str, layout: Layout) -> str | None:
    """Return the recorded name of a shared library, if a recorded variable shows where it lay."""
    variables, cwd = record.environment_variables or {}, record.cwd or layout.root
    places = [Path(folder, name) for folder in variables.get("LD_LIBRARY_PATH", "").split(":") if folder]
    places += (Path(file) for file in variables.get("LD_PRELOAD", "").split(":") if file.endswith(name))
    paths = [os.path.normpath(cwd / place) for place in places]
    return next(filter(os.path.isfile, paths), paths[0] if len(paths) == 1 else None)


def needs_of(record: EnvironmentConfig, layout: Layout) -> list[Need]:
    """Return the run's sources and then its inputs, without those from the Hugging Face cache."""
    run, needs = record.run, list[Need]()
    if run is not None:
        needs += (
            _source(name, digest) for name, digest in (run.sources or {}).items() if not name.startswith("<")
        )
        needs += (_source(SITE_PREFIX + name, digest) for name, digest in (run.edited_files or {}).items())
        libraries = (run.libraries or {}).items()
        needs += (
            _source(_library_path(record, name, layout) or f"/unknown/{name}", digest)
            for name, digest in libraries
        )
    inputs = record.inputs or {}
    for path in failed_paths(record):
        for prefix, start in (("run.sources.", ""), ("run.edited_files.", SITE_PREFIX), ("inputs.", "")):
            if path.startswith(prefix) and path.removeprefix(prefix) not in inputs and "://" not in path:
                needs.append(Need(start + path.removeprefix(prefix), prefix != "inputs."))
    for name, item in inputs.items():
        if item.type not in ("hub", "missing"):
            needs.append(Need(name, False, item.sha256, item.sample_sha256, item.size, item.file_count or 1))
    for need in needs:
        member_of(need.name)
    return needs


def secrets_read_by(record: EnvironmentConfig) -> list[str]:
    """Return the files, such as `.env`, that the run read and that its record names without a digest."""
    paths = (path for path in record.not_recorded or () if path.startswith("inputs."))
    names = (path.removeprefix("inputs.") for path in paths if not path.endswith(".sha256"))
    return [name for name in names if is_named_like_secret(name)]


def hub_revisions(record: EnvironmentConfig) -> dict[str, str]:
    """Return the revision of each repository that the run took from the Hugging Face cache."""
    return {name: item.revision for name, item in (record.inputs or {}).items() if item.revision}


@dataclass(frozen=True)
class Found:
    """A place where a need is met, and which of a folder's files belong to it."""

    path: Path
    older_than_ns: float = math.inf

    def counts(self, _: str, info: os.stat_result) -> bool:
        return info.st_mtime_ns < self.older_than_ns

    def files(self) -> Iterator[tuple[Path, Path]]:
        """Yield each file, with its path from the folder that holds `path`."""
        if self.path.is_file():
            yield self.path, Path(self.path.name)
            return
        folder, suffix = split_files_of_suffix(str(self.path))
        for file, info in files_below(folder, Budget(math.inf), is_deep=suffix is None):
            if self.counts(file, info) and suffix in (None, suffix_of(file)):
                yield Path(file), Path(file).relative_to(self.path.parent)


def _is_met(need: Need, found: Found) -> bool:
    # A file that is known by its samples alone is not read whole.
    budget = Budget(math.inf, 1 << 62 if need.sha256 else -1)
    try:
        if need.size is not None and found.path.is_file() and found.path.stat().st_size != need.size:
            return False
        return need.is_like(digest_input(str(found.path), budget, found.counts))
    except (OSError, NshenvError):
        return False


def find(need: Need, places: Sequence[Path], record: EnvironmentConfig) -> Found | None:
    """Return the first of some places that holds what the run had. A folder may also hold what the run added."""
    run = record.run
    started_ns = [run.started_at.timestamp() * 1e9] if run is not None and run.started_at else []
    for path in places if need.is_known else ():
        for limit in (math.inf, *([] if path.is_file() else started_ns)):
            if _is_met(need, Found(path, limit)):
                return Found(path, limit)
    return None


def original_places(need: Need, record: EnvironmentConfig, layout: Layout) -> list[Path]:
    """Return where the original run had a file."""
    if need.name.startswith(SITE_PREFIX):
        sites = dict.fromkeys(item.path for item in (record.python_packages or {}).values() if item.path)
        return [site / need.name.removeprefix(SITE_PREFIX) for site in sites]
    snapshot = record.snapshot.snapshot_dir if record.snapshot is not None else None
    return [layout.original(need.name), *([snapshot / need.name] if snapshot else ())]


def clear_way_to(target: Path, dest: Path) -> None:
    """Remove a link on the way to a path in the destination, so that nothing is written through it."""
    for step in (*reversed(target.relative_to(dest).parents), target.relative_to(dest)):
        if (
            step.parts
            and (dest / step).is_symlink()
            and not (dest / step).resolve().is_relative_to(dest.resolve())
        ):
            (dest / step).unlink()
    target.parent.mkdir(parents=True, exist_ok=True)


def put(need: Need, found: Found, target: Path, dest: Path, *, may_link: bool) -> None:
    """Copy a need to its place; or link a large one, if the run did not write to it."""
    clear_way_to(target, dest)
    is_whole = found.older_than_ns == math.inf and found.path.exists()
    if may_link and is_whole and (need.size or 0) > _LARGEST_COPIED and not os.path.lexists(target):
        target.symlink_to(found.path.resolve())
        return
    for file, relative in found.files():
        # The top folder, or the one file, may have another name here.
        inner = relative.parts[1:] if found.path.exists() else ("..", *relative.parts)
        place = Path(os.path.normpath(target.joinpath(*inner)))
        clear_way_to(place, dest)
        place.unlink(missing_ok=True)  # uv links a package's files to its cache.
        shutil.copy(file, place)

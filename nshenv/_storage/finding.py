"""Finding the runs that a path stands for. Every command finds them here."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import RECORD
from .._regex import regex
from .._system.errors import NshenvError
from .._system.files import PathLike, read_start
from .._system.folders import ENVIRONMENT_MARKERS, TOOL_FOLDERS
from .._system.text import listing, natural_key, printable
from .._system.time_limit import keep_alive
from . import documents, formats
from .checkpoints import is_sharded_checkpoint
from .formats import hydra, mlflow_database
from .numbering import DEFAULT_FILENAME, REFUSED_SUFFIX, attempt_number
from .search import find_record

_COPY_IN_CHECKPOINT = regex(r"checkpoint-[0-9]+")
_LATER_ATTEMPT = regex(r"_v[0-9]+(?=\.json$)")
_BYTES_TO_RECOGNISE = 256
_START_OF_A_RECORD = b'{"schema_version":'

_log = logging.getLogger("nshenv")


@dataclass(frozen=True, slots=True)
class RunFiles:
    """Where one run's records lie."""

    name: str
    """The run's folder, or a record that lies alone."""
    attempts: tuple[str, ...]
    """The files, oldest first. For another tool's run or a sharded checkpoint, its folder."""
    refused: tuple[str, ...] = ()
    """Those of them that were not allowed to run."""
    is_config_only: bool = False
    """Whether it is an output folder of Hydra's, which stands for a run only if nothing else there does."""

    @property
    def accepted(self) -> tuple[str, ...]:
        """The attempts that were allowed to run; if none was, all."""
        return tuple(file for file in self.attempts if file not in self.refused) or self.attempts


def _start_of(path: str, size: int) -> bytes:
    """Return a file's first bytes; for JSON, which may be UTF-16, without the zeros."""
    try:
        start = read_start(path, size) or b""
    except OSError:
        return b""
    return start.replace(b"\0", b"") if path.endswith(".json") else start


def _is_record_or_pack(path: str) -> bool:
    start = _start_of(path, _BYTES_TO_RECOGNISE) if path.endswith((".zip", ".json")) else b""
    if path.endswith(".zip"):
        return start.startswith(b"PK") and start[30:].startswith(RECORD.encode())
    return b'"schema_version"' in start and b'"captured_at"' in start


def _holds_other_record(path: str) -> bool:
    """Return whether a JSON file is a config with a record in it, or another tool's record."""
    with contextlib.suppress(NshenvError):
        return b"python" in _start_of(path, documents.MAX_SIZE) and bool(
            find_record(formats.read(path), path)
        )
    return False


def _is_cut_off_at_its_start(path: str) -> bool:
    start = b"".join(_start_of(path, _BYTES_TO_RECOGNISE).split())
    return _START_OF_A_RECORD.startswith(start) or (
        start.startswith(_START_OF_A_RECORD) and b"}" not in start
    )


def _records_among(files: dict[str, os.DirEntry[str]], was_named: bool) -> list[str]:
    """Return the names of the records in a folder. Only one that the user named is worth parsing other files for."""
    attempts = {name for name in files if attempt_number(name) is not None}
    names = attempts | {name for name in files.keys() - attempts if _is_record_or_pack(files[name].path)}
    if was_named and not attempts:
        others = [name for name in files.keys() - names if name.endswith(".json") and files[name].is_file()]
        names.update(name for name in others if _holds_other_record(files[name].path))
        # Among the records of a job's nodes, a damaged one must not be passed over.
        names |= {name for name in others if names and _is_cut_off_at_its_start(files[name].path)}
    return sorted(names, key=lambda name: natural_key(name.removesuffix(".json")))


def _runs_in(folder: str, files: dict[str, os.DirEntry[str]], was_named: bool) -> Iterator[RunFiles]:
    """Yield the run whose folder this is, and each series of records under another name."""
    series: dict[str, list[str]] = {}
    for name in _records_among(files, was_named):
        first = _LATER_ATTEMPT.sub("", name)
        is_series = first in files or first == DEFAULT_FILENAME
        series.setdefault(first if is_series else name, []).append(name)
    for first, names in series.items():
        paths = {name: os.path.normpath(files[name].path) for name in names}
        refused = [paths[name] for name in names if name.removesuffix(".json") + REFUSED_SUFFIX in files]
        name = folder if first == DEFAULT_FILENAME else os.path.normpath(os.path.join(folder, first))
        yield RunFiles(name, tuple(paths.values()), tuple(refused))


def _runs_in_file(path: str, was_named: bool) -> list[RunFiles]:
    """Return the runs in mlflow's database. Any other file that the user named is one run, or says why it is not."""
    itself = [RunFiles(path, (path,))]
    if not mlflow_database.is_database(Path(path)):
        return itself if was_named else []
    try:
        names = [os.path.join(path, run) for run in mlflow_database.run_ids(Path(path))]
    except documents.NoRecordError:
        names = []
    except NshenvError:
        return itself if was_named or "mlflow" in os.path.basename(path) else []
    return [RunFiles(name, (name,)) for name in names] or (itself if was_named else [])


def _without_stand_ins(runs: list[RunFiles]) -> list[RunFiles]:
    """Leave out each Hydra folder that has a fuller record in it or beneath it."""
    if not any(run.is_config_only for run in runs):
        return runs
    recorded = [Path(run.name) for run in runs if not run.is_config_only]
    taken = {folder for path in recorded for folder in (path, *path.parents)}
    return [run for run in runs if not (run.is_config_only and Path(run.name) in taken)]


def _walk(
    top: str, was_named: bool, enters_runs: bool, walked: set[str], links: list[str]
) -> Iterator[RunFiles]:
    """Yield the runs beneath a folder. Links to folders are put off into `links`, so that a run has its real name."""
    waiting = [(top, os.path.realpath(top), False)]
    while waiting:
        folder, real, is_in_run = waiting.pop()
        keep_alive()
        if real in walked:
            continue
        walked.add(real)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            _log.warning("%s is passed over: %s", folder, error.strerror)
            continue
        is_top = was_named and folder == top
        if not is_top and not entries.keys().isdisjoint(ENVIRONMENT_MARKERS):
            continue
        has_attempts = any(attempt_number(name) is not None for name in entries)
        tracker = None if has_attempts else formats.tracker_of(Path(folder), list(entries))
        if tracker is hydra:
            yield RunFiles(folder, (folder,), is_config_only=True)
        elif tracker or (is_top and is_sharded_checkpoint(Path(folder))):
            yield RunFiles(folder, (folder,))
            continue
        files = {name: entry for name, entry in entries.items() if not entry.is_dir(follow_symlinks=False)}
        yield from _runs_in(folder, files, is_top)
        is_in_run = is_in_run or has_attempts
        if is_top and is_in_run and not enters_runs:
            return
        for name, entry in entries.items():
            if (
                name.startswith(".")
                or name in TOOL_FOLDERS
                or (is_in_run and _COPY_IN_CHECKPOINT.fullmatch(name))
            ):
                continue
            if name not in files:
                waiting.append((os.path.normpath(entry.path), os.path.join(real, name), is_in_run))
            elif entry.is_symlink() and os.path.isdir(entry.path):
                links.append(os.path.normpath(entry.path))
            elif name.endswith(mlflow_database.SUFFIXES):
                yield from _runs_in_file(os.path.normpath(entry.path), was_named=False)


def find_runs(paths: Iterable[PathLike], *, enters_runs: bool = False) -> list[RunFiles]:
    """Return each run at or beneath some paths, once, in order of name. A file is a record, or a store of them.

    A run's own folder stands for that run alone, unless `enters_runs` asks for those beneath it too.
    """
    texts = [str(Path(path)) for path in paths]

    def find() -> list[RunFiles]:
        walked: set[str] = set()
        links: list[str] = []
        runs: list[RunFiles] = []
        for path in texts:
            if os.path.isdir(path):
                runs += _walk(path, True, enters_runs, walked, links)
            else:
                runs += _runs_in_file(path, was_named=True)
        while links:
            runs += _walk(links.pop(0), False, enters_runs, walked, links)
        return sorted(_without_stand_ins(runs), key=lambda run: natural_key(run.name.removesuffix(".json")))

    with documents.naming(", ".join(texts[:3])):
        return documents.in_time(find)


class NoRunError(documents.UnreadableError):
    """A folder holds no record."""


def runs_at(path: object) -> list[RunFiles]:
    """Return the runs that a path stands for, or raise if there is none."""
    if not isinstance(path, str | os.PathLike):
        raise NshenvError(f"a run is a record or a path, not a {type(path).__name__}; unpack a list with *")
    runs = find_runs([path])
    if not runs:
        raise NoRunError(f"{printable(str(path))}: the folder holds no record, at any depth")
    return runs


def file_of(path: object) -> str:
    """Return the one file that a path stands for."""
    runs = runs_at(path)
    own = [run for run in runs if run.name == str(Path(str(path)))]
    if len(runs) > 1 and not own:
        names = listing((run.name for run in runs), 3)
        raise NshenvError(f"{printable(str(path))} holds {len(runs)} runs; name one of {names}")
    return (own or runs)[0].accepted[-1]


def files_at(
    path: object, latest: bool = False, *, with_refused: bool = True
) -> Iterator[tuple[str, str | None]]:
    """Yield each file that a path stands for and, if that stands for a whole run, the run's name.

    A run's folder stands for all its attempts, or with `latest` for the last that was accepted. A folder of runs
    stands for that one of each.
    """
    folder = str(Path(str(path)))
    runs = runs_at(path)
    own = [run for run in runs if run.name == folder]
    for run in own if latest and own else runs:
        is_beneath = os.path.dirname(run.attempts[0]) not in (folder, "") and run.attempts[0] != folder
        if (latest or is_beneath) and run.name != run.attempts[0]:
            yield run.accepted[-1], run.name
        else:
            yield from ((file, None) for file in (run.attempts if with_refused else run.accepted))

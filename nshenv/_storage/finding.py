"""Finding the runs that a path stands for. Every command finds them here."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import RECORD
from .._system.errors import NshenvError
from .._system.files import PathLike, read_start
from .._system.folders import ENVIRONMENT_MARKERS, TOOL_FOLDERS
from .._system.text import listing, natural_key, printable
from .._system.time_limit import keep_alive
from . import documents, formats
from .checkpoints import is_sharded_checkpoint
from .search import find_record

DEFAULT_FILENAME = "environment.json"
REFUSED_SUFFIX = ".refused"
"""Of the file that lies beside the record of an attempt which was not allowed to run."""

_COPY_IN_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")
_LATER_ATTEMPT = re.compile(r"_v[0-9]+(?=\.json$)")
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

    @property
    def accepted(self) -> tuple[str, ...]:
        """The attempts that were allowed to run; if none was, all."""
        return tuple(file for file in self.attempts if file not in self.refused) or self.attempts

    @property
    def last_accepted(self) -> str:
        return self.accepted[-1]


def attempt_number(name: str, filename: str = DEFAULT_FILENAME) -> int | None:
    """Return which attempt a file of this name records, given the first one's `filename`; None if none."""
    match = re.fullmatch(re.escape(filename.removesuffix(".json")) + r"(?:_v([0-9]{1,9}))?\.json", name)
    return int(match[1] or 0) if match else None


def _start_of(path: str, size: int) -> bytes:
    try:
        return read_start(path, size) or b""
    except OSError:
        return b""


def _is_record_or_pack(entry: os.DirEntry[str]) -> bool:
    if entry.name.endswith(".zip"):
        start = _start_of(entry.path, _BYTES_TO_RECOGNISE)
        return start.startswith(b"PK") and start[30:].startswith(RECORD.encode())
    if not entry.name.endswith(".json"):
        return False
    text = _start_of(entry.path, _BYTES_TO_RECOGNISE).replace(b"\0", b"")  # It may be UTF-16.
    return b'"schema_version"' in text and b'"captured_at"' in text


def _holds_other_record(entry: os.DirEntry[str]) -> bool:
    """Return whether a JSON file is a config with a record in it, or another tool's record."""
    if not entry.name.endswith(".json") or entry.is_dir():
        return False
    if b"python" not in _start_of(entry.path, documents.MAX_SIZE).replace(b"\0", b""):
        return False
    with contextlib.suppress(NshenvError):
        return bool(find_record(formats.read(entry.path), entry.path))
    return False


def _is_cut_off_at_its_start(entry: os.DirEntry[str]) -> bool:
    if not entry.name.endswith(".json") or not entry.is_file():
        return False
    start = b"".join(_start_of(entry.path, _BYTES_TO_RECOGNISE).split())
    return _START_OF_A_RECORD.startswith(start) or (
        start.startswith(_START_OF_A_RECORD) and b"}" not in start
    )


def _records_among(files: dict[str, os.DirEntry[str]], was_named: bool) -> list[str]:
    """Return the names of the records in a folder. Only one that the user named is worth parsing other files for."""
    names = [name for name in files if attempt_number(name) is not None]
    is_runs_folder = bool(names)
    names += [
        name for name, entry in files.items() if attempt_number(name) is None and _is_record_or_pack(entry)
    ]
    if was_named and not is_runs_folder:
        others = files.keys() - names
        names += [name for name in others if _holds_other_record(files[name])]
        # Among the records of a job's nodes, a damaged one must not be passed over.
        names += [name for name in others if names and _is_cut_off_at_its_start(files[name])]
    return sorted(set(names), key=lambda name: natural_key(name.removesuffix(".json")))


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


def _is_one_record(folder: str, names: list[str], was_named: bool) -> bool:
    """Return whether a folder is another tool's run, or a sharded checkpoint that the user named."""
    if was_named and is_sharded_checkpoint(Path(folder)):
        return True
    has_attempts = any(attempt_number(name) is not None for name in names)
    return not has_attempts and formats.may_be_tracked_run(names) and formats.is_tracked_run(Path(folder))


class _Search:
    """Walks folders. Links to folders are put off, so that a run goes by its real name."""

    def __init__(self, enters_runs: bool) -> None:
        self._enters_runs = enters_runs
        self._walked: set[str] = set()
        self.links: list[str] = []

    def walk(self, top: str, was_named: bool) -> Iterator[RunFiles]:
        waiting = [(top, os.path.realpath(top), False)]
        while waiting:
            folder, real, is_in_run = waiting.pop()
            keep_alive()
            if real in self._walked:
                continue
            self._walked.add(real)
            try:
                with os.scandir(folder) as found:
                    entries = list(found)
            except OSError as error:
                _log.warning("%s is passed over: %s", folder, error.strerror)
                continue
            is_top = was_named and folder == top
            names = [entry.name for entry in entries]
            if not is_top and any(name in ENVIRONMENT_MARKERS for name in names):
                continue
            if _is_one_record(folder, names, is_top):
                yield RunFiles(folder, (folder,))
                continue
            files = {entry.name: entry for entry in entries if not entry.is_dir(follow_symlinks=False)}
            runs = list(_runs_in(folder, files, is_top))
            yield from runs
            is_in_run = is_in_run or any(run.name == folder for run in runs)
            if is_top and is_in_run and not self._enters_runs:
                return
            for entry in entries:
                is_copy = is_in_run and _COPY_IN_CHECKPOINT.fullmatch(entry.name)
                if is_copy or entry.name.startswith(".") or entry.name in TOOL_FOLDERS:
                    continue
                if entry.name not in files:
                    waiting.append((os.path.normpath(entry.path), os.path.join(real, entry.name), is_in_run))
                elif entry.is_symlink() and os.path.isdir(entry.path):
                    self.links.append(os.path.normpath(entry.path))


def find_runs(paths: Iterable[PathLike], *, enters_runs: bool = False) -> list[RunFiles]:
    """Return each run at or beneath some paths, once, in order of name. A path that is no folder is a record.

    A run's own folder stands for that run alone, unless `enters_runs` asks for those beneath it too.
    """
    texts = [str(Path(path)) for path in paths]

    def find() -> list[RunFiles]:
        search = _Search(enters_runs)
        runs: list[RunFiles] = []
        for path in texts:
            runs += search.walk(path, was_named=True) if os.path.isdir(path) else [RunFiles(path, (path,))]
        while search.links:
            runs += search.walk(search.links.pop(0), was_named=False)
        return sorted(runs, key=lambda run: natural_key(run.name.removesuffix(".json")))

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
    return (own or runs)[0].last_accepted


def files_at(
    path: object, *, latest: bool = False, with_refused: bool = True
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
            yield run.last_accepted, run.name
        else:
            yield from ((file, None) for file in (run.attempts if with_refused else run.accepted))

"""Finding the runs beneath some folders."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import RECORD
from .._system.errors import NshenvError
from .._system.files import PathLike, read_start
from .folders import DEFAULT_FILENAME, REFUSED_SUFFIX, attempt_number
from .formats import is_tracked_run, may_be_tracked_run

_NEVER_RUNS = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_COPY_IN_CHECKPOINT = re.compile(r"checkpoint-[0-9]+")
_LATER_ATTEMPT = re.compile(r"_v[0-9]+(?=\.json$)")
_BYTES_TO_RECOGNISE = 256

_log = logging.getLogger("nshenv")


@dataclass(frozen=True, slots=True)
class Run:
    """A run's folder, or a record that lies alone."""

    name: str
    file: str
    """Its newest attempt."""
    attempts: int = 1
    is_refused: bool = False


def _is_record_or_pack(entry: os.DirEntry[str]) -> bool:
    if not entry.name.endswith((".json", ".zip")):
        return False
    try:
        start = read_start(entry.path, _BYTES_TO_RECOGNISE) or b""
    except OSError:
        return False
    if entry.name.endswith(".zip"):
        return start.startswith(b"PK") and start[30:].startswith(RECORD.encode())
    text = start.replace(b"\0", b"")  # It may be UTF-16.
    return b'"schema_version"' in text and b'"captured_at"' in text


def _runs_in(folder: str, files: dict[str, os.DirEntry[str]]) -> Iterator[Run]:
    """Yield the run whose folder this is, and each series of records under another name."""
    series: dict[str, dict[int, str]] = {}
    for name, entry in files.items():
        first = _LATER_ATTEMPT.sub("", name)
        if first == DEFAULT_FILENAME or _is_record_or_pack(entry):
            first = first if first in files or first == DEFAULT_FILENAME else name
            series.setdefault(first, {})[attempt_number(name, first) or 0] = name
    for first, names in series.items():
        newest = names[max(names)]
        is_refused = newest.removesuffix(".json") + REFUSED_SUFFIX in files
        name = folder if first == DEFAULT_FILENAME else os.path.normpath(os.path.join(folder, first))
        yield Run(name, files[newest].path, len(names), is_refused)


def _walk(top: str, links: list[str], walked: set[str]) -> Iterator[Run]:
    """Yield the runs at and below a folder. Links to folders are put off, so that a run goes by its real name."""
    waiting = [(top, os.path.realpath(top), False)]
    while waiting:
        folder, real, is_in_run = waiting.pop()
        if real in walked:
            continue
        walked.add(real)
        try:
            with os.scandir(folder) as found:
                entries = list(found)
        except OSError as error:
            _log.warning("%s is passed over: %s", folder, error.strerror)
            continue
        if folder != top and any(entry.name in _ENVIRONMENT_MARKERS for entry in entries):
            continue
        files = {entry.name: entry for entry in entries if not entry.is_dir(follow_symlinks=False)}
        runs = list(_runs_in(folder, files))
        is_tracked = (
            not runs
            and may_be_tracked_run([entry.name for entry in entries])
            and is_tracked_run(Path(folder))
        )
        runs += [Run(folder, folder)] if is_tracked else []
        yield from runs
        is_in_run = is_in_run or any(run.name == folder for run in runs)
        for entry in entries:
            is_copy = (is_in_run and _COPY_IN_CHECKPOINT.fullmatch(entry.name)) or (
                is_tracked and entry.name == "files"
            )
            if is_copy or entry.name.startswith(".") or entry.name in _NEVER_RUNS:
                continue
            if entry.name not in files:
                waiting.append((os.path.normpath(entry.path), os.path.join(real, entry.name), is_in_run))
            elif entry.is_symlink() and os.path.isdir(entry.path):
                links.append(os.path.normpath(entry.path))


def find_runs(paths: Iterable[PathLike]) -> Iterator[Run]:
    """Yield each run at or beneath some paths, once. A path that is a file is taken for a record."""
    folders, walked = [], set[str]()
    for path in (str(Path(path)) for path in paths):
        if os.path.isdir(path):
            folders.append(path)
        elif os.path.exists(path):
            yield Run(path, path)
        else:
            raise NshenvError(f"{path}: there is no such file or folder")
    while folders:
        yield from _walk(folders.pop(0), folders, walked)

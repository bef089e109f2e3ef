"""Which run wrote a file. Files are known by their content, and the records are all that there is to go by."""

import bisect
import contextlib
import enum
import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .._model.document import Document
from .._model.types import parse_moment
from .._probes.inputs import (
    Budget,
    digest_input,
    digest_of_contents,
    files_below,
    split_files_of_suffix,
    suffix_of,
)
from .._system.errors import NshenvError
from .._system.files import PathLike, read_start
from .._system.text import listing, printable, with_raw_bytes
from . import documents, pointers
from .finding import find_runs
from .numbering import DEFAULT_FILENAME, attempt_number
from .run import Opener, Run

_CLOCK_SKEW = 2.0
"""Seconds by which the times of two machines may differ."""
_MOST_FILES_OF_A_FOLDER = 200
_FOLDERS_UP = 3

_log = logging.getLogger("nshenv")


@dataclass(eq=False, slots=True)
class Writer:
    """What one attempt wrote, as far as that takes to find it."""

    file: str
    root: str
    """The folder from which its names are relative, as it lies now."""
    started: float
    ended: float
    """Infinite if it is not known to have ended."""
    digests: dict[str, str] = field(default_factory=dict)
    """By name, of all that it left."""

    def path_of(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, with_raw_bytes(name)))

    def ran_at(self, moment: float) -> bool:
        return self.started - _CLOCK_SKEW <= moment <= self.ended + _CLOCK_SKEW


class Evidence(enum.Enum):
    """Why a run is taken for the writer of a file."""

    CONTENT = "content"
    SAMPLES = "samples"
    """The file is too large to hash, and its size and samples are equal."""
    PLACE = "place"
    """The run has no digest of it, but was writing there at the file's time."""
    EDITED = "edited"
    """The run wrote other content to that path."""


class Origin(NamedTuple):
    """The run that wrote a file, or some files of a folder."""

    writer: Writer
    names: list[str]
    """What the run's record calls them."""
    evidence: Evidence
    others: Sequence[Writer] = ()
    """The runs that wrote equal bytes."""


def _seconds(moment: str | None) -> float:
    return parse_moment(moment).timestamp() if moment else math.inf


def _keys_of(sha256: str | None, sample_sha256: str | None) -> list[str]:
    """Return a file's digests as a record spells those of outputs."""
    return list(filter(None, [sha256, sample_sha256 and f"inexact:{sample_sha256}"]))


def _folders_above(path: str) -> Iterator[str]:
    while (above := os.path.dirname(path)) != path:
        yield (path := above)


class Writers:
    """An index of what the known runs wrote. It reads the records that a path leads to when it is asked about that."""

    def __init__(self, folders: Iterable[PathLike] = ()) -> None:
        """`folders` are searched for more records, at any depth."""
        self._by_file: dict[str, Writer | None] = {}
        self._by_digest: defaultdict[str, list[tuple[Writer, str]]] = defaultdict(list)
        self._by_path: defaultdict[str, list[tuple[Writer, str]]] = defaultdict(list)
        self._sorted_paths: list[str] = []
        self._searched: set[object] = set()
        self._opener = Opener()
        self._runs: dict[str, Run] = {}
        for folder in folders:
            if not os.path.isdir(folder):
                raise NshenvError(f"{printable(str(folder))}: there is no such folder")
        self._add_all(file for run in find_runs(folders, enters_runs=True) for file in run.attempts)
        self._search_from(os.getcwd())

    # Reading the records

    def _index(self, file: str, document: Document, checkout: str | None) -> Writer | None:
        run = document.get("run")
        if not run or not run.get("command"):
            return None
        root = with_raw_bytes((document.get("git") or {}).get("root") or run.get("cwd") or "/")
        if checkout and not os.path.isdir(root):
            root = checkout  # It has been moved.
        digests = {**(run.get("other_outputs") or {}), **(run.get("outputs") or {})}
        writer = Writer(file, root, _seconds(run.get("started_at")), _seconds(run.get("ended_at")), digests)
        for name, digest in digests.items():
            self._by_digest[digest].append((writer, name))
        for name in dict.fromkeys([*digests, *(run.get("written_paths") or ())]):
            self._by_path[writer.path_of(name)].append((writer, name))
        return writer

    def _add_all(self, files: Iterable[str], checkout: str | None = None) -> None:
        gone = []
        damaged = []
        for file in map(os.path.abspath, files):
            if file in self._by_file or not file.endswith(".json"):
                continue
            self._by_file[file] = None
            try:
                content = read_start(file, documents.MAX_SIZE)
                if content is None:
                    gone.append(file)
                else:
                    self._by_file[file] = self._index(file, json.loads(content), checkout)
            except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
                damaged.append(file)
        for names, what in ((gone, "pointers to records that are gone"), (damaged, "damaged records")):
            if names:
                _log.warning("Passed over %s: %s", what, listing(sorted(map(shown, names))))

    def _search_from(self, path: str) -> None:
        """Add the records that the pointers of a path's repository lead to, and those that lie beside or above it."""
        if os.path.dirname(path) in self._searched:
            return
        self._searched.add(os.path.dirname(path))
        for folder in pointers.folders_of_pointers(path):
            if folder not in self._searched:
                self._searched.add(folder)
                checkout = str(folder.parents[2]) if folder.parents[1].name == ".git" else None
                self._add_all(pointers.records_pointed_to(folder), checkout)
        for near in list(_folders_above(path))[:_FOLDERS_UP]:
            if os.path.isfile(f"{near}/{DEFAULT_FILENAME}"):
                names = [name for name in os.listdir(near) if attempt_number(name) is not None]
                self._add_all(f"{near}/{name}" for name in names)

    def run_of(self, writer: Writer) -> Run:
        if writer.file not in self._runs:
            run = self._runs[writer.file] = self._opener.open(writer.file)
            is_first = Path(writer.file).name == DEFAULT_FILENAME
            run.name = printable(shown(os.path.dirname(writer.file) if is_first else writer.file))
        return self._runs[writer.file]

    def writer_of(self, run: Run) -> Writer | None:
        """Return the entry of a run that was opened otherwise; None if it was not watched."""
        file = os.path.abspath(run.file) if run.file else f"<{id(run)}>"
        if self._by_file.get(file) is None:
            self._by_file[file] = self._index(file, run.document, None)
        self._runs.setdefault(file, run)
        return self._by_file[file]

    def _sound(self, candidates: Iterable[tuple[Writer, str]]) -> Iterator[tuple[Writer, str]]:
        """Yield those whose whole record can be read."""
        for writer, name in candidates:
            try:
                if self._by_file[writer.file]:
                    self.run_of(writer)
                    yield writer, name
            except NshenvError as error:
                self._by_file[writer.file] = None
                _log.warning("Passed over %s", error)

    # Finding

    def _by_content(self, keys: list[str], path: str, moment: float, reader: Writer | None) -> Origin | None:
        """Return the last run before a moment to leave some content. One that left it at this path comes first."""
        found = [item for key in keys for item in self._by_digest.get(key, ()) if item[0] is not reader]
        earlier = [item for item in found if item[0].started <= moment + _CLOCK_SKEW * (reader is None)]
        candidates = earlier if reader else earlier or found
        candidates.sort(key=lambda item: (item[0].path_of(item[1]) == path, item[0].started), reverse=True)
        for writer, name in self._sound(candidates):
            is_sampled = writer.digests[name].startswith("inexact")
            others = list(dict.fromkeys(other for other, _ in found if other is not writer))
            return Origin(writer, [name], Evidence.SAMPLES if is_sampled else Evidence.CONTENT, others)
        return None

    def _at_place(self, path: str, moment: float, reader: Writer | None) -> Iterator[tuple[Writer, str]]:
        """Yield the runs before a moment that wrote a path, or a folder above it in all its parts; the last first."""
        found = list(self._by_path.get(path, ()))
        for folder in _folders_above(path):
            # A run that has ended knows each of its files, unless they were too many.
            above = self._by_path.get(folder, ())
            found += (
                (writer, name) for writer, name in above if name in writer.digests or not writer.digests
            )
        found = [item for item in found if item[0] is not reader and item[0].started <= moment]
        return self._sound(sorted(found, key=lambda item: item[0].started, reverse=True))

    def of_file(self, path: str) -> Origin | None:
        """Return the run that wrote a file that is here."""
        self._search_from(path)
        info = os.stat(path)
        digest = digest_input(path, Budget(math.inf))
        origin = self._by_content(_keys_of(digest.sha256, digest.sample_sha256), path, info.st_mtime, None)
        # Any run may have left an empty file somewhere.
        if origin and (info.st_size or origin.writer.path_of(origin.names[0]) == path):
            return origin
        for writer, name in self._at_place(path, math.inf, None):
            has_digest = name in writer.digests and writer.path_of(name) == path
            if not has_digest and writer.ran_at(info.st_mtime):
                return Origin(writer, [name], Evidence.PLACE)
            if has_digest or name in writer.digests:
                return Origin(writer, [name], Evidence.EDITED)
        return None

    def of_path(self, given: PathLike) -> list[Origin]:
        """Return the run that wrote a file, or those that wrote the files of a folder, with the last one first."""
        path = os.path.abspath(given)
        if not os.path.isdir(path):
            return list(filter(None, [self.of_file(path)]))
        files = sorted(files_below(path, Budget(math.inf)), key=lambda file: -file[1].st_mtime)
        by_writer: dict[Writer, Origin] = {}
        for file, _ in files[:_MOST_FILES_OF_A_FOLDER]:
            with contextlib.suppress(OSError):
                if origin := self.of_file(file):
                    known = by_writer.setdefault(origin.writer, origin._replace(names=[], others=()))
                    known.names.extend(name for name in origin.names if name not in known.names)
                    if origin.evidence is Evidence.EDITED:
                        by_writer[origin.writer] = known._replace(evidence=Evidence.EDITED)
        return sorted(by_writer.values(), key=lambda origin: -origin.writer.started)

    def _within_folder(self, path: str, reader: Writer) -> list[Origin]:
        """Return the runs that were the last, before a reader began, to write each file of a folder."""
        folder, suffix = split_files_of_suffix(path)
        if len(self._sorted_paths) != len(self._by_path):
            self._sorted_paths = sorted(self._by_path)
        # `0` is the character after the slash.
        first, last = (bisect.bisect_left(self._sorted_paths, folder + end) for end in "/0")
        names: dict[Writer, list[str]] = {}
        for file in self._sorted_paths[first:last]:
            is_part = suffix is None or (os.path.dirname(file) == folder and suffix_of(file) == suffix)
            writer, name = (
                next(self._at_place(file, reader.started, reader), (None, "")) if is_part else (None, "")
            )
            if writer and name in writer.digests:
                names.setdefault(writer, []).append(name)
        return [Origin(writer, own, Evidence.PLACE) for writer, own in names.items()]

    def of_input(self, reader: Writer, name: str, fields: dict[str, Any]) -> list[Origin]:
        """Return the run that wrote an input as a later run read it; for a folder, perhaps several."""
        if "://" in name or fields.get("type") in ("missing", "rest") or fields.get("size") == 0:
            return []
        path = reader.path_of(name)
        self._search_from(path)
        keys = _keys_of(fields.get("sha256"), fields.get("sample_sha256"))
        if origin := self._by_content(keys, path, reader.started, reader):
            return [origin]
        if fields.get("type") == "folder":
            parts = self._within_folder(path, reader)
            start = len(split_files_of_suffix(path)[0]) + 1
            contents = [
                (part.writer.path_of(n)[start:], part.writer.digests[n]) for part in parts for n in part.names
            ]
            is_whole = digest_of_contents(contents) == fields.get("sha256")
            return [part._replace(evidence=Evidence.CONTENT) for part in parts] if is_whole else parts
        for writer, output in self._at_place(path, reader.started, reader):
            is_other_content = bool(keys) and output in writer.digests and writer.path_of(output) == path
            return [Origin(writer, [output], Evidence.EDITED if is_other_content else Evidence.PLACE)]
        return []

    def overwriter_of(self, path: str) -> Writer | None:
        """Return the run that wrote what is at a path now, if that is known for sure."""
        with contextlib.suppress(OSError, NshenvError):
            origin = self.of_file(path) if os.path.isfile(path) else None
            if (
                origin
                and origin.evidence is not Evidence.EDITED
                and origin.writer.path_of(origin.names[0]) == path
            ):
                return origin.writer
        return None


def shown(path: str) -> str:
    """Return a path from the working directory, unless that is the longer way to say it."""
    return min(os.path.relpath(path), path, key=len)


def run_that_wrote(path: PathLike, error: NshenvError) -> Run:
    """Return the run behind a file or folder that is no record. `error` says why it is none."""
    writers = Writers()
    origins = writers.of_path(path) if os.path.isfile(path) or os.path.isdir(path) else []
    if not origins:
        if isinstance(error, documents.MalformedError) and not str(path).endswith(".json"):
            raise NshenvError(f"{error}; and no run is known to have written it") from error
        raise error
    run = writers.run_of(origins[0].writer)
    if origins[0].evidence is Evidence.EDITED:
        raise NshenvError(
            f"{path} has been edited since {run.name} wrote it, so it cannot stand for that run; name the run itself"
        )
    run.output = Path(path)
    return run


def open_run(source: Any) -> Run:
    """As `Run.open`, but a run's output stands for that run."""
    try:
        return Run.open(source)
    except NshenvError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        return run_that_wrote(source, error)

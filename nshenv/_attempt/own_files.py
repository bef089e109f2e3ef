"""Which files are a run's own, such as its checkpoints. That they change between attempts is no drift."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from .._compare.results import looks_like_checkpoint
from .._model.arguments import RUN_FOLDER
from .._model.document import Document, value_at
from .._model.types import parse_moment
from .._probes.inputs import Budget, Project, files_below, split_files_of_suffix
from .._probes.request import RUN_DIRECTORIES
from .._system.arguments import absolute
from .._watch.logs import writes_left_in
from .._watch.paths import ancestors, is_within
from .._watch.writes import WRITTEN_NATIVELY

_CLOCK_SKEW = 1.0
"""Seconds by which a file's time may be off."""


def started_at(document: Document) -> float:
    """Return when an attempt began, in seconds since 1970."""
    moment = document.get("captured_at")
    return parse_moment(moment).timestamp() if moment else 0.0


def _ran_at(document: Document, moment: float) -> bool:
    """Return whether an attempt may have been running at some moment. The end of a killed one is not known."""
    ended_at = value_at(document, "run", "ended_at")
    end = parse_moment(ended_at).timestamp() if ended_at else math.inf
    return started_at(document) - _CLOCK_SKEW <= moment <= end + _CLOCK_SKEW


def _is_left_by(writers: Sequence[Document], name: str) -> bool:
    """Return whether a file, or the newest in a folder, was written while one of some attempts ran, or is gone."""
    if not writers:
        return False
    path = split_files_of_suffix(name)[0]
    with contextlib.suppress(OSError, ValueError):  # The second is for an empty folder.
        files = files_below(path, Budget(math.inf)) if os.path.isdir(path) else [(path, os.stat(path))]
        modified = max(info.st_mtime for _, info in files)
        return any(_ran_at(attempt, modified) for attempt in writers)
    return True


class OwnFiles:
    """The files in a run's folders, and those that one of its attempts wrote and nobody has changed since."""

    def __init__(self, now: Document, earlier: Sequence[Document], run_dir: Path, project: Project) -> None:
        self._now = now
        self._attempts = [now, *earlier] if value_at(now, "run", "ended_at") else earlier
        self._left_in_logs = functools.cache(lambda: set(writes_left_in(run_dir)))
        self.path_of = project.path_of
        self._name_of = project.name_of
        self._written: dict[int, set[str]] = {}
        # A trainer's root folder is often the project itself.
        broad = (*project.folders, now.get("cwd") or "/", os.path.expanduser("~"))
        folders = filter(None, (str(run_dir), *map(now.get, RUN_DIRECTORIES)))
        self._folders = [folder for folder in folders if not any(is_within(path, folder) for path in broad)]
        first_inputs = (earlier[-1].get("inputs") if earlier else None) or {}
        self._given = {name for name, fields in first_inputs.items() if fields.get("type") != "missing"}
        """What the first attempt read was given to the run."""

    def source_path_of(self, name: str) -> str:
        """Return where a recorded source lies, which is in the snapshot if this attempt runs from one."""
        snapshot = value_at(self._now, "snapshot", "snapshot_dir")
        if snapshot and os.path.exists(os.path.join(snapshot, name)):
            return os.path.join(snapshot, name)
        return self.path_of(name)

    def _is_written_by(self, attempt: Document, path: str) -> bool:
        """Return whether an attempt was seen to write a file, or to make a folder above it."""
        if id(attempt) not in self._written:
            written = set(map(self.path_of, value_at(attempt, "run", "written_paths") or ()))
            if not value_at(attempt, "run", "ended_at"):
                written |= self._left_in_logs()
            self._written[id(attempt)] = written
        return not self._written[id(attempt)].isdisjoint((path, *ancestors(path)))

    def is_own(self, name: str) -> bool:
        """Return whether a recorded input is the run's own."""
        if "://" in name:
            return False
        path = self.path_of(name)
        is_checkpoint = looks_like_checkpoint(name)
        if is_within(path, *self._folders) and (is_checkpoint or name not in self._given):
            return True
        if is_checkpoint and name not in self._given:
            return _is_left_by(self._attempts, path)  # Native code and unwatched attempts write unseen.
        return self.is_output(name)

    def is_output(self, name: str) -> bool:
        """Return whether an attempt was seen to write a file, and nobody has changed it since."""
        path = self.path_of(name)
        writers = [attempt for attempt in self._attempts if self._is_written_by(attempt, path)]
        return _is_left_by(writers, path)

    def is_named_by(self, argument: str) -> bool:
        """Return whether an argument, as a record spells it, is the path of one of the run's own files."""
        if argument.startswith(RUN_FOLDER):
            argument = f"{self._now.get('base_dir')}{argument.removeprefix(RUN_FOLDER)}"
        return self.is_own(self._name_of(absolute(argument, self._now.get("cwd") or "/")))

    def not_written_by(self, before: Document) -> Callable[[str, os.stat_result], bool]:
        """Return a test of which files in a folder count, so that its digest compares with an earlier attempt's."""
        attempts = [before, self._now] if value_at(self._now, "run", "ended_at") else [before]

        def counts(path: str, info: os.stat_result) -> bool:
            for attempt in attempts:
                has_library = value_at(attempt, "run", "watched_by") == "library"
                is_written = self._is_written_by(attempt, path) or (
                    not has_library and path.endswith(WRITTEN_NATIVELY)
                )
                if is_written and info.st_mtime >= started_at(attempt) and _ran_at(attempt, info.st_mtime):
                    return False
            return True

        return counts

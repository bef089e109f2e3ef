"""What a run left behind: its results, its logs, and where it wrote."""

import contextlib
import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._probes.inputs import Budget
from .._storage.contents import digest_of_values
from .._storage.values import APPENDED
from .._system.files import MIB, open_regular
from .._system.time_limit import deadline_in, remaining
from .classify import Category, Classifier
from .paths import ancestors, is_within, outermost
from .usage import DigestOrReason, digest_or_reason

_SECONDS_TO_HASH = 20.0
_SECONDS_FOR_VALUES = 5.0
_MOST_APPENDED = 64 * MIB
_MOST_WRITTEN = 1000
_MOST_FOLDERS = 100
_NO_RESULTS = (Category.LOG, Category.CACHE)
_USERS = (Category.OUTPUT, Category.LOG, Category.SECRET)


def _size(path: str) -> float:
    with contextlib.suppress(OSError):
        return math.inf if os.path.isdir(path) else os.path.getsize(path)
    return 0


class Outputs:
    """The files that a run has written and that are there now. `name_of` gives what a record calls a path."""

    def __init__(self, classifier: Classifier, name_of: Callable[[str], str], project: Sequence[str]) -> None:
        self._classifier = classifier
        self._writes = classifier.writes
        self._name_of = name_of
        self._project = project
        self._all_left = self._writes.left_behind()
        self._left = self._users(self._all_left)

    def _users(self, paths: Iterable[str]) -> list[str]:
        """Return those of some paths that are there, and are neither a tool's nor temporary."""
        of_write = self._classifier.of_write
        return [path for path in sorted(paths) if of_write(path).category in _USERS and os.path.lexists(path)]

    def digests(self) -> tuple[dict[str, DigestOrReason], dict[str, DigestOrReason]]:
        """Return the digests of the results, and of the other files, by name. The smallest get the budget first."""
        budget = Budget(deadline_in(_SECONDS_TO_HASH))
        paths = sorted({*self._all_left, *self._writes.declared}, key=lambda path: (_size(path), path))
        categories = {path: self._classifier.of_write(path).category for path in paths}

        def is_new(_: str, info: os.stat_result) -> bool:
            return info.st_ctime_ns >= self._writes.started_ns

        def digest(path: str) -> DigestOrReason:
            is_declared = path in self._writes.declared
            return digest_or_reason(path, budget) if is_declared else digest_or_reason(path, budget, is_new)

        results = {self._name_of(path): digest(path) for path in paths if categories[path] is Category.OUTPUT}
        others = {self._name_of(path): digest(path) for path in paths if categories[path] in _NO_RESULTS}
        return results, {name: result for name, result in others.items() if not isinstance(result, str)}

    def digests_of_values(self) -> dict[str, str]:
        """Return a digest of what each table and checkpoint among the results says, as far as there is time."""
        deadline = deadline_in(_SECONDS_FOR_VALUES)
        digests = {}
        for path in sorted({*self._left, *self._writes.declared}, key=lambda path: (_size(path), path)):
            is_result = self._classifier.of_write(path).category is Category.OUTPUT
            if is_result and remaining(deadline) and (digest := self._digest_of_values(path)):
                digests[self._name_of(path)] = digest
        return digests

    def _digest_of_values(self, path: str) -> str | None:
        earlier_size = self._writes.earlier_sizes.get(path, 0)
        if not 0 < _size(path) - earlier_size <= _MOST_APPENDED or not earlier_size:
            return digest_of_values(path)
        with contextlib.suppress(OSError), open_regular(path) as file:
            file.seek(earlier_size)
            return APPENDED + hashlib.sha256(file.read()).hexdigest()
        return None

    def with_numbers(self) -> list[str]:
        """Return the files in which to look for metrics."""
        return [
            path for path in self._left if self._classifier.of_write(path).category is not Category.SECRET
        ]

    def _written_paths(self) -> list[str]:
        """Return the outermost folders that the run made, and the files that it wrote outside those."""
        made = self._writes.made_folders
        files = [path for path in self._left if made.isdisjoint((path, *ancestors(path)))]
        paths = self._users(outermost(made)) + files
        return sorted(map(self._name_of, paths[:_MOST_WRITTEN]))

    def _written_folders(self) -> list[str]:
        """Return the outermost folders that the run wrote to and left behind."""
        classifier = self._classifier
        own = outermost(self._writes.made_folders | self._writes.declared)
        left = self._users(own.union(map(os.path.dirname, self._left)))
        folders = [folder for folder in left if os.path.isdir(folder) and not classifier.is_temporary(folder)]
        enclosing = {folder for folder in folders if not classifier.is_broad(folder)}
        names = [self._name_of(folder) for folder in folders if enclosing.isdisjoint(ancestors(folder))]
        return sorted(names, key=lambda name: (not os.path.isabs(name), name))[:_MOST_FOLDERS]

    def _expected_folders(self) -> list[str]:
        """Return the folders that the run wrote into and found there, which a rerun must provide."""
        made = self._writes.made_folders
        parents = {*self._writes.folders, *map(os.path.dirname, made | self._writes.declared)}
        found_there = self._users(path for path in parents if made.isdisjoint((path, *ancestors(path))))
        names = [self._name_of(folder) for folder in found_there if not self._classifier.is_broad(folder)]
        return sorted(names)[:_MOST_FOLDERS]

    def _written_outside(self) -> list[str]:
        """Return where the run's files lie outside the project, also if a link in the project leads there."""
        real_paths = map(os.path.realpath, self._left)
        paths = set(self._users(path for path in real_paths if not is_within(path, *self._project)))
        while len(paths) > _MOST_FOLDERS:
            paths = set(map(os.path.dirname, paths))
        return sorted(paths)

    def places(self) -> dict[str, Any]:
        """Return the record's fields that say where the run wrote."""
        return {
            "are_outputs_declared": bool(self._writes.declared),
            "written_paths": self._written_paths(),
            "written_folders": self._written_folders(),
            "expected_folders": self._expected_folders(),
            "written_outside": self._written_outside(),
        }

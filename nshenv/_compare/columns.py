"""Choosing the fields that differ among many runs, one column to a cause."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._model.knowledge import UNLISTED_PACKAGES
from .._model.paths import FieldPath, dotted, matcher
from .._system.text import natural_key
from .causes import COMMIT, EDITS, parameter_for
from .run_values import GATHERED_WHILE_RUNNING, Values

UNKNOWN: Any = object()
"""In a column, the cell of a run whose record says nothing about that path."""

_FIRST = ("params.", "run.arguments.", "run.variables.", "seed", "inputs.", "git.", "python_packages.")


@dataclass(frozen=True, slots=True)
class Cells:
    """One run's values."""

    packages: Values
    """Shared between the runs that have the same packages."""
    others: Values
    unknown: tuple[str, ...]
    ended_early: bool


def _cell(run: Cells, path: FieldPath) -> Any:
    value = (run.packages if path[0] == "python_packages" else run.others).get(path)
    if value is not None:
        return value
    is_unlisted = path[0] == "python_packages" and UNLISTED_PACKAGES in run.unknown
    is_not_reached = run.ended_early and path[0] in GATHERED_WHILE_RUNNING and path[1] != "arguments"
    return UNKNOWN if is_unlisted or is_not_reached or matcher(run.unknown)(path) else None


def _candidates(runs: Sequence[Cells]) -> set[FieldPath]:
    """Return the paths whose value is not the same in all runs, whether or not all of them know it."""
    paths: set[FieldPath] = set()
    for tables in (
        [run.others for run in runs],
        list({id(run.packages): run.packages for run in runs}.values()),
    ):
        for table in tables[1:]:
            paths.update(path for path, value in table.items() if tables[0].get(path) != value)
            paths.update(tables[0].keys() - table.keys())
    return paths


def _causes_of(path: FieldPath) -> list[FieldPath]:
    """Return the paths that together would explain a difference in this one."""
    if path[0] == "python_packages":
        return {"git": [COMMIT, EDITS], "version": []}.get(path[2], [(*path[:2], "version")])
    if path[:2] == ("run", "sources") or path[-1] == "source_sha256":
        return [COMMIT, EDITS]
    if path[:2] == ("run", "arguments"):
        return [parameter_for(path[2])]
    if path[0] == "inputs" and path[-1] == "sample_sha256":
        return [(*path[:-1], "sha256")]
    return [("python_packages", "torch", "version")] if path == ("torch", "version") else []


def _follows_from(column: list[Any], causes: list[list[Any]]) -> bool:
    """Return whether runs that agree in their causes always agree in this column."""
    seen: dict[str, Any] = {}
    for value, *given in zip(column, *causes, strict=True):
        if value is not UNKNOWN and (UNKNOWN in given or seen.setdefault(repr(given), value) != value):
            return False
    return bool(causes)


def _varies(column: list[Any]) -> bool:
    known = [value for value in column if value is not UNKNOWN]
    return any(value != known[0] for value in known)


def _rank(path: FieldPath) -> tuple[int, list[tuple[int, str]]]:
    text = dotted(path)
    ranks = (rank for rank, start in enumerate(_FIRST) if text.startswith(start))
    return next(ranks, len(_FIRST)), natural_key(text)


def differing_columns(runs: Sequence[Cells]) -> dict[str, list[Any]]:
    """Return each path that differs among the runs that know it, with a cell per run. Parameters come first."""
    columns = {path: [_cell(run, path) for run in runs] for path in _candidates(runs)}
    columns = {path: column for path, column in columns.items() if _varies(column)}
    return {
        dotted(path): columns[path]
        for path in sorted(columns, key=_rank)
        if path != COMMIT  # The commit always has a column.
        and not _follows_from(
            columns[path], [columns[cause] for cause in _causes_of(path) if cause in columns]
        )
    }

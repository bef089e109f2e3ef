"""A table with one row for each run beneath some folders."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from .._model.fields import FieldTable
from .._model.selection import Terms
from .._sections.root import EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.finding import Run, find_runs
from .._storage.load import Loader
from .._system.errors import NshenvError, Progress, describe
from .._system.files import PathLike
from .._system.text import as_list, natural_key
from .columns import UNKNOWN, Cells, differing_columns
from .run_values import (
    Document,
    Values,
    other_values,
    outcome_of,
    package_values,
    read_document,
    unknown_in,
    value_at,
)

Row = dict[str, Any]

ALWAYS = ("run", "status", "start", "duration", "commit")
_STATUSES = ("ok", "failed", "killed", "unfinished", "recorded", "refused", "damaged")
_IF_ANY = ("attempts", "exit_code", "error")
# What a short name such as `lr` or `numpy` may stand for.
_SHORT_FOR = (
    "{}",
    "params.{}",
    "run.arguments.{}",
    "run.arguments.--{}",
    "run.variables.{}",
    "python_packages.{}.version",
)
_PACKAGE_TABLES_KEPT = 8
_DAMAGED = Cells({}, {}, ("*",), ended_early=True)


@dataclass(frozen=True, slots=True)
class _Entry:
    row: Row
    """The columns that every run has, and those that were asked for by name."""
    cells: Cells


class _Reader:
    """Reads runs one at a time, and keeps what they have in common only once."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = [name for name in names if name not in (*ALWAYS, *_IF_ANY)]
        self._loader = Loader()
        self._recent: list[tuple[object, Values]] = []
        self._shared: dict[Any, Any] = {}

    def _share(self, values: Values) -> Values:
        share = self._shared.setdefault
        return {
            share(path, path): share(value, value) if type(value) is str else value
            for path, value in values.items()
        }

    def _packages(self, document: Document) -> Values:
        listed = document.get("python_packages")
        for earlier, values in self._recent:
            if earlier == listed:
                return values
        values = self._share(package_values(document))
        self._recent = [(listed, values), *self._recent][:_PACKAGE_TABLES_KEPT]
        return values

    def _entry(self, run: Run) -> _Entry:
        document = read_document(run.file, self._loader)
        row = outcome_of(document) | ({"status": "refused"} if run.is_refused else {})
        for name in self._names:
            found = (value_at(document, template.format(name)) for template in _SHORT_FOR)
            row[name] = next((value for value in found if value is not None), None)
        unknown, ended_early = unknown_in(document), row["status"] not in ("ok", "recorded")
        unknown = self._shared.setdefault(unknown, unknown)
        return _Entry(
            row, Cells(self._packages(document), self._share(other_values(document)), unknown, ended_early)
        )

    def _fault_in(self, run: Run, error: Exception) -> str:
        """Return what is wrong with a record that could not be read as plain JSON."""
        try:
            self._loader.load(run.file, AnyRecord)
        except NshenvError as cause:
            return str(cause)
        return f"{run.file}: {describe(error)}"

    def read(self, run: Run) -> _Entry:
        try:
            entry = self._entry(run)
        except (NshenvError, AttributeError, LookupError, TypeError, ValueError) as error:
            entry = _Entry({"status": "damaged", "error": self._fault_in(run, error)}, _DAMAGED)
        entry.row.update(run=run.name, attempts=run.attempts)
        return entry


def _matches(name: str, value: Any, wanted: object) -> bool:
    """Return whether a cell is the wanted value: as text, as a number, or by a pattern with `*` and `?`."""
    text, pattern = (item if isinstance(item, str) else json.dumps(item) for item in (value, wanted))
    if not isinstance(value, str):
        pattern = {"True": "true", "False": "false", "None": "null"}.get(pattern, pattern)
    if text == pattern or fnmatchcase(text, f"{pattern}*" if name == "commit" else pattern):
        return True
    # As versions, 1.1 and 1.10 differ.
    with contextlib.suppress(ValueError):
        return not name.endswith("version") and float(text) == float(pattern)
    return False


def _passes(row: Row, name: str, wanted: object) -> bool:
    """Return whether a row meets a condition. A name that ends with `!` asks for any other value."""
    column = name.removesuffix("!")
    choices = str(wanted).split(",") if column == "status" else [wanted]
    return any(_matches(column, row.get(column), choice) for choice in choices) == (column == name)


def _require_known_status(where: Sequence[tuple[str, object]]) -> None:
    for name, wanted in where:
        for choice in str(wanted).split(",") if name.removesuffix("!") == "status" else ():
            if not any(fnmatchcase(status, choice) for status in _STATUSES):
                raise NshenvError(f"{choice!r} is no status; those are {', '.join(_STATUSES)}")


def _require_known(names: Iterable[str], entries: list[_Entry]) -> None:
    """Refuse a name that is no field and that no run has, since it is likely a typo."""
    table = FieldTable(EnvironmentConfig)
    for name in names:
        is_field = name in (*ALWAYS, *_IF_ANY) or table.beneath(name)
        if entries and not is_field and all(entry.row.get(name) is None for entry in entries):
            raise NshenvError(f"no run has a field, parameter, argument or package named {name!r}")


def table_of_runs(
    paths: Iterable[PathLike],
    where: Sequence[tuple[str, object]],
    columns: Terms,
    on_progress: Progress,
) -> list[Row]:
    """As `list_runs`, with `UNKNOWN` in the cells of which a record says nothing."""
    asked = [name.strip() for item in as_list(columns) for name in item.split(",")]
    names = [*asked, *(name.removesuffix("!") for name, _ in where)]
    _require_known_status(where)
    reader, entries = _Reader(names), list[_Entry]()
    for run in find_runs(paths):
        on_progress(f"Reading run {len(entries) + 1}")
        entries.append(reader.read(run))
    _require_known(names, entries)
    entries = [item for item in entries if all(_passes(item.row, name, value) for name, value in where)]
    entries.sort(key=lambda item: natural_key(item.row["run"]))
    # One attempt and exit code 0 go without saying.
    notable = [
        name
        for name, usual in zip(_IF_ANY, (1, 0, None), strict=True)
        if any(item.row.get(name) not in (usual, None) for item in entries)
    ]
    table = {name: [item.row.get(name) for item in entries] for name in (*ALWAYS, *asked)}
    spelled_out = {template.format(name) for name in asked for template in _SHORT_FOR}
    differing = differing_columns([item.cells for item in entries])
    table |= {name: column for name, column in differing.items() if name not in spelled_out}
    table |= {name: [item.row.get(name) for item in entries] for name in notable}
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def with_nulls(rows: list[Row]) -> list[Row]:
    """Return the rows with None in place of `UNKNOWN`."""
    return [{name: None if value is UNKNOWN else value for name, value in row.items()} for row in rows]


def list_runs(*paths: PathLike, where: Mapping[str, object] | None = None, columns: Terms = ()) -> list[Row]:
    """Return one row for each run beneath some folders, as `pandas.DataFrame` takes them.

    Each has `run`, `status`, `start`, `duration` and `commit`, and the fields and parameters that differ among
    the runs. A record that cannot be read is a row whose status is `damaged`.

    Args:
        where: Keep the runs that have these values, by column, dotted path, or a parameter's or package's name.
        columns: More columns, named likewise.
    """
    return with_nulls(table_of_runs(paths or ["."], list((where or {}).items()), columns, lambda _: None))

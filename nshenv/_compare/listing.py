"""A table with one row for each run beneath some folders, and a column for each cause of a difference."""

import contextlib
import fnmatch
import json
import math
import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._model.document import Document, items_of, value_at
from .._model.markers import Kind
from .._model.paths import dotted
from .._model.types import parse_moment
from .._sections.table import FIELDS
from .._storage.facts import Facts
from .._storage.finding import RunFiles, find_runs
from .._storage.run import Opener, Run
from .._storage.values import is_incidental
from .._system.errors import NshenvError, Progress
from .._system.files import PathLike
from .._system.text import listing, natural_key
from .causes import COMMIT
from .change import Change
from .compare import compare
from .report import causes
from .rule import Rule, Terms, split_terms

Row = dict[str, Any]
Opened = tuple[RunFiles, Run | NshenvError]
"""A run's files, and its newest attempt or why that cannot be read."""

UNKNOWN: Any = object()
"""The cell of a run whose record says nothing about that column."""

ALWAYS = ("run", "status", "start", "duration", "commit")
_STATUSES = ("ok", "failed", "killed", "unfinished", "recorded", "refused", "damaged")
_IF_ANY = {"attempts": 1, "exit_code": 0, "error": None}
"""The columns that are shown only if some run has another value than this."""
# What a short name such as `lr` or `numpy` may stand for.
_SHORT_FOR = (
    "{}",
    "run.metrics.{}",
    "params.{}",
    "run.arguments.{}",
    "run.arguments.--{}",
    "run.variables.{}",
    "python_packages.{}.version",
)
_SHOWN_ANYWAY = (dotted(COMMIT), "run.exit_code")
_KINDS_FIRST = (Kind.PARAMS, Kind.NUMERICS, Kind.INPUTS, Kind.CODE, Kind.PACKAGES)
_WHAT_COUNTS = Rule(ignore=(Kind.CONTEXT.value,))


_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Condition(NamedTuple):
    """What a column's value must be for a run to be listed."""

    name: str
    operator: str
    value: object


@dataclass(frozen=True, slots=True)
class _Entry:
    row: Row
    """The columns that every run has, and those that were asked for by name."""
    facts: Facts | None
    """None if the record is damaged."""


def _value_named(value: Any, path: str) -> Any:
    """Return what JSON holds at a dotted path, whose keys may have dots of their own; None if nothing."""
    items = items_of(value)
    if path in items:
        return items[path]
    for index, character in enumerate(path):
        if character == "." and path[:index] in items:
            found = _value_named(items[path[:index]], path[index + 1 :])
            if found is not None:
                return found
    return None


def outcome_of(document: Document) -> Row:
    """Return a run's status, start, duration in seconds, commit, exit code and error."""
    run = document.get("run") or {}
    exit_code = run.get("exit_code")
    if exit_code is None:
        status = "unfinished" if run.get("started_at") or run.get("command") else "recorded"
    elif exit_code < 0:
        status = "killed"
    else:
        status = "failed" if exit_code else "ok"
    started = run.get("started_at") or document.get("captured_at")
    duration = None
    if started and run.get("ended_at"):
        duration = round(parse_moment(run["ended_at"]).timestamp() - parse_moment(started).timestamp(), 3)
    return {
        "status": status,
        "start": parse_moment(started).isoformat(timespec="seconds") if started else None,
        "duration": duration,
        "commit": value_at(document, *COMMIT),
        "exit_code": exit_code,
        "error": run.get("error"),
    }


def _entry_of(files: RunFiles, run: Run | NshenvError, names: Iterable[str]) -> _Entry:
    row: Row = {"run": files.name, "attempts": len(files.attempts)}
    if isinstance(run, NshenvError):
        return _Entry(row | {"status": "damaged", "error": str(run)}, None)
    row |= outcome_of(run.document)
    if files.attempts[-1] in files.refused:
        row["status"] = "refused"
    # An unwatched run's arguments are in its facts alone.
    arguments = {path[2]: value for path, value in run.facts.values_under("run", "arguments").items()}
    for name in names:
        for document in (run.document, {"run": {"arguments": arguments}}):
            for template in _SHORT_FOR:
                if name not in (*ALWAYS, *_IF_ANY) and row.get(name) is None:
                    row[name] = _value_named(document, template.format(name))
    return _Entry(row, run.facts)


def _column_order(change: Change) -> tuple[int, list[tuple[int, str]]]:
    rank = _KINDS_FIRST.index(change.kind) if change.kind in _KINDS_FIRST else len(_KINDS_FIRST)
    return rank, natural_key(change.path)


def _differing_columns(entries: Sequence[_Entry]) -> dict[str, list[Any]]:
    """Return a column for each row that a diff of these runs would count. Parameters come first."""
    records = {index: entry.facts for index, entry in enumerate(entries) if entry.facts}
    if len(records) < 2:
        return {}
    result = compare(list(records.values()), _WHAT_COUNTS, [""] * len(records))
    columns = {}
    for change in sorted(causes(result), key=_column_order):
        if change.path in _SHOWN_ANYWAY or change.path.startswith("run.metrics."):
            continue
        unknown = set(change.unknown)
        columns[change.path] = column = [UNKNOWN] * len(entries)
        for position, index in enumerate(records):
            if position not in unknown:
                column[index] = change.values[position]
    return columns


def _metric_columns(entries: Sequence[_Entry]) -> dict[str, list[Any]]:
    """Return a column for each metric, whether or not it differs, other than times."""
    tables = [entry.facts.values_under("run", "metrics") if entry.facts else {} for entry in entries]
    paths = dict.fromkeys(path for table in tables for path in table if not is_incidental(path[2]))
    return {dotted(path): [table.get(path) for table in tables] for path in paths}


def order_of(name: str, value: Any) -> tuple[int, Any] | None:
    """Return by what a cell sorts, with numbers before text; None for what is absent or not a number."""
    if value is None or value is UNKNOWN:
        return None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if not name.endswith("version"):
            return None if math.isnan(float(value)) else (0, float(value))
    return 1, natural_key(str(value))


def sorted_by(key: str) -> str:
    """Return the column in a key such as `-accuracy`. The two dashes of `--lr` are part of its name."""
    return key if re.match(r"--[^-]", key) else key.removeprefix("-")


def _sort(entries: list[_Entry], keys: Sequence[str]) -> list[_Entry]:
    """Return the runs in order of some columns. Those that lack a value come last."""
    for key in reversed(keys):
        name = sorted_by(key)
        ordered = [(order_of(name, entry.row.get(name)), entry) for entry in entries]
        known = [(order, entry) for order, entry in ordered if order]
        known.sort(key=operator.itemgetter(0), reverse=name != key)
        entries = [entry for _, entry in known] + [entry for order, entry in ordered if not order]
    return entries


def _matches(name: str, value: Any, wanted: object) -> bool:
    """Return whether a cell is the wanted value: as text, as a number, or by a pattern with `*` and `?`."""
    text, pattern = (item if isinstance(item, str) else json.dumps(item) for item in (value, wanted))
    if not isinstance(value, str):
        pattern = {"True": "true", "False": "false", "None": "null"}.get(pattern, pattern)
    if text == pattern or fnmatch.fnmatchcase(text, f"{pattern}*" if name == "commit" else pattern):
        return True
    # As versions, 1.1 and 1.10 differ.
    with contextlib.suppress(ValueError):
        return not name.endswith("version") and float(text) == float(pattern)
    return False


def _passes(row: Row, condition: Condition) -> bool:
    name, sign, wanted = condition
    if sign in _ORDERINGS:
        found = order_of(name, row.get(name))
        bound = order_of(name, wanted)
        return bool(found and bound and found[0] == bound[0] and _ORDERINGS[sign](found, bound))
    choices = str(wanted).split(",") if name == "status" else [wanted]
    return any(_matches(name, row.get(name), choice) for choice in choices) == (sign == "=")


def open_all(paths: Sequence[PathLike], on_progress: Progress) -> list[Opened]:
    """Return the runs beneath some folders."""
    for path in paths:
        if not os.path.exists(path) and not os.path.isfile(os.path.dirname(path)):  # As in `mlflow.db/RUN`.
            raise NshenvError(f"{path}: there is no such file or folder")
    found = find_runs(paths, enters_runs=True)
    opened: list[Opened] = []
    for files, run in zip(found, Opener().open_each([files.attempts[-1] for files in found]), strict=True):
        on_progress(f"Reading run {len(opened) + 1}")
        opened.append((files, run))
    return opened


def table_of(
    opened: Sequence[Opened], where: Sequence[Condition] = (), columns: Terms = (), sort: Terms = ()
) -> list[Row]:
    """As `list_runs`, with `UNKNOWN` in the cells of which a record says nothing."""
    keys = split_terms(sort)
    asked = [*map(sorted_by, keys), *split_terms(columns)]
    names = [*asked, *(condition.name for condition in where)]
    for name, _, wanted in where:
        for choice in str(wanted).split(",") if name == "status" else ():
            if not fnmatch.filter(_STATUSES, choice):
                raise NshenvError(f"{choice!r} is not a status; choose one of {', '.join(_STATUSES)}")
    entries = [_entry_of(files, run, names) for files, run in opened]
    for name in names:
        # A name that is no field and that no run has is likely a typo.
        is_field = name in (*ALWAYS, *_IF_ANY) or FIELDS.beneath(name)
        if entries and not is_field and all(entry.row.get(name) is None for entry in entries):
            metrics = listing(column.removeprefix("run.metrics.") for column in _metric_columns(entries))
            hint = f"; the metrics are {metrics}" if metrics else ""
            raise NshenvError(
                f"no run has a metric, field, parameter, argument or package named {name!r}{hint}"
            )
    entries = _sort([item for item in entries if all(_passes(item.row, test) for test in where)], keys)
    table = {name: [item.row.get(name) for item in entries] for name in (*ALWAYS, *asked)}
    spelled_out = {template.format(name) for name in asked for template in _SHORT_FOR}
    differing = _differing_columns(entries) | _metric_columns(entries)
    table |= {name: column for name, column in differing.items() if name not in spelled_out}
    for name, usual in _IF_ANY.items():
        if any(item.row.get(name) not in (usual, None) for item in entries):
            table[name] = [item.row.get(name) for item in entries]
    return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]


def with_nulls(rows: list[Row]) -> list[Row]:
    """Return the rows with None in place of `UNKNOWN`."""
    return [{name: None if value is UNKNOWN else value for name, value in row.items()} for row in rows]


def list_runs(
    *paths: PathLike, where: Mapping[str, object] | None = None, columns: Terms = (), sort: Terms = ()
) -> list[Row]:
    """Return one row for each run beneath some folders, as `pandas.DataFrame` takes them.

    Each has `run`, `status`, `start`, `duration` and `commit`, its metrics, and the fields and parameters that
    differ among the runs. A record that cannot be read is a row whose status is `damaged`.

    Args:
        where: Keep the runs that have these values, by column, dotted path, or a parameter's or package's name.
            A name may end with `!`, `<`, `<=`, `>` or `>=`, as in `{"eval_loss<": 0.5}`.
        columns: More columns, named likewise.
        sort: The columns to sort by; `-NAME` puts the greatest first.

    Example:
        best = nshenv.list_runs("runs", where={"status": "ok"}, sort="eval_loss")[0]
    """
    conditions = []
    for key, value in (where or {}).items():
        name = re.sub(r"(!|[<>]=?)$", "", key)
        sign = key.removeprefix(name)
        conditions.append(Condition(name, sign if sign in _ORDERINGS else f"{sign}=", value))
    return with_nulls(table_of(open_all(paths or ["."], lambda _: None), conditions, columns, sort))

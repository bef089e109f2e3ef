"""A list of runs in each output format."""

import csv
import json
import shutil
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from .._compare.listing import ALWAYS, UNKNOWN, Row, with_nulls
from .._model.arguments import number_by_value
from .._regex import regex
from .._system.text import listing, printable
from .output import GAP, as_text, print_markdown, print_row, say

_MAX_CELL, _MAX_ERROR, _LEAST_ERROR = 32, 100, 18
_DIGEST = regex(r"[0-9a-f]{40,64}")
_NUMBER = regex(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LONG_NAME = regex(
    r"(?:params|run\.arguments|run\.variables|run\.outputs|run\.metrics)\.(.+)|python_packages\.(.+)\.version|inputs\.(.+)\.sha256"
)
_COUNTER = regex(
    r"(?i)(^|[._/])(_?steps?|epochs?|iter(ation)?s?|flos|tokens_seen|batch_size|learning_rate|lr.*)$"
)
_PIPE_WIDTH = 160
_COLOURS = {"failed": "red", "killed": "red", "damaged": "red", "refused": "yellow", "unfinished": "yellow"}


def _csv_cell(value: Any) -> str:
    """Return a cell that a spreadsheet will not run as a formula."""
    text = "" if value is None else as_text(value)
    is_formula = text.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _shown(name: str, value: Any) -> str:
    """Return a cell as a person reads it."""
    if value is UNKNOWN or value is None:
        return "-" if value is None else "?"
    if name == "duration":
        return str(timedelta(seconds=round(value)))
    text = (
        f"{value:.4g}"
        if isinstance(value, float) and not name.startswith("params.")
        else printable(as_text(value))
    )
    if name == "start":
        return text[:16].replace("T", " ")
    if _DIGEST.fullmatch(text):
        return text[:7]
    most = _MAX_ERROR if name == "error" else _MAX_CELL
    return text if name == "run" or len(text) <= most else f"{text[: most - 3]}..."


def _short_name(name: str) -> str:
    """Return `lr` for `params.lr` and the like."""
    if match := _LONG_NAME.fullmatch(name):
        return next(filter(None, match.groups()))
    return "edits" if name == "git.changes_sha256" else name


def _columns(rows: list[Row]) -> dict[str, list[str]]:
    """Return each column's header, which is short if no other would have that one, and then its cells."""
    short_names = list(map(_short_name, rows[0]))
    columns = {}
    for name, short in zip(rows[0], short_names, strict=True):
        header = short if short_names.count(short) == 1 else name
        columns[name] = [printable(header), *(_shown(name, row[name]) for row in rows)]
    return columns


def _repeats(name: str, earlier: str, rows: list[Row]) -> bool:
    """Return whether a column only tells again what an earlier one does."""
    cells = [(row[name], row[earlier]) for row in rows if row[name] is not UNKNOWN]
    if name.startswith("run.arguments.") and earlier.startswith("run.arguments."):
        return False  # Two arguments are two causes, even with equal values.
    if name.startswith(("inputs.", "run.sources.")) and any(own is None for own, _ in cells):
        # An argument chooses which file is read.
        by_argument = {as_text(other): own for own, other in cells if other is not UNKNOWN}
        is_told = all(by_argument.get(as_text(other)) == own for own, other in cells if other is not UNKNOWN)
        return is_told and earlier.startswith("run.arguments.")
    texts = [[number_by_value(as_text(value)) for value in pair if value is not UNKNOWN] for pair in cells]
    return len(set(map(repr, texts))) > 1 and all(len(pair) == 2 and pair[0] == pair[1] for pair in texts)


def _by_interest(rows: list[Row], asked: Sequence[str]) -> list[str]:
    """Return the columns of a table: what was asked for, the causes, the metrics, and what is the same in all."""
    is_alike = {name: len(rows) > 1 and len({repr(row[name]) for row in rows}) == 1 for name in rows[0]}
    metrics = [name for name in rows[0] if name.startswith("run.metrics.")]
    outputs = [name for name in rows[0] if name.startswith(("run.outputs.", "run.caches.", "run.steps"))]
    first = [name for name in dict.fromkeys(["run", "status", *asked]) if name in rows[0]]
    causes = [name for name in rows[0] if name not in (*first, *ALWAYS, *metrics, *outputs, "error")]
    causes.sort(key=lambda name: not name.startswith("run.arguments."))
    kept: list[str] = []
    for name in (*causes, *(name for name in metrics if name not in first)):
        others = [
            other for other in (*first[2:], *kept) if name not in metrics or other in (*metrics, *asked)
        ]
        if not any(_repeats(name, other, rows) for other in others):
            kept.append(name)
    # Where there are metrics, the outputs' digests add nothing.
    rest = [*kept, *(() if metrics else outputs), *(name for name in ALWAYS[2:] if name not in first)]
    is_minor = {name: is_alike[name] or (name in metrics and bool(_COUNTER.search(name))) for name in rest}
    return first + sorted(
        rest, key=lambda name: (is_minor[name], name != "commit" and name in (*metrics, *ALWAYS))
    )


def _print_as_table(rows: list[Row], asked: Sequence[str]) -> None:
    columns = _columns(rows)
    # Even in a pipe, a table that is wider than any screen serves nobody.
    room = shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns
    chosen = _by_interest(rows, asked)
    # An error gets what room is left, and at least some.
    room -= _LEAST_ERROR * ("error" in columns)
    left_out = []
    for name in list(chosen):
        width = max(map(len, columns[name]))
        if width <= room or name in ("run", "status", *asked):
            room -= width + GAP
        else:
            left_out.append(columns[name][0])
            chosen.remove(name)
    if "error" in columns:
        chosen.append("error")
        columns["error"] = [cell[: max(room, 0) + _LEAST_ERROR] for cell in columns["error"]]
    shown = [columns[name] for name in columns if name in chosen]
    widths = [max(map(len, cells)) for cells in shown]
    looks = ["bold", *(_COLOURS.get(row["status"], "") for row in rows)]
    for look, *cells in zip(looks, *shown, strict=True):
        print_row(cells, widths, [look] * len(cells))
    if left_out:
        say(f"No room for the columns {listing(left_out)}. Name one with --column, or use --format csv.")


def print_runs(rows: list[Row], format: str, asked: Sequence[str]) -> None:
    """Print runs as `table`, `markdown`, `json` or `csv`. A table has the columns that were `asked` for first."""
    if format == "json":
        print("[" + ",\n ".join(map(json.dumps, with_nulls(rows))) + "]")
    elif format == "csv":
        lines = [list(rows[0]) if rows else ALWAYS, *(row.values() for row in with_nulls(rows))]
        csv.writer(sys.stdout).writerows(map(_csv_cell, line) for line in lines)
    elif rows and format == "markdown":
        headers, *lines_of_cells = zip(*_columns(rows).values(), strict=True)
        print_markdown(headers, lines_of_cells)
    elif rows:
        _print_as_table(rows, asked)
    if not rows:
        say("no run was found")

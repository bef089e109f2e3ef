"""A list of runs in each output format."""

import csv
import json
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from .._compare.columns import by_interest, headers_of, shown
from .._compare.listing import ALWAYS, Row, with_nulls
from .._regex import regex
from .._system.text import as_text, listing
from .output import GAP, print_markdown, print_row, say

_LEAST_ERROR = 18
_NUMBER = regex(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_PIPE_WIDTH = 160
_COLOURS = {"failed": "red", "killed": "red", "damaged": "red", "refused": "yellow", "unfinished": "yellow"}


def _csv_cell(value: Any) -> str:
    """Return a cell that a spreadsheet will not run as a formula."""
    text = "" if value is None else as_text(value)
    is_formula = text.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _columns(rows: list[Row]) -> dict[str, list[str]]:
    """Return each column's header, and then its cells."""
    return {
        name: [header, *(shown(name, row[name]) for row in rows)] for name, header in headers_of(rows).items()
    }


def _print_as_table(rows: list[Row], asked: Sequence[str]) -> None:
    columns = _columns(rows)
    # Even in a pipe, a table that is wider than any screen serves nobody.
    room = shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns
    chosen = by_interest(rows, asked)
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
    kept = [columns[name] for name in columns if name in chosen]
    widths = [max(map(len, cells)) for cells in kept]
    looks = ["bold", *(_COLOURS.get(row["status"], "") for row in rows)]
    for look, *cells in zip(looks, *kept, strict=True):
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

"""A list of runs in each output format."""

import csv
import json
import re
import sys
from datetime import timedelta
from typing import Any

from .._compare.listing import ALWAYS, UNKNOWN, Row, with_nulls
from .._system.text import listing, printable
from .output import GAP, as_text, print_markdown, print_row, say, terminal_width

_MAX_CELL, _MAX_ERROR, _LEAST_ERROR = 32, 100, 18
_DIGEST = re.compile(r"[0-9a-f]{40,64}")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LONG_NAME = re.compile(
    r"(?:params|run\.arguments|run\.variables|run\.outputs)\.(.+)|python_packages\.(.+)\.version|inputs\.(.+)\.sha256"
)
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
    text = printable(as_text(value))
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


def _print_as_table(rows: list[Row]) -> None:
    columns = _columns(rows)
    room = terminal_width()
    # Where room is short, a column that is the same in every row gives way to those that differ.
    alike = [name for name in ALWAYS[2:] if len(rows) > 1 and len(set(columns[name][1:])) == 1]
    left_out = []
    for name in sorted(columns, key=alike.__contains__):
        if name == "error" and room >= _LEAST_ERROR:
            columns[name] = [cell[:room] for cell in columns[name]]
        width = max(map(len, columns[name]))
        if width <= room or (name in ALWAYS and name not in alike):
            room -= width + GAP
        else:
            left_out.append(columns.pop(name)[0])
    widths = [max(map(len, cells)) for cells in columns.values()]
    looks = ["bold", *(_COLOURS.get(row["status"], "") for row in rows)]
    for look, *cells in zip(looks, *columns.values(), strict=True):
        print_row(cells, widths, [look] * len(cells))
    if left_out:
        say(f"no room for the columns {listing(left_out)}; pipe the output, or use --format csv")


def print_runs(rows: list[Row], format: str) -> None:
    """Print runs as `table`, `markdown`, `json` or `csv`."""
    if format == "json":
        print("[" + ",\n ".join(map(json.dumps, with_nulls(rows))) + "]")
    elif format == "csv":
        lines = [list(rows[0]) if rows else ALWAYS, *(row.values() for row in with_nulls(rows))]
        csv.writer(sys.stdout).writerows(map(_csv_cell, line) for line in lines)
    elif rows and format == "markdown":
        headers, *lines_of_cells = zip(*_columns(rows).values(), strict=True)
        print_markdown(headers, lines_of_cells)
    elif rows:
        _print_as_table(rows)
    if not rows:
        say("no run was found")

"""A list of runs in each output format."""

import csv
import json
import re
import sys
from datetime import timedelta
from typing import Any

from .._compare.listing import ALWAYS, UNKNOWN, Row, with_nulls
from .._system.text import listing, printable
from .output import Line, print_markdown, print_styled, say, terminal_width

_GAP = 2
_MAX_CELL, _MAX_ERROR, _LEAST_ERROR = 32, 100, 20
_DIGEST = re.compile(r"[0-9a-f]{40,64}")
_NUMBER = re.compile(r"[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_LONG_NAME = re.compile(
    r"(?:params|run\.arguments|run\.variables|run\.outputs)\.(.+)|python_packages\.(.+)\.version|inputs\.(.+)\.sha256"
)
_COLOURS = {"failed": "red", "killed": "red", "damaged": "red", "refused": "yellow", "unfinished": "yellow"}


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _csv_cell(value: Any) -> str:
    """Return a cell that a spreadsheet will not run as a formula."""
    text = _as_text(value)
    return (
        f"'{text}" if text.lstrip(" ").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text
    )


def _shown(name: str, value: Any) -> str:
    """Return a cell as a person reads it."""
    if value is UNKNOWN or value is None:
        return "-" if value is None else "?"
    if name == "duration":
        return str(timedelta(seconds=round(value)))
    text = printable(_as_text(value))
    if name == "start":
        return text[:16].replace("T", " ")
    if _DIGEST.fullmatch(text):
        return text[:7]
    most = _MAX_ERROR if name == "error" else _MAX_CELL
    return text if name == "run" or len(text) <= most else f"{text[: most - 3]}..."


def _short_names(names: list[str]) -> list[str]:
    """Return `lr` for `params.lr` and the like, where no other column would have that name."""
    matches = [_LONG_NAME.fullmatch(name) for name in names]
    short = [
        next(filter(None, match.groups())) if match else name
        for name, match in zip(names, matches, strict=True)
    ]
    short = ["edits" if name == "git.changes_sha256" else name for name in short]
    return [printable(new if short.count(new) == 1 else old) for old, new in zip(names, short, strict=True)]


def _columns(rows: list[Row]) -> dict[str, list[str]]:
    """Return each column's header and then its cells."""
    names = list(rows[0])
    pairs = zip(names, _short_names(names), strict=True)
    return {name: [header, *(_shown(name, row[name]) for row in rows)] for name, header in pairs}


def _print_as_table(rows: list[Row]) -> None:
    columns, room, left_out = _columns(rows), terminal_width() + _GAP, list[str]()
    # Where room is short, a column that is the same in every row gives way to those that differ.
    alike = [name for name in ALWAYS[2:] if len(rows) > 1 and len(set(columns[name][1:])) == 1]
    fitted = {}
    for name in sorted(columns, key=alike.__contains__):
        width = max(map(len, columns[name])) + _GAP
        is_needed = name in ALWAYS and name not in alike
        if is_needed or width <= room or (name == "error" and room >= _LEAST_ERROR):
            fitted[name] = min(width, room) if name == "error" else width
            room -= width
        else:
            left_out.append(columns[name][0])
    widths = {name: fitted[name] for name in columns if name in fitted}
    for number, row in enumerate([None, *rows]):
        style = "bold" if row is None else _COLOURS.get(row["status"], "")
        print_styled(
            [(columns[name][number][: width - _GAP].ljust(width), style) for name, width in widths.items()]
        )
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
        print_markdown(headers, [Line(cells) for cells in lines_of_cells])
    elif rows:
        _print_as_table(rows)
    if not rows:
        say("no run was found")

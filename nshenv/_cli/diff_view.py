"""A diff in each output format."""

import json
import re
import textwrap

from .._compare import report
from .._compare.report import Diff, Row
from .._system.text import printable
from .output import Line, markdown_text, print_markdown, print_styled, terminal_width

_GAP = 2
_NARROWEST_PATH, _NARROWEST_VALUE = 20, 12
_WANTED_VALUE = 16
"""The width that values keep before paths are folded."""

Cell = tuple[list[str], str]
"""A cell's lines and its style."""


def _value_cells(row: Row, diff: Diff) -> list[list[str]]:
    """Return a cell for each of two records, or one with a line per group for more."""
    return [[value] for value in row.values] if len(diff.labels) == 2 else [row.values]


def _print_as_markdown(diff: Diff) -> None:
    rows = report.rows(diff)
    notes = [""] if any(row.note for row in rows) else []
    lines = [
        Line([row.kind.value, row.path, *_value_cells(row, diff), *([row.note] if notes else [])])
        for row in rows
    ]
    print_markdown([*report.headers(diff), *notes], lines)


def _folded(text: str, width: int) -> list[str]:
    """Return text in lines of a width, broken after a dot, a slash or a space where that can be done."""
    lines = [""]
    for piece in re.findall(r"[^./ ]*[./ ]?", text):
        if lines[-1] and len(lines[-1]) + len(piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip()[start : start + width] for line in lines for start in range(0, len(line), width)]


def _widths(diff: Diff, rows: list[Row]) -> list[int]:
    """Return the widths of the kind, the path and each column of values, so that a row fits the terminal."""
    headers = report.headers(diff)
    table = [[[header] for header in headers]]
    table += ([[row.kind.value], [row.path], *_value_cells(row, diff)] for row in rows)
    kind, path, *values = (
        max(len(line) for cell in column for line in cell) for column in zip(*table, strict=True)
    )
    action = max(len(row.action) + _GAP if row.action else 0 for row in rows)
    room = terminal_width() - kind - action - _GAP * (len(headers) - 1)
    wanted = _WANTED_VALUE * 2 // len(values)
    path = min(path, max(room - sum(min(width, wanted) for width in values), _NARROWEST_PATH))
    share = max((room - path) // len(values), _NARROWEST_VALUE)
    return [kind, path, *(min(width, share) for width in values)]


def _print_row(cells: list[Cell], widths: list[int]) -> None:
    folded = [
        [part for line in lines for part in _folded(line, width)]
        for (lines, _), width in zip(cells, widths, strict=True)
    ]
    for number in range(max(map(len, folded))):
        texts = (lines[number] if number < len(lines) else "" for lines in folded)
        print_styled(
            [
                (text.ljust(width + _GAP), style)
                for text, width, (_, style) in zip(texts, widths, cells, strict=True)
            ]
        )


def _print_as_table(diff: Diff) -> None:
    widths, is_pair = _widths(diff, report.rows(diff)), len(diff.labels) == 2
    _print_row([([printable(header)], "bold") for header in report.headers(diff)], widths)
    for row in report.rows(diff, max(*widths[2:], _NARROWEST_VALUE)) if is_pair else report.rows(diff):
        styles = (
            ["cyan", "", *(["red", "green"] if is_pair else [""]), ""] if row.is_significant else ["dim"] * 5
        )
        texts = [[row.kind.value], [row.path], *_value_cells(row, diff), [row.action]]
        _print_row(list(zip(texts, styles, strict=False)), [*widths, len(row.action) + 1])
        indent = " " * (widths[0] + 2 * _GAP)
        for line in textwrap.wrap(row.detail, terminal_width() - len(indent), break_on_hyphens=False):
            print_styled([(indent + line, styles[1])])


def print_rows(diff: Diff, format: str) -> None:
    """Print a diff's rows, if it has any, after an empty line."""
    if report.rows(diff):
        print()
        (_print_as_markdown if format == "markdown" else _print_as_table)(diff)


def print_diff(diff: Diff, format: str) -> None:
    """Print a diff as `table`, `markdown` or `json`."""
    if format == "json":
        print(json.dumps(diff.to_dict(), indent=1))
        return
    text = markdown_text if format == "markdown" else str
    print(text(report.headline(diff)))
    print_rows(diff, format)
    for footnote in report.footnotes(diff):
        print(f"\n{text(footnote)}")

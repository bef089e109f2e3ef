"""A diff of records, or of their code, in each output format."""

import json
import re
import sys
import textwrap
from typing import TYPE_CHECKING

from .._compare import report
from .._compare.report import Diff, Row
from .._system.text import printable
from .output import GAP, markdown_text, print_markdown, print_row, say, styled, terminal_width

if TYPE_CHECKING:
    from .._workspace.code_diff import CodeDiff

_NARROWEST_PATH = 20
_NARROWEST_VALUE = 12
_WANTED_VALUE = 16
"""The width that values keep before paths are folded."""
_LOOKS = {("diff ", "index ", "--- ", "+++ "): "bold", ("@@",): "cyan", ("-",): "red", ("+",): "green"}


def _cells(row: Row, diff: Diff, separator: str = "\n") -> list[str]:
    """Return the kind, the path, and a cell for each of two records, or one with all the groups for more."""
    values = row.values if len(diff.labels) == 2 else [separator.join(row.values)]
    return [row.kind.value, row.path, *values]


def _widths(diff: Diff, rows: list[Row]) -> list[int]:
    """Return the widths of the kind, the path and each column of values, so that a row fits the terminal."""
    columns = zip(report.headers(diff), *(_cells(row, diff) for row in rows), strict=True)
    kind, path, *values = (max(map(len, "\n".join(column).split("\n"))) for column in columns)
    action = max(len(row.action) + GAP if row.action else 0 for row in rows)
    room = terminal_width() - kind - action - GAP * (len(values) + 1)
    wanted = _WANTED_VALUE * 2 // len(values)
    path = min(path, max(room - sum(min(width, wanted) for width in values), _NARROWEST_PATH))
    share = max((room - path) // len(values), _NARROWEST_VALUE)
    return [kind, path, *(min(width, share) for width in values)]


def _print_as_table(diff: Diff, rows: list[Row]) -> None:
    widths = _widths(diff, rows)
    print_row(list(map(printable, report.headers(diff))), widths, ["bold"] * len(widths))
    colours = ["cyan", "", "", ""]
    if len(diff.labels) == 2:
        colours = ["cyan", "", "red", "green", ""]
        rows = report.rows(diff, max(*widths[2:], _NARROWEST_VALUE))
    indent = " " * (widths[0] + 2 * GAP)
    for row in rows:
        looks = colours if row.is_significant else ["dim"] * len(colours)
        print_row([*_cells(row, diff), row.action], [*widths, len(row.action)], looks)
        for line in textwrap.wrap(row.detail, terminal_width() - len(indent), break_on_hyphens=False):
            print(indent + styled(line, looks[1]))


def print_report(headline: str, diff: Diff, notes: list[str], format: str) -> None:
    """Print a diff's rows between a headline and some notes, as `table` or `markdown`."""
    text = markdown_text if format == "markdown" else printable
    rows = report.rows(diff)
    print(text(headline), end="\n\n" if rows else "\n")
    if rows and format == "table":
        _print_as_table(diff, rows)
    elif any(row.note for row in rows):
        print_markdown([*report.headers(diff), ""], ([*_cells(row, diff, "; "), row.note] for row in rows))
    elif rows:
        print_markdown(report.headers(diff), (_cells(row, diff, "; ") for row in rows))
    for note in notes:
        print(f"\n{text(note)}")


def print_diff(diff: Diff, format: str = "table", remark: str = "") -> None:
    """Print a diff as `table`, `markdown` or `json`. A `remark` ends its headline."""
    if format == "json":
        print(json.dumps(diff.to_dict(), indent=1))
    else:
        print_report(report.headline(diff) + remark, diff, report.footnotes(diff), format)


def _print_patch(patch: bytes, format: str) -> None:
    lines = patch.decode(errors="replace").split("\n")[:-1]
    # With no code in them that a terminal would obey.
    lines = ["\t".join(map(printable, line.split("\t"))) for line in lines]
    if format == "markdown":
        fence = "`" * max([2, *map(len, re.findall(rb"`+", patch))]) + "`"
        print(f"{fence}diff", *lines, fence, sep="\n")
    elif sys.stdout.isatty():
        for line in lines:
            looks = (look for starts, look in _LOOKS.items() if line.startswith(starts))
            print(styled(line, next(looks, "")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(patch)  # Byte for byte, for `git apply`.


def print_code_diff(diff: "CodeDiff", format: str) -> None:
    """Print a code diff as `table`, which is plain text, as `markdown` or as `json`."""
    sides = {"first": diff.only_first, "second": diff.only_second}
    if format == "json":
        lists = {f"only_{side}": [commit._asdict() for commit in sides[side]] for side in sides}
        text = diff.patch.decode(errors="replace")
        print(json.dumps({**lists, "patch": text, "notes": diff.notes, "differs": diff.differs}, indent=1))
        return
    for side, commits in sides.items():
        if commits:
            print(f"{len(commits)} commit{'s' * (len(commits) > 1)} only in the {side} run:")
            for commit in map(str, commits):
                print(f"- {markdown_text(commit)}" if format == "markdown" else f"  {printable(commit)}")
            print()
    if diff.patch:
        _print_patch(diff.patch, format)
    else:
        print("No differences in the files that are shown." if diff.notes else "No differences in the files.")
    sys.stdout.flush()
    for note in diff.notes:
        say(note)

"""Tables, messages and progress. Nothing that is given here is read as markup."""

import contextlib
import itertools
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence

from .._regex import regex
from .._secrets.redaction import redact
from .._system.errors import Progress, harmless_writes
from .._system.text import encodable, printable

GAP = 2
"""The spaces between a table's columns."""

_LOOKS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
"""The terminal's code for each."""
_CLEAR_LINE = "\r\x1b[K"
_SECONDS_PER_STATUS = 0.05
_MARKDOWN = regex(r"[\\`*\[\]<>|&~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


_has_status_line = False


def say(message: str) -> None:
    """Print a message of one line on standard error."""
    with harmless_writes():
        print(f"{_CLEAR_LINE * _has_status_line}nshenv: {printable(message)}", file=sys.stderr)


def say_traceback(error: Exception) -> None:
    """Print the traceback of an error of nshenv's own, without credentials, and ask for a report."""
    import traceback

    with harmless_writes():
        for part in traceback.format_exception(error):
            for line in redact(encodable(part)).splitlines():
                print(printable(line), file=sys.stderr)
    say("This is a bug in nshenv. Please report it, with the command and the lines above.")


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(text))


def print_markdown(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"| {' | '.join(map(markdown_text, headers))} |\n|{'---|' * len(headers)}")
    for row in rows:
        print(f"| {' | '.join(map(markdown_text, row))} |")


def terminal_width() -> int:
    """Return the width to fit. In a file or a pipe there is none, since a folded path could not be searched for."""
    return (shutil.get_terminal_size().columns or 80) if sys.stdout.isatty() else 10_000


def styled(text: str, look: str) -> str:
    """Return a text that is `bold`, `dim` or in a colour, if standard output is a terminal that shows those."""
    if not look or not text or not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return text
    if look not in ("bold", "dim") and os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_LOOKS[look]}m{text}\x1b[0m"


def _folded(text: str, width: int) -> list[str]:
    """Return text in lines of a width, broken after a dot, a slash or a space where that can be done."""
    if len(text) <= width:
        return [text]
    lines = [""]
    for piece in re.findall(r"[^./ ]*[./ ]?", text):
        if lines[-1] and len(lines[-1]) + len(piece.rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip()[start : start + width] for line in lines for start in range(0, len(line), width)]


def print_row(cells: Sequence[str], widths: Sequence[int], looks: Sequence[str]) -> None:
    """Print a table's row, with each printable cell folded to its column's width. A cell may be several lines."""
    columns = []
    for cell, width in zip(cells, widths, strict=True):
        columns.append([part for line in cell.split("\n") for part in _folded(line, width)])
    for texts in itertools.zip_longest(*columns, fillvalue=""):
        line = ""
        for text, width, look in zip(texts, widths, looks, strict=True):
            line += styled(text, look) + " " * (width + GAP - len(text))
        print(line.rstrip())


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """A status line on a terminal. Elsewhere, nothing."""
    global _has_status_line
    next_status = 0.0

    def show(step: str) -> None:
        nonlocal next_status
        if _has_status_line and time.monotonic() > next_status:
            next_status = time.monotonic() + _SECONDS_PER_STATUS
            text = printable(step)[: shutil.get_terminal_size().columns - 1]
            print(_CLEAR_LINE + text, end="", file=sys.stderr, flush=True)

    _has_status_line = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    try:
        yield show
    finally:
        if _has_status_line:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
        _has_status_line = False

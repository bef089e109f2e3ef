"""Tables, messages and progress. Nothing that is given here is read as markup."""

import contextlib
import functools
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._secrets.redaction import redact
from .._system.errors import harmless_writes
from .._system.text import encodable, printable

if TYPE_CHECKING:
    from rich.console import Console

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


@dataclass(frozen=True)
class Line:
    """A table's row. A cell may be several lines."""

    cells: Sequence[str | Sequence[str]]
    style: str = ""

    def texts(self, separator: str, escape: Callable[[str], str] = str) -> list[str]:
        cells = ([cell] if isinstance(cell, str) else cell for cell in self.cells)
        return [separator.join(escape(printable(text)) for text in cell) for cell in cells]


def size_text(count: int | None) -> str | None:
    """Return a number of bytes in the unit that suits it."""
    if count is None:
        return None
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if 0 < count < 1 << 70 and power else f"{count} B"


def say(message: str) -> None:
    """Print a message of one line on standard error."""
    with harmless_writes():
        print(f"nshenv: {printable(message)}", file=sys.stderr)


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


def print_markdown(headers: Sequence[str], lines: Sequence[Line]) -> None:
    print(f"| {' | '.join(map(markdown_text, headers))} |\n|{'---|' * len(headers)}")
    for line in lines:
        print(f"| {' | '.join(line.texts('; ', markdown_text))} |")


def terminal_width() -> int:
    """Return the width to fit. In a file or a pipe there is none, since a folded path could not be searched for."""
    return (shutil.get_terminal_size().columns or 80) if sys.stdout.isatty() else 10_000


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    return Console(width=terminal_width())


def print_styled(parts: Sequence[tuple[str, str]]) -> None:
    """Print texts on one line, each in its style if standard output is a terminal."""
    if not sys.stdout.isatty():
        print("".join(text for text, _ in parts).rstrip())
        return
    from rich.text import Text

    line = Text.assemble(*parts)
    line.rstrip()
    _console().print(line, soft_wrap=True)


def print_table(lines: Sequence[Line]) -> None:
    """Print lines in aligned columns, with no header."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=False)
    for _ in lines[0].cells:
        table.add_column(overflow="fold")
    for line in lines:
        table.add_row(*map(Text, line.texts("\n")), style=line.style or None)
    with _console().capture() as captured:
        _console().print(table)
    print("\n".join(row.rstrip() for row in captured.get().splitlines()))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A status line on a terminal. Elsewhere, nothing."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda step: status.update(Text(printable(step)))

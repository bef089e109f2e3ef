"""Tables for a notebook. All text in them is escaped."""

import html
import json
from collections.abc import Iterable, Sequence

from .._model.document import Document, problems_of
from .._model.paths import dotted
from .._storage.facts import Facts
from .._system.text import printable

_LONGEST_UNFOLDED = 12
_CELL_STYLE = "text-align: left; overflow-wrap: anywhere"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def paragraph(text: str) -> str:
    """Return a line of text as HTML."""
    return f"<p>{_escaped(text)}</p>"


def _row(tag: str, cells: Sequence[str]) -> str:
    inner = "".join(f'<{tag} style="{_CELL_STYLE}">{_escaped(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table as HTML."""
    body = "".join(_row("td", row) for row in rows)
    return f"<table><thead>{_row('th', headers)}</thead><tbody>{body}</tbody></table>"


def display(parts: Iterable[str]) -> str:
    """Return pieces of HTML as one, in which a notebook does not take dollar signs for a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def record_as_html(document: Document) -> str:
    """Return a record's main fields as a table, with each long group of them folded beneath it."""
    groups: dict[str, list[tuple[str, str]]] = {}
    context = []
    for path, field, value in Facts(document).known():
        row = (dotted(path), value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        if field.kind.is_significant:
            groups.setdefault(path[0], []).append(row)
        elif path[0] != "python_packages":
            context.append(row)
    folded = {name: rows for name, rows in groups.items() if len(rows) > _LONGEST_UNFOLDED}
    headers = ("field", "value")
    parts = [table(headers, [row for name, rows in groups.items() if name not in folded for row in rows])]
    folded |= {"Context": context, "Problems": list(problems_of(document).items())}
    for title, rows in folded.items():
        if rows:
            summary = f"<summary>{_escaped(title)} ({len(rows)})</summary>"
            parts.append(f"<details>{summary}{table(headers, rows)}</details>")
    return display(parts)

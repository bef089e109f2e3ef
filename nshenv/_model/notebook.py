"""Tables for a notebook. All text in them is escaped."""

import html
import json
from collections.abc import Iterable, Sequence

from .._system.text import printable
from .fields import FieldTable
from .knowledge import failures, known_leaves
from .paths import dotted
from .record import Record

_FOLDED = {
    "python_packages": "Packages",
    "conda": "conda",
    "params": "Parameters",
    "inputs": "Inputs",
    "run": "Run",
}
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


def record_as_html(record: Record, fields: FieldTable) -> str:
    """Return a record's main fields as a table, with each long group of them folded beneath it."""
    groups: dict[str, list[tuple[str, str]]] = {title: [] for title in ("", *_FOLDED.values(), "Context")}
    for path, kind, _, (value,) in known_leaves(record, fields):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if kind.is_significant:
            groups[_FOLDED.get(path[0], "")].append((dotted(path), text))
        elif path[0] != "python_packages":
            groups["Context"].append((dotted(path), text))
    groups["Problems"] = [(path, str(reason)) for path, reason in failures(record).items()]
    headers = ("field", "value")
    parts = [table(headers, groups.pop(""))]
    for title, rows in groups.items():
        if rows:
            parts.append(f"<details><summary>{title} ({len(rows)})</summary>{table(headers, rows)}</details>")
    return display(parts)

"""A diff as rows of printable text, which every output format lays out in its own way."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._model.markers import Kind
from .._system.text import listing, printable

if TYPE_CHECKING:
    from .changes import Change, Diff

_MAX_VALUE, _MAX_CONTEXT = 120, 48
_MAX_GROUPS = 12


@dataclass(frozen=True)
class Row:
    kind: Kind
    path: str
    values: list[str]
    """For two records, one each. For more, one per group of alike records."""
    note: str


def _text(value: Any) -> str:
    if value is None:
        return "(none)"
    is_plain = isinstance(value, str) and value and value == value.strip()
    return printable(value if is_plain else json.dumps(value, ensure_ascii=False))


def _telling(values: list[Any]) -> list[Any]:
    """Of long lists, only the items that not all of them have."""
    if not all(isinstance(value, list) for value in values) or max(map(len, values)) < 6:
        return values
    common = set.intersection(*(set(map(repr, value)) for value in values))
    odd = [[item for item in value if repr(item) not in common] for value in values]
    return [["...", *items] for items in odd] if common and any(odd) else values


def _abridged(texts: list[str], most: int) -> list[str]:
    """Long values are cut, around the place where they first differ."""
    long = [text for text in texts if len(text) > most]
    if all(re.fullmatch(r"[0-9a-f]{40,64}|\(.*\)", text) for text in texts):
        short = [text if text.startswith("(") else text[:12] for text in texts]
        return short if len(set(short)) == len(set(texts)) else texts
    if not long:
        return texts
    first, last = min(texts), max(texts)
    common = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    start = common - 12 if common > most // 2 else 0
    end = start + most
    return [("..." if start else "") + text[start:end] + ("..." if text[end:] else "") for text in texts]


def _groups(texts: list[str], diff: Diff, most: int) -> list[str]:
    """The largest group first, so that the odd ones out come last and by name."""
    labels: dict[str, list[str]] = {}
    for text, label in zip(texts, diff.labels, strict=True):
        labels.setdefault(text, []).append(label)
    groups = sorted(labels.items(), key=lambda group: -len(group[1]))
    lines = []
    for position, (text, names) in enumerate(groups[:most]):
        is_crowd = position == 0 and len(names) > 4
        lines.append(f"{f'{len(names)} {diff.noun}' if is_crowd else listing(names, 8)}: {text}")
    return lines + ([f"and {len(groups) - most} more values"] if len(groups) > most else [])


def _merged(changes: Iterable[Change]) -> Iterable[tuple[str, Change, int]]:
    """The same change to many GPUs, or to many packages' context, is one row."""
    alike: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        keyed = r"hardware\.gpus" if change.kind.is_significant else r"hardware\.gpus|python_packages"
        pattern = re.sub(rf"^({keyed})\.[^.]+\.", r"\1.*.", change.path)
        alike.setdefault((pattern, repr((change.values, change.reason))), []).append(change)
    for (pattern, _), group in alike.items():
        yield (pattern if len(group) > 1 else group[0].path), group[0], len(group)


def rows(diff: Diff) -> list[Row]:
    result = []
    for path, change, count in _merged(diff.changes):
        unknown = set(change.unknown)
        whole = ["(unknown)" if i in unknown else _text(v) for i, v in enumerate(_telling(change.values))]
        texts = _abridged(whole, _MAX_VALUE if change.kind.is_significant else _MAX_CONTEXT)
        if len(texts) > 2:
            texts = _groups(texts, diff, _MAX_GROUPS if change.kind.is_significant else 4)
        note = change.action if change.kind is Kind.PACKAGES and change.action != "changed" else ""
        note = f"unverifiable: {printable(change.reason)}" if change.reason else note
        counted = f"{printable(path)} (x{count})" if count > 1 else printable(path)
        result.append(Row(change.kind, counted, texts, note))
    return result


def headline(diff: Diff) -> str:
    count, labels = len(diff.significant), diff.labels
    sides = f"between {labels[0]} and {labels[1]}" if len(labels) == 2 else f"among {len(labels)} {diff.noun}"
    return printable(f"{count or 'No'} significant difference{'' if count == 1 else 's'} {sides}.")


def footnote(diff: Diff) -> str | None:
    return f"Unknown, so not compared: {listing(diff.not_compared)}" if diff.not_compared else None


def as_line(row: Row, diff: Diff) -> str:
    values = (" -> " if len(diff.labels) == 2 else "; ").join(row.values)
    return f"[{row.kind}] {row.path}: {values}" + (f" ({row.note})" if row.note else "")


def as_text(diff: Diff) -> str:
    lines = (f"  {as_line(row, diff)}" for row in rows(diff))
    return "\n".join(filter(None, [headline(diff), *lines, footnote(diff)]))

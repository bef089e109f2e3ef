"""A diff as rows of printable text, which every output format lays out in its own way."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from .._model import notebook
from .._model.markers import Kind
from .._system.text import listing, printable
from .change import Change
from .commands import flag_changes

_MAX_VALUE, _MAX_CONTEXT = 120, 48
_MAX_GROUPS = 12
_COMMIT, _SOURCES = "git.commit_hash", "run.sources."


class Comparison(Protocol):
    """What a report needs of a `Diff`, which prints itself through this module."""

    @property
    def labels(self) -> list[str]: ...
    @property
    def changes(self) -> list[Change]: ...
    @property
    def not_compared(self) -> list[str]: ...
    @property
    def noun(self) -> str: ...
    @property
    def _command_changes(self) -> tuple[str, ...]: ...
    @property
    def _repeats(self) -> frozenset[str]: ...
    @property
    def _files(self) -> tuple[tuple[str, list[str]], ...]: ...


@dataclass(frozen=True)
class Row:
    """One change, or several that are alike, as text."""

    kind: Kind
    is_significant: bool
    path: str
    values: list[str]
    """For two records, one each. For more, one per group of alike records."""
    action: str
    """Such as `upgraded`; empty where the values say it all."""
    detail: str
    """What is too long for a column, such as the files behind a change of code."""

    @property
    def note(self) -> str:
        return self.detail or self.action


def _text(value: Any) -> str:
    if value is None:
        return "(none)"
    is_plain = isinstance(value, str) and value and value == value.strip()
    return printable(value if is_plain else json.dumps(value, ensure_ascii=False))


def _without_common_items(values: list[Any]) -> list[Any]:
    """Return long lists with only the items that not all of them have, and other values as they are."""
    if not all(isinstance(value, list) for value in values) or max(map(len, values)) < 6:
        return values
    common = set.intersection(*(set(map(repr, value)) for value in values))
    odd = [[item for item in value if repr(item) not in common] for value in values]
    return [["...", *items] for items in odd] if common and any(odd) else values


def _abridged(texts: list[str], most: int) -> list[str]:
    """Return the texts with the long ones cut, around the place where they first differ."""
    long = [text for text in texts if len(text) > most]
    if all(re.fullmatch(r"[0-9a-f]{40,64}|\(.*\)", text) for text in texts):
        short = [text if text.startswith("(") else text[:12] for text in texts]
        return short if len(set(short)) == len(set(texts)) else texts
    if not long:
        return texts
    first, last = min(texts), max(texts)
    common = next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    start = common - min(12, most // 4) if common > most // 2 else 0
    shown = [("..." if start else "") + text[start:] if text[0] != "(" else text for text in texts]
    return [text if len(text) <= most else f"{text[: most - 3]}..." for text in shown]


def _groups(texts: list[str], diff: Comparison, most: int) -> list[str]:
    """Return a line per distinct value, the largest group first, so that the odd ones come last and by name."""
    labels: dict[str, list[str]] = {}
    names = short_labels(diff.labels)
    common_folder = os.path.commonpath([name.lstrip("/") for name in names]) + "/"
    for text, label in zip(texts, names, strict=True):
        labels.setdefault(text, []).append(label.lstrip("/").removeprefix(common_folder))
    groups = sorted(labels.items(), key=lambda group: -len(group[1]))
    lines = []
    for position, (text, names) in enumerate(groups[:most]):
        is_crowd = position == 0 and len(names) > 4
        lines.append(f"{f'{len(names)} {diff.noun}' if is_crowd else listing(names, 8)}: {text}")
    return lines + ([f"and {len(groups) - most} more values"] if len(groups) > most else [])


def _merged(changes: Iterable[Change]) -> Iterable[tuple[str, Change, int]]:
    """Yield a path, a change and a count, merging the same change to many GPUs or to many packages' context."""
    alike: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        keyed = r"hardware\.gpus" if change.is_significant else r"hardware\.gpus|python_packages"
        pattern = re.sub(rf"^({keyed})\.[^.]+\.", r"\1.*.", change.path)
        alike.setdefault((pattern, repr((change.values, change.reason))), []).append(change)
    for (pattern, _), group in alike.items():
        yield (pattern if len(group) > 1 else group[0].path), group[0], len(group)


def _causes(diff: Comparison) -> list[Change]:
    return [change for change in diff.changes if change.path not in diff._repeats]


def _files_detail(change: Change, diff: Comparison) -> str:
    """Return the files behind a change of code. Loaded ones that no row or list names go with the commit."""
    by_path = dict(diff._files)
    files = by_path.get(change.path, [])
    named = {name for names in by_path.values() for name in names}
    loaded = [path.removeprefix(_SOURCES) for path in sorted(diff._repeats) if path.startswith(_SOURCES)]
    has_commit = any(item.path == _COMMIT for item in diff.changes)
    takes_rest = change.path == (_COMMIT if has_commit else "git.changes_sha256")
    others = [name for name in loaded if name not in named] if takes_rest else []
    parts = [f"in {listing(files)}"] if files else []
    parts += [f"loaded files that differ{' too' if files else ''}: {listing(others)}"] if others else []
    return "; ".join(parts)


def _detail(change: Change, diff: Comparison) -> str:
    if change.reason:
        return f"unverifiable: {printable(change.reason)}"
    if change.path == "argv" and len(change.values) == 2 and all(change.values):
        return listing(flag_changes(change.values), 3)
    return _files_detail(change, diff) if change.kind is Kind.CODE else ""


def rows(diff: Comparison, widest: int = _MAX_VALUE) -> list[Row]:
    """Return the rows of a diff's table, with no value longer than `widest`."""
    result = []
    for path, change, count in _merged(change for change in _causes(diff) if not change.is_unused):
        unknown = set(change.unknown)
        whole = [
            "(unknown)" if i in unknown else _text(v)
            for i, v in enumerate(_without_common_items(change.values))
        ]
        texts = _abridged(whole, min(widest, _MAX_VALUE if change.is_significant else _MAX_CONTEXT))
        if len(texts) > 2:
            texts = _groups(texts, diff, _MAX_GROUPS if change.is_significant else 4)
        has_action = change.kind is Kind.PACKAGES and change.action not in ("changed", "unverifiable")
        counted = f"{printable(path)} (x{count})" if count > 1 else printable(path)
        action = change.action if has_action else ""
        result.append(Row(change.kind, change.is_significant, counted, texts, action, _detail(change, diff)))
    return result


def short_labels(labels: list[str]) -> list[str]:
    """Return the labels of files without the last step that all have, as in `runs/a/environment.json`."""
    folders, names = zip(*(label.rpartition("/")[::2] for label in labels), strict=True)
    is_redundant = all(folders) and len(set(names)) == 1 and len(set(folders)) == len(folders)
    return list(folders) if is_redundant else labels


def headers(diff: Comparison) -> list[str]:
    """Return the names of the table's columns."""
    return ["kind", "path", *(short_labels(diff.labels) if len(diff.labels) == 2 else ["values"])]


def _differences(count: int, adjective: str) -> str:
    return f"{count or 'No'} {adjective} difference{'' if count == 1 else 's'}"


def headline(diff: Comparison) -> str:
    """Return the verdict. Differences in rounding or in the commands may not count, but are never passed over."""
    labels, causes = short_labels(diff.labels), _causes(diff)
    sides = f"between {labels[0]} and {labels[1]}" if len(labels) == 2 else f"among {len(labels)} {diff.noun}"
    significant = sum(change.is_significant for change in causes)
    rounding = sum(change.kind is Kind.ROUNDING and not change.is_significant for change in causes)
    verdict = f"{_differences(significant, 'significant')} {sides}"
    if rounding:
        verdict += f", {'and' if significant else 'but'} {_differences(rounding, 'rounding')}"
    if diff._command_changes and not significant:
        verdict += (
            f", {'and' if rounding else 'but'} the commands differ: {listing(diff._command_changes, 3)}"
        )
    return printable(f"{verdict}.")


def _unused_line(changes: list[Change], count: int) -> str:
    """Return the line that stands for the changes to what no run used."""
    names = (
        re.match(r"(?:python_packages|conda\.packages)\.([^.]+)\.(?!git\.)|(torch)\.", item.path)
        for item in changes
    )
    packages = sorted({match[1] or match[2] for match in names if match})
    parts = (
        [f"{len(packages)} package{'s' * (len(packages) > 1)} ({listing(packages, 3)})"] if packages else []
    )
    parts += ["a commit"] if any(change.path.endswith("git.commit_hash") for change in changes) else []
    parts += (
        ["uncommitted edits"] if any(change.path.endswith("git.changes_sha256") for change in changes) else []
    )
    who = "neither run" if count == 2 else "no run"
    return f"Also {' and '.join(parts)} that {who} used; `--ignore unused` lets that go."


def footnotes(diff: Comparison) -> list[str]:
    """Return the lines below the table: what changed and was not used, and what could not be compared."""
    unused = [change for change in diff.changes if change.is_unused]
    lines = [_unused_line(unused, len(diff.labels))] if unused else []
    return lines + ([f"Unknown, so not compared: {listing(diff.not_compared)}"] if diff.not_compared else [])


def _as_line(row: Row, diff: Comparison) -> str:
    """Return a row on one line, for a log."""
    values = (" -> " if len(diff.labels) == 2 else "; ").join(row.values)
    return f"[{row.kind}] {row.path}: {values}" + (f" ({row.note})" if row.note else "")


def as_lines(diff: Comparison) -> list[str]:
    """Return the rows as indented lines."""
    return [f"  {_as_line(row, diff)}" for row in rows(diff)]


def as_text(diff: Comparison) -> str:
    """Return the whole report as plain text."""
    return "\n".join([headline(diff), *as_lines(diff), *footnotes(diff)])


def as_html(diff: Comparison) -> str:
    """Return the whole report for a notebook."""
    is_pair = len(diff.labels) == 2
    cells = [
        [row.kind.value, row.path, *(row.values if is_pair else ["; ".join(row.values)]), row.note]
        for row in rows(diff)
    ]
    body = [notebook.table([*headers(diff), ""], cells)] if cells else []
    return notebook.display(
        [notebook.paragraph(headline(diff)), *body, *map(notebook.paragraph, footnotes(diff))]
    )

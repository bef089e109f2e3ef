"""The result of a comparison, and its rows as printable text, which every output format lays out in its own way."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._model.markers import Kind
from .._storage.facts import Unknown
from .._system.text import listing, printable
from . import notebook
from .change import Change
from .divergence import Divergence
from .results import Results

BLIND_WATCH = "run.unseen"
"""The name of what is unknown because a watch missed it."""

_MAX_VALUE = 120
_MAX_CONTEXT = 48
_MAX_GROUPS = 12
_RESULTS = {"equal": "The results are equal. ", "different": "The results differ. ", None: ""}
_COMMIT = "git.commit_hash"
_SOURCES = ("run.sources.", "loaded_sources.")


class Upstream(NamedTuple):
    """What differs between two earlier runs, whose outputs led to those that are compared."""

    steps_up: int
    output: str
    diff: "Diff"


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between records. It is false only if they are known to be the same, and prints as a report.

    Example:
        differences = nshenv.diff("runs/monday", "runs/friday")
        print(differences.verdict, len(differences.significant))
    """

    labels: list[str]
    """A name for each record."""
    changes: list[Change]
    """Those that count first, grouped by kind; then what no run used, and context."""
    not_compared: list[str] = field(default_factory=list)
    """Significant paths that a record failed to read, left out, or has no field for."""
    noun: str = "records"
    """What the records stand for."""
    results: Results | None = None
    """Whether the runs' exit codes and outputs are `"equal"` or `"different"`; None if not known."""
    suspects: list[str] = field(default_factory=list)
    """What may be to blame if the results differ and nothing else that was recorded does."""
    divergence: Divergence | None = None
    """For two watched trainings, the step at which they part."""
    upstream: list[Upstream] = field(default_factory=list)
    """For two runs whose inputs differ: the causes in the runs that wrote those, the first cause first."""
    _obstacles: tuple[tuple[int, Unknown], ...] = ()
    """What was to be recorded and could not be seen, with the index of the record that lacks it."""
    _repeats: frozenset[str] = frozenset()
    """The paths whose cause another change tells, and which so get no row in a report."""
    _files: dict[str, list[str]] = field(default_factory=dict)
    """The files behind each change of code, by its path."""
    _unmatched_outputs: tuple[list[str], ...] = ()
    """For each record, its outputs that some other record lacks."""

    @property
    def significant(self) -> list[Change]:
        """The changes that count."""
        return [change for change in self.changes if change.is_significant]

    @property
    def verdict(self) -> Literal["same", "different", "unknown"]:
        """`"unknown"` if no difference was found, but something that was to be recorded could not be seen."""
        if any(not change.reason for change in self.significant):
            return "different"
        return "unknown" if self.significant or self._obstacles else "same"

    def __bool__(self) -> bool:
        return self.verdict != "same"

    def __repr__(self) -> str:
        return "\n".join([headline(self), *as_lines(self), *footnotes(self)])

    def _repr_html_(self) -> str:
        cells = []
        for row in rows(self):
            values = row.values if len(self.labels) == 2 else ["; ".join(row.values)]
            cells.append([row.kind.value, row.path, *values, row.note])
        body = [notebook.table([*headers(self), ""], cells)] if cells else []
        notes = map(notebook.paragraph, footnotes(self))
        return notebook.display([notebook.paragraph(headline(self)), *body, *notes])

    def to_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        return {
            "verdict": self.verdict,
            "results": self.results,
            "changes": [change.to_dict() for change in self.changes],
            "significant": bool(self.significant),
            "labels": self.labels,
            "not_compared": self.not_compared,
            "suspects": self.suspects,
            "divergence": self.divergence and self.divergence.to_dict(),
            "upstream": [
                {"steps_up": item.steps_up, "output": item.output, **item.diff.to_dict()}
                for item in self.upstream
            ],
        }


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


def _groups(texts: list[str], diff: Diff, most: int) -> list[str]:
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


def causes(diff: Diff) -> list[Change]:
    """Return the changes that get a row: one for each cause."""
    return [change for change in diff.changes if change.path not in diff._repeats and not change.is_unused]


def significant_causes(diff: Diff) -> list[Change]:
    return [change for change in causes(diff) if change.is_significant]


def _detail(change: Change, diff: Diff) -> str:
    """Return why a change is unverifiable, or the files behind a change of code, with the loaded ones first."""
    if change.reason:
        return f"unverifiable: {printable(change.reason)}"
    if change.kind is not Kind.CODE or not change.path.startswith("git."):
        return ""
    loaded = {
        path.removeprefix(start) for path in diff._repeats for start in _SOURCES if path.startswith(start)
    }
    files = sorted(diff._files.get(change.path, []), key=lambda name: name not in loaded)
    parts = [f"in {listing(files)}"] if files else []
    # Loaded files that no row or list names go with the commit, or else with the edits.
    others = sorted(loaded.difference(*diff._files.values()))
    if others and (change.path == _COMMIT or all(item.path != _COMMIT for item in diff.changes)):
        parts.append(f"loaded files that differ{' too' if files else ''}: {listing(others)}")
    return "; ".join(parts)


def rows(diff: Diff, widest: int = _MAX_VALUE) -> list[Row]:
    """Return the rows of a diff's table, with no value longer than `widest`."""
    result = []
    for path, change, count in _merged(causes(diff)):
        unknown = set(change.unknown)
        values = _without_common_items(change.values)
        whole = ["(unknown)" if index in unknown else _text(value) for index, value in enumerate(values)]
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


def headers(diff: Diff) -> list[str]:
    """Return the names of the table's columns."""
    return ["kind", "path", *(short_labels(diff.labels) if len(diff.labels) == 2 else ["values"])]


def _cannot_tell(diff: Diff, who: str) -> str:
    """Return why records cannot be called the same, and what to do about that."""
    if not diff._obstacles:
        paths = listing((change.path for change in diff.significant), 3)
        return f"Cannot tell whether {who} differ: {paths} could not be checked. Mend that, or use --ignore."
    index, gap = diff._obstacles[0]
    label = short_labels(diff.labels)[index]
    unknown = (
        f"not all that {label} used was seen"
        if gap.name == BLIND_WATCH
        else f"{gap.name} of {label} is unknown"
    )
    more = f" (and {len(diff._obstacles) - 1} more)" if diff._obstacles[1:] else ""
    return (
        f"Cannot tell whether {who} differ: {unknown}, as {gap.reason}{more}. Equal results would settle it, "
        f"and `--ignore {gap.name}` passes over it."
    )


def headline(diff: Diff) -> str:
    """Return the verdict, after what is known of the results."""
    labels = short_labels(diff.labels)
    is_pair = len(labels) == 2
    who = f"{labels[0]} and {labels[1]}" if is_pair else f"{len(labels)} {diff.noun}"
    if diff.verdict == "unknown":
        return printable(_cannot_tell(diff, who))
    count = len(significant_causes(diff))
    verdict = f"{count or 'No'} significant difference{'' if count == 1 else 's'}"
    return printable(f"{_RESULTS[diff.results]}{verdict} {'between' if is_pair else 'among'} {who}.")


def _unused_line(changes: list[Change], count: int) -> str:
    """Return the line that stands for the changes to what no run used."""
    packages = set()
    for change in changes:
        match = re.match(r"(?:python_packages|conda\.packages)\.([^.]+)\.(?!git\.)|(torch)\.", change.path)
        if match:
            packages.add(match[1] or match[2])
    parts = []
    if packages:
        parts.append(f"{len(packages)} package{'s' * (len(packages) > 1)} ({listing(sorted(packages), 3)})")
    if any(change.path.endswith("git.commit_hash") for change in changes):
        parts.append("a commit")
    if any(change.path.endswith("git.changes_sha256") for change in changes):
        parts.append("uncommitted edits")
    who = "neither run" if count == 2 else "no run"
    return f"Not counted, as {who} used it: {' and '.join(parts) or 'code'}. `--include unused` counts it."


def footnotes(diff: Diff) -> list[str]:
    """Return the lines below the table: the suspects, what no run used, and what could not be compared."""
    lines: list[str] = []
    for steps_up, output, earlier in diff.upstream:
        which = "Another cause" if lines else "The first cause"
        where = (
            f"{steps_up} step{'s' * (steps_up > 1)} up, where {' and '.join(earlier.labels)} wrote {output}"
        )
        found = "; ".join(line.strip() for line in as_lines(earlier))
        found = found or f"nothing that was recorded differs. Suspects: {'; '.join(earlier.suspects)}"
        lines.append(printable(f"{which} is {where}: {found}"))
    if diff.divergence:
        lines.insert(0, printable(str(diff.divergence)))
    if diff.suspects:
        suspects = printable("; ".join(diff.suspects))
        lines.append(f"Nothing else that was recorded differs. Suspects: {suspects}.")
    unused = [change for change in diff.changes if change.is_unused]
    if unused:
        lines.append(_unused_line(unused, len(diff.labels)))
    if diff.not_compared:
        lines.append(f"Unknown, so not compared: {listing(diff.not_compared)}")
    return lines


def as_lines(diff: Diff) -> list[str]:
    """Return the rows as indented lines, for a log."""
    lines = []
    for row in rows(diff):
        values = (" -> " if len(diff.labels) == 2 else "; ").join(row.values)
        lines.append(f"  [{row.kind}] {row.path}: {values}" + (f" ({row.note})" if row.note else ""))
    return lines

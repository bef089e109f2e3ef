"""A record as plain JSON data, which is the form that everything below the public functions works on."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from .paths import ANY_KEY, FieldPath, matcher

Document = dict[str, Any]

UNLISTED = "<unlisted>"
"""In `not_recorded`, the last step of an entry which says that a dict has only some of its keys."""
# Two entries that only records converted from other tools' formats have.
UNLISTED_PACKAGES = f"python_packages.{UNLISTED}"
VERSION_SUFFIXES = "python_packages.*.version.<suffix>"
"""Versions were cut to X.Y.Z."""
NOTES_ON_PACKAGES = {
    VERSION_SUFFIXES: "the record's versions were cut to X.Y.Z, so builds and pre-releases are lost",
    UNLISTED_PACKAGES: "the record lists only some of its packages",
}
"""How an exported list says so, in a comment that is read back."""


def items_of(value: Any) -> Mapping[str, Any]:
    """Return a dict as it is, a list by its indexes as text, and anything else as empty."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def value_at(document: Any, *path: str) -> Any:
    """Return what a document holds at a path; None if any step is missing."""
    for step in path:
        document = items_of(document).get(step)
    return document


def found_at(value: Any, template: FieldPath, above: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each path in a document that fits a template and holds more than null, with its value."""
    if not template:
        if value is not None:
            yield above, value
        return
    items = items_of(value)
    for key in items if template[0] == ANY_KEY else template[:1]:
        yield from found_at(items.get(key), template[1:], (*above, key))


def spelling(value: Any) -> str:
    """Return a JSON value as text that is equal only for equal values, so that 1, 1.0 and true differ."""
    return json.dumps(value, sort_keys=True)


def problems_of(document: Document) -> dict[str, str]:
    """Return the paths that could not be read in full, with the reasons."""
    problems = document.get("problems") or ()
    return {item["field"]: item.get("message") or "" for item in problems if item.get("field")}


def _is_within(text: str, patterns: Collection[str]) -> bool:
    return bool(matcher(tuple(patterns))(tuple(text.split("."))))


def edited(
    document: Document,
    values: Mapping[str, Any],
    *,
    now_known: Collection[str] = (),
    not_recorded: Iterable[str] = (),
    problems: Mapping[str, str] | None = None,
) -> Document:
    """Return a record with other top fields. What it said of the paths `now_known` goes, and the rest is added."""
    kept = [item for item in document.get("problems") or () if not _is_within(str(item["field"]), now_known)]
    added = [{"field": path, "message": message} for path, message in (problems or {}).items()]
    unknown = {path for path in document.get("not_recorded") or () if not _is_within(path, now_known)}
    return {**document, **values, "problems": kept + added, "not_recorded": sorted({*unknown, *not_recorded})}


def merged(document: Document, other: Document, names: Collection[str]) -> Document:
    """Return a record with some top fields of another, and with what that one says it does not know of them."""
    return edited(
        document,
        {name: other.get(name) for name in names},
        now_known=names,
        not_recorded=[path for path in other.get("not_recorded") or () if _is_within(path, names)],
        problems={path: reason for path, reason in problems_of(other).items() if _is_within(path, names)},
    )


def _line_per_package(packages: Mapping[str, Mapping[str, Any]]) -> str:
    lines = []
    for name, fields in packages.items():
        present = {field: value for field, value in fields.items() if value is not None}
        lines.append(f"  {json.dumps(name)}: {json.dumps(present, separators=(',', ':'))}")
    return "{\n" + ",\n".join(lines) + "\n }"


def to_json(document: Document) -> str:
    """Return JSON in ASCII, with a line per package and no nulls in it, so that it is small and suits grep."""
    lines = []
    for name, value in document.items():
        if name == "python_packages" and value:
            text = _line_per_package(value)
        else:
            text = json.dumps(value, indent=1).replace("\n", "\n ")
        lines.append(f" {json.dumps(name)}: {text}")
    return "{\n" + ",\n".join(lines) + "\n}\n"

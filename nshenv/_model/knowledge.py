"""What a record does not know: the paths at which a null says nothing."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from . import custom
from .annotations import hidden_fields
from .fields import FieldTable
from .markers import Kind
from .paths import FieldPath, dotted, matcher
from .record import Record
from .values import Leaf, leaves

# Two entries of `not_recorded` that only records converted from other tools' formats have.
VERSION_SUFFIXES = "python_packages.*.version.<suffix>"
"""Versions were cut to X.Y.Z."""
UNLISTED_PACKAGES = "python_packages.<unlisted>"
"""Only some of the packages were listed."""
NOTES_ON_PACKAGES = {
    VERSION_SUFFIXES: "the record's versions were cut to X.Y.Z, so builds and pre-releases are lost",
    UNLISTED_PACKAGES: "the record lists only some of its packages",
}
"""How an exported list says so, in a comment that is read back."""

_RECORDED_ON_REQUEST = (Kind.PARAMS.value, Kind.INPUTS.value, Kind.BUILDS.value)


def failures(record: Record) -> dict[str, str | None]:
    """Return the paths that a capture could not read in full, or that cannot be saved so, with the reasons."""
    problems = {problem.field: problem.message for problem in record.problems or () if problem.field}
    return {**problems, **custom.unsavable_fields(record)}


def failed_paths(record: Record) -> list[str]:
    """Return the paths of `failures`."""
    return list(failures(record))


def lacked_paths(record: Record, table: FieldTable) -> list[str]:
    """Return the fields that a record's format or class did not have.

    This is the whole migration from older formats. A value that someone put there all the same counts.
    """
    record_format = record.schema_version or 1
    ours = table.ours.items() if record_format < table.newest_format else ()
    newer = {template: leaf for template, leaf in ours if leaf.since > record_format}
    held = custom.with_values(record, newer).union(custom.held_templates(record) if table.custom else ())
    added = [template for template in table.custom if template not in table.ours]
    lacked = [dotted(template) for template in (*newer, *added) if template not in held]
    return lacked + sorted(hidden_fields(type(record)))


def unknown_paths(record: Record, table: FieldTable) -> tuple[str, ...]:
    """Return what was not looked at, what could not be read, and what the record had no field for."""
    return tuple(sorted({*(record.not_recorded or ()), *failed_paths(record), *lacked_paths(record, table)}))


def unknown_test(record: Record, table: FieldTable) -> Callable[[FieldPath], bool]:
    """Return a test of whether the record says nothing about a path."""
    is_named = matcher(unknown_paths(record, table))
    if UNLISTED_PACKAGES not in (record.not_recorded or ()):
        return is_named
    listed = record.python_packages or {}
    return lambda path: is_named(path) or (path[0] == "python_packages" and path[1] not in listed)


def known_leaves(record: Record, table: FieldTable) -> Iterator[Leaf]:
    """Yield a record's values that are present and known."""
    says_nothing = unknown_test(record, table)
    return (
        leaf for leaf in leaves([record], table) if leaf.values[0] is not None and not says_nothing(leaf.path)
    )


def is_unknown(record: Any, *path: str) -> bool:
    """Return whether a record says nothing about one path."""
    return unknown_test(record, custom.table_of(type(record), [record]))(path)


def empty_kinds(records: Sequence[Record], table: FieldTable, terms: Iterable[str]) -> list[str]:
    """Return the kinds among `terms` that are recorded only on request, and of which no record has a value."""
    asked = [term for term in terms if term in _RECORDED_ON_REQUEST]
    held = {leaf.kind.value for record in records for leaf in known_leaves(record, table)} if asked else ()
    return [term for term in asked if term not in held]


def warn_of_empty_kinds(
    records: Sequence[Record], table: FieldTable, terms: Iterable[str], effect: str
) -> None:
    """Warn of a kind that was asked for and that nothing fills, as when `inputs=` or `cls=` was forgotten."""
    for term in empty_kinds(records, table, terms):
        logging.getLogger("nshenv").warning("The record has nothing of the kind %s, %s", term, effect)

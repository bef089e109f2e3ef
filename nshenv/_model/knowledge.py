"""What a record does not know: the paths at which a null says nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from . import custom
from .fields import FieldTable
from .paths import FieldPath, dotted, matcher
from .record import Record
from .values import Leaf, leaves

# Two entries of `not_recorded` that only records converted from other tools' formats have.
VERSION_SUFFIXES = "python_packages.*.version.<suffix>"
"""Versions were cut to X.Y.Z."""
UNLISTED_PACKAGES = "python_packages.<unlisted>"
"""Only some of the packages were listed."""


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
    newer = {template: leaf for template, leaf in table.ours.items() if leaf.since > record_format}
    held = custom.with_values(record, newer).union(custom.held_templates(record) if table.custom else ())
    added = [template for template in table.custom if template not in table.ours]
    return [dotted(template) for template in (*newer, *added) if template not in held]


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

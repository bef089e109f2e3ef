"""What a record knows of its significant fields, and the digest of that."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

from . import paths
from .selection import Selection

# Two entries of `not_recorded` that only records converted from other tools' formats have.
VERSION_SUFFIXES = "python_packages.*.version.<suffix>"
"""Versions were cut to X.Y.Z."""
UNLISTED_PACKAGES = "python_packages.<unlisted>"
"""Only some of the packages were listed."""


def failed_paths(record: Any) -> list[str]:
    return [problem.field for problem in record.problems or () if problem.field]


def unknown_paths(record: Any) -> tuple[str, ...]:
    """Where a null says nothing: what was not looked at, and what could not be read."""
    return tuple(sorted({*(record.not_recorded or ()), *failed_paths(record)}))


def unknown_test(record: Any) -> Callable[[str], bool]:
    """Tests whether the record says nothing about a path."""
    is_named = paths.matcher(unknown_paths(record))
    if UNLISTED_PACKAGES not in (record.not_recorded or ()):
        return is_named
    is_listed = paths.matcher(tuple(f"python_packages.{name}" for name in record.python_packages or ()))
    return lambda path: is_named(path) or (path.startswith("python_packages.") and not is_listed(path))


def significant_values(record: Any, selection: Selection) -> dict[str, Any]:
    """The selected significant values that are present and known, by path."""
    is_unknown = unknown_test(record)
    return {
        path: value
        for path, kind, (value,) in paths.leaves([record], differing=False)
        if value is not None and kind.is_significant and selection.holds(path, kind) and not is_unknown(path)
    }


def canonical_sha256(value: object) -> str:
    """SHA-256 of JSON with sorted keys, no white space, and everything outside ASCII escaped."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

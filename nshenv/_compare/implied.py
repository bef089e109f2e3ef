"""Differences that follow from other tools' files, although no field has a known value on both sides."""

import re
from collections.abc import Iterator, Sequence

from .._model.fields import FieldTable
from .._model.knowledge import UNLISTED_PACKAGES, unknown_test
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted
from .._sections.root import EnvironmentConfig
from .change import Change

_SOME_VERSION = "(some version)"
_VERSION_OF_PACKAGE = re.compile(r"python_packages\.([\w-]+)\.version")

Implied = Iterator[tuple[FieldPath, Change]]


def has_patch_of_other_tool(record: EnvironmentConfig) -> bool:
    """Return whether a record's partial digest is that of a whole patch, as wandb saves it, and so comparable."""
    has_digest = record.git is not None and bool(record.git.partial_changes_sha256)
    return has_digest and "git.changes_sha256" in (record.not_recorded or ())


def _version(record: EnvironmentConfig, name: str) -> str | None:
    package = (record.python_packages or {}).get(name)
    return None if package is None else package.version or _SOME_VERSION


def _surely_installed_without_version(record: EnvironmentConfig) -> set[str]:
    unknown, listed = record.not_recorded or (), record.python_packages or {}
    names = (match[1] for match in map(_VERSION_OF_PACKAGE.fullmatch, unknown) if match)
    return {name for name in names if name in listed and f"python_packages.{name}" not in unknown}


def _lacked_packages(records: Sequence[EnvironmentConfig], table: FieldTable) -> Implied:
    """Yield each package that a list has without its version, and that another record is known to lack."""
    for name in sorted(set().union(*map(_surely_installed_without_version, records))):
        path = ("python_packages", name, "version")
        values = [_version(record, name) for record in records]
        lacking = [index for index, value in enumerate(values) if value is None]
        unknown = tuple(index for index in lacking if unknown_test(records[index], table)(path))
        if len(unknown) < len(lacking):
            yield path, Change(dotted(path), Kind.PACKAGES, values, unknown)


def _is_conda_export(record: EnvironmentConfig) -> bool:
    has_conda = record.conda is not None and bool(record.conda.packages)
    return has_conda and UNLISTED_PACKAGES in (record.not_recorded or ())


def _installed_by_pip(records: Sequence[EnvironmentConfig]) -> Implied:
    """Yield each package that only some conda exports have under `pip:`. Each lists all that pip installed."""
    if not all(map(_is_conda_export, records)):
        return
    for name in sorted({name for record in records for name in record.python_packages or ()}):
        path, values = ("python_packages", name, "version"), [_version(record, name) for record in records]
        if None in values:
            yield path, Change(dotted(path), Kind.PACKAGES, values)


def _edits_beside_clean_checkout(records: Sequence[EnvironmentConfig]) -> Implied:
    """Yield a change of code if another tool saved a patch, and some record's checkout was clean."""
    values = [None if record.git is None else record.git.is_dirty for record in records]
    has_edits = any(
        is_dirty and has_patch_of_other_tool(record) for record, is_dirty in zip(records, values, strict=True)
    )
    if has_edits and False in values:
        unknown = tuple(index for index, value in enumerate(values) if value is None)
        yield ("git", "is_dirty"), Change("git.is_dirty", Kind.CODE, values, unknown)


def implied_changes(records: Sequence[EnvironmentConfig], table: FieldTable) -> Implied:
    """Yield each such difference with its path."""
    yield from _lacked_packages(records, table)
    yield from _installed_by_pip(records)
    yield from _edits_beside_clean_checkout(records)

"""Comparing two or more records."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .._model.custom import class_that_captures, table_of
from .._model.dumped import spelling
from .._model.fields import FieldTable
from .._model.knowledge import VERSION_SUFFIXES, failed_paths, lacked_paths, unknown_test
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted, has_wildcard
from .._model.selection import FieldTest, Selection, Terms, warn_of_empty_kinds
from .._model.values import leaves
from .._sections.root import EnvironmentConfig
from .._storage.load import require_record_class
from .._system.errors import NshenvError
from . import sources
from .change import Change, in_order, is_package_version, release_only
from .changes import Diff
from .sources import Named, Source

MAIN_SECTIONS = {"python_packages": Kind.PACKAGES, "git": Kind.CODE, "hardware": Kind.ACCELERATOR}

_log = logging.getLogger("nshenv")


def blind_spots(
    record: EnvironmentConfig, table: FieldTable, selection: Selection, test: FieldTest
) -> list[str]:
    """Return the paths that pass `test` and that a record failed to read, left out, or has no field for.

    Of our own fields that were left out, only the main ones count: most records have no model, for one.
    """
    notable = {*MAIN_SECTIONS, *(template[0] for template in table.custom if template not in table.ours)}
    if record.schema_version:
        # Other tools never hold the digest; in nshenv's own records it is missing only if it was skipped.
        notable |= {"git.commit_hash", "git.changes_sha256"}
    notable |= set(map(dotted, table.custom))
    left_out = [path for path in record.not_recorded or () if path in notable]
    unknown = dict.fromkeys([*failed_paths(record), *left_out, *lacked_paths(record, table)])
    return [path for path in unknown if selection.beneath(table, path, test)]


def warn_of_absent_packages(selection: Selection, records: Sequence[EnvironmentConfig], effect: str) -> None:
    """Warn of a package that was asked for by name and that no record has, since it may be a typo."""
    if not selection.only:
        return
    names = {
        "python_packages.": {name for record in records for name in record.python_packages or ()},
        "conda.packages.": {
            name for record in records for name in getattr(record.conda, "packages", None) or ()
        },
    }
    for term, (prefix, known) in itertools.product(selection.only, names.items()):
        rest = term.removeprefix(prefix)
        name = (
            rest.partition(".")[0]
            if prefix == "python_packages."
            else re.sub(r"\.(version|build)$", "", rest)
        )
        if rest != term and not has_wildcard(name) and name not in known and rest not in known:
            _log.warning("No package is named %s, %s", name, effect)


def _changes(
    records: Sequence[EnvironmentConfig], table: FieldTable, selection: Selection
) -> Iterator[tuple[FieldPath, Change]]:
    tests = [unknown_test(record, table) for record in records]
    is_cut = [VERSION_SUFFIXES in (record.not_recorded or ()) for record in records]
    for path, kind, _, values in leaves(records, table, differing=True):
        if not selection.holds(path, kind):
            continue
        # A thousand nodes' records share a few tests.
        is_unknown = {test: test(path) for test in set(tests)}
        known = [index for index, test in enumerate(tests) if not is_unknown[test]]
        compared = {spelling(values[index]) for index in known}
        if any(is_cut) and path[0] == "python_packages" and path[2:] == ("version",):
            whole = {values[index] for index in known if not is_cut[index]}
            compared = whole if len(whole) > 1 else {repr(release_only(values[index])) for index in known}
        if len(compared) > 1:
            unknown = tuple(index for index, test in enumerate(tests) if is_unknown[test])
            shown = [None if is_unknown[test] else value for test, value in zip(tests, values, strict=True)]
            yield path, Change(dotted(path), kind, shown, unknown, is_included=selection.includes(path, kind))


def _without_echoes(changes: dict[FieldPath, Change]) -> list[Change]:
    """Drop the context of each package that came, went or changed its version, which says nothing new."""
    packages = {path[:-1] for path, change in changes.items() if is_package_version(change.path)}
    return [
        change
        for path, change in changes.items()
        if change.is_significant or not any(path[:length] in packages for length in range(len(path)))
    ]


def _not_compared(
    records: Sequence[EnvironmentConfig], labels: list[str], table: FieldTable, selection: Selection
) -> list[str]:
    gaps = [blind_spots(record, table, selection, selection.counts) for record in records]
    # Between two old records, a field that came later is not worth a word unless it was asked for.
    newest = max(record.schema_version or 1 for record in records)
    newer = {
        dotted(path)
        for path, leaf in table.ours.items()
        if leaf.since > newest and not selection.includes(path, leaf.kind)
    }
    pairs = zip(gaps, labels, strict=True)
    return [f"{path} ({label})" for paths, label in pairs for path in paths if path not in newer]


def compare(
    records: Sequence[EnvironmentConfig],
    labels: list[str],
    selection: Selection = Selection(),
    *,
    volatile: bool = False,
    noun: str = "records",
) -> Diff:
    """Return what differs between records that are already in memory."""
    table = table_of(EnvironmentConfig, records)
    if volatile or Kind.VOLATILE.value in selection.only:
        changes = [change for _, change in _changes(records, table, selection)]
    else:
        steady = replace(selection, ignore=(*selection.ignore, Kind.VOLATILE.value))
        changes = _without_echoes(dict(_changes(records, table, steady)))
    return Diff(labels, in_order(changes), _not_compared(records, labels, table, selection), noun)


def diff_named(
    named: Sequence[Named],
    here: Callable[[], EnvironmentConfig],
    *,
    only: Terms,
    ignore: Terms,
    include: Terms,
    volatile: bool,
) -> Diff:
    """Return what differs between named records; one alone is compared with the record that `here` gives."""
    if not named:
        raise NshenvError("diff needs at least one record")
    records, labels = [item.record for item in named], sources.labels(named)
    if len(records) == 1:
        records, labels = [*records, here()], [*labels, "here"]
    # Only now, since the options may name a field that a file declares.
    table = table_of(EnvironmentConfig, records)
    selection = Selection.parse(table, only, ignore, include)
    warn_of_empty_kinds(table, (*selection.only, *selection.include), "so there is nothing to compare for it")
    warn_of_absent_packages(selection, records, "so there is nothing to compare for it")
    noun = "nodes" if sources.are_nodes(named) else "records"
    return compare(records, labels, selection, volatile=volatile, noun=noun)


def diff(
    *records: Source,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    volatile: bool = False,
    cls: type[EnvironmentConfig] | None = None,
) -> Diff:
    """Return what differs between records, files of records, or folders of them; one alone, from here.

    The result is false when nothing significant differs.

    Args:
        only: Kinds (`"packages"`) and path patterns (`"python_packages.nvidia-*"`) to compare.
        ignore: Kinds and patterns to pass over.
        include: Kinds and patterns that count as significant too, such as `"rounding"`.
        volatile: List the volatile fields as well.
        cls: The subclass that reads the files and captures "here"; by default, that of a lone record.
    """
    if cls is not None:
        require_record_class(cls)
    named = sources.gather_sources(records, lambda _: None, cls)
    lone = records[0] if len(records) == 1 else None
    here = cls or (class_that_captures(lone) if isinstance(lone, EnvironmentConfig) else EnvironmentConfig)
    return diff_named(
        named, here.from_current_environment, only=only, ignore=ignore, include=include, volatile=volatile
    )

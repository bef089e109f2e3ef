"""Comparing two or more records."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from .._model.custom import class_that_captures, table_of
from .._model.dumped import spelling
from .._model.fields import FieldTable
from .._model.knowledge import VERSION_SUFFIXES, unknown_test, warn_of_empty_kinds
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted, has_wildcard
from .._model.selection import UNUSED, Selection, Terms
from .._model.values import leaves
from .._sections.root import EnvironmentConfig
from .._storage.load import require_record_class
from .._system.errors import NshenvError
from . import sources
from .causes import repeats_among
from .change import Change, in_order, is_package_version, release_only
from .changes import Diff
from .code_files import files_behind
from .commands import command_changes
from .gaps import glimpsed_by_some, not_compared
from .here import options_to_match
from .implied import has_patch_of_other_tool, implied_changes
from .moved import moved_files
from .sources import Named, Source
from .unused import unused_among, were_watched_whole

_PATCH = ("git", "partial_changes_sha256")

_log = logging.getLogger("nshenv")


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
        if path == _PATCH and all(map(has_patch_of_other_tool, records)):
            kind = Kind.CODE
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
    for path, change in implied_changes(records, table):
        if selection.holds(path, change.kind):
            yield path, change


def _without_echoes(changes: dict[FieldPath, Change]) -> dict[FieldPath, Change]:
    """Drop what says nothing new: the context and build of a package whose version changed, and the like."""
    packages = {path[:-1] for path, change in changes.items() if is_package_version(change.path)}
    inputs = {path[:-1] for path, change in changes.items() if path[0] == "inputs" and change.is_significant}

    def is_echo(path: FieldPath, change: Change) -> bool:
        if path[:-1] in inputs:
            has_whole_digest = path[-1] == "sample_sha256" and (*path[:-1], "sha256") in changes
            return has_whole_digest or not change.is_significant
        if path[:2] == ("run", "torch_switches"):
            return ("torch", path[2]) in changes and changes["torch", path[2]].values == change.values
        if path[-1] == "code_build":
            return True
        is_of_changed_package = any(path[:length] in packages for length in range(len(path)))
        return is_of_changed_package and (
            path[-1] == "build" if change.kind is Kind.BUILDS else not change.is_significant
        )

    return {path: change for path, change in changes.items() if not is_echo(path, change)}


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
        found = dict(_changes(records, table, selection))
    else:
        steady = replace(selection, ignore=(*selection.ignore, Kind.VOLATILE.value))
        found = _without_echoes(dict(_changes(records, table, steady)))
    alike = glimpsed_by_some(records) | moved_files(records)
    found = {path: change for path, change in found.items() if path[:2] not in alike and path not in alike}
    unused = unused_among(found, records, alike)
    # Even `--ignore context` does not let two commands pass for one. Naming `argv` does.
    tells_commands = replace(selection, ignore=tuple({*selection.ignore} - {Kind.CONTEXT.value})).holds(
        ("argv",), Kind.CONTEXT
    )
    commands = tuple(command_changes(records)) if tells_commands else ()
    listed = {
        path: change for path, change in found.items() if path not in unused or UNUSED not in selection.ignore
    }
    repeats = frozenset(() if volatile else map(dotted, repeats_among(listed, records)))
    gaps = not_compared(records, labels, table, selection)
    changes = [replace(change, is_unused=path in unused) for path, change in listed.items()]
    return Diff(labels, in_order(changes), gaps, noun, commands, repeats)


def diff_named(
    named: Sequence[Named],
    here: Callable[..., EnvironmentConfig],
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
    noun = "nodes" if sources.are_nodes(named) else "records"
    if len(records) == 1:
        records, labels = [*records, here(**options_to_match(records[0]))], [*labels, "here"]
        named = [*named, Named(records[1])]
    # Only now, since the options may name a field that a file declares.
    table = table_of(EnvironmentConfig, records)
    selection = Selection.parse(table, only, ignore, include)
    warn_of_empty_kinds(
        records, table, (*selection.only, *selection.include), "so there is nothing to compare for it"
    )
    warn_of_absent_packages(selection, records, "so there is nothing to compare for it")
    if UNUSED in selection.ignore and not were_watched_whole(records):
        _log.warning("Nothing counts as unused, since not every run was watched, whole and to its end")
    result = compare(records, labels, selection, volatile=volatile, noun=noun)
    return replace(result, _files=tuple(files_behind(result.changes, named).items()))


def diff(
    *records: Source,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    volatile: bool = False,
    cls: type[EnvironmentConfig] | None = None,
    latest: bool = False,
) -> Diff:
    """Return what differs between records, files of records, or folders of them; one alone, from here.

    The result is false when nothing significant differs.

    Args:
        only: Kinds (`"packages"`) and path patterns (`"python_packages.nvidia-*"`) to compare.
        ignore: Kinds and patterns to pass over.
        include: Kinds and patterns that count as significant too, such as `"rounding"`.
        volatile: List the volatile fields as well.
        cls: The subclass that reads the files and captures "here"; by default, that of a lone record.
        latest: Let each run's folder stand for its newest attempt, and not for all of them.
    """
    if cls is not None:
        require_record_class(cls)
    named = sources.gather_sources(records, lambda _: None, cls, latest=latest)
    lone = records[0] if len(records) == 1 else None
    here = cls or (class_that_captures(lone) if isinstance(lone, EnvironmentConfig) else EnvironmentConfig)
    return diff_named(
        named, here.from_current_environment, only=only, ignore=ignore, include=include, volatile=volatile
    )

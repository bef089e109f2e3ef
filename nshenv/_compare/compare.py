"""The one comparison. `diff`, `check`, drift, `ls`, `restore`, `rerun` and `bisect` all ask it."""

import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .._code.code_rule import CodeRule
from .._model.document import spelling
from .._model.fields import Field, FieldTable, union_of
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted
from .._storage.facts import Cause, Facts, Unknown, Values
from .alignment import aligned, marks_of, with_kinds_for
from .causes import EDITS, edited_files, is_echo, repeats_among, unused_among
from .change import Change, in_order, is_package_version, parsed_version
from .divergence import divergence_of
from .report import BLIND_WATCH, Diff
from .results import results_of, suspects
from .rule import UNUSED, Rule

_SOME_VERSION = "(some version)"
_NOTHING: dict[Any, Any] = {}
_WHAT_A_RUN_READ = Rule(("run.sources", "inputs"))


def _unequal_within(first: Values, other: Values, known: Container[FieldPath]) -> list[FieldPath]:
    """Return the paths at which two tables differ, but for those that are `known` to."""
    unequal = list(first.keys() - other.keys())
    for path, value in other.items():
        expected = first.get(path)
        if path in known or expected is value:
            continue
        if expected != value or (type(value) is not str and spelling(expected) != spelling(value)):
            unequal.append(path)
    return unequal


def _unequal_paths(records: Sequence[Facts]) -> dict[FieldPath, None]:
    """Return the paths that do not hold one value in all records, whether or not all of them know it."""
    paths: dict[FieldPath, None] = {}
    for name in dict.fromkeys(name for facts in records for name in facts.sections):
        # Records share what is equal, so among a thousand sections and their parts few are distinct.
        sections = [facts.sections.get(name, _NOTHING) for facts in records]
        first, *others = {id(section): section for section in sections}.values()
        compared = set(map(id, first.values()))
        for other in others:
            for key in first.keys() - other.keys():
                paths |= dict.fromkeys(first[key])
            for key, part in other.items():
                if id(part) not in compared:
                    compared.add(id(part))
                    paths |= dict.fromkeys(_unequal_within(first.get(key, _NOTHING), part, paths))
    for facts in records:
        for gap in facts.gaps.values():
            if gap.is_present:
                paths[tuple(gap.name.split("."))] = None
    return paths


def _differ(path: FieldPath, field: Field, column: list[Any], records: Sequence[Facts]) -> bool:
    """Return whether the records that know a path disagree on it."""
    known = [
        (facts, value) for facts, value in zip(records, column, strict=True) if not isinstance(value, Unknown)
    ]
    is_surely_present = any(isinstance(value, Unknown) and value.is_present for value in column)
    if is_surely_present and any(value is None for _, value in known):
        return True
    if any(facts.has_cut_versions for facts, _ in known) and is_package_version(dotted(path)):
        versions = [parsed_version(value) for _, value in known]
        if len({item and (item.major, item.minor, item.micro) for item in versions}) > 1:
            return True
        known = [(facts, value) for facts, value in known if not facts.has_cut_versions]
    spellings = (spelling(field.normalized(value)) for _, value in known)
    first = next(spellings, None)
    return any(other != first for other in spellings)


def _change_of(path: FieldPath, kind: Kind, column: list[Any], rule: Rule) -> Change:
    values = []
    unknown = []
    for index, value in enumerate(column):
        if isinstance(value, Unknown) and not value.is_present:
            unknown.append(index)
        if isinstance(value, Unknown):
            value = _SOME_VERSION if value.is_present else None
        values.append(value)
    return Change(dotted(path), kind, values, tuple(unknown), is_included=rule.includes(path, kind))


def _differences(
    records: Sequence[Facts], unequal: Iterable[FieldPath], table: FieldTable, rule: Rule
) -> tuple[dict[FieldPath, Change], list[tuple[int, Unknown]]]:
    """Return the changes between aligned records, and what counts and is unknown, with its record's index."""
    changes = {}
    gaps: list[dict[str, Unknown]] = [{} for _ in records]
    for path in unequal:
        field = table.field_at(path)
        if field is None or not rule.selects(path, field.kind):
            continue
        column = [facts.at(path) for facts in records]
        if _differ(path, field, column, records):
            changes[path] = _change_of(path, field.kind, column, rule)
        for own, value in zip(gaps, column if rule.counts(path, field.kind) else (), strict=False):
            if isinstance(value, Unknown) and value.cause is not Cause.IRRELEVANT:
                own[value.name] = value
    counted_beneath = functools.cache(lambda name: rule.counted_beneath(table, name))
    for own, facts in zip(gaps, records, strict=True):
        masked = [Unknown(dotted(path), Cause.WITHHELD) for path in facts.masked]
        for gap in (*facts.gaps.values(), *masked):
            if gap.cause in (Cause.FAILED, Cause.WITHHELD) and counted_beneath(gap.name):
                own[gap.name] = gap
    return changes, [(index, gap) for index, own in enumerate(gaps) for gap in own.values()]


def _unused(
    changes: dict[FieldPath, Change],
    records: list[Facts],
    unequal: Iterable[FieldPath],
    table: FieldTable,
    has_equal_results: bool,
) -> set[FieldPath]:
    """Return the changes to what no run used, if the watches were complete or equal results make up for that."""
    if not changes or not all(facts.value("run", "packages") is not None for facts in records):
        return set()
    are_complete = all(facts.value("run", "exit_code") is not None and not facts.unseen for facts in records)
    if not are_complete and not has_equal_results:
        return set()
    read, gaps = _differences(records, unequal, table, _WHAT_A_RUN_READ)
    # A commit may have changed a config. Other data has a row of its own, and says nothing of the code.
    of_code = (
        change for path, change in read.items() if path[0] != "inputs" or CodeRule.has_code_name(path[1])
    )
    differ = any(change.is_significant for change in of_code)
    # A run that failed had not come to all that the others read.
    is_in_doubt = any(gap.cause in (Cause.FAILED, Cause.TOO_EARLY) for _, gap in gaps)
    return unused_among(changes, records, not differ and (has_equal_results or not is_in_doubt))


def _blind_watches(records: Sequence[Facts], table: FieldTable, rule: Rule) -> list[tuple[int, str]]:
    """Return why each watch is known to have missed something, if that bears on what counts."""
    is_waived = Rule(ignore=tuple(term for term in rule.ignore if term.startswith("run")))
    if not is_waived.selects(("run", "unseen"), Kind.CONTEXT):
        return []
    if not any(rule.counted_beneath(table, pattern) for pattern in _WHAT_A_RUN_READ.only):
        return []
    return [(index, " and ".join(facts.unseen)) for index, facts in enumerate(records) if facts.unseen]


def compare(
    records: Sequence[Facts],
    rule: Rule,
    labels: Sequence[str],
    *,
    noun: str = "records",
    shows_all: bool = False,
) -> Diff:
    """Return what differs between records, and the verdict.

    Args:
        labels: A name for each record.
        noun: What the records stand for.
        shows_all: Keep the volatile fields, and the changes that only follow from another.
    """
    marks = list(map(marks_of, records)) if len(records) == 2 else []
    records = aligned(records)
    table = with_kinds_for(records, union_of(facts.table for facts in records))
    shows_all = shows_all or Kind.VOLATILE in rule.only
    unequal = _unequal_paths(records)
    found, gaps = _differences(
        records, unequal, table, rule if shows_all else rule.ignoring(Kind.VOLATILE.value)
    )
    changes = {path: item for path, item in found.items() if shows_all or not is_echo(path, found)}

    results = results_of(records)
    is_ignored = not Rule(ignore=rule.ignore).selects(("run", "outputs", "*"), Kind.RESULTS)
    has_results_row = any(change.kind is Kind.RESULTS for change in changes.values())
    if is_ignored or (results == "different" and not has_results_row):
        results = None

    unused = (
        set() if UNUSED in rule.include else _unused(changes, records, unequal, table, results == "equal")
    )
    for path in unused:
        changes[path] = replace(changes[path], is_unused=True)
        if UNUSED in rule.ignore:
            del changes[path]

    not_compared = [f"{gap.name} ({labels[index]})" for index, gap in gaps]
    obstacles = [(index, gap) for index, gap in gaps if gap.cause is Cause.FAILED]
    for index, reason in _blind_watches(records, table, rule):
        not_compared.append(f"some of what the run used, as {reason} ({labels[index]})")
        if all(facts.is_watched for facts in records):
            obstacles.append((index, Unknown(BLIND_WATCH, Cause.FAILED, reason)))

    outputs = [facts.keys("run", "outputs") for facts in records]
    in_all = set.intersection(*outputs)
    has_cause = any(item.is_significant and item.kind is not Kind.RESULTS for item in changes.values())
    return Diff(
        list(labels),
        in_order(changes.values()),
        not_compared,
        noun,
        results,
        suspects=list(suspects(records)) if results == "different" and not has_cause else [],
        divergence=divergence_of(*marks) if marks and ("run", "steps") in changes else None,
        _obstacles=() if results == "equal" else tuple(obstacles),
        _repeats=frozenset(() if shows_all else map(dotted, repeats_among(changes, records))),
        _files={dotted(EDITS): edited_files(records) if EDITS in changes else []},
        _unmatched_outputs=tuple(sorted(names - in_all) for names in outputs),
    )

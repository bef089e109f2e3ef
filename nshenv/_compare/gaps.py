"""What a comparison could not cover, since a record does not know it."""

import re
from collections.abc import Sequence

from .._model.fields import FieldTable
from .._model.knowledge import UNLISTED_PACKAGES, failed_paths, lacked_paths, unknown_test
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted, matcher
from .._model.selection import FieldTest, Selection
from .._secrets.redaction import MASK
from .._sections.packages import BUILD_PATHS
from .._sections.root import EnvironmentConfig
from .here import options_to_match
from .run_fields import run_field

MAIN_SECTIONS = {"python_packages": Kind.PACKAGES, "git": Kind.CODE, "hardware": Kind.ACCELERATOR}

_OF_ONE_PACKAGE = re.compile(r"python_packages\.([\w-]+)\.(version|commit)")
_ON_REQUEST = ("params", "inputs", BUILD_PATHS[0], "run")
"""Most records lack these, which is worth a word only beside a record that has them."""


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
    is_on_request = matcher((*_ON_REQUEST, *BUILD_PATHS))
    lacked = [path for path in lacked_paths(record, table) if not is_on_request(tuple(path.split(".")))]
    unknown = dict.fromkeys([*failed_paths(record), *left_out, *lacked])
    return [path for path in unknown if selection.beneath(table, path, test)]


def _has(record: EnvironmentConfig, path: str) -> bool:
    if path in BUILD_PATHS:
        return path not in (record.not_recorded or ()) and bool(options_to_match(record).get("builds"))
    return bool(getattr(record, path))


def glimpsed_by_some(records: Sequence[EnvironmentConfig]) -> set[FieldPath]:
    """Return the inputs that not all watches saw, and those only by chance. The other runs may have read them too."""
    inputs = [record.inputs for record in records]
    if None in inputs:
        return set()
    glimpsed = {name for table in inputs for name, item in table.items() if item.found_by == "glimpse"}
    return {
        ("inputs", name)
        for name in glimpsed
        if any(name not in table for table in inputs)
        and all(table[name].found_by == "glimpse" for table in inputs if name in table)
    }


def _masked_paths(record: EnvironmentConfig) -> list[str]:
    """Return the parameters and arguments whose values look equal only because they are masked."""
    tables = {
        "params": record.params,
        "run.arguments": run_field(record, "arguments"),
    }
    return [
        f"{path}.{key}"
        for path, table in tables.items()
        for key, value in (table or {}).items()
        if value == MASK
    ]


def _unseen_note(record: EnvironmentConfig, table: FieldTable, selection: Selection) -> list[str]:
    """Return why a record's watch is not complete, if it is not and that bears on what is selected."""
    run = record.run
    if run is None or not run.unseen:
        return []
    is_selected = any(selection.beneath(table, top, selection.counts) for top in ("run", "inputs"))
    return [f"some of what the run used, as {' and '.join(run.unseen)}"] if is_selected else []


def _gaps_in_use(
    records: Sequence[EnvironmentConfig], table: FieldTable, selection: Selection
) -> list[list[str]]:
    """Return, for each record, what it does not know of its run: what another record has, and inexact inputs."""
    held = [path for path in _ON_REQUEST if any(_has(record, path) for record in records)]
    glimpsed, gaps = sorted(glimpsed_by_some(records)), []
    for record in records:
        # An older record lacks each field below the top one, and no path names that itself.
        is_older = (record.schema_version or 1) < table.newest_format
        lacked = [
            path
            for path in held
            if not _has(record, path) and (is_older or unknown_test(record, table)(tuple(path.split("."))))
        ]
        in_part = [
            path for path in record.not_recorded or () if path.startswith(("inputs.", "params.", "run."))
        ]
        in_part = [path for path in in_part if path.partition(".")[0] not in lacked]
        in_part += [dotted(path) for path in glimpsed if path[1] not in (record.inputs or ())]
        in_part += _masked_paths(record)
        unseen = _unseen_note(record, table, selection)
        paths = [*lacked, *(path for path in in_part if not (unseen and path.startswith("run.")))]
        gaps.append(unseen + [path for path in paths if selection.beneath(table, path, selection.counts)])
    return gaps


def gaps_in_other_format(record: EnvironmentConfig, table: FieldTable, selection: Selection) -> list[str]:
    """Return what another tool's file leaves open of the packages and GPUs that it lists."""
    unknown, listed = record.not_recorded or (), record.python_packages or {}
    of_packages = filter(None, map(_OF_ONE_PACKAGE.fullmatch, unknown))
    paths = [match[0] for match in of_packages if match[1] in listed]
    has_count = record.hardware is not None and record.hardware.gpu_count is not None
    paths += ["hardware.gpu_count"] if has_count and "hardware.gpu_count" in unknown else []
    is_partial = UNLISTED_PACKAGES in unknown and selection.beneath(
        table, "python_packages", selection.counts
    )
    selected = [path for path in paths if selection.beneath(table, path, selection.counts)]
    return ["the packages that it does not list", *selected] if is_partial else selected


def not_compared(
    records: Sequence[EnvironmentConfig], labels: list[str], table: FieldTable, selection: Selection
) -> list[str]:
    """Return each significant path that a record does not know, with that record's label."""
    gaps = [
        gaps_in_other_format(record, table, selection)
        + blind_spots(record, table, selection, selection.counts)
        for record in records
    ]
    # Between two old records, a field that came later is not worth a word unless it was asked for.
    newest = max(record.schema_version or 1 for record in records)
    newer = {
        dotted(path)
        for path, leaf in table.ours.items()
        if leaf.since > newest and not selection.includes(path, leaf.kind)
    }
    triples = zip(gaps, _gaps_in_use(records, table, selection), labels, strict=True)
    return [f"{path} ({label})" for old, new, label in triples for path in (*old, *new) if path not in newer]

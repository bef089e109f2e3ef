"""`diff`: opening what the user named, comparing it, and finding the files behind a change of code."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from .._code import commands
from .._model.fields import union_of
from .._model.paths import dotted
from .._regex import regex
from .._storage.finding import NoRunError, files_at
from .._storage.run import Opener, RecordClass, Run, Source, is_record, require_record_class
from .._storage.writers import run_that_wrote
from .._system.errors import NshenvError, Progress
from .._system.time_limit import deadline_in
from .causes import COMMIT
from .check import class_to_capture_with, options_to_match
from .compare import compare
from .report import Diff
from .rule import Rule, Terms, warn_of_empty_terms
from .upstream import with_upstream

_TIME_FOR_GIT = 3.0
_COMMIT_ID = regex(r"[0-9a-f]{40,64}")

_log = logging.getLogger("nshenv")


def open_runs(
    sources: Sequence[Source], on_progress: Progress, cls: RecordClass = None, *, latest: bool = False
) -> list[Run]:
    """Return each record among the sources, and the run behind each output.

    A folder with no record is passed over if two others are left to compare.
    """
    opener = Opener(cls)
    runs = []
    empty_folders: list[tuple[Any, NshenvError]] = []
    is_alone = len(sources) == 1  # Beside other runs, an attempt that never started says nothing of its own.
    for source in sources:
        if is_record(source):
            runs.append(Run.of(source))
            continue
        try:
            names = dict(files_at(source, latest, with_refused=is_alone))
            for run, run_name in zip(opener.open_each(list(names)), names.values(), strict=True):
                on_progress(f"Reading record {len(runs) + 1}")
                if isinstance(run, NshenvError):
                    raise run
                run.folder = run_name
                runs.append(run)
        except NoRunError as error:
            empty_folders.append((source, error))
        except NshenvError as error:
            if not isinstance(source, str | os.PathLike) or os.path.isdir(source):
                raise
            runs.append(run_that_wrote(source, error))
    if len(runs) < 2:
        return runs + [run_that_wrote(folder, error) for folder, error in empty_folders]
    for _, passed_over in empty_folders:
        _log.info("passed over %s", passed_over)
    return runs


def _all_differ(values: Sequence[object]) -> bool:
    return None not in values and len(set(values)) == len(values)


def _labels(runs: Sequence[Run], are_nodes: bool) -> list[str]:
    """Return a name for each record. A file goes by its name, one in memory by its node; among many, by both."""
    by_stem = _all_differ([run.file.stem for run in runs if run.file])
    labels = []
    for number, run in enumerate(runs, 1):
        if run.file is None:
            labels.append(str(run.node) if are_nodes else f"record {number}")
            continue
        label = (
            str(run.output or "")
            or run.folder
            or (run.file.stem if by_stem and run.file.name else str(run.file))
        )
        if are_nodes and len(runs) > 2 and str(run.node) not in label:
            label += f" ({run.node})"
        labels.append(f"{label} (refused)" if run.is_refused else label)
    return labels


def _files_between_commits(runs: Sequence[Run], commits: list[Any]) -> list[str]:
    """Return the files that differ between two commits, if a checkout that has both is at hand."""
    if not all(_COMMIT_ID.fullmatch(str(commit)) for commit in commits):
        return []
    roots = [run.facts.value("git", "root") for run in runs]
    for root in dict.fromkeys([*filter(None, roots), "."]):
        try:
            arguments = ("diff-tree", "-r", "-z", "--name-only", *commits, "--")
            names = commands.run(root, *arguments, deadline=deadline_in(_TIME_FOR_GIT))
        except NshenvError:
            continue
        return os.fsdecode(names).split("\0")[:-1]
    return []


def diff_runs(
    runs: Sequence[Run],
    here: Callable[..., Run],
    *,
    only: Terms,
    ignore: Terms,
    include: Terms,
    shows_all: bool,
) -> Diff:
    """Return what differs between runs. One alone is compared with what `here` gives for a capture's options."""
    if not runs:
        raise NshenvError("diff needs at least one record")
    are_nodes = _all_differ([run.node for run in runs])
    labels = _labels(runs, are_nodes)
    if len(runs) == 1:
        runs = [runs[0], here(**options_to_match(runs[0].facts))]
        labels.append("here")
    records = [run.facts for run in runs]
    # Only now, since the options may name a field that a file declares.
    rule = Rule.parse(union_of(facts.table for facts in records), only, ignore, include)
    warn_of_empty_terms(records, rule, "so there is nothing to compare for it")
    result = compare(records, rule, labels, noun="nodes" if are_nodes else "records", shows_all=shows_all)
    for change in result.changes:
        if change.path == dotted(COMMIT) and len(runs) == 2 and not change.is_unused:
            result._files[change.path] = _files_between_commits(runs, change.values)
    return with_upstream(result, runs, rule) if len(runs) == 2 and runs[1].facts.is_watched else result


def diff(
    *records: Source,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    volatile: bool = False,
    cls: RecordClass = None,
    latest: bool = False,
) -> Diff:
    """Return what differs between records, files of records, or folders of them; one alone, from here.

    The result is false only if its `verdict` is `"same"`.

    Args:
        only: Kinds (`"packages"`) and path patterns (`"python_packages.nvidia-*"`) to compare.
        ignore: Kinds and patterns to pass over.
        include: Paths of context that count too; or `"unused"`, for the packages and commits that no run used.
        volatile: List the volatile fields as well.
        cls: The subclass that reads the files and captures "here"; by default, that of a lone record.
        latest: Let each run's folder stand for its newest attempt, and not for all of them.

    Example:
        if differences := nshenv.diff("runs/monday", "runs/friday", ignore="context"):
            print(differences)
    """
    require_record_class(cls)
    runs = open_runs(records, lambda _: None, cls, latest=latest)

    def here(**options: Any) -> Run:
        return Run.here(cls or class_to_capture_with(*records), **options)

    return diff_runs(runs, here, only=only, ignore=ignore, include=include, shows_all=volatile)

"""Comparing two or more records."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence

from .._model import paths
from .._model.knowledge import VERSION_SUFFIXES, failed_paths, unknown_test
from .._model.markers import Kind
from .._model.selection import Selection, Terms
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from . import sources
from .changes import Change, Diff, in_order, is_package_version, release_only
from .sources import Named, Source

MAIN_SECTIONS = {"python_packages": Kind.PACKAGES, "git": Kind.CODE, "hardware": Kind.ACCELERATOR}

_log = logging.getLogger("nshenv")


def selected_beneath(path: str, selection: Selection) -> dict[str, Kind]:
    """The significant paths at or under `path` that the selection may hold. A `*` stands for any key."""
    candidates = paths.beneath(EnvironmentConfig, path)
    is_within = paths.matcher((path,))
    for term in selection.only:
        if is_within(term):
            candidates |= paths.beneath(EnvironmentConfig, term)
    return {
        path: kind for path, kind in candidates.items() if kind.is_significant and selection.holds(path, kind)
    }


def blind_spots(record: EnvironmentConfig, selection: Selection) -> list[str]:
    """The selected significant paths that a record failed to read, and main sections that it left out."""
    # Other tools never hold the digest; in nshenv's own records it is missing only if it was skipped.
    notable = {*MAIN_SECTIONS, *(("git.commit_hash", "git.changes_sha256") if record.schema_version else ())}
    left_out = [path for path in record.not_recorded or () if path in notable]
    return [path for path in (*failed_paths(record), *left_out) if selected_beneath(path, selection)]


def warn_of_absent_packages(selection: Selection, records: Sequence[EnvironmentConfig], effect: str) -> None:
    """A package that was asked for by name, and that no record has, may be a typo."""
    for term in selection.only:
        if (match := re.match(r"python_packages\.([\w-]+)(\.|$)", term)) and not any(
            match[1] in (record.python_packages or ()) for record in records
        ):
            _log.warning("No package is named %s, %s", match[1], effect)


def _changes(records: Sequence[EnvironmentConfig], selection: Selection) -> Iterator[Change]:
    tests = [unknown_test(record) for record in records]
    is_cut = [VERSION_SUFFIXES in (record.not_recorded or ()) for record in records]
    for path, kind, values in paths.leaves(records, differing=True):
        if not selection.holds(path, kind):
            continue
        verdicts = {test: test(path) for test in set(tests)}
        known = [index for index, test in enumerate(tests) if not verdicts[test]]
        compared = {repr(values[index]) for index in known}
        if any(is_cut) and path.startswith("python_packages.") and is_package_version(path):
            whole = {values[index] for index in known if not is_cut[index]}
            compared = whole if len(whole) > 1 else {repr(release_only(values[index])) for index in known}
        if len(compared) > 1:
            unknown = tuple(index for index, test in enumerate(tests) if verdicts[test])
            yield Change(
                path, kind, [None if verdicts[t] else v for t, v in zip(tests, values, strict=True)], unknown
            )


def _without_echoes(changes: list[Change]) -> list[Change]:
    """When a package comes, goes or changes its version, the rest of its metadata says nothing new."""
    packages = [change.path.removesuffix(".version") for change in changes if is_package_version(change.path)]
    is_echo = paths.matcher(tuple(packages))
    return [change for change in changes if change.kind.is_significant or not is_echo(change.path)]


def compare(
    records: Sequence[EnvironmentConfig],
    labels: list[str],
    selection: Selection = Selection(),
    *,
    volatile: bool = False,
    noun: str = "records",
) -> Diff:
    if volatile or Kind.VOLATILE.value in selection.only:
        changes = list(_changes(records, selection))
    else:
        steady = Selection(selection.only, (*selection.ignore, Kind.VOLATILE.value))
        changes = _without_echoes(list(_changes(records, steady)))
    pairs = zip(records, labels, strict=True)
    not_compared = [f"{path} ({label})" for record, label in pairs for path in blind_spots(record, selection)]
    return Diff(labels, in_order(changes), not_compared, noun)


def diff_named(
    named: Sequence[Named], selection: Selection, volatile: bool, here: Callable[[], EnvironmentConfig]
) -> Diff:
    if not named:
        raise NshenvError("diff needs at least one record")
    records, labels = [item.record for item in named], sources.labels(named)
    if len(records) == 1:
        records, labels = [*records, here()], [*labels, "here"]
    warn_of_absent_packages(selection, records, "so there is nothing to compare for it")
    noun = "nodes" if sources.are_nodes(named) else "records"
    return compare(records, labels, selection, volatile=volatile, noun=noun)


def diff(*records: Source, only: Terms = (), ignore: Terms = (), volatile: bool = False) -> Diff:
    """What differs between records, files of records, or folders of them. One alone is held against here.

    `only` and `ignore` take kinds (`"packages"`) and path patterns (`"python_packages.nvidia-*"`).
    The result is false when nothing significant differs.
    """
    classes = (type(record) for record in records if isinstance(record, EnvironmentConfig))
    # A subclass's own fields can be chosen too.
    model = max(classes, key=lambda cls: len(cls.model_fields), default=EnvironmentConfig)
    selection = Selection.parse(model, only, ignore)
    named = sources.gather_sources(records, lambda _: None)
    return diff_named(named, selection, volatile, EnvironmentConfig.from_current_environment)

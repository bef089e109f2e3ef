"""Telling a data set of untracked JSON files from the few that are configs."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable

from .._system.time_limit import keep_alive
from .code_rule import CodeRule

MOST_JSON_FILES = 5000
"""More than this in one series or below one folder are data."""

_NUMBER = re.compile(r"[0-9]+")


def _series_of(path: str) -> str:
    return _NUMBER.sub("#", path)


def _are_many(paths: Iterable[str], rule: CodeRule) -> bool:
    """Return whether too many of these lie outside the runs' outputs, which must not tip the balance."""
    counted = itertools.filterfalse(rule.in_output_folder, paths)
    return any(True for _ in itertools.islice(counted, MOST_JSON_FILES, None))


def _thinned(paths: list[str], folder: str, rule: CodeRule, found: dict[str, int]) -> list[str]:
    """Return the sorted JSON files below a folder, without its data sets. The deepest crowded folder is one."""
    keep_alive()
    if len(paths) <= MOST_JSON_FILES:
        return paths
    if rule.in_output_folder(folder + "file"):
        return []
    rest: list[str] = []
    for child, group in itertools.groupby(paths, key=lambda path: path[: path.find("/", len(folder)) + 1]):
        files = list(group)
        rest += _thinned(files, child, rule, found) if child else files
    if len(rest) > MOST_JSON_FILES:
        counts = Counter(map(_series_of, rest))
        for series in (name for name, count in counts.items() if count > MOST_JSON_FILES):
            if _are_many((path for path in rest if _series_of(path) == series), rule):
                found[series] = counts[series]
        rest = [path for path in rest if _series_of(path) not in found]
    if folder and _are_many(rest, rule):
        found[folder] = len(rest)
        return []
    return rest


def set_aside_bulk_data(untracked: list[str], rule: CodeRule, found: dict[str, int]) -> list[str]:
    """Return the untracked paths that are in no data set. Each data set is added to `found`, with its size."""
    json_files = sorted(path for path in untracked if path.endswith(".json"))
    if len(json_files) <= MOST_JSON_FILES:
        return untracked
    return [path for path in untracked if not path.endswith(".json")] + _thinned(json_files, "", rule, found)

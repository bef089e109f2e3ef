"""Rolling the many files of a data set up into their folder, so that runs which read different ones are equal."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from .._probes.inputs import files_of_suffix, suffix_of

MANY_FILES = 64
_MANY_FOLDERS = 16
_ENTRIES_LOOKED_AT = 1000


def _entries(folder: str) -> list[bool]:
    """Return, for the first entries of a folder, whether each is a folder."""
    try:
        with os.scandir(folder) as entries:
            return [entry.is_dir() for entry in itertools.islice(entries, _ENTRIES_LOOKED_AT)]
    except OSError:
        return []


def _is_read_throughout(folder: str, subfolders: int) -> bool:
    """Return whether a run has been in so many of a folder's subfolders that they are the parts of one whole."""
    return subfolders >= _MANY_FOLDERS or (subfolders >= 2 and 2 * subfolders >= sum(_entries(folder)))


def data_sets_among(
    files: Collection[str], known: Collection[str], is_broad: Callable[[str], bool]
) -> set[str]:
    """Return the data sets that these files and the `known` ones come to. Some may lie within others.

    A data set is a folder, or for one that holds other things too, its files of one suffix.
    """
    found = set(known)
    loose: Counter[str] = Counter()
    for (folder, suffix), count in Counter(
        (os.path.dirname(path), suffix_of(path)) for path in files
    ).items():
        if count < MANY_FILES:
            loose[folder] += count
        else:
            found.add(
                files_of_suffix(folder, suffix) if is_broad(folder) or any(_entries(folder)) else folder
            )
    # From the deepest folders up. `weights` has, by subfolder, the loose files below, or a full share for a data set.
    weights: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for folder, count in (*loose.items(), *((folder, MANY_FILES) for folder in found)):
        weights[os.path.dirname(folder)][folder] += count
    for depth in range(max((folder.count("/") for folder in weights), default=0), 0, -1):
        for folder in [folder for folder in weights if folder.count("/") == depth and not is_broad(folder)]:
            shares = weights[folder].values()
            # One data set and a few files beside it do not make their parent one.
            is_spread = sum(shares) - max(shares) >= MANY_FILES or max(shares) < MANY_FILES <= sum(shares)
            if is_spread and _is_read_throughout(folder, len(shares)):
                found.add(folder)
            weights[os.path.dirname(folder)][folder] += min(sum(shares), MANY_FILES)
    return found

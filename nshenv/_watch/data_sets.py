"""Which folders are data sets, going by the files that a run has read."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from .._probes.inputs import files_of_suffix, suffix_of
from .writes import first_entries

MANY_FILES = 64
"""From this many files on, a folder is a data set."""
_MANY_FOLDERS = 16


def _count_subfolders(folder: str) -> int:
    return sum(entry.is_dir() for entry in first_entries(folder))


def _is_one_data_set(folder: str, reads: Collection[int]) -> bool:
    """Return whether a folder is a data set, given how many files were read from each subfolder.

    The run must have read from 16 subfolders, or from at least two and half of them.
    """
    total = sum(reads)
    most = max(reads)
    # One data set and a few files beside it do not make their parent one.
    is_spread = total - most >= MANY_FILES or most < MANY_FILES <= total
    if not is_spread or len(reads) < 2:
        return False
    return len(reads) >= _MANY_FOLDERS or 2 * len(reads) >= _count_subfolders(folder)


def data_sets_among(
    files: Collection[str], known: Collection[str], is_broad: Callable[[str], bool]
) -> set[str]:
    """Return the data sets that these files and the `known` ones come to. Some may lie within others.

    A data set is a folder, or for one that holds other things too, its files of one suffix. It stands for its
    files, so that runs which sample it differently are equal.
    """
    found = set(known)
    # For each folder, the number of files read below each subfolder. A data set counts as `MANY_FILES`.
    reads: defaultdict[str, Counter[str]] = defaultdict(Counter)
    groups = Counter((os.path.dirname(path), suffix_of(path)) for path in files)
    for (folder, suffix), count in groups.items():
        if count < MANY_FILES:
            reads[os.path.dirname(folder)][folder] += count
        elif is_broad(folder) or _count_subfolders(folder):
            found.add(files_of_suffix(folder, suffix))
        else:
            found.add(folder)
    for folder in found:
        reads[os.path.dirname(folder)][folder] += MANY_FILES

    deepest = max((folder.count("/") for folder in reads), default=0)
    for depth in range(deepest, 0, -1):
        for folder in list(reads):
            if folder.count("/") != depth or is_broad(folder):
                continue
            counts = reads[folder].values()
            if _is_one_data_set(folder, counts):
                found.add(folder)
            reads[os.path.dirname(folder)][folder] += min(sum(counts), MANY_FILES)
    return found

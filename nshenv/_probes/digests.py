"""The digests of files and folders, within a budget."""

import hashlib
import itertools
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code.code_rule import CodeRule
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike, open_regular, sha256_of
from .._system.folders import NOT_CONTENT, PROJECT_FILES, TOOL_FOLDERS
from .._system.time_limit import TimeLimitError, keep_alive, remaining

BUDGET_SECONDS = 5.0
SMALL_FILE = 1 * MIB
"""A file up to this size is always read whole."""

_BUDGET_BYTES = 2048 * MIB
_MOST_FILES_HASHED = 50_000
_SAMPLES = 16
_SAMPLE_SIZE = 65536
_MODULUS = 1 << 256

_MOST_PROJECT_ENTRIES = 200_000
_MOST_SOURCE_BYTES = 512 * MIB
_ENTRIES_OF_A_DATA_FOLDER = 5000


@dataclass
class Budget:
    """How much may still be hashed. Another thread may bring the deadline forward."""

    deadline: float
    size: int = _BUDGET_BYTES

    def take(self, size: int) -> bool:
        """Reserve room for this many bytes, if there is any."""
        if size > self.size:
            return False
        self.size -= size
        return True

    def require_time(self) -> None:
        keep_alive()
        if not remaining(self.deadline):
            raise TimeLimitError("it could not be read within the time for hashing")


@dataclass(frozen=True)
class Digest:
    """What is known of a file or a folder. The names are those of the record's fields."""

    type: str
    size: int | None = None
    file_count: int | None = None
    sha256: str | None = None
    sample_sha256: str | None = None
    revision: str | None = None
    modified: str | None = None
    """Only if the digest is inexact: a file's time of last change in ns, or a digest of a folder's files' times."""

    @property
    def is_exact(self) -> bool:
        return self.sha256 is not None or self.sample_sha256 is None


def _sample_of(path: str, size: int) -> str:
    """Return the digest of a file's size and of pieces spread evenly from its start to its end."""
    digest = hashlib.sha256(b"%d\0" % size)
    with open_regular(path) as file:
        for number in range(_SAMPLES):
            file.seek((size - _SAMPLE_SIZE) * number // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_SIZE))
    return digest.hexdigest()


def digest_file(path: str, size: int, budget: Budget) -> Digest:
    """Return a file's digest, and for a large one that of its samples, which is all if the budget is spent."""
    if size <= SMALL_FILE:
        return Digest("file", size, sha256=sha256_of(path))
    sample = _sample_of(path, size)
    try:
        whole = sha256_of(path, budget.require_time) if budget.take(size) else None
    except TimeLimitError:
        whole = None
    modified = None if whole else str(os.stat(path).st_mtime_ns)
    return Digest("file", size, sha256=whole, sample_sha256=sample, modified=modified)


def files_below(
    folder: str, budget: Budget, enclosing: tuple[tuple[int, int], ...] = (), *, is_deep: bool = True
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the regular files below a folder, in no order and in bounded memory. Links are followed."""
    info = os.stat(folder)
    if (info.st_dev, info.st_ino) in enclosing:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            budget.require_time()
            if entry.name in NOT_CONTENT:
                continue
            if entry.is_file():
                yield entry.path, entry.stat()
            elif is_deep and entry.is_dir():
                yield from files_below(entry.path, budget, (*enclosing, (info.st_dev, info.st_ino)))


class _SetDigest:
    """A digest of named items that does not depend on their order, so that no list must be kept and sorted."""

    def __init__(self) -> None:
        self._sum = 0

    def add(self, name: str, value: object) -> None:
        self._sum += int.from_bytes(hashlib.sha256(os.fsencode(f"{name}\0{value}")).digest(), "big")

    def hexdigest(self) -> str:
        return hashlib.sha256((self._sum % _MODULUS).to_bytes(32, "big")).hexdigest()


def digest_folder(
    folder: str,
    budget: Budget,
    counts: Callable[[str, os.stat_result], bool] = lambda *_: True,
    *,
    is_deep: bool = True,
) -> Digest:
    """Return the digest of a folder's listing, and if the budget allows, of its files' contents."""
    sizes = _SetDigest()
    times = _SetDigest()
    size = count = 0
    paths = []
    start = len(os.path.join(folder, ""))
    for path, info in files_below(folder, budget, is_deep=is_deep):
        if counts(path, info):
            sizes.add(path[start:], info.st_size)
            times.add(path[start:], info.st_mtime_ns)
            size += info.st_size
            count += 1
            if count <= _MOST_FILES_HASHED:
                paths.append(path)
    whole = None
    if count <= _MOST_FILES_HASHED and budget.take(size):
        contents = _SetDigest()
        try:
            for path in paths:
                budget.require_time()
                contents.add(path[start:], sha256_of(path, budget.require_time))
            whole = contents.hexdigest()
        except TimeLimitError:
            whole = None
    modified = None if whole else times.hexdigest()
    return Digest("folder", size, count, whole, sizes.hexdigest(), modified=modified)


def digest_path(
    path: str, budget: Budget, counts: Callable[[str, os.stat_result], bool] = lambda *_: True
) -> Digest:
    """Return the digest of a file or a folder, or say that there is none at this path."""
    try:
        info = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Digest("missing")
    if stat.S_ISDIR(info.st_mode):
        return digest_folder(path, budget, counts)
    if not stat.S_ISREG(info.st_mode):
        raise NshenvError("it is a pipe or a device, which has no digest")
    return digest_file(path, info.st_size, budget)


def _project_files(rule: CodeRule) -> Iterator[tuple[str, bool]]:
    """Yield a project's files outside its folders of data and outputs, and whether each lies within a package."""
    waiting = [("", False)]
    entries_seen = 0
    while waiting:
        keep_alive()
        prefix, in_package = waiting.pop()
        in_package = in_package or os.path.isfile(rule.root / prefix / "__init__.py")
        may_be_data = bool(prefix) and not in_package
        try:
            with os.scandir(rule.root / prefix) as listed:
                most = _ENTRIES_OF_A_DATA_FOLDER if may_be_data else _MOST_PROJECT_ENTRIES + 1
                entries = list(itertools.islice(listed, most))
        except (FileNotFoundError, PermissionError):
            continue  # Python cannot import from it either.
        if may_be_data and len(entries) == _ENTRIES_OF_A_DATA_FOLDER:
            continue
        entries_seen += len(entries)
        if entries_seen > _MOST_PROJECT_ENTRIES:
            raise NshenvError(f"{rule.root} has too many files to search for code; put it under git")
        for entry in entries:
            path = prefix + entry.name
            if entry.is_file():
                yield path, in_package
            elif entry.is_dir(follow_symlinks=False):
                is_tools = entry.name.startswith(".") or entry.name in TOOL_FOLDERS
                if not is_tools and not rule.in_output_folder(f"{path}/"):
                    waiting.append((f"{path}/", in_package))


def editable_source_sha256(folder: PathLike, outputs: Iterable[PathLike] = ()) -> str:
    """Return a digest of the code of an editable install that no repository holds. `outputs` are the run's folders.

    Nothing here tells a config from a run's `results.json`, so such files count only within a package.
    """
    rule = CodeRule(Path(os.path.realpath(folder)), outputs)
    budget = Budget(math.inf, _MOST_SOURCE_BYTES)
    contents = _SetDigest()
    for path, in_package in _project_files(rule):
        may_be_output = rule.has_config_name(path) and not in_package and path not in PROJECT_FILES
        if may_be_output or not rule.is_code(path):
            continue
        if not budget.take(os.path.getsize(rule.root / path)):
            raise NshenvError(f"{rule.root} has too much code to hash; put it under git")
        contents.add(path, sha256_of(rule.root / path))
    return contents.hexdigest()

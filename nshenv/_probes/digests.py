"""The digests of files and folders, within a budget."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .._system.errors import NshenvError
from .._system.files import MIB, chunks_of, open_regular
from .._system.time_limit import TimeLimitError, keep_alive, remaining

BUDGET_SECONDS = 5.0
SMALL_FILE = 1 * MIB
"""A file up to this size is always read whole."""

_BUDGET_BYTES = 2048 * MIB
_MOST_FILES_HASHED = 50_000
_SAMPLES = 16
_SAMPLE_SIZE = 65536
_NOT_CONTENT = frozenset({".git", "__pycache__", ".cache", ".DS_Store", ".ipynb_checkpoints"})
_MODULUS = 1 << 256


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

    @property
    def is_exact(self) -> bool:
        return self.sha256 is not None or self.sample_sha256 is None


def sha256_of(path: str, budget: Budget | None = None) -> str:
    """Return the SHA-256 of a file's content."""
    digest = hashlib.sha256()
    with open_regular(path) as file:
        for chunk in chunks_of(file):
            if budget:
                budget.require_time()
            digest.update(chunk)
    return digest.hexdigest()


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
        whole = sha256_of(path, budget) if budget.take(size) else None
    except TimeLimitError:
        whole = None
    return Digest("file", size, sha256=whole, sample_sha256=sample)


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
            if entry.name in _NOT_CONTENT:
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
    listing, size, count, paths = _SetDigest(), 0, 0, []
    start = len(os.path.join(folder, ""))
    for path, info in files_below(folder, budget, is_deep=is_deep):
        if counts(path, info):
            listing.add(path[start:], info.st_size)
            size, count = size + info.st_size, count + 1
            if count <= _MOST_FILES_HASHED:
                paths.append(path)
    whole = None
    if count <= _MOST_FILES_HASHED and budget.take(size):
        contents = _SetDigest()
        try:
            for path in paths:
                budget.require_time()
                contents.add(path[start:], sha256_of(path, budget))
            whole = contents.hexdigest()
        except TimeLimitError:
            whole = None
    return Digest("folder", size, count, whole, listing.hexdigest())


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

"""What a file is to a run: going by where it lies, by whether the run wrote it, and by the data set it is in."""

import contextlib
import enum
import itertools
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from .._observer.folders import CACHE_VARIABLES, SYSTEM_FOLDERS
from .._observer.log import MOST_PER_FOLDER
from .._probes.inputs import Digest, files_of_suffix, hub_entry, suffix_of
from .._system.files import TEMPORARY_SUFFIX
from .._system.folders import SITE_FOLDERS, TOOL_FOLDERS

MANY_FILES = 64
"""From this many files on, a folder is a data set."""

_OWN_PACKAGE = str(Path(__file__).parents[1])
_PYTHONS_OWN = ("bin", "lib", "lib64", "include", "share", "etc", "ssl", "conda-meta", "pyvenv.cfg")
# An environment may hold the user's code too, as pip keeps an editable checkout in its `src`.
_TOOLS_OWN = "|".join(map(re.escape, TOOL_FOLDERS - {".venv", ".pixi"}))
_NEVER_THE_RUNS = re.compile(
    rf"""(?x) /( {_TOOLS_OWN} | \.\w*_cache | \.hypothesis | torchinductor_[^/]*
      | [^/]*\.(dist|egg)-info | (models|datasets|spaces)--[^/]* | [^/]*{re.escape(TEMPORARY_SUFFIX)} )(/|$)
    | ^/dev/(?!shm/) | ^/dev/shm/(torch_|sem\.|nccl|psm_|pym-|cuda) | ^/usr/local/cuda-"""
)
PACKAGE_FILE = re.compile(rf"(?P<site>.*/(?:{'|'.join(SITE_FOLDERS)}))/(?P<within>.+)", re.DOTALL)
_PRETRAINED_WEIGHTS = "/hub/checkpoints/"
_MADE_BY_TEMPFILE = re.compile(r"/(tmp\w{8}|pymp-|torchelastic_)[^/]*$")
# Native code writes these, unseen. One that is newer than the run's start is taken for the run's own.
WRITTEN_NATIVELY = (
    ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".h5", ".hdf5", ".parquet", ".arrow", ".mdb", ".db",
    ".onnx", ".so", ".log", ".out", ".err", ".lock", "-wal", "-shm", "-journal",
)  # fmt: skip
_MOST_REMEMBERED = 100_000
_ENTRIES_LOOKED_AT = 2000
_MANY_FOLDERS = 16


@dataclass
class Used:
    """A file as it was when the run used it, or a folder, which has no size and no times."""

    path: str
    found_by: str
    size: int = -1
    modified_ns: int = 0
    changed_ns: int = 0
    result: Digest | str = "it could not be read within the time for hashing"
    """Its digest, or why there is none."""
    needs_digest: bool = True
    """False if its result is settled, or if a data set has come to cover it."""

    @classmethod
    def parse(cls, body: bytes, found_by: str) -> "Used":
        size, modified, changed, path = body.split(b" ", 3)
        return cls(os.path.normpath(os.fsdecode(path)), found_by, int(size), int(modified), int(changed))

    @classmethod
    def of(cls, path: str, found_by: str, info: os.stat_result) -> "Used":
        return cls(path, found_by, info.st_size, info.st_mtime_ns, info.st_ctime_ns)

    def is_unchanged(self) -> bool:
        """Return whether the file is still as it was seen."""
        with contextlib.suppress(OSError):
            info = os.stat(self.path)
            return info.st_size == self.size and info.st_mtime_ns == self.modified_ns
        return False


class Place(enum.Enum):
    PACKAGE = enum.auto()
    HUB = enum.auto()
    """A snapshot in the Hugging Face cache."""
    SYSTEM = enum.auto()
    """The operating system's, or Python's own."""
    IGNORED = enum.auto()
    """A cache, or nshenv's own."""
    USER = enum.auto()


def is_within(path: str, *folders: str) -> bool:
    """Return whether a path is one of these folders, or lies below one."""
    return f"{path}/".startswith(tuple(folder.rstrip("/") + "/" for folder in folders))


def ancestors(path: str) -> list[str]:
    """Return the folders above an absolute path, the nearest first, without the root."""
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts) - 1, 1, -1)]


def outermost(folders: set[str]) -> set[str]:
    """Return those of some folders that lie within none of the others."""
    return {folder for folder in folders if folders.isdisjoint(ancestors(folder))}


class Places:
    """Sorts paths by place. Each Python process that is seen adds its own folders."""

    def __init__(self, project: Iterable[str], run_dir: str) -> None:
        self.project = tuple(project)
        self._home = os.path.expanduser("~")
        self._python: set[str] = set()
        self._caches: set[str] = set()
        self._temporary = {tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"}
        self._broad = {"/"}
        for folder in (*self.project, self._home, run_dir, *self._temporary):
            self.add_working_folder(folder)

    def add_working_folder(self, folder: str) -> None:
        self._broad.update((folder, *ancestors(folder)))

    def add_python(self, prefixes: Iterable[str], variables: dict[str, str]) -> None:
        """Note an interpreter's own folders, and the caches that its variables name."""
        for prefix in prefixes:
            for spelling in (prefix, os.path.realpath(prefix)):
                self._python.update(os.path.join(spelling, name) for name in _PYTHONS_OWN)
        for name in CACHE_VARIABLES:
            cache = variables.get(name)
            if cache and not self.is_broad(os.path.abspath(cache)):
                self._caches.add(os.path.abspath(cache))

    def is_broad(self, folder: str) -> bool:
        """Return whether a folder holds far more than a data set, as the project or the home folder does."""
        return folder in self._broad

    def is_in_project(self, path: str) -> bool:
        return is_within(path, *self.project)

    def is_temporary(self, folder: str) -> bool:
        """Return whether a folder is one for temporary files, or one that `tempfile` made there."""
        if self.is_in_project(folder):
            return False
        for item in (folder, *ancestors(folder)):
            if os.path.dirname(item) in self._temporary and _MADE_BY_TEMPFILE.search(item):
                return True
        return folder in self._temporary

    def place_of(self, path: str) -> Place:
        if is_within(path, _OWN_PACKAGE):
            return Place.IGNORED
        if PACKAGE_FILE.fullmatch(path):
            return Place.PACKAGE
        if "/snapshots/" in path and hub_entry(path):
            return Place.HUB
        if _PRETRAINED_WEIGHTS in path:
            return Place.USER
        if is_within(path, *self._python):
            return Place.SYSTEM
        project = next((folder for folder in self.project if folder != "/" and is_within(path, folder)), "")
        is_hidden_in_home = path.startswith(f"{self._home}/.") and project in ("", self._home)
        is_cache = is_hidden_in_home or is_within(path, *self._caches)
        if is_cache or _NEVER_THE_RUNS.search(path[len(project) :]):
            return Place.IGNORED
        return Place.SYSTEM if not project and is_within(path, *SYSTEM_FOLDERS) else Place.USER


class Writes:
    """The files and folders that a run wrote, in bounded memory."""

    def __init__(self, started_ns: int) -> None:
        self.started_ns = started_ns
        self.files: set[str] = set()
        self.folders: Counter[str] = Counter()
        """The number of files that were written directly in each folder."""
        self.made_folders: set[str] = set()
        self.outputs: set[str] = set()
        """The files and folders that are declared as its output."""
        self.snapshots: list[str] = []
        """Each holds the run's code and is no product, even if the run made it or a folder above it."""

    def add_file(self, path: str) -> None:
        if len(self.files) < _MOST_REMEMBERED and path not in self.files:
            self.files.add(path)
            self.folders[os.path.dirname(path)] += 1

    def add_made_folder(self, path: str) -> None:
        # The outermost matter most, so they have more room.
        room = 2 * _MOST_REMEMBERED if self.made_folders.isdisjoint(ancestors(path)) else _MOST_REMEMBERED
        if len(self.made_folders) < room:
            self.made_folders.add(path)

    def produced(self, file: Used) -> bool:
        """Return whether a file, as it was when it was read, came from the run itself, and is no declared input."""
        if file.changed_ns < self.started_ns or file.found_by == "declaration":
            return False
        is_new_and_native = file.path.endswith(WRITTEN_NATIVELY) and file.modified_ns >= self.started_ns
        is_among_many = self.folders[os.path.dirname(file.path)] >= MOST_PER_FOLDER
        if file.path in self.files or is_new_and_native or is_among_many:
            return True
        for folder in (file.path, *ancestors(file.path)):
            if folder in self.snapshots:
                return False
            if folder in self.made_folders or folder in self.outputs:
                return True
        return False

    def touched(self, path: str) -> bool:
        """Return whether the run wrote this file, or into this folder. The times on disk tell of native code."""
        folders = (*self.folders, *self.made_folders, *self.outputs)
        if path in self.files or any(is_within(folder, path) for folder in folders):
            return True
        for item in [path, *(entry.path for entry in _entries(path))]:
            with contextlib.suppress(OSError):
                info = os.stat(item)
                if min(info.st_mtime_ns, info.st_ctime_ns) >= self.started_ns:
                    return True
        return False


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Return the first entries of a folder; none if it cannot be listed."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, _ENTRIES_LOOKED_AT))
    return []


def _count_subfolders(folder: str) -> int:
    return sum(entry.is_dir() for entry in _entries(folder))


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

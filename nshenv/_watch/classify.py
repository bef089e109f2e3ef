"""What a file is to a run: going by where it lies, by whether the run wrote it, and by the data set it is in."""

import enum
import itertools
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from .._observer.paths import MOST_PER_FOLDER
from .._probes.inputs import files_of_suffix, hub_entry, suffix_of
from .._system.files import TEMPORARY_SUFFIX

MANY_FILES = 64
"""From this many files on, a folder is a data set."""

_OWN_PACKAGE = str(Path(__file__).parents[1])
_SYSTEM_FOLDERS = (
    "/proc", "/sys", "/etc", "/run", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/var/cache", "/var/lib", "/var/log",
    "/var/run", "/var/spool", "/System", "/Library", "/nix/store", "/opt/rocm", "/opt/nvidia", "/opt/intel",
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64", "include", "share", "cuda", "nvidia")),
)  # fmt: skip
_PYTHONS_OWN = ("bin", "lib", "lib64", "include", "share", "etc", "ssl", "conda-meta", "pyvenv.cfg")
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE",
    "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR", "UV_CACHE_DIR", "PIP_CACHE_DIR", "CUDA_CACHE_PATH", "WANDB_CACHE_DIR", "PYTHONPYCACHEPREFIX",
)  # fmt: skip
_NEVER_THE_RUNS = re.compile(
    rf"""(?x) /( \.git | \.nshenv | __pycache__ | \.\w*_cache | \.cache | \.hypothesis | torchinductor_[^/]*
      | [^/]*\.(dist|egg)-info | (models|datasets|spaces)--[^/]* | [^/]*{re.escape(TEMPORARY_SUFFIX)} )(/|$)
    | ^/dev/(?!shm/) | ^/dev/shm/(torch_|sem\.|nccl|psm_|pym-|cuda) | ^/usr/local/cuda-"""
)
_PACKAGE_FILE = re.compile(r"(.*/(?:site|dist)-packages)/(.+)", re.DOTALL)
_PRETRAINED_WEIGHTS = "/hub/checkpoints/"
_LIBRARY = re.compile(r"\.(so(\.[0-9.]+)?|dylib)$")
_MADE_BY_TEMPFILE = re.compile(r"/(tmp\w{8}|pymp-|torchelastic_)[^/]*$")
# Native code writes these, unseen. One that is newer than the run's start is taken for the run's own.
WRITTEN_NATIVELY = (
    ".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp", ".h5", ".hdf5", ".parquet", ".arrow", ".mdb", ".db",
    ".onnx", ".so", ".log", ".out", ".err", ".lock", "-wal", "-shm", "-journal",
)  # fmt: skip
_MOST_REMEMBERED = 100_000
_ENTRIES_LOOKED_AT = 2000
_MANY_FOLDERS = 16


class FileState(NamedTuple):
    """A file as it was when a process used it."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def parse(cls, body: bytes) -> "FileState":
        size, modified, changed, path = body.split(b" ", 3)
        return cls(os.path.normpath(os.fsdecode(path)), int(size), int(modified), int(changed))

    @classmethod
    def now(cls, path: str) -> "FileState":
        info = os.stat(path)
        return cls(path, info.st_size, info.st_mtime_ns, info.st_ctime_ns)

    def is_unchanged(self) -> bool:
        """Return whether the file is still as it was seen."""
        try:
            return FileState.now(self.path)[:3] == self[:3]
        except OSError:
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


def is_within(path: str, folders: Iterable[str]) -> bool:
    """Return whether a path is one of these folders, or lies below one."""
    return f"{path}/".startswith(tuple(folder.rstrip("/") + "/" for folder in folders))


def ancestors(path: str) -> list[str]:
    """Return the folders above an absolute path, the nearest first, without the root."""
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(len(parts) - 1, 1, -1)]


def package_file(path: str) -> tuple[str, str] | None:
    """Return the folder of packages that holds a file, and the file's path in it."""
    match = _PACKAGE_FILE.fullmatch(path)
    return (match[1], match[2]) if match else None


def is_library(path: str) -> bool:
    return bool(_LIBRARY.search(path))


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
        for name in _CACHE_VARIABLES:
            cache = variables.get(name)
            if cache and not self.is_broad(os.path.abspath(cache)):
                self._caches.add(os.path.abspath(cache))

    def is_broad(self, folder: str) -> bool:
        """Return whether a folder holds far more than a data set, as the project or the home folder does."""
        return folder in self._broad

    def is_in_project(self, path: str) -> bool:
        return is_within(path, self.project)

    def is_temporary(self, folder: str) -> bool:
        """Return whether a folder is one for temporary files, or one that `tempfile` made there."""
        if self.is_in_project(folder):
            return False
        for item in (folder, *ancestors(folder)):
            if os.path.dirname(item) in self._temporary and _MADE_BY_TEMPFILE.search(item):
                return True
        return folder in self._temporary

    def _project_folder_of(self, path: str) -> str:
        for folder in self.project:
            if folder != "/" and is_within(path, (folder,)):
                return folder
        return ""

    def place_of(self, path: str) -> Place:
        if is_within(path, (_OWN_PACKAGE,)):
            return Place.IGNORED
        if package_file(path):
            return Place.PACKAGE
        if "/snapshots/" in path and hub_entry(path):
            return Place.HUB
        if _PRETRAINED_WEIGHTS in path:
            return Place.USER
        project = self._project_folder_of(path)
        if is_within(path, self._python):
            return Place.SYSTEM
        is_hidden_in_home = path.startswith(f"{self._home}/.") and project in ("", self._home)
        if _NEVER_THE_RUNS.search(path[len(project) :]) or is_within(path, self._caches) or is_hidden_in_home:
            return Place.IGNORED
        if not project and is_within(path, _SYSTEM_FOLDERS):
            return Place.SYSTEM
        return Place.USER


class Writes:
    """The files and folders that a run wrote, in bounded memory."""

    def __init__(self, started_ns: int) -> None:
        self._started_ns = started_ns
        self.files: set[str] = set()
        self.folders: Counter[str] = Counter()
        """The number of files that were written directly in each folder."""
        self.made_folders: set[str] = set()
        self.own_folders: set[str] = set()
        """Folders that the run made, or that are declared as its output."""
        self.snapshots: list[str] = []
        """Each holds the run's code and is no product, even if the run made it or a folder above it."""

    def add_file(self, path: str) -> None:
        if len(self.files) < _MOST_REMEMBERED and path not in self.files:
            self.files.add(path)
            self.folders[os.path.dirname(path)] += 1

    def add_made_folder(self, path: str) -> None:
        if len(self.made_folders) < _MOST_REMEMBERED:
            self.made_folders.add(path)
        self.add_folder(path)

    def add_folder(self, path: str) -> None:
        if path in self.snapshots:
            return
        if len(self.own_folders) < _MOST_REMEMBERED and self.own_folders.isdisjoint(ancestors(path)):
            self.own_folders.add(path)

    def add_snapshot(self, path: str) -> None:
        """Note a snapshot. The log that tells of its making may be read before or after this."""
        if path not in self.snapshots:
            self.snapshots.append(path)
            self.own_folders.discard(path)

    def _is_in_own_folder(self, path: str) -> bool:
        folders = [path, *ancestors(path)]
        for depth, folder in enumerate(folders):
            if folder in self.snapshots:
                within = folders[:depth]
                return not (self.own_folders.isdisjoint(within) and self.made_folders.isdisjoint(within))
        return not self.own_folders.isdisjoint(folders)

    def produced(self, file: FileState) -> bool:
        """Return whether a file, as it was when it was read, came from the run itself."""
        if file.changed_ns < self._started_ns:
            return False
        return (
            file.path in self.files
            or (file.path.endswith(WRITTEN_NATIVELY) and file.modified_ns >= self._started_ns)
            or self.folders.get(os.path.dirname(file.path), 0) >= MOST_PER_FOLDER
            or self._is_in_own_folder(file.path)
        )

    def _is_new(self, path: str) -> bool:
        try:
            info = os.stat(path)
        except OSError:
            return False
        return min(info.st_mtime_ns, info.st_ctime_ns) >= self._started_ns

    def touched(self, path: str) -> bool:
        """Return whether the run wrote this file, or into this folder. The times on disk tell of native code."""
        if path in self.files:
            return True
        if any(is_within(folder, (path,)) for folder in (*self.folders, *self.own_folders)):
            return True
        return self._is_new(path) or any(self._is_new(entry.path) for entry in _entries(path))


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Return the first entries of a folder; none if it cannot be listed."""
    try:
        with os.scandir(folder) as entries:
            return list(itertools.islice(entries, _ENTRIES_LOOKED_AT))
    except OSError:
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

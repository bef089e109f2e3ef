"""What a file is to a run, going by where it lies."""

import enum
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .._probes.inputs import hub_entry
from .._system.files import TEMPORARY_SUFFIX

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
        spellings = {spelling for prefix in prefixes for spelling in (prefix, os.path.realpath(prefix))}
        self._python.update(os.path.join(prefix, name) for prefix in spellings for name in _PYTHONS_OWN)
        caches = (os.path.abspath(variables[name]) for name in _CACHE_VARIABLES if variables.get(name))
        self._caches.update(cache for cache in caches if not self.is_broad(cache))

    def is_broad(self, folder: str) -> bool:
        """Return whether a folder holds far more than a data set, as the project or the home folder does."""
        return folder in self._broad

    def is_in_project(self, path: str) -> bool:
        return is_within(path, self.project)

    def is_temporary(self, folder: str) -> bool:
        """Return whether a folder is one for temporary files, or one that `tempfile` made there."""
        made = (folder, *ancestors(folder))
        is_made = (
            os.path.dirname(item) in self._temporary
            and re.search(r"/(tmp\w{8}|pymp-|torchelastic_)[^/]*$", item)
            for item in made
        )
        return (folder in self._temporary or any(is_made)) and not is_within(folder, self.project)

    def place_of(self, path: str) -> Place:
        if is_within(path, (_OWN_PACKAGE,)):
            return Place.IGNORED
        if package_file(path):
            return Place.PACKAGE
        if "/snapshots/" in path and hub_entry(path):
            return Place.HUB
        if _PRETRAINED_WEIGHTS in path:
            return Place.USER
        project = next(
            (folder for folder in self.project if folder != "/" and is_within(path, (folder,))), ""
        )
        if is_within(path, self._python):
            return Place.SYSTEM
        is_hidden_in_home = path.startswith(f"{self._home}/.") and project in ("", self._home)
        if _NEVER_THE_RUNS.search(path[len(project) :]) or is_within(path, self._caches) or is_hidden_in_home:
            return Place.IGNORED
        return Place.SYSTEM if not project and is_within(path, _SYSTEM_FOLDERS) else Place.USER

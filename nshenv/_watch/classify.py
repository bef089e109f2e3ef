"""What a path is to a run, and why. Nothing else decides that, and `nshenv run --explain` prints the reasons."""

import contextlib
import enum
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._code.code_rule import is_named_like_secret
from .._probes.inputs import Digest, files_of_suffix, suffix_of
from .._regex import regex
from .._system.files import TEMPORARY_SUFFIX
from .._system.folders import ENVIRONMENT_MARKERS, SITE_FOLDERS, TOOL_FOLDERS
from .hugging_face import cache_name, hub_entry_of_file
from .logs import Entry
from .paths import ancestors, is_within
from .writes import Writes

PACKAGE_FILE = regex(rf"(?P<site>.*/(?:{'|'.join(SITE_FOLDERS)}))/(?P<within>.+)", re.DOTALL)
LOCK_FILES = (".lock", "/lock.mdb", "-shm")
"""Programs write these merely to read something else."""

_LARGEST_SECRET = 16_384
"""A larger file, such as a vocabulary named `token.json`, cannot be guessed from its digest."""
_OWN_PACKAGE = str(Path(__file__).parents[1])
_SYSTEM_FOLDERS = (
    "/proc", "/sys", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/System", "/Library", "/nix/store",
    "/opt/rocm", "/opt/nvidia", "/opt/intel",
    *(f"/var/{name}" for name in ("cache", "lib", "log", "run", "spool")),
    *(f"/usr/{name}" for name in ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")),
    *(f"/usr/local/{name}" for name in ("bin", "lib", "lib64", "include", "share", "cuda", "nvidia")),
)  # fmt: skip
_OF_THE_SYSTEM = regex(
    r"""(?x) ^/run/(?!media/) | ^/dev/(?!shm/) | ^/dev/shm/(torch_|sem\.|nccl|psm_|pym-|cuda|sm_segment|mpich)
    | ^/usr/local/cuda- | /lib/python3\.[0-9]+t?/ | /(modulefiles|[Ll]mod)/"""
)
# An environment may hold the user's code too, as pip keeps an editable checkout in its `src`.
_PARTS_OF_SOFTWARE = (
    "bin", "sbin", "lib", "lib64", "libexec", "include", "share", "etc", "ssl", "condabin", "conda-meta", "pyvenv.cfg",
)  # fmt: skip
_MARKERS_OF_SOFTWARE = (*ENVIRONMENT_MARKERS, ".spack", "easybuild")

# A folder is no cache merely because it lies in `.cache` or below HF_HOME. These are the known ones.
_TOOLS_IN_ANY_FOLDER = "|".join(map(re.escape, TOOL_FOLDERS - {".venv", ".pixi", ".cache"}))
_OF_A_TOOL = regex(
    rf"""(?x) /( {_TOOLS_IN_ANY_FOLDER} | \.\w*_cache | \.hypothesis | torchinductor_[^/]* | \.python-version
      | \.cache/huggingface/(download|\.gitignore) | [^/]*\.(dist|egg)-info | (models|datasets|spaces)--[^/]*
      | [^/]*-[0-9a-f]{{16}}/[0-9]+\.[0-9]+\.[0-9]+[^/]* | default-[0-9a-f]{{16}}
      | [0-9]+\.[0-9]+\.[0-9]+/[0-9a-f]{{40,64}}[^/]*
      | [^/]*{re.escape(TEMPORARY_SUFFIX)} )(/|$)"""
)
_TOOLS_IN_HOME = regex(
    r"""(?x) \.[^/]*$ | \.keras/keras\.json | \.local/(?!share/) | \.local/share/(uv|jupyter|wandb|fonts|lmod)/
    | \.( config | ssh | aws | azure | kube | gnupg | docker | kaggle | pyenv | conda | mamba | pixi | ipython | jupyter
        | nv | triton | cupy | duckdb | matplotlib | fonts? | terminfo | openmpi | pmix | lmod\.d | spack | cargo
        | rustup | npm | nvm | pip | wandb | singularity | apptainer | vscode-server | deepspeed )/"""
)
_TOOLS_IN_CACHE = (
    "pip", "uv", "pypoetry", "rattler", "conda", "nshenv", "matplotlib", "fontconfig", "wandb", "torch_extensions",
    "torch/kernels", "torch/inductor", "vllm", "flashinfer", "jax", "ccache", "lmod", "mesa_shader_cache", "jedi",
)  # fmt: skip
_TOOLS_IN_HF_HOME = ("hub", "xet", "modules", "assets", "metrics", "evaluate", "token", "stored_tokens")
_VARIABLES_OF_CACHES = (
    "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "HF_MODULES_CACHE", "HF_XET_CACHE", "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "MPLCONFIGDIR", "UV_CACHE_DIR", "PIP_CACHE_DIR",
    "CUDA_CACHE_PATH", "WANDB_CACHE_DIR", "PYTHONPYCACHEPREFIX", "PYENV_ROOT", "SLURM_CONF",
)  # fmt: skip
_MADE_BY_TEMPFILE = regex(
    r"/(tmp\w{8}|tmp\.\w{10}|pymp-|torchelastic_|ompi\.|prte|pmix|hf_datasets-|ray$)[^/]*$"
)
# These hold times, hosts or paths, and so differ between equal runs.
_LOG = regex(
    r"""(?x) \.(log|out|err|stdout|stderr)(\.[0-9]+)?$ | -wal$ | /(wandb|mlruns|mlartifacts|\.hydra|\.submitit)/
    | /( (.*[-_])?(logs?|stdout|stderr)([-_][^/]*)?\.txt | log | events\.out\.tfevents[^/]* | mlflow\.db
       | trainer_state\.json | training_args\.bin | hparams\.yaml | multirun\.yaml | \.gitignore )$"""
)


class Category(enum.Enum):
    """What a path is taken for, the most telling first."""

    INPUT = "input"
    IN_DATA_SET = "data set"
    HUB = "hub"
    CACHE = "cache"
    SOURCE = "source"
    LIBRARY = "library"
    OUTPUT = "output"
    LOG = "log"
    SECRET = "secret"
    PRODUCT = "own"
    PACKAGE = "package"
    SYSTEM = "system"
    IGNORED = "ignored"


class Classification(NamedTuple):
    category: Category
    reason: str


class Use(enum.Enum):
    """How a run came by a path. Where a record tells that, it has these words. A later one is the stronger claim."""

    LISTING = "listing"
    FOR_CACHE = "cache"
    ARGUMENT = "argument"
    OPEN = "open"
    DECLARATION = "declaration"
    SOURCE = "source"
    LIBRARY = "library"


@dataclass
class Used:
    """A file as it was when the run used it, or a folder, which has no size and no times."""

    path: str
    use: Use
    size: int = -1
    modified_ns: int = 0
    changed_ns: int = 0
    inode: int = 0
    tool: str | None = None
    """The installer or launcher that used it, if no working program did."""
    result: Digest | str = "it could not be read within the time for hashing"
    """Its digest, or why there is none."""
    needs_digest: bool = True
    """False if its result is settled, or if a data set has come to cover it."""

    @classmethod
    def logged(cls, entry: Entry, use: Use, tool: str | None = None) -> "Used":
        # The system marks a library that has been replaced since it was loaded.
        path = entry.text.removesuffix(" (deleted)")
        return cls(path, use, entry.size, entry.modified_ns, entry.changed_ns, entry.inode, tool)

    @classmethod
    def of(cls, path: str, use: Use, info: os.stat_result) -> "Used":
        return cls(path, use, info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino)

    def is_unchanged(self) -> bool:
        """Return whether the file is still as it was seen."""
        with contextlib.suppress(OSError):
            info = os.stat(self.path)
            return info.st_size == self.size and info.st_mtime_ns == self.modified_ns
        return False


def tools_caches(variables: Mapping[str, str]) -> list[str]:
    """Return the folders in which known tools keep their caches, for a process with these variables."""
    cache = variables.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hugging_face = variables.get("HF_HOME") or f"{cache}/huggingface"
    folders = [f"{cache}/{name}" for name in _TOOLS_IN_CACHE]
    folders += (f"{hugging_face}/{name}" for name in _TOOLS_IN_HF_HOME)
    folders += (variables[name] for name in _VARIABLES_OF_CACHES if variables.get(name))
    return list(map(os.path.abspath, folders))


@functools.lru_cache(maxsize=4096)
def _is_software(folder: str) -> bool:
    return any(os.path.lexists(f"{folder}/{name}") for name in _MARKERS_OF_SOFTWARE)


def _software_holding(path: str) -> str | None:
    """Return the virtualenv, conda environment or Spack package of which a path is a part."""
    for part in (path, *ancestors(path)):
        folder, _, name = part.rpartition("/")
        if name in _PARTS_OF_SOFTWARE and _is_software(folder):
            return folder
    return None


class Classifier:
    """Sorts a run's paths. It learns of more folders from each Python process, and of what the run has written."""

    def __init__(self, project: Iterable[str], run_dir: str, started_ns: int) -> None:
        self.project = tuple(project)
        self.writes = Writes(started_ns, self.is_broad)
        self.data_sets: set[str] = set()
        """Each is a folder, or stands for a folder's files of one suffix."""
        self._home = os.path.expanduser("~")
        self._python: set[str] = set()
        self._caches: set[str] = set()
        self._temporary = {tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"}
        self._broad = {"/"}
        for folder in (*self.project, self._home, run_dir, *self._temporary):
            self.add_working_folder(folder)
        self.add_python((), os.environ)

    def add_working_folder(self, folder: str) -> None:
        self._broad.update((folder, *ancestors(folder)))

    def add_python(self, prefixes: Iterable[str], variables: Mapping[str, str]) -> None:
        """Note an interpreter's own folders, and the caches that its variables name."""
        for prefix in prefixes:
            if f"{prefix}/bin" not in self._python:
                for spelling in (prefix, os.path.realpath(prefix)):
                    self._python.update(f"{spelling}/{name}" for name in _PARTS_OF_SOFTWARE)
        self._caches.update(itertools.filterfalse(self.is_broad, tools_caches(variables)))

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

    def data_set_of(self, path: str) -> str | None:
        if not self.data_sets:
            return None
        same_suffix = files_of_suffix(os.path.dirname(path), suffix_of(path))
        return next((item for item in (same_suffix, *ancestors(path)) if item in self.data_sets), None)

    def by_place(self, path: str) -> Classification | None:
        """Return what a path is for where it lies alone; None if it is the user's."""
        places = (path, *ancestors(path))
        if _OWN_PACKAGE in places:
            return Classification(Category.IGNORED, "it is part of nshenv")
        if PACKAGE_FILE.fullmatch(path):
            return Classification(Category.PACKAGE, "it lies among the installed packages")
        if hub_entry_of_file(path):
            return Classification(Category.HUB, "its repository and revision stand for it")
        if cache_name(path):
            return Classification(Category.CACHE, "it is in a cache of `datasets`, whose rows are compared")
        if not self._python.isdisjoint(places):
            return Classification(Category.SYSTEM, "it is part of Python or of its environment")
        if software := _software_holding(path):
            return Classification(Category.SYSTEM, f"it is part of the software in {software}")
        project = next((folder for folder in self.project if folder in places), "")
        if not self._caches.isdisjoint(places) or _OF_A_TOOL.search(path[len(project) :]):
            return Classification(Category.IGNORED, "it is a tool's cache or bookkeeping")
        in_home = path.removeprefix(f"{self._home}/")
        if project in ("", self._home) and _TOOLS_IN_HOME.match(in_home):
            return Classification(Category.IGNORED, "it is a tool's setting in the home folder")
        if path.endswith(LOCK_FILES):
            return Classification(Category.IGNORED, "it is a lock")
        if not project and (is_within(path, *_SYSTEM_FOLDERS) or _OF_THE_SYSTEM.search(path)):
            return Classification(Category.SYSTEM, "it is the system's")
        return None

    def _is_scratch(self, path: str) -> bool:
        folder = os.path.dirname(path)
        return self.is_temporary(folder) and not self.is_broad(folder)

    def of_use(self, used: Used) -> Classification:
        """Return what a file or folder is that the run has read, loaded, started or named."""
        path = used.path
        if used.use is Use.DECLARATION:
            return Classification(Category.INPUT, "it was declared")
        if used.tool:
            return Classification(
                Category.IGNORED, f"only {used.tool} used it, which does none of the run's work"
            )
        place = self.by_place(path)
        if place:
            return place
        if self.writes.produced(path, used.modified_ns, used.changed_ns, used.inode):
            return Classification(Category.PRODUCT, "the run wrote it before it read it")
        if used.changed_ns >= self.writes.started_ns and self._is_scratch(path):
            return Classification(Category.PRODUCT, "it is a new temporary file")
        if used.use is Use.SOURCE or (used.use is Use.LIBRARY and self.is_in_project(path)):
            return Classification(Category.SOURCE, "it was loaded as code, and no package owns it")
        if used.use is Use.LIBRARY:
            return Classification(
                Category.LIBRARY, "it is a shared library from outside the packages and the system"
            )
        if is_named_like_secret(path) and used.size <= _LARGEST_SECRET:
            return Classification(Category.SECRET, "it is named like a secret, and so gets no digest")
        data_set = self.data_set_of(path)
        if data_set and data_set != path:
            return Classification(Category.IN_DATA_SET, f"the input {data_set} stands for it")
        if used.use is Use.ARGUMENT and self.writes.touched(path):
            return Classification(Category.PRODUCT, "an argument names it, and the run wrote there")
        if used.use is Use.ARGUMENT:
            return Classification(
                Category.INPUT, "an argument names it, and native code may have read it unseen"
            )
        if used.use is Use.LISTING:
            return Classification(Category.INPUT, "the run listed it, and read none of its files")
        if used.size < 0:
            return Classification(Category.INPUT, "the run read many of its files")
        return Classification(Category.INPUT, "the run read it, and had not written it")

    def of_write(self, path: str) -> Classification:
        """Return what a file or folder is that the run has written."""
        declared = self.writes.declared
        if path in declared:
            return Classification(Category.OUTPUT, "it was declared")
        place = self.by_place(path)
        if place:
            return place
        if self._is_scratch(path) or self.writes.is_frozen_code(path):
            return Classification(Category.PRODUCT, "it is a temporary file, or a copy of the code")
        if is_named_like_secret(path):
            return Classification(Category.SECRET, "it is named like a secret, and so gets no digest")
        if _LOG.search(self._from_project(path)):
            return Classification(Category.LOG, "it is named like a log, and so is no result")
        if "/.cache/" in self._from_project(path):
            return Classification(
                Category.CACHE, "the run wrote it into a folder for caches, so it is no result"
            )
        if declared:
            return Classification(Category.LOG, "the run wrote it, and only the declared outputs are results")
        return Classification(Category.OUTPUT, "the run wrote it and left it")

    def _from_project(self, path: str) -> str:
        return next((path.removeprefix(folder) for folder in self.project if is_within(path, folder)), path)

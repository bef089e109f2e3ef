"""The one rule for which untracked files are code. The digest, the patch and the snapshot all ask it."""

import contextlib
import functools
import glob
import itertools
import json
import os
import posixpath
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from .._regex import regex
from .._secrets.credentials import ends_like_secret_name
from .._system.files import MIB, TEMPORARY_SUFFIX, PathLike, read_start
from .._system.folders import ENVIRONMENT_MARKERS, OUTPUT_FOLDERS, is_site_folder
from .._system.time_limit import keep_alive
from .frozen import MANIFEST

FROZEN_REQUIREMENTS = "requirements_frozen"
EXPORT_HEADER = "# Written by nshenv"

_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__))
CONFIG_SUFFIXES = frozenset(
    ".yaml .yml .toml .json .jsonc .json5 .jsonnet .libsonnet .ini .cfg .conf .gin .lock .in".split()  # noqa: SIM905
)
_CODE_SUFFIXES = CONFIG_SUFFIXES | frozenset(
    """
    .py .pyi .pyx .pxd .typed .c .cc .cpp .cxx .h .hh .hpp .cu .cuh .hip .cl .metal .rs .go .java .scala
    .f .f90 .jl .r .lua .pl .js .ts .sql .proto .cmake .mk .bzl .j2 .jinja .jinja2
    .sh .bash .zsh .ps1 .bat .slurm .sbatch .pbs .lsf .bsub .def .dockerfile
    """.split()  # noqa: SIM905
)
_CODE_NAME = regex(
    r"Makefile|Dockerfile|CMakeLists\.txt|Pipfile|\.gitignore|\.gitattributes|\.python-version"
    r"|(requirements|constraints).*\.txt"
)
_SUBMITIT_SCRIPT = regex(r"[0-9_]+_submission\.sh|\.submission_file_\w+\.sh")
_BUILD_FOLDER = regex(rf"(^|/)build/(lib|bdist|temp)(\.[^/]*)?$|\.egg-info$|{re.escape(TEMPORARY_SUFFIX)}$")
_CONFIG_GROUP = regex(r"(^|/)(conf|configs?|cfgs?)/(wandb|outputs)$")
_BASE_DIR = regex(rb'"base_dir": ?("[^"]*")')
_MODULE_IN_OUTPUT_FOLDER = regex(r"(^|/)(outputs|wandb)/[^/]+\.py$")
# A folder that holds one of these is a virtual environment, a conda environment or a snapshot.
_FOLDER_MARKERS = (*ENVIRONMENT_MARKERS, MANIFEST)
_SECRET_FILE = regex(
    r"""(?ix) (^|/) (
        \.(ssh|aws|kube|gnupg|docker|secrets?)/.* | secrets/.*\.(ya?ml|json|toml|ini|cfg|conf|sh)
        | \.env([._-][^/]*)? | \.envrc | [._]netrc | \.pypirc | \.npmrc | \.pgpass | \.git-credentials
        | pip\.(conf|ini) | id_(rsa|dsa|ecdsa|ed25519)[^/]* | kaggle\.json | rclone\.conf
        | [^/]*\.(env|pem|key|p12|pfx|jks|keytab|ppk) | [^/]*service[-_]?account[^/]*\.json
        | \.?(secrets?|credentials?|api_?keys?)(\.\w+)? | keys\.(ya?ml|json|toml)
    )$"""
)
# How nshenv's records, locks, diffs, schemas and exports begin, white space and UTF-16 padding removed.
_NSHENV_FILE_START = regex(
    rb'\{("\$schema":"[^"]*",)?("schema_version":\w+,"captured_at"|"kind":"nshenv_lock"|"\$id":"urn:nshenv:)'
    rb'|\{"\$schema":"[^"]*","\$defs":\{"EnvironmentCUDAConfig"'  # The first release's schema.
    rb'|\{"changes":\[(\],"significant"|\{"path":"[^"]*","kind":"\w+","values")'
    rb'|\{"argv":(null|\[.*?\]),"base_dir":'  # A record with its keys sorted.
    rb"|#nshenvpatch|" + re.escape(EXPORT_HEADER.replace(" ", "").encode())
)
_NSHENV_FILE_SUFFIXES = (".json", ".lock", ".txt", ".yml", ".yaml", ".patch")
_BYTES_TO_RECOGNISE_FILE = 1024
# White space, UTF-16's zero bytes, and the bytes of the byte order marks.
_PADDING = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"

MOST_JSON_FILES = 5000
"""More than this in one series or below one folder are data."""
_STANDARD_OUTPUT = 1


def looks_secret(path: str) -> bool:
    """Return whether an untracked file is named like a secret, and so is no code.

    This is part of the definition of `changes_sha256`. What may be saved is for `secret_check` to decide.
    """
    stem, suffix = posixpath.splitext(posixpath.basename(path))
    if suffix.lower() in (*CONFIG_SUFFIXES, ".sh") and ends_like_secret_name(stem):
        return True
    return bool(_SECRET_FILE.search(path))


def is_named_like_secret(path: str) -> bool:
    """Return whether a file that a run reads is to have no digest in its record, from which it could be guessed."""
    return looks_secret(path) or posixpath.basename(path) in ("token", "stored_tokens")


class CodeRule:
    """Decides which untracked files are code, given their paths relative to a repository's root.

    `outputs` are the run's directories. One that is the root, or holds one of `sources` (the main
    script, the model's file), is where the code lives too, and is not set aside.
    """

    def __init__(
        self, root: Path, outputs: Iterable[PathLike] = (), sources: Iterable[PathLike] = ()
    ) -> None:
        self.root = root
        self._run_folders = {os.path.realpath(path) for path in outputs}
        self._source_folders = {str(folder) for path in sources for folder in Path(path).resolve().parents}
        self._is_output_cache = {"": False}

    def in_output_folder(self, path: str) -> bool:
        """Return whether a path lies, at any depth, in a folder of generated files."""
        folder = posixpath.dirname(path)
        if folder not in self._is_output_cache:
            keep_alive()
            is_output = self.in_output_folder(folder) or self._is_output_folder(folder)
            self._is_output_cache[folder] = is_output
        return self._is_output_cache[folder]

    def _is_output_folder(self, folder: str) -> bool:
        """Return whether this folder itself is a run's, a build's, an environment or a snapshot."""
        location = str(self.root / folder)
        # A package may be called `outputs`, and a group of Hydra's configs `wandb`.
        has_output_name = posixpath.basename(folder) in OUTPUT_FOLDERS and not _CONFIG_GROUP.search(folder)
        if has_output_name and not _holds(location, "__init__.py"):
            return True
        if _BUILD_FOLDER.search(folder) or _holds(location, *_FOLDER_MARKERS):
            return True
        if location in self._source_folders:
            return False
        return location in self._run_folders or _is_a_runs_folder(location)

    def _is_generated(self, path: str) -> bool:
        """Return whether a file is a run's output, or one of nshenv's own."""
        if self.in_output_folder(path) or _SUBMITIT_SCRIPT.fullmatch(posixpath.basename(path)):
            return True
        return path.endswith(_NSHENV_FILE_SUFFIXES) and _is_written_by_nshenv(self.root / path)

    def may_be_missed(self, path: str) -> bool:
        """Return whether to tell the user that this untracked file is left out.

        Generated files are not worth naming. A module directly in `outputs` or `wandb` is, since no tool
        writes one right into its folder.
        """
        if _MODULE_IN_OUTPUT_FOLDER.search(path):
            return not self.in_output_folder(posixpath.dirname(path))
        return not self._is_generated(path)

    @staticmethod
    def has_code_name(path: str) -> bool:
        """Return whether a file is named as sources and configs are."""
        name = posixpath.basename(path)
        return posixpath.splitext(name)[1].lower() in _CODE_SUFFIXES or bool(_CODE_NAME.fullmatch(name))

    def is_code(self, path: str) -> bool:
        """Return whether an untracked file that git does not ignore is code, unless it is part of a data set."""
        return self.has_code_name(path) and not looks_secret(path) and not self._is_generated(path)


def _holds(folder: str, *names: str) -> bool:
    return any(os.path.exists(f"{folder}/{name}") for name in names)


def _is_a_runs_folder(folder: str) -> bool:
    """Return whether a folder is Hydra's or a logger's, or has `record_run`'s requirements or its own record."""
    if _holds(folder, ".hydra", "multirun.yaml"):
        return True
    # Lightning's loggers write `hparams.yaml`, but that is also a usual name for a config, so a second sign is needed.
    if _holds(folder, "hparams.yaml"):
        has_log = any(glob.glob(pattern, root_dir=folder) for pattern in ("metrics.csv", "events.out.*"))
        if has_log or re.fullmatch(r"version_[0-9]+", os.path.basename(folder)):
            return True
    if _is_written_by_nshenv(f"{folder}/{FROZEN_REQUIREMENTS}.txt"):
        return True
    try:
        base_dir = _BASE_DIR.search(read_start(f"{folder}/environment.json", MIB) or b"")
        return base_dir is not None and os.path.realpath(json.loads(base_dir[1])) == folder
    except (OSError, ValueError):
        return False


def _is_written_by_nshenv(path: PathLike) -> bool:
    """Return whether a file begins as one of nshenv's does, or is about to be written by this command."""
    try:
        start = read_start(path, _BYTES_TO_RECOGNISE_FILE)
        if start == b"":
            # An empty lock is a mutex. And while `nshenv capture > env.json` runs, that file is still empty.
            return os.fspath(path).endswith(".lock") or _is_own_output(path)
    except OSError:
        return False
    return bool(start and _NSHENV_FILE_START.match(start.translate(None, delete=_PADDING)))


def _is_own_output(path: PathLike) -> bool:
    """Return whether standard output is redirected to a file, directly or through a command such as `tee`."""
    output = os.fstat(_STANDARD_OUTPUT)
    if not stat.S_ISFIFO(output.st_mode):
        return os.path.samestat(output, os.stat(path))
    import psutil

    real_path = os.path.realpath(path)
    with contextlib.suppress(psutil.Error):
        for sibling in psutil.Process(os.getppid()).children():
            with contextlib.suppress(psutil.Error):
                if any(file.path == real_path for file in sibling.open_files()):
                    return True
    return False


@functools.cache
def _foreign_folders() -> tuple[str, ...]:
    folders = (_OWN_PACKAGE, os.path.dirname(os.__file__), os.path.join(sys.prefix, "bin"))
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def is_users_file(path: Path) -> bool:
    """Return whether a file is the user's own code.

    An installed module is not, nor a launcher such as `torchrun`, nor a file of Python's own, which may
    well lie in a checkout: pyenv is a repository.
    """
    return not str(path).startswith(_foreign_folders()) and not any(map(is_site_folder, path.parts))


def _are_many(paths: Iterable[str], rule: CodeRule) -> bool:
    """Return whether too many of these lie outside the runs' outputs, which must not tip the balance."""
    counted = itertools.filterfalse(rule.in_output_folder, paths)
    return any(True for _ in itertools.islice(counted, MOST_JSON_FILES, None))


def _without_data_sets(paths: list[str], folder: str, rule: CodeRule, found: dict[str, int]) -> list[str]:
    """Return the sorted JSON files below a folder, without its data sets. The deepest crowded folder is one."""
    keep_alive()
    if len(paths) <= MOST_JSON_FILES:
        return paths
    if rule.in_output_folder(folder + "file"):
        return []
    rest: list[str] = []
    for child, group in itertools.groupby(paths, key=lambda path: path[: path.find("/", len(folder)) + 1]):
        files = list(group)
        rest += _without_data_sets(files, child, rule, found) if child else files
    if len(rest) > MOST_JSON_FILES:
        by_series: dict[str, list[str]] = {}
        for path in rest:
            by_series.setdefault(re.sub(r"[0-9]+", "#", path), []).append(path)
        rest = []
        for series, members in by_series.items():
            if len(members) > MOST_JSON_FILES and _are_many(members, rule):
                found[series] = len(members)
            elif series not in found:
                rest += members
    if folder and _are_many(rest, rule):
        found[folder] = len(rest)
        return []
    return rest


def set_aside_bulk_data(untracked: list[str], rule: CodeRule, found: dict[str, int]) -> list[str]:
    """Return the untracked paths that are in no data set. Each data set is added to `found`, with its size."""
    json_files = sorted(path for path in untracked if path.endswith(".json"))
    others = [path for path in untracked if not path.endswith(".json")]
    return others + _without_data_sets(json_files, "", rule, found)

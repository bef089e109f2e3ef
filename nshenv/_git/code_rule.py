"""The one rule for which untracked files are code. The digest, the patch and the snapshot all ask it."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from .._system.files import MIB, TEMPORARY_SUFFIX, PathLike, read_start
from .._system.redaction import is_secret_name
from .frozen import MANIFEST

FROZEN_REQUIREMENTS = "requirements_frozen"
EXPORT_HEADER = "# Written by nshenv"

_CONFIG_SUFFIXES = frozenset(
    ".yaml .yml .toml .json .jsonc .json5 .jsonnet .libsonnet .ini .cfg .conf .gin .lock .in".split()  # noqa: SIM905
)
_SUFFIXES = _CONFIG_SUFFIXES | frozenset(
    """
    .py .pyi .pyx .pxd .typed .c .cc .cpp .cxx .h .hh .hpp .cu .cuh .hip .cl .metal .rs .go .java .scala
    .f .f90 .jl .r .lua .pl .js .ts .sql .proto .cmake .mk .bzl .j2 .jinja .jinja2
    .sh .bash .zsh .ps1 .bat .slurm .sbatch .pbs .lsf .bsub .def .dockerfile
    """.split()  # noqa: SIM905
)
_CODE_NAME = re.compile(
    r"Makefile|Dockerfile|CMakeLists\.txt|Pipfile|\.gitignore|\.gitattributes|\.python-version"
    r"|(requirements|constraints).*\.txt"
)
_SUBMITIT_SCRIPT = re.compile(r"[0-9_]+_submission\.sh|\.submission_file_\w+\.sh")
_OUTPUT_FOLDERS = frozenset(
    """
    lightning_logs nshtrainer_logs wandb mlruns outputs multirun
    __pycache__ .ipynb_checkpoints node_modules site-packages
    """.split()  # noqa: SIM905
)
_BUILD_FOLDER = re.compile(
    rf"(^|/)build/(lib|bdist|temp)(\.[^/]*)?$|\.egg-info$|{re.escape(TEMPORARY_SUFFIX)}$"
)
_CONFIG_GROUP = re.compile(r"(^|/)(conf|configs?|cfgs?)/(wandb|outputs)$")
_BASE_DIR = re.compile(rb'"base_dir": ?("[^"]*")')
_FOLDER_MARKERS = ("pyvenv.cfg", "conda-meta", MANIFEST)
_SECRET_FILE = re.compile(
    r"""(?ix) (^|/) (
        \.(ssh|aws|kube|gnupg|docker|secrets?)/.* | secrets/.*\.(ya?ml|json|toml|ini|cfg|conf|sh)
        | \.env([._-][^/]*)? | \.envrc | [._]netrc | \.pypirc | \.npmrc | \.pgpass | \.git-credentials
        | pip\.(conf|ini) | id_(rsa|dsa|ecdsa|ed25519)[^/]* | kaggle\.json | rclone\.conf
        | [^/]*\.(env|pem|key|p12|pfx|jks|keytab|ppk) | [^/]*service[-_]?account[^/]*\.json
        | \.?(secrets?|credentials?|api_?keys?)(\.\w+)? | keys\.(ya?ml|json|toml)
    )$"""
)
# How nshenv's records, locks, diffs, schemas and exports begin, white space and UTF-16 padding removed.
_OWN_FILE = re.compile(
    rb'\{("\$schema":"[^"]*",)?("schema_version":\w+,"captured_at"|"kind":"nshenv_lock"|"changes":\[|"\$defs")'
    rb'|\{"argv":(null|\[.*?\]),"base_dir":'  # A record with its keys sorted.
    rb"|#nshenvpatch|" + re.escape(EXPORT_HEADER.replace(" ", "").encode())
)
_OWN_SUFFIXES = (".json", ".lock", ".txt", ".yml", ".yaml", ".patch")


def looks_secret(path: str) -> bool:
    stem, suffix = posixpath.splitext(posixpath.basename(path))
    if suffix.lower() in (*_CONFIG_SUFFIXES, ".sh") and is_secret_name(stem):
        return True
    return bool(_SECRET_FILE.search(path))


class CodeRule:
    """Judges paths relative to a repository's root.

    `outputs` are the run's directories. One that is the root, or holds one of `sources` (the main
    script, the model's file), is where the code lives too, and is not set aside.
    """

    def __init__(
        self, root: Path, outputs: Iterable[PathLike] = (), sources: Iterable[PathLike] = ()
    ) -> None:
        self.root = root
        self._outputs = {os.path.realpath(path) for path in outputs}
        self._source_folders = {str(folder) for path in sources for folder in Path(path).resolve().parents}
        self._verdicts = {"": False}

    def in_output_folder(self, path: str) -> bool:
        folder = posixpath.dirname(path)
        if folder not in self._verdicts:
            self._verdicts[folder] = self.in_output_folder(folder) or self._is_output_folder(folder)
        return self._verdicts[folder]

    def _is_output_folder(self, folder: str) -> bool:
        location = str(self.root / folder)

        def holds(name: str) -> bool:
            return os.path.exists(os.path.join(location, name))

        # A package may be called `outputs`, and a group of Hydra's configs `wandb`.
        has_output_name = posixpath.basename(folder) in _OUTPUT_FOLDERS and not _CONFIG_GROUP.search(folder)
        if has_output_name and not holds("__init__.py"):
            return True
        if _BUILD_FOLDER.search(folder) or any(map(holds, _FOLDER_MARKERS)):
            return True
        is_run = location in self._outputs or _is_loggers_folder(location) or _holds_a_runs_record(location)
        return is_run and location not in self._source_folders

    def _is_generated(self, path: str) -> bool:
        """Whether a file is a run's output, or one of nshenv's own."""
        if self.in_output_folder(path) or _SUBMITIT_SCRIPT.fullmatch(posixpath.basename(path)):
            return True
        return path.endswith(_OWN_SUFFIXES) and _is_own_file(self.root / path)

    def may_be_missed(self, path: str) -> bool:
        """Whether to name an untracked file that is left out. No tool writes a module right into its folder."""
        if re.search(r"(^|/)(outputs|wandb)/[^/]+\.py$", path):
            return not self.in_output_folder(posixpath.dirname(path))
        return not self._is_generated(path)

    def is_code(self, path: str) -> bool:
        """Whether an untracked file that git does not ignore is code."""
        return _has_code_name(path) and not looks_secret(path) and not self._is_generated(path)


def _has_code_name(path: str) -> bool:
    name = posixpath.basename(path)
    return posixpath.splitext(name)[1].lower() in _SUFFIXES or bool(_CODE_NAME.fullmatch(name))


def _is_loggers_folder(folder: str) -> bool:
    """Lightning's loggers write `hparams.yaml`, which is also a usual name for a config."""
    if not os.path.exists(os.path.join(folder, "hparams.yaml")):
        return False
    logs = (glob.glob(os.path.join(glob.escape(folder), name)) for name in ("metrics.csv", "events.out.*"))
    return bool(re.fullmatch(r"version_[0-9]+", os.path.basename(folder))) or any(logs)


def _holds_a_runs_record(folder: str) -> bool:
    """Another run's directory has `record_run`'s requirements, or a record that names it as its own."""
    if _is_own_file(os.path.join(folder, f"{FROZEN_REQUIREMENTS}.txt")):
        return True
    try:
        match = _BASE_DIR.search(read_start(os.path.join(folder, "environment.json"), MIB) or b"")
        return match is not None and os.path.realpath(json.loads(match[1])) == folder
    except (OSError, ValueError):
        return False


def _is_own_file(path: PathLike) -> bool:
    try:
        start = read_start(path, 1024)
    except OSError:
        return False
    if start is None:
        return False
    # While `nshenv capture > env.json` runs, the file is still empty.
    return not start or bool(_OWN_FILE.match(start.translate(None, b" \t\r\n\0\xef\xbb\xbf\xfe\xff")))

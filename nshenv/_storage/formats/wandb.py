"""A run of Weights & Biases: `files/wandb-metadata.json`, with the requirements, config and patch beside it."""

import hashlib
import logging
import os
from pathlib import Path

from packaging.utils import canonicalize_name

from ..._regex import regex
from ..._secrets.redaction import redact, redact_arguments
from ..._system.errors import NshenvError
from ..._system.files import read_start
from ..._system.text import printable
from .. import documents
from ..values import last_numbers
from . import wandb_log
from .conversion import (
    Fields,
    PackageList,
    checkout,
    host_gpus,
    in_utc,
    parameters,
    parse_platform,
    with_gaps_named,
)

NAME = "wandb run"
METADATA = "wandb-metadata.json"
FILES = (METADATA, "run-*.wandb", "files")

_PYTHON = regex(r"(?:(\w+)\s+)?([0-9]+\.[0-9][\w.+]*)")
_MOST_GPUS = 1024

_log = logging.getLogger("nshenv")


def _files_of(folder: Path) -> Path:
    return folder if (folder / METADATA).is_file() or not (folder / "files").is_dir() else folder / "files"


def is_run(folder: Path) -> bool:
    """Return whether a folder is a run's, or the `files` within one."""
    return (_files_of(folder) / METADATA).is_file() or any(folder.glob("run-*.wandb"))


def patch_of(path: Path) -> bytes | None:
    """Return a run's changes to tracked files, given its folder or main file; None if it did not save its code."""
    files = _files_of(path if path.is_dir() else path.parent)
    patch = read_start(files / "diff.patch", documents.MAX_SIZE)
    if patch:
        return patch
    return b"" if (files / "code").is_dir() else None


def recognises(document: Fields) -> bool:
    """Return whether a document is a run's metadata."""
    return {"os", "python", "startedAt"} <= document.keys()


def _folder_above(program: str, relative: str | None) -> str | None:
    """Return the folder from which a relative path leads to the program."""
    return program.removesuffix(f"/{relative}") if relative and program.endswith(f"/{relative}") else None


def _command(metadata: Fields) -> list[str] | None:
    program = metadata.get("program") or "<unknown>"
    if program.startswith("<") or program.endswith(".ipynb"):
        return None
    start = (
        program.split(maxsplit=1) if program.startswith("-m ") else [metadata.get("codePathLocal") or program]
    )
    return redact_arguments([*start, *(metadata.get("args") or ())])


def _from_metadata(metadata: Fields) -> tuple[Fields, list[str]]:
    """Return the fields that a run's metadata gives, and the paths among them that cannot be compared."""
    program = metadata.get("program") or ""
    git = metadata.get("git") or {}
    slurm = metadata.get("slurm") or {}
    python = _PYTHON.fullmatch(metadata["python"].strip())
    if python is None:
        raise NshenvError(f"the field 'python' of this {NAME} is not a version")
    gpus = []
    for item in metadata.get("gpu_nvidia") or metadata.get("gpu_devices") or ():
        size = int(item.get("memoryTotal") or item.get("memory_total") or 0)
        gpus.append({"name": item["name"], "total_memory": size or None})
    if not gpus and metadata.get("gpu"):  # Older versions name only the first.
        gpus = [{"name": metadata["gpu"]}] * min(metadata.get("gpu_count") or 1, _MOST_GPUS)
    hardware, unusable = host_gpus(gpus)
    memory = (metadata.get("memory") or {}).get("total")
    hardware |= {
        # Up to version 0.17 it is a number of GiB.
        "ram_total": int(memory) if isinstance(memory, str) else None,
        "cpu_count_logical": metadata.get("cpu_count_logical"),
    }
    root = _folder_above(program, metadata.get("codePath")) or metadata.get("root")
    job = {"job_id": "job_id", "job_name": "job_name", "partition": "job_partition"}
    fields = {
        "captured_at": in_utc(metadata["startedAt"]),
        "cwd": _folder_above(program, metadata.get("codePathLocal")),
        "argv": _command(metadata),
        "python_version": python[2],
        "python_implementation": python[1],
        "python_executable": metadata.get("executable"),
        "git": checkout(git.get("commit"), git.get("remote"), root=root),
        "linux": parse_platform(metadata["os"])
        | {"hostname": metadata.get("host"), "user": metadata.get("username")},
        "hardware": hardware,
        "slurm": {field: redact(str(slurm[name])) for field, name in job.items() if slurm.get(name)} or None,
    }
    return fields, unusable


def convert(document: Fields) -> Fields:
    """Return the fields of a record, from the metadata alone."""
    fields, unusable = _from_metadata(document)
    return with_gaps_named(fields, unusable=unusable)


def _packages(files: Path) -> PackageList:
    """Return the packages, which are in the order of `sys.path`, and have lost their URLs."""
    found = PackageList()
    text = (read_start(files / "requirements.txt", documents.MAX_SIZE) or b"").decode("utf-8-sig")
    for line in filter(None, map(str.strip, text.splitlines())):
        name, equals, version = line.partition("==")
        if not equals and not line.startswith("#"):
            raise NshenvError(
                f"its requirements.txt has a line that wandb does not write: {redact(line[:200])!r}"
            )
        if equals and not line.startswith("#") and canonicalize_name(name) not in found.packages:
            found.add(name, version)
    return found


def _config_and_metrics(files: Path) -> tuple[Fields | None, Fields]:
    """Return a run's config, if that is known, and its last metrics. An offline run has them only in its log."""
    config = None
    metrics: Fields = {}
    config_file = files / "config.yaml"
    summary_file = files / "wandb-summary.json"
    if not summary_file.is_file():
        for log in filter(os.path.getsize, files.parent.glob("run-*.wandb")):
            config, metrics = wandb_log.config_and_metrics(log)
    elif os.path.getsize(summary_file):
        metrics = {name: value for name, value in documents.read(summary_file).items() if name[:1] != "_"}
    if config_file.is_file():
        data = read_start(config_file, documents.MAX_SIZE)
        table = documents.parse_yaml(data, has_bare_exponents=True) if data else {}
        config = {
            key: item.get("value")
            for key, item in table.items()
            if isinstance(item, dict) and key != "_wandb"
        }
    # A histogram or an image is a dict with a `_type`.
    plain = {
        name: value for name, value in metrics.items() if not (isinstance(value, dict) and "_type" in value)
    }
    return config, last_numbers(plain)


def convert_run(folder: Path) -> Fields:
    """Return the fields of a record, from all that a run's folder holds as text."""
    files = _files_of(folder)
    found, patch = _packages(files), patch_of(folder)
    config, metrics = _config_and_metrics(files)
    if (files / METADATA).is_file():
        fields, unusable = _from_metadata(documents.read(files / METADATA))
    elif found.packages or config or metrics:
        fields, unusable = {"git": None}, []
        _log.warning(
            "%s has no %s, which newer wandb does not write offline: its Python, commit and host are unknown",
            printable(str(folder)),
            METADATA,
        )
    else:
        raise NshenvError(f"this {NAME} has no {METADATA}, requirements, config or metrics")
    if fields["git"] and patch is not None:
        # The patch lacks untracked files, so an empty one does not show that the checkout was clean.
        fields["git"] |= {
            "partial_changes_sha256": hashlib.sha256(patch).hexdigest(),
            "is_dirty": bool(patch) or None,
        }
    fields |= {"python_packages": found.packages or None, "params": parameters(config)}
    fields["run"] = {"metrics": metrics} if metrics else None
    if config is None:
        unusable.append("params.*")
    return with_gaps_named(fields, unusable=[*unusable, *found.unusable()])

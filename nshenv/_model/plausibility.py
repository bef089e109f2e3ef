"""Values that have the right type and yet cannot be true, such as rank 9 of 2.

They are not in the types, because variables can say anything and a record of them must still load.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .knowledge import failed_paths
from .markers import Kind

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_PYTHON_VERSION = re.compile(r"\s*[0-9]+\.[0-9]+.*", re.DOTALL)
_RANKS = (
    ("launcher", "rank", "world_size"),
    ("launcher", "local_rank", "local_world_size"),
    ("slurm", "global_rank", "num_tasks"),
)
_COUNTS_FROM_VARIABLES = {
    "launcher": ("rank", "world_size", "local_world_size", "restart_count"),
    "slurm": ("num_tasks", "num_nodes", "global_rank", "cpus_per_task", "memory_per_node", "gpus_per_node"),
    "lsf": ("num_tasks", "num_nodes"),
    "pbs": ("num_tasks", "num_nodes"),
}


@dataclass(frozen=True)
class Doubt:
    """A field whose value cannot be true, and why."""

    field: str
    message: str


def _of_forms(record: Any) -> Iterator[Doubt]:
    checkouts = {
        f"python_packages.{name}.git": item.git for name, item in (record.python_packages or {}).items()
    }
    expected = [("python_version", record.python_version, _PYTHON_VERSION, "a version number")]
    for path, git in {"git": record.git, **checkouts}.items():
        if git is not None:
            expected.append((f"{path}.commit_hash", git.commit_hash, _COMMIT, "a commit's full id"))
            expected.append((f"{path}.changes_sha256", git.changes_sha256, _SHA256, "a SHA-256 digest"))
    for name in ("config", "model", "datamodule"):
        digest = getattr(getattr(record, name), "source_sha256", None)
        expected.append((f"{name}.source_sha256", digest, _SHA256, "a SHA-256 digest"))
    for path, value, form, description in expected:
        if value is not None and not form.fullmatch(value):
            yield Doubt(path, f"it is not {description}")


def _of_numbers(record: Any) -> Iterator[Doubt]:
    for section, names in _COUNTS_FROM_VARIABLES.items():
        for name in names:
            if (getattr(getattr(record, section), name, None) or 0) < 0:
                yield Doubt(f"{section}.{name}", "it is negative")
    for section, rank_name, size_name in _RANKS:
        rank, size = (getattr(getattr(record, section), name, None) for name in (rank_name, size_name))
        if rank is not None and size is not None and rank >= size:
            yield Doubt(f"{section}.{rank_name}", f"it is {rank}, but {size_name} is only {size}")


def _of_gpus(record: Any) -> Iterator[Doubt]:
    hardware = record.hardware
    if hardware is None or hardware.gpu_count is None or hardware.gpus is None:
        return
    unread = (*failed_paths(record), *(record.not_recorded or ()))
    is_list_whole = not any(re.fullmatch(r"hardware\.gpus(\.[0-9]+)?", path) for path in unread)
    if is_list_whole and hardware.gpu_count != len(hardware.gpus):
        yield Doubt("hardware.gpu_count", f"it is {hardware.gpu_count}, but gpus lists {len(hardware.gpus)}")


def _of_declarations(record: Any) -> Iterator[Doubt]:
    for path, entry in (record.subclass_fields or {}).items():
        if entry.kind not in list(Kind):
            yield Doubt(f"subclass_fields.{path}.kind", "it is no kind that this nshenv knows")


def doubts_about(record: Any) -> list[Doubt]:
    """Return what cannot be true in a record, apart from what its own `problems` already name."""
    admitted = set(failed_paths(record))
    found = (*_of_forms(record), *_of_numbers(record), *_of_gpus(record), *_of_declarations(record))
    return [doubt for doubt in found if doubt.field not in admitted]

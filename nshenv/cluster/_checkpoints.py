"""Whether a checkpoint was written to its end. Nothing is unpickled to find out."""

import itertools
import json
import os
import re
import zipfile
from pathlib import Path

from .._system import torch_archive
from .._system.errors import NshenvError
from .._system.files import read_bytes

_SHARD = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
_RANK_MARKER = re.compile(r"__([0-9]+)\.metadata")
_LIGHTNING_KEYS = frozenset({"pytorch-lightning_version", "loops", "optimizer_states"})
_STAGE = re.compile(r"pp([0-9]{1,5})")


def stage_count(folder: Path) -> int:
    """One more than the highest `pp<k>` within; 0 if there is none."""
    try:
        return max(
            (int(match[1]) + 1 for match in map(_STAGE.fullmatch, os.listdir(folder)) if match), default=0
        )
    except OSError:
        return 0


def stored_step(path: Path) -> int | None:
    """The `global_step` in a Lightning checkpoint, which is among its first keys."""
    archive = path / torch_archive.SHARDED_META if path.is_dir() else path
    try:
        for key, value in itertools.pairwise(itertools.islice(torch_archive.literals(archive), 64)):
            if key == "global_step" and isinstance(value, int):
                return value
    except (NshenvError, OSError):
        pass
    return None


def _marker_fault(marker: Path, shards: list[str]) -> str | None:
    """A marker is written last, and names the shards that it describes."""
    content = read_bytes(marker)
    if not content.endswith(b"."):  # How every pickle ends.
        return f"{marker.name} is truncated"
    named = {name.decode() for name in re.findall(rb"__[0-9]+_[0-9]+\.distcp", content)}
    if missing := sorted(name for name in named if not (marker.parent / name).is_file()):
        return f"the shard {missing[0]} is missing"
    written = marker.stat().st_mtime_ns
    if newer := [name for name in shards if (marker.parent / name).stat().st_mtime_ns > written]:
        return (
            f"{newer[0]} is newer than {marker.name}: an interrupted overwrite, or a copy that lost its times"
        )
    return None


def _distributed_fault(folder: Path) -> str | None:
    names = sorted(os.listdir(folder))
    shards: dict[int, list[str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, names)):
        shards.setdefault(int(match[1]), []).append(match[0])
    if ".metadata" in names:
        return _marker_fault(folder / ".metadata", [name for group in shards.values() for name in group])
    if not (marked := {int(match[1]) for match in map(_RANK_MARKER.fullmatch, names) if match}):
        if names and not shards:
            return "it has no .metadata and no shards: an unfinished save, or a layout that needs is_complete"
        return "it has no .metadata, so the save did not finish"
    for rank in range(max(*marked, *shards, 0) + 1):
        if rank not in marked:
            return f"it has no __{rank}.metadata, so rank {rank} did not finish"
        if fault := _marker_fault(folder / f"__{rank}.metadata", shards.get(rank, [])):
            return fault
    return None


def _pipeline_fault(folder: Path, stages: int) -> str | None:
    for stage in (folder / f"pp{number}" for number in range(stages)):
        if not stage.is_dir():
            return f"stage {stage.name} of {stages} is missing (if the number of stages changed, give it)"
        if fault := _distributed_fault(stage):
            return f"in stage {stage.name}, {fault}"
    return None


def _hugging_face_fault(folder: Path, step: int) -> str | None:
    try:
        found = json.loads(read_bytes(folder / "trainer_state.json"))["global_step"]
    except FileNotFoundError:
        return "it has no trainer_state.json, so the save did not finish"
    except (ValueError, KeyError, TypeError, RecursionError):
        return "its trainer_state.json is truncated or damaged"
    return None if found == step else "its trainer_state.json is of another step"


def _is_archive(path: Path) -> bool:
    return path.is_file() and zipfile.is_zipfile(path)


def _archive_fault(path: Path) -> str | None:
    if not _is_archive(path):
        return "it is truncated, or not a torch archive"
    try:
        keys = torch_archive.strings_among(path, _LIGHTNING_KEYS)
    except NshenvError:
        return None  # A whole archive of some other kind.
    is_weights_only = keys == _LIGHTNING_KEYS - {"optimizer_states"}
    return "it holds weights only, from which Lightning cannot resume" if is_weights_only else None


def fault_of(path: Path, stages: int) -> str | None:
    """Why a checkpoint cannot be used, or None. `stages` is how many a pipelined one must have."""
    if not path.is_dir():
        return _archive_fault(path)
    name = path.resolve().name
    if (match := re.fullmatch(r"checkpoint-([0-9]{1,18})", name)) and not (path / ".metadata").exists():
        return _hugging_face_fault(path, int(match[1]))
    if own_stages := stage_count(path):
        return _pipeline_fault(path, max(stages, own_stages))
    meta = path / torch_archive.SHARDED_META
    if (name.endswith(".ckpt") or meta.exists()) and not _is_archive(meta):
        return f"its {meta.name} is missing or truncated"
    return _distributed_fault(path)

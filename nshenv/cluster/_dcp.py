"""Whether a folder that torch.distributed.checkpoint wrote is complete. Nothing is unpickled to find out."""

import os
import pickletools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from .._system.files import MIB, read_bytes
from .._system.time_limit import keep_alive
from ._whole_files import UncheckableError

SHARD = r"__([0-9]+)_[0-9]+\.distcp"
_RANK_MARKER = r"__([0-9]+)\.metadata"
DCP_FILE = re.compile(rf"{SHARD}|(__[0-9]+)?\.metadata(\.tmp)?")
STAGE = re.compile(r"pp([0-9]{1,5})")

_CLOCK_SKEW = 2.0
"""Seconds by which a shard may be newer than its marker, as another node's clock may have stamped it."""
_QUICK_TO_FOLLOW = MIB
"""The size up to which following a marker's opcodes takes well under a second."""


def stage_count(folder: Path) -> int:
    """Return one more than the highest `pp<k>` within, or 0 if there is none."""
    keep_alive()
    try:
        names = os.listdir(folder)
    except OSError:
        return 0
    return max((int(match[1]) + 1 for match in map(STAGE.fullmatch, names) if match), default=0)


def _literals(pickled: bytes) -> Iterator[object]:
    """Yield each opcode's argument, with references to earlier strings resolved."""
    memo: dict[object, object] = {}
    value: object = None
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name == "MEMOIZE":
            keep_alive()
            memo[len(memo)] = value
        elif opcode.name.endswith("PUT"):
            memo[argument] = value
        elif opcode.name != "FRAME":
            value = memo.get(argument) if opcode.name.endswith("GET") else argument
            yield value


def _shard_sizes(marker_content: bytes) -> dict[str, int]:
    """Return the size of each shard, which is where the last item that the marker places in it ends."""
    sizes: dict[str, int] = {}
    recent: deque[object] = deque(maxlen=6)
    for value in _literals(marker_content):
        recent.append(value)
        if recent[0] != "relative_path":
            continue
        match tuple(recent):
            case (_, str(name), "offset", int(offset), "length", int(length)):
                sizes[name] = max(sizes.get(name, 0), offset + length)
    return sizes


def _size_fault(marker: Path, content: bytes, shards: list[str]) -> str | None:
    try:
        sizes = _shard_sizes(content)
    except ValueError:
        return f"{marker.name} is truncated"
    for name in shards:
        keep_alive()
        if (marker.parent / name).stat().st_size < sizes.get(name, 0):
            return f"the shard {name} is truncated"
    return None


def _marker_fault(marker: Path, shards: list[str]) -> str | None:
    """Check the shards against their marker, which is written last and names them."""
    content = read_bytes(marker)
    if not content.endswith(b"."):  # How every pickle ends.
        return f"{marker.name} is truncated"
    if marker.with_name(f"{marker.name}.tmp").exists():
        return f"{marker.name}.tmp is left from an interrupted overwrite"
    named = {match[0].decode() for match in re.finditer(SHARD.encode(), content)}
    if missing := sorted(name for name in named if not (marker.parent / name).is_file()):
        return f"the shard {missing[0]} is missing"
    written = marker.stat().st_mtime
    leads = {name: (marker.parent / name).stat().st_mtime - written for name in shards}
    # Where the times cannot tell skew from an overwrite, the sizes are worth the wait.
    checks_sizes = len(content) <= _QUICK_TO_FOLLOW or any(lead > 0 for lead in leads.values())
    if checks_sizes and (fault := _size_fault(marker, content, shards)):
        return fault
    if newer := [name for name, lead in leads.items() if lead > _CLOCK_SKEW]:
        raise UncheckableError(
            f"{newer[0]} is newer than {marker.name}, as after an interrupted overwrite; "
            f"if it is a copy that lost its times, touch {marker}"
        )
    return None


def dcp_fault(folder: Path) -> str | None:
    """Return why a folder of shards is not complete, or None."""
    names = sorted(os.listdir(folder))
    shards: dict[int, list[str]] = {}
    marked: set[int] = set()
    for name in names:
        if match := re.fullmatch(SHARD, name):
            shards.setdefault(int(match[1]), []).append(name)
        elif match := re.fullmatch(_RANK_MARKER, name):
            marked.add(int(match[1]))
    if ".metadata" in names:
        return _marker_fault(folder / ".metadata", [name for group in shards.values() for name in group])
    if not marked:
        return "it has no .metadata, so the save did not finish"
    for rank in range(max(*marked, *shards, 0) + 1):
        if rank not in marked:
            return f"it has no __{rank}.metadata, so rank {rank} did not finish"
        if fault := _marker_fault(folder / f"__{rank}.metadata", shards.get(rank, [])):
            return fault
    return None


def pipeline_fault(folder: Path, stages: int) -> str | None:
    """Return why the folders `pp0` and on are not all there and complete, or None."""
    for stage in (folder / f"pp{number}" for number in range(stages)):
        if not stage.is_dir():
            return f"stage {stage.name} of {stages} is missing (if the number of stages changed, give it)"
        if fault := dcp_fault(stage):
            return f"in stage {stage.name}, {fault}"
    return None

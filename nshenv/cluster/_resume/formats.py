"""Whether a file of state, or a folder of torch.distributed.checkpoint's shards, was written to its end.

The format alone tells. Nothing is unpickled. Each `check_` function returns what is wrong, or None.
"""

import json
import os
import pickletools
import re
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..._system.errors import NshenvError
from ..._system.files import MIB, open_regular, read_bytes
from ..._system.time_limit import keep_alive

_ZIP_START = b"PK\x03\x04"
# Protocols 4 and 5. torch's format before zip is a pickle of protocol 2 with raw tensors after it.
_PICKLE_STARTS = (b"\x80\x04", b"\x80\x05")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
"""The number that torch's format before zip pickles first."""
# A zip archive's first member: torch's `<name>/data.pkl`, or Stable-Baselines3's `data`.
_SAVED_STATE_START = re.compile(rb"PK\x03\x04.{22}(.{4}[^/]*/data\.pkl|\x04\x00..data)", re.DOTALL)
_START_SIZE = 512
STATE_SUFFIXES = frozenset({".pt", ".pth", ".bin", ".pkl", ".ckpt"})
_MAX_SAFETENSORS_HEADER = 100 * MIB
_WEIGHTS_SHARD = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-[0-9]{5}(?P<suffix>\.safetensors|\.bin)")
_INDEX_ENDINGS = (".safetensors.index.json", ".bin.index.json")
_MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

SHARD = r"__([0-9]+)_[0-9]+\.distcp"
_RANK_MARKER = r"__([0-9]+)\.metadata"
DCP_FILE = re.compile(rf"{SHARD}|(__[0-9]+)?\.metadata(\.tmp)?")
STAGE = re.compile(r"pp([0-9]{1,5})")

_CLOCK_SKEW = 2.0
"""Seconds by which a shard may be newer than its marker, as another node's clock may have stamped it."""
_QUICK_TO_FOLLOW = MIB
"""The size up to which following a marker's opcodes takes well under a second."""


class UncheckableError(NshenvError):
    """A checkpoint may be whole, but that cannot be established."""


def is_whole_archive(path: Path) -> bool:
    """Return whether a file is a zip archive, as `torch.save` writes, with its closing directory."""
    if not path.is_file():
        return False
    with open_regular(path) as file:  # `is_zipfile` would take a file that it may not open for a damaged one.
        return zipfile.is_zipfile(file)


def _members(path: Path) -> list[tuple[str, int]]:
    """Return the name and checksum of each member that does not differ between two saves of the same state."""
    with open_regular(path) as file, zipfile.ZipFile(file) as archive:
        members = [(member.filename.partition("/")[2], member.CRC) for member in archive.infolist()]
    return [member for member in members if member[0] != ".data/serialization_id"]


def hold_same_state(first: Path, second: Path) -> bool:
    """Return whether two paths are one file, or archives with the same content."""
    try:
        if first.samefile(second):
            return True
        members = _members(first)
        # torch can be told to leave every checksum at 0.
        return members == _members(second) and any(checksum for _, checksum in members)
    except (OSError, zipfile.BadZipFile):
        return False


def _start_of(path: Path) -> bytes:
    """Return a file's first bytes; none if it is no regular file or cannot be read."""
    try:
        with open_regular(path) as file:
            return file.read(_START_SIZE)
    except OSError:
        return b""


def _is_legacy_start(start: bytes) -> bool:
    return start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32]


def is_legacy_torch_file(path: Path) -> bool:
    """Return whether a file is in the format that torch wrote before 1.6, which has no mark of its end."""
    return _is_legacy_start(_start_of(path))


def begins_as_saved_state(path: Path) -> bool:
    """Return whether a file begins as torch or Stable-Baselines3 begin theirs, whatever its suffix."""
    start = _start_of(path)
    return _SAVED_STATE_START.match(start) is not None or _is_legacy_start(start)


def json_field(path: Path, key: str) -> object:
    """Return a value of the JSON object in a file, or None if it lacks the key or does not parse."""
    try:
        return json.loads(read_bytes(path))[key]
    except _MALFORMED:
        return None


def _is_whole_safetensors(path: Path) -> bool:
    """Return whether the file is as long as its header says."""
    with open_regular(path) as file:
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > _MAX_SAFETENSORS_HEADER:
            return False
        try:
            header = json.loads(file.read(header_size))
            ends = [int(entry["data_offsets"][-1]) for key, entry in header.items() if key != "__metadata__"]
        except (*_MALFORMED, IndexError, OverflowError):
            return False
        return file.seek(0, os.SEEK_END) >= 8 + header_size + max(ends, default=0)


def _is_whole_state(path: Path) -> bool:
    """Return whether an archive or a pickle has its end. Any other format passes unless it is empty."""
    with open_regular(path) as file:
        start = file.read(len(_ZIP_START))
        if _ZIP_START.startswith(start):
            return zipfile.is_zipfile(file)
        if path.suffix == ".pkl" and start.startswith(_PICKLE_STARTS):
            file.seek(-1, os.SEEK_END)
            return file.read(1) == b"."
    return True


def is_state(path: Path) -> bool:
    """Return whether a file is named as weights, other state, or a shard of them."""
    return path.suffix in {*STATE_SUFFIXES, ".safetensors", ".distcp"}


def is_cut_off(path: Path) -> bool:
    """Return whether a file of state lacks its end. A shard of DCP's is a row of archives."""
    is_whole = _is_whole_safetensors if path.suffix == ".safetensors" else _is_whole_state
    return not is_whole(path)


def _check_index(index: Path) -> str | None:
    weight_map = json_field(index, "weight_map")
    if not isinstance(weight_map, dict):
        return f"{index.name} is truncated or damaged"
    for shard in sorted(set(map(str, weight_map.values()))):
        if not os.path.isfile(index.parent / shard):
            return f"the shard {shard} is missing"
    return None


def check_file(path: Path) -> str | None:
    """Return why a file in a checkpoint is not whole, or None. Files of other kinds than state pass."""
    if path.name.endswith(_INDEX_ENDINGS):
        return _check_index(path)
    if path.suffix == ".safetensors" and not _is_whole_safetensors(path):
        return f"{path.name} is truncated or damaged"
    if path.suffix in STATE_SUFFIXES and not _is_whole_state(path):
        return f"{path.name} is truncated"
    if shard := _WEIGHTS_SHARD.fullmatch(path.name):
        index = path.with_name(f"{shard['stem']}{shard['suffix']}.index.json")
        if not index.exists():
            return f"{index.name} is missing"
    return None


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


def _check_size(marker: Path, content: bytes, shards: list[str]) -> str | None:
    try:
        sizes = _shard_sizes(content)
    except ValueError:
        return f"{marker.name} is truncated"
    for name in shards:
        keep_alive()
        if (marker.parent / name).stat().st_size < sizes.get(name, 0):
            return f"the shard {name} is truncated"
    return None


def _check_marker(marker: Path, shards: list[str]) -> str | None:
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
    if checks_sizes and (reason := _check_size(marker, content, shards)):
        return reason
    if newer := [name for name, lead in leads.items() if lead > _CLOCK_SKEW]:
        raise UncheckableError(
            f"{newer[0]} is newer than {marker.name}, as after an interrupted overwrite; "
            f"if it is a copy that lost its times, touch {marker}"
        )
    return None


def check_dcp(folder: Path) -> str | None:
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
        return _check_marker(folder / ".metadata", [name for group in shards.values() for name in group])
    if not marked:
        return "it has no .metadata, so the save did not finish"
    for rank in range(max(*marked, *shards, 0) + 1):
        if rank not in marked:
            return f"it has no __{rank}.metadata, so rank {rank} did not finish"
        if reason := _check_marker(folder / f"__{rank}.metadata", shards.get(rank, [])):
            return reason
    return None


def check_pipeline(folder: Path, stages: int) -> str | None:
    """Return why the folders `pp0` and on are not all there and complete, or None."""
    for stage in (folder / f"pp{number}" for number in range(stages)):
        if not stage.is_dir():
            return f"stage {stage.name} of {stages} is missing (if the number of stages changed, give it)"
        if reason := check_dcp(stage):
            return f"in stage {stage.name}, {reason}"
    return None

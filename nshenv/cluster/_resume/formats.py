"""What a file of state holds, and whether it, or a folder of torch.distributed.checkpoint's shards, is whole.

The format alone tells. Nothing is unpickled. Each `check_` function raises `IncompleteError` for what is wrong.
"""

import contextlib
import itertools
import json
import os
import pickletools
import re
import zipfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..._regex import regex
from ..._system import torch_archive
from ..._system.errors import NshenvError
from ..._system.files import MIB, open_regular, read_bytes
from ..._system.time_limit import keep_alive

_ZIP_START = b"PK\x03\x04"
# Protocols 4 and 5. torch's format before zip is a pickle of protocol 2 with raw tensors after it.
_PICKLE_STARTS = (b"\x80\x04", b"\x80\x05")
# torch's format before zip pickles this number first. It has no mark of its end.
_LEGACY_START = rb"\x80.{,21}" + re.escape(0x1950A86A20F9469CFC6C.to_bytes(10, "little"))
# A zip archive's first member is torch's `<name>/data.pkl`, or Stable-Baselines3's `data`.
_TORCH_START = rb"PK\x03\x04.{26}[^/]*/data\.pkl"
STABLE_BASELINES_START = rb"PK\x03\x04.{22}\x04\x00..data"
_SAVED_STATE_START = b"|".join([_TORCH_START, STABLE_BASELINES_START, _LEGACY_START])
_START_SIZE = 512
_STATE_SUFFIXES = (".pt", ".pth", ".bin", ".pkl", ".ckpt", ".safetensors", ".distcp")
_MAX_SAFETENSORS_HEADER = 100 * MIB
_WEIGHTS_SHARD = regex(r"(?P<stem>.+)-[0-9]{5}-of-[0-9]{5}(?P<suffix>\.safetensors|\.bin)")
_INDEX_ENDINGS = (".safetensors.index.json", ".bin.index.json")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_LIGHTNING_KEYS = frozenset({"pytorch-lightning_version", "loops", "optimizer_states"})
_CLOSES_A_MARK = frozenset({"TUPLE", "SETITEMS", "APPENDS", "ADDITEMS", "FROZENSET", "POP_MARK"})
_LONGEST_NAME = 255

SHARD = r"__([0-9]+)_[0-9]+\.distcp"
DCP_FILE = regex(rf"{SHARD}|(__[0-9]+)?\.metadata(\.tmp)?")

_CLOCK_SKEW = 2.0
"""Seconds by which a shard may be newer than its marker, as another node's clock may have stamped it."""
_QUICK_TO_FOLLOW = MIB
"""The size up to which following a marker's opcodes takes well under a second."""


class IncompleteError(NshenvError):
    """A checkpoint cannot be resumed from."""


class UnknownLayoutError(IncompleteError):
    """A checkpoint's folder has the signs of no known framework."""


class UncheckableError(IncompleteError):
    """A checkpoint may be whole, but that cannot be established."""


def is_state(name: str | Path) -> bool:
    """Return whether a file is named as weights, other state, or a shard of them."""
    return os.path.splitext(name)[1] in _STATE_SUFFIXES


def begins_as(path: Path, pattern: bytes = _SAVED_STATE_START) -> bool:
    """Return whether a file begins so: by default, as torch or Stable-Baselines3 begin theirs."""
    with contextlib.suppress(OSError), open_regular(path) as file:
        return re.match(pattern, file.read(_START_SIZE), re.DOTALL) is not None
    return False


def _members(path: Path) -> list[tuple[str, int]]:
    """Return the name and checksum of each member that does not differ between two saves of the same state."""
    with open_regular(path) as file, zipfile.ZipFile(file) as archive:
        members = [(member.filename.partition("/")[2], member.CRC) for member in archive.infolist()]
    return [member for member in members if member[0] != ".data/serialization_id"]


def hold_same_state(first: Path, second: Path) -> bool:
    """Return whether two paths are one file, or archives with the same content."""
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if first.samefile(second):
            return True
        members = _members(first)
        # torch can be told to leave every checksum at 0.
        return members == _members(second) and any(checksum for _, checksum in members)
    return False


def json_field(path: Path, key: str) -> object:
    """Return a value of the JSON object in a file, or None if it lacks the key or does not parse."""
    with contextlib.suppress(*_MALFORMED):
        return json.loads(read_bytes(path))[key]
    return None


def keys_in(path: Path, wanted: Collection[str]) -> set[str]:
    """Return those of some keys that a torch archive holds; none for any other path."""
    with contextlib.suppress(NshenvError, OSError):
        return torch_archive.strings_among(path, wanted)
    return set()


def _values(opcodes: Iterable[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    """Yield a pickle's opcodes without its bookkeeping, and with references to earlier names resolved."""
    memo: dict[object, str | None] = {}
    value: object = None
    for opcode, argument in opcodes:
        if opcode == "MEMOIZE" or opcode.endswith("PUT"):
            keep_alive()
            name = value if isinstance(value, str) and len(value) <= _LONGEST_NAME else None
            memo[len(memo) if opcode == "MEMOIZE" else argument] = name
        elif opcode != "FRAME":
            value = memo.get(argument) if opcode.endswith("GET") else argument
            yield opcode, value


def stored_step(archive: Path, keys: Collection[str], most_values: int) -> int:
    """Return the step in the dictionary that was given to `torch.save`, or -1. An optimizer's own lies deeper."""
    depth = 0
    previous: object = None
    with contextlib.suppress(NshenvError, OSError):
        for opcode, value in itertools.islice(_values(torch_archive.opcodes(archive)), most_values):
            if opcode == "MARK":
                depth += 1
            elif opcode in _CLOSES_A_MARK:
                depth -= 1
            elif isinstance(value, int) and depth <= 1 and previous in keys:
                return value
            previous = value
    return -1


def is_cut_off(path: Path) -> bool:
    """Return whether a file of state lacks its end. One of an unknown format passes unless it is empty."""
    with open_regular(path) as file:
        start = file.read(8)
        if path.suffix == ".safetensors":
            header_size = int.from_bytes(start, "little")
            with contextlib.suppress(*_MALFORMED):
                header = json.loads(file.read(header_size if header_size <= _MAX_SAFETENSORS_HEADER else 0))
                ends = [
                    int(item["data_offsets"][-1]) for key, item in header.items() if key != "__metadata__"
                ]
                return file.seek(0, os.SEEK_END) < len(start) + header_size + max(ends, default=0)
            return True
        # A shard of DCP's is a row of archives.
        if _ZIP_START.startswith(start[:4]):
            return not zipfile.is_zipfile(file)
        file.seek(-1, os.SEEK_END)
        return path.suffix == ".pkl" and start.startswith(_PICKLE_STARTS) and file.read(1) != b"."


def check_archive(path: Path) -> None:
    """Check a checkpoint that is one file, as `torch.save` writes it."""
    if begins_as(path, _LEGACY_START):
        raise UncheckableError(
            "it is in torch's legacy format, whose completeness cannot be checked; pass is_complete"
        )
    with open_regular(path) as file:  # `is_zipfile` would take a file that it may not open for a damaged one.
        if not zipfile.is_zipfile(file):
            raise IncompleteError("it is truncated, or not a torch archive")
    if keys_in(path, _LIGHTNING_KEYS) == _LIGHTNING_KEYS - {"optimizer_states"}:
        raise IncompleteError("it holds weights only, from which Lightning cannot resume")


def check_file(path: Path) -> None:
    """Check one file in a checkpoint's folder. Files of other kinds than state pass."""
    if is_state(path) and is_cut_off(path):
        raise IncompleteError(f"{path.name} is truncated or damaged")
    shard = _WEIGHTS_SHARD.fullmatch(path.name)
    if shard and not path.with_name(f"{shard['stem']}{shard['suffix']}.index.json").exists():
        raise IncompleteError(f"the index of {path.name} is missing")
    if path.name.endswith(_INDEX_ENDINGS):
        weight_map = json_field(path, "weight_map")
        if not isinstance(weight_map, dict):
            raise IncompleteError(f"{path.name} is truncated or damaged")
        _check_shards_exist(path.parent, map(str, weight_map.values()))


def _check_shards_exist(folder: Path, names: Iterable[str]) -> None:
    for name in sorted(set(names)):
        if not os.path.isfile(folder / name):
            raise IncompleteError(f"the shard {name} is missing")


def _shard_sizes(marker: Path, content: bytes) -> dict[str, int]:
    """Return the size of each shard, which is where the last item that the marker places in it ends."""
    sizes: dict[str, int] = {}
    recent: deque[object] = deque(maxlen=6)
    try:
        for _, value in _values((opcode.name, item) for opcode, item, _ in pickletools.genops(content)):
            recent.append(value)
            match recent:
                case ("relative_path", str(name), "offset", int(offset), "length", int(length)):
                    sizes[name] = max(sizes.get(name, 0), offset + length)
    except ValueError:
        raise IncompleteError(f"{marker.name} is truncated") from None
    return sizes


def _check_marker(marker: Path, shards: Iterable[str]) -> None:
    """Check the shards against their marker, which is written last and names them."""
    content = read_bytes(marker)
    if not content.endswith(b"."):  # How every pickle ends.
        raise IncompleteError(f"{marker.name} is truncated")
    if marker.with_name(f"{marker.name}.tmp").exists():
        raise IncompleteError(f"{marker.name}.tmp is left from an interrupted overwrite")
    _check_shards_exist(marker.parent, (match[0].decode() for match in re.finditer(SHARD.encode(), content)))
    written = marker.stat().st_mtime
    found = {name: (marker.parent / name).stat() for name in shards}
    # Where the times cannot tell skew from an overwrite, the sizes are worth the wait.
    if len(content) <= _QUICK_TO_FOLLOW or any(info.st_mtime > written for info in found.values()):
        for name, size in _shard_sizes(marker, content).items():
            if name in found and found[name].st_size < size:
                raise IncompleteError(f"the shard {name} is truncated")
    for name, info in found.items():
        if info.st_mtime > written + _CLOCK_SKEW:
            raise UncheckableError(
                f"{name} is newer than {marker.name}, as after an interrupted overwrite; "
                f"if it is a copy that lost its times, touch {marker}"
            )


def check_dcp(folder: Path) -> None:
    """Check a folder of shards, which has one marker, or one for each rank."""
    names = sorted(os.listdir(folder))
    shards: dict[int, list[str]] = {}
    marked: set[int] = set()
    for name in names:
        if match := re.fullmatch(SHARD, name):
            shards.setdefault(int(match[1]), []).append(name)
        elif match := re.fullmatch(r"__([0-9]+)\.metadata", name):
            marked.add(int(match[1]))
    if ".metadata" in names:
        _check_marker(folder / ".metadata", itertools.chain(*shards.values()))
        return
    if not marked:
        raise IncompleteError("it has no .metadata, so the save did not finish")
    for rank in range(max(*marked, *shards, 0) + 1):
        if rank not in marked:
            raise IncompleteError(f"it has no __{rank}.metadata, so rank {rank} did not finish")
        _check_marker(folder / f"__{rank}.metadata", shards.get(rank, []))

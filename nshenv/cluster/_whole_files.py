"""Whether a file of weights or state was written to its end, judged by its format alone."""

import json
import os
import re
import zipfile
from pathlib import Path

from .._system.errors import NshenvError
from .._system.files import MIB, open_regular, read_bytes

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


def _index_fault(index: Path) -> str | None:
    weight_map = json_field(index, "weight_map")
    if not isinstance(weight_map, dict):
        return f"{index.name} is truncated or damaged"
    for shard in sorted(set(map(str, weight_map.values()))):
        if not os.path.isfile(index.parent / shard):
            return f"the shard {shard} is missing"
    return None


def file_fault(path: Path) -> str | None:
    """Return why a file in a checkpoint is not whole, or None. Files of other kinds than state pass."""
    if path.name.endswith(_INDEX_ENDINGS):
        return _index_fault(path)
    if path.suffix == ".safetensors" and not _is_whole_safetensors(path):
        return f"{path.name} is truncated or damaged"
    if path.suffix in STATE_SUFFIXES and not _is_whole_state(path):
        return f"{path.name} is truncated"
    if shard := _WEIGHTS_SHARD.fullmatch(path.name):
        index = path.with_name(f"{shard['stem']}{shard['suffix']}.index.json")
        if not index.exists():
            return f"{index.name} is missing"
    return None

"""The config and the last metrics in wandb's binary log, which is all that an offline run has of them.

The file is a LevelDB log of protocol buffers. The numbers of the fields are those in wandb's `wandb_internal.proto`.
"""

import contextlib
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._system.files import open_regular
from ..._system.time_limit import keep_alive

_BLOCK = 32768
_HEADER = struct.Struct("<IHB")
_FULL, _LAST = 1, 4
_HISTORY, _SUMMARY, _CONFIG, _RUN = 2, 3, 5, 17
_CONFIG_OF_RUN = 4
_ITEM, _KEY, _NESTED_KEY, _VALUE = 1, 1, 2, 16
_FIXED_SIZES = {1: 8, 5: 4}


def _records(path: Path) -> Iterator[bytes]:
    with open_regular(path) as file:
        start = _HEADER.size  # The file begins with a signature of that size.
        record = b""
        while block := file.read(_BLOCK):
            keep_alive()
            while start + _HEADER.size <= len(block):
                _, size, kind = _HEADER.unpack_from(block, start)
                start += _HEADER.size + size
                record += block[start - size : start]
                if kind in (_FULL, _LAST):
                    yield record
                    record = b""
            start = 0


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 0x80:
        value |= (data[position] & 0x7F) << shift
        position += 1
        shift += 7
    return value | data[position] << shift, position + 1


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the content of each field that is text or a message."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        if tag & 7 in _FIXED_SIZES:
            position += _FIXED_SIZES[tag & 7]
            continue
        size, position = _varint(message, position)
        if tag & 7 == 2:
            position += size
            yield tag >> 3, message[position - size : position]


def _note_items(message: bytes, into: dict[str, bytes]) -> None:
    for number, item in _fields(message):
        parts = list(_fields(item)) if number == _ITEM else []
        name = ".".join(content.decode() for field, content in parts if field in (_KEY, _NESTED_KEY))
        into.update((name, content) for field, content in parts if field == _VALUE)


def config_and_metrics(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what a log holds, up to any place where it is cut off."""
    config: dict[str, bytes] = {}
    history: dict[str, bytes] = {}
    summary: dict[str, bytes] = {}
    tables = {_HISTORY: history, _SUMMARY: summary, _CONFIG: config}
    with contextlib.suppress(IndexError, ValueError):
        for record in _records(path):
            for number, message in _fields(record):
                if number in tables:
                    _note_items(message, tables[number])
                elif number == _RUN:
                    _note_items(dict(_fields(message)).get(_CONFIG_OF_RUN, b""), config)

    def parsed(table: dict[str, bytes]) -> dict[str, Any]:
        return {name: json.loads(text) for name, text in table.items() if not name.startswith("_")}

    return parsed(config), parsed(history | summary)

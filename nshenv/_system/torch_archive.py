"""Plain values out of a `torch.save` archive, without torch and without unpickling."""

import contextlib
import copy
import io
import pickletools
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from .errors import NshenvError
from .files import MIB, chunks_of, open_regular
from .time_limit import keep_alive

SHARDED_META = "meta.pt"
"""The archive that holds all but the tensors in Lightning's sharded checkpoints."""

_MAX_STRING = 64 * MIB
_MAX_KEPT_VALUE = 4 * MIB
_MAX_OPCODES = 100_000_000
# torch stores its pickle as it is. One that is compressed comes from another tool, and may be a bomb.
_MAX_INFLATED = 256 * MIB
_CONTEXT = 64
"""Bytes before and after a string's start that a search has at hand."""

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_BYTES_OF_LENGTH = {"BINUNICODE": 4, "BINBYTES": 4, "BINUNICODE8": 8, "BINBYTES8": 8, "BYTEARRAY8": 8}
_BOOKKEEPING = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME"})
_BOOKKEEPING_BYTES = rb"(?:q.|r....|\x94)?(?:\x95.{8})?"


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member, and check its checksum unless that is 0, as torch can be told to leave it."""
    if member.CRC == 0:
        member = copy.copy(member)
        del member.CRC  # zipfile checks only a member that has one.
    return archive.open(member)


@contextlib.contextmanager
def _pickle_in(path: Path) -> Iterator[IO[bytes]]:
    """Give the archive's `data.pkl` as a stream. What goes wrong within is taken for damage."""
    try:
        with open_regular(path) as file, zipfile.ZipFile(file) as archive:
            members = (item for item in archive.infolist() if item.filename.split("/")[1:] == ["data.pkl"])
            member = next(members, None)
            if member is None:
                raise NshenvError("a zip archive, but not a checkpoint: it has no data.pkl")
            if member.file_size > max(_MAX_INFLATED, 2 * member.compress_size):
                raise NshenvError(f"its compressed data.pkl is larger than {_MAX_INFLATED // MIB} MiB")
            with open_member(archive, member) as stream:
                yield stream
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise NshenvError("the checkpoint is truncated or damaged") from error


def _sized_value(stream: IO[bytes], name: str) -> str | bytes | None:
    """Read a string or bytes. One that is as large as an array is passed over, and None stands for it."""
    size = int.from_bytes(stream.read(_BYTES_OF_LENGTH[name]), "little")
    if size <= _MAX_KEPT_VALUE:
        data = stream.read(size)
        return data.decode(errors="surrogatepass") if "UNICODE" in name else data
    while size and (chunk := stream.read(min(size, MIB))):
        keep_alive()
        size -= len(chunk)
    return None


def opcodes(path: Path) -> Iterator[tuple[str, object]]:
    """Yield the name and argument of each opcode in the archive's `data.pkl`."""
    with _pickle_in(path) as member:
        stream = io.BufferedReader(member)  # type: ignore[type-var]
        for number in range(_MAX_OPCODES):
            opcode = _OPCODES.get(stream.read(1))
            if opcode is None:
                raise ValueError("the pickle ends early, or has an unknown opcode")
            if opcode.name in _BYTES_OF_LENGTH:
                value = _sized_value(stream, opcode.name)
                yield ("NONE" if value is None else opcode.name), value
            else:
                yield opcode.name, opcode.arg.reader(stream) if opcode.arg else None
            if opcode.name == "STOP":
                return
            if number % 65536 == 0:
                keep_alive()
        raise NshenvError(f"its data.pkl has more than {_MAX_OPCODES:,} values")


def literals(path: Path) -> Iterator[object]:
    """Yield the strings and numbers in the archive's `data.pkl` in order, and None for each other opcode."""
    return (argument for name, argument in opcodes(path) if name not in _BOOKKEEPING)


def strings_among(path: Path, wanted: Collection[str]) -> set[str]:
    """Return those of some short strings that the pickle holds.

    Like `strings_starting`, it searches the bytes, which is hundreds of times faster than following the opcodes.
    """
    found: set[str] = set()
    with _pickle_in(path) as stream:
        window = b""
        for chunk in chunks_of(stream):
            window = window[-_CONTEXT:] + chunk
            for text in set(wanted) - found:
                data = text.encode()
                # A pickle has two ways to give a short string's length. Most chunks lack the string itself.
                lengths = (b"X" + len(data).to_bytes(4, "little"), b"\x8c" + bytes([len(data)]))
                if data in window and any(length + data in window for length in lengths):
                    found.add(text)
    return found


def strings_starting(path: Path, start: bytes, keys: Collection[str]) -> Iterator[tuple[str | None, str]]:
    """Yield each string that begins with the pattern `start`, after the one of `keys` that precedes it, if any."""
    beginning = re.compile(rb"X(...[\0-\3])(?:%b)" % start, re.DOTALL)
    endings = {
        key: re.compile(re.escape(key.encode()) + _BOOKKEEPING_BYTES + rb"\Z", re.DOTALL) for key in keys
    }
    with _pickle_in(path) as stream:
        window, position = b"", 0
        for chunk in chunks_of(stream):
            dropped = max(len(window) - 2 * _CONTEXT, 0)
            window, position = window[dropped:] + chunk, max(position - dropped, 0)
            while match := beginning.search(window, position):
                position, end = match.end(), match.end(1) + int.from_bytes(match[1], "little")
                if end > len(window):
                    window += stream.read(min(end - len(window), _MAX_STRING))
                before = window[max(match.start() - _CONTEXT, 0) : match.start()]
                key = next((key for key, ending in endings.items() if ending.search(before)), None)
                with contextlib.suppress(UnicodeDecodeError):
                    text = window[match.end(1) : end].decode()
                    # Only a string that decodes is passed over: other bytes may look like one's start by chance.
                    position = end
                    yield key, text

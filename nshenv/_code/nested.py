"""The files within a file, at any depth: those of a zip or a tar, and what gzip, bzip2 or xz has compressed."""

import contextlib
import importlib
import itertools
import posixpath
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from .._system.files import MIB, chunks_of
from .._system.time_limit import keep_alive
from .archive import open_content

Part = tuple[str, Iterator[bytes]]
"""A file's name, and its content in pieces."""

_MOST_INFLATED = 512 * MIB
"""How much is read of all that one file holds. An archive within it counts beside its own files."""
_DEEPEST = 8
_ZIP = b"PK\3\4"
# By their signatures. They are imported when needed, since a Python may be built without the last two.
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}
_TAR_SIGNATURE = b"ustar"
_TAR_SIGNATURE_OFFSET = 257
_HEADER_SIZE = 512
# What is raised for damage, for a password, and for what is no archive after all.
_ERRORS: tuple[type[Exception], ...] = (
    zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, ImportError, OSError, RuntimeError, ValueError,
)  # fmt: skip
with contextlib.suppress(ImportError):
    _ERRORS += (importlib.import_module("lzma").LZMAError,)


def _is_tar(start: bytes) -> bool:
    return start.startswith(_TAR_SIGNATURE, _TAR_SIGNATURE_OFFSET)


def _holds_files(start: bytes) -> bool:
    return start.startswith((_ZIP, *_COMPRESSORS)) or _is_tar(start)


def _members(name: str, stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and the content of each file that lies directly in an archive, up to any damage."""
    stream.seek(0)
    start = stream.read(_HEADER_SIZE)
    stream.seek(0)
    with contextlib.suppress(*_ERRORS):
        if _is_tar(start):
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                for entry in tar:
                    if entry.isfile() and (member := tar.extractfile(entry)):
                        yield f"{name}/{entry.name}", member
        elif start.startswith(_ZIP):
            with zipfile.ZipFile(stream) as archive:
                for item in archive.infolist():
                    if not item.is_dir():
                        with contextlib.suppress(*_ERRORS), archive.open(item) as member:
                            yield f"{name}/{item.filename}", member
        else:
            for signature, module in _COMPRESSORS.items():
                if start.startswith(signature):
                    yield posixpath.splitext(name)[0], importlib.import_module(module).open(stream)


class _Unpacker:
    """Reads what one file holds, until its room is used up."""

    def __init__(self) -> None:
        self._room = _MOST_INFLATED

    def _pieces(self, member: Any) -> Iterator[bytes]:
        piece = bytearray()
        # Unlike `read`, this loses nothing that comes before the place where a file is cut off.
        with contextlib.suppress(*_ERRORS):
            while self._room > 0 and (more := member.read1(MIB)):
                keep_alive()
                self._room -= len(more)
                piece += more
                if len(piece) >= MIB:
                    yield bytes(piece)
                    piece.clear()
        yield bytes(piece)

    def parts_within(self, name: str, stream: IO[bytes], depth: int = 1) -> Iterator[Part]:
        for inner_name, member in _members(name, stream):
            rest = self._pieces(member)
            first = next(rest)
            pieces = itertools.chain([first], rest)
            if depth == _DEEPEST or not _holds_files(first):
                yield inner_name, pieces
                continue
            # An archive is read out of order, which a compressed stream would pay for by starting again each time.
            with tempfile.TemporaryFile() as copy:
                copy.writelines(pieces)
                copy.seek(0)
                yield inner_name, chunks_of(copy)
                yield from self.parts_within(inner_name, copy, depth + 1)


def parts_of(name: str, content: bytes | Path) -> Iterator[Part]:
    """Yield a file, and then each file within it."""
    with open_content(content) as stream:
        yield name, chunks_of(stream)
        yield from _Unpacker().parts_within(name, stream)

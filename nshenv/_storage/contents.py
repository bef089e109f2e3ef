"""What a result says, as against its bytes: its values in a fixed order, without times and paths.

Tensors are read in pieces, and no pickle's code is run.
"""

import ast
import contextlib
import functools
import hashlib
import json
import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._regex import regex
from .._system.errors import NshenvError
from .._system.files import MIB, open_regular, read_bytes, read_start
from .._system.torch_archive import open_member
from .checkpoints import CHECKPOINT_KEY, STORAGE, objects_in
from .objects import MAX_DEPTH, Object
from .search import looks_like_record
from .values import TABLES, is_incidental, rows_in

_LARGEST_TEXT = 64 * MIB
_LARGEST_TABLE_AT_THE_END = 4 * MIB
"""A job's end waits for the digest of the values in a table up to this size."""
_LARGEST_HEADER = 64 * MIB
_MOST_VALUES = 5_000_000
"""In a pickle, which can refer to one value many times."""
_MOMENT = regex(r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T _][0-9]{2}[:-][0-9]{2}\S*( ?(UTC|[-+][0-9:]{4,5}))?")
_NUMBER = regex(r"((?<![\w.])[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.]))")
# As safetensors, numpy and torch name the floating types. Each becomes a format of `struct`, or B for bfloat16.
_FLOATS = {
    "F64": "d", "F32": "f", "F16": "e", "BF16": "B", "<f8": "d", "<f4": "f", "<f2": "e", "<c8": "f", "<c16": "d",
    "Double": "d", "Float": "f", "Half": "e", "BFloat16": "B", "ComplexFloat": "f", "ComplexDouble": "d",
}  # fmt: skip
_DAMAGE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    SyntaxError,
    RecursionError,
    zipfile.BadZipFile,
    NshenvError,
)


class UnknownFormatError(NshenvError):
    """A file's values cannot be read."""


class Tensor(NamedTuple):
    layout: str
    """Its type and shape, as its file spells them."""
    format: str | None
    """None if it does not hold floating numbers."""
    size: int
    """In bytes."""
    open: Callable[[], contextlib.AbstractContextManager[IO[bytes]]]
    """Gives a stream that is at its data."""
    checksum: int = 0


Value = tuple[str, Any]
"""A name, and a number, a text or a `Tensor`. The rows of a table repeat their names."""


def _walk(
    value: Any, name: str, depth: int, tensor_of: Callable[[Object], Tensor] | None = None
) -> Iterator[Value]:
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deep")
    if isinstance(value, Object) and value.name == STORAGE and tensor_of:
        yield name, tensor_of(value)
    elif isinstance(value, Object):
        if not value.name.startswith(("datetime.", "pathlib.", "nshenv.")):
            yield from _walk([value.arguments, value.state, value.items], name, depth + 1, tensor_of)
    elif isinstance(value, dict) and not looks_like_record(value):
        # Lightning keeps its best checkpoints by their paths.
        keys = {os.path.basename(key) if str(key).endswith(".ckpt") else str(key): key for key in value}
        for text, key in sorted(keys.items()):
            if text != CHECKPOINT_KEY and not (is_incidental(text) and not _holds_tensors(value[key])):
                yield from _walk(value[key], f"{name}.{text}" if name else text, depth + 1, tensor_of)
    elif isinstance(value, list):
        for item in value:
            yield from _walk(item, name, depth + 1, tensor_of)
    elif not isinstance(value, dict) and not (isinstance(value, str) and _MOMENT.fullmatch(value)):
        yield name, value


def _holds_tensors(value: Any) -> bool:
    """Return whether a value may be weights. A layer's name, such as `time_embed`, makes no time of it."""
    return isinstance(value, Object) and value.name.startswith(("torch._", "collections."))


@contextlib.contextmanager
def _file_at(path: str, offset: int) -> Iterator[IO[bytes]]:
    with open_regular(path) as file:
        file.seek(offset)
        yield file


@contextlib.contextmanager
def _member_at(archive: zipfile.ZipFile, name: str, offset: int = 0) -> Iterator[IO[bytes]]:
    with open_member(archive, archive.getinfo(name)) as member:
        member.read(offset)
        yield member


def _in_safetensors(path: str) -> Iterator[Value]:
    with open_regular(path) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _LARGEST_HEADER)))
    for name in sorted(header.keys() - {"__metadata__"}):
        dtype, shape, (start, end) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        opener = functools.partial(_file_at, path, 8 + length + start)
        yield name, Tensor(f"{dtype} {shape}", _FLOATS.get(dtype), end - start, opener)


def _array(opener: Callable[[int], contextlib.AbstractContextManager[IO[bytes]]], size: int) -> Tensor:
    """Return the array in a `.npy` file of some size, given what opens that at an offset."""
    with opener(0) as file:
        width = 2 if file.read(8)[6] == 1 else 4
        length = int.from_bytes(file.read(width), "little")
        header = ast.literal_eval(file.read(min(length, MIB)).decode())
    start = 8 + width + length
    return Tensor(
        repr(header), _FLOATS.get(str(header["descr"])), size - start, functools.partial(opener, start)
    )


def _in_zip(path: str) -> Iterator[Value]:
    with open_regular(path) as file, zipfile.ZipFile(file) as archive:
        members = {
            member.filename.partition("/")[2] or member.filename: member for member in archive.infolist()
        }
        if all(name.endswith(".npy") for name in members):
            for name, member in sorted(members.items()):
                yield name, _array(functools.partial(_member_at, archive, member.filename), member.file_size)
            return

        def tensor_of(storage: Object) -> Tensor:
            kind = storage.arguments[1].name.removeprefix("torch.").removesuffix("Storage")
            member = members[f"data/{storage.arguments[2]}"]
            opener = functools.partial(_member_at, archive, member.filename)
            return Tensor(kind, _FLOATS.get(kind), member.file_size, opener, member.CRC)

        for count, value in enumerate(_walk(objects_in(Path(path)), "", 0, tensor_of)):
            if count > _MOST_VALUES:
                raise ValueError("it has too many values")
            yield value


def _in_text(path: str) -> Iterator[Value]:
    data = read_bytes(path)
    text = data.decode(json.detect_encoding(data))
    suffix = os.path.splitext(path)[1]
    has_no_header = suffix.endswith("sv") and all(
        map(_NUMBER.fullmatch, re.split(r"[,;\t]", text.split(None, 1)[0]))
    )
    if suffix in TABLES and not has_no_header:
        for row in rows_in(text, suffix):
            yield from _walk(row, "", 0)
    elif "\0" in text:
        raise ValueError("it is no text")
    else:
        label = ""
        for index, part in enumerate(_NUMBER.split(_MOMENT.sub("", text))):
            # A number goes by the word before it.
            label = label if index % 2 else "".join(re.findall(r"[A-Za-z_/]+", part)[-1:])
            if not (index % 2 and is_incidental(label)):
                yield label, float(part) if index % 2 else part


def values_in(path: str) -> Iterator[Value]:
    """Yield a result's values. Raise `UnknownFormatError` if it is of no known sort, or damaged."""
    try:
        start = read_start(path, 16) or b""
        if start.startswith(b"\x93NUMPY"):
            yield "", _array(functools.partial(_file_at, path), os.path.getsize(path))
        elif start.startswith(b"PK\x03\x04"):
            yield from _in_zip(path)
        elif start[5:9] == b"\0\0\0{":
            yield from _in_safetensors(path)
        elif os.path.getsize(path) <= _LARGEST_TEXT:
            yield from _in_text(path)
        else:
            raise ValueError("it is too large")
    except (*_DAMAGE, AttributeError) as error:
        raise UnknownFormatError(f"{path} cannot be compared by value") from error


def digest_of_values(path: str) -> str | None:
    """Return a digest of a small table's or a `torch.save` archive's values; None for any other file."""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError, UnknownFormatError):
        is_table = path.endswith(TABLES) and os.path.getsize(path) <= _LARGEST_TABLE_AT_THE_END
        if not os.path.isfile(path) or not (is_table or b"/data.pkl" in (read_start(path, 300) or b"")):
            return None
        for name, value in values_in(path):
            if isinstance(value, Tensor):
                # The archive has a checksum of each, unless torch was told to spare the time.
                if value.size and not value.checksum:
                    return None
                value = (value.layout, value.size, value.checksum)
            elif isinstance(value, float) and math.isfinite(value) and value.is_integer():
                value = int(value)
            digest.update(ascii((name, value)).encode())
        return digest.hexdigest()
    return None

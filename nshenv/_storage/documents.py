"""Reading JSON from a file or a checkpoint, within limits."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._system import torch_archive
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike
from .._system.text import encodable, printable

MAX_SIZE = 64 * MIB
MAX_DEPTH = 100

CHECKPOINT_KEY = "nshenv_record"
CHECKPOINT_TAG = "nshenv-record:"
"""Starts the one string that holds the record in a checkpoint."""

_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DUMPED_RECORD = re.compile(r'\{\s*"schema_version": ?[0-9]+,\s*"captured_at"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class UnreadableError(NshenvError):
    """The file could not be opened, so nothing is known of its content."""


class NoRecordError(NshenvError):
    """The file is sound, but holds something other than a record."""


def _is_too_deep(text: str) -> bool:
    """Judged from the brackets alone, since parsing a large file takes far more time and memory."""
    data = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for depth in range(MAX_DEPTH + 1):
        if b"[" * (MAX_DEPTH + 1 - depth) in brackets:
            return True
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return False


def parse(data: bytes) -> Any:
    """Takes UTF-8 with or without a BOM, and UTF-16."""
    if len(data) > MAX_SIZE:
        raise NshenvError(f"it is larger than the limit of {MAX_SIZE // MIB} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
        if not text or text.isspace():
            raise NshenvError("it is empty")
        # A look at the start alone refuses most such files without copying all of their text.
        if (len(text) > MIB and _is_too_deep(text[:MIB])) or _is_too_deep(text):
            raise NshenvError(f"it is nested deeper than the limit of {MAX_DEPTH} levels")
        document = json.loads(text)
        return encodable(document) if _SURROGATE_ESCAPE.search(text) else document
    except UnicodeDecodeError:
        raise NshenvError("it is not JSON text in UTF-8 or UTF-16") from None
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON ends early, so the file is truncated" if is_cut else f"it is not JSON: {error.msg}"
        raise NshenvError(f"{cause} (line {error.lineno}, column {error.colno})") from None
    except ValueError:
        raise NshenvError("it holds a number with too many digits") from None
    except MemoryError:
        raise NshenvError("there is not enough memory to read it") from None


def _record_in_checkpoint(path: Path) -> bytes:
    previous = dumped = None
    for value in torch_archive.literals(path):
        if previous == CHECKPOINT_KEY and isinstance(value, str) and value.startswith(CHECKPOINT_TAG):
            return value.removeprefix(CHECKPOINT_TAG).encode(errors="replace")
        if isinstance(value, str) and _DUMPED_RECORD.match(value):
            dumped = value if previous == "environment" else dumped or value
        previous = value
    if dumped is None:
        raise NoRecordError(
            "the checkpoint holds no record as JSON text; EnvironmentDumpCallback adds one during a fit, "
            "and a plain loop can store record.model_dump_json()"
        )
    return dumped.encode(errors="replace")


def is_sharded_checkpoint(path: Path) -> bool:
    return (path / torch_archive.SHARDED_META).is_file()


def read(path: PathLike) -> Any:
    """The JSON in a file, or in a checkpoint. Errors do not name the file: see `naming`."""
    path = Path(path)
    try:
        if is_sharded_checkpoint(path):
            return parse(_record_in_checkpoint(path / torch_archive.SHARDED_META))
        if path.is_dir():
            raise UnreadableError("it is a folder; name a file in it, such as environment.json")
        with open(path, "rb") as file:
            data = file.read(4)
            if data == b"PK\x03\x04":
                return parse(_record_in_checkpoint(path))
            if data.startswith(b"\x80\x02\x8a\x0a"):
                raise NshenvError("it is a checkpoint in torch's legacy format; only zip archives are read")
            chunks = [data]
            while len(chunks) * MIB <= MAX_SIZE + MIB and (chunk := file.read(MIB)):
                chunks.append(chunk)
        return parse(b"".join(chunks))
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from error


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name before the message of any error within."""
    try:
        yield
    except NshenvError as error:
        error.args = (f"{printable(str(path))}: {error}",)
        raise


def format_version(document: dict[str, Any]) -> int | None:
    """Read before the body, whose meaning depends on it."""
    version = document.get("schema_version")
    if version is not None and (type(version) is not int or version < 1):
        raise NshenvError("schema_version: it must be a whole number, 1 or more")
    return version

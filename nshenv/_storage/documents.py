"""Reading JSON, YAML, TOML, other text or a checkpoint into plain data, within limits."""

import contextlib
import functools
import itertools
import json
import math
import os
import select
import stat
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from .._code import archive
from .._regex import regex
from .._system import time_limit, torch_archive
from .._system.errors import NshenvError
from .._system.files import MIB, READ_FLAGS, PathLike, chunks_of, read_bytes
from .._system.text import encodable, printable
from .._system.time_limit import TimeLimitError
from . import checkpoints
from .objects import MAX_DEPTH, TOO_DEEP, as_plain_data

MAX_SIZE = 64 * MIB
_MAX_CONFIG_SIZE = 4 * MIB
"""For YAML and TOML, whose parsers take seconds per MiB."""

STANDARD_INPUT = "-"
PATIENCE = 30.0
"""Seconds after which a file that gives no answer is refused."""
NO_ANSWER = "it gave no answer within the time limit"
_LOOKS_PER_THREAD = 50
_PIPE_MILLISECONDS = 2000
_OPEN_STREAMS = ("/dev/fd/", "/dev/stdin", "/proc/self/fd/")

_T = TypeVar("_T")
_deadline: ContextVar[float] = ContextVar("nshenv_reading_deadline", default=math.inf)

_MOST_ENVIRONMENTS = 64
_RECORD_START = b'{\n "schema_version":'
_PACKAGES_START = b'\n "python_packages": {\n'
_PACKAGES_END = b"\n }"
_PACKAGES_SET_ASIDE = b'"python_packages": "(set aside)"'

_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_ESCAPE = regex(r"\\.")
_SURROGATE_ESCAPE = regex(r"\\u[dD][89a-fA-F]")
_COLOUR = regex(r"\x1b\[[0-9;]*m")
_QUOTING = regex(r"(?m)^(> ?)+")
_FENCED = regex(r"(?ms)^[ \t]*(`{3,}|~{3,})[^\n`]*\n(.*?)^[ \t]*\1")


class UnreadableError(NshenvError):
    """The file could not be opened, so nothing is known of its content."""


class MalformedError(NshenvError):
    """The file is not what its format allows, or is beyond the limits."""


class NoRecordError(NshenvError):
    """The file is sound, but holds something other than a record."""


def _is_too_deep(text: str) -> bool:
    """Judge JSON's depth from its brackets alone, since parsing a large file takes far more time and memory."""
    data = (_ESCAPE.sub("", text) if "\\" in text else text).encode()
    marks = data.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for depth in range(MAX_DEPTH + 1):
        if b"[" * (MAX_DEPTH + 1 - depth) in brackets:
            return True
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return False


def _decoded(data: bytes, language: str, limit: int) -> str:
    """Return a file's text, which may be UTF-8 with or without a BOM, or UTF-16."""
    if len(data) > limit:
        raise MalformedError(f"it is larger than the limit of {limit // MIB} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise MalformedError(f"it is not {language} text in UTF-8 or UTF-16") from None
    if not text or text.isspace():
        raise MalformedError("it is empty")
    return text


def parse(data: bytes) -> Any:
    """Return the value of a JSON file."""
    try:
        text = _decoded(data, "JSON", MAX_SIZE)
        # A look at the start alone refuses most such files without copying all of their text.
        if (len(text) > MIB and _is_too_deep(text[:MIB])) or _is_too_deep(text):
            raise MalformedError(TOO_DEEP)
        document = json.loads(text)
        return encodable(document) if "\\u" in text and _SURROGATE_ESCAPE.search(text) else document
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "the JSON ends early, so the file is truncated" if is_cut else f"it is not JSON: {error.msg}"
        raise MalformedError(f"{cause} (line {error.lineno}, column {error.colno})") from None
    except ValueError:
        raise MalformedError("it holds a number with too many digits") from None
    except MemoryError:
        raise MalformedError("there is not enough memory to read it") from None


class RecordReader:
    """Reads the records that `to_json` wrote, and parses each distinct package only once.

    The packages are three quarters of a record, and the same in nearly all runs of a sweep.
    """

    def __init__(self) -> None:
        self._packages = functools.lru_cache(maxsize=_MOST_ENVIRONMENTS)(self._parse_packages)
        self._package = functools.cache(lambda line: parse(b"{" + line + b"}").items())

    def _parse_packages(self, lines: bytes) -> dict[str, Any]:
        return {name: fields for ((name, fields),) in map(self._package, lines.split(b",\n"))}

    def read(self, path: PathLike) -> dict[str, Any] | None:
        """Return what `read` would, in which records share their equal packages; None for any other file."""
        with contextlib.suppress(OSError, NshenvError, ValueError):
            info = os.stat(path)
            if not stat.S_ISREG(info.st_mode) or info.st_size > MIB:
                return None
            data = read_bytes(path)
            start = data.index(_PACKAGES_START)
            end = data.index(_PACKAGES_END, start)
            if not data.startswith(_RECORD_START):
                return None
            packages = self._packages(data[start + len(_PACKAGES_START) : end])
            record: dict[str, Any] = parse(
                data[:start] + _PACKAGES_SET_ASIDE + data[end + len(_PACKAGES_END) :]
            )
            if record.get("python_packages") == "(set aside)":
                record["python_packages"] = packages
                return record
        return None


def parse_yaml(data: bytes, *, has_bare_exponents: bool = False) -> Any:
    from . import yaml_text  # PyYAML is slow to import, and most commands never need it.

    return yaml_text.parse(_decoded(data, "YAML", _MAX_CONFIG_SIZE), has_bare_exponents)


def parse_toml(data: bytes) -> Any:
    from .._system.toml import loads

    try:
        return as_plain_data(loads(_decoded(data, "TOML", _MAX_CONFIG_SIZE)))
    except ValueError as error:
        raise NshenvError(f"it is not TOML: {error}") from None
    except RecursionError:
        raise NshenvError(TOO_DEEP) from None


_PARSERS = {".yaml": parse_yaml, ".yml": parse_yaml, ".toml": parse_toml}
_ZIP_START = b"PK\x03\x04"
_LEGACY_CHECKPOINT_START = b"\x80\x02\x8a\x0a"


class Checkpoint(dict[str, Any]):
    """The plain data of a checkpoint that has no record as JSON text."""


class Text:
    """A file that is not JSON, and may be what another tool printed, as people paste that into a message."""

    def __init__(self, text: str, error: MalformedError) -> None:
        self.error = error
        """What is wrong with it as JSON."""
        self.whole = _QUOTING.sub("", _COLOUR.sub("", "\n".join(text.splitlines()))).replace("\xa0", " ")
        """The text with plain line ends and spaces, and without colours or the marks of a quotation."""
        blocks = [block for _, block in _FENCED.findall(self.whole)]
        self.content = "\n".join(map(textwrap.dedent, blocks or [self.whole]))
        """Of that, what lies within Markdown fences if there are any, without its indentation."""


def _read_archive(path: Path) -> Any:
    """Return the record in a pack, or the data of a checkpoint."""
    if archive.is_archive(path):
        record = archive.Archive(path).read(archive.RECORD, MAX_SIZE)
        if record is None:
            raise NoRecordError("it holds an attempt's code, and no record; name the record beside it")
        return parse(record)
    text = checkpoints.json_text_in(path)
    if text is not None:
        return parse(text.encode(errors="replace"))
    data = checkpoints.plain_data_in(path)
    return Checkpoint(data if isinstance(data, dict) else {})


def _parsed(data: bytes, suffix: str = "") -> Any:
    try:
        return parse(data)  # `save` and `write_lock` write JSON under any name.
    except MalformedError as error:
        if len(data) > _MAX_CONFIG_SIZE and suffix not in _PARSERS:
            raise
        start = data[:_MAX_CONFIG_SIZE].decode(json.detect_encoding(data), errors="replace")
        text = Text(start, error)
    is_fenced = start.lstrip().startswith("```") and start.count("```") == 2 and len(data) <= _MAX_CONFIG_SIZE
    if is_fenced and "```" not in text.content:
        return _parsed(text.content.encode(), suffix)
    if suffix in _PARSERS:
        return _PARSERS[suffix](data)
    if suffix == ".json" or start.lstrip()[:1] in ("", "{"):
        raise text.error
    return text


def _read_stream(stream: BinaryIO, path: Path | None) -> Any:
    start = stream.read(len(_ZIP_START))
    if start == _ZIP_START and path:
        return _read_archive(path)
    if start == _ZIP_START:
        raise UnreadableError("a checkpoint cannot be read from a pipe; name its file")
    if start == _LEGACY_CHECKPOINT_START:
        raise NshenvError("it is a checkpoint in torch's legacy format; only zip archives are read")
    # Just enough to show that it is too large.
    chunks = itertools.islice(chunks_of(stream), MAX_SIZE // MIB + 1)
    return _parsed(b"".join([start, *chunks]), path.suffix.lower() if path else "")


def _read_file(path: Path, *, waits: bool) -> Any:
    """Return a file's data. Unless it `waits`, a named pipe is refused if nothing is about to come through it."""
    try:
        if checkpoints.is_sharded_checkpoint(path):
            return _read_archive(path / torch_archive.SHARDED_META)
        if path.is_dir():
            raise UnreadableError("it is a folder; name one run, or a file such as environment.json")
        is_pipe = not waits and path.is_fifo()
        with open(os.open(path, READ_FLAGS) if is_pipe else path, "rb") as file:
            waiting = select.poll()
            waiting.register(file, select.POLLIN)
            if is_pipe and not waiting.poll(_PIPE_MILLISECONDS):
                raise UnreadableError("it is a named pipe, and nothing is being written to it")
            os.set_blocking(file.fileno(), True)
            return _read_stream(file, path)
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from error


@contextlib.contextmanager
def reading_by(deadline: float) -> Iterator[None]:
    """Give up, by this deadline, any file that stalls while it is read within a block."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def in_time(look: Callable[[], _T]) -> _T:
    """Return what a look at a file gives, or raise `UnreadableError` if the file stalls."""
    if time_limit.is_supervised():
        return look()
    try:
        return time_limit.within(min(_deadline.get(), time_limit.deadline_in(PATIENCE)), look)
    except TimeLimitError:
        raise UnreadableError(NO_ANSWER) from None


def each_in_time(looks: Sequence[Callable[[], _T]]) -> Iterator[_T | None]:
    """As `in_time` for many files, with None in place of each that stalls. It spares most of the threads."""
    for start in range(0, len(looks), _LOOKS_PER_THREAD):
        deadline = min(_deadline.get(), time_limit.deadline_in(PATIENCE))
        for result in time_limit.each(deadline, looks[start : start + _LOOKS_PER_THREAD]):
            yield None if isinstance(result, TimeLimitError) else result


def read(path: PathLike) -> Any:
    """Return the data in a file, a checkpoint or standard input. Errors do not name the file: see `naming`.

    A file that is neither JSON nor a checkpoint's archive may be YAML or TOML, if its suffix says so.
    """
    if str(path).startswith(_OPEN_STREAMS):
        # What a shell gives for `<(command)`, which may take as long as it likes.
        return _read_file(Path(path), waits=True)
    if str(path) != STANDARD_INPUT:
        return in_time(lambda: _read_file(Path(path), waits=False))
    if sys.stdin is None:
        raise UnreadableError("it is closed")
    return _read_stream(sys.stdin.buffer, None)


@contextlib.contextmanager
def naming(path: PathLike) -> Iterator[None]:
    """Put the file's name before the message of any error within."""
    try:
        yield
    except NshenvError as error:
        error.args = (f"{printable(str(path))}: {error}",)
        raise


def format_version(document: dict[str, Any]) -> int | None:
    """Return a record's or lock's format. It is read before the body, whose meaning depends on it."""
    version = document.get("schema_version")
    if version is not None and (type(version) is not int or version < 1):
        raise NshenvError("schema_version: it must be a whole number, 1 or more")
    return version

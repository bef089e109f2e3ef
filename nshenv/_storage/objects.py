"""Python objects in a pickle or in YAML, as plain data. No class is imported, and no code of one runs."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from .._model.types import duration_text, moment_text
from .._system.errors import NshenvError
from .._system.files import MIB
from .._system.text import encodable

MAX_DEPTH = 100
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_MAX_EXPANDED_SIZE = 256 * MIB
_SIZE_OF_A_VALUE = 16


@dataclass(eq=False)
class Object:
    """What a file says of an object: the name of its class or factory, and what that is to be given."""

    name: str
    arguments: list[Any] = field(default_factory=list)
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


def _simple_value(name: str, arguments: list[Any]) -> Any:
    """Return the JSON form of an object that is made of its arguments alone."""
    module, _, cls = name.rpartition(".")
    if module.startswith("pathlib"):
        return str((PureWindowsPath if "Windows" in cls else PurePosixPath)(*arguments))
    if name == "datetime.datetime":
        # pickle packs it into bytes, and its zone has become an offset in seconds.
        zone = timezone(timedelta(seconds=arguments[1])) if arguments[1:] else None
        return datetime(arguments[0].encode("latin-1"), zone).isoformat()  # type: ignore[arg-type, call-arg]
    if name == "datetime.timedelta":
        return duration_text(timedelta(*arguments))
    if cls == "OrderedDict" and arguments:
        return dict(arguments[0])
    # A set, an enum, pydantic's time zone, and the `_codecs.encode` by which pickles spell bytes.
    return arguments[0] if arguments else None


class _Flattener:
    """Visits each shared value once, and counts it each time, since a small file can stand for a huge tree."""

    def __init__(self) -> None:
        self._done: dict[int, tuple[Any, int]] = {}
        self._size = 0

    def plain(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise NshenvError(TOO_DEEP)
        if id(value) in self._done:
            result, size = self._done[id(value)]
            self._count(size)
            return result
        start = self._size
        self._count(_SIZE_OF_A_VALUE + (len(value) if isinstance(value, str | bytes) else 0))
        self._done[id(value)] = None, 0  # What a value that holds itself finds.
        result = self._converted(value, depth + 1)
        self._done[id(value)] = result, self._size - start
        return result

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > _MAX_EXPANDED_SIZE:
            raise NshenvError(f"its values expand to more than the limit of {_MAX_EXPANDED_SIZE // MIB} MiB")

    def _converted(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict):
            return {encodable(str(key)): self.plain(item, depth) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [self.plain(item, depth) for item in value]
        if isinstance(value, Object):
            return self._object(value, depth)
        if isinstance(value, bytes):
            return value.decode("latin-1")
        if isinstance(value, datetime):
            return moment_text(value)
        # Whatever else YAML and TOML have is a date or a time.
        return encodable(value) if isinstance(value, str | int | float | None) else str(value)

    def _object(self, value: Object, depth: int) -> Any:
        if value.items:
            return self.plain(value.items, depth)
        if isinstance(value.state, dict) and value.name.startswith("omegaconf."):
            return self.plain(value.state.get("_content", value.state.get("_val")), depth)
        if isinstance(value.state, dict):
            # A pydantic model keeps its fields under this key.
            return self.plain(value.state.get("__dict__", value.state), depth)
        try:
            if value.name == "datetime.timezone":
                return timedelta(*value.arguments[0].arguments).total_seconds()
            return _simple_value(value.name, self.plain(value.arguments, depth))
        except (TypeError, ValueError, IndexError, OverflowError, AttributeError):
            return None  # Some other class of that name.


def as_plain_data(value: Any) -> Any:
    """Return a value as JSON's types. An object becomes its fields, or the text that a record has for it."""
    return _Flattener().plain(value, 0)

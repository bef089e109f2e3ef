"""Text that is safe to encode, to print and to sort."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._regex import regex

_SURROGATE = regex("[\ud800-\udfff]")


def _escape_surrogate(match: re.Match[str]) -> str:
    code = ord(match[0])
    # Python carries an undecodable byte b as the surrogate U+DC00 + b.
    return f"\\x{code - 0xDC00:02x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:04x}"


def encodable(value: Any) -> Any:
    """`value` with the bytes that are not UTF-8, in any string or path within, spelled as `\\xff`."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub(_escape_surrogate, value)
    if isinstance(value, list):
        return [encodable(item) for item in value]
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    if isinstance(value, Path) and not str(value).isascii():
        return Path(encodable(str(value)))
    return value


def printable(text: str) -> str:
    """`text` on one line, with control and direction codes spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_text(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def size_text(count: int | None) -> str:
    """Return a number of bytes in the unit that suits it."""
    if count is None:
        return ""
    power = min(max(count.bit_length() - 1, 0) // 10, 5)
    return f"{count / 1024**power:.1f} {' KMGTP'[power]}iB" if 0 < count < 1 << 70 and power else f"{count} B"


def natural_key(text: str) -> list[tuple[int, str]]:
    """A sort key under which `node9` comes before `node10`."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part), part) if index % 2 else (0, part) for index, part in enumerate(parts)]


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    shown = ", ".join(printable(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def as_list(values: str | Iterable[str] | None) -> list[str]:
    """A lone string is one item, not a sequence of letters."""
    return [values] if isinstance(values, str) else list(values or ())


def with_raw_bytes(text: str) -> str:
    """Return the file name or argument that `encodable` has spelled so."""
    return re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), text)

"""Keeps the `repr` of a record to a few lines."""

from typing import Any

from pydantic import BaseModel

_LONGEST_LIST = 120
_FIELDS_SHOWN = 3


class Abridged:
    """Stands for a value in a `repr`: a collection by its size, and a section by its first few fields."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        value = self._value
        if isinstance(value, dict) or (isinstance(value, list) and len(repr(value)) > _LONGEST_LIST):
            return f"<{len(value)} items>"
        if not isinstance(value, BaseModel):
            return repr(value)
        simple = [f"{name}={item!r:.60}" for name, item in vars(value).items() if isinstance(item, str | int)]
        return f"{type(value).__name__}({', '.join([*simple[:_FIELDS_SHOWN], '...'])})"

"""What a field says, beside its type, about how much a difference in it matters."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import GetJsonSchemaHandler


class Kind(str, enum.Enum):
    """The marker that diff, the fingerprint, the lock and the schema all read."""

    PYTHON = "python"
    PACKAGES = "packages"
    PLATFORM = "platform"
    ACCELERATOR = "accelerator"
    CODE = "code"
    NUMERICS = "numerics"
    CONTEXT = "context"
    VOLATILE = "volatile"

    def __str__(self) -> str:
        return self.value

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), "x-kind": self.value}

    @property
    def is_significant(self) -> bool:
        return self not in (Kind.CONTEXT, Kind.VOLATILE)


LOCKED_BY_DEFAULT = (Kind.PYTHON, Kind.PACKAGES, Kind.PLATFORM, Kind.ACCELERATOR)


@dataclass(frozen=True)
class ComparedAs:
    """The part of a field's value that counts in a comparison."""

    convert: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class KeyKinds:
    """The keys of a dict field whose kind is not the field's own."""

    kinds: Mapping[str, Kind]

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), "x-key-kinds": {key: kind.value for key, kind in self.kinds.items()}}


@dataclass(frozen=True)
class ReadBy:
    """Marks the function that fills a field during a capture. It is called with no arguments.

    If it raises, or returns what the field cannot hold, the field stays at its default and the record
    gains a problem that says why.
    """

    reader: Callable[[], Any]


@dataclass(frozen=True)
class ReadFrom:
    """As `ReadBy`, for a section that describes one of several things. The reader is given that thing."""

    reader: Callable[[Any], Any]

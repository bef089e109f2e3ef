"""What a field says beside its type: how much a difference matters, what reads it, and since when."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import GetJsonSchemaHandler

from .._system.errors import NshenvError


class Kind(str, enum.Enum):
    """Marks how much a difference in a field matters. Diff, locks, fingerprints and the schema read it."""

    PYTHON = "python"
    PACKAGES = "packages"
    PLATFORM = "platform"
    ACCELERATOR = "accelerator"
    CODE = "code"
    NUMERICS = "numerics"
    PARAMS = "params"
    INPUTS = "inputs"
    BUILDS = "builds"
    ROUNDING = "rounding"
    CONTEXT = "context"
    VOLATILE = "volatile"

    def __str__(self) -> str:
        return self.value

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), "x-kind": self.value}

    @property
    def is_significant(self) -> bool:
        """Whether a difference of this kind makes a diff true without being asked for."""
        return self not in (Kind.ROUNDING, Kind.CONTEXT, Kind.VOLATILE)


LOCKED_BY_DEFAULT = (Kind.PYTHON, Kind.PACKAGES, Kind.PLATFORM, Kind.ACCELERATOR)
NEVER_LOCKED = (Kind.CONTEXT, Kind.VOLATILE)
OPT_IN = (Kind.PARAMS, Kind.INPUTS, Kind.BUILDS, Kind.ROUNDING)
"""The kinds that the first release lacked. They fail a lock or stop a job only if `include` names them."""


@dataclass(frozen=True)
class Since:
    """Marks the format that brought a field. In an older record or lock, the field is not recorded."""

    format: int

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), "x-since": self.format}


@dataclass(frozen=True)
class ComparedAs:
    """The part of a field's value that counts in a comparison."""

    convert: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class KeyKinds:
    """The keys of a dict field whose kind is not the field's own."""

    kinds: Mapping[str, Kind]
    since: Mapping[str, int] = field(default_factory=dict)
    """The format that brought a key, for those that the field's first format did not record."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {**handler(schema), "x-key-kinds": {key: kind.value for key, kind in self.kinds.items()}}


@dataclass(frozen=True)
class ReadBy:
    """Marks the function that fills a field during a capture. It is called with no arguments.

    If it raises, or returns what the field cannot hold, the field stays at its default and the record
    gains a problem that says why.
    """

    reader: Callable[[], Any]

    def __post_init__(self) -> None:
        if not callable(self.reader):
            raise NshenvError(
                f"ReadBy takes a function, not a {type(self.reader).__name__}: write ReadBy(f), not ReadBy(f())"
            )


@dataclass(frozen=True)
class ReadFrom:
    """As `ReadBy`, for a section that describes one of several things. The reader is given that thing."""

    reader: Callable[[Any], Any]

"""What this layer knows of the record's root, whose model is defined above it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol


class Record(Protocol):
    """The part of `EnvironmentConfig` that says what a record does and does not hold."""

    @property
    def schema_version(self) -> int | None: ...
    @property
    def problems(self) -> Sequence[Any] | None: ...
    @property
    def not_recorded(self) -> Sequence[str] | None: ...
    @property
    def subclass_fields(self) -> Mapping[str, Any] | None: ...
    @property
    def python_packages(self) -> Mapping[str, Any] | None: ...
    def _json_values(self, names: Collection[str]) -> dict[str, Any]: ...

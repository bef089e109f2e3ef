"""A record whose own class is not at hand."""

from collections.abc import Collection
from typing import Any

from pydantic import PrivateAttr

from .._sections.root import EnvironmentConfig

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value in a file's JSON."""


class AnyRecord(EnvironmentConfig):
    """Keeps the fields that a file declares in `subclass_fields` as JSON, so that they compare and show."""

    _kept: dict[Place, Any] = PrivateAttr(default_factory=dict)

    def with_kept_values(self, document: dict[str, Any]) -> dict[str, Any]:
        """Put the kept values back into this record's JSON, or into a part of it, and return that."""
        for (*above, key), value in self._kept.items():
            if not above or above[0] in document:
                parent: Any = document
                for step in above:
                    parent = parent[step]
                parent[key] = value
        return document

    def _json_values(self, names: Collection[str]) -> dict[str, Any]:
        return self.with_kept_values(super()._json_values(names))

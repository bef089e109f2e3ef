"""The result of a comparison."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .._model.markers import Kind
from .._system.text import natural_key

_PACKAGE_VERSION = re.compile(r"(python_packages|conda\.packages)\..+\.version")


def is_package_version(path: str) -> bool:
    return bool(_PACKAGE_VERSION.fullmatch(path))


def release_only(version: Any) -> str | None:
    """X.Y.Z, as nshtrainer keeps it. It leaves out a package whose version it cannot parse."""
    from packaging.version import Version

    try:
        parsed = Version(version or "")
    except ValueError:
        return None
    return f"{parsed.major}.{parsed.minor}.{parsed.micro}"


@dataclass(frozen=True)
class Change:
    """One path whose value is not the same in all records."""

    path: str
    kind: Kind
    values: list[Any]
    """One per record, in order. None means absent, unless the record is listed in `unknown`."""
    unknown: tuple[int, ...] = ()
    """Indexes of the records that say nothing about this path."""
    reason: str | None = None
    """For a locked field that could not be verified, why not."""

    @property
    def action(self) -> str:
        """`added`, `removed`, `upgraded`, `downgraded`, `changed` or `unverifiable`."""
        if self.reason:
            return "unverifiable"
        if len(self.values) != 2:
            return "changed"
        before, after = self.values
        if before is None or after is None:
            return "added" if before is None else "removed"
        return _direction(before, after) if is_package_version(self.path) else "changed"


def _direction(before: str, after: str) -> str:
    from packaging.version import Version

    try:
        old, new = (Version(Version(str(version)).public) for version in (before, after))
    except ValueError:
        return "changed"
    return "changed" if old == new else "upgraded" if old < new else "downgraded"


def in_order(changes: Iterable[Change]) -> list[Change]:
    kinds = list(Kind)
    return sorted(changes, key=lambda change: (kinds.index(change.kind), natural_key(change.path)))


@dataclass(frozen=True, repr=False)
class Diff:
    """False when nothing significant differs. Printing it gives a report."""

    labels: list[str]
    """A name for each record."""
    changes: list[Change]
    """Significant ones first, grouped by kind; then context."""
    not_compared: list[str] = field(default_factory=list)
    """Significant paths that a record failed to read, and whole sections that it left out."""
    noun: str = "records"
    """What the records stand for."""

    @property
    def significant(self) -> list[Change]:
        return [change for change in self.changes if change.kind.is_significant]

    def __bool__(self) -> bool:
        return bool(self.significant)

    def __repr__(self) -> str:
        from .report import as_text

        return as_text(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        changes = [
            {"path": change.path, "kind": change.kind.value, "values": change.values, "action": change.action}
            | ({"unknown": list(change.unknown)} if change.unknown else {})
            | ({"reason": change.reason} if change.reason else {})
            for change in self.changes
        ]
        return {
            "changes": changes,
            "significant": bool(self),
            "labels": self.labels,
            "not_compared": self.not_compared,
        }

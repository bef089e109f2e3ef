"""One difference between records."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from .._model.markers import Kind
from .._regex import regex
from .._system.text import natural_key

_PACKAGE_VERSION = regex(r"(python_packages|conda\.packages)\..+\.version")


def is_package_version(path: str) -> bool:
    """Return whether a dotted path is that of a Python or conda package's version."""
    return bool(_PACKAGE_VERSION.fullmatch(path))


def parsed_version(version: Any) -> Version | None:
    """Return a version without its local part, such as `+cu121`; None if it cannot be parsed."""
    try:
        return Version(Version(str(version)).public)
    except ValueError:
        return None


@dataclass(frozen=True)
class Change:
    """One path whose value is not the same in all records.

    Example:
        for change in nshenv.diff("runs/monday", "runs/friday").significant:
            print(change.kind, change.path, change.values)
    """

    path: str
    kind: Kind
    values: list[Any]
    """One per record, in order. None means absent, unless the record is listed in `unknown`."""
    unknown: tuple[int, ...] = ()
    """Indexes of the records that say nothing about this path."""
    reason: str | None = None
    """For a locked field that could not be verified, why not."""
    is_included: bool = False
    """Whether it counts because `include` names it, whatever its kind."""
    is_unused: bool = False
    """Whether all the runs were watched, and none used what changed. Then it does not count."""

    @property
    def is_significant(self) -> bool:
        """Whether it counts, and so makes the verdict "different"."""
        return self.is_included or (self.kind.is_significant and not self.is_unused)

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
        old = parsed_version(before)
        new = parsed_version(after)
        if not is_package_version(self.path) or old is None or new is None or old == new:
            return "changed"
        return "upgraded" if old < new else "downgraded"

    def to_dict(self) -> dict[str, Any]:
        """Return the change as `--format json` has it."""
        fields = {"path": self.path, "kind": self.kind.value, "values": self.values, "action": self.action}
        optional = {"unknown": list(self.unknown), "unused": self.is_unused, "reason": self.reason}
        return fields | {name: value for name, value in optional.items() if value}


def in_order(changes: Iterable[Change]) -> list[Change]:
    """Return the significant changes first, and within that by kind and path."""

    def rank(change: Change) -> tuple[object, ...]:
        return (
            not change.is_significant,
            not change.is_unused,
            list(Kind).index(change.kind),
            natural_key(change.path),
        )

    return sorted(changes, key=rank)

"""The result of a comparison."""

from dataclasses import dataclass, field
from typing import Any

from . import report
from .change import Change as Change  # Pickles from the first release look for it here.


@dataclass(frozen=True, repr=False)
class Diff:
    """What differs between records. It is false when nothing significant does, and prints as a report."""

    labels: list[str]
    """A name for each record."""
    changes: list[Change]
    """Significant ones first, grouped by kind; then rounding and context."""
    not_compared: list[str] = field(default_factory=list)
    """Significant paths that a record failed to read, left out, or has no field for."""
    noun: str = "records"
    """What the records stand for."""
    _command_changes: tuple[str, ...] = ()
    """How the commands differ, which the headline tells even if that does not count."""
    _repeats: frozenset[str] = frozenset()
    """The paths whose cause another change tells, and which so get no row in a report."""
    _files: tuple[tuple[str, list[str]], ...] = ()
    """The files behind each change of code, by its path."""

    @property
    def significant(self) -> list[Change]:
        """The changes that make the diff true."""
        return [change for change in self.changes if change.is_significant]

    def __bool__(self) -> bool:
        return bool(self.significant)

    def __repr__(self) -> str:
        return report.as_text(self)

    def _repr_html_(self) -> str:
        return report.as_html(self)

    def to_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        return {
            "changes": [as_dict(change) for change in self.changes],
            "significant": bool(self),
            "labels": self.labels,
            "not_compared": self.not_compared,
        }


def as_dict(change: Change) -> dict[str, Any]:
    """Return a change as JSON has it."""
    fields: dict[str, Any] = {
        "path": change.path,
        "kind": change.kind.value,
        "values": change.values,
        "action": change.action,
    }
    if change.unknown:
        fields["unknown"] = list(change.unknown)
    if change.is_unused:
        fields["unused"] = True
    if change.reason:
        fields["reason"] = change.reason
    return fields

"""The digest of what a record knows of the fields that matter."""

import hashlib
import json

from .._system.errors import NshenvError
from .fields import FieldTable
from .knowledge import known_leaves
from .markers import NEVER_LOCKED, OPT_IN, Kind
from .paths import dotted, starts_like
from .record import Record
from .selection import Selection, named_by, require_lockable


def canonical_sha256(value: object) -> str:
    """Return the SHA-256 of JSON with sorted keys, no white space, and everything outside ASCII escaped."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _is_covered(since: int, kind: Kind, version: int) -> bool:
    # A field of format 1 that now has one of the newer kinds was context then.
    return since <= version and kind not in NEVER_LOCKED and (version > 1 or kind not in OPT_IN)


def _require_covered(table: FieldTable, term: str, version: int) -> None:
    """Refuse a term that names only newer fields, whose digest would be the same for every environment."""
    covered = [
        template for template, leaf in table.templates.items() if _is_covered(leaf.since, leaf.kind, version)
    ]
    named = named_by(table, term)
    if not any(starts_like(path, template) for path in named for template in covered):
        hint = f"pass version={table.newest_format}" if named else "the record has no such field"
        raise NshenvError(f"a fingerprint of version {version} covers nothing of {term}; {hint}")


def fingerprint_of(record: Record, table: FieldTable, selection: Selection, version: int) -> str:
    """Return the digest of the selected fields that the record format of this number had."""
    if version not in range(1, table.newest_format + 1):
        raise NshenvError(
            f"version is {version!r}; a fingerprint's version is from 1 to {table.newest_format}"
        )
    require_lockable(table, selection.only)
    for term in selection.only:
        _require_covered(table, term, version)
    values = {
        dotted(leaf.path): leaf.values[0]
        for leaf in known_leaves(record, table)
        if _is_covered(leaf.since, leaf.kind, version) and selection.holds(leaf.path, leaf.kind)
    }
    return canonical_sha256(values)

"""Finding the record in a document, which may be a trainer's whole config."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from .._sections.table import FIELDS
from .._system.errors import NshenvError
from .._system.text import listing, printable
from . import formats
from .checkpoints import DISTINCTIVE_FIELDS, may_hold_record
from .documents import Checkpoint, NoRecordError, parse

LOCK_KIND = "nshenv_lock"

_log = logging.getLogger("nshenv")


def is_lock(document: Any) -> bool:
    """Return whether a document says that it is one of nshenv's locks."""
    return isinstance(document, dict) and document.get("kind") == LOCK_KIND


def looks_like_record(value: dict[str, Any], is_top: bool = False) -> bool:
    distinctive, fields = value.keys() & DISTINCTIVE_FIELDS, value.keys() - {"$schema"}
    if len(distinctive) >= 3 or (distinctive and "schema_version" in fields):
        return True
    if not fields <= FIELDS.top.keys():
        return False
    return len(distinctive) >= 2 or (is_top and len(fields) > 1 and "schema_version" in fields)


def _opened(value: Any) -> Any:
    """Return a value as it is or, if it is a record's JSON text, parsed."""
    if isinstance(value, str) and may_hold_record(value):
        with contextlib.suppress(NshenvError):
            return parse(value.encode())
    return value


def _candidates(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record with its path and a closing dot, the shallowest first."""
    level = [("", document)]
    while level:
        below = []
        for path, value in level:
            if isinstance(value, dict) and looks_like_record(value, is_top=not path):
                yield path, value
            elif isinstance(value, dict):
                items = ((key, _opened(item)) for key, item in value.items())
                below += [(f"{path}{key}.", item) for key, item in items if isinstance(item, dict)]
        level = below


def _rank(fields: dict[str, Any]) -> tuple[bool, bool]:
    # A trainer's config may hold nshtrainer's record, or an empty one, beside ours.
    return bool(fields.get("schema_version")), bool(fields.get("python_version"))


def find_record(document: Any, name: str) -> tuple[str, dict[str, Any]]:
    """Return the path of a document's record and its fields, or raise `NoRecordError`."""
    if is_lock(document):
        raise NoRecordError("it is a lock, not a record; `nshenv check` takes it")
    converted = formats.convert(document)
    if converted:
        return "", converted
    candidates = dict(_candidates(document))
    if isinstance(document, Checkpoint):
        # An `empty()` record among the hyperparameters says nothing of the run.
        candidates = {path: fields for path, fields in candidates.items() if any(fields.values())}
        if not candidates:
            raise NoRecordError(
                "the checkpoint holds no record; EnvironmentDumpCallback adds one during a fit, "
                "and a plain loop can store record.model_dump_json()"
            )
    if not candidates:
        raise NoRecordError("it is well formed, but holds no environment record")
    path, fields = max(candidates.items(), key=lambda item: _rank(item[1]))
    rivals = [
        at[:-1] for at, other in candidates.items() if _rank(other) == _rank(fields) and other != fields
    ]
    if rivals:
        _log.warning(
            "%s holds several records: %s is read, and not %s", name, printable(path[:-1]), listing(rivals)
        )
    return path, fields


def not_a_record_class(cls: object) -> NshenvError:
    """Return the error for a wrong `cls` argument."""
    given = cls.__name__ if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
    return NshenvError(f"cls must be EnvironmentConfig or a subclass of it, not {given}")

"""Finding the record in a document, which may be a trainer's whole config."""

from collections.abc import Iterator
from typing import Any

from .._sections.root import EnvironmentConfig
from . import formats
from .documents import Checkpoint, NoRecordError

LOCK_KIND = "nshenv_lock"

_DISTINCTIVE_FIELDS = frozenset(
    {"captured_at", "python_version", "python_executable", "python_packages", "linux", "hardware", "git"}
)


def is_lock(document: Any) -> bool:
    """Return whether a document says that it is one of nshenv's locks."""
    return isinstance(document, dict) and document.get("kind") == LOCK_KIND


def _looks_like_record(value: dict[str, Any], is_top: bool) -> bool:
    distinctive, fields = value.keys() & _DISTINCTIVE_FIELDS, value.keys() - {"$schema"}
    if len(distinctive) >= 3 or (distinctive and "schema_version" in fields):
        return True
    if not fields <= EnvironmentConfig.model_fields.keys():
        return False
    return len(distinctive) >= 2 or (is_top and len(fields) > 1 and "schema_version" in fields)


def _candidates(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record with its path and a closing dot, the shallowest first."""
    level = [("", document)]
    while level:
        below = []
        for path, value in level:
            if isinstance(value, dict) and _looks_like_record(value, is_top=not path):
                yield path, value
            elif isinstance(value, dict):
                below += [(f"{path}{key}.", item) for key, item in value.items() if isinstance(item, dict)]
        level = below


def find_record(document: Any) -> tuple[str, dict[str, Any]]:
    """Return the path of a document's record and its fields, or raise `NoRecordError`."""
    if is_lock(document):
        raise NoRecordError("it is a lock, not a record; `nshenv check` takes it")
    converted = formats.convert(document)
    if converted:
        return "", converted
    # A trainer's config may hold nshtrainer's record, or an empty one, beside ours.
    found = max(
        _candidates(document),
        key=lambda item: (bool(item[1].get("schema_version")), bool(item[1].get("python_version"))),
        default=None,
    )
    if not isinstance(document, Checkpoint):
        if found is None:
            raise NoRecordError("it is well formed, but holds no environment record")
        return found
    # An `empty()` record among the hyperparameters says nothing of the run.
    if found is None or not any(value is not None for value in found[1].values()):
        raise NoRecordError(
            "the checkpoint holds no record; EnvironmentDumpCallback adds one during a fit, "
            "and a plain loop can store record.model_dump_json()"
        )
    return found

"""A run's record as flat values. It reads plain JSON, since validating a thousand records would take seconds."""

import json
import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from .._model.fields import Field, fields_of
from .._model.markers import NEVER_LOCKED
from .._model.paths import ANY_KEY, FieldPath
from .._sections.root import SCHEMA_VERSION, EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.documents import MAX_SIZE
from .._storage.load import Loader
from .._storage.save import to_json
from .._system.errors import NshenvError
from .._system.files import open_regular

Values = dict[FieldPath, Any]
Document = dict[str, Any]

_NEVER_SHOWN = tuple(kind.value for kind in NEVER_LOCKED)
_LATER_FIELDS = ("params", "inputs", "run", "python_packages.*.build", "python_packages.*.overwritten_by")
# A run that ended early had not come to these, so that it lacks one says nothing.
GATHERED_WHILE_RUNNING = ("inputs", "params", "run")


def _compared(fields: Mapping[str, Field]) -> list[tuple[str, Field, Any]]:
    """Return each field that holds more than context, with the same list for the section that it holds."""
    found = []
    for name, field in fields.items():
        inner = _compared(field.inner) if field.inner else None
        if inner or (inner is None and (field.kind not in NEVER_LOCKED or field.key_kinds)):
            found.append((name, field, inner))
    return found


_COMPARED = _compared(fields_of(EnvironmentConfig))
_PACKAGES = [item for item in _COMPARED if item[0] == "python_packages"]
_THE_REST = [item for item in _COMPARED if item[0] != "python_packages"]


def _plain_document(file: str) -> Document | None:
    """Return a file's JSON if it is plainly a record of ours."""
    try:
        with open_regular(file) as stream:
            is_plain = file.endswith(".json") and os.fstat(stream.fileno()).st_size <= MAX_SIZE
            document = json.loads(stream.read()) if is_plain else None
    except (OSError, NshenvError, ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or "captured_at" not in document:
        return None
    return document if document.get("schema_version") in range(1, SCHEMA_VERSION + 1) else None


def read_document(file: str, loader: Loader) -> Document:
    """Return a record's JSON. Any other file is loaded in full, which converts it or raises the cause."""
    return _plain_document(file) or dict(json.loads(to_json(loader.load(file, AnyRecord))))


def _by_key(collection: Any) -> Any:
    """Return a list as a dict whose keys are its indexes as text, and anything else as it is."""
    return (
        {str(index): item for index, item in enumerate(collection)}
        if isinstance(collection, list)
        else collection
    )


def _collect(section: Document, fields: list[tuple[str, Field, Any]], above: FieldPath, into: Values) -> None:
    for name, field, inner in fields:
        value = section.get(name)
        if value is None:
            continue
        if not field.is_keyed:
            if inner:
                _collect(value, inner, (*above, name), into)
            else:
                into[(*above, name)] = field.convert(value) if field.convert else value
            continue
        for key, item in _by_key(value).items():
            if inner:
                _collect(item, inner, (*above, name, key), into)
            elif item is not None and field.key_kinds.get(key, field.kind) not in NEVER_LOCKED:
                into[(*above, name, key)] = item


def _collect_custom(value: Any, steps: list[str], path: FieldPath, into: Values) -> None:
    if not steps:
        if value is not None:
            into[path] = value
    elif isinstance(value, dict | list):
        items = _by_key(value)
        for key in items if steps[0] == ANY_KEY else items.keys() & {steps[0]}:
            _collect_custom(items[key], steps[1:], (*path, key), into)


def package_values(document: Document) -> Values:
    """Return the values of a record's packages that are more than context."""
    values: Values = {}
    _collect(document, _PACKAGES, (), values)
    return values


def other_values(document: Document) -> Values:
    """Return a record's other values that are more than context, a subclass's own among them."""
    values: Values = {}
    _collect(document, _THE_REST, (), values)
    for path, declared in (document.get("subclass_fields") or {}).items():
        if declared.get("kind") not in _NEVER_SHOWN:
            _collect_custom(document, declared.get("alias") or path.split("."), (), values)
    return values


def unknown_in(document: Document) -> tuple[str, ...]:
    """Return the patterns of the paths that a record did not look at, could not read, or has no field for."""
    failed = [problem["field"] for problem in document.get("problems") or () if problem.get("field")]
    later = _LATER_FIELDS if document["schema_version"] == 1 else ()
    return tuple(map(str, (*(document.get("not_recorded") or ()), *failed, *later)))


def value_at(value: Any, path: str) -> Any:
    """Return what JSON holds at a dotted path, whose keys may have dots of their own; None if nothing."""
    table = _by_key(value)
    if not isinstance(table, dict):
        return None
    if path in table:
        return table[path]
    cuts = (index for index, character in enumerate(path) if character == "." and path[:index] in table)
    found = (value_at(table[path[:index]], path[index + 1 :]) for index in cuts)
    return next((item for item in found if item is not None), None)


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def outcome_of(document: Document) -> dict[str, Any]:
    """Return a run's status, start, duration in seconds, commit, exit code and error."""
    run = {} if "run" in unknown_in(document) else document.get("run") or {}
    started = run.get("started_at") or document.get("captured_at")
    ended, code = run.get("ended_at"), run.get("exit_code")
    if code is None:
        status = "unfinished" if run else "recorded"
    elif code < 0:
        status = "killed"
    else:
        status = "failed" if code else "ok"
    duration = (_moment(ended) - _moment(started)).total_seconds() if started and ended else None
    return {
        "status": status,
        "start": _moment(started).isoformat(timespec="seconds") if started else None,
        "duration": None if duration is None else round(duration, 3),
        "commit": (document.get("git") or {}).get("commit_hash"),
        "exit_code": code,
        "error": run.get("error"),
    }

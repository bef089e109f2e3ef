"""Loading and saving a record as a model."""

import json
import logging
import os
from collections.abc import Iterable
from typing import Any, TypeVar, overload

from pydantic import ValidationError

from .._model.document import Document, to_json
from .._model.fields import declared_in
from .._model.paths import FieldPath, dotted, starts_like
from .._sections.boundary import to_document
from .._sections.root import EnvironmentConfig
from .._sections.subclass import by_alias
from .._sections.table import FIELDS, with_own_fields_renamed
from .._system.errors import NshenvError
from .._system.files import PathLike, write_atomically
from .._system.text import listing, printable
from . import documents, formats
from .finding import file_of
from .search import find_record, not_a_record_class

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value in a file's JSON."""

_MISTAKES_NAMED = 3
_NO_SUCH_FIELD = "the record has no such field"

_log = logging.getLogger("nshenv")
_Record = TypeVar("_Record", bound=EnvironmentConfig)


def _steps(place: Place) -> FieldPath:
    return tuple(map(str, place))


def _without(value: Any, place: Place) -> tuple[Any, Any]:
    """Return a copy of JSON without what lies at a place, and what lay there. YAML may share its values."""
    rest = value.copy()
    if len(place) == 1:
        return rest, rest.pop(place[0])
    rest[place[0]], removed = _without(value[place[0]], place[1:])
    return rest, removed


def _as_template(place: Place) -> str:
    """Return a dropped field's path with `*` for the keys above it: it is dropped from every package alike."""
    *above, name = _steps(place)
    for template in FIELDS.ours:
        if len(template) > len(above) and starts_like(tuple(above), template):
            return dotted((*template[: len(above)], name))
    return dotted(_steps(place))


def _refusal(mistakes: list[str]) -> NshenvError:
    more = f" (and {len(mistakes) - _MISTAKES_NAMED} more)" if len(mistakes) > _MISTAKES_NAMED else ""
    return NshenvError(printable("; ".join(mistake[:300] for mistake in mistakes[:_MISTAKES_NAMED]) + more))


def _validate_known(
    fields: dict[str, Any], cls: type[_Record], prefix: str, strict: bool
) -> tuple[_Record, dict[Place, Any]]:
    """Return the record, and the values for which the class has no field. Other mistakes are raised."""
    try:
        if strict:
            return cls.model_validate_json(json.dumps(fields, default=str), strict=True), {}
        return cls.model_validate(fields), {}
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False)
    mistakes = [item for item in errors if item["type"] != "extra_forbidden"]
    if mistakes:
        raise _refusal([f"{prefix}{dotted(_steps(item['loc']))}: {item['msg']}" for item in mistakes])
    extra = {}
    for item in errors:
        try:
            fields, extra[item["loc"]] = _without(fields, item["loc"])
        except (KeyError, TypeError):
            # It lies in a union, whose choice pydantic names as a step.
            raise _refusal([f"{prefix}{dotted(_steps(item['loc']))}: {_NO_SUCH_FIELD}"]) from None
    return _validate_known(fields, cls, prefix, strict)[0], extra


def _declared_among(fields: dict[str, Any], places: Iterable[Place]) -> dict[Place, str]:
    """Return those of the places that hold a field which the record declares, each with that field's path."""
    declared = declared_in(fields)
    found = {}
    for place in places:
        steps = _steps(place)
        for template, field in declared.items():
            if len(place) <= len(template) and (
                starts_like(steps, template) or starts_like(steps, field.alias)
            ):
                found[place] = dotted(template[: len(place)])
    return found


def _missing_values(fields: dict[str, Any]) -> set[str]:
    """Return the top fields that a record declares and lacks. A config that types it as the base class saves it so."""
    missing = set()
    for template, field in declared_in(fields).items():
        if template[0] not in FIELDS.top and fields.keys().isdisjoint((template[0], *field.alias[:1])):
            missing.add(template[0])
    return missing


def _validate(
    prefix: str, fields: dict[str, Any], name: str, cls: type[_Record], *, strict: bool, keeps_declared: bool
) -> tuple[_Record, dict[Place, Any]]:
    """Return a file's record, and with `keeps_declared` the values of a subclass that `cls` has no field for."""
    is_newer = (documents.format_version(fields) or 0) > FIELDS.format
    fields = with_own_fields_renamed(fields)
    record, extra = _validate_known(by_alias(cls, fields), cls, prefix, strict)
    declared = _declared_among(fields, extra)
    # Format 1 did not declare a subclass's fields, which lie at the top.
    mistakes = [place for place in extra if place not in declared and (strict or len(place) > 1)]
    if mistakes and not is_newer:
        raise _refusal([f"{prefix}{dotted(_steps(place))}: {_NO_SUCH_FIELD}" for place in mistakes])
    kept = {place: extra.pop(place) for place in declared if keeps_declared}
    if extra:
        origin = "a newer nshenv" if is_newer else "a subclass, or by mistake"
        paths = listing(prefix + dotted(_steps(place)) for place in extra)
        _log.warning("%s has fields written by %s, which are left out: %s", name, origin, paths)
    elif is_newer:
        _log.warning("%s has format %s, which is newer than this nshenv", name, record.schema_version)
    if formats.is_nshtrainers(fields):
        record = cls.model_validate(formats.upgraded(record.model_dump(mode="json")))
    # So that saving this record again does not turn what it lost into "absent".
    dropped = [place for place in extra if place[0] not in cls.model_computed_fields]
    lost = {declared.get(place) or _as_template(place) for place in dropped} | _missing_values(fields)
    if lost:
        record = record.model_copy(update={"not_recorded": sorted({*(record.not_recorded or ()), *lost})})
    return record, kept


def validated_document(
    prefix: str, fields: dict[str, Any], name: str, cls: type[EnvironmentConfig] | None, strict: bool
) -> Document:
    """Return a file's record as plain data, once pydantic has checked it. Without `cls`, it keeps what it declares.

    Args:
        prefix: The record's path within the file, with a closing dot.
        strict: Refuse what the schema does, such as `"2"` for a number or an undeclared field.
    """
    record, kept = _validate(
        prefix, fields, name, cls or EnvironmentConfig, strict=strict, keeps_declared=cls is None
    )
    document = to_document(record)
    for (*above, key), value in kept.items():
        parent: Any = document
        for step in above:
            parent = parent[step]
        parent[key] = value
    return document


def to_record(document: Document, cls: type[_Record]) -> _Record:
    """Return the model of a sound document. The fields of a subclass that `cls` lacks are left out."""
    return _validate_known(by_alias(cls, document), cls, "", strict=False)[0]


def _from_data(data: Any, name: str, cls: type[_Record]) -> _Record:
    return _validate(*find_record(data, name), name, cls, strict=False, keeps_declared=False)[0]


def from_text(text: str, name: str, cls: type[_Record]) -> _Record:
    """Return the record in JSON text. Errors call it `name`."""
    with documents.naming(name):
        return _from_data(documents.parse(text.encode()), name, cls)


@overload
def load(path: PathLike) -> EnvironmentConfig: ...
@overload
def load(path: PathLike, *, cls: type[_Record]) -> _Record: ...
def load(path: PathLike, *, cls: type[EnvironmentConfig] = EnvironmentConfig) -> EnvironmentConfig:
    """Read a record from its own file, a config in JSON, YAML or TOML, a checkpoint or another tool's file.

    Pass a subclass as `cls` to keep its fields. Raises `NshenvError`, naming the file, field and cause.
    """
    if not isinstance(path, str | os.PathLike):
        raise NshenvError(
            f"load takes a path, not a {type(path).__name__}; see EnvironmentConfig.model_validate"
        )
    if not (isinstance(cls, type) and issubclass(cls, EnvironmentConfig)):
        raise not_a_record_class(cls)
    file = file_of(path)
    with documents.naming(file):
        return _from_data(formats.read(file), printable(file), cls)


def save(record: EnvironmentConfig, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a record as JSON. The file appears whole or not at all, and its folder is created."""
    if not isinstance(record, EnvironmentConfig):
        raise NshenvError(f"save takes an EnvironmentConfig and then a path, not a {type(record).__name__}")
    try:
        record = type(record).model_validate(record)  # This checks a draft, and passes any other record.
    except ValidationError as error:
        first = error.errors()[0]
        raise NshenvError(f"cannot save the draft: {dotted(_steps(first['loc']))}: {first['msg']}") from error
    write_atomically(path, to_json(to_document(record, is_for_file=True)).encode(), overwrite=overwrite)

"""Loading and saving a record as a model."""

import json
import logging
import os
from typing import Any, TypeVar, overload

from pydantic import ValidationError

from .._model.document import Document, to_json, value_at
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


def _refusal(prefix: str, reasons: dict[Place, str]) -> NshenvError:
    mistakes = [f"{prefix}{dotted(_steps(place))}: {reason}"[:300] for place, reason in reasons.items()]
    more = f" (and {len(mistakes) - _MISTAKES_NAMED} more)" if len(mistakes) > _MISTAKES_NAMED else ""
    return NshenvError(printable("; ".join(mistakes[:_MISTAKES_NAMED]) + more))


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
    mistakes = {item["loc"]: item["msg"] for item in errors if item["type"] != "extra_forbidden"}
    if mistakes:
        raise _refusal(prefix, mistakes)
    extra = {}
    for item in errors:
        try:
            fields, extra[item["loc"]] = _without(fields, item["loc"])
        except (KeyError, TypeError):
            # It lies in a union, whose choice pydantic names as a step.
            raise _refusal(prefix, {item["loc"]: _NO_SUCH_FIELD}) from None
    return _validate_known(fields, cls, prefix, strict)[0], extra


def _validate(
    prefix: str,
    fields: dict[str, Any],
    name: str,
    cls: type[_Record],
    strict: bool = False,
    keeps_declared: bool = False,
) -> tuple[_Record, dict[Place, Any]]:
    """Return a file's record, and with `keeps_declared` the values of a subclass that `cls` has no field for."""
    is_newer = (documents.format_version(fields) or 0) > FIELDS.format
    fields = with_own_fields_renamed(fields)
    record, extra = _validate_known(by_alias(cls, fields), cls, prefix, strict)
    declared: dict[Place, str] = {}
    lost = set()
    for template, field in declared_in(fields).items():
        for place in extra:
            fits = starts_like(_steps(place), template) or starts_like(_steps(place), field.alias)
            if fits and len(place) <= len(template):
                declared[place] = dotted(template[: len(place)])
        # A config that types the record as the base class saves the declaration without the values.
        if template[0] not in FIELDS.top and fields.keys().isdisjoint((template[0], *field.alias[:1])):
            lost.add(template[0])
    # Format 1 did not declare a subclass's fields, which lie at the top.
    mistakes = [place for place in extra if place not in declared and (strict or len(place) > 1)]
    if mistakes and not is_newer:
        raise _refusal(prefix, dict.fromkeys(mistakes, _NO_SUCH_FIELD))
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
    lost |= {declared.get(place) or _as_template(place) for place in dropped}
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
        prefix, fields, name, cls or EnvironmentConfig, strict, keeps_declared=cls is None
    )
    document = to_document(record)
    for (*above, key), value in kept.items():
        value_at(document, *map(str, above))[key] = value
    return document


def to_record(document: Document, cls: type[_Record]) -> _Record:
    """Return the model of a sound document. The fields of a subclass that `cls` lacks are left out."""
    return _validate_known(by_alias(cls, document), cls, "", strict=False)[0]


def from_text(text: str, name: str, cls: type[_Record]) -> _Record:
    """Return the record in JSON text. Errors call it `name`."""
    with documents.naming(name):
        return _validate(*find_record(documents.parse(text.encode()), name), name, cls)[0]


@overload
def load(path: PathLike) -> EnvironmentConfig: ...
@overload
def load(path: PathLike, *, cls: type[_Record]) -> _Record: ...
def load(path: PathLike, *, cls: type[EnvironmentConfig] = EnvironmentConfig) -> EnvironmentConfig:
    """Read a record from its own file, a config in JSON, YAML or TOML, a checkpoint or another tool's file.

    Pass a subclass as `cls` to keep its fields. Raises `NshenvError`, naming the file, field and cause.

    Example:
        record = nshenv.load("runs/monday/environment.json")
    """
    if not isinstance(path, str | os.PathLike):
        raise NshenvError(
            f"load takes a path, not a {type(path).__name__}; see EnvironmentConfig.model_validate"
        )
    if not (isinstance(cls, type) and issubclass(cls, EnvironmentConfig)):
        raise not_a_record_class(cls)
    file = file_of(path)
    name = printable(file)
    with documents.naming(name):
        return _validate(*find_record(formats.read(file), name), name, cls)[0]


def save(record: EnvironmentConfig, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a record as JSON. The file appears whole or not at all, and its folder is created.

    Example:
        nshenv.save(nshenv.EnvironmentConfig.from_current_environment(), "environment.json")
    """
    if not isinstance(record, EnvironmentConfig):
        raise NshenvError(f"save takes an EnvironmentConfig and then a path, not a {type(record).__name__}")
    try:
        record = type(record).model_validate(record)  # This checks a draft, and passes any other record.
    except ValidationError as error:
        raise _refusal(
            "cannot save the draft: ", {item["loc"]: item["msg"] for item in error.errors()}
        ) from error
    write_atomically(path, to_json(to_document(record, is_for_file=True)).encode(), overwrite=overwrite)

"""Validating the record in a document."""

import json
import logging
import os
from collections.abc import Iterable
from typing import Any, TypeVar, overload

from pydantic import ValidationError

from .._model.annotations import hidden_fields
from .._model.custom import declared_templates
from .._model.fields import templates_of
from .._model.paths import FieldPath, dotted, starts_like
from .._sections.packages import EnvironmentPackageConfig
from .._sections.root import SCHEMA_VERSION, EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import listing, printable
from . import documents, formats
from .any_record import AnyRecord, Place
from .search import find_record

_MOST_SHARED_PACKAGES = 20_000
_FAULTS_NAMED = 3
_OFTEN_ALIKE = ("python_packages", "python_path", "conda", "git", "torch")
"""The large fields in which the nodes of one job, or the runs of one sweep, seldom differ."""
_LATER_NAMES = ("params", "inputs", "run")
_NO_SUCH_FIELD = "the record has no such field"
_PACKAGES = EnvironmentConfig.model_fields["python_packages"].annotation

_log = logging.getLogger("nshenv")
_Record = TypeVar("_Record", bound=EnvironmentConfig)


def require_record_class(cls: object) -> None:
    """Raise unless a `cls` argument is `EnvironmentConfig` or a subclass."""
    if not (isinstance(cls, type) and issubclass(cls, EnvironmentConfig)):
        given = cls.__name__ if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise NshenvError(f"cls must be EnvironmentConfig or a subclass of it, not {given}")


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
    for template in templates_of(EnvironmentConfig):
        if len(template) > len(above) and starts_like(tuple(above), template):
            return dotted((*template[: len(above)], name))
    return dotted(_steps(place))


def _refusal(faults: list[str]) -> NshenvError:
    more = f" (and {len(faults) - _FAULTS_NAMED} more)" if len(faults) > _FAULTS_NAMED else ""
    return NshenvError(printable("; ".join(fault[:300] for fault in faults[:_FAULTS_NAMED]) + more))


class Loader:
    """Loads records. Those from one loader share their equal parts, which saves most of the work."""

    def __init__(self, *, strict: bool = False) -> None:
        """`strict` refuses what the schema does, such as `"2"` for a number or an undeclared field."""
        self._strict = strict
        self._packages: dict[tuple[str, str, str], tuple[Any, EnvironmentPackageConfig]] = {}
        self._last: dict[str, tuple[Any, Any]] = {}
        """The JSON and the value of each of `_OFTEN_ALIKE` in the last record."""

    def _shared(self, name: str, fields: Any) -> Any:
        """Return a package's model, which is an earlier one if that had the same fields."""
        if not isinstance(fields, dict):
            return fields
        key = (name, str(fields.get("version")), str(fields.get("path")))
        seen = self._packages.get(key)
        if seen and seen[0] == fields:
            return seen[1]
        try:
            package = EnvironmentPackageConfig.model_validate(fields)
        except ValidationError:
            return fields  # The record's validation reports it, with its whole path.
        if len(self._packages) < _MOST_SHARED_PACKAGES:
            self._packages[key] = fields, package
        return package

    def _validate(self, fields: dict[str, Any], cls: type[_Record]) -> _Record:
        if self._strict:
            return cls.model_validate_json(json.dumps(fields, default=str), strict=True)
        return cls.model_validate(fields)

    def _validate_known(
        self, fields: dict[str, Any], cls: type[_Record], prefix: str
    ) -> tuple[_Record, dict[Place, Any]]:
        """Return the record, and the values for which the class has no field. Other faults are raised."""
        try:
            return self._validate(fields, cls), {}
        except ValidationError as error:
            errors = error.errors(include_url=False, include_input=False)
        faults = [item for item in errors if item["type"] != "extra_forbidden"]
        if faults:
            raise _refusal([f"{prefix}{dotted(_steps(item['loc']))}: {item['msg']}" for item in faults])
        unknown = {}
        for item in errors:
            try:
                fields, unknown[item["loc"]] = _without(fields, item["loc"])
            except (KeyError, TypeError):
                # It lies in a union, whose choice pydantic names as a step.
                raise _refusal([f"{prefix}{dotted(_steps(item['loc']))}: {_NO_SUCH_FIELD}"]) from None
        return self._validate_known(fields, cls, prefix)[0], unknown

    def _validate_sharing(
        self, fields: dict[str, Any], cls: type[_Record], prefix: str
    ) -> tuple[_Record, dict[Place, Any]]:
        """As `_validate_known`, with what earlier records had too taken from them. A subclass sees every field."""
        may_share = cls is AnyRecord and not self._strict
        last = self._last if may_share else {}
        alike = {name: value for name, (raw, value) in last.items() if fields.get(name) == raw}
        rest = {name: value for name, value in fields.items() if name not in alike}
        packages = rest.get("python_packages")
        has_our_packages = cls.model_fields["python_packages"].annotation == _PACKAGES
        if not self._strict and isinstance(packages, dict) and has_our_packages:
            rest["python_packages"] = {key: self._shared(key, item) for key, item in packages.items()}
        record, unknown = self._validate_known(rest, cls, prefix)
        record = record.model_copy(update=alike) if alike else record
        if may_share and not unknown:
            self._last = {name: (fields.get(name), getattr(record, name)) for name in _OFTEN_ALIKE}
        return record, unknown

    def from_document(self, document: Any, name: str, cls: type[_Record]) -> _Record:
        """Return the record in a file's data. `name` is what warnings call the file."""
        prefix, fields = find_record(document, name)
        is_newer = (documents.format_version(fields) or 0) > SCHEMA_VERSION
        theirs = _subclass_values_under_our_names(fields, cls)
        ours = {key: value for key, value in fields.items() if key not in theirs} if theirs else fields
        record, unknown = self._validate_sharing(ours, cls, prefix)
        unknown |= {(key,): fields[key] for key in theirs}
        declared = _declared_among(record, unknown)
        undeclared = [place for place in unknown if place not in declared]
        # The first release did not declare a subclass's fields, which lie at the top.
        mistakes = [place for place in undeclared if not is_newer and (self._strict or len(place) > 1)]
        if mistakes:
            raise _refusal([f"{prefix}{dotted(_steps(place))}: {_NO_SUCH_FIELD}" for place in mistakes])
        if isinstance(record, AnyRecord):
            record._kept = {place: unknown.pop(place) for place in declared}
        if unknown:
            origin = "a newer nshenv" if is_newer else "a subclass, or by mistake"
            paths = listing(prefix + dotted(_steps(place)) for place in unknown)
            _log.warning("%s has fields written by %s, which are left out: %s", name, origin, paths)
        elif is_newer:
            _log.warning("%s has format %s, which is newer than this nshenv", name, record.schema_version)
        record = formats.upgraded(record)
        # So that saving this record again does not turn what it lost into "absent".
        dropped = [place for place in unknown if place[0] not in cls.model_computed_fields]
        lost = {declared.get(place) or _as_template(place) for place in dropped}
        lost |= _missing_values(record, fields)
        if lost:
            record = record.model_copy(update={"not_recorded": sorted({*(record.not_recorded or ()), *lost})})
        return record

    def load(self, path: PathLike, cls: type[_Record]) -> _Record:
        """Return the record in a file. An error names the file."""
        with documents.naming(path):
            return self.from_document(formats.read(path), printable(str(path)), cls)


def _subclass_values_under_our_names(fields: dict[str, Any], cls: type[EnvironmentConfig]) -> list[str]:
    """Return the keys, such as `params`, under which a file has a subclass's own field and `cls` expects ours."""
    not_recorded = fields.get("not_recorded")
    return [
        name
        for name in _LATER_NAMES
        if fields.get(name) is not None
        and name not in hidden_fields(cls)
        and (fields.get("schema_version") == 1 or (isinstance(not_recorded, list) and name in not_recorded))
    ]


def _declared_among(record: EnvironmentConfig, places: Iterable[Place]) -> dict[Place, str]:
    """Return those of the places that hold a field which the record declares, each with that field's path."""
    declared, found = declared_templates(record), {}
    for place in places:
        for template, leaf in declared.items():
            if len(place) <= len(template) and any(
                starts_like(_steps(place), t) for t in (template, leaf.alias)
            ):
                found[place] = dotted(template[: len(place)])
    return found


def _missing_values(record: EnvironmentConfig, fields: dict[str, Any]) -> set[str]:
    """Return the top fields that the record declares and its file lacks.

    A config that types a subclass's record as the base class saves it so.
    """
    return {
        template[0]
        for template, leaf in declared_templates(record).items()
        if template[0] not in EnvironmentConfig.model_fields
        and fields.keys().isdisjoint((template[0], *leaf.alias[:1]))
    }


def from_text(text: str, name: str, cls: type[_Record]) -> _Record:
    """Return the record in JSON text. Errors call it `name`."""
    with documents.naming(name):
        return Loader().from_document(documents.parse(text.encode()), name, cls)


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
    require_record_class(cls)
    return Loader().load(path, cls)

"""Finding the record in a document, and validating it."""

import json
import logging
import os
from collections.abc import Iterator
from typing import Any, TypeVar, overload

from pydantic import ValidationError

from .._sections.packages import EnvironmentPackageConfig
from .._sections.root import SCHEMA_VERSION, EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import listing, printable
from . import documents, formats
from .documents import NoRecordError

LOCK_KIND = "nshenv_lock"

_log = logging.getLogger("nshenv")
_Record = TypeVar("_Record", bound=EnvironmentConfig)
_TELLING_FIELDS = frozenset(
    {"captured_at", "python_version", "python_executable", "python_packages", "linux", "hardware", "git"}
)


def is_lock(document: Any) -> bool:
    return isinstance(document, dict) and document.get("kind") == LOCK_KIND


def _looks_like_record(value: dict[str, Any], is_top: bool) -> bool:
    telling, fields = value.keys() & _TELLING_FIELDS, value.keys() - {"$schema"}
    if len(telling) >= 3 or (telling and "schema_version" in fields):
        return True
    has_own_fields_only = fields <= EnvironmentConfig.model_fields.keys()
    return has_own_fields_only and (
        len(telling) >= 2 or (is_top and len(fields) > 1 and "schema_version" in fields)
    )


def _candidates(document: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its path, the shallowest first."""
    level = [("", document)]
    while level:
        below = []
        for path, value in level:
            if isinstance(value, dict) and _looks_like_record(value, is_top=not path):
                yield path, value
            elif isinstance(value, dict):
                below += [(f"{path}{key}.", item) for key, item in value.items() if isinstance(item, dict)]
        level = below


def _find_record(document: Any) -> tuple[str, dict[str, Any]]:
    if is_lock(document):
        raise NoRecordError("it is a lock, not a record; `nshenv check` takes it")
    if converted := formats.convert(document):
        return "", converted
    # A trainer's config may hold nshtrainer's record, or an empty one, beside ours.
    found = max(
        _candidates(document),
        key=lambda item: (bool(item[1].get("schema_version")), bool(item[1].get("python_version"))),
        default=None,
    )
    if found is None:
        raise NoRecordError("it is JSON, but holds no environment record")
    return found


class Loader:
    """Loads records. Those from one loader share their equal packages, which saves most of the work."""

    def __init__(self, *, strict: bool = False) -> None:
        """`strict` refuses what the schema does: a field of a subclass, or `"2"` for a number."""
        self._strict = strict
        self._packages: dict[tuple[str, str, str], tuple[Any, EnvironmentPackageConfig]] = {}

    def _shared(self, name: str, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        key = (name, str(fields.get("version")), str(fields.get("path")))
        if (seen := self._packages.get(key)) and seen[0] == fields:
            return seen[1]
        try:
            package = EnvironmentPackageConfig.model_validate(fields)
        except ValidationError:
            return fields  # The record's validation reports it, with its whole path.
        if len(self._packages) < 20_000:
            self._packages[key] = fields, package
        return package

    def _validate(self, fields: dict[str, Any], cls: type[_Record]) -> _Record:
        if self._strict:
            return cls.model_validate_json(json.dumps(fields, default=str), strict=True)
        return cls.model_validate(fields)

    def from_document(self, document: Any, name: str, cls: type[_Record]) -> _Record:
        prefix, fields = _find_record(document)
        is_newer = (documents.format_version(fields) or 0) > SCHEMA_VERSION
        fields = {key: value for key, value in fields.items() if key != "$schema"}
        if not self._strict and isinstance(packages := fields.get("python_packages"), dict):
            fields["python_packages"] = {key: self._shared(key, value) for key, value in packages.items()}
        try:
            record = self._validate(fields, cls)
        except ValidationError as error:
            self._drop_unknown_fields(fields, error, name, prefix, is_newer)
            record = self._validate(fields, cls)
        else:
            if is_newer:
                _log.warning(
                    "%s has format %s, which is newer than this nshenv", name, fields["schema_version"]
                )
        return formats.upgraded(record)

    def _drop_unknown_fields(
        self, fields: dict[str, Any], error: ValidationError, name: str, prefix: str, is_newer: bool
    ) -> None:
        """Those of a newer format, or at the top, where a subclass has its own. Other faults are raised."""
        unknown, faults = [], []
        for item in error.errors(include_url=False, include_input=False):
            place = item["loc"]
            path = prefix + ".".join(map(str, place))
            if item["type"] != "extra_forbidden":
                faults.append(f"{path}: {item['msg']}")
            elif is_newer or (len(place) == 1 and not self._strict):
                parent: Any = fields
                for key in place[:-1]:
                    parent = parent[key]
                del parent[place[-1]]
                unknown.append(path)
            else:
                faults.append(f"{path}: the record has no such field")
        if faults:
            more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
            raise NshenvError(printable("; ".join(fault[:300] for fault in faults[:3]) + more)) from None
        origin = "a newer nshenv" if is_newer else "a subclass, or by mistake"
        _log.warning("%s has fields written by %s, which are left out: %s", name, origin, listing(unknown))

    def load(self, path: PathLike, cls: type[_Record]) -> _Record:
        with documents.naming(path):
            return self.from_document(documents.read(path), printable(str(path)), cls)


def from_text(text: str, name: str) -> EnvironmentConfig:
    with documents.naming(name):
        return Loader().from_document(documents.parse(text.encode()), name, EnvironmentConfig)


@overload
def load(path: PathLike) -> EnvironmentConfig: ...
@overload
def load(path: PathLike, *, cls: type[_Record]) -> _Record: ...
def load(path: PathLike, *, cls: type[EnvironmentConfig] = EnvironmentConfig) -> EnvironmentConfig:
    """Read a record from its own file, a trainer's config, a checkpoint or another tool's file.

    Pass a subclass as `cls` to keep its fields. Raises `NshenvError`, naming the file, field and cause.
    """
    if not isinstance(path, str | os.PathLike):
        raise NshenvError(
            f"load takes a path, not a {type(path).__name__}; see EnvironmentConfig.model_validate"
        )
    return Loader().load(path, cls)

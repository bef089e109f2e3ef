"""Writing a record."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from .._model.annotations import hidden_fields, is_ours
from .._model.custom import declaration_of, held_templates, unsavable_fields
from .._model.dumped import sort_sets
from .._model.fields import Field, custom_templates_of, fields_of
from .._model.paths import dotted
from .._sections.root import SCHEMA_VERSION, EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import PathLike, write_atomically
from .._system.text import encodable
from .any_record import AnyRecord


def _indented(value: Any) -> str:
    return json.dumps(value, indent=1).replace("\n", "\n ")


def _line_per_package(packages: dict[str, dict[str, Any]]) -> str:
    lines = []
    for name, fields in packages.items():
        present = {field: value for field, value in fields.items() if value is not None}
        lines.append(f"  {json.dumps(name)}: {json.dumps(present, separators=(',', ':'))}")
    return "{\n" + ",\n".join(lines) + "\n }"


def _drop_later_fields(fields: dict[str, Any], model: Mapping[str, Field], record_format: int) -> None:
    """Remove the nulls of fields that a record's format did not have, so that it stays a file of that format."""
    for name, field in model.items():
        value = fields.get(name)
        if value is None and field.since > record_format:
            fields.pop(name, None)
        elif value and field.inner:
            items = value.values() if isinstance(value, dict) else value
            for section in items if field.is_keyed else [value]:
                _drop_later_fields(section, field.inner, record_format)


def _settle_custom_fields(record: EnvironmentConfig, fields: dict[str, Any]) -> None:
    """Make the JSON of a user's fields say no more and no less than the record knows of them."""
    sort_sets(record, fields)
    # A subclass may give every field an alias, these two included.
    problems, declared = (fields_of(type(record))[name].alias[0] for name in ("problems", "subclass_fields"))
    named = {problem.field for problem in record.problems or ()}
    for path, message in unsavable_fields(record).items():
        if path not in named:
            fields[problems] = [*(fields[problems] or ()), {"field": path, "message": message}]
    held = held_templates(record)
    entries = {dotted(template): declaration_of(template, leaf) for template, leaf in held.items()}
    fields[declared] = {**entries, **(fields[declared] or {})} or None
    for template, leaf in custom_templates_of(type(record)).items():
        # What the record never held is left out: a reader without the class would take it for a mistake.
        is_held = template[0] in EnvironmentConfig.model_fields or any(
            path[0] == template[0] for path in held
        )
        if not is_held:
            fields.pop(leaf.alias[0], None)


def to_document(record: EnvironmentConfig) -> dict[str, Any]:
    fields: dict[str, Any]
    try:
        fields = encodable(record.model_dump(mode="json", by_alias=True))
    except ValueError:
        # pydantic cannot write a key that holds a byte which is not UTF-8.
        mended = type(record).model_validate(encodable(record.model_dump(by_alias=True)))
        fields = mended.model_dump(mode="json", by_alias=True)
    if not is_ours(type(record)):
        _settle_custom_fields(record, fields)
    if record.schema_version and record.schema_version < SCHEMA_VERSION:
        ours = {
            name: field
            for name, field in fields_of(EnvironmentConfig).items()
            if name not in hidden_fields(type(record))
        }
        _drop_later_fields(fields, ours, record.schema_version)
    return record.with_kept_values(fields) if isinstance(record, AnyRecord) else fields


def to_json(record: EnvironmentConfig) -> str:
    """Return JSON in ASCII, with a line per package and no nulls in it, so that it is small and suits grep."""
    fields = to_document(record)
    lines = []
    for name, value in fields.items():
        text = _line_per_package(value) if name == "python_packages" and value else _indented(value)
        lines.append(f" {json.dumps(name)}: {text}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def save(record: EnvironmentConfig, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a record as JSON. The file appears whole or not at all, and its folder is created."""
    if not isinstance(record, EnvironmentConfig):
        raise NshenvError(f"save takes an EnvironmentConfig and then a path, not a {type(record).__name__}")
    try:
        record = type(record).model_validate(record)  # This checks a draft, and passes any other record.
    except ValidationError as error:
        fault = error.errors()[0]
        raise NshenvError(
            f"cannot save the draft: {'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        ) from error
    write_atomically(path, to_json(record).encode(), overwrite=overwrite)

"""A user's own fields.

A record declares them in `custom_fields`, and they are compared as JSON. So they compare alike whether or
not the user's class is at hand.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from .fields import Field, FieldTable, custom_templates_of
from .markers import Kind
from .paths import ANY_KEY, FieldPath, dotted
from .record import Record


def kind_named(name: object) -> Kind:
    """Return the kind that a file names. One that only a later release knows is taken as significant."""
    return next((kind for kind in Kind if kind.value == name), Kind.INPUTS)


def declaration_of(template: FieldPath, leaf: Field) -> dict[str, Any]:
    """Return a field's entry in `custom_fields`."""
    alias = None if leaf.alias == template else list(leaf.alias)
    return {"kind": leaf.kind.value, "alias": alias, "is_set": leaf.is_set}


def declared_templates(record: Record) -> dict[FieldPath, Field]:
    """Return the fields that a record declares."""
    templates = {}
    for text, entry in (record.custom_fields or {}).items():
        template = tuple(text.split("."))
        alias = tuple(entry.alias or template)
        templates[template] = Field(kind_named(entry.kind), is_set=bool(entry.is_set), alias=alias)
    return templates


def table_of(model: type[BaseModel], records: Iterable[Record] = ()) -> FieldTable:
    """Return the fields of a model and of some records.

    A class that is at hand decides a field's kind. Among records that disagree, a significant kind wins.
    """
    declared: dict[FieldPath, Field] = {}
    of_classes: dict[FieldPath, Field] = {}
    for record in records:
        for template, leaf in declared_templates(record).items():
            if template not in declared or leaf.kind.is_significant:
                declared[template] = leaf
        of_classes |= custom_templates_of(type(record))
    return FieldTable(model, declared | of_classes)


def _found_at(value: Any, template: FieldPath, alias: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each path that fits a template in a JSON value, with what it holds."""
    if not template:
        yield (), value
        return
    if template[0] == ANY_KEY:
        items = enumerate(value) if isinstance(value, list) else _as_dict(value).items()
        below = [(str(key), item) for key, item in items]
    else:
        keys = [key for key in (template[0], *alias[:1]) if key in _as_dict(value)]
        below = [(template[0], value[key]) for key in keys[:1]]
    for step, item in below:
        for path, found in _found_at(item, template[1:], alias[1:]):
            yield (step, *path), found


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def json_values(record: Record, templates: Mapping[FieldPath, Field]) -> dict[FieldPath, tuple[Field, Any]]:
    """Return a record's values at these templates, nulls left out, each with its field."""
    document = record._json_values({template[0] for template in templates}) if templates else {}
    declared, values = declared_templates(record), dict[FieldPath, tuple[Field, Any]]()
    for template, leaf in templates.items():
        stored = declared.get(template, leaf)
        for path, value in _found_at(document, template, stored.alias):
            if stored.is_set and isinstance(value, list):
                value = sorted(value, key=lambda item: json.dumps(item, sort_keys=True))
            if value is not None:
                values.setdefault(path, (leaf, leaf.convert(value) if leaf.convert else value))
    return values


def holds(record: Record, template: FieldPath) -> bool:
    """Return whether a record has a user's field at all, so that a null there means absent."""
    if record.schema_version is None and template in custom_templates_of(type(record)):
        return True  # It was made by hand, of a class that has the field.
    leaf = declared_templates(record).get(template)
    if leaf is None:
        return False
    # A config that types the record as the base class drops the values, and keeps the declaration.
    return not record._json_values({template[0]}).keys().isdisjoint((template[0], *leaf.alias[:1]))


def undeclared_values(record: Any) -> dict[str, dict[str, Any]]:
    """Return the entries that `custom_fields` lacks, for a user's fields that were given a value."""
    model: type[BaseModel] = type(record)
    declared, fields = record.custom_fields or {}, model.model_fields

    def is_given(name: str) -> bool:
        value = getattr(record, name)
        # By `repr`, since `!=` gives no single answer for an array.
        return value is not None and repr(value) != repr(fields[name].default)

    return {
        dotted(template): declaration_of(template, leaf)
        for template, leaf in custom_templates_of(model).items()
        if dotted(template) not in declared and is_given(template[0])
    }

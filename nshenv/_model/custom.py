"""A user's own fields.

A record declares them in `subclass_fields`, and they are compared as JSON. So they compare alike whether or
not the user's class is at hand.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from . import dumped
from .annotations import is_ours, our_base
from .fields import Field, FieldTable, custom_templates_of
from .markers import NEVER_LOCKED, Kind
from .paths import ANY_KEY, FieldPath
from .record import Record

EMPTY_ITEM = "(null)"
"""The value of a key that is there with nothing in it, which is not the same as no such key."""


def kind_named(name: object) -> Kind:
    """Return the kind that a file names. One that only a later release knows is taken as significant."""
    return next((kind for kind in Kind if kind.value == name), Kind.INPUTS)


def declaration_of(template: FieldPath, leaf: Field) -> dict[str, Any]:
    """Return a field's entry in `subclass_fields`."""
    alias = None if leaf.alias == template else list(leaf.alias)
    return {"kind": leaf.kind.value, "alias": alias, "is_set": leaf.is_set}


def declared_templates(record: Record) -> dict[FieldPath, Field]:
    """Return the fields that a record declares."""
    templates = {}
    for text, entry in (record.subclass_fields or {}).items():
        template = tuple(text.split("."))
        alias = tuple(entry.alias or template)
        templates[template] = Field(kind_named(entry.kind), is_set=bool(entry.is_set), alias=alias)
    return templates


def table_of(model: type[BaseModel], records: Iterable[Record] = ()) -> FieldTable:
    """Return the fields of a model and of some records.

    Where the records or their classes disagree on a field's kind, the last that is not mere context wins.
    """
    merged: dict[FieldPath, Field] = {}
    for record in records:
        for template, leaf in (
            *declared_templates(record).items(),
            *custom_templates_of(type(record)).items(),
        ):
            if template not in merged or leaf.kind not in NEVER_LOCKED:
                merged[template] = leaf
    return FieldTable(model, merged)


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
        is_empty = item is None or (template[1:] and all(part is None for part in _as_dict(item).values()))
        if template[0] == ANY_KEY and is_empty and ANY_KEY not in template[1:]:
            yield (step, *template[1:]), EMPTY_ITEM
            continue
        for path, found in _found_at(item, template[1:], alias[1:]):
            yield (step, *path), found


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _document_for(record: Record, templates: Mapping[FieldPath, Field]) -> dict[str, Any]:
    """Return the JSON of the top fields under which these templates lie."""
    return record._json_values({template[0] for template in templates}) if templates else {}


def json_values(record: Record, templates: Mapping[FieldPath, Field]) -> dict[FieldPath, tuple[Field, Any]]:
    """Return a record's values at these templates, nulls left out, each with its field."""
    document = _document_for(record, templates)
    declared, values = declared_templates(record), dict[FieldPath, tuple[Field, Any]]()
    for template, leaf in templates.items():
        stored = declared.get(template, leaf)
        for path, value in _found_at(document, template, stored.alias):
            if stored.is_set and isinstance(value, list):
                value = sorted(value, key=dumped.spelling)
            if value is not None:
                values.setdefault(path, (leaf, leaf.convert(value) if leaf.convert else value))
    return values


def _predates_declarations(record: Record, leaf: Field) -> bool:
    """Return whether a field of the record's own class counts although the record does not declare it.

    It does in a record that was made by hand, and in one of the first release if that compared such a field.
    """
    was_compared = leaf.since == 1 or leaf.kind in NEVER_LOCKED
    return record.schema_version is None or (record.schema_version == 1 and was_compared)


def with_values(record: Record, templates: Mapping[FieldPath, Field]) -> set[FieldPath]:
    """Return those of the templates at which a record has a value."""
    document = _document_for(record, templates)
    return {
        template
        for template, leaf in templates.items()
        if any(
            value is not None and value is not EMPTY_ITEM
            for _, value in _found_at(document, template, leaf.alias)
        )
    }


def is_at_default(record: Any, name: str) -> bool:
    """Return whether a top field holds its default. By `repr`, since `==` has no single answer for an array."""
    default = (
        type(record).model_fields[name].get_default(call_default_factory=True, validated_data=vars(record))
    )
    return repr(getattr(record, name)) == repr(default)


def held_templates(record: Record) -> dict[FieldPath, Field]:
    """Return the user's fields that a record has at all, so that a null there means absent."""
    declared, of_class = declared_templates(record), custom_templates_of(type(record))
    if not declared and not of_class:
        return {}
    # A config that types the record as the base class drops the values, and keeps the declaration.
    keys = _document_for(record, declared).keys()
    held = {path: leaf for path, leaf in declared.items() if not keys.isdisjoint((path[0], *leaf.alias[:1]))}
    declared_tops, filled = {template[0] for template in declared}, with_values(record, of_class)
    for template, leaf in of_class.items():
        is_set_by_hand = (
            template in filled if template[0] in declared_tops else not is_at_default(record, template[0])
        )
        if is_set_by_hand or _predates_declarations(record, leaf):
            held.setdefault(template, leaf)
    return held


def _marked_top_fields(model: type[BaseModel]) -> set[str]:
    """Return the top fields under which a class adds one with a kind that is more than context."""
    templates = custom_templates_of(model).items()
    return {path[0] for path, leaf in templates if leaf.since > 1 and leaf.kind not in NEVER_LOCKED}


def class_that_captures(record: Record) -> Any:
    """Return the class with which to capture this environment, to compare it with a record.

    A subclass that marks no field may be older than `cls=`, and unable to capture without arguments.
    """
    model: Any = type(record)
    return model if _marked_top_fields(model) else our_base(model)


def unsavable_fields(record: Any) -> dict[str, str]:
    """Return each of a user's compared fields that JSON does not hold whole, with the reason."""
    model: type[BaseModel] = type(record)
    if is_ours(model):
        return {}
    names = _marked_top_fields(model)
    losses = {
        name: dumped.loss_in(getattr(record, name), value)
        for name, value in record._json_values(names).items()
    }
    return {name: loss for name, loss in losses.items() if loss}

"""The boundary between the models that users hold and the documents that nshenv works on."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from .._model.document import Document, found_at, spelling
from .._model.fields import Field, declaration_of, values_at
from .._model.paths import FieldPath, dotted
from .._system.text import encodable
from .._system.time_limit import deadline_in, within
from .subclass import custom_templates_of, is_ours, marked_top_fields, our_base
from .table import FIELDS

_MISSING = object()

_TIME_TO_DUMP = 600


def _beside_json(value: Any, dumped: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a value and each part of it with its JSON, as far as the two have the same outline."""
    yield value, dumped
    if isinstance(value, BaseModel) and isinstance(dumped, dict):
        for name, field in type(value).model_fields.items():
            if not field.exclude:
                as_json = dumped.get(name, dumped.get(field.serialization_alias, _MISSING))
                yield from _beside_json(getattr(value, name), as_json)
    elif isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        for pair in zip(value.values(), dumped.values(), strict=True):
            yield from _beside_json(*pair)
    elif isinstance(value, list | tuple) and isinstance(dumped, list) and len(value) == len(dumped):
        for pair in zip(value, dumped, strict=True):
            yield from _beside_json(*pair)


def _loss_in(value: Any, dumped: Any) -> str | None:
    """Return what of a value its JSON does not hold, or None if it holds all."""
    for part, as_json in _beside_json(value, dumped):
        if as_json is _MISSING:
            return "only the fields of the declared class are saved, and it holds a subclass with more"
        if isinstance(part, float) and not math.isfinite(part) and not isinstance(as_json, str):
            return f"it holds {part}, which JSON cannot; store that as text"
        if isinstance(part, Secret | SecretStr | SecretBytes):
            return "it holds a secret, which is saved as a mask"
    return None


def _dump(record: BaseModel, *, use_aliases: bool, is_for_file: bool = False) -> Document:
    """Return a record's JSON. Unless it is for a file, what JSON cannot hold stands as its `repr`."""

    def dump(section: BaseModel) -> Any:
        if is_for_file:
            return section.model_dump(mode="json", by_alias=use_aliases)
        serializer = type(section).__pydantic_serializer__
        return serializer.to_python(section, mode="json", by_alias=use_aliases, fallback=repr, warnings=False)

    def dump_any_keys() -> Document:
        try:
            return dict(encodable(dump(record)))
        except ValueError:
            # pydantic cannot write a key that holds a byte which is not UTF-8.
            return dict(dump(type(record).model_validate(encodable(record.model_dump(by_alias=True)))))

    # In the main thread, pydantic would turn what a job's signal handler raises into a `ValueError` of its own.
    return within(deadline_in(_TIME_TO_DUMP), dump_any_keys)


def unsavable_fields(record: BaseModel) -> dict[str, str]:
    """Return each of a user's compared fields that JSON does not hold whole, with the reason."""
    names = marked_top_fields(type(record))
    dumped = _dump(record, use_aliases=False) if names else {}
    losses = {name: _loss_in(getattr(record, name), dumped[name]) for name in sorted(names)}
    return {name: loss for name, loss in losses.items() if loss}


def _is_at_default(record: BaseModel, name: str) -> bool:
    """Return whether a top field holds its default. By `repr`, since `==` has no single answer for an array."""
    field = type(record).model_fields[name]
    default = field.get_default(call_default_factory=True, validated_data=vars(record))
    return repr(getattr(record, name)) == repr(default)


def _was_recorded(record: Any, document: Document, template: FieldPath, field: Field) -> bool:
    """Return whether a record holds a field of its class at all, so that a null there means absent."""
    declared = record.subclass_fields or {}
    if dotted(template) in declared:
        return True
    # Hand-built and format 1 records do not list their custom fields. Format 1 had no kinds for them.
    was_compared = field.since == 1 or not field.kind.is_significant
    if record.schema_version is None or (record.schema_version == 1 and was_compared):
        return True
    # The class has gained the field since the record was captured, but someone may have set it.
    if any(path.partition(".")[0] == template[0] for path in declared):
        return bool(values_at(document, template, field))
    return not _is_at_default(record, template[0])


def _with_declarations(record: Any, document: Document) -> Document:
    """Return the JSON of a subclass's record, saying no more and no less than the record knows of its fields."""
    model: Any = type(record)
    for part, as_json in _beside_json(record, document):
        # The order of a set differs from one process to the next.
        if isinstance(part, set | frozenset) and isinstance(as_json, list):
            as_json.sort(key=spelling)
    # A subclass may give every field an alias, these two included.
    problems_key, declared_key = (
        name if name in document else model.model_fields[name].serialization_alias
        for name in ("problems", "subclass_fields")
    )
    named = {problem.field for problem in record.problems or ()}
    for path, message in unsavable_fields(record).items():
        if path not in named:
            document[problems_key] = [*(document[problems_key] or ()), {"field": path, "message": message}]
    declared = dict(document[declared_key] or {})
    for template, field in custom_templates_of(model).items():
        is_news = field.kind.is_significant or dotted(template) not in declared
        if is_news and _was_recorded(record, document, template, field):
            declared[dotted(template)] = declaration_of(template, field)
    document[declared_key] = declared or None
    # What the record never held is left out: a reader without the class would take it for a mistake.
    held = {path.partition(".")[0] for path in declared}
    for template, field in custom_templates_of(model).items():
        if template[0] not in held and template[0] not in FIELDS.top:
            document.pop(field.alias[0], None)
    return document


def to_document(record: Any, *, is_for_file: bool = False) -> Document:
    """Return a record as plain data, with its class's own fields declared."""
    model = type(record)
    # A file has every alias. Our own fields are found by their names.
    renames_ours = any(model.model_fields[name].serialization_alias for name in FIELDS.top)
    document = _dump(record, use_aliases=is_for_file or not renames_ours, is_for_file=is_for_file)
    if not is_ours(model):
        document = _with_declarations(record, document)
    # A record stays a file of its own format, without the nulls of the fields that came later.
    for path, field in FIELDS.nested.items():
        if field.since > (record.schema_version or FIELDS.format):
            for _, section in found_at(document, path[:-1]):
                if section.get(path[-1]) is None:
                    section.pop(path[-1], None)
    return document


def class_that_captures(record: Any) -> Any:
    """Return the class with which to capture this environment, to compare it with a record.

    A subclass that marks no field may be unable to capture without arguments.
    """
    model = type(record)
    return model if marked_top_fields(model) else our_base(model)

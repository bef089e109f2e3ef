"""What a user's subclass adds to our sections: its fields, its readers, and its mistakes."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from .._model.fields import FIRST_FORMAT_WITH_SUBCLASS_FIELDS, Field, Fields, templates_of
from .._model.markers import Kind, ReadBy
from .._model.paths import FieldPath
from .._model.types import classes_in, outline_of, sole_option, without_none
from .._system.errors import NshenvError
from .table import SECTIONS

_log = logging.getLogger("nshenv")


def is_ours(cls: type) -> bool:
    """Return whether nshenv defines a class, as against a user."""
    return cls.__module__.startswith("nshenv._sections.")


def is_section(cls: type) -> bool:
    """Return whether a class derives from `Section`."""
    return issubclass(cls, BaseModel) and any(map(is_ours, cls.__mro__))


def our_base(model: type) -> Any:
    """Return the nearest of nshenv's own models that a section is or derives from."""
    return next(cls for cls in model.__mro__ if is_ours(cls))


def our_fields(model: type) -> Fields:
    """Return the fields that a section has from nshenv."""
    return SECTIONS.get(our_base(model).__name__, {})


def by_alias(model: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values that are keyed by field name under the keys that the model's validation expects."""
    if is_ours(model):
        return dict(values)
    aliases = {name: field.validation_alias for name, field in model.model_fields.items()}
    usable = {name: alias for name, alias in aliases.items() if isinstance(alias, str)}
    return {usable.get(name, name): value for name, value in values.items()}


def _metadata_of(field: FieldInfo) -> list[Any]:
    """Return a field's markers, also those in `Annotated[T, ...] | None`, where pydantic does not look."""
    inner = getattr(sole_option(field.annotation), "__metadata__", ())
    return [*inner, *field.metadata]


@functools.cache
def _markers_of(model: type[BaseModel]) -> dict[str, dict[type, Any]]:
    """Return each field's markers by their type. A field that a subclass declares again keeps the old ones."""
    if not is_ours(model):
        model.model_rebuild(raise_errors=False)  # Its annotations may name classes that came after it.
    markers: dict[str, dict[type, Any]] = {name: {} for name in model.model_fields}
    for cls in reversed(model.__mro__):
        for name, field in getattr(cls, "__pydantic_fields__", {}).items():
            markers.get(name, {}).update({type(item): item for item in _metadata_of(field)})
    return markers


def _field_of(
    model: type[BaseModel], name: str, outer_kind: Kind | None, enclosing: tuple[type, ...]
) -> Field:
    """Return one field of a section. `outer_kind` is the kind of the user's field that holds the section."""
    info = model.model_fields[name]
    own_kind = _markers_of(model)[name].get(Kind)
    ours = our_fields(model).get(name)
    section, collection = outline_of(info.annotation)
    inner = None
    # A section that holds itself has no end of paths, so there it is one value.
    if section and is_section(section) and section not in enclosing:
        inner = _fields_of(section, outer_kind if ours else own_kind or outer_kind, enclosing)
    alias = (info.serialization_alias or name,)
    kind = own_kind or outer_kind or Kind.CONTEXT
    if ours:
        # The commit of a data set's checkout is `inputs` if the user says so, not `code`.
        kind = outer_kind if outer_kind and kind.is_significant else kind
        return replace(ours, kind=kind, inner=inner, alias=alias)
    has_paths = (
        collection in (dict, list) if inner is not None else collection is dict and own_kind is not None
    )
    # Format 1 had no kinds for a user's fields, but looked into any section, and found the kinds of our own.
    since = 1 if inner is not None and own_kind is None else FIRST_FORMAT_WITH_SUBCLASS_FIELDS
    keyed_by = collection if has_paths else None
    return Field(kind, since, inner=inner, collection=keyed_by, is_set=collection is set, alias=alias)


def _fields_of(model: Any, outer_kind: Kind | None = None, enclosing: tuple[type, ...] = ()) -> Fields:
    """Return a section's fields, without those that are never saved."""
    names = [name for name in _markers_of(model) if not model.model_fields[name].exclude]
    return {name: _field_of(model, name, outer_kind, (*enclosing, model)) for name in names}


@functools.cache
def custom_templates_of(model: type[BaseModel]) -> dict[FieldPath, Field]:
    """Return the paths that a subclass adds, or gives another kind."""
    if is_ours(model):
        return {}
    ours = templates_of(our_fields(model))
    return {
        template: field
        for template, field in templates_of(_fields_of(model)).items()
        if template not in ours or ours[template].kind is not field.kind
    }


def marked_top_fields(model: type[BaseModel]) -> set[str]:
    """Return the top fields under which a subclass adds one with a kind that is more than context."""
    templates = custom_templates_of(model).items()
    return {path[0] for path, field in templates if field.since > 1 and field.kind.is_significant}


@functools.cache
def users_readers(model: Any) -> dict[str, Callable[[], Any]]:
    """Return the reader of each field that a subclass adds or reads in its own way.

    A section of the user's own reads itself. One of ours in a user's field does not: it stands for something
    else, such as a second checkout.
    """
    ours = _markers_of(our_base(model))
    readers = {}
    for name, markers in _markers_of(model).items():
        section, collection = outline_of(model.model_fields[name].annotation)
        if ReadBy in markers:
            if markers[ReadBy] != ours.get(name, {}).get(ReadBy):
                readers[name] = markers[ReadBy].reader
        elif name not in ours and section and not collection and section is not model and is_section(section):
            is_users_own = not our_fields(section)
            if is_users_own and users_readers(section):
                readers[name] = section.from_current_environment  # type: ignore[attr-defined]
    return readers


def _is_marked(field: FieldInfo) -> bool:
    return any(isinstance(item, Kind | ReadBy) for item in _metadata_of(field))


def _clashes(field: FieldInfo, ours: FieldInfo, since: int) -> bool:
    """Return whether a field that is declared again no longer holds what a record must have there."""
    new = outline_of(field.annotation)
    old = outline_of(ours.annotation)
    if old.item and new.item and is_section(old.item) and is_section(new.item):
        return new.collection is not old.collection or not issubclass(new.item, old.item)
    if _is_marked(field):
        return bool(without_none(field.annotation) != without_none(ours.annotation))
    # Without a marker, a field with the name of one that came later is meant as the user's own.
    return since > 1


def _mistake_in(model: type[BaseModel], name: str) -> str | None:
    """Return what is wrong with a field, to follow its name."""
    field = model.model_fields[name]
    metadata = _metadata_of(field)
    if any(item is ReadBy or item is Kind for item in metadata):
        return "has an incomplete marker: write ReadBy(function), or a kind such as Kind.INPUTS"
    if field.is_required() and any(isinstance(item, ReadBy) for item in metadata):
        return "needs a default, such as None, for when its reader fails"
    ours = our_fields(model).get(name)
    if ours and _clashes(field, our_base(model).model_fields[name], ours.since):
        return f"is already a field of the record; choose another name, such as own_{name}"
    for cls in classes_in(field.annotation):
        if (
            issubclass(cls, BaseModel)
            and not is_section(cls)
            and any(map(_is_marked, cls.model_fields.values()))
        ):
            return f"holds {cls.__name__}, whose markers count only if it derives from nshenv.Section"
    return None


def require_sound_fields(model: type[BaseModel]) -> None:
    """Raise for a mistake that would leave a field unread or uncompared, long before a job depends on it."""
    for name, field in model.model_fields.items():
        mistake = _mistake_in(model, name)
        if mistake:
            raise NshenvError(f"{model.__name__}.{name} {mistake}")
        for item in _metadata_of(field):
            # Text is a legal annotation, and so no error.
            if type(item) is str and item in list(Kind):
                _log.warning(
                    "%s.%s has no kind: write Kind.%s, not %r", model.__name__, name, item.upper(), item
                )

"""What a model's annotations say about each of its fields."""

import copy
import functools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from .markers import Kind, ReadBy, Since

_UNIONS = (typing.Union, types.UnionType)


@dataclass(frozen=True)
class Holding:
    """The outline of a field's type, with `None` left out."""

    model: type[BaseModel] | None
    """The model that the value is or, in a collection, that each item is; None if it is anything else."""
    collection: type | None = None
    """`dict`, `list` or `set`, whichever the collection is most like."""


def _sole_option(annotation: Any) -> Any:
    """Return the `T` of `T | None`; None for a union of more types, and for what is no union."""
    if typing.get_origin(annotation) not in _UNIONS:
        return None
    options = [option for option in typing.get_args(annotation) if option is not type(None)]
    return options[0] if len(options) == 1 else None


def without_none(annotation: Any) -> Any:
    """Return the `T` of `T | None` or `Annotated[T, ...]`; None for a union of more types."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return without_none(typing.get_args(annotation)[0])
    return without_none(_sole_option(annotation)) if origin in _UNIONS else annotation


def _is_class(annotation: Any) -> bool:
    # Python 3.10 takes `list[int]` for a class too.
    return isinstance(annotation, type) and typing.get_origin(annotation) is None


def _as_model(annotation: Any) -> type[BaseModel] | None:
    return annotation if _is_class(annotation) and issubclass(annotation, BaseModel) else None


def holding_of(annotation: Any) -> Holding:
    """Return the outline of a type."""
    annotation = without_none(annotation)
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    item = _as_model(without_none(arguments[-1])) if arguments else None
    if origin in (dict, Mapping):
        return Holding(item, dict)
    if origin in (list, Sequence):
        return Holding(item, list)
    if origin in (set, frozenset, Set):
        return Holding(None, set)
    return Holding(_as_model(annotation))


def is_ours(cls: type) -> bool:
    """Return whether nshenv defines a class, as against a user."""
    return cls.__module__.startswith("nshenv.")


def our_base(model: type[BaseModel]) -> type[BaseModel]:
    """Return the nearest of nshenv's own models that a model is or derives from."""
    return next(cls for cls in model.__mro__ if is_ours(cls))


@functools.cache
def markers_of(model: type[BaseModel]) -> dict[str, dict[type, Any]]:
    """Return each field's markers by their type. A field that a subclass declares again keeps the old ones."""
    if not is_ours(model):
        model.model_rebuild(raise_errors=False)  # Its annotations may name classes that came after it.
    markers: dict[str, dict[type, Any]] = {name: {} for name in model.model_fields}
    for cls in reversed(model.__mro__):
        for name, field in getattr(cls, "__pydantic_fields__", {}).items():
            markers.get(name, {}).update({type(item): item for item in metadata_of(field)})
    return markers | {name: {} for name in hidden_fields(model)}


@functools.cache
def hidden_fields(model: type[BaseModel]) -> frozenset[str]:
    """Return those of our later fields, such as `params`, whose names a user's subclass has for its own.

    Such a class may be older than ours. Its field stays the user's, and ours is not recorded.
    """
    if is_ours(model):
        return frozenset()
    hidden = set()
    for name, ours in our_base(model).model_fields.items():
        field = model.model_fields[name]
        is_later = any(isinstance(item, Since) for item in metadata_of(ours))
        section, our_section = holding_of(field.annotation).model, holding_of(ours.annotation).model
        extends_ours = section and our_section and issubclass(section, our_section)
        if is_later and not is_marked(field) and not extends_ours:
            hidden.add(name)
    return frozenset(hidden)


def our_value(record: Any, name: str) -> Any:
    """Return one of our fields of a record; None if its class has taken that name."""
    model: Any = type(record)
    return None if name in hidden_fields(model) else getattr(record, name)


def metadata_of(field: Any) -> list[Any]:
    """Return a field's markers, also those in `Annotated[T, ...] | None`, where pydantic does not look."""
    inner = getattr(_sole_option(field.annotation), "__metadata__", ())
    return [*inner, *field.metadata]


def is_marked(field: Any) -> bool:
    """Return whether a field has a kind or a reader."""
    return any(isinstance(item, Kind | ReadBy) for item in metadata_of(field))


@functools.cache
def fields_read_by_user(model: type[BaseModel]) -> frozenset[str]:
    """Return the fields that a user's subclass adds, or gives a reader of its own."""
    ours = markers_of(our_base(model))
    return frozenset(
        name
        for name, markers in markers_of(model).items()
        if name not in ours or name in hidden_fields(model) or markers.get(ReadBy) != ours[name].get(ReadBy)
    )


def classes_in(annotation: Any) -> Iterator[type]:
    """Yield every class that a type mentions, at any depth."""
    if _is_class(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def by_alias(model: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return values that are keyed by field name under the keys that the model's validation expects."""
    if is_ours(model):
        return dict(values)
    aliases = {name: field.validation_alias for name, field in model.model_fields.items()}
    usable = {name: alias for name, alias in aliases.items() if isinstance(alias, str)}
    return {usable.get(name, name): value for name, value in values.items()}


def narrowed_to(model: type[BaseModel] | None, value: Any) -> Any:
    """Return a section, or a collection of sections, as plain data with only the fields that `model` has."""
    if model is None:
        return copy.copy(value)
    if isinstance(value, BaseModel):
        fields = model.model_fields.items()
        return {
            name: narrowed_to(holding_of(info.annotation).model, getattr(value, name, None))
            for name, info in fields
        }
    if isinstance(value, dict):
        return {key: narrowed_to(model, item) for key, item in value.items()}
    return None if value is None else [narrowed_to(model, item) for item in value]

"""Mistakes in a user's subclass that would leave a field unread or uncompared in silence."""

import logging

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from .._system.errors import NshenvError
from .annotations import classes_in, holding_of, is_marked, metadata_of, our_base, without_none
from .markers import Kind, ReadBy

_log = logging.getLogger("nshenv")


def _fits(field: FieldInfo, ours: FieldInfo) -> bool:
    """Return whether a field that is declared again still holds what a saved record must have there."""
    new, old = holding_of(field.annotation), holding_of(ours.annotation)
    if old.model and new.model:
        return new.collection is old.collection and issubclass(new.model, old.model)
    return bool(without_none(field.annotation) == without_none(ours.annotation))


def _fault_of(field: FieldInfo, ours: FieldInfo | None, section_class: type) -> str | None:
    """Return what is wrong with a field, to follow its name. Only fields with markers are judged."""
    metadata = metadata_of(field)
    if any(item is ReadBy or item is Kind for item in metadata):
        return "has an incomplete marker: write ReadBy(function), or a kind such as Kind.INPUTS"
    if field.is_required() and any(isinstance(item, ReadBy) for item in metadata):
        return "needs a default, such as None, for when its reader fails"
    if ours is not None and is_marked(field) and not _fits(field, ours):
        return "is already a field of the record, with another type; choose another name"
    for cls in classes_in(field.annotation):
        is_plain_model = issubclass(cls, BaseModel) and not issubclass(cls, section_class)
        if is_plain_model and any(map(is_marked, getattr(cls, "model_fields", {}).values())):
            return f"holds {cls.__name__}, whose markers count only if it derives from nshenv.Section"
    return None


def require_sound_fields(model: type[BaseModel], section_class: type) -> None:
    """Raise for such a mistake when the class is defined, long before a job depends on it."""
    ours = our_base(model).model_fields
    for name, field in model.model_fields.items():
        fault = _fault_of(field, ours.get(name), section_class)
        if fault:
            raise NshenvError(f"{model.__name__}.{name} {fault}")
        for item in metadata_of(field):
            # Text is a legal annotation, and so no error.
            if type(item) is str and item in list(Kind):
                _log.warning(
                    "%s.%s has no kind: write Kind.%s, not %r", model.__name__, name, item.upper(), item
                )

"""Filling a user's subclass of a section, whose readers, validators and serializers may raise anything."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

from pydantic import AnyUrl, BaseModel, ValidationError

from .._secrets.redaction import mask_within, own_secrets, redact_arguments, redact_value
from .._system import time_limit
from .._system.errors import NshenvError
from .._system.text import encodable
from . import capture
from .annotations import by_alias, fields_read_by_user, holding_of, is_ours


def _savable(model: Any, values: Mapping[str, Any]) -> Any:
    """Return an instance of the values, or raise if one is invalid or cannot be written as JSON."""
    try:
        section = model(**by_alias(model, mask_within(encodable(values), capture.shared(own_secrets))))
    except ValidationError as error:
        raise NshenvError(f"an unusable value was read: {error.errors()[0]['msg']}") from None
    section.model_dump_json()
    return section


def _converted(model: Any, value: Any) -> Any:
    """Return one of our sections, or a collection of them, as the user's subclass of it."""
    state = capture.current()
    if isinstance(value, dict):
        return {
            key: state.read(key, functools.partial(_converted, model, item)) for key, item in value.items()
        }
    if isinstance(value, list):
        return list(_converted(model, {str(index): item for index, item in enumerate(value)}).values())
    return value if isinstance(value, model) else build_subclass(model, vars(value))


def _retyped(model: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are present, with each section as the class that the model declares for it."""
    retyped = {}
    for name, value in values.items():
        declared = holding_of(model.model_fields[name].annotation).model
        is_subclass = declared and not is_ours(declared) and any(map(is_ours, declared.__mro__))
        if value is not None and is_subclass:
            value = capture.current().read(name, functools.partial(_converted, declared, value))
        if value is not None:
            retyped[name] = value
    return retyped


def _masked(name: str, value: Any) -> Any:
    """Return what a user's reader gave with its credentials masked, as they are in parameters."""
    if isinstance(value, str | PurePath | AnyUrl) and not isinstance(value, Enum):
        masked = redact_value(name, str(value), capture.shared(own_secrets))
        if masked == str(value):
            return value
        return masked if isinstance(value, str) else type(value)(masked)
    if isinstance(value, BaseModel):
        if is_ours(type(value)):
            return value
        return value.model_copy(update={key: _masked(key, item) for key, item in vars(value).items()})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{key: _masked(key, getattr(value, key)) for key in fields})
    if isinstance(value, Mapping):
        return {_masked("", key): _masked(f"{name}.{key}", item) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        items = [_masked(name, item) for item in value]
        # A list of strings may be a command line.
        is_command = isinstance(value, list | tuple) and all(type(item) is str for item in items)
        return type(value)(redact_arguments(items) if is_command else items)
    return value


def _read_masked(name: str, reader: Callable[[], Any]) -> Any:
    return _masked(name, reader())


def _read_users_fields(model: Any) -> dict[str, Any]:
    """Run the user's readers. A field that failed or was skipped is left out, and so keeps its default."""
    state, names = capture.current(), fields_read_by_user(model)
    readers = {name: reader for name, reader in model._readers(None).items() if name in names}
    values = state.read_each(
        {name: functools.partial(_read_masked, name, reader) for name, reader in readers.items()}
    )
    return {name: value for name, value in values.items() if value is not None or not state.is_unknown(name)}


def build_subclass(model: Any, our_values: Mapping[str, Any]) -> Any:
    """Return an instance of a user's class, from the values of nshenv's readers and from its own."""
    return time_limit.within(math.inf, lambda: _build(model, our_values))


def _build(model: Any, our_values: Mapping[str, Any]) -> Any:
    values, users = _retyped(model, our_values), _read_users_fields(model)
    if users:
        with contextlib.suppress(Exception):
            return _savable(model, {**values, **users})
    # To find the value at fault, each of the user's is tried in turn, within the failure boundary.
    section = model._build(values)
    accepted = {name: value for name, value in values.items() if name in section.model_fields_set}
    for name, value in users.items():
        larger = capture.current().read(name, functools.partial(_savable, model, {**accepted, name: value}))
        if larger is not None:
            section, accepted[name] = larger, value
    return section

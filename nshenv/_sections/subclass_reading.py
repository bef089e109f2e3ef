"""Making a model of captured values. A user's subclass has readers and validators, which may raise anything."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

from pydantic import AnyUrl, BaseModel, ValidationError

from .._model import capture
from .._model.document import items_of
from .._model.types import outline_of
from .._secrets.redaction import mask_within, own_secrets, redact_arguments, redact_value
from .._system.errors import NshenvError
from .._system.text import encodable
from .subclass import by_alias, is_ours, is_section, users_readers


def masked(name: str, value: Any, secrets: Sequence[str]) -> Any:
    """Return a field's value with its credentials masked at any depth, as they are in parameters."""
    if isinstance(value, str | PurePath | AnyUrl) and not isinstance(value, Enum):
        text = redact_value(name, str(value), secrets)
        if text == str(value):
            return value
        return text if isinstance(value, str) else type(value)(text)
    if isinstance(value, BaseModel):
        if is_ours(type(value)):
            return value
        return value.model_copy(update={key: masked(key, item, secrets) for key, item in vars(value).items()})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(
            value, **{key: masked(key, getattr(value, key), secrets) for key in fields}
        )
    if isinstance(value, Mapping):
        return {
            masked("", key, secrets): masked(f"{name}.{key}", item, secrets) for key, item in value.items()
        }
    if type(value) in (list, tuple, set, frozenset):
        items = [masked(name, item, secrets) for item in value]
        # A list of strings may be a command line.
        is_command = isinstance(value, list | tuple) and all(type(item) is str for item in items)
        return type(value)(redact_arguments(items) if is_command else items)
    return value


def _read_masked(name: str, reader: Callable[[], Any]) -> Any:
    return masked(name, reader(), capture.shared(own_secrets))


def _read_users_fields(model: Any) -> dict[str, Any]:
    """Run the user's readers. A field that failed or was skipped is left out, and so keeps its default."""
    state = capture.current()
    readers = {}
    for name, reader in users_readers(model).items():
        state.forget(name)
        readers[name] = functools.partial(_read_masked, name, reader)
    values = state.read_each(readers)
    return {name: value for name, value in values.items() if value is not None or not state.is_unknown(name)}


def _as_declared(model: Any, name: str, value: Any) -> Any:
    """Return the value of one of our fields, with each section in it as the user's subclass of that section."""
    section, collection = outline_of(model.model_fields[name].annotation)
    if section is None or is_ours(section) or not is_section(section):
        return value
    state = capture.current()
    if collection is None:
        return state.read(name, lambda: build(section, value))

    def build_each() -> Any:
        items = {
            key: state.read(key, functools.partial(build, section, item))
            for key, item in items_of(value).items()
        }
        return items if collection is dict else list(items.values())

    return state.read(name, build_each)


def _savable(model: Any, values: Mapping[str, Any]) -> Any:
    """Return an instance of the values, or raise if one is invalid or cannot be written as JSON."""
    try:
        section = model(**by_alias(model, mask_within(encodable(values), capture.shared(own_secrets))))
    except ValidationError as error:
        raise NshenvError(f"an unusable value was read: {error.errors()[0]['msg']}") from None
    section.model_dump_json()
    return section


def _valid_part(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a model accepts. Each other one is a problem."""
    try:
        model(**by_alias(model, values))
    except ValidationError as error:
        reasons = {str(item["loc"][0]): item["msg"] for item in error.errors() if item["loc"]}
        for name, reason in reasons.items():
            capture.current().fail(name, NshenvError(f"an unusable value was read: {reason}"))
        return {name: value for name, value in values.items() if name not in reasons}
    return values


def build(model: Any, captured: Mapping[str, Any]) -> Any:
    """Return an instance of a section, from the JSON of our own fields and from a subclass's readers."""
    if is_ours(model):
        return model.model_validate(captured)
    read_by_user = users_readers(model)
    ours = {}
    for name, value in captured.items():
        if value is not None and name not in read_by_user:
            ours[name] = _as_declared(model, name, value)
    users = _read_users_fields(model)
    with contextlib.suppress(Exception):
        return _savable(model, ours | users)
    # To find the value that is to blame, each of the user's is tried in turn, within the failure boundary.
    accepted = _valid_part(model, ours)
    section = model(**by_alias(model, accepted))
    for name, value in users.items():
        larger = capture.current().read(name, functools.partial(_savable, model, {**accepted, name: value}))
        if larger is not None:
            section = larger
            accepted[name] = value
    return section

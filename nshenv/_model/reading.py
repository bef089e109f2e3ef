"""The walk that runs each field's reader, and gives a section as JSON."""

import functools
from collections.abc import Mapping
from typing import Any

from .._secrets.redaction import mask_within, own_secrets
from .._system.errors import NshenvError
from .._system.text import encodable
from .capture import current, shared
from .document import items_of
from .fields import Field, Fields
from .markers import ReadBy, ReadFrom


def read_items(fields: Fields, subjects: Mapping[str, object]) -> dict[str, dict[str, Any]]:
    """Return a section for each of some subjects. One that cannot be read is left out."""
    sections = {}
    for key, subject in subjects.items():
        section = current().read(key, functools.partial(read_section, fields, subject))
        if section is not None:
            sections[mask_within(encodable(key), shared(own_secrets))] = section
    return sections


def _fill(field: Field, found: Any) -> Any:
    """Return a field's JSON, given what its reader found."""
    if found is None:
        return None
    if field.to_json:
        try:
            return field.to_json(found)
        except (TypeError, ValueError) as error:
            raise NshenvError(f"an unusable value was read: {error}") from None
    assert field.inner is not None
    if field.collection is None:
        return read_section(field.inner, found)
    if not isinstance(found, field.collection):
        raise NshenvError(f"an unusable value was read: the field cannot hold a {type(found).__name__}")
    sections = read_items(field.inner, items_of(found))
    return sections if field.collection is dict else list(sections.values())


def _read_field(field: Field, subject: object) -> Any:
    if ReadBy in field.markers:
        return _fill(field, field.markers[ReadBy].reader())
    if ReadFrom in field.markers:
        return _fill(field, field.markers[ReadFrom].reader(subject))
    return read_section(field.inner or {}, subject)


def read_section(fields: Fields, subject: object) -> dict[str, Any]:
    """Return a section as JSON, with a null for each field that is absent or could not be read.

    The subject is what the section describes, such as one repository, and its `ReadFrom` readers get that. The
    reader of a field that holds a section gives that section's subject, or None if there is none. A subject that
    is a dict holds the values themselves: a reader per field of each package would slow a capture noticeably.
    """
    state = current()
    if isinstance(subject, dict):
        values = {}
        for name, found in subject.items():
            field = fields.get(name)
            if found is None or field is None:
                continue
            try:
                if field.inner:
                    values[name] = state.read(name, functools.partial(_fill, field, found))
                else:
                    values[name] = _fill(field, found)
            except NshenvError as error:
                state.fail(name, error)
    else:
        readers = {name: functools.partial(_read_field, field, subject) for name, field in fields.items()}
        values = state.read_each({name: readers[name] for name in fields if fields[name].is_read})
    secrets = shared(own_secrets)
    section = dict.fromkeys(fields)
    for name, value in values.items():
        is_clean = fields[name].inner is not None or (not secrets and type(value) is str and value.isascii())
        section[name] = value if is_clean else mask_within(encodable(value), secrets)
    return section

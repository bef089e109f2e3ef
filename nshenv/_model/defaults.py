"""Lets a record be hashable, and yet never be shared as a default.

`environment: EnvironmentConfig = EnvironmentConfig.empty()` must give each config a record of its own. But
pydantic and dataclasses both take a default that they can hash to be immutable, and share it.
"""

import abc
import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Hashable
from typing import Any

from pydantic import BaseModel

_PYDANTIC_VALIDATOR_BUILDER = "pydantic.plugin._schema_validator"
_IS_DEFAULT = "nshenv_is_default"

# By id, since equal records are not the same default.
_defaults: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_unpickled_defaults: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    return frozenset(value) if isinstance(value, set) else value


def hash_unless_default(section: BaseModel, values: dict[str, Any]) -> int:
    """Hash a section for its `__hash__`, unless pydantic is asking whether it must copy it as a default."""
    caller_of_hash = sys._getframe(2).f_globals.get("__name__")
    if caller_of_hash == _PYDANTIC_VALIDATOR_BUILDER or id(section) in _unpickled_defaults:
        _defaults[id(section)] = section
        raise TypeError("a record that is a field's default is copied for each config, and is not hashable")
    return hash((type(section), _hashable(values)))


def mark_state(section: BaseModel, state: dict[str, Any]) -> dict[str, Any]:
    """Return a section's pickled state, marked if it is a default.

    cloudpickle sends a script's config class with its validator, which asks again from the unpickler's frame.
    """
    return {**state, _IS_DEFAULT: True} if id(section) in _defaults else state


def read_mark(section: BaseModel, state: dict[str, Any]) -> None:
    """Remember that an unpickled section is a default, if `mark_state` said so."""
    if state.get(_IS_DEFAULT):
        _unpickled_defaults[id(section)] = section


class _DataclassDefault:
    """A class attribute that `@dataclass` sees as a default factory, and anyone else as the section."""

    def __init__(self, section: BaseModel) -> None:
        self._section = section

    def __get__(self, instance: object, owner: type) -> Any:
        # The decorator sets the first of these before it reads the defaults, and the second after.
        if "__dataclass_params__" in vars(owner) and "__dataclass_fields__" not in vars(owner):
            return dataclasses.field(default_factory=functools.partial(copy.deepcopy, self._section))
        return self._section


def prepare_for_dataclass(section: BaseModel, owner: type, name: str) -> None:
    """For `__set_name__`: see to it that, should `owner` become a dataclass, it copies this default."""
    attribute = vars(owner).get(name)
    if isinstance(attribute, dataclasses.Field):
        attribute.default = dataclasses.MISSING
        attribute.default_factory = functools.partial(copy.deepcopy, section)
    elif attribute is section and type(owner) in (type, abc.ABCMeta):
        setattr(owner, name, _DataclassDefault(section))

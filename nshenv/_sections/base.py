"""The base class of every model in the record, and the types that need more than pydantic gives."""

import abc
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, SupportsIndex

import nshconfig
from pydantic import (
    AwareDatetime,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic_core import TzInfo
from typing_extensions import Self

from .._model import capture, safe_globals
from .._model.reading import read_items, read_section
from .._model.types import ISO_8601_DURATION, classes_in
from .._system.time_limit import within
from . import schema
from .subclass import by_alias, is_ours, our_fields, require_sound_fields
from .subclass_reading import build

# The types of the values in a pickled record, or in the result of `model_dump()`.
for _type in (datetime, timedelta, timezone, TzInfo):
    safe_globals.allow(_type)
for _module in ("pathlib", "pathlib._local"):  # Python 3.13 uses the second.
    safe_globals.allow(type(Path()), f"{_module}.{type(Path()).__name__}")


@functools.cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)


@dataclass(frozen=True)
class _FromJson:
    """Lets strict JSON validation accept a type that JSON spells as a string or an array.

    nshconfig's own validator, here or in an enclosing config, turns the JSON into Python objects first,
    after which strict mode no longer converts them. It is a class so that it can be pickled with a config.
    """

    annotation: Any

    def __call__(self, value: Any, info: ValidationInfo) -> Any:
        if info.mode == "json" and isinstance(value, str | list):
            try:
                return _adapter(self.annotation).validate_python(value)
            except ValidationError:
                pass  # The field's own validation reports it.
        return value


if TYPE_CHECKING:
    _Datetime = datetime
else:

    class _Datetime(AwareDatetime, datetime):
        """Stands for any `datetime`, and validates to a plain one.

        jsonargparse, under LightningCLI, cannot write a `datetime`; it can write a type that comes from pydantic.
        """

        @classmethod
        def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
            return handler(datetime)


Duration = Annotated[
    timedelta,
    BeforeValidator(_FromJson(timedelta)),
    WithJsonSchema({"type": "string", "pattern": ISO_8601_DURATION}),
]
Moment = Annotated[_Datetime, BeforeValidator(_FromJson(datetime))]
Triple = Annotated[tuple[float, float, float], BeforeValidator(_FromJson(tuple[Any, ...]))]
Count = Annotated[int, Field(ge=0)]
"""For a number that the system reports. One from a variable can be anything, and is a plain `int`."""
FormatNumber = Annotated[int, Field(ge=1)]
NonNegative = Annotated[float, Field(ge=0)]


class _DataclassDefault:
    """A class attribute that `@dataclass` sees as a default factory, and anyone else as the section."""

    def __init__(self, section: "Section") -> None:
        self._section = section

    def __get__(self, instance: object, owner: type) -> Any:
        # The decorator sets the first of these before it reads the defaults, and the second after.
        if "__dataclass_params__" in vars(owner) and "__dataclass_fields__" not in vars(owner):
            return dataclasses.field(default_factory=functools.partial(copy.deepcopy, self._section))
        return self._section


class Section(nshconfig.Config):
    """A group of fields, each with a default, and each filled by a reader that may fail alone.

    Derive from it to give a subclass of `EnvironmentConfig` a nested group of your own.

    Example:
        class Data(nshenv.Section):
            split: Annotated[str | None, nshenv.ReadBy(lambda: "train")] = None
    """

    model_config: ClassVar[nshconfig.ConfigDict] = {
        # Revalidation would rebuild every package each time a record is put in a config.
        "revalidate_instances": "never",
        "allow_inf_nan": False,
        # A section is mutable. Since it has no hash, pydantic gives each config its own copy of a default.
        "set_default_hash": False,
        # A rejected value may be a credential.
        "hide_input_in_errors": True,
        "defer_build": True,
    }

    @classmethod
    def empty(cls) -> Self:
        """Return an instance with every field at its default, which for nshenv's own is null."""
        return cls()

    @classmethod
    def from_current_environment(cls) -> Self:
        """Fill each field that has a reader. Outside a capture, failures are logged as warnings."""
        return cls._describing(None)

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the JSON schema, which names its draft (2020-12)."""
        return schema.with_header(super().model_json_schema(*args, **kwargs))

    # Reading one section alone

    @classmethod
    def _describing(cls, subject: object) -> Self:
        """Return the section of a subject, such as one repository."""
        with capture.join():
            section: Self = within(math.inf, lambda: build(cls, read_section(our_fields(cls), subject)))
            return section

    @classmethod
    def _read(cls, find_subject: Callable[[], object]) -> Self | None:
        """Return the section of the subject that a function finds; None if it finds none."""
        with capture.join() as state:
            subject = state.read("", find_subject)
            return None if subject is None else cls._describing(subject)

    @classmethod
    def _read_each(cls, find_subjects: Callable[[], Mapping[str, object]]) -> dict[str, Self]:
        """Return the section of each subject that a function finds."""

        def read() -> dict[str, Self]:
            items = read_items(our_fields(cls), find_subjects())
            return {key: build(cls, values) for key, values in items.items()}

        with capture.join() as state:
            return state.read("", read) or {}

    # What pydantic and nshconfig call

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        safe_globals.allow(cls)
        if is_ours(cls):
            return
        require_sound_fields(cls)
        for field in cls.model_fields.values():
            for mentioned in classes_in(field.annotation):
                if issubclass(mentioned, Enum):
                    safe_globals.allow_enum(mentioned)

    @model_validator(mode="after")
    def _validate_draft(self) -> Self:
        """Validate a draft that is put in a config. It alone may hold values that were never checked."""
        # This runs for every package of every record, and pydantic is slow to find a private attribute by name.
        if not (self.__pydantic_private__ or {}).get("_is_draft_config"):
            return self
        given = {
            name: value
            for name, value in vars(self).items()
            if name in self.model_fields_set or value is not None
        }
        return self.model_validate({**by_alias(type(self), given), **(self.model_extra or {})})

    if not TYPE_CHECKING:

        def __init__(self, fields=None, /, **keywords):
            # nshconfig makes a config a `Mapping`, and Lightning rebuilds any mapping as `type(m)(items)`.
            super().__init__(**(by_alias(type(self), fields) if fields else {}), **keywords)

        # Otherwise pydantic would validate through `__init__`, and lose strict mode and the context.
        __init__.__pydantic_base_init__ = True

        def __setattr__(self, name: str, value: Any) -> None:
            # nshconfig lets a draft take any value by turning validation off for the whole class, which
            # pydantic then remembers for that field.
            if name in type(self).model_fields and self._is_draft_config:
                self.__dict__[name] = value
                self.__pydantic_fields_set__.add(name)
            else:
                super().__setattr__(name, value)

    # Defaults and pickling

    def __set_name__(self, owner: type, name: str) -> None:
        """See to it that, should `owner` become a dataclass, each instance gets a copy of this default."""
        attribute = vars(owner).get(name)
        if isinstance(attribute, dataclasses.Field):
            attribute.default = dataclasses.MISSING
            attribute.default_factory = functools.partial(copy.deepcopy, self)
        elif attribute is self and type(owner) in (type, abc.ABCMeta):
            setattr(owner, name, _DataclassDefault(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if is_ours(type(self)):
            return safe_globals.new_section, (type(self).__name__,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier format lacks the fields that came later.
        fields = type(self).model_fields
        values = {name: None for name, field in fields.items() if field.default is None} | state["__dict__"]
        in_order = {name: values[name] for name in fields if name in values}
        super().__setstate__({**state, "__dict__": in_order | values})

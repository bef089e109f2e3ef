"""The base class of every model in the record."""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import nshconfig
from pydantic import BeforeValidator, GetJsonSchemaHandler, TypeAdapter, ValidationError, ValidationInfo
from typing_extensions import Self

from .._system.errors import NshenvError
from .._system.text import encodable
from . import capture
from .descriptions import describe_own_fields, field_docstrings
from .markers import ReadBy, ReadFrom

DRAFT_2020_12 = "https://json-schema.org/draft/2020-12/schema"


def _from_json(annotation: Any) -> BeforeValidator:
    """Lets strict JSON validation accept a type that JSON spells as a string or an array.

    nshconfig's own validator, here or in an enclosing config, turns the JSON into Python
    objects first, after which strict mode no longer converts them.
    """
    adapter = functools.cache(lambda: TypeAdapter(annotation))

    def convert(value: Any, info: ValidationInfo) -> Any:
        if info.mode == "json" and isinstance(value, str | list):
            try:
                return adapter().validate_python(value)
            except ValidationError:
                pass  # The field's own validation reports it.
        return value

    return BeforeValidator(convert)


Duration = Annotated[timedelta, _from_json(timedelta)]
Moment = Annotated[datetime, _from_json(datetime)]
Triple = Annotated[tuple[float, float, float], _from_json(tuple[Any, ...])]


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    return frozenset(value) if isinstance(value, set) else value


class Section(nshconfig.Config):
    """A model whose fields are all optional, and each filled by a reader that may fail alone."""

    model_config: ClassVar[nshconfig.ConfigDict] = {
        # Revalidation would rebuild every package each time a record is put in a config.
        "revalidate_instances": "never",
        "allow_inf_nan": False,
        "set_default_hash": False,
        # A rejected value may be a credential.
        "hide_input_in_errors": True,
        "defer_build": True,
        # They are read when a schema is made; see `descriptions`.
        "use_attribute_docstrings": False,
    }

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if not cls.__module__.startswith("nshenv."):
            describe_own_fields(cls)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for name, docstring in field_docstrings(cls).items():
            if name in properties:
                properties[name].setdefault("description", docstring)
        return schema

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            # nshconfig lets a draft take any value by turning validation off for the whole class, which
            # pydantic then remembers for that field.
            if name in type(self).model_fields and self._is_draft_config:
                self.__dict__[name] = value
                self.__pydantic_fields_set__.add(name)
            else:
                super().__setattr__(name, value)

    def __hash__(self) -> int:
        # pydantic copies a field's default for each instance only if it cannot hash it. Without this,
        # every config with `environment = EnvironmentConfig.empty()` would share one record.
        if sys._getframe(1).f_globals.get("__name__") == "pydantic.plugin._schema_validator":
            raise TypeError("a mutable default")
        return hash((type(self), _frozen(self.__dict__)))

    @classmethod
    def empty(cls) -> Self:
        """An instance with every field null."""
        return cls()

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The JSON schema, which names its draft (2020-12) and lets a record name its schema."""
        schema = super().model_json_schema(*args, **kwargs)
        return {"$schema": DRAFT_2020_12, **schema, "patternProperties": {r"^\$schema$": {"type": "string"}}}

    @classmethod
    def from_current_environment(cls) -> Self:
        """Fill each field that has a reader. Outside a capture, failures are logged as warnings."""
        return cls._collect()

    @classmethod
    def _readers(cls, subject: object) -> dict[str, Callable[[], Any]]:
        """Return the reader that each field's marker names, in the order in which they are to run."""
        readers: dict[str, Callable[[], Any]] = {}
        for name, field in cls.model_fields.items():
            for marker in field.metadata:
                if isinstance(marker, ReadBy):
                    readers[name] = marker.reader
                elif isinstance(marker, ReadFrom):
                    readers[name] = functools.partial(marker.reader, subject)
        return readers

    @classmethod
    def _collect(cls, subject: object = None, /) -> Self:
        """Run each field's reader, and return an instance. `subject` is what `ReadFrom` readers get."""
        with capture.join() as state:
            return cls._build(
                {name: state.read(name, reader) for name, reader in cls._readers(subject).items()}
            )

    @classmethod
    def _collect_each(cls, readers: Mapping[str, Callable[[], Self]]) -> dict[str, Self]:
        """Run a reader for each item of a collection. One that fails is left out."""
        state, items = capture.current(), {}
        for key, reader in readers.items():
            if isinstance(item := state.read(key, reader), cls):
                items[key] = item
            elif item is not None:
                state.fail(key, NshenvError("an unusable value was read"))
        return items

    @classmethod
    def _build(cls, values: Mapping[str, Any]) -> Self:
        """An instance of the values that are valid. Each other one is a problem."""
        values = {
            name: value if type(value) is str and value.isascii() else encodable(value)
            for name, value in values.items()
            if value is not None
        }
        try:
            return cls(**values)
        except ValidationError as error:
            reasons = {str(item["loc"][0]): item["msg"] for item in error.errors() if item["loc"]}
        for name, reason in reasons.items():
            capture.current().fail(name, NshenvError(f"an unusable value was read: {reason}"))
        return cls(**{name: value for name, value in values.items() if name not in reasons})

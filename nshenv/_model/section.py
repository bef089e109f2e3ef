"""The base class of every model in the record."""

import functools
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

import nshconfig
from pydantic import GetJsonSchemaHandler, ValidationError, model_validator
from pydantic_core import TzInfo
from typing_extensions import Self

from .._secrets.redaction import mask_within, own_secrets
from .._system.errors import NshenvError
from .._system.text import encodable
from . import capture, defaults, safe_globals, schema
from .annotations import (
    by_alias,
    classes_in,
    fields_read_by_user,
    hidden_fields,
    holding_of,
    is_ours,
    markers_of,
    our_base,
)
from .declarations import require_sound_fields
from .descriptions import describe_own_fields, field_docstrings
from .markers import ReadBy, ReadFrom
from .subclass_reading import build_subclass

# The types of the values in a pickled record, or in the result of `model_dump()`.
for _type in (datetime, timedelta, timezone, TzInfo):
    safe_globals.allow(_type)
for _module in ("pathlib", "pathlib._local"):  # Python 3.13 uses the second.
    safe_globals.allow(type(Path()), f"{_module}.{type(Path()).__name__}")


class Section(nshconfig.Config):
    """A group of fields, each with a default, and each filled by a reader that may fail alone.

    Derive from it to give a subclass of `EnvironmentConfig` a nested group of your own.
    """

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
    def empty(cls) -> Self:
        """Return an instance with every field at its default, which for nshenv's own is null."""
        return cls()

    @classmethod
    def from_current_environment(cls) -> Self:
        """Fill each field that has a reader. Outside a capture, failures are logged as warnings."""
        return cls._collect()

    @classmethod
    def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the JSON schema, which names its draft (2020-12)."""
        return schema.with_header(super().model_json_schema(*args, **kwargs))

    # Reading

    @classmethod
    def _readers(cls, subject: object) -> dict[str, Callable[[], Any]]:
        """Return the reader of each field that has one, in the order in which they are to run."""
        readers: dict[str, Callable[[], Any]] = {}
        for name, markers in markers_of(cls).items():
            if ReadBy in markers:
                readers[name] = markers[ReadBy].reader
            elif ReadFrom in markers:
                readers[name] = functools.partial(markers[ReadFrom].reader, subject)
            elif name not in hidden_fields(cls):
                section = _self_reading_section(cls, name)
                if section:
                    readers[name] = section.from_current_environment
        return readers

    @classmethod
    def _collect(cls, subject: object = None, /) -> Self:
        """Run each field's reader, and return an instance. `subject` is what `ReadFrom` readers get."""
        with capture.join() as state:
            readers, users = cls._readers(subject), fields_read_by_user(cls)
            values = state.read_each({name: reader for name, reader in readers.items() if name not in users})
            return cls._build(values) if is_ours(cls) else build_subclass(cls, values)

    @classmethod
    def _collect_each(cls, readers: Mapping[str, Callable[[], Self]]) -> dict[str, Self]:
        """Run a reader for each item of a collection, and return the items. One that fails is left out."""
        state, items = capture.current(), {}
        for key, reader in readers.items():
            item = state.read(key, reader)
            if isinstance(item, cls):
                items[key] = item
            elif item is not None:
                state.fail(key, NshenvError("an unusable value was read"))
        return items

    @classmethod
    def _build(cls, values: Mapping[str, Any]) -> Self:
        """Return an instance of the values that are valid. Each other one is a problem."""
        values = {
            name: value if type(value) is str and value.isascii() else encodable(value)
            for name, value in values.items()
            if value is not None
        }
        values = mask_within(values, capture.shared(own_secrets))
        try:
            return cls(**by_alias(cls, values))
        except ValidationError as error:
            reasons = {str(item["loc"][0]): item["msg"] for item in error.errors() if item["loc"]}
        for name, reason in reasons.items():
            capture.current().fail(name, NshenvError(f"an unusable value was read: {reason}"))
        return cls(**by_alias(cls, {name: value for name, value in values.items() if name not in reasons}))

    # What pydantic and nshconfig call

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        safe_globals.allow(cls)
        if is_ours(cls):
            return
        describe_own_fields(cls)
        require_sound_fields(cls, Section)
        for field in cls.model_fields.values():
            for enum in (item for item in classes_in(field.annotation) if issubclass(item, Enum)):
                safe_globals.allow_enum(enum)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        result = handler(core_schema)
        properties = handler.resolve_ref_schema(result).get("properties", {})
        for name, docstring in field_docstrings(cls).items():
            if name in properties:
                properties[name].setdefault("description", docstring)
        return result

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

    # Hashing, defaults and pickling

    def __hash__(self) -> int:
        return defaults.hash_unless_default(self, self._identity())

    def _identity(self) -> dict[str, Any]:
        """Return the values that equal instances share."""
        return vars(self)

    def __set_name__(self, owner: type, name: str) -> None:
        defaults.prepare_for_dataclass(self, owner, name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self).__module__.startswith("nshenv._sections."):
            return safe_globals.new_section, (type(self).__name__,), self.__getstate__()
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return defaults.mark_state(self, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from an earlier release lacks the fields that came later.
        fields = type(self).model_fields.items()
        blank = {name: field.default for name, field in fields if field.default is None}
        values = {**blank, **state["__dict__"]}
        in_order = {name: values[name] for name, _ in fields if name in values}
        super().__setstate__({**state, "__dict__": in_order | values})
        defaults.read_mark(self, state)


def _self_reading_section(model: type[Section], name: str) -> type[Section] | None:
    """Return the section that a field with no reader holds, if a capture is to fill it.

    In a user's field, one of nshenv's own models is not: it stands for something else, such as a second checkout.
    """
    holding = holding_of(model.model_fields[name].annotation)
    section = holding.model
    if holding.collection or section is None or not issubclass(section, Section):
        return None
    if name in our_base(model).model_fields:
        return section
    has_readers = section is not model and our_base(section) is Section and section._readers(None)
    return section if has_readers else None

"""The types of fields that need more than pydantic gives."""

import functools
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import (
    AwareDatetime,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)

# JSON schema's `duration` format is RFC 3339's, which forbids ISO 8601's `PT1H15S` for lacking the minutes.
_ISO_8601_DURATION = (
    r"^-?P([0-9]+Y)?([0-9]+M)?([0-9]+W)?([0-9]+D)?(T([0-9]+H)?([0-9]+M)?([0-9]+(\.[0-9]+)?S)?)?$"
)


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
    WithJsonSchema({"type": "string", "pattern": _ISO_8601_DURATION}),
]
Moment = Annotated[_Datetime, BeforeValidator(_FromJson(datetime))]
Triple = Annotated[tuple[float, float, float], BeforeValidator(_FromJson(tuple[Any, ...]))]
Count = Annotated[int, Field(ge=0)]
"""For a number that the system reports. One from a variable can be anything, and is a plain `int`."""
FormatNumber = Annotated[int, Field(ge=1)]

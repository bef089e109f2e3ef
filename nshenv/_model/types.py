"""What a field's annotation says of its values, and their form in JSON. It agrees with pydantic, and needs none."""

import contextlib
import functools
import math
import numbers
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from .._regex import regex

ToJson = Callable[[Any], Any]
"""Returns a value as JSON has it, or raises `ValueError` or `TypeError` if the field cannot hold it."""

# JSON schema's `duration` format is RFC 3339's, which forbids ISO 8601's `PT1H15S` for lacking the minutes.
ISO_8601_DURATION = (
    r"^-?P([0-9]+Y)?([0-9]+M)?([0-9]+W)?([0-9]+D)?(T([0-9]+H)?([0-9]+M)?([0-9]+(\.[0-9]+)?S)?)?$"
)

_ISO_8601_MOMENT = regex(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?", re.ASCII)
_SEQUENCES = (list, tuple)
_UNIONS = (typing.Union, types.UnionType)


@dataclass(frozen=True)
class AtLeast:
    """The lower bound of a number, in the plain form of a section. pydantic has its own."""

    bound: int

    def checked(self, number: float) -> float:
        if number < self.bound:
            raise ValueError(f"the number is below {self.bound}")
        return number


class Outline(NamedTuple):
    """The shape of a field's type, with `None` left out."""

    item: type | None
    """The class of the value or, in a collection, of each item."""
    collection: type | None = None
    """`dict`, `list` or `set`, whichever the collection is most like."""


def sole_option(annotation: Any) -> Any:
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
    if origin in _UNIONS:
        return without_none(sole_option(annotation))
    return annotation


def _as_class(annotation: Any) -> type | None:
    # Python 3.10 takes `list[int]` for a class too.
    is_class = isinstance(annotation, type) and typing.get_origin(annotation) is None
    return annotation if is_class else None


def classes_in(annotation: Any) -> Iterator[type]:
    """Yield every class that a type mentions, at any depth."""
    if _as_class(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def outline_of(annotation: Any) -> Outline:
    """Return the shape of a type."""
    annotation = without_none(annotation)
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    item = _as_class(without_none(arguments[-1])) if arguments else None
    if origin in (dict, Mapping):
        return Outline(item, dict)
    if origin in (list, Sequence):
        return Outline(item, list)
    if origin in (set, frozenset, Set):
        return Outline(None, set)
    return Outline(_as_class(annotation))


def moment_text(moment: datetime) -> str:
    """Return a time in ISO 8601."""
    return moment.isoformat().replace("+00:00", "Z")


def parse_moment(text: str) -> datetime:
    """Return the time that `moment_text` wrote."""
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def duration_text(duration: timedelta) -> str:
    """Return a duration in ISO 8601."""
    if duration < timedelta():
        return "-" + duration_text(-duration)
    years, days = divmod(duration.days, 365)
    hours, seconds = divmod(duration.seconds, 3600)
    minutes, seconds = divmod(seconds, 60)
    with_fraction = f"{seconds}.{duration.microseconds:06}".rstrip("0").rstrip(".")
    date = "".join(f"{count}{unit}" for count, unit in ((years, "Y"), (days, "D")) if count)
    time = "".join(f"{count}{unit}" for count, unit in ((hours, "H"), (minutes, "M")) if count)
    if with_fraction != "0" or not (date or time):
        time += f"{with_fraction}S"
    return f"P{date}T{time}" if time else f"P{date}"


def _only(expected: type | tuple[type, ...], value: Any) -> Any:
    if not isinstance(value, expected) or (isinstance(value, bool) and expected is not bool):
        raise TypeError(f"the field cannot hold a {type(value).__name__}")
    return value


def _number(value: Any) -> float:
    if not math.isfinite(_only(numbers.Real, value)):
        raise ValueError("the number is not finite")
    return float(value)


def _moment(value: Any) -> str:
    if isinstance(value, str) and _ISO_8601_MOMENT.fullmatch(value):
        value = parse_moment(value)
    return moment_text(_only(datetime, value))


def _duration(value: Any) -> str:
    if isinstance(value, str) and value[-1:] in "YDHMS" and re.search(ISO_8601_DURATION, value):
        return value
    return duration_text(_only(timedelta, value))


@functools.lru_cache(maxsize=4096)
def _normal_path(text: str) -> str:
    return str(Path(text))


def _first_that_fits(options: list[ToJson], value: Any) -> Any:
    for to_json in options[:-1]:
        with contextlib.suppress(TypeError, ValueError):
            return to_json(value)
    return options[-1](value)


_SIMPLE: dict[Any, ToJson] = {
    str: lambda value: value if type(value) is str else str(_only(str, value)),
    bool: lambda value: _only(bool, value),
    int: lambda value: int(_only(numbers.Integral, value)),
    float: _number,
    Path: lambda value: str(value) if isinstance(value, PurePath) else _normal_path(_only(str, value)),
    datetime: _moment,
    timedelta: _duration,
    Any: lambda value: value,
}


def json_form(annotation: Any) -> ToJson:
    """Return the function that checks a value of this type, other than None, and gives its JSON."""
    if annotation in _SIMPLE:
        return _SIMPLE[annotation]
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        to_json = json_form(arguments[0])
        return lambda value: arguments[1].checked(to_json(value))
    parts = [json_form(argument) for argument in arguments if argument is not type(None)]
    if origin is list:
        return lambda value: list(map(parts[0], _only(_SEQUENCES, value)))
    if origin is tuple:
        return lambda value: [part(item) for part, item in zip(parts, _only(_SEQUENCES, value), strict=True)]
    if origin is dict and arguments[1] is Any:
        return lambda value: dict(zip(map(parts[0], _only(dict, value)), value.values(), strict=True))
    if origin is dict:
        return lambda value: {parts[0](key): parts[1](item) for key, item in _only(dict, value).items()}
    return parts[0] if len(parts) == 1 else functools.partial(_first_that_fits, parts)

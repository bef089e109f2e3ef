"""What a field's annotation says of its values, and their form in JSON. It agrees with pydantic, and needs none."""

import math
import operator
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path, PurePath
from typing import Any, NamedTuple

ToJson = Callable[[Any], Any]
"""Returns a value as JSON has it, or raises `ValueError` or `TypeError` if the field cannot hold it."""

# JSON schema's `duration` format is RFC 3339's, which forbids ISO 8601's `PT1H15S` for lacking the minutes.
ISO_8601_DURATION = (
    r"^-?P([0-9]+Y)?([0-9]+M)?([0-9]+W)?([0-9]+D)?(T([0-9]+H)?([0-9]+M)?([0-9]+(\.[0-9]+)?S)?)?$"
)

_ISO_8601_MOMENT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?", re.ASCII)
_UNIONS = (typing.Union, types.UnionType)


@dataclass(frozen=True)
class AtLeast:
    """The lower bound of a number, in the plain form of a section. pydantic has its own."""

    bound: int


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


def parse_duration(text: str) -> timedelta:
    """Return the duration that `duration_text` wrote."""
    seconds_in = {"Y": 365 * 86400, "D": 86400, "H": 3600, "M": 60, "S": 1}
    seconds = sum(float(count) * seconds_in[unit] for count, unit in re.findall(r"([0-9.]+)([YDHMS])", text))
    return timedelta(seconds=-seconds if text.startswith("-") else seconds)


def _require(value: Any, expected: type | types.UnionType) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"the field cannot hold a {type(value).__name__}")


def _text(value: Any) -> str:
    _require(value, str)
    return str(value)


def _truth(value: Any) -> bool:
    _require(value, bool)
    return bool(value)


def _whole_number(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError("the field cannot hold a bool")
    return operator.index(value)


def _number(value: Any) -> float:
    number = float(value if isinstance(value, float) else _whole_number(value))
    if not math.isfinite(number):
        raise ValueError("the number is not finite")
    return number


def _path(value: Any) -> str:
    _require(value, str | PurePath)
    return str(Path(value))


def _moment(value: Any) -> str:
    if isinstance(value, str) and _ISO_8601_MOMENT.fullmatch(value):
        value = parse_moment(value)
    _require(value, datetime)
    return moment_text(value)


def _duration(value: Any) -> str:
    if isinstance(value, str) and value[-1:] in "YDHMS" and re.search(ISO_8601_DURATION, value):
        return value
    _require(value, timedelta)
    return duration_text(value)


_SIMPLE: dict[Any, ToJson] = {
    str: _text,
    bool: _truth,
    int: _whole_number,
    float: _number,
    Path: _path,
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
        bounds = [marker.bound for marker in arguments if isinstance(marker, AtLeast)]
        return _bounded(json_form(arguments[0]), bounds[0]) if bounds else json_form(arguments[0])
    parts = [json_form(argument) for argument in arguments if argument is not type(None)]

    def of_list(value: Any) -> list[Any]:
        _require(value, list | tuple)
        return [parts[0](item) for item in value]

    def of_tuple(value: Any) -> list[Any]:
        _require(value, list | tuple)
        return [to_json(item) for to_json, item in zip(parts, value, strict=True)]

    def of_dict(value: Any) -> dict[str, Any]:
        _require(value, dict)
        return {_text(key): parts[1](item) for key, item in value.items()}

    def of_union(value: Any) -> Any:
        for to_json in parts[:-1]:
            try:
                return to_json(value)
            except (TypeError, ValueError):
                continue
        return parts[-1](value)

    if origin in _UNIONS:
        return of_union if len(parts) > 1 else parts[0]
    by_origin: dict[Any, ToJson] = {list: of_list, tuple: of_tuple, dict: of_dict}
    return by_origin[origin]


def _bounded(to_json: ToJson, bound: int) -> ToJson:
    def within_bound(value: Any) -> Any:
        number = to_json(value)
        if number < bound:
            raise ValueError(f"the number is below {bound}")
        return number

    return within_bound

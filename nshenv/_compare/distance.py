"""How far apart the values in two results lie."""

import itertools
import math
import operator
import statistics
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from .._storage.contents import Tensor, values_in

_CHUNK = 1 << 18
_LAST_PLACE = {"e": 2**-10, "B": 2**-7}
"""The relative size of a unit in the last place, for the types in which that exceeds any usual tolerance."""


class Distance(NamedTuple):
    """The greatest relative difference between two files, and where it lies."""

    size: float
    """Infinite if they differ in other ways than by floating numbers."""
    name: str = ""
    last_place: float = 0.0
    """What one rounding may amount to in their coarsest type."""


class Spread(NamedTuple):
    """Of two series of numbers, the greatest difference and the greatest magnitude."""

    difference: float = 0.0
    magnitude: float = 0.0

    def joined(self, other: "Spread") -> "Spread":
        return Spread(*map(max, self, other))


def spread_of(first: Sequence[float], second: Sequence[float]) -> Spread:
    if not math.isfinite(sum(first) + sum(second)):
        pairs = [pair for pair in zip(first, second, strict=True) if repr(pair[0]) != repr(pair[1])]
        if not all(math.isfinite(one) and math.isfinite(other) for one, other in pairs):
            return Spread(math.inf, 1.0)
        first, second = ([pair[side] for pair in pairs] for side in (0, 1))
    if not first:
        return Spread()
    difference = max(map(abs, map(operator.sub, first, second)))
    return Spread(difference, max(max(first), -min(first), max(second), -min(second)))


def relative_sizes(spreads: Mapping[str, Spread]) -> dict[str, float]:
    """Return each tensor's difference relative to its magnitude, or to the median one if that is greater.

    A tensor that should be zero, as is the gradient of a bias before a normalisation, holds nothing but rounding.
    """
    magnitudes = [spread.magnitude for spread in spreads.values() if spread.magnitude]
    typical = statistics.median_high(magnitudes) if magnitudes else 1.0
    return {name: spread.difference / max(spread.magnitude, typical) for name, spread in spreads.items()}


def _numbers(data: bytes, format: str) -> Sequence[float]:
    if format == "B":
        # A bfloat16 is the upper half of a float32.
        wide = bytearray(2 * len(data))
        wide[2::4] = data[::2]
        wide[3::4] = data[1::2]
        return _numbers(bytes(wide), "f")
    return struct.unpack(f"<{len(data) // struct.calcsize(format)}{format}", data)


def _chunks(tensor: Tensor) -> Iterator[bytes]:
    with tensor.open() as stream:
        for start in range(0, tensor.size, _CHUNK):
            yield stream.read(min(_CHUNK, tensor.size - start))


def _spread_of_tensors(first: Tensor, second: Tensor) -> Spread:
    if (first.layout, first.size) != (second.layout, second.size):
        return Spread(math.inf, 1.0)
    spread = Spread()
    for one, other in zip(_chunks(first), _chunks(second), strict=True):
        if one != other and (first.format is None or len(one) != len(other)):
            return Spread(math.inf, 1.0)
        # An equal piece matters only for the magnitude, which the first one shows well enough.
        if first.format and (one != other or not spread.magnitude):
            spread = spread.joined(spread_of(_numbers(one, first.format), _numbers(other, first.format)))
    return spread


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, float) or (type(value) is int and abs(value) < 1 << 63)


def distance_between(first: str, second: str) -> Distance:
    """Return how far two files' values lie apart. Raise `UnknownFormatError` if those cannot be read."""
    tensors: dict[str, Spread] = {}
    numbers: dict[str, Spread] = {}
    last_place = 0.0
    pairs = itertools.zip_longest(values_in(first), values_in(second), fillvalue=(None, None))
    for (name, one), (other_name, other) in pairs:
        if name is None or name != other_name:
            return Distance(math.inf, name or other_name or "")
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            tensors[name] = tensors.get(name, Spread()).joined(_spread_of_tensors(one, other))
            last_place = max(last_place, _LAST_PLACE.get(one.format or "", 0.0))
        elif _is_number(one) and _is_number(other):
            numbers[name] = numbers.get(name, Spread()).joined(spread_of([float(one)], [float(other)]))
        elif one != other:
            return Distance(math.inf, name)
    of_numbers = {name: item.difference / (item.magnitude or 1) for name, item in numbers.items()}
    sizes = [*relative_sizes(tensors).items(), *of_numbers.items()]
    name, size = max(sizes, key=operator.itemgetter(1), default=("", 0.0))
    return Distance(size, name, last_place)

"""Laying out the plot of how far each run's weights lie from the baseline's, by step. Both axes are logarithmic."""

import math
from collections.abc import Sequence
from typing import NamedTuple

MOST_NAMED_CURVES = 6
_MOST_TICKS = 7
_EQUAL_AT = 100.0
"""Where equal weights are drawn, in percent from the top. A logarithmic axis has no zero."""
_SMALLEST_AT = 86.0
_GREATEST_DISTANCE = 2.0
"""Finite numbers cannot differ by more, relatively."""


class Curve(NamedTuple):
    """One run's distance from the baseline at each mark."""

    run: int
    name: str
    is_rounding: bool
    distances: dict[int, float]


class Tick(NamedTuple):
    percent: float
    label: str


class Line(NamedTuple):
    curve: Curve
    points: list[tuple[float, float]]
    """In percent of the plot's width and height."""


class Plot(NamedTuple):
    lines: list[Line]
    steps: list[Tick]
    distances: list[Tick]


def _step_label(step: int) -> str:
    for size, unit in ((1 << 20, "M"), (1 << 10, "k")):
        if step >= size:
            return f"{step // size}{unit}"
    return str(step)


def plot_of(curves: Sequence[Curve]) -> Plot:
    """Return the plot of some curves, of which there must be one with a mark."""
    last_power = max(1, *(max(curve.distances).bit_length() - 1 for curve in curves))
    sizes = [min(size, _GREATEST_DISTANCE) for curve in curves for size in curve.distances.values() if size]
    top = min(math.ceil(math.log10(max(sizes, default=1))), math.log10(_GREATEST_DISTANCE))
    bottom = min(math.floor(math.log10(min(sizes, default=1))), int(top) - 2)

    def x_of(step: int) -> float:
        return round(100 * math.log2(max(step, 1)) / last_power, 2)

    def y_of_power(power: float) -> float:
        return round(_SMALLEST_AT * (top - power) / (top - bottom), 2)

    def y_of(size: float) -> float:
        return y_of_power(math.log10(min(size, _GREATEST_DISTANCE))) if size else _EQUAL_AT

    lines = []
    for curve in curves:
        lines.append(Line(curve, [(x_of(step), y_of(size)) for step, size in curve.distances.items()]))
    powers = range(0, last_power + 1, math.ceil(last_power / _MOST_TICKS))
    exponents = range(int(top), bottom - 1, -math.ceil((int(top) - bottom) / _MOST_TICKS))
    distances = [Tick(y_of_power(power), f"1e{power}" if power else "1") for power in exponents]
    steps = [Tick(x_of(1 << power), _step_label(1 << power)) for power in powers]
    return Plot(lines, steps, [*distances, Tick(_EQUAL_AT, "equal")])

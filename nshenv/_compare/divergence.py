"""At which step two runs part, going by their marks, and whether that is rounding.

The final weights cannot tell rounding from a real change, since training magnifies both. The first difference can.
"""

import base64
import binascii
import hashlib
import statistics
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._system.text import listing
from .distance import relative_sizes, spread_of

Track = dict[str, Any]
"""One optimizer's entry in `run.steps`."""

WEIGHTS = "weights"
GRADIENTS = "gradients"
# The most by which another order of summation moves a gradient. `tests/benchmarks/steps.py` measures these.
_ROUNDING_OF_GRADIENTS = {"float64": 1e-11, "float32": 3e-5, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 5e-2}
_LAST_PLACE = {"float64": 2**-52, "float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}
_MOST_MOVED_BY_ROUNDING = 0.05
"""The share of half-precision weights that one update may round the other way."""
_EARLY = 2
"""Up to this step, rounding has had no time to grow."""


@dataclass(frozen=True)
class Divergence:
    """Where two runs first differ."""

    step: int
    part: str
    """`weights`, as they were before that step, or `gradients`."""
    size: float
    """The greatest relative difference in any tensor's samples."""
    is_rounding: bool
    tensors: list[str]
    """Those that differ, the most different first."""
    optimizer: int = 0
    after_rounding: bool = False
    """Whether the runs differed by rounding before this."""
    start: int = 0
    """The steps that both had taken before they were resumed. `step` counts from there."""

    def _meaning(self) -> str:
        if self.is_rounding:
            return (
                "That is rounding, as from other threads, kernels or hardware, and no change to the training."
            )
        if self.step == 1 and self.part == WEIGHTS:
            return "They began with other weights, which usually means another seed or checkpoint."
        if self.step == 1:
            return "Equal weights gave other gradients, which usually means other data or order, dropout or loss."
        if self.step == 2 and self.part == WEIGHTS:
            return (
                "Equal gradients gave another update, which usually means another learning rate or optimizer."
            )
        since = f"since step {self.start + self.step // 2}"
        return f"Something changed {since}, which usually means a later batch, a schedule or an optimizer's setting."

    def __str__(self) -> str:
        of_optimizer = f" of optimizer {self.optimizer + 1}" * bool(self.optimizer)
        where = (
            f"step {self.start + self.step}{of_optimizer}, in the {self.part} of {listing(self.tensors, 3)}"
        )
        beyond = " by more than rounding" * self.after_rounding
        return f"The runs part{beyond} at {where}, by {self.size:.1g}. {self._meaning()}"

    def to_dict(self) -> dict[str, Any]:
        size = min(self.size, 2.0)  # JSON has no infinity, and finite numbers cannot differ by more.
        fields = {"step": self.start + self.step, "in": self.part, "size": size, "rounding": self.is_rounding}
        return fields | {"tensors": self.tensors}


def _samples(track: Track, step: int, part: str) -> list[Sequence[float]]:
    """Return the samples of each tensor at a mark."""
    data = base64.b64decode(track["marks"][str(step)][part])
    format = "d" if track["dtype"] == "float64" else "f"
    values = struct.unpack(f"<{len(data) // struct.calcsize(format)}{format}", data)
    count = len(values) // len(track["tensors"])
    return [values[start : start + count] for start in range(0, len(values), count)]


def _sizes(first: list[Sequence[float]], second: list[Sequence[float]]) -> list[float]:
    spreads = {str(index): spread_of(*pair) for index, pair in enumerate(zip(first, second, strict=True))}
    return list(relative_sizes(spreads).values())


def _common_steps(tracks: Sequence[Track]) -> list[int]:
    """Return the steps at which all have marks that can be compared: of the same tensors, and from the same start."""
    try:
        if len({repr((track["sizes"], track["start"], track["dtype"] == "float64")) for track in tracks}) > 1:
            return []
        steps = sorted(set.intersection(*(set(map(int, track["marks"])) for track in tracks)))
        # Runs that were resumed at an unknown step are known to be at the same one only by their weights.
        if tracks[0]["start"] is None and len({track["marks"]["1"][WEIGHTS] for track in tracks}) > 1:
            return []
        for track in tracks[:2]:
            for step in steps:
                _sizes(_samples(track, step, WEIGHTS), _samples(tracks[0], step, GRADIENTS))
            _ROUNDING_OF_GRADIENTS[track["precision"]], _LAST_PLACE[track["dtype"]], listing(track["tensors"])
    except (
        LookupError,
        TypeError,
        ValueError,
        ZeroDivisionError,
        AttributeError,
        struct.error,
        binascii.Error,
    ):
        return []  # The record is damaged.
    return steps


def _is_rounding(tracks: Sequence[Track], step: int, part: str, sizes: list[float]) -> bool:
    """Return whether a difference at a mark is no larger than rounding would be, had all before it been equal."""
    precision = min(_ROUNDING_OF_GRADIENTS[track["precision"]] for track in tracks)
    if len({track["precision"] for track in tracks}) > 1 or (
        step == 1 and part == WEIGHTS and max(sizes) > 1e-6
    ):
        return False
    if part == GRADIENTS:
        return max(sizes) <= precision
    last_place = _LAST_PLACE[tracks[0]["dtype"]]
    first, second = (_samples(track, step, WEIGHTS) for track in tracks)
    if tracks[0]["dtype"] in ("float16", "bfloat16"):
        moved = [
            one != other for pair in zip(first, second, strict=True) for one, other in zip(*pair, strict=True)
        ]
        return statistics.fmean(moved) <= _MOST_MOVED_BY_ROUNDING and max(sizes) <= 2 * last_place
    # Steps with no mark may have had gradients that were rounded otherwise. If it took long to show, that is rare.
    update = max(_sizes(first, _samples(tracks[0], step // 2, WEIGHTS))) if step > _EARLY else 0.0
    return max(sizes) <= max(4 * last_place, precision * update / (1 if step <= 2 * _EARLY else 10))


def _has_other_update(tracks: Sequence[Track], step: int) -> bool:
    """Return whether the weights moved from a mark to the next by far more than rounding at that mark explains."""
    before = _samples(tracks[0], step, WEIGHTS)
    first, second = (_samples(track, 2 * step, WEIGHTS) for track in tracks)
    ratios = []
    for tensors in zip(before, first, second, strict=True):
        for old, one, other in zip(*tensors, strict=True):
            noise = 2 * _LAST_PLACE[tracks[0]["dtype"]] * abs(old)
            if update := max(abs(one - old), abs(other - old)):
                ratios.append(max(abs(one - other) - noise, 0) / update)
    # Adam turns the rounding of a gradient near zero into a whole update. So it is the median that tells.
    return bool(ratios) and statistics.median(ratios) > 3 * _ROUNDING_OF_GRADIENTS[tracks[0]["precision"]]


def _at_mark(tracks: Sequence[Track], number: int, step: int, part: str) -> Divergence | None:
    if len({track["marks"][str(step)][part] for track in tracks}) == 1:
        return None
    sizes = _sizes(*(_samples(track, step, part) for track in tracks))
    if not any(sizes):
        return None  # Only a zero's sign, or a NaN's bits.
    ranked = sorted(zip(sizes, tracks[0]["tensors"], strict=True), key=lambda item: -item[0])
    names = [name for size, name in ranked if size]
    is_rounding = _is_rounding(tracks, step, part, sizes)
    return Divergence(step, part, max(sizes), is_rounding, names, number, start=tracks[0]["start"] or 0)


def _of_optimizer(tracks: Sequence[Track], number: int) -> Iterator[Divergence]:
    steps = _common_steps(tracks)
    differences = (_at_mark(tracks, number, step, part) for step in steps for part in (WEIGHTS, GRADIENTS))
    first = next(filter(None, differences), None)
    if first is None:
        return
    if first.is_rounding and (first.step, first.part) == (1, WEIGHTS):
        # The weights were drawn with other instructions. That explains no more of the gradients than rounding does.
        gradients = _at_mark(tracks, number, 1, GRADIENTS)
        if gradients and not gradients.is_rounding:
            yield replace(gradients, after_rounding=True)
    # Rounding may hide a real change that shows a little later, as Adam's betas cancel out of its first update.
    if first.is_rounding and first.step <= _EARLY and 2 * first.step in steps:
        update = _at_mark(tracks, number, 2 * first.step, WEIGHTS)
        if update and _has_other_update(tracks, first.step):
            yield replace(update, is_rounding=False, after_rounding=True)
    yield first


def divergence_of(first: Sequence[Track] | None, second: Sequence[Track] | None) -> Divergence | None:
    """Return where two runs' marks first differ; None if they do not, or cannot be compared."""
    by_optimizer = (
        _of_optimizer(pair, number)
        for number, pair in enumerate(zip(first or (), second or (), strict=False))
    )
    found = list(filter(None, (next(items, None) for items in by_optimizer)))
    if not found:
        return None
    earliest = min(item.step for item in found)
    # What one optimizer's rounding does to another's later steps is no cause.
    last_telling = 2 * earliest if earliest <= _EARLY else earliest
    early = [item for item in found if item.step <= (last_telling if item.after_rounding else earliest)]
    return min(early, key=lambda item: (item.is_rounding, item.step, item.part != WEIGHTS))


def last_common_step(first: Sequence[Track] | None, second: Sequence[Track] | None) -> int:
    """Return the last step at which two runs' first optimizers can be compared; 0 if there is none."""
    return max(_common_steps([first[0], second[0]]), default=0) if first and second else 0


def distances_by_step(first: Sequence[Track] | None, second: Sequence[Track] | None) -> dict[int, float]:
    """Return how far the weights of two runs' first optimizers lie apart at each mark."""
    if not first or not second:
        return {}
    tracks = [first[0], second[0]]
    return {
        step: max(_sizes(*(_samples(track, step, WEIGHTS) for track in tracks)))
        for step in _common_steps(tracks)
    }


def comparable_digests(runs: Sequence[Sequence[Track]]) -> list[str] | None:
    """Return a digest for each run of the marks that all have; None if they have none in common."""
    by_optimizer = [(tracks, _common_steps(tracks)) for tracks in zip(*runs, strict=False)]
    if not any(steps for _, steps in by_optimizer):
        return None
    digests = []
    for index in range(len(runs)):
        marks = [tracks[index]["marks"].get(str(step)) for tracks, steps in by_optimizer for step in steps]
        # `repr` of such long texts is slow.
        texts = [
            str(part) for mark in marks for part in (mark.values() if isinstance(mark, dict) else [mark])
        ]
        digests.append(hashlib.sha256(" ".join(texts).encode()).hexdigest())
    return digests

"""Delta debugging: from a set of differences that is bad to a smallest one that still is."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


class Verdict(enum.Enum):
    GOOD = "good"
    BAD = "bad"
    UNKNOWN = "cannot be judged"


def without(items: Sequence[_T], left_out: Sequence[_T]) -> list[_T]:
    return [item for item in items if item not in left_out]


def smallest_bad(items: Sequence[_T], judge: Callable[[list[_T]], Verdict], likely: int = 0) -> list[_T]:
    """Return a bad subset from which no item can be taken, given that all the items are bad and none is not.

    Each round halves its way to the last item that is needed, so k causes among n take about k log n trials.
    The first `likely` items are tried alone first. `judge` should remember its answers.
    """
    needed: list[_T] = []
    rest = list(items)
    while rest and not (needed and judge(needed) is Verdict.BAD):
        # With what is needed, the first `enough` of the rest are bad, and the first `too_few` are not.
        too_few, enough = 0, len(rest)
        while enough - too_few > 1:
            count = likely if too_few < likely < enough else (too_few + enough) // 2
            if judge([*rest[:count], *needed]) is Verdict.BAD:
                enough = count
            else:
                too_few = count
        needed.insert(0, rest[enough - 1])
        rest = rest[: enough - 1]
    # An item may have been needed only so that another, which is now gone, could be judged.
    while len(needed) > 1:
        smaller = (without(needed, [item]) for item in needed)
        still_bad = next((subset for subset in smaller if judge(subset) is Verdict.BAD), None)
        if still_bad is None:
            break
        needed = still_bad
    return needed


def to_blame(needed: list[_T], judge: Callable[[list[_T]], Verdict]) -> list[_T]:
    """Return those of a smallest bad set without which it is good. The others only let it install or start.

    If no part of the set can be judged, its items cannot be told apart, and all are returned.
    """
    return [item for item in needed if judge(without(needed, [item])) is Verdict.GOOD] or needed

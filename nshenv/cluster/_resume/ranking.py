"""How far training had come at a checkpoint, and which of two may be the newer."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..._system.text import natural_key
from ..._system.time_limit import keep_alive
from .candidates import HAS_A_NUMBER
from .checkpoints import outermost_step, stored_step, training_keys
from .formats import begins_as_saved_state, hold_same_state, is_cut_off, is_state
from .layouts import layouts_named

# Not `loss_step=0.5`, which is a metric.
_STEP_IN_NAME = re.compile(
    r"""(?x) (?: (?:^|-|global_)step[=_-]? | ^iter[_-]? | ^checkpoint- )
    (?P<digits> [0-9]{1,18} (?:,[0-9]{3}(?![0-9]))* ) (?![0-9])
    (?P<rounding> (?:\.[0-9]+)? (?:[eE]\+?[0-9]{1,2})? ) (?P<unit> [kKmM]? )"""
)
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
_EPOCH_IN_NAME = re.compile(r"(?i)(?<![a-z])(?:epoch|ep)[=_-]?([0-9]{1,18})(?![0-9]|\.[0-9])")
_NAMED_FOR_RESUMING = re.compile(
    r"(?i)(?<![a-z])(last|latest|current|resume|checkpoint|ckpt|chkpt|snapshot)(?![a-z])"
)
_NUMBERED_STATE = re.compile(
    r"(?i)(model|weights|state|(?<![a-z])(epoch|step|iter|ep))[_=-]?[0-9]+(?![0-9]|-of-)"
)
_OPTIMIZER_KEYS = frozenset({"param_groups", "optimizer", "optimizer_states", "optimizer_state_dict"})


class Position(NamedTuple):
    """How far training had come at a checkpoint; -1 where that is not known."""

    step: int = -1
    ordinal: int = -1
    """The number of an epoch or of a save, which orders checkpoints that have no step."""
    is_guess: bool = False
    """Whether the step is just the last number in a name, which may count something else."""


def position_of(path: Path, folder: Path, by_any_number: bool) -> Position:
    """Return how far training had come at one of a folder's checkpoints."""
    keep_alive()
    is_split = path.parent != folder and path.is_relative_to(folder)
    name = str(path.relative_to(folder)) if is_split else path.name
    if match := _STEP_IN_NAME.search(name):
        digits = match["digits"].replace(",", "")
        if not match["rounding"] and not match["unit"]:
            return Position(int(digits))
        # `step=1e+03` and `step_10k` may be rounded, so the step inside comes first.
        rounded = round(float(digits + match["rounding"]) * _UNITS[match["unit"].lower()])
        return Position(stored_step(path) or rounded)
    # The number in `hpc_ckpt_3.ckpt` or `epoch=3.ckpt` is no step, so look inside.
    if name.endswith(".ckpt"):
        step = stored_step(path)
        return Position() if step is None else Position(step)
    for _, match in layouts_named(name):
        groups = match.groupdict()
        if "step" in groups:
            return Position(int(groups["step"]))
        if "count" in groups and not by_any_number:
            return Position(ordinal=int(groups["count"]))
    numbers = re.findall(r"[0-9]{1,18}", re.sub(r"[0-9]+\.[0-9]+", "", name)) if by_any_number else []
    if numbers:
        return Position(int(numbers[-1]), is_guess=True)
    step = outermost_step(path)
    return Position() if step is None else Position(step)


def epoch_of(path: Path) -> int:
    """Return the epoch in a checkpoint's name; -1 if there is none."""
    match = _EPOCH_IN_NAME.search(path.name)
    return int(match[1]) if match else -1


def _with_epochs_in_order(ordered: list[Path], position: dict[Path, Position]) -> list[Path]:
    """Let those that tell only their epoch swap places by it. One such as `last.ckpt` keeps its place by time."""
    epochs = {
        path: epoch_of(path) for path in ordered if position[path] == Position() and epoch_of(path) >= 0
    }
    by_epoch = iter(sorted(epochs, key=epochs.__getitem__, reverse=True))
    return [next(by_epoch) if path in epochs else path for path in ordered]


def newest_first(folder: Path, paths: list[Path], by_any_number: bool) -> list[tuple[Path, Position]]:
    """Order a folder's checkpoints. With `by_any_number`, the last number in any name is a step."""
    position = {path: position_of(path, folder, by_any_number) for path in paths}

    def age(path: Path) -> tuple[object, ...]:
        keep_alive()
        try:
            # A link such as `last.ckpt` yields to the file of the same step.
            return (position[path][:2], not path.is_symlink(), path.stat().st_mtime, natural_key(path.name))
        except OSError:
            return (Position()[:2], False, 0.0, [])

    ordered = _with_epochs_in_order(sorted(paths, key=age, reverse=True), position)
    return [(path, position[path]) for path in ordered]


def _time_of(path: Path) -> float:
    keep_alive()
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0.0


@dataclass(frozen=True)
class RankedCheckpoint:
    """A checkpoint, to be compared with those of other folders."""

    path: Path
    position: Position

    @classmethod
    def of(cls, path: Path, folder: Path, by_any_number: bool) -> "RankedCheckpoint":
        return cls(path, position_of(path, folder, by_any_number))

    def lead_over(self, other: "RankedCheckpoint") -> int | None:
        """Return by how much this is ahead of another, or None if their numbers cannot be compared."""
        numbers = [
            (self.position.step, other.position.step),
            (self.position.ordinal, other.position.ordinal),
            (epoch_of(self.path), epoch_of(other.path)),
        ]
        for own, others in numbers:
            if min(own, others) >= 0:
                return own - others
        return None

    def continues(self, earlier: "RankedCheckpoint") -> bool:
        """Return whether this is further on than another, and in a form that the same code would load."""
        is_same_form = self.path.is_dir() == earlier.path.is_dir()
        if self.path.is_file() and self.path.suffix != earlier.path.suffix:
            is_same_form = False
        return is_same_form and (self.lead_over(earlier) or 0) > 0

    def was_written_after(self, other: "RankedCheckpoint") -> bool:
        return _time_of(self.path) > _time_of(other.path)

    def may_be_newer_than(self, chosen: "RankedCheckpoint") -> bool:
        """Return whether this may be the newer. Its time never rules that out, since a copy's may be wrong."""
        lead = self.lead_over(chosen)
        if lead is None:
            return not hold_same_state(self.path, chosen.path)
        if lead >= 0:
            return lead > 0
        # Another phase of the run may count its steps afresh.
        is_same_count = self.path.parent == chosen.path.parent and not self.position.is_guess
        return not is_same_count and self.was_written_after(chosen)


def is_later_save(other: RankedCheckpoint, chosen: RankedCheckpoint) -> bool:
    """Return whether a file such as `last.pt` holds a later step than a numbered one, and all that that holds."""
    if HAS_A_NUMBER.match(other.path.stem) or not other.continues(chosen):
        return False
    if not _NAMED_FOR_RESUMING.search(other.path.stem) and not other.path.stem.startswith("best"):
        return False
    return training_keys(other.path) >= training_keys(chosen.path)


def could_be_resumed(path: Path, chosen: Path) -> bool:
    """Return whether a lookalike may be a whole checkpoint, and not an exported model or a file of predictions."""
    keep_alive()
    if is_state(path) and path.is_file() and is_cut_off(path):
        return False
    keys = training_keys(path)
    chosen_keys = training_keys(chosen)
    if keys and not keys & _OPTIMIZER_KEYS and chosen_keys & _OPTIMIZER_KEYS:
        return False  # It holds weights only.
    if _NAMED_FOR_RESUMING.search(path.stem) or path.suffix == ".ckpt" or keys & _OPTIMIZER_KEYS:
        return True
    if not _NUMBERED_STATE.search(f"{path.parent.name}/{path.name}"):
        return False
    return not begins_as_saved_state(path) or keys >= chosen_keys

"""One checkpoint: whether it is whole, how far training had come at it, and whether it may be newer than another."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ..._regex import regex
from ..._system.text import natural_key
from ..._system.time_limit import keep_alive
from ..._system.torch_archive import SHARDED_META
from . import formats
from .formats import IncompleteError, UnknownLayoutError, is_cut_off, is_state, keys_in, stored_step
from .layouts import LAYOUTS, STAGE, CheckpointLayout, contents_of, first_match, layout_of, layouts_named

HAS_A_NUMBER = regex(r"(?!\.).*[0-9]")
# Not `loss_step=0.5`, which is a metric.
_STEP_IN_NAME = regex(
    r"""(?x) (?: (?:^|-|global_)step[=_-]? | ^iter[_-]? | ^checkpoint- )
    (?P<digits> [0-9]{1,18} (?:,[0-9]{3}(?![0-9]))* ) (?![0-9])
    (?P<rounding> (?:\.[0-9]+)? (?:[eE]\+?[0-9]{1,2})? ) (?P<unit> [kKmM]? )"""
)
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
_EPOCH_IN_NAME = regex(r"(?i)(?<![a-z])(?:epoch|ep)[=_-]?([0-9]{1,18})(?![0-9]|\.[0-9])")
_NAMED_FOR_RESUMING = regex(
    r"(?i)(?<![a-z])(last|latest|current|resume|checkpoint|ckpt|chkpt|snapshot)(?![a-z])"
)
_NUMBERED_STATE = regex(r"(?i)(model|weights|state|(?<![a-z])(epoch|step|iter|ep))[_=-]?[0-9]+(?![0-9]|-of-)")
# `param_groups` is in every optimizer's state, and `_metadata` in every module's.
_OPTIMIZER_KEYS = frozenset({"param_groups", "optimizer", "optimizer_states", "optimizer_state_dict"})
TRAINING_KEYS = _OPTIMIZER_KEYS | {"_metadata", "state_dict", "model_state_dict", "model"}
_STEP_KEYS = ("global_step", "step", "iteration", "iter_num")
_FIRST_VALUES = 64
_VALUES_OF_A_MODEL = 2_000_000


def _lightning_step(path: Path) -> int:
    """Return the `global_step` in a Lightning checkpoint, or -1: among its first keys, or after DeepSpeed's own."""
    if not os.path.isdir(path):
        return stored_step(path, ["global_step"], _FIRST_VALUES)
    of_deepspeed = min(path.glob("checkpoint/*mp_rank_00_model_states.pt"), default=None)
    if of_deepspeed:
        return stored_step(of_deepspeed, ["global_step"], _VALUES_OF_A_MODEL)
    return stored_step(path / SHARDED_META, ["global_step"], _FIRST_VALUES)


def stage_count(*folders: Path) -> int:
    """Return one more than the highest `pp<k>` in any of some folders, or 0 if there is none."""
    names: list[str] = []
    for folder in folders:
        keep_alive()
        with contextlib.suppress(OSError):
            names += filter(STAGE.fullmatch, os.listdir(folder))
    return max((int(name.removeprefix("pp")) + 1 for name in names), default=0)


class Checkpoint:
    """A file or a folder that may be a checkpoint. Its `step`, `ordinal` and `epoch` are -1 where not known."""

    def __init__(self, path: Path, folder: Path, by_any_number: bool = False) -> None:
        """`folder` is where its name begins. With `by_any_number`, the last number in any name is a step."""
        keep_alive()
        self.path = path
        self.is_folder = os.path.isdir(path)
        self.ordinal = -1
        """The number of an epoch or of a save, which orders checkpoints that have no step."""
        self.is_guess = False
        """Whether the step is just the last number in a name, which may count something else."""
        is_split = path.parent != folder and path.is_relative_to(folder)
        self.step = self._find_step(str(path.relative_to(folder)) if is_split else path.name, by_any_number)
        epoch = _EPOCH_IN_NAME.search(path.name)
        self.epoch = int(epoch[1]) if epoch else -1
        self.numbers = (self.step, self.ordinal, self.epoch)
        try:
            self.time = os.path.getmtime(path)
            # A link such as `last.ckpt` yields to the file of the same step.
            self.rank = (self.step, self.ordinal, not path.is_symlink(), self.time, natural_key(path.name))
        except OSError:
            self.time = 0.0
            self.rank = (-1, -1, False, 0.0, [])

    def _find_step(self, name: str, by_any_number: bool) -> int:
        if match := _STEP_IN_NAME.search(name):
            digits = match["digits"].replace(",", "")
            if not match["rounding"] and not match["unit"]:
                return int(digits)
            # `step=1e+03` and `step_10k` may be rounded, so the step inside comes first.
            rounded = round(float(digits + match["rounding"]) * _UNITS[match["unit"].lower()])
            stored = _lightning_step(self.path)
            return stored if stored > 0 else rounded
        # The number in `hpc_ckpt_3.ckpt` or `epoch=3.ckpt` is no step, so look inside.
        if name.endswith(".ckpt"):
            return _lightning_step(self.path)
        for _, match in layouts_named(name):
            if "step" in match.groupdict():
                return int(match["step"])
            if "count" in match.groupdict() and not by_any_number:
                self.ordinal = int(match["count"])
                return -1
        numbers = re.findall(r"[0-9]{1,18}", re.sub(r"[0-9]+\.[0-9]+", "", name))
        self.is_guess = by_any_number and bool(numbers)
        return int(numbers[-1]) if self.is_guess else stored_step(self.path, _STEP_KEYS, _VALUES_OF_A_MODEL)

    # What it holds

    @functools.cached_property
    def contents(self) -> list[str]:
        return sorted(contents_of(self.path)) if self.is_folder else []

    @functools.cached_property
    def layout(self) -> CheckpointLayout | None:
        return layout_of(os.path.basename(os.path.realpath(self.path)), self.contents)

    @functools.cached_property
    def keys(self) -> set[str]:
        """Those in a torch archive that show a model's or an optimizer's state."""
        return keys_in(self.path, TRAINING_KEYS)

    @functools.cached_property
    def _state_files(self) -> dict[str, str]:
        """Keyed by their paths without the step in a folder such as DeepSpeed's."""
        names = (name for name in self.contents if is_state(name) and not name.endswith(".distcp"))
        return {re.sub(r"^global_step[0-9]+/", "global_step/", name): name for name in names}

    # Whether it is whole

    def check(self, most_stages: Callable[[], int] = lambda: 0) -> None:
        """Raise `IncompleteError` if it cannot be used. A pipelined one must have `most_stages()` stages."""
        path = self.path.resolve()
        for known in LAYOUTS:
            known.check_beside(path)
        if not self.is_folder:
            formats.check_archive(path)
            return
        if not self.contents:
            raise IncompleteError("it is empty, so the save did not finish")
        layout = self.layout
        if layout is None:
            raise UnknownLayoutError("its layout is unknown; if it is one of your own, pass is_complete")
        if marker := first_match(layout.unfinished, self.contents):
            raise IncompleteError(f"{marker} marks it as unfinished")
        for description, pattern in layout.required.items():
            if not first_match(pattern, self.contents):
                raise IncompleteError(f"it has no {description}, so {layout.framework} cannot resume from it")
        layout.check(path)
        stages = stage_count(path)
        self._check_contents(path, max(most_stages(), stages) if stages else 0)

    def _check_contents(self, folder: Path, stages: int) -> None:
        """Check each file by its format, and each folder of shards against its marker."""
        sharded = {folder / f"pp{number}" for number in range(stages)}
        for name in self.contents:
            keep_alive()
            path = folder / name
            if formats.DCP_FILE.fullmatch(path.name):
                sharded.add(path.parent)
            elif not path.name.startswith(".") and not path.is_dir():
                formats.check_file(path)
        for part in sorted(sharded):
            if not part.is_dir():
                raise IncompleteError(
                    f"stage {part.name} of {stages} is missing (if the number of stages changed, give it)"
                )
            try:
                formats.check_dcp(part)
            except IncompleteError as error:
                raise type(error)(str(error) if part == folder else f"in {part.name}, {error}") from None

    def was_never_finished(self) -> bool:
        """Return whether this is a numbered folder whose save was certainly stopped, so that it never could be loaded.

        It then lacks the file that is written last, and another is cut off. Either alone may be damage to a finished
        save. So may a truncated file that is a checkpoint by itself, or it may have replaced a whole one.
        """
        named = [layout for layout, match in layouts_named(self.path.name) if match.groupdict()]
        if not named or not self.is_folder:
            return False
        layout = self.layout or named[0]
        is_marked = ".orbax-checkpoint-tmp" in self.path.name or first_match(layout.unfinished, self.contents)
        if is_marked or not self.contents:
            return True
        if layout.last is None or first_match(layout.last, self.contents):
            return False
        files = [self.path / name for name in self.contents if is_state(name)]
        cut_off = [is_cut_off(file) for file in files if file.is_file()]
        # Without the framework's signs it may be a script's own layout, in which any whole file is of use.
        return any(cut_off) and (self.layout is not None or all(cut_off))

    # Beside another

    def files_lost_since(self, previous: "Checkpoint") -> list[str]:
        """Return the files of state that an earlier checkpoint of the same layout has, and this one lacks.

        There are none if it has others in their place, as when the weights are now split in another way.
        """
        try:
            if previous.layout is not self.layout:
                return []
        except OSError:
            return []  # The earlier one may be being removed.
        new_suffixes = {Path(key).suffix for key in self._state_files.keys() - previous._state_files.keys()}
        lost = [name for key, name in previous._state_files.items() if key not in self._state_files]
        if ".safetensors" in new_suffixes:
            lost = [name for name in lost if "model" not in name]
        return [name for name in lost if Path(name).suffix not in new_suffixes]

    def is_of_another_layout(self, usable: "Checkpoint") -> bool:
        """Return whether this holds state in no known layout, and is not merely the start of one like `usable`."""
        try:
            names = [name for key, name in self._state_files.items() if key not in usable._state_files]
            files = [self.path / name for name in names]
            return self.layout is None and any(file.is_file() and not is_cut_off(file) for file in files)
        except OSError:
            return False  # Its check has said that it cannot be read.

    def lead_over(self, other: "Checkpoint") -> int | None:
        """Return by how much this is ahead of another, or None if their numbers cannot be compared."""
        for own, others in zip(self.numbers, other.numbers, strict=True):
            if min(own, others) >= 0:
                return own - others
        return None

    def continues(self, earlier: "Checkpoint") -> bool:
        """Return whether this is further on than another, and in a form that the same code would load."""
        has_same_suffix = self.is_folder or self.path.suffix == earlier.path.suffix
        return self.is_folder == earlier.is_folder and has_same_suffix and (self.lead_over(earlier) or 0) > 0

    def may_be_newer_than(self, chosen: "Checkpoint") -> bool:
        """Return whether this may be the newer. Its time never rules that out, since a copy's may be wrong."""
        keep_alive()
        lead = self.lead_over(chosen)
        if lead is None:
            return not formats.hold_same_state(self.path, chosen.path)
        if lead >= 0:
            return lead > 0
        # Another phase of the run may count its steps afresh.
        is_same_count = self.path.parent == chosen.path.parent and not self.is_guess
        return not is_same_count and self.time > chosen.time

    def is_later_save(self, chosen: "Checkpoint") -> bool:
        """Return whether this is a file such as `last.pt` beside a numbered one, with a later step and all its keys."""
        stem = self.path.stem
        if self.path.parent != chosen.path.parent or HAS_A_NUMBER.match(stem) or not self.continues(chosen):
            return False
        return bool(_NAMED_FOR_RESUMING.search(stem) or stem.startswith("best")) and self.keys >= chosen.keys

    def could_replace(self, chosen: "Checkpoint") -> bool:
        """Return whether this may be a whole checkpoint, and not an exported model or a file of predictions."""
        keep_alive()
        path = self.path
        if is_state(path) and path.is_file() and is_cut_off(path):
            return False
        if self.keys and not self.keys & _OPTIMIZER_KEYS and chosen.keys & _OPTIMIZER_KEYS:
            return False  # It holds weights only.
        if _NAMED_FOR_RESUMING.search(path.stem) or path.suffix == ".ckpt" or self.keys & _OPTIMIZER_KEYS:
            return True
        if not _NUMBERED_STATE.search(f"{path.parent.name}/{path.name}"):
            return False
        return not formats.begins_as(path) or self.keys >= chosen.keys


def newest_first(folder: Path, paths: Iterable[Path], by_any_number: bool) -> list[Checkpoint]:
    """Return a folder's checkpoints in order."""
    ordered = [Checkpoint(path, folder, by_any_number) for path in paths]
    ordered.sort(key=lambda item: item.rank, reverse=True)
    # Those that tell only their epoch swap places by it. One such as `last.ckpt` keeps its place by time.
    places = [place for place, item in enumerate(ordered) if max(item.step, item.ordinal) < 0 <= item.epoch]
    by_epoch = sorted((ordered[place] for place in places), key=lambda item: item.epoch, reverse=True)
    for place, item in zip(places, by_epoch, strict=True):
        ordered[place] = item
    return ordered

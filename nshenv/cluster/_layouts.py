"""How each framework names its checkpoints, and marks them as complete, unfinished or secondary."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from . import _trackers as trackers
from ._dcp import DCP_FILE, SHARD, STAGE

Test = Callable[[Path], str | None]

_STEP = r"(?P<step>[0-9]{1,18})"
_COUNT = r"(?P<count>[0-9]{1,18})"
_WEIGHTS = r".*\.(safetensors|distcp)|(.*/)?[^/]*(model|weights)[^/]*\.(bin|pt)"


@dataclass(frozen=True)
class Layout:
    """One framework's checkpoints. Every string but `framework` is a pattern that must match in full."""

    framework: str
    name: str
    """A checkpoint's name. The group `step` is its step; `count` only orders, as an epoch does."""
    signs: str | None = None
    """A path within a folder by which this framework is known to have written it, whatever its name."""
    needs: Mapping[str, str] = field(default_factory=dict)
    """What a complete folder holds: a description, and a path within it."""
    last: str | None = None
    """The path within a folder that a save writes last."""
    unfinished: str | None = None
    """A path within a folder that marks it as unfinished."""
    secondary: str | None = None
    """The name of a file that accompanies a checkpoint or is a part of one, and is not to be resumed from."""
    test: Test | None = None
    """A further test of a folder with the signs."""
    test_beside: Test | None = None
    """A test of what lies beside a checkpoint, for all of them, since the content may be another's."""
    name_needs_signs: bool = False
    """Other things have such names too, so the name counts only with the signs."""
    signs_need_name: bool = False
    """Other layouts have such files too, so the signs count only with the name."""


# A folder is of the first layout whose signs it has, so a framework stands before those that it builds on.
LAYOUTS = (
    Layout(
        "Lightning",
        name=r"[^.].*\.ckpt",
        signs=rf"meta\.pt|\.metadata|{SHARD}",
        signs_need_name=True,
        needs={"meta.pt": r"meta\.pt", ".metadata": r"(.*/)?(__0)?\.metadata"},
    ),
    Layout(
        "Megatron",
        name=rf"iter[_-]?{_STEP}",
        signs=r"mp_rank_[0-9_]+|common\.pt",
        signs_need_name=True,
        needs={"metadata.json or model_optim_rng.pt": r"metadata\.json|.*/model_optim_rng\.pt"},
        secondary=r"latest_checkpointed_iteration\.txt|latest_train_state\.pt",
        test_beside=trackers.megatron_tracker_fault,
    ),
    Layout(
        "NeMo",
        name=r".+--[^=]+=.+",
        name_needs_signs=True,
        signs=rf"(weights/)?(common\.pt|metadata\.json|{SHARD})",
        signs_need_name=True,
        needs={"metadata.json": r"(weights/)?metadata\.json"},
        secondary=r".*-EMA(\.ckpt)?|.*-unfinished",
        test_beside=trackers.nemo_marker_fault,
    ),
    Layout(
        "torch.distributed.checkpoint",
        name=rf"(global_)?step[_-]?{_STEP}",
        signs=rf"{DCP_FILE.pattern}|{STAGE.pattern}",
        last=r"(.*/)?(__[0-9]+)?\.metadata",
        secondary=DCP_FILE.pattern,
    ),
    Layout(
        "Hugging Face",
        name=rf"checkpoint-{_STEP}",
        signs=r"trainer_state\.json|training_args\.bin|checkpoint-is-incomplete\.txt",
        needs={
            "trainer_state.json": r"trainer_state\.json",
            "weights": _WEIGHTS,
            "optimizer state (as with save_only_model)": r"[^/]*optimizer.*|global_step[0-9]+/.*",
        },
        last=r"trainer_state\.json",
        unfinished=r"checkpoint-is-incomplete\.txt",
        secondary=r"trainer_state\.json",
        test=trackers.trainer_state_fault,
    ),
    Layout(
        "Accelerate",  # And diffusers, whose training scripts save through it.
        name=rf"(checkpoint|epoch)_{_COUNT}",
        signs=r"random_states_[0-9]+\.pkl|(optimizer|scheduler)\.bin",
        needs={"random_states_0.pkl": r"random_states_0\.pkl", "weights": _WEIGHTS},
        test=trackers.accelerate_optimizer_fault,
        last=r"random_states_[0-9]+\.pkl",
    ),
    Layout(
        "DeepSpeed",
        name=rf"global_step{_STEP}",
        signs=r"[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt",
        needs={"model states": r".*_model_states\.pt"},
        test=trackers.deepspeed_tag_fault,
    ),
    Layout(
        "DeepSpeed, a folder per save",  # As Lightning uses it.
        name=r"[^.].*\.ckpt",
        signs=r"[^/]+/[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt",
        test=trackers.deepspeed_folder_fault,
    ),
    Layout(
        "torchtitan",  # Its other format is torch.distributed.checkpoint's.
        name=rf"step-{_STEP}",
        signs=r"(sharded/)?metadata\.pkl|(model|optimizer)_[0-9]+\.pt|model\.safetensors\.index\.json",
        signs_need_name=True,
        needs={"metadata.pkl (as in a final export)": r"metadata\.pkl"},
    ),
    Layout(
        "Composer",  # A file, or a folder of torch.distributed.checkpoint's.
        name=rf"ep[0-9]+-ba{_STEP}(-rank0\.pt)?",
        secondary=r"ep[0-9]+-ba[0-9]+-rank[1-9][0-9]*\.pt|latest-rank[0-9]+(\.pt)?",
    ),
    Layout(
        "Orbax",
        name=rf"([a-z]+_)?{_STEP}(\.orbax-checkpoint-tmp.*)?",
        name_needs_signs=True,
        signs=r"_CHECKPOINT_METADATA|commit_success\.txt",
        secondary=r"_(CHECKPOINT_)?METADATA",
        test=trackers.orbax_commit_fault,
    ),
    Layout("torch.save", name=rf"((global_)?step|iter)[_-]?{_STEP}\.pth?"),
)

_NAMES = [(layout, re.compile(layout.name)) for layout in LAYOUTS]
_SECONDARY = re.compile("|".join(layout.secondary for layout in LAYOUTS if layout.secondary))


def layouts_named(name: str) -> list[tuple[Layout, re.Match[str]]]:
    """Return the layouts whose checkpoints have such a name, each with its match."""
    matches = ((layout, pattern.fullmatch(name)) for layout, pattern in _NAMES)
    return [(layout, match) for layout, match in matches if match]


def is_secondary(name: str) -> bool:
    """Return whether a name is that of a file which only accompanies a checkpoint, or is a part of one."""
    return _SECONDARY.fullmatch(name) is not None


def first_match(pattern: str | None, contents: list[str]) -> str | None:
    """Return the first of a folder's paths that a pattern of a layout matches."""
    return next(filter(re.compile(pattern).fullmatch, contents), None) if pattern else None


def layout_of(name: str, contents: list[str]) -> Layout | None:
    """Return the layout of a folder with this name and these paths within it, or None if it is unknown."""
    for layout, pattern in _NAMES:
        if layout.signs_need_name and not pattern.fullmatch(name):
            continue
        if first_match(layout.signs, contents):
            return layout
    return None

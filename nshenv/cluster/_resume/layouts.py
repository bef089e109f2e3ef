"""How each framework names its checkpoints, and marks them as complete, unfinished or secondary.

Each `check_` function reads the small files in which a framework notes a save, and raises `IncompleteError`.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..._regex import regex
from ..._system.files import read_text
from ..._system.time_limit import keep_alive
from .formats import DCP_FILE, SHARD, IncompleteError, json_field

_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_ZERO_FILE = regex(r".*zero_pp_rank_([0-9]{1,9})_?(mp_rank_[0-9]+)_optim_states\.pt")
STAGE = regex(r"pp[0-9]{1,5}")
_STEP = r"(?P<step>[0-9]{1,18})"
_COUNT = r"(?P<count>[0-9]{1,18})"
_WEIGHTS = r".*\.(safetensors|distcp)|(.*/)?[^/]*(model|weights)[^/]*\.(bin|pt)"


def _number_after(prefix: str, name: str) -> int | None:
    match = re.fullmatch(prefix + "([0-9]{1,18})", name)
    return int(match[1]) if match else None


def _text_of(path: Path) -> str | None:
    return read_text(path, 256) if path.is_file() else None


def check_trainer_state(folder: Path) -> None:
    """Hugging Face writes `trainer_state.json` last, with the step that is in the folder's name."""
    stored = json_field(folder / "trainer_state.json", "global_step")
    if stored is None:
        raise IncompleteError("its trainer_state.json is truncated or damaged")
    if _number_after("checkpoint-", folder.name) not in (None, stored):
        raise IncompleteError("its trainer_state.json is of another step")


def check_accelerate_optimizer(folder: Path) -> None:
    """Accelerate saves the optimizer beside these files. A script's hooks or DeepSpeed may keep it elsewhere."""
    names = os.listdir(folder)
    is_plain_save = any(name in names for name in ("model.safetensors", "pytorch_model.bin", "scheduler.bin"))
    has_optimizer = any("optim" in name for name in names) or any(folder.glob("*/*_model_states.pt"))
    if is_plain_save and not has_optimizer:
        raise IncompleteError("it has no optimizer.bin, so it is not a complete save of Accelerate")


def check_megatron_tracker(folder: Path) -> None:
    """Megatron moves its tracker on to an iteration once every rank has saved it."""
    iteration = _number_after("iter_", folder.name)
    if iteration is None:
        return
    text = _text_of(folder.parent / _MEGATRON_TRACKER)
    # Only the format with a folder per rank has no marker of its own.
    if text is None and any(folder.glob("mp_rank_*/")):
        raise IncompleteError(f"there is no {_MEGATRON_TRACKER} beside it")
    tracked = iteration if text is None else _number_after("", text)
    if tracked is None or tracked < iteration:
        raise IncompleteError(f"{_MEGATRON_TRACKER} says {text!r}, so the save did not finish")


def check_deepspeed_tag(folder: Path) -> None:
    """DeepSpeed writes a tag's name to `latest`, beside it, once every rank has saved it."""
    latest = _text_of(folder.parent / "latest")
    if latest:
        step, latest_step = (_number_after(".*?", name) for name in (folder.name, latest))
        if step is not None and latest_step is not None and latest_step < step:
            raise IncompleteError(f"`latest` still says {latest}, so the save did not finish")
        return
    # ZeRO creates every rank's file before it fills any, so those files tell without `latest`.
    if not any(folder.glob("*_optim_states.pt")):
        raise IncompleteError("no `latest` names it as finished")
    ranks_by_part: dict[str, set[int]] = {}
    for match in filter(None, map(_ZERO_FILE.fullmatch, sorted(os.listdir(folder)))):
        ranks_by_part.setdefault(match[2], set()).add(int(match[1]))
    for ranks in ranks_by_part.values():
        if missing := set(range(len(ranks))) - ranks:
            raise IncompleteError(f"it has no optimizer state of ZeRO's rank {min(missing)}, and no `latest`")


def check_deepspeed_folder(folder: Path) -> None:
    """A folder that DeepSpeed saved into is loaded through the tag that its `latest` names."""
    tag = os.path.basename(_text_of(folder / "latest") or "")
    if not (tag and os.path.isdir(folder / tag) and any((folder / tag).glob("*_model_states.pt"))):
        raise IncompleteError("it has no `latest` that names a saved model, so the save did not finish")


def check_nemo_marker(path: Path) -> None:
    """NeMo keeps a marker beside a checkpoint while it writes or removes it."""
    marker = path.name.removesuffix(".ckpt").removesuffix("-EMA") + "-unfinished"
    if os.path.exists(path.parent / marker):
        raise IncompleteError(f"{marker} marks it as unfinished")


def check_orbax_commit(folder: Path) -> None:
    """Orbax notes its commit in the metadata and, on some stores or in newer releases, in a file."""
    if ".orbax-checkpoint-tmp" in folder.name:
        raise IncompleteError("it still has its temporary name, so the save did not finish")
    has_file = (folder / "commit_success.txt").exists()
    if not has_file and not json_field(folder / "_CHECKPOINT_METADATA", "commit_timestamp_nsecs"):
        raise IncompleteError("it was never committed, so the save did not finish")


@dataclass(frozen=True)
class CheckpointLayout:
    """One framework's checkpoints. Every string but `framework` is a pattern that must match in full."""

    framework: str
    name: str
    """A checkpoint's name. The group `step` is its step; `count` only orders, as an epoch does."""
    signs: str | None = None
    """A path within a folder by which this framework is known to have written it, whatever its name."""
    required: Mapping[str, str] = field(default_factory=dict)
    """What a complete folder holds: a description, and a path within it."""
    last: str | None = None
    """The path within a folder that a save writes last."""
    unfinished: str | None = None
    """A path within a folder that marks it as unfinished."""
    secondary: str | None = None
    """The name of a file that accompanies a checkpoint or is a part of one, and is not to be resumed from."""
    check: Callable[[Path], None] = lambda _: None
    """A further check of a folder with the signs."""
    check_beside: Callable[[Path], None] = lambda _: None
    """A check of what lies beside a checkpoint, for all of them, since the content may be another's."""
    name_needs_signs: bool = False
    """Other things have such names too, so the name counts only with the signs."""
    signs_need_name: bool = False
    """Other layouts have such files too, so the signs count only with the name."""


# A folder is of the first layout whose signs it has, so a framework stands before those that it builds on.
LAYOUTS = (
    CheckpointLayout(
        "Lightning",
        name=r"[^.].*\.ckpt",
        signs=rf"meta\.pt|\.metadata|{SHARD}",
        signs_need_name=True,
        required={"meta.pt": r"meta\.pt", ".metadata": r"(.*/)?(__0)?\.metadata"},
    ),
    CheckpointLayout(
        "Megatron",
        name=rf"iter[_-]?{_STEP}",
        signs=r"mp_rank_[0-9_]+|common\.pt",
        signs_need_name=True,
        required={"metadata.json or model_optim_rng.pt": r"metadata\.json|.*/model_optim_rng\.pt"},
        secondary=r"latest_checkpointed_iteration\.txt|latest_train_state\.pt",
        check_beside=check_megatron_tracker,
    ),
    CheckpointLayout(
        "NeMo",
        name=r".+--[^=]+=.+",
        name_needs_signs=True,
        signs=rf"(weights/)?(common\.pt|metadata\.json|{SHARD})",
        signs_need_name=True,
        required={"metadata.json": r"(weights/)?metadata\.json"},
        secondary=r".*-EMA(\.ckpt)?|.*-unfinished",
        check_beside=check_nemo_marker,
    ),
    CheckpointLayout(
        "torch.distributed.checkpoint",
        name=rf"(global_)?step[_-]?{_STEP}",
        signs=rf"{DCP_FILE.pattern}|{STAGE.pattern}",
        last=r"(.*/)?(__[0-9]+)?\.metadata",
        secondary=DCP_FILE.pattern,
    ),
    CheckpointLayout(
        "Hugging Face",
        name=rf"checkpoint-{_STEP}",
        signs=r"trainer_state\.json|training_args\.bin|checkpoint-is-incomplete\.txt",
        required={
            "trainer_state.json": r"trainer_state\.json",
            "weights": _WEIGHTS,
            "optimizer state (as with save_only_model)": r"[^/]*optimizer.*|global_step[0-9]+/.*",
        },
        last=r"trainer_state\.json",
        unfinished=r"checkpoint-is-incomplete\.txt",
        secondary=r"trainer_state\.json",
        check=check_trainer_state,
    ),
    CheckpointLayout(
        "Accelerate",  # And diffusers, whose training scripts save through it.
        name=rf"(checkpoint|epoch)_{_COUNT}",
        signs=r"random_states_[0-9]+\.pkl|(optimizer|scheduler)\.bin",
        required={"random_states_0.pkl": r"random_states_0\.pkl", "weights": _WEIGHTS},
        check=check_accelerate_optimizer,
        last=r"random_states_[0-9]+\.pkl",
    ),
    CheckpointLayout(
        "DeepSpeed",
        name=rf"global_step{_STEP}",
        signs=r"[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt",
        required={"model states": r".*_model_states\.pt"},
        check=check_deepspeed_tag,
    ),
    CheckpointLayout(
        "DeepSpeed, a folder per save",  # As Lightning uses it.
        name=r"[^.].*\.ckpt",
        signs=r"[^/]+/[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt",
        check=check_deepspeed_folder,
    ),
    CheckpointLayout(
        "torchtitan",  # Its other format is torch.distributed.checkpoint's.
        name=rf"step-{_STEP}",
        signs=r"(sharded/)?metadata\.pkl|(model|optimizer)_[0-9]+\.pt|model\.safetensors\.index\.json",
        signs_need_name=True,
        required={"metadata.pkl (as in a final export)": r"metadata\.pkl"},
    ),
    CheckpointLayout(
        "Composer",  # A file, or a folder of torch.distributed.checkpoint's.
        name=rf"ep[0-9]+-ba{_STEP}(-rank0\.pt)?",
        secondary=r"ep[0-9]+-ba[0-9]+-rank[1-9][0-9]*\.pt|latest-rank[0-9]+(\.pt)?",
    ),
    CheckpointLayout(
        "Orbax",
        name=rf"([a-z]+_)?{_STEP}(\.orbax-checkpoint-tmp.*)?",
        name_needs_signs=True,
        signs=r"_CHECKPOINT_METADATA|commit_success\.txt",
        secondary=r"_(CHECKPOINT_)?METADATA",
        check=check_orbax_commit,
    ),
    CheckpointLayout("torch.save", name=rf"((global_)?step|iter)[_-]?{_STEP}\.pth?"),
)

SECONDARY = regex("|".join(layout.secondary for layout in LAYOUTS if layout.secondary))
_NAMES = [(layout, re.compile(layout.name)) for layout in LAYOUTS]
_ENOUGH_TO_SHOW_SIGNS = 1000


def contents_of(folder: Path, goes_deeper: bool = True) -> Iterator[str]:
    """Yield the paths in a folder and then those in its subfolders, which is as deep as any layout goes."""
    subfolders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            keep_alive()
            yield entry.name
            if goes_deeper and entry.is_dir():
                subfolders.append(entry.name)
    for name in subfolders:
        yield from (f"{name}/{inner}" for inner in contents_of(folder / name, goes_deeper=False))


def layouts_named(name: str) -> list[tuple[CheckpointLayout, re.Match[str]]]:
    """Return the layouts whose checkpoints have such a name, each with its match."""
    matches = ((layout, pattern.fullmatch(name)) for layout, pattern in _NAMES)
    return [(layout, match) for layout, match in matches if match]


def first_match(pattern: str | None, contents: list[str]) -> str | None:
    """Return the first of a folder's paths that a pattern of a layout matches."""
    return next(filter(re.compile(pattern).fullmatch, contents), None) if pattern else None


def layout_of(name: str, contents: list[str]) -> CheckpointLayout | None:
    """Return the layout of a folder with this name and these paths within it, or None if it is unknown."""
    for layout, pattern in _NAMES:
        if (pattern.fullmatch(name) or not layout.signs_need_name) and first_match(layout.signs, contents):
            return layout
    return None


def apparent_layout(folder: Path) -> CheckpointLayout | None:
    """As `layout_of`, by the first paths in what may be a large folder of data. None if it cannot be listed."""
    try:
        return layout_of(folder.name, list(itertools.islice(contents_of(folder), _ENOUGH_TO_SHOW_SIGNS)))
    except OSError:
        return None

"""The small files in which frameworks note how far a save has come. Each test returns a fault, or None."""

import os
import re
from pathlib import Path

from .._system.files import read_text
from ._whole_files import json_field

_MEGATRON_TRACKER = "latest_checkpointed_iteration.txt"
_ZERO_FILE = re.compile(r".*zero_pp_rank_([0-9]{1,9})_?(mp_rank_[0-9]+)_optim_states\.pt")


def _number_after(prefix: str, name: str) -> int | None:
    match = re.fullmatch(prefix + "([0-9]{1,18})", name)
    return int(match[1]) if match else None


def _text_of(path: Path) -> str | None:
    return read_text(path, 256) if path.is_file() else None


def trainer_state_fault(folder: Path) -> str | None:
    """Hugging Face writes `trainer_state.json` last, with the step that is in the folder's name."""
    stored = json_field(folder / "trainer_state.json", "global_step")
    if stored is None:
        return "its trainer_state.json is truncated or damaged"
    if _number_after("checkpoint-", folder.name) not in (None, stored):
        return "its trainer_state.json is of another step"
    return None


def accelerate_optimizer_fault(folder: Path) -> str | None:
    """Accelerate saves the optimizer beside these files. A script's hooks or DeepSpeed may keep it elsewhere."""
    names = os.listdir(folder)
    is_plain_save = any(name in names for name in ("model.safetensors", "pytorch_model.bin", "scheduler.bin"))
    has_optimizer = any("optim" in name for name in names) or any(folder.glob("*/*_model_states.pt"))
    if is_plain_save and not has_optimizer:
        return "it has no optimizer.bin, so it is not a complete save of Accelerate"
    return None


def megatron_tracker_fault(folder: Path) -> str | None:
    """Megatron moves its tracker on to an iteration once every rank has saved it."""
    iteration = _number_after("iter_", folder.name)
    if iteration is None:
        return None
    text = _text_of(folder.parent / _MEGATRON_TRACKER)
    if text is None:
        # Only the format with a folder per rank has no marker of its own.
        return f"there is no {_MEGATRON_TRACKER} beside it" if any(folder.glob("mp_rank_*/")) else None
    tracked = _number_after("", text)
    if tracked is None or tracked < iteration:
        return f"{_MEGATRON_TRACKER} says {text!r}, so the save did not finish"
    return None


def _zero_rank_fault(folder: Path) -> str | None:
    """ZeRO's ranks each write a file, so a gap in their numbers is a rank that never began its own."""
    ranks_by_part: dict[str, set[int]] = {}
    for name in sorted(os.listdir(folder)):
        if match := _ZERO_FILE.fullmatch(name):
            ranks_by_part.setdefault(match[2], set()).add(int(match[1]))
    for ranks in ranks_by_part.values():
        if missing := set(range(len(ranks))) - ranks:
            return f"it has no optimizer state of ZeRO's rank {min(missing)}, and no `latest` names it as finished"
    return None


def deepspeed_tag_fault(folder: Path) -> str | None:
    """DeepSpeed writes a tag's name to `latest`, beside it, once every rank has saved it."""
    latest = _text_of(folder.parent / "latest")
    if not latest:
        # ZeRO creates every rank's file before it fills any, so those files tell without `latest`.
        has_optimizer = any(folder.glob("*_optim_states.pt"))
        return _zero_rank_fault(folder) if has_optimizer else "no `latest` names it as finished"
    step, latest_step = (_number_after(".*?", name) for name in (folder.name, latest))
    if step is not None and latest_step is not None and latest_step < step:
        return f"`latest` still says {latest}, so the save did not finish"
    return None


def deepspeed_folder_fault(folder: Path) -> str | None:
    """A folder that DeepSpeed saved into is loaded through the tag that its `latest` names."""
    tag = os.path.basename(_text_of(folder / "latest") or "")
    if tag and os.path.isdir(folder / tag) and any((folder / tag).glob("*_model_states.pt")):
        return None
    return "it has no `latest` that names a saved model, so the save did not finish"


def nemo_marker_fault(path: Path) -> str | None:
    """NeMo keeps a marker beside a checkpoint while it writes or removes it."""
    marker = path.name.removesuffix(".ckpt").removesuffix("-EMA") + "-unfinished"
    return f"{marker} marks it as unfinished" if os.path.exists(path.parent / marker) else None


def orbax_commit_fault(folder: Path) -> str | None:
    """Orbax notes its commit in the metadata and, on some stores or in newer releases, in a file."""
    if ".orbax-checkpoint-tmp" in folder.name:
        return "it still has its temporary name, so the save did not finish"
    if (folder / "commit_success.txt").exists():
        return None
    if json_field(folder / "_CHECKPOINT_METADATA", "commit_timestamp_nsecs"):
        return None
    return "it was never committed, so the save did not finish"

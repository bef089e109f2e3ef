"""What one checkpoint holds, and whether it is whole. Nothing is unpickled to find out."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._system import torch_archive
from ..._system.errors import NshenvError
from ..._system.time_limit import keep_alive
from .formats import (
    DCP_FILE,
    UncheckableError,
    check_dcp,
    check_file,
    check_pipeline,
    is_cut_off,
    is_legacy_torch_file,
    is_state,
    is_whole_archive,
    stage_count,
)
from .layouts import LAYOUTS, CheckpointLayout, first_match, layout_of, layouts_named

_LIGHTNING_KEYS = frozenset({"pytorch-lightning_version", "loops", "optimizer_states"})
# `param_groups` is in every optimizer's state, and `_metadata` in every module's.
_TRAINING_KEYS = frozenset(
    {
        "param_groups",
        "_metadata",
        "optimizer",
        "optimizer_states",
        "optimizer_state_dict",
        "state_dict",
        "model_state_dict",
        "model",
    }
)
_STEP_KEYS = frozenset({"global_step", "step", "iteration", "iter_num"})
_CLOSES_A_MARK = frozenset({"TUPLE", "SETITEMS", "APPENDS", "ADDITEMS", "FROZENSET", "POP_MARK"})
_RANDOM_STATE = re.compile(r"(rng_state|random_states)(_[0-9]+)?\.\w+")
_FIRST_VALUES = 64
_VALUES_OF_A_MODEL = 2_000_000


def contents_of(folder: Path) -> Iterator[str]:
    """Yield the paths in a folder and then those in its subfolders, which is as deep as any layout goes."""
    subfolders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            keep_alive()
            yield entry.name
            if entry.is_dir():
                subfolders.append(entry.name)
    for name in subfolders:
        with os.scandir(folder / name) as entries:
            for entry in entries:
                keep_alive()
                yield f"{name}/{entry.name}"


def stored_step(path: Path) -> int | None:
    """Return the `global_step` in a Lightning checkpoint: among its first keys, or after DeepSpeed's own."""
    archive = path
    most_values = _FIRST_VALUES
    try:
        if path.is_dir():
            archive = path / torch_archive.SHARDED_META
            if deepspeed := min(path.glob("checkpoint/*mp_rank_00_model_states.pt"), default=None):
                archive = deepspeed
                most_values = _VALUES_OF_A_MODEL
        for key, value in itertools.pairwise(itertools.islice(torch_archive.literals(archive), most_values)):
            if key == "global_step" and isinstance(value, int):
                return value
    except (NshenvError, OSError):
        pass
    return None


def outermost_step(path: Path) -> int | None:
    """Return the step in the dictionary that a script gave to `torch.save`. An optimizer's own lies deeper."""
    memo: dict[object, object] = {}
    depth = 0
    previous: object = None
    try:
        for opcode, argument in itertools.islice(torch_archive.opcodes(path), _VALUES_OF_A_MODEL):
            if opcode.endswith("PUT"):
                if previous in _STEP_KEYS:
                    memo[argument] = previous
                continue
            if opcode == "MARK":
                depth += 1
            elif opcode in _CLOSES_A_MARK:
                depth -= 1
            elif opcode.startswith("BININT") and depth <= 1 and previous in _STEP_KEYS:
                assert isinstance(argument, int)
                return argument
            value = memo.get(argument) if opcode.endswith("GET") else argument
            previous = value if isinstance(value, str) else None
    except (NshenvError, OSError):
        pass
    return None


def training_keys(path: Path) -> set[str]:
    """Return the keys in a torch archive that show a model's or an optimizer's state; none for any other path."""
    try:
        return torch_archive.strings_among(path, _TRAINING_KEYS)
    except (NshenvError, OSError):
        return set()


def _check_archive(path: Path) -> str | None:
    if not is_whole_archive(path):
        if is_legacy_torch_file(path):
            raise UncheckableError(
                "it is in torch's legacy format, whose completeness cannot be checked; pass is_complete"
            )
        return "it is truncated, or not a torch archive"
    try:
        keys = torch_archive.strings_among(path, _LIGHTNING_KEYS)
    except NshenvError:
        return None  # A whole archive of some other kind.
    is_weights_only = keys == _LIGHTNING_KEYS - {"optimizer_states"}
    return "it holds weights only, from which Lightning cannot resume" if is_weights_only else None


def _check_layout(folder: Path, layout: CheckpointLayout, contents: list[str]) -> str | None:
    if marker := first_match(layout.unfinished, contents):
        return f"{marker} marks it as unfinished"
    for description, pattern in layout.required.items():
        if not first_match(pattern, contents):
            return f"it has no {description}, so it is not a complete save of {layout.framework}"
    return layout.check(folder) if layout.check else None


def _check_contents(folder: Path, contents: list[str]) -> str | None:
    """Check each file by its format, and each folder of shards against its marker."""
    sharded: set[Path] = set()
    for name in contents:
        keep_alive()
        path = folder / name
        if DCP_FILE.fullmatch(path.name):
            sharded.add(path.parent)
        elif not path.name.startswith(".") and not path.is_dir():
            reason = check_file(path)
            if reason:
                return reason
    for part in sorted(sharded):
        if reason := check_dcp(part):
            return reason if part == folder else f"in {part.name}, {reason}"
    return None


def check_checkpoint(path: Path, most_stages: Callable[[], int]) -> str | None:
    """Return why a checkpoint cannot be used, or None. A pipelined one must have `most_stages()` stages.

    Raise `UncheckableError` if there is no telling.
    """
    path = path.resolve()
    for known in LAYOUTS:
        if known.check_beside and (reason := known.check_beside(path)):
            return reason
    if not path.is_dir():
        return _check_archive(path)
    contents = sorted(contents_of(path))
    if not contents:
        return "it is empty, so the save did not finish"
    layout = layout_of(path.name, contents)
    if layout is None:
        return "its layout is unknown; if it is one of your own, pass is_complete"
    if own_stages := stage_count(path):
        return check_pipeline(path, max(most_stages(), own_stages))
    return _check_layout(path, layout, contents) or _check_contents(path, contents)


def was_never_finished(path: Path) -> bool:
    """Return whether a numbered folder is certainly of a save that was stopped, so that it never could be loaded.

    It then lacks the file that is written last, and another is cut off. Either alone may be damage to a finished
    save. So may a truncated file that is a checkpoint by itself, or it may have replaced a whole one.
    """
    named = [layout for layout, match in layouts_named(path.name) if match.groupdict()]
    if not named or not path.is_dir():
        return False
    contents = sorted(contents_of(path))
    if not contents or ".orbax-checkpoint-tmp" in path.name:
        return True
    known = layout_of(path.name, contents)
    layout = known or named[0]
    if first_match(layout.unfinished, contents):
        return True
    if layout.last is None or first_match(layout.last, contents):
        return False
    files = [path / name for name in contents]
    cut_off = [is_cut_off(file) for file in files if is_state(file) and file.is_file()]
    # Without the framework's signs it may be a script's own layout, in which any whole file is of use.
    return any(cut_off) and (known is not None or all(cut_off))


def _state_files(contents: list[str]) -> dict[str, str]:
    """Return the files of state, keyed by their paths without the step in a folder such as DeepSpeed's."""
    names = (name for name in contents if is_state(Path(name)) and not name.endswith(".distcp"))
    return {re.sub(r"^global_step[0-9]+/", "global_step/", name): name for name in names}


def files_lost_since(previous: Path, folder: Path) -> list[str]:
    """Return the files of state that an earlier checkpoint of the same layout has, and this one lacks.

    There are none if it has others in their place, as when the weights are now split in another way.
    """
    try:
        before = sorted(contents_of(previous))
        now = sorted(contents_of(folder))
    except OSError:
        return []  # The earlier one may be being removed.
    if layout_of(previous.name, before) is not layout_of(folder.name, now):
        return []
    earlier = _state_files(before)
    kept = _state_files(now)
    new_suffixes = {Path(key).suffix for key in kept.keys() - earlier.keys()}
    lost = [name for key, name in earlier.items() if key not in kept]
    if ".safetensors" in new_suffixes:
        lost = [name for name in lost if "model" not in name]
    return [name for name in lost if Path(name).suffix not in new_suffixes]


def is_random_state(name: str) -> bool:
    """Return whether a file holds one rank's random state. A run that goes on with fewer ranks saves fewer."""
    return _RANDOM_STATE.fullmatch(name) is not None


def is_of_another_layout(path: Path, usable: Path) -> bool:
    """Return whether a folder of no known layout holds state, and is not merely the start of one like `usable`."""
    if not path.is_dir():
        return False
    contents = sorted(contents_of(path))
    if layout_of(path.name, contents):
        return False
    usual = _state_files(list(contents_of(usable))) if usable.is_dir() else {}
    others = [path / name for key, name in _state_files(contents).items() if key not in usual]
    return any(file.is_file() and not is_cut_off(file) for file in others)

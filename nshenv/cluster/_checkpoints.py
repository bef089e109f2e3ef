"""Whether a checkpoint was written to its end. Nothing is unpickled to find out."""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from .._system import torch_archive
from .._system.errors import NshenvError
from .._system.time_limit import keep_alive
from ._dcp import DCP_FILE, dcp_fault, pipeline_fault, stage_count
from ._layouts import LAYOUTS, Layout, first_match, layout_of
from ._whole_files import STATE_SUFFIXES, file_fault, is_legacy_torch_file, is_whole_archive

_LIGHTNING_KEYS = frozenset({"pytorch-lightning_version", "loops", "optimizer_states"})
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
    archive, most_values = path, _FIRST_VALUES
    try:
        if path.is_dir():
            archive = path / torch_archive.SHARDED_META
            if deepspeed := min(path.glob("checkpoint/*mp_rank_00_model_states.pt"), default=None):
                archive, most_values = deepspeed, _VALUES_OF_A_MODEL
        for key, value in itertools.pairwise(itertools.islice(torch_archive.literals(archive), most_values)):
            if key == "global_step" and isinstance(value, int):
                return value
    except (NshenvError, OSError):
        pass
    return None


def _archive_fault(path: Path) -> str | None:
    if not is_whole_archive(path):
        if is_legacy_torch_file(path):
            return "it is in torch's legacy format, whose completeness cannot be checked; pass is_complete"
        return "it is truncated, or not a torch archive"
    try:
        keys = torch_archive.strings_among(path, _LIGHTNING_KEYS)
    except NshenvError:
        return None  # A whole archive of some other kind.
    is_weights_only = keys == _LIGHTNING_KEYS - {"optimizer_states"}
    return "it holds weights only, from which Lightning cannot resume" if is_weights_only else None


def _layout_fault(folder: Path, layout: Layout, contents: list[str]) -> str | None:
    if marker := first_match(layout.unfinished, contents):
        return f"{marker} marks it as unfinished"
    for description, pattern in layout.needs.items():
        if not first_match(pattern, contents):
            return f"it has no {description}, so it is not a complete save of {layout.framework}"
    return layout.test(folder) if layout.test else None


def _contents_fault(folder: Path, contents: list[str]) -> str | None:
    """Check each file by its format, and each folder of shards against its marker."""
    sharded: set[Path] = set()
    for name in contents:
        keep_alive()
        path = folder / name
        if DCP_FILE.fullmatch(path.name):
            sharded.add(path.parent)
        elif not path.name.startswith(".") and not path.is_dir():
            fault = file_fault(path)
            if fault:
                return fault
    for part in sorted(sharded):
        if fault := dcp_fault(part):
            return fault if part == folder else f"in {part.name}, {fault}"
    return None


def fault_of(path: Path, most_stages: Callable[[], int]) -> str | None:
    """Return why a checkpoint cannot be used, or None. A pipelined one must have `most_stages()` stages."""
    path = path.resolve()
    for test in (layout.test_beside for layout in LAYOUTS if layout.test_beside):
        if fault := test(path):
            return fault
    if not path.is_dir():
        return _archive_fault(path)
    contents = sorted(contents_of(path))
    if not contents:
        return "it is empty, so the save did not finish"
    layout = layout_of(path.name, contents)
    if layout is None:
        return "its layout is unknown; if it is one of your own, pass is_complete"
    if own_stages := stage_count(path):
        return pipeline_fault(path, max(most_stages(), own_stages))
    return _layout_fault(path, layout, contents) or _contents_fault(path, contents)


def _state_files(contents: list[str]) -> dict[str, str]:
    """Return the files of state, keyed by their paths without the step in a folder such as DeepSpeed's."""
    names = (name for name in contents if os.path.splitext(name)[1] in {*STATE_SUFFIXES, ".safetensors"})
    return {re.sub(r"^global_step[0-9]+/", "global_step/", name): name for name in names}


def files_lost_since(previous: Path, folder: Path) -> list[str]:
    """Return the files of state that an earlier checkpoint of the same layout has, and this one lacks."""
    try:
        before, now = sorted(contents_of(previous)), sorted(contents_of(folder))
    except OSError:
        return []  # The earlier one may be being removed.
    if layout_of(previous.name, before) is not layout_of(folder.name, now):
        return []
    kept = _state_files(now)
    return [name for key, name in _state_files(before).items() if key not in kept]

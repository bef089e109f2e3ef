"""The answer for a folder: the checkpoint to resume from, nothing, or an error."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..._system.errors import NshenvError
from ..._system.files import PathLike
from ..._system.text import listing, printable
from .candidates import (
    HAS_A_NUMBER,
    FolderEntries,
    SearchResult,
    entries_of,
    has_known_layout,
    is_dangling,
    is_usual_place,
    search_beneath,
    search_beside,
)
from .checkpoints import check_checkpoint, was_never_finished
from .choosing import Chooser, IsComplete, dangling_link_message, in_time, look_in, warn
from .formats import UncheckableError, begins_as_saved_state
from .ranking import RankedCheckpoint

_log = logging.getLogger("nshenv")


class _Answer(NamedTuple):
    path: Path | None = None
    refusal: str | None = None
    """Why the job should not go on from `path`, or not start over if there is none."""


def _is_itself_a_checkpoint(folder: Path) -> bool:
    """Return whether a folder is a complete checkpoint, and not a run's root with its final state in it."""
    try:
        return (
            has_known_layout(folder)
            and check_checkpoint(folder, lambda: 0) is None
            and not search_beneath(folder).save_folders
        )
    except (UncheckableError, OSError):
        return False


def _parent_folder_message(path: Path) -> str:
    return f"{path} is itself a checkpoint; give its parent folder, {Path(os.path.abspath(path)).parent}"


def _is_interrupted_first_save(folder: Path, entries: FolderEntries) -> bool:
    """Return whether all that looks like a checkpoint in a folder is one save that certainly never finished."""
    others = {*entries.unknown, *entries.secondary, *({"latest"} & set(entries.names))}
    if len(entries.candidates) != 1 or others - {entries.candidates[0].name}:
        return False
    found = search_beside(folder, entries, entries.candidates[0], by_any_number=False)
    return found == SearchResult() and was_never_finished(entries.candidates[0])


def _none_complete_message(folder: Path, entries: FolderEntries, is_complete: IsComplete | None) -> str:
    start = f"{folder} holds checkpoints, but none is complete"
    if entries.unknown and not is_complete:
        names = listing(entries.unknown, 3)
        return (
            f"{start} in a layout that nshenv knows; for the unknown layout of {names}, pass is_complete "
            "to resolve_resume_path in Python, or save under names such as step_100.pt"
        )
    return f"{start}; to start over, move them away"


def _why_not_start_over(folder: Path, found: SearchResult) -> str | None:
    """Return why a job must not start over above what a search found, or None if it may."""
    if found.save_folders:
        save_folders = listing(map(str, found.save_folders), 3)
        return f"{folder} has checkpoints beneath it, in {save_folders}; name the folder of the run to resume"
    if found.dangling:
        return dangling_link_message(found.dangling[0])
    if found.lookalikes:
        return (
            f"{found.lookalikes[0]} looks like a checkpoint or a part of one; name the folder that holds "
            "the checkpoints and, for an unknown layout, pass is_complete to resolve_resume_path in Python"
        )
    if found.unreadable:
        return (
            f"{found.unreadable[0]} cannot be read, and may hold checkpoints; name the folder that holds them"
        )
    if found.was_cut_short:
        return f"{folder} is too large to search for checkpoints; name the folder that holds them"
    return None


def _answer_in(
    save_folder: Path, entries: FolderEntries, chooser: Chooser, elsewhere: SearchResult
) -> _Answer:
    """Answer for the folder that holds a run's checkpoints. `elsewhere` is what else lies beneath the run's root."""
    chosen = chooser.newest(save_folder, entries)
    if chosen:
        return _answer_with(
            in_time(save_folder, lambda: chooser.weigh_lookalikes(chosen, elsewhere.lookalikes)), chooser
        )
    is_alone = elsewhere == SearchResult() and not chooser.is_complete
    if is_alone and look_in(save_folder, lambda _: _is_interrupted_first_save(save_folder, entries), False):
        warn(f"Starting over: the only save, {entries.candidates[0]}, was stopped before it was finished")
        return _Answer()
    return _Answer(refusal=_none_complete_message(save_folder, entries, chooser.is_complete))


def _answer_with(chosen: RankedCheckpoint, chooser: Chooser) -> _Answer:
    if not chooser.ambiguities:
        return _Answer(chosen.path)
    refusal = (
        f"{chosen.path} is the newest usable checkpoint, but {', and '.join(chooser.ambiguities)}. "
        "Name the folder to resume from, or move away what is not to be resumed"
    )
    return _Answer(chosen.path, refusal)


def _resolve(folder: Path, chooser: Chooser) -> _Answer:
    is_complete = chooser.is_complete
    entries = look_in(folder, entries_of, FolderEntries([]))
    if not entries.names:
        link = in_time(folder, lambda: next(filter(is_dangling, [folder, *folder.parents]), None))
        return _Answer(refusal=dangling_link_message(link) if link else None)
    if entries.candidates or "latest" in entries.names:
        return _answer_in(folder, entries, chooser, SearchResult())
    if not is_complete and in_time(folder, lambda: _is_itself_a_checkpoint(folder)):
        return _Answer(refusal=_parent_folder_message(folder))
    if is_complete and (chosen := chooser.newest(folder, entries)):
        return _answer_with(chosen, chooser)

    found = look_in(folder, search_beneath, SearchResult())
    if len(found.save_folders) == 1 and is_usual_place(found.save_folders[0], folder):
        save_folder = found.save_folders.pop()
        found.lookalikes += [folder / name for name in entries.unknown]
        return _answer_in(save_folder, look_in(save_folder, entries_of, FolderEntries([])), chooser, found)
    numbered = is_complete and any(map(HAS_A_NUMBER.match, entries.names))
    if not found.save_folders and (entries.unknown or entries.secondary or numbered):
        return _Answer(refusal=_none_complete_message(folder, entries, is_complete))
    return _Answer(refusal=_why_not_start_over(folder, found))


def resolve_resume_path(
    dir: PathLike,
    *,
    strict: bool = True,
    is_complete: Callable[[Path], bool] | None = None,
    pipeline_stages: int | None = None,
) -> Path | None:
    """Return a complete `latest`, else the complete checkpoint with the highest step. Log each one skipped.

    `dir` holds the checkpoints, or is the root of one run, above `checkpoints/` or `version_0/checkpoints/`.
    The answer is None if nothing beneath it looks like a checkpoint, or only a first save that never finished.

    Args:
        strict: If false, log in place of raising, and return the best checkpoint that was found, or None.
        is_complete: Replaces the built-in tests. Any entry with a number in its name is then a candidate.
        pipeline_stages: How many `pp<k>` folders a checkpoint has; by default, the most that any has.

    Raises:
        NshenvError: If none is usable, another may be newer, or there are several runs.
    """
    folder = Path(dir)
    if in_time(folder, lambda: begins_as_saved_state(folder)):
        raise NshenvError(printable(_parent_folder_message(folder)))
    chosen, refusal = _resolve(folder, Chooser(is_complete, pipeline_stages))
    if refusal and strict:
        raise NshenvError(printable(refusal))
    if refusal:
        _log.error("%s", printable(refusal))
    return chosen

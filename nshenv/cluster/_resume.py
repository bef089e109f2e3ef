"""Choosing the checkpoint to resume from."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from .._storage.documents import PATIENCE
from .._system.errors import NshenvError, describe
from .._system.files import PathLike
from .._system.text import listing, printable
from .._system.time_limit import TimeLimitError, deadline_in, within
from ._candidates import (
    HAS_A_NUMBER,
    Entries,
    Progress,
    entries_of,
    has_known_layout,
    latest_in,
    newest_first,
)
from ._checkpoints import fault_of, files_lost_since
from ._dcp import stage_count
from ._nested import Choice, home_of_same_run, rivals_of, search_beside
from ._search import Findings, is_dangling, is_usual_place, search_beneath
from ._whole_files import begins_as_saved_state

_T = TypeVar("_T")
_CallersTest = Callable[[Path], bool]
_log = logging.getLogger("nshenv")


def _in_time(path: Path, look: Callable[[], _T]) -> _T:
    """Return what a look at a path gives. One that stalls is an error, since it may hold the newest step."""
    try:
        return within(deadline_in(PATIENCE), look)
    except TimeLimitError as error:
        raise NshenvError(printable(f"cannot look for checkpoints in {path}: {error}")) from None


def _look_in(folder: Path, look: Callable[[Path], _T], if_missing: _T) -> _T:
    """As `_in_time`, for a folder that may not exist yet. One that cannot be read is an error."""
    try:
        return _in_time(folder, lambda: look(folder))
    except FileNotFoundError:
        return if_missing
    except OSError as error:
        raise NshenvError(f"cannot look for checkpoints in {describe(error)}") from error


def _warn(message: str) -> None:
    _log.warning("%s", printable(message))


def _candidates(folder: Path, entries: Entries, is_complete: _CallersTest | None) -> list[Path]:
    """Return the paths to choose among, and log those that are left out for their layout."""
    if is_complete:
        names = [*entries.unknown, *filter(HAS_A_NUMBER.match, entries.names)]
        direct = [path for path in entries.candidates if path.parent == folder]
        return list({*direct, *(folder / name for name in names)})
    if entries.unknown:
        _log.warning(
            "Skipping %s in %s: for this unknown layout, pass is_complete",
            listing(entries.unknown, 3),
            printable(str(folder)),
        )
    return entries.candidates


def _loss_of_files(chosen: Path, ordered: list[Path]) -> str | None:
    """Describe the state that a folder lacks and the one before it has.

    That is no fault: the file that its framework writes last is there, so the run may save less on purpose.
    """
    earlier = ordered[ordered.index(chosen) + 1 :] if chosen in ordered else ordered
    previous = next((path for path in earlier if os.path.isdir(path) and not path.is_symlink()), None)
    lost = files_lost_since(previous, chosen) if previous else []
    return f"Resuming from {chosen}, though it lacks {listing(lost)}, which {previous} has" if lost else None


def _choose(
    folder: Path, entries: Entries, is_complete: _CallersTest | None, pipeline_stages: int | None
) -> Path | None:
    """Return the newest usable checkpoint of one folder, and log each that is skipped on the way."""
    paths = _candidates(folder, entries, is_complete)
    most_stages = functools.cache(lambda: pipeline_stages or max(map(stage_count, paths), default=0))

    @functools.cache
    def is_usable(path: Path) -> bool:
        try:
            if not _in_time(path, path.exists):
                fault: str | None = "a link or `latest` names it, but it does not exist"
            elif is_complete:
                fault = None if is_complete(path) else "is_complete rejects it"
            else:
                fault = _in_time(path, lambda: fault_of(path, most_stages))
        except OSError as error:
            fault = describe(error)
        if fault:
            _warn(f"Skipping checkpoint {path}: {fault}")
        return not fault

    @functools.cache
    def ordered() -> dict[Path, Progress]:
        return dict(_in_time(folder, lambda: newest_first(folder, paths, is_complete is not None)))

    def in_order() -> Iterator[Path]:
        latest = _in_time(folder, lambda: latest_in(folder))
        if latest:
            yield latest
        # One too damaged to tell its step may be the newest, so it is named as well.
        for path, progress in ordered().items():
            if progress == Progress() and path.suffix == ".ckpt":
                is_usable(path)
        yield from ordered()

    chosen = next(filter(is_usable, in_order()), None)
    if chosen and not is_complete and _in_time(chosen, chosen.is_dir):
        loss = _in_time(chosen, functools.partial(_loss_of_files, chosen, list(ordered())))
        if loss:
            _warn(loss)
    return chosen


def _look_beneath(
    path: Path, folder: Path, entries: Entries, is_complete: _CallersTest | None, pipeline_stages: int | None
) -> Path:
    """Return `path` or a newer checkpoint of the same run beneath its folder. Log what else may be newer."""
    by_any_number = is_complete is not None
    findings = _in_time(folder, lambda: search_beside(folder, entries, path, by_any_number))
    chosen = _in_time(folder, lambda: Choice.of(path, folder, by_any_number))
    homes, rivals = findings.homes, []
    # `latest` is the run's own word on where to go on.
    home = None if "latest" in entries.names else home_of_same_run(folder, findings)
    within_home = _look_in(home, entries_of, Entries([])) if home else Entries([])
    nested = _choose(home, within_home, is_complete, pipeline_stages) if home else None
    if home and nested:
        deeper = _in_time(home, lambda: search_beside(home, within_home, nested, by_any_number))
        homes = [other for other in homes if other != home] + deeper.homes
        findings.lookalikes += deeper.lookalikes
        rival = _in_time(home, lambda: Choice.of(nested, home, by_any_number))
        if _in_time(home, lambda: rival.continues(chosen)):
            chosen = rival
        elif _in_time(home, lambda: rival.may_be_newer_than(chosen)):
            rivals.append(nested)
    rivals += _in_time(folder, lambda: rivals_of(chosen, homes, findings.lookalikes, by_any_number))
    resuming = f"Resuming from {chosen.path}, though"
    if rivals:
        _warn(
            f"{resuming} {listing(map(str, rivals), 3)} may be newer; to resume from there, name that folder"
        )
    if findings.dangling:
        _warn(f"{resuming} {_leads_nowhere(findings.dangling[0])}")
    if findings.was_cut_short:
        _warn(f"{resuming} {folder} is too large to search for newer checkpoints")
    return chosen.path


def _newest(
    folder: Path, entries: Entries, is_complete: _CallersTest | None, pipeline_stages: int | None
) -> Path | None:
    """As `_choose`, with the folders beneath. One that cannot be read does not cost the checkpoint in hand."""
    chosen = _choose(folder, entries, is_complete, pipeline_stages)
    if chosen is None:
        return None
    try:
        return _look_beneath(chosen, folder, entries, is_complete, pipeline_stages)
    except (NshenvError, OSError) as error:
        _warn(f"Resuming from {chosen}, though the search for newer checkpoints failed: {describe(error)}")
        return chosen


def _is_itself_a_checkpoint(folder: Path) -> bool:
    """Return whether a folder is a complete checkpoint, and not a run's root with its final state in it."""
    try:
        return (
            has_known_layout(folder)
            and fault_of(folder, lambda: 0) is None
            and not search_beneath(folder).homes
        )
    except OSError:
        return False


def _give_its_parent(path: Path) -> str:
    return f"{path} is itself a checkpoint; give its parent folder, {Path(os.path.abspath(path)).parent}"


def _leads_nowhere(link: Path) -> str:
    return (
        f"{link} is a link to something that does not exist; if checkpoints belong there, mount or create it"
    )


def _refuse(refusal: str | None, strict: bool) -> None:
    """Raise or log why the job should not start over, if there is a reason."""
    if refusal and strict:
        raise NshenvError(printable(refusal))
    if refusal:
        _log.error("%s", printable(refusal))


def _none_is_complete(folder: Path, entries: Entries, is_complete: _CallersTest | None) -> str:
    layouts = " in a layout that nshenv knows" if entries.unknown and not is_complete else ""
    return f"{folder} holds checkpoints, but none is complete{layouts}"


def _refusal(folder: Path, findings: Findings) -> str | None:
    """Return why a job must not start over above these findings, or None if it may."""
    if findings.homes:
        homes = listing(map(str, findings.homes), 3)
        return f"{folder} has checkpoints beneath it, in {homes}; name the folder of the run to resume"
    if findings.dangling:
        return _leads_nowhere(findings.dangling[0])
    if findings.lookalikes:
        return (
            f"{findings.lookalikes[0]} looks like a checkpoint or a part of one; name the folder that holds "
            "the checkpoints and, for an unknown layout, pass is_complete"
        )
    if findings.was_cut_short:
        return f"{folder} is too large to search for checkpoints; name the folder that holds them"
    return None


def resolve_resume_path(
    dir: PathLike,
    *,
    strict: bool = False,
    is_complete: Callable[[Path], bool] | None = None,
    pipeline_stages: int | None = None,
) -> Path | None:
    """Return a complete `latest`, else the complete checkpoint with the highest step. Log each one skipped.

    `dir` holds the checkpoints, or is the root of one run, above `checkpoints/` or `version_0/checkpoints/`.
    With nothing like a checkpoint beneath it, the answer is None. If there is something but nothing usable,
    or there are several runs, that is logged as an error and the answer is None; `strict` raises instead.

    Args:
        is_complete: Replaces the built-in tests. Any entry with a number in its name is then a candidate.
        pipeline_stages: How many `pp<k>` folders a checkpoint has; by default, the most that any has.
    """
    folder = Path(dir)
    if _in_time(folder, lambda: begins_as_saved_state(folder)):
        raise NshenvError(printable(_give_its_parent(folder)))
    entries = _look_in(folder, entries_of, Entries([]))
    if not entries.names:
        link = _in_time(folder, lambda: next(filter(is_dangling, [folder, *folder.parents]), None))
        _refuse(_leads_nowhere(link) if link else None, strict)
        return None
    has_own = bool(entries.candidates) or "latest" in entries.names
    if not has_own and not is_complete and _in_time(folder, lambda: _is_itself_a_checkpoint(folder)):
        _refuse(_give_its_parent(folder), strict)
        return None
    if chosen := _newest(folder, entries, is_complete, pipeline_stages):
        return chosen

    refusal: str | None
    if has_own:
        refusal = _none_is_complete(folder, entries, is_complete)
    else:
        findings = _look_in(folder, search_beneath, Findings())
        numbered = is_complete and any(map(HAS_A_NUMBER.match, entries.names))
        if len(findings.homes) == 1 and is_usual_place(findings.homes[0], folder):
            home = findings.homes[0]
            entries = _look_in(home, entries_of, Entries([]))
            if chosen := _newest(home, entries, is_complete, pipeline_stages):
                return chosen
            refusal = _none_is_complete(home, entries, is_complete)
        elif not findings.homes and (entries.unknown or entries.secondary or numbered):
            refusal = _none_is_complete(folder, entries, is_complete)
        else:
            refusal = _refusal(folder, findings)

    _refuse(refusal, strict)
    return None

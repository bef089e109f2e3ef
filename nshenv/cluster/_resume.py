"""Choosing the checkpoint to resume from."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from .._storage.documents import PATIENCE
from .._system.errors import NshenvError, describe
from .._system.files import PathLike
from .._system.text import listing, printable
from .._system.time_limit import TimeLimitError, deadline_in, within
from ._candidates import Entries, Progress, entries_of, latest_in, newest_first
from ._checkpoints import fault_of
from ._dcp import stage_count
from ._search import Findings, is_usual_place, search_beneath

_T = TypeVar("_T")
_CallersTest = Callable[[Path], bool]
_log = logging.getLogger("nshenv")
_HAS_A_NUMBER = re.compile(r"(?!\.).*[0-9]")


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


def _candidates(folder: Path, entries: Entries, is_complete: _CallersTest | None) -> list[Path]:
    """Return the paths to choose among, and log those that are left out for their layout."""
    if is_complete:
        names = [*entries.unknown, *filter(_HAS_A_NUMBER.match, entries.names)]
        direct = [path for path in entries.candidates if path.parent == folder]
        return list({*direct, *(folder / name for name in names)})
    if entries.unknown:
        _log.warning(
            "Skipping %s in %s: for this unknown layout, pass is_complete",
            listing(entries.unknown, 3),
            printable(str(folder)),
        )
    return entries.candidates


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
            _log.warning("%s", printable(f"Skipping checkpoint {path}: {fault}"))
        return not fault

    def in_order() -> Iterator[Path]:
        latest = _in_time(folder, lambda: latest_in(folder))
        if latest:
            yield latest
        ordered = _in_time(folder, lambda: newest_first(folder, paths, is_complete is not None))
        # One too damaged to tell its step may be the newest, so it is named as well.
        for path, progress in ordered:
            if progress == Progress() and path.suffix == ".ckpt":
                is_usable(path)
        yield from (path for path, _ in ordered)

    return next(filter(is_usable, in_order()), None)


def _none_is_complete(folder: Path, entries: Entries, is_complete: _CallersTest | None) -> str:
    layouts = " in a layout that nshenv knows" if entries.unknown and not is_complete else ""
    return f"{folder} holds checkpoints, but none is complete{layouts}"


def _refusal(folder: Path, findings: Findings) -> str | None:
    """Return why a job must not start over above these findings, or None if it may."""
    if findings.homes:
        homes = listing(map(str, findings.homes), 3)
        return f"{folder} has checkpoints beneath it, in {homes}; name the folder of the run to resume"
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
    entries = _look_in(folder, entries_of, Entries([]))
    if not entries.names:
        return None
    if chosen := _choose(folder, entries, is_complete, pipeline_stages):
        return chosen

    refusal: str | None
    if entries.candidates or "latest" in entries.names:
        refusal = _none_is_complete(folder, entries, is_complete)
    else:
        findings = _look_in(folder, search_beneath, Findings())
        numbered = is_complete and any(map(_HAS_A_NUMBER.match, entries.names))
        if len(findings.homes) == 1 and is_usual_place(findings.homes[0], folder):
            home = findings.homes[0]
            entries = _look_in(home, entries_of, Entries([]))
            if chosen := _choose(home, entries, is_complete, pipeline_stages):
                return chosen
            refusal = _none_is_complete(home, entries, is_complete)
        elif not findings.homes and (entries.unknown or entries.secondary or numbered):
            refusal = _none_is_complete(folder, entries, is_complete)
        else:
            refusal = _refusal(folder, findings)

    if refusal and strict:
        raise NshenvError(printable(refusal))
    if refusal:
        _log.error("%s", printable(refusal))
    return None

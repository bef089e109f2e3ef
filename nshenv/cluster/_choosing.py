"""Choosing the newest whole checkpoint of one run, and noticing where that choice is in doubt."""

import errno
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from .._storage.documents import PATIENCE
from .._system.errors import NshenvError, describe
from .._system.text import listing, printable
from .._system.time_limit import TimeLimitError, deadline_in, within
from ._candidates import (
    HAS_A_NUMBER,
    Entries,
    Progress,
    entries_of,
    latest_in,
    newest_first,
)
from ._checkpoints import (
    fault_of,
    files_lost_since,
    is_of_another_layout,
    is_random_state,
)
from ._dcp import stage_count
from ._nested import Choice, could_be_resumed, home_of_same_run, is_later_save, search_beside
from ._whole_files import UncheckableError

_T = TypeVar("_T")
CallersTest = Callable[[Path], bool]
_ERRORS_OF_ACCESS = (errno.EACCES, errno.EIO, errno.ESTALE)
_log = logging.getLogger("nshenv")


def in_time(path: Path, look: Callable[[], _T]) -> _T:
    """Return what a look at a path gives. One that stalls is an error, since it may hold the newest step."""
    try:
        return within(deadline_in(PATIENCE), look)
    except TimeLimitError as error:
        raise NshenvError(printable(f"cannot look for checkpoints in {path}: {error}")) from None


def look_in(folder: Path, look: Callable[[Path], _T], if_missing: _T) -> _T:
    """As `in_time`, for a folder that may not exist yet. One that cannot be read is an error."""
    try:
        return in_time(folder, lambda: look(folder))
    except FileNotFoundError:
        return if_missing
    except OSError as error:
        raise NshenvError(f"cannot look for checkpoints in {describe(error)}") from error


def warn(message: str) -> None:
    _log.warning("%s", printable(message))


def leads_nowhere(link: Path) -> str:
    return (
        f"{link} is a link to something that does not exist; if checkpoints belong there, mount or create it"
    )


def _candidates(folder: Path, entries: Entries, is_complete: CallersTest | None) -> list[Path]:
    """Return the paths to choose among."""
    if not is_complete:
        return entries.candidates
    names = [*entries.unknown, *filter(HAS_A_NUMBER.match, entries.names)]
    direct = [path for path in entries.candidates if path.parent == folder]
    return list({*direct, *(folder / name for name in names)})


@dataclass
class Chooser:
    """Finds the newest whole checkpoint, and collects the reasons why it may not be that."""

    is_complete: CallersTest | None
    pipeline_stages: int | None
    doubts: list[str] = field(default_factory=list)
    """Each continues the sentence "... is the newest usable checkpoint, but"."""
    visited: set[Path] = field(default_factory=set)
    """The folders that were chosen from, since links may lead back to one."""

    def _choice(self, path: Path, folder: Path) -> Choice:
        return in_time(folder, lambda: Choice.of(path, folder, self.is_complete is not None))

    def _doubt_for(self, rivals: list[Path]) -> None:
        if rivals:
            self.doubts.append(f"{listing(map(str, rivals), 3)} may be newer")

    def _is_usable(self, path: Path, most_stages: Callable[[], int]) -> bool:
        """Return whether a checkpoint is whole, and log why not. One that cannot be checked is also a doubt."""
        try:
            if not in_time(path, path.exists):
                fault: str | None = "a link or `latest` names it, but it does not exist"
            elif self.is_complete:
                fault = None if self.is_complete(path) else "is_complete rejects it"
            else:
                fault = in_time(path, lambda: fault_of(path, most_stages))
        except (UncheckableError, OSError) as error:
            fault = describe(error)
            if isinstance(error, UncheckableError) or error.errno in _ERRORS_OF_ACCESS:
                self.doubts.append(f"{path} may be whole: {fault}")
        if fault:
            warn(f"Skipping checkpoint {path}: {fault}")
        return not fault

    def _check_for_lost_files(self, chosen: Path, ordered: list[Path]) -> None:
        """Compare a folder with the one before it, since only that shows what this run saves."""
        earlier = ordered[ordered.index(chosen) + 1 :] if chosen in ordered else ordered
        previous = next((path for path in earlier if os.path.isdir(path) and not path.is_symlink()), None)
        lost = files_lost_since(previous, chosen) if previous else []
        loss = f"it lacks {listing(lost)}, which {previous} has"
        if not all(map(is_random_state, lost)):
            self.doubts.append(loss)
        elif lost:
            warn(f"Resuming from {chosen}, though {loss}")

    def _unranked_rivals(self, chosen: Choice, others: list[Choice], is_usable: CallersTest) -> list[Path]:
        """Return the whole checkpoints that no number places behind the chosen one, as with a stepless `last.ckpt`."""
        rivals, not_newer = [], [chosen]
        for other in others:
            if other.path == chosen.path or any(other.lead_over(known) is not None for known in not_newer):
                continue
            if not in_time(other.path, functools.partial(other.may_be_newer_than, chosen)):
                not_newer.append(other)
            elif self.is_complete and not could_be_resumed(other.path, chosen.path):
                continue
            elif is_usable(other.path):
                rivals.append(other.path)
        return rivals

    def _choose(self, folder: Path, entries: Entries) -> Choice | None:
        """Return the newest usable checkpoint of one folder, and log each that is skipped on the way."""
        paths = _candidates(folder, entries, self.is_complete)
        most_stages = functools.cache(lambda: self.pipeline_stages or max(map(stage_count, paths), default=0))
        is_usable = functools.cache(lambda path: self._is_usable(path, most_stages))
        ranking = dict(in_time(folder, lambda: newest_first(folder, paths, self.is_complete is not None)))
        ordered = list(ranking)

        path = in_time(folder, lambda: latest_in(folder))
        if path and is_usable(path):
            chosen = self._choice(path, folder)
        else:
            # One too damaged to tell its step may be the newest, so it is named as well.
            for other, progress in ranking.items():
                if progress == Progress() and other.suffix == ".ckpt":
                    is_usable(other)
            path = next(filter(is_usable, ordered), None)
            if path is None:
                return None
            chosen = Choice(path, ranking[path])
            others = [Choice(*item) for item in ranking.items()]
            self._doubt_for(self._unranked_rivals(chosen, others, is_usable))
            if not self.is_complete:
                skipped = ordered[: ordered.index(path)]
                foreign = (other for other in skipped if is_of_another_layout(other, chosen.path))
                self._doubt_for(in_time(folder, lambda: list(foreign)))
        if not self.is_complete and in_time(path, path.is_dir):
            in_time(path, lambda: self._check_for_lost_files(chosen.path, ordered))
        return chosen

    def weigh_lookalikes(self, chosen: Choice, paths: list[Path]) -> Choice:
        """Return `chosen`, or a later save of the same kind under a name such as `last.pt`."""
        others = [Choice.of(path, path.parent, by_any_number=True) for path in paths]
        for other in others:
            is_beside = other.path.parent == chosen.path.parent
            if is_beside and is_later_save(other, chosen) and self._is_usable(other.path, lambda: 0):
                chosen = other
        newer = [other for other in others if other.may_be_newer_than(chosen)]
        rivals = [other.path for other in newer if could_be_resumed(other.path, chosen.path)]
        self._doubt_for(rivals)
        later = [str(other.path) for other in newer if other.was_written_after(chosen)]
        if later and not rivals:
            warn(f"Resuming from {chosen.path}, though {listing(later, 3)} may be newer")
        return chosen

    def _look_beneath(self, chosen: Choice, folder: Path, entries: Entries) -> Choice:
        """Return `chosen`, or a newer checkpoint of the same run beneath its folder."""
        by_any_number = self.is_complete is not None
        findings = in_time(folder, lambda: search_beside(folder, entries, chosen.path, by_any_number))
        # `latest` is the run's own word on where to go on.
        same_run = None if "latest" in entries.names else home_of_same_run(folder, findings)
        rivals = []
        for home in findings.homes:
            if in_time(home, home.resolve) in self.visited:
                continue
            inner = Chooser(self.is_complete, self.pipeline_stages, visited=self.visited)
            within_home = look_in(home, entries_of, Entries([]))
            nested = inner.newest(home, within_home)
            if nested is None:
                findings.lookalikes += [home / name for name in within_home.unknown]
                self.doubts += inner.doubts
            elif home == same_run and in_time(home, functools.partial(nested.continues, chosen)):
                chosen = nested
                self.doubts += inner.doubts
            elif in_time(home, functools.partial(nested.may_be_newer_than, chosen)) or len(inner.doubts) > 0:
                rivals.append(nested.path)
        self._doubt_for(rivals)
        chosen = in_time(folder, lambda: self.weigh_lookalikes(chosen, findings.lookalikes))
        if findings.dangling:
            self.doubts.append(leads_nowhere(findings.dangling[0]))
        if findings.unreadable:
            warn(
                f"Resuming from {chosen.path}, though {findings.unreadable[0]} cannot be searched for newer ones"
            )
        if findings.was_cut_short:
            warn(f"Resuming from {chosen.path}, though {folder} is too large to search for newer checkpoints")
        return chosen

    def newest(self, folder: Path, entries: Entries) -> Choice | None:
        """As `_choose`, with all else that is there. An unreadable folder does not cost the checkpoint in hand."""
        self.visited.add(in_time(folder, folder.resolve))
        numbered = self._choose(folder, entries)
        unknown = [] if self.is_complete else [folder / name for name in entries.unknown]
        if numbered is None:
            return None
        chosen = in_time(folder, lambda: self.weigh_lookalikes(numbered, unknown))
        try:
            return self._look_beneath(chosen, folder, entries)
        except (NshenvError, OSError) as error:
            warn(
                f"Resuming from {chosen.path}, though the search for newer checkpoints failed: {describe(error)}"
            )
            return chosen

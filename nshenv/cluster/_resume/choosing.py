"""Choosing the newest whole checkpoint of one run, and noticing any other that may be newer."""

import errno
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..._system.errors import NshenvError, describe
from ..._system.text import listing, printable
from ..._system.time_limit import TimeLimitError, deadline_in, within
from .candidates import (
    HAS_A_NUMBER,
    FolderEntries,
    entries_of,
    latest_in,
    save_folder_of_same_run,
    search_beside,
)
from .checkpoints import check_checkpoint, files_lost_since, is_of_another_layout, is_random_state
from .formats import UncheckableError, stage_count
from .ranking import Position, RankedCheckpoint, could_be_resumed, is_later_save, newest_first

PATIENCE = 30.0
"""Seconds for one look at the disk, after which a silent one is given up."""

_T = TypeVar("_T")
IsComplete = Callable[[Path], bool]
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
    """Log a warning on one line."""
    _log.warning("%s", printable(message))


def dangling_link_message(link: Path) -> str:
    return (
        f"{link} is a link to something that does not exist; if checkpoints belong there, mount or create it"
    )


def _candidates(folder: Path, entries: FolderEntries, is_complete: IsComplete | None) -> list[Path]:
    """Return the paths to choose among."""
    if not is_complete:
        return entries.candidates
    names = [*entries.unknown, *filter(HAS_A_NUMBER.match, entries.names)]
    direct = [path for path in entries.candidates if path.parent == folder]
    return list({*direct, *(folder / name for name in names)})


@dataclass
class Chooser:
    """Finds the newest whole checkpoint, and collects the reasons why it may not be that."""

    is_complete: IsComplete | None
    pipeline_stages: int | None
    ambiguities: list[str] = field(default_factory=list)
    """Each continues the sentence "... is the newest usable checkpoint, but"."""
    visited: set[Path] = field(default_factory=set)
    """The folders that were chosen from, since links may lead back to one."""

    def _checkpoint_at(self, path: Path, folder: Path) -> RankedCheckpoint:
        return in_time(folder, lambda: RankedCheckpoint.of(path, folder, self.is_complete is not None))

    def _note_rivals(self, rivals: list[Path]) -> None:
        if rivals:
            self.ambiguities.append(f"{listing(map(str, rivals), 3)} may be newer")

    def _is_usable(self, path: Path, most_stages: Callable[[], int]) -> bool:
        """Return whether a checkpoint is whole, and log why not. One that cannot be checked is also an ambiguity."""
        try:
            if not in_time(path, path.exists):
                reason: str | None = "a link or `latest` names it, but it does not exist"
            elif self.is_complete:
                reason = None if self.is_complete(path) else "is_complete rejects it"
            else:
                reason = in_time(path, lambda: check_checkpoint(path, most_stages))
        except (UncheckableError, OSError) as error:
            reason = describe(error)
            if isinstance(error, UncheckableError) or error.errno in _ERRORS_OF_ACCESS:
                self.ambiguities.append(f"{path} may be whole: {reason}")
        if reason:
            warn(f"Skipping checkpoint {path}: {reason}")
        return not reason

    def _check_for_lost_files(self, chosen: Path, ordered: list[Path]) -> None:
        """Compare a folder with the one before it, since only that shows what this run saves."""
        earlier = ordered[ordered.index(chosen) + 1 :] if chosen in ordered else ordered
        previous = next((path for path in earlier if os.path.isdir(path) and not path.is_symlink()), None)
        lost = files_lost_since(previous, chosen) if previous else []
        loss = f"it lacks {listing(lost)}, which {previous} has"
        if not all(map(is_random_state, lost)):
            self.ambiguities.append(loss)
        elif lost:
            warn(f"Resuming from {chosen}, though {loss}")

    def _unranked_rivals(
        self, chosen: RankedCheckpoint, others: list[RankedCheckpoint], is_usable: IsComplete
    ) -> list[Path]:
        """Return the whole checkpoints that no number places behind the chosen one, as with a stepless `last.ckpt`."""
        rivals = []
        not_newer = [chosen]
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

    def _choose(self, folder: Path, entries: FolderEntries) -> RankedCheckpoint | None:
        """Return the newest usable checkpoint of one folder, and log each that is skipped on the way."""
        paths = _candidates(folder, entries, self.is_complete)
        most_stages = functools.cache(lambda: self.pipeline_stages or max(map(stage_count, paths), default=0))
        is_usable = functools.cache(lambda path: self._is_usable(path, most_stages))
        ranking = dict(in_time(folder, lambda: newest_first(folder, paths, self.is_complete is not None)))
        ordered = list(ranking)

        path = in_time(folder, lambda: latest_in(folder))
        if path and is_usable(path):
            chosen = self._checkpoint_at(path, folder)
        else:
            # One too damaged to tell its step may be the newest, so it is named as well.
            for other, position in ranking.items():
                if position == Position() and other.suffix == ".ckpt":
                    is_usable(other)
            path = next(filter(is_usable, ordered), None)
            if path is None:
                return None
            chosen = RankedCheckpoint(path, ranking[path])
            others = [RankedCheckpoint(*item) for item in ranking.items()]
            self._note_rivals(self._unranked_rivals(chosen, others, is_usable))
            if not self.is_complete:
                skipped = ordered[: ordered.index(path)]
                foreign = (other for other in skipped if is_of_another_layout(other, chosen.path))
                self._note_rivals(in_time(folder, lambda: list(foreign)))
        if not self.is_complete and in_time(path, path.is_dir):
            in_time(path, lambda: self._check_for_lost_files(chosen.path, ordered))
        return chosen

    def weigh_lookalikes(self, chosen: RankedCheckpoint, paths: list[Path]) -> RankedCheckpoint:
        """Return `chosen`, or a later save of the same kind under a name such as `last.pt`."""
        others = [RankedCheckpoint.of(path, path.parent, by_any_number=True) for path in paths]
        for other in others:
            is_beside = other.path.parent == chosen.path.parent
            if is_beside and is_later_save(other, chosen) and self._is_usable(other.path, lambda: 0):
                chosen = other
        newer = [other for other in others if other.may_be_newer_than(chosen)]
        rivals = [other.path for other in newer if could_be_resumed(other.path, chosen.path)]
        self._note_rivals(rivals)
        later = [str(other.path) for other in newer if other.was_written_after(chosen)]
        if later and not rivals:
            warn(f"Resuming from {chosen.path}, though {listing(later, 3)} may be newer")
        return chosen

    def _look_beneath(
        self, chosen: RankedCheckpoint, folder: Path, entries: FolderEntries
    ) -> RankedCheckpoint:
        """Return `chosen`, or a newer checkpoint of the same run beneath its folder."""
        by_any_number = self.is_complete is not None
        found = in_time(folder, lambda: search_beside(folder, entries, chosen.path, by_any_number))
        # `latest` is the run's own word on where to go on.
        same_run = None if "latest" in entries.names else save_folder_of_same_run(folder, found)
        rivals = []
        for inner_folder in found.save_folders:
            if in_time(inner_folder, inner_folder.resolve) in self.visited:
                continue
            inner = Chooser(self.is_complete, self.pipeline_stages, visited=self.visited)
            inner_entries = look_in(inner_folder, entries_of, FolderEntries([]))
            nested = inner.newest(inner_folder, inner_entries)
            if nested is None:
                found.lookalikes += [inner_folder / name for name in inner_entries.unknown]
                self.ambiguities += inner.ambiguities
            elif inner_folder == same_run and in_time(
                inner_folder, functools.partial(nested.continues, chosen)
            ):
                chosen = nested
                self.ambiguities += inner.ambiguities
            elif len(inner.ambiguities) > 0 or in_time(
                inner_folder, functools.partial(nested.may_be_newer_than, chosen)
            ):
                rivals.append(nested.path)
        self._note_rivals(rivals)
        chosen = in_time(folder, lambda: self.weigh_lookalikes(chosen, found.lookalikes))
        if found.dangling:
            self.ambiguities.append(dangling_link_message(found.dangling[0]))
        if found.unreadable:
            warn(
                f"Resuming from {chosen.path}, though {found.unreadable[0]} cannot be searched for newer ones"
            )
        if found.was_cut_short:
            warn(f"Resuming from {chosen.path}, though {folder} is too large to search for newer checkpoints")
        return chosen

    def newest(self, folder: Path, entries: FolderEntries) -> RankedCheckpoint | None:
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

"""Choosing the newest whole checkpoint of one run, and noticing any other that may be newer.

`nshenv resume` imports this package alone, and so no pydantic.
"""

import contextlib
import errno
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ..._regex import regex
from ..._system.errors import NshenvError, describe
from ..._system.files import PathLike
from ..._system.text import listing, printable
from ..._system.time_limit import TimeLimitError, deadline_in, within
from .checkpoint import Checkpoint, newest_first, stage_count
from .formats import IncompleteError, UncheckableError, UnknownLayoutError, begins_as
from .layouts import apparent_layout
from .search import Folder, SearchResult, dangling_among, is_usual_place, search_beneath, search_beside

PATIENCE = 30.0
"""Seconds for one look at the disk, after which a silent one is given up."""

_T = TypeVar("_T")
_ERRORS_OF_ACCESS = (errno.EACCES, errno.EIO, errno.ESTALE)
# One rank's. A run that goes on with fewer ranks saves fewer.
_RANDOM_STATE = regex(r"(rng_state|random_states)(_[0-9]+)?\.\w+")
_log = logging.getLogger("nshenv")


def _in_time(path: Path, look: Callable[..., _T], *arguments: Any) -> _T:
    """Return what a look at a path gives. One that stalls is an error, since it may hold the newest step."""
    try:
        return within(deadline_in(PATIENCE), lambda: look(*arguments))
    except TimeLimitError as error:
        raise NshenvError(printable(f"cannot look for checkpoints in {path}: {error}")) from None


def _warn(message: str) -> None:
    _log.warning("%s", printable(message))


@dataclass
class _Chooser:
    """Finds the newest whole checkpoint, and collects the reasons why it may not be that."""

    is_complete: Callable[[Path], bool] | None
    pipeline_stages: int | None
    ambiguities: list[str] = field(default_factory=list)
    """Each continues the sentence "... is the newest usable checkpoint, but"."""
    of_unknown_layout: list[Path] = field(default_factory=list)
    """The folders that are named as some framework's checkpoints, and have another layout."""
    visited: set[Path] = field(default_factory=set)
    """The folders that were chosen from, since links may lead back to one."""

    def _note_rivals(self, rivals: list[Checkpoint]) -> None:
        if rivals:
            self.ambiguities.append(f"{listing((str(item.path) for item in rivals), 3)} may be newer")

    def _is_usable(self, checkpoint: Checkpoint, most_stages: Callable[[], int] = lambda: 0) -> bool:
        """Return whether a checkpoint is whole, and log why not. One that cannot be checked is also an ambiguity."""
        path = checkpoint.path
        try:
            if not _in_time(path, path.exists):
                raise IncompleteError("a link or `latest` names it, but it does not exist")
            if not self.is_complete:
                _in_time(path, checkpoint.check, most_stages)
            elif not self.is_complete(path):
                raise IncompleteError("is_complete rejects it")
        except (IncompleteError, OSError) as error:
            _warn(f"Skipping checkpoint {path}: {describe(error)}")
            if isinstance(error, UnknownLayoutError):
                self.of_unknown_layout.append(path)
            if isinstance(error, UncheckableError) or getattr(error, "errno", None) in _ERRORS_OF_ACCESS:
                self.ambiguities.append(f"{path} may be whole: {describe(error)}")
            return False
        return True

    def _check_for_lost_files(self, chosen: Checkpoint, ordered: list[Checkpoint]) -> None:
        """Compare a folder with the one before it, since only that shows what this run saves."""
        paths = [item.path for item in ordered]
        earlier = ordered[paths.index(chosen.path) + 1 :] if chosen.path in paths else ordered
        previous = next((item for item in earlier if item.is_folder and not item.path.is_symlink()), chosen)
        lost = chosen.files_lost_since(previous)
        loss = f"it lacks {listing(lost)}, which {previous.path} has"
        if not all(map(_RANDOM_STATE.fullmatch, lost)):
            self.ambiguities.append(loss)
        elif lost:
            _warn(f"Resuming from {chosen.path}, though {loss}")

    def _first_usable(
        self, ordered: list[Checkpoint], is_usable: Callable[[Checkpoint], bool]
    ) -> Checkpoint | None:
        """Return the newest usable checkpoint. Note as rivals the whole ones that no number places behind it."""
        # One too damaged to tell its step may be the newest, so it is named as well.
        for other in ordered:
            if other.step < 0 and other.path.suffix == ".ckpt":
                is_usable(other)
        chosen = next(filter(is_usable, ordered), None)
        if chosen is None:
            return None
        rivals = []
        not_newer = [chosen]
        for other in ordered:
            if other is chosen or any(other.lead_over(known) is not None for known in not_newer):
                continue
            if not _in_time(other.path, other.may_be_newer_than, chosen):
                not_newer.append(other)
            elif self.is_complete and not _in_time(other.path, other.could_replace, chosen):
                continue
            elif is_usable(other):
                rivals.append(other)
        if not self.is_complete:
            skipped = ordered[: ordered.index(chosen)]
            rivals += [other for other in skipped if _in_time(other.path, other.is_of_another_layout, chosen)]
        self._note_rivals(rivals)
        return chosen

    def _choose(self, folder: Folder) -> Checkpoint | None:
        """Return a usable `latest`, or else the newest usable checkpoint of one folder. Log each that is skipped."""
        paths = folder.candidates
        if self.is_complete:
            direct = [path for path in paths if path.parent == folder.path]
            paths = list({*direct, *folder.unknown, *folder.numbered})
        by_any_number = self.is_complete is not None
        ordered = _in_time(folder.path, newest_first, folder.path, paths, by_any_number)
        most_stages = functools.cache(lambda: self.pipeline_stages or stage_count(*paths))
        is_usable = functools.cache(lambda checkpoint: self._is_usable(checkpoint, most_stages))

        chosen = None
        if latest := _in_time(folder.path, folder.latest):
            listed = next((item for item in ordered if item.path == latest), None)
            chosen = listed or _in_time(latest, Checkpoint, latest, folder.path, by_any_number)
        if chosen is None or not is_usable(chosen):
            chosen = self._first_usable(ordered, is_usable)
        if chosen and chosen.is_folder and not self.is_complete:
            _in_time(chosen.path, self._check_for_lost_files, chosen, ordered)
        return chosen

    def weigh_lookalikes(self, chosen: Checkpoint, paths: list[Path]) -> Checkpoint:
        """Return `chosen`, or a later save of the same kind under a name such as `last.pt`."""
        others = [Checkpoint(path, path.parent, by_any_number=True) for path in paths]
        for other in others:
            if other.is_later_save(chosen) and self._is_usable(other):
                chosen = other
        newer = [other for other in others if other.may_be_newer_than(chosen)]
        rivals = [other for other in newer if other.could_replace(chosen)]
        self._note_rivals(rivals)
        later = [str(other.path) for other in newer if other.time > chosen.time]
        if later and not rivals:
            _warn(f"Resuming from {chosen.path}, though {listing(later, 3)} may be newer")
        return chosen

    def _look_beneath(self, chosen: Checkpoint, folder: Folder) -> Checkpoint:
        """Return `chosen`, or a newer checkpoint of the same run beneath its folder."""
        found = _in_time(folder.path, search_beside, folder, chosen.path, self.is_complete is not None)
        usual = [inner for inner in found.save_folders if is_usual_place(inner.path, folder.path)]
        rivals = []
        for inner in found.save_folders:
            if inner.real_path in self.visited:
                continue
            chooser = replace(self, ambiguities=[])
            nested = chooser.newest(inner)
            # Several usual folders may be several runs. `latest` is the run's own word on where to go on.
            is_same_run = usual == [inner] and "latest" not in folder.names
            if nested is None:
                found.lookalikes += inner.unknown
                self.ambiguities += chooser.ambiguities
            elif is_same_run and nested.continues(chosen):
                chosen = nested
                self.ambiguities += chooser.ambiguities
            elif any(chooser.ambiguities) or _in_time(inner.path, nested.may_be_newer_than, chosen):
                rivals.append(nested)
        self._note_rivals(rivals)
        chosen = _in_time(folder.path, self.weigh_lookalikes, chosen, found.lookalikes)
        self.note_gaps(chosen, found)
        return chosen

    def note_gaps(self, chosen: Checkpoint, found: SearchResult) -> None:
        """Note what a search could not see. Linked data and other users' folders get only a warning."""
        self.ambiguities += found.dangling[:1]
        reasons = listing(found.unsearched, 3)
        if found.may_have_missed:
            self.ambiguities.append(f"{reasons}, and may hold newer ones")
        elif reasons:
            _warn(f"Resuming from {chosen.path}, though {reasons}, and may hold newer ones")

    def newest(self, folder: Folder) -> Checkpoint | None:
        """As `_choose`, with all else that is there."""
        self.visited.add(folder.real_path)
        chosen = self._choose(folder)
        if chosen is None:
            return None
        if not self.is_complete:
            chosen = _in_time(folder.path, self.weigh_lookalikes, chosen, folder.unknown)
        try:
            return self._look_beneath(chosen, folder)
        except (NshenvError, OSError) as error:
            self.ambiguities.append(f"the search for newer ones failed: {describe(error)}")
            return chosen


def _is_itself_a_checkpoint(folder: Folder) -> bool:
    """Return whether a folder is a complete checkpoint, and not a run's root with its final state in it."""
    with contextlib.suppress(IncompleteError, OSError):
        if apparent_layout(folder.path):
            Checkpoint(folder.path, folder.path.parent).check()
            return not search_beneath(folder).save_folders
    return False


def _is_interrupted_first_save(folder: Folder) -> bool:
    """Return whether all that looks like a checkpoint in a folder is one save that certainly never finished."""
    if len(folder.candidates) != 1 or folder.unknown or folder.secondary or "latest" in folder.names:
        return False
    save = Checkpoint(folder.candidates[0], folder.path)
    return search_beside(folder, save.path) == SearchResult() and save.was_never_finished()


def _parent_folder_message(path: Path) -> str:
    return f"{path} is itself a checkpoint; give its parent folder, {Path(os.path.abspath(path)).parent}"


def _none_complete_message(folder: Folder, chooser: _Chooser) -> str:
    start = f"{folder.path} holds checkpoints, but none is complete"
    unknown = [*folder.unknown, *chooser.of_unknown_layout]
    if unknown and not chooser.is_complete:
        names = listing((path.name for path in unknown), 3)
        return (
            f"{start} in a layout that nshenv knows; for the unknown layout of {names}, pass is_complete "
            "to resolve_resume_path in Python, or save under names such as step_100.pt"
        )
    return f"{start}; to start over, move them away"


def _answer_in(folder: Folder, chooser: _Chooser, elsewhere: SearchResult) -> Checkpoint | str | None:
    """Answer for the folder that holds a run's checkpoints. `elsewhere` is what else lies beneath the run's root."""
    chosen = chooser.newest(folder)
    if chosen:
        chooser.note_gaps(chosen, elsewhere)
        return _in_time(folder.path, chooser.weigh_lookalikes, chosen, elsewhere.lookalikes)
    is_alone = elsewhere == SearchResult() and not chooser.is_complete
    if is_alone and _in_time(folder.path, _is_interrupted_first_save, folder):
        _warn(f"Starting over: the only save, {folder.candidates[0]}, was stopped before it was finished")
        return None
    return _none_complete_message(folder, chooser)


def _answer(path: Path, chooser: _Chooser) -> Checkpoint | str | None:
    """Return the checkpoint to resume from, or else why the job must not start over, or None if it may."""
    folder = _in_time(path, Folder, path)
    if not folder.names:
        return next(iter(_in_time(path, dangling_among, path, *path.parents)), None)
    if folder.candidates or "latest" in folder.names:
        return _answer_in(folder, chooser, SearchResult())
    if not chooser.is_complete and _in_time(path, _is_itself_a_checkpoint, folder):
        return _parent_folder_message(path)
    if chooser.is_complete and (chosen := chooser.newest(folder)):
        return chosen

    found = _in_time(path, search_beneath, folder)
    if len(found.save_folders) == 1 and is_usual_place(found.save_folders[0].path, path):
        found.lookalikes += folder.unknown
        return _answer_in(found.save_folders.pop(), chooser, found)
    if found.save_folders:
        names = listing((str(inner.path) for inner in found.save_folders), 3)
        return f"{path} has checkpoints beneath it, in {names}; name the folder of the run to resume"
    if folder.unknown or folder.secondary or (chooser.is_complete and folder.numbered):
        return _none_complete_message(folder, chooser)
    if found.dangling:
        return found.dangling[0]
    if found.lookalikes:
        return (
            f"{found.lookalikes[0]} looks like a checkpoint or a part of one; name the folder that holds "
            "the checkpoints and, for an unknown layout, pass is_complete to resolve_resume_path in Python"
        )
    if found.unsearched:
        return f"{found.unsearched[0]}, and may hold checkpoints; name the folder that holds them"
    return None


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

    Example:
        trainer.fit(model, ckpt_path=nshenv.cluster.resolve_resume_path("runs/monday"))
    """
    path = Path(dir)
    if _in_time(path, begins_as, path):
        raise NshenvError(printable(_parent_folder_message(path)))
    chooser = _Chooser(is_complete, pipeline_stages)
    try:
        answer = _answer(path, chooser)
    except OSError as error:
        if error.errno is None:
            raise  # It is a signal handler's.
        raise NshenvError(f"cannot look for checkpoints in {describe(error)}") from error
    refusal = answer if isinstance(answer, str) else None
    chosen = answer.path if isinstance(answer, Checkpoint) else None
    if chosen and chooser.ambiguities:
        refusal = (
            f"{chosen} is the newest usable checkpoint, but {', and '.join(chooser.ambiguities)}. "
            "Name the folder to resume from, or move away what is not to be resumed"
        )
    if refusal and strict:
        raise NshenvError(printable(refusal))
    if refusal:
        _log.error("%s", printable(refusal))
    return chosen

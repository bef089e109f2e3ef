"""Whether the folders beneath a chosen checkpoint's own hold a newer one."""

import os
from dataclasses import dataclass
from pathlib import Path

from .._system.time_limit import keep_alive
from ._candidates import HAS_A_NUMBER, Entries, Progress, entries_of, newest_first, progress_of
from ._search import Findings, is_usual_place, search_beneath


def search_beside(folder: Path, entries: Entries, chosen: Path, by_any_number: bool) -> Findings:
    """Search beneath a folder without entering its own checkpoints, of which there may be thousands."""
    depth = len(folder.parts)
    own = {path.parts[depth] for path in entries.candidates}
    if chosen.parent == folder:
        own.add(chosen.name)
    if by_any_number:
        numbered = filter(HAS_A_NUMBER.match, entries.names)
        own.update(name for name in numbered if not is_usual_place(folder / name, folder))
    return search_beneath(folder, {*own, *entries.unknown, *entries.secondary, "latest"})


def home_of_same_run(folder: Path, findings: Findings) -> Path | None:
    """Return the one usual folder of checkpoints beneath a run's root. Several may be several runs."""
    usual = [home for home in findings.homes if is_usual_place(home, folder)]
    return usual[0] if len(usual) == 1 else None


def _lead(other: Progress, own: Progress) -> int | None:
    """Return by how much another checkpoint is ahead, or None if their numbers cannot be compared."""
    if min(other.step, own.step) >= 0:
        return other.step - own.step
    if min(other.ordinal, own.ordinal) >= 0:
        return other.ordinal - own.ordinal
    return None


def _time_of(path: Path) -> float:
    keep_alive()
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0.0


@dataclass(frozen=True)
class Choice:
    """A checkpoint, to be compared with those of other folders."""

    path: Path
    progress: Progress

    @classmethod
    def of(cls, path: Path, folder: Path, by_any_number: bool) -> "Choice":
        return cls(path, progress_of(path, folder, by_any_number))

    def continues(self, earlier: "Choice") -> bool:
        """Return whether this is further on than another, and in a form that the same code would load."""
        is_same_form = self.path.is_dir() == earlier.path.is_dir()
        if self.path.is_file() and self.path.suffix != earlier.path.suffix:
            is_same_form = False
        return is_same_form and (_lead(self.progress, earlier.progress) or 0) > 0

    def may_be_newer_than(self, chosen: "Choice") -> bool:
        """Return whether the steps, or failing them the times, leave room for this one being the newer."""
        lead = _lead(self.progress, chosen.progress)
        if lead is None:
            return os.path.realpath(self.path) != os.path.realpath(chosen.path)
        return lead > 0 or (lead < 0 and _time_of(self.path) > _time_of(chosen.path))


def rivals_of(chosen: Choice, homes: list[Path], lookalikes: list[Path], by_any_number: bool) -> list[Path]:
    """Return what may be newer than the chosen checkpoint: the newest of each home, and later unknown files."""
    rivals, unknown = [], list(lookalikes)
    for home in homes:
        entries = entries_of(home)
        unknown += [home / name for name in entries.unknown]
        for path, progress in newest_first(home, entries.candidates, by_any_number)[:1]:
            if Choice(path, progress).may_be_newer_than(chosen):
                rivals.append(path)
    written = _time_of(chosen.path)
    return rivals + [path for path in unknown if _time_of(path) > written]

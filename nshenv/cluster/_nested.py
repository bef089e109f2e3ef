"""Whether something beside a chosen checkpoint, or in the folders beneath its own, may be newer."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from .._system.time_limit import keep_alive
from ._candidates import HAS_A_NUMBER, Entries, Progress, epoch_of, progress_of
from ._checkpoints import training_keys
from ._search import Findings, is_usual_place, search_beneath
from ._whole_files import begins_as_saved_state, hold_same_state, is_cut_off, is_state

_NAMED_FOR_RESUMING = re.compile(
    r"(?i)(?<![a-z])(last|latest|current|resume|checkpoint|ckpt|chkpt|snapshot)(?![a-z])"
)
_NUMBERED_STATE = re.compile(
    r"(?i)(model|weights|state|(?<![a-z])(epoch|step|iter|ep))[_=-]?[0-9]+(?![0-9]|-of-)"
)
_OPTIMIZER_KEYS = frozenset({"param_groups", "optimizer", "optimizer_states", "optimizer_state_dict"})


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

    def lead_over(self, other: "Choice") -> int | None:
        """Return by how much this is ahead of another, or None if their numbers cannot be compared."""
        numbers = [
            (self.progress.step, other.progress.step),
            (self.progress.ordinal, other.progress.ordinal),
            (epoch_of(self.path), epoch_of(other.path)),
        ]
        for own, others in numbers:
            if min(own, others) >= 0:
                return own - others
        return None

    def continues(self, earlier: "Choice") -> bool:
        """Return whether this is further on than another, and in a form that the same code would load."""
        is_same_form = self.path.is_dir() == earlier.path.is_dir()
        if self.path.is_file() and self.path.suffix != earlier.path.suffix:
            is_same_form = False
        return is_same_form and (self.lead_over(earlier) or 0) > 0

    def was_written_after(self, other: "Choice") -> bool:
        return _time_of(self.path) > _time_of(other.path)

    def may_be_newer_than(self, chosen: "Choice") -> bool:
        """Return whether this may be the newer. Its time never rules that out, since a copy's may be wrong."""
        lead = self.lead_over(chosen)
        if lead is None:
            return not hold_same_state(self.path, chosen.path)
        if lead >= 0:
            return lead > 0
        # Another phase of the run may count its steps afresh.
        is_same_count = self.path.parent == chosen.path.parent and not self.progress.is_guess
        return not is_same_count and self.was_written_after(chosen)


def is_later_save(other: Choice, chosen: Choice) -> bool:
    """Return whether a file such as `last.pt` holds a later step than a numbered one, and all that that holds."""
    if HAS_A_NUMBER.match(other.path.stem) or not other.continues(chosen):
        return False
    if not _NAMED_FOR_RESUMING.search(other.path.stem) and not other.path.stem.startswith("best"):
        return False
    return training_keys(other.path) >= training_keys(chosen.path)


def could_be_resumed(path: Path, chosen: Path) -> bool:
    """Return whether a lookalike may be a whole checkpoint, and not an exported model or a file of predictions."""
    keep_alive()
    if is_state(path) and path.is_file() and is_cut_off(path):
        return False
    keys = training_keys(path)
    chosen_keys = training_keys(chosen)
    if keys and not keys & _OPTIMIZER_KEYS and chosen_keys & _OPTIMIZER_KEYS:
        return False  # It holds weights only.
    if _NAMED_FOR_RESUMING.search(path.stem) or path.suffix == ".ckpt" or keys & _OPTIMIZER_KEYS:
        return True
    if not _NUMBERED_STATE.search(f"{path.parent.name}/{path.name}"):
        return False
    return not begins_as_saved_state(path) or keys >= chosen_keys

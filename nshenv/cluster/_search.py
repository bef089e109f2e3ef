"""A bounded search for checkpoints beneath a folder."""

import os
import re
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from .._system.folders import TOOL_FOLDERS
from .._system.time_limit import keep_alive
from ._candidates import Entries, entries_of, has_known_layout

MOST_ENTRIES = 200_000

# The folders that frameworks put between a run's root and its checkpoints.
_USUAL_FOLDER = re.compile(r"checkpoints?|ckpts?|lightning_logs|version_[0-9]+")
_SAYS_CHECKPOINT = re.compile(r"(?i)checkpoint|ckpt")
_SAYS_OUTPUT = re.compile(r"(?i)(output|run|save|experiment)s?")


@dataclass
class Findings:
    """What lies beneath a folder."""

    homes: list[Path] = field(default_factory=list)
    """The folders that hold a run's checkpoints."""
    lookalikes: list[Path] = field(default_factory=list)
    """What may be a checkpoint, elsewhere."""
    dangling: list[Path] = field(default_factory=list)
    """The links to nothing that are named as a folder of checkpoints is."""
    unreadable: list[Path] = field(default_factory=list)
    """The folders that could not be listed."""
    was_cut_short: bool = False


def is_usual_place(folder: Path, root: Path) -> bool:
    """Return whether a folder is where frameworks keep the checkpoints of the run at `root`."""
    return all(map(_USUAL_FOLDER.fullmatch, folder.relative_to(root).parts))


def is_dangling(path: Path) -> bool:
    """Return whether a path is a link to nothing, as one to a disk that is not mounted is."""
    return os.path.islink(path) and not os.path.exists(path)


def _may_hold_checkpoints(name: str) -> bool:
    return bool(
        _USUAL_FOLDER.fullmatch(name) or _SAYS_CHECKPOINT.search(name) or _SAYS_OUTPUT.fullmatch(name)
    )


def _is_home(folder: Path, root: Path, entries: Entries) -> bool:
    if is_usual_place(folder, root):
        if entries.candidates or "latest" in entries.names:
            return True
        # Not `version_0/`, where an exported model may lie beside `checkpoints/`.
        return bool(entries.unknown and _SAYS_CHECKPOINT.search(folder.name))
    # Elsewhere a name is not enough: `samples/step_100/` may hold pictures.
    return any(not os.path.isdir(path) or has_known_layout(path) for path in entries.candidates)


def _lookalikes(folder: Path, entries: Entries) -> list[Path]:
    """Return what may be a checkpoint. A folder such as `epoch_1/` is left to be judged by its files."""
    paths = [*entries.candidates, *(folder / name for name in entries.unknown + entries.secondary)]
    return [path for path in paths if _SAYS_CHECKPOINT.search(path.name) or not os.path.isdir(path)]


def _subfolders(folder: Path, left_out: Collection[str] = ()) -> list[Path]:
    """Return the folders to look in, with the usual ones first, so that no link to them takes their place."""
    with os.scandir(folder) as listed:
        names = [entry.name for entry in listed if entry.is_symlink() or entry.is_dir()]
    names = [name for name in names if name not in left_out]
    names.sort(key=lambda name: (not _USUAL_FOLDER.fullmatch(name), name))
    return [folder / name for name in names if name not in TOOL_FOLDERS]


def search_beneath(root: Path, left_out: Collection[str] = ()) -> Findings:
    """Look through the folders beneath `root`, level by level, following each link once.

    `left_out` names entries of `root` that are not to be entered, such as its own checkpoints.
    """
    findings = Findings()
    # A link may lead back to the root, or up to where other runs lie.
    real_root = root.resolve()
    visited = {real_root, *real_root.parents}
    waiting = deque(_subfolders(root, left_out))
    entries_seen = 0
    while waiting and entries_seen < MOST_ENTRIES:
        keep_alive()
        folder = waiting.popleft()
        if _may_hold_checkpoints(folder.name) and is_dangling(folder):
            findings.dangling.append(folder)
        real_folder = Path(os.path.realpath(folder))
        if real_folder in visited or not os.path.isdir(folder):
            continue
        visited.add(real_folder)
        try:
            entries = entries_of(folder)
            subfolders = _subfolders(folder)
        except FileNotFoundError:
            continue  # It was removed meanwhile.
        except OSError:
            if is_usual_place(folder, root):
                raise
            findings.unreadable.append(folder)
            continue
        entries_seen += 1 + len(entries.names)
        if _is_home(folder, root, entries):
            findings.homes.append(folder)
            continue
        findings.lookalikes += _lookalikes(folder, entries)
        waiting.extend(subfolders)
    findings.was_cut_short = bool(waiting)
    return findings

"""Finding what may be a checkpoint, in one folder and in a bounded search beneath it."""

import itertools
import os
import re
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..._system.files import read_text
from ..._system.folders import TOOL_FOLDERS
from ..._system.time_limit import keep_alive
from .checkpoints import contents_of, training_keys
from .formats import begins_as_saved_state
from .layouts import first_match, is_secondary, layout_of, layouts_named

# Lightning makes a folder of what comes before the slash in a metric such as `val/loss`.
_BEFORE_A_SLASH = re.compile(r"(.*[-_])?(epoch|step)=[0-9]+[-_].*[A-Za-z].*|val|valid|validation|train|eval")
_MOST_SLASHES = 4
HAS_A_NUMBER = re.compile(r"(?!\.).*[0-9]")

# Other layouts are not guessed at, but a job must not start over in silence beside them.
_NUMBERED_SAVE = re.compile(r"(?i)(checkpoint|ckpt|epoch|snapshot)[_-]?[0-9]+|.*\.orbax-checkpoint-tmp.*")
_CHECKPOINT_FILE = re.compile(
    r"""(?ix) .* \.(ckpt|chkpt|nemo) | .* \.ckpt \.(part|tmp) | ep[0-9]+-ba[0-9]+.*
    | .* (ckpt|checkpoint) .* \.(index | data-[0-9]+-of-[0-9]+)"""
)
_STATE_FILE = re.compile(
    r"""(?ix) (?P<stem> .+? )
    \. ( (?P<of_tensors> pth? | th | pyth | torch | safetensors )
       | bin | pkl | pickle | joblib | h5 | hdf5 | keras | msgpack | eqx | npz | pdparams | tar )
    ( \.(tar|gz|lz4|zst|tmp) )*"""
)
_WORD_FOR_STATE = re.compile(
    r"""(?ix) checkpoint | ckpt | snapshot | model | weights | optim | (?<![a-z]) (epoch|step|iter|ep) [_=-]? [0-9]
    | ^ ( (last|latest|best|final|train|training|random|states?|dict|ema|net|params) [_-]? )+ [0-9]* $"""
)
_NUMBER_AS_A_WORD = re.compile(r"(^|[_=-])[0-9]+($|[_.-])")
_WEAKER_WORD_FOR_STATE = re.compile(r"(?i)chkpt|[0-9][_-]?(steps|epochs)")
_STARTING_WEIGHTS = re.compile(r"(?i)(pretrained|teacher)[^0-9]*")
_FOLDER_OF_SAVES = re.compile(
    r"(?i)(.*[_-])?(checkpoint|ckpt|save|saved_model|snapshot|weight)s?|(checkpoint|ckpt|save|step|epoch|iter)[_=-]?[0-9]+"
)
_SUBMITITS_FILE = re.compile(r"[0-9_]+(submitted|result)\.pkl")
_ENOUGH_TO_SHOW_SIGNS = 1000
# A run may write these by the thousand, and none is worth opening.
_NEVER_STATE = re.compile(r"(?i)\.(py|json|jsonl|ya?ml|txt|log|out|err|csv|png|jpe?g|gif|mp4|wav|npy)")

MOST_ENTRIES = 200_000

# The folders that frameworks put between a run's root and its checkpoints.
_USUAL_FOLDER = re.compile(r"checkpoints?|ckpts?|lightning_logs|version_[0-9]+")
_SAYS_CHECKPOINT = re.compile(r"(?i)checkpoint|ckpt")
_SAYS_OUTPUT = re.compile(r"(?i)(output|run|save|experiment)s?")


def looks_like_checkpoint(name: str) -> bool:
    """Return whether a file's name suggests training state, of whatever layout."""
    if name.startswith("."):
        return False
    if _CHECKPOINT_FILE.fullmatch(name):
        return True
    match = _STATE_FILE.fullmatch(name)
    if not match or _STARTING_WEIGHTS.fullmatch(match["stem"]):
        return False
    if match["of_tensors"] and _NUMBER_AS_A_WORD.search(match["stem"]):
        return True
    return _WORD_FOR_STATE.search(match["stem"]) is not None


def _is_for_saves(folder: Path) -> bool:
    """Return whether a folder is named as one of checkpoints, or lies in a numbered part of one: `saves/12/model`."""
    names = Path(os.path.abspath(folder)).parts[-3:]
    for above, name in itertools.pairwise(names):
        if name.isdigit() and _FOLDER_OF_SAVES.fullmatch(above):
            return True
    return _FOLDER_OF_SAVES.fullmatch(names[-1]) is not None


def _is_state_under_another_name(path: Path) -> bool:
    """Return whether a file such as `agent.pt` is a checkpoint by its format, its folder or its content."""
    match = _STATE_FILE.fullmatch(path.name)
    if not match or path.name.startswith("."):
        return False
    if _STARTING_WEIGHTS.fullmatch(match["stem"]) or _SUBMITITS_FILE.fullmatch(path.name):
        return False
    if path.suffix == ".safetensors" or _is_for_saves(path.parent):
        return True
    return begins_as_saved_state(path) and bool(training_keys(path))


def _is_state_under_another_suffix(path: Path) -> bool:
    """Return whether a file such as `checkpoint` or `ppo_1000_steps.zip` is named as state, and holds some."""
    if path.name == "latest" or path.name.startswith(".") or _NEVER_STATE.fullmatch(path.suffix):
        return False
    has_word = _WORD_FOR_STATE.search(path.stem) or _WEAKER_WORD_FOR_STATE.search(path.stem)
    if not has_word or _STARTING_WEIGHTS.fullmatch(path.stem):
        return False
    return begins_as_saved_state(path)


def _first_contents(folder: Path) -> list[str]:
    """Return the first paths in what may be a large folder of data; none if it cannot be listed."""
    try:
        return list(itertools.islice(contents_of(folder), _ENOUGH_TO_SHOW_SIGNS))
    except OSError:
        return []


def has_known_layout(folder: Path) -> bool:
    """Return whether a folder holds the signs of some framework, finished or not."""
    return layout_of(folder.name, _first_contents(folder)) is not None


def _is_candidate(path: Path) -> bool:
    layouts = [layout for layout, _ in layouts_named(path.name)]
    if any(not layout.name_needs_signs for layout in layouts):
        return True
    return any(first_match(layout.signs, _first_contents(path)) for layout in layouts)


def _split_checkpoints(folder: Path, slashes: int = 1) -> Iterator[Path]:
    """Yield the checkpoints whose names begin with this folder's, as `epoch=0-val/loss=0.50.ckpt` does."""
    keep_alive()
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in names:
        # The rest of a name begins with the rest of a metric. A whole name means another run's folder.
        if name.startswith((".", "epoch=", "step=")) or "=" not in name or is_secondary(name):
            continue
        if name.endswith(".ckpt"):
            yield folder / name
        elif slashes < _MOST_SLASHES:
            yield from _split_checkpoints(folder / name, slashes + 1)


@dataclass
class FolderEntries:
    """What one folder holds."""

    names: list[str]
    candidates: list[Path] = field(default_factory=list)
    """Those that are named as some framework names its checkpoints."""
    unknown: list[str] = field(default_factory=list)
    """Those that only look like checkpoints."""
    secondary: list[str] = field(default_factory=list)
    """Those that accompany a checkpoint, or are parts of one."""


def entries_of(folder: Path) -> FolderEntries:
    """List a folder and sort out its entries."""
    entries = FolderEntries(sorted(os.listdir(folder)))
    for name in entries.names:
        keep_alive()
        path = folder / name
        if is_secondary(name):
            entries.secondary.append(name)
        elif _is_candidate(path):
            entries.candidates.append(path)
        elif (
            _NUMBERED_SAVE.fullmatch(name)
            or looks_like_checkpoint(name)
            or _is_state_under_another_suffix(path)
            or _is_state_under_another_name(path)
        ):
            entries.unknown.append(name)
        elif _BEFORE_A_SLASH.fullmatch(name):
            entries.candidates += _split_checkpoints(path)
    return entries


def latest_in(folder: Path) -> Path | None:
    """Return what `latest` stands for: it is a link, a checkpoint itself, or a text file with a name."""
    latest = folder / "latest"
    if latest.is_symlink():
        # The link may move on while the caller is loading, so its target is the answer.
        target = latest.resolve() if latest.exists() else folder / os.readlink(latest)
        return folder / target.name if target.parent == folder.resolve() else target
    if latest.is_file() and latest.stat().st_size < 256:
        return folder / (os.path.basename(read_text(latest) or "").replace("\0", "") or "(empty latest)")
    return latest if latest.exists() else None


@dataclass
class SearchResult:
    """What lies beneath a folder."""

    save_folders: list[Path] = field(default_factory=list)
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


def _is_save_folder(folder: Path, root: Path, entries: FolderEntries) -> bool:
    if is_usual_place(folder, root):
        if entries.candidates or "latest" in entries.names:
            return True
        # Not `version_0/`, where an exported model may lie beside `checkpoints/`.
        return bool(entries.unknown and _SAYS_CHECKPOINT.search(folder.name))
    # Elsewhere a name is not enough: `samples/step_100/` may hold pictures.
    return any(not os.path.isdir(path) or has_known_layout(path) for path in entries.candidates)


def _lookalikes(folder: Path, entries: FolderEntries) -> list[Path]:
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


def search_beneath(root: Path, left_out: Collection[str] = ()) -> SearchResult:
    """Look through the folders beneath `root`, level by level, following each link once.

    `left_out` names entries of `root` that are not to be entered, such as its own checkpoints.
    """
    found = SearchResult()
    # A link may lead back to the root, or up to where other runs lie.
    real_root = root.resolve()
    visited = {real_root, *real_root.parents}
    waiting = deque(_subfolders(root, left_out))
    entries_seen = 0
    while waiting and entries_seen < MOST_ENTRIES:
        keep_alive()
        folder = waiting.popleft()
        if _may_hold_checkpoints(folder.name) and is_dangling(folder):
            found.dangling.append(folder)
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
            found.unreadable.append(folder)
            continue
        entries_seen += 1 + len(entries.names)
        if _is_save_folder(folder, root, entries):
            found.save_folders.append(folder)
            continue
        found.lookalikes += _lookalikes(folder, entries)
        waiting.extend(subfolders)
    found.was_cut_short = bool(waiting)
    return found


def search_beside(folder: Path, entries: FolderEntries, chosen: Path, by_any_number: bool) -> SearchResult:
    """Search beneath a folder without entering its own checkpoints, of which there may be thousands."""
    depth = len(folder.parts)
    own = {path.parts[depth] for path in entries.candidates}
    if chosen.parent == folder:
        own.add(chosen.name)
    if by_any_number:
        numbered = filter(HAS_A_NUMBER.match, entries.names)
        own.update(name for name in numbered if not is_usual_place(folder / name, folder))
    return search_beneath(folder, {*own, *entries.unknown, *entries.secondary, "latest"})


def save_folder_of_same_run(folder: Path, found: SearchResult) -> Path | None:
    """Return the one usual folder of checkpoints beneath a run's root. Several may be several runs."""
    usual = [save_folder for save_folder in found.save_folders if is_usual_place(save_folder, folder)]
    return usual[0] if len(usual) == 1 else None

"""Finding what may be a checkpoint, in one folder and in a bounded search beneath it."""

import itertools
import os
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..._regex import regex
from ..._system.files import read_text
from ..._system.folders import TOOL_FOLDERS
from ..._system.time_limit import TimeLimitError, deadline_in, keep_alive, within
from .checkpoint import HAS_A_NUMBER, TRAINING_KEYS
from .formats import STABLE_BASELINES_START, begins_as, keys_in
from .layouts import SECONDARY, apparent_layout, layouts_named

# Lightning makes a folder of what comes before the slash in a metric such as `val/loss`.
_BEFORE_A_SLASH = regex(r"(.*[-_])?(epoch|step)=[0-9]+[-_].*[A-Za-z].*|val|valid|validation|train|eval")
_MOST_SLASHES = 4

# Other layouts are not guessed at, but a job must not start over in silence beside them.
_NUMBERED_SAVE = regex(r"(?i)(checkpoint|ckpt|epoch|snapshot)[_-]?[0-9]+|.*\.orbax-checkpoint-tmp.*")
_CHECKPOINT_FILE = regex(
    r"""(?ix) .* \.(ckpt|chkpt|nemo) | .* \.ckpt \.(part|tmp) | ep[0-9]+-ba[0-9]+.*
    | .* (ckpt|checkpoint) .* \.(index | data-[0-9]+-of-[0-9]+)"""
)
_STATE_FILE = regex(
    r"""(?ix) (?P<stem> .+? )
    \. ( (?P<of_tensors> pth? | th | pyth | torch | safetensors )
       | bin | pkl | pickle | joblib | h5 | hdf5 | keras | msgpack | eqx | npz | pdparams | tar | ubj )
    ( \.(tar|gz|lz4|zst|tmp) )*"""
)
# Scripts save under these too, as in `g_00005000` and `5000.state`. Only the content can tell.
_SUFFIX_OF_ANYTHING = regex(
    r"(?i)|\.([0-9]+|bak|chk|cpt|dat|data|model|net|p|params|sav|save|state|t7|weights|zip)"
)
_WORD_FOR_STATE = regex(
    r"""(?ix) checkpoint | ckpt | snapshot | model | weights | optim | (?<![a-z]) (epoch|step|iter|ep) [_=-]? [0-9]
    | ^ ( (last|latest|best|final|train|training|random|states?|dict|ema|net|params) [_-]? )+ [0-9]* $"""
)
_NUMBER_AS_A_WORD = regex(r"(^|[_=-])[0-9]+($|[_.-])")
_WEAKER_WORD_FOR_STATE = regex(r"(?i)chkpt|[0-9][_-]?(steps|epochs)")
_STARTING_WEIGHTS = regex(r"(?i)(pretrained|teacher)[^0-9]*")
_FOLDER_OF_SAVES = regex(
    r"(?i)(.*[_-])?(checkpoint|ckpt|save|saved_model|snapshot|weight)s?|(checkpoint|ckpt|save|step|epoch|iter)[_=-]?[0-9]+"
)
_SUBMITITS_FILE = regex(r"[0-9_]+(submitted|result)\.pkl")
# A run may write these by the thousand, and none is worth opening.
_NEVER_STATE = regex(r"(?i)\.(py|json|jsonl|ya?ml|txt|log|out|err|csv|png|jpe?g|gif|mp4|wav|npy)")

MOST_ENTRIES = 200_000
"""Past this many, only the root's own subfolders and those that are named for checkpoints are searched."""
PATIENCE_WITH_LINK = 10.0
"""Seconds to wait for where a link leads, such as a disk of data."""

# The folders that frameworks put between a run's root and its checkpoints.
_USUAL_FOLDER = regex(r"checkpoints?|ckpts?|lightning_logs|version_[0-9]+")
_SAYS_CHECKPOINT = regex(r"(?i)checkpoint|ckpt")
_MAY_HOLD_CHECKPOINTS = regex(
    rf"(?is){_USUAL_FOLDER.pattern}|.*(checkpoint|ckpt).*|(output|run|save|experiment)s?"
)


def _is_for_saves(folder: Path) -> bool:
    """Return whether a folder is named as one of checkpoints, or lies in a numbered part of one: `saves/12/model`."""
    names = Path(os.path.abspath(folder)).parts[-3:]
    for above, name in itertools.pairwise(names):
        if name.isdigit() and _FOLDER_OF_SAVES.fullmatch(above):
            return True
    return _FOLDER_OF_SAVES.fullmatch(names[-1]) is not None


def _looks_like_checkpoint(path: Path) -> bool:
    """Return whether a path may be training state, of whatever layout: by its name, its folder or its content."""
    name = path.name
    if _NUMBERED_SAVE.fullmatch(name) or (_CHECKPOINT_FILE.fullmatch(name) and not name.startswith(".")):
        return True
    if name == "latest" or name.startswith(".") or _NEVER_STATE.fullmatch(path.suffix):
        return False
    of_state = _STATE_FILE.fullmatch(name)
    stem = of_state["stem"] if of_state else path.stem
    if _STARTING_WEIGHTS.fullmatch(stem) or _SUBMITITS_FILE.fullmatch(name):
        return False
    has_word = _WORD_FOR_STATE.search(stem)
    is_numbered = of_state and of_state["of_tensors"] and _NUMBER_AS_A_WORD.search(stem)
    if of_state and (has_word or is_numbered or path.suffix == ".safetensors" or _is_for_saves(path.parent)):
        return True
    # A file such as `checkpoint` or `ppo_1000_steps.zip` has the word alone, and `agent.pt` the suffix alone.
    if has_word or _WEAKER_WORD_FOR_STATE.search(stem):
        return begins_as(path)
    # A link with no suffix more often leads to data, on a disk that may stall.
    may_be_state = of_state or (_SUFFIX_OF_ANYTHING.fullmatch(path.suffix) and not path.is_symlink())
    if not (may_be_state and begins_as(path)):
        return False
    return bool(keys_in(path, TRAINING_KEYS)) or begins_as(path, STABLE_BASELINES_START)


def _split_checkpoints(folder: Path, slashes: int = 1) -> Iterator[Path]:
    """Yield the checkpoints whose names begin with this folder's, as `epoch=0-val/loss=0.50.ckpt` does."""
    keep_alive()
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    for name in names:
        # The rest of a name begins with the rest of a metric. A whole name means another run's folder.
        if name.startswith((".", "epoch=", "step=")) or "=" not in name or SECONDARY.fullmatch(name):
            continue
        if name.endswith(".ckpt"):
            yield folder / name
        elif slashes < _MOST_SLASHES:
            yield from _split_checkpoints(folder / name, slashes + 1)


class Folder:
    """What one folder holds. One that does not exist is empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.real_path = Path(os.path.realpath(path))
        try:
            entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        except FileNotFoundError:
            entries = []
        self.names = [entry.name for entry in entries]
        self.numbered = [path / name for name in self.names if HAS_A_NUMBER.match(name)]
        self.candidates: list[Path] = []
        """Those that are named as some framework names its checkpoints."""
        self.unknown: list[Path] = []
        """Those that only look like checkpoints."""
        self.secondary: list[Path] = []
        """Those that accompany a checkpoint, or are parts of one."""
        self.subfolders: list[Path] = []
        for entry in entries:
            self._add(path / entry.name)
            if (entry.is_symlink() or entry.is_dir()) and entry.name not in TOOL_FOLDERS:
                self.subfolders.append(path / entry.name)
        # The usual ones come first, so that no link to them takes their place in a search.
        self.subfolders.sort(key=lambda folder: not _USUAL_FOLDER.fullmatch(folder.name))

    def _add(self, path: Path) -> None:
        keep_alive()
        layouts = [layout for layout, _ in layouts_named(path.name)]
        if SECONDARY.fullmatch(path.name):
            self.secondary.append(path)
        elif any(not layout.name_needs_signs or apparent_layout(path) is layout for layout in layouts):
            self.candidates.append(path)
        elif _looks_like_checkpoint(path):
            self.unknown.append(path)
        elif _BEFORE_A_SLASH.fullmatch(path.name):
            self.candidates += _split_checkpoints(path)

    def latest(self) -> Path | None:
        """Return what `latest` stands for: it is a link, a checkpoint itself, or a text file with a name."""
        latest = self.path / "latest"
        if latest.is_symlink():
            # The link may move on while the caller is loading, so its target is the answer.
            target = latest.resolve() if latest.exists() else self.path / os.readlink(latest)
            return self.path / target.name if target.parent == self.real_path else target
        if latest.is_file() and latest.stat().st_size < 256:
            name = os.path.basename(read_text(latest) or "").replace("\0", "")
            return self.path / (name or "(empty latest)")
        return latest if latest.exists() else None

    def holds_saves(self, root: Path) -> bool:
        """Return whether this folder, beneath `root`, is where some run keeps its checkpoints."""
        if is_usual_place(self.path, root):
            # Not `version_0/`, where an exported model may lie beside `checkpoints/`.
            is_named_for_unknown = self.unknown and _SAYS_CHECKPOINT.search(self.path.name)
            return bool(self.candidates or "latest" in self.names or is_named_for_unknown)
        # Elsewhere a name is not enough: `samples/step_100/` may hold pictures.
        return any(not os.path.isdir(path) or apparent_layout(path) for path in self.candidates)


@dataclass
class SearchResult:
    """What lies beneath a folder."""

    save_folders: list[Folder] = field(default_factory=list)
    """The folders that hold a run's checkpoints."""
    lookalikes: list[Path] = field(default_factory=list)
    """What may be a checkpoint, elsewhere."""
    dangling: list[str] = field(default_factory=list)
    """A message for each link to nothing that is named as a folder of checkpoints is."""
    unsearched: list[str] = field(default_factory=list)
    """The reasons why the search is not complete."""
    may_have_missed: bool = False
    """Whether it lacks a folder in which this user's run could have saved."""


def is_usual_place(folder: Path, root: Path) -> bool:
    """Return whether a folder is where frameworks keep the checkpoints of the run at `root`."""
    return all(map(_USUAL_FOLDER.fullmatch, folder.relative_to(root).parts))


def dangling_among(*paths: Path) -> list[str]:
    """Return a message for each link to nothing, as one to a disk that is not mounted is."""
    advice = "is a link to something that does not exist; if checkpoints belong there, mount or create it"
    return [f"{path} {advice}" for path in paths if os.path.islink(path) and not os.path.exists(path)]


def _real_folder(path: Path) -> Path | None:
    """Return where a folder really lies; None if it is no folder. Raise `TimeLimitError` for a link that stalls."""

    def follow() -> Path | None:
        return Path(os.path.realpath(path)) if os.path.isdir(path) else None

    return within(deadline_in(PATIENCE_WITH_LINK), follow) if path.is_symlink() else follow()


def _is_someone_elses(folder: Path) -> bool:
    """Return whether a folder is another user's, as `lost+found` is."""
    return folder.stat().st_uid != os.geteuid()


def search_beneath(root: Folder, left_out: Collection[Path] = ()) -> SearchResult:
    """Look through the folders beneath `root` but those `left_out`, level by level, following each link once."""
    found = SearchResult()
    # A link may lead back to the root, or up to where other runs lie.
    visited = {root.real_path, *root.real_path.parents}
    waiting = deque(path for path in root.subfolders if path not in left_out)
    entries_seen = 0
    is_cut_short = False
    while waiting:
        keep_alive()
        path = waiting.popleft()
        is_named_for_saves = bool(_MAY_HOLD_CHECKPOINTS.fullmatch(path.name))
        if entries_seen >= MOST_ENTRIES and path.parent != root.path and not is_named_for_saves:
            is_cut_short = True
            continue
        try:
            real_path = _real_folder(path)
        except TimeLimitError:
            found.unsearched.append(f"{path} gives no answer")
            found.may_have_missed |= is_named_for_saves
            continue
        if is_named_for_saves:
            found.dangling += dangling_among(path)
        if real_path is None or real_path in visited:
            continue
        visited.add(real_path)
        try:
            folder = Folder(path)
        except OSError:
            if is_usual_place(path, root.path):
                raise
            found.unsearched.append(f"{path} cannot be read")
            found.may_have_missed |= is_named_for_saves or not _is_someone_elses(path)
            continue
        entries_seen += 1 + len(folder.names)
        if folder.holds_saves(root.path):
            found.save_folders.append(folder)
            continue
        for item in (*folder.candidates, *folder.unknown, *folder.secondary):
            # A folder such as `epoch_1/` is left to be judged by its files.
            if _SAYS_CHECKPOINT.search(item.name) or not os.path.isdir(item):
                found.lookalikes.append(item)
        waiting.extend(folder.subfolders)
    if is_cut_short:
        found.unsearched.append(f"{root.path} is too large to search")
    return found


def search_beside(folder: Folder, chosen: Path, by_any_number: bool = False) -> SearchResult:
    """Search beneath a folder without entering its own checkpoints, of which there may be thousands."""
    own = {folder.path / path.relative_to(folder.path).parts[0] for path in folder.candidates}
    if by_any_number:
        own.update(path for path in folder.numbered if not is_usual_place(path, folder.path))
    return search_beneath(folder, {*own, chosen, *folder.unknown, *folder.secondary, folder.path / "latest"})

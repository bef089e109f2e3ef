"""Which entries of one folder are checkpoints or look like them, and in what order they were saved."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._system.files import read_text
from .._system.text import natural_key
from .._system.time_limit import keep_alive
from ._checkpoints import contents_of, outermost_step, stored_step, training_keys
from ._layouts import first_match, is_secondary, layout_of, layouts_named
from ._whole_files import begins_as_saved_state

# Not `loss_step=0.5`, which is a metric.
_STEP_IN_NAME = re.compile(
    r"""(?x) (?: (?:^|-|global_)step[=_-]? | ^iter[_-]? | ^checkpoint- )
    (?P<digits> [0-9]{1,18} (?:,[0-9]{3}(?![0-9]))* ) (?![0-9])
    (?P<rounding> (?:\.[0-9]+)? (?:[eE]\+?[0-9]{1,2})? ) (?P<unit> [kKmM]? )"""
)
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
# Lightning makes a folder of what comes before the slash in a metric such as `val/loss`.
_BEFORE_A_SLASH = re.compile(r"(.*[-_])?(epoch|step)=[0-9]+[-_].*[A-Za-z].*|val|valid|validation|train|eval")
_MOST_SLASHES = 4
HAS_A_NUMBER = re.compile(r"(?!\.).*[0-9]")
_EPOCH_IN_NAME = re.compile(r"(?i)(?<![a-z])(?:epoch|ep)[=_-]?([0-9]{1,18})(?![0-9]|\.[0-9])")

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
class Entries:
    """What one folder holds."""

    names: list[str]
    candidates: list[Path] = field(default_factory=list)
    """Those that are named as some framework names its checkpoints."""
    unknown: list[str] = field(default_factory=list)
    """Those that only look like checkpoints."""
    secondary: list[str] = field(default_factory=list)
    """Those that accompany a checkpoint, or are parts of one."""


def entries_of(folder: Path) -> Entries:
    """List a folder and sort out its entries."""
    entries = Entries(sorted(os.listdir(folder)))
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


class Progress(NamedTuple):
    """How far training had come at a checkpoint; -1 where that is not known."""

    step: int = -1
    ordinal: int = -1
    """The number of an epoch or of a save, which orders checkpoints that have no step."""
    is_guess: bool = False
    """Whether the step is just the last number in a name, which may count something else."""


def progress_of(path: Path, folder: Path, by_any_number: bool) -> Progress:
    """Return how far training had come at one of a folder's checkpoints."""
    keep_alive()
    is_split = path.parent != folder and path.is_relative_to(folder)
    name = str(path.relative_to(folder)) if is_split else path.name
    if match := _STEP_IN_NAME.search(name):
        digits = match["digits"].replace(",", "")
        if not match["rounding"] and not match["unit"]:
            return Progress(int(digits))
        # `step=1e+03` and `step_10k` may be rounded, so the step inside comes first.
        rounded = round(float(digits + match["rounding"]) * _UNITS[match["unit"].lower()])
        return Progress(stored_step(path) or rounded)
    # The number in `hpc_ckpt_3.ckpt` or `epoch=3.ckpt` is no step, so look inside.
    if name.endswith(".ckpt"):
        step = stored_step(path)
        return Progress() if step is None else Progress(step)
    for _, match in layouts_named(name):
        groups = match.groupdict()
        if "step" in groups:
            return Progress(int(groups["step"]))
        if "count" in groups and not by_any_number:
            return Progress(ordinal=int(groups["count"]))
    numbers = re.findall(r"[0-9]{1,18}", re.sub(r"[0-9]+\.[0-9]+", "", name)) if by_any_number else []
    if numbers:
        return Progress(int(numbers[-1]), is_guess=True)
    step = outermost_step(path)
    return Progress() if step is None else Progress(step)


def epoch_of(path: Path) -> int:
    """Return the epoch in a checkpoint's name; -1 if there is none."""
    match = _EPOCH_IN_NAME.search(path.name)
    return int(match[1]) if match else -1


def _with_epochs_in_order(ordered: list[Path], progress: dict[Path, Progress]) -> list[Path]:
    """Let those that tell only their epoch swap places by it. One such as `last.ckpt` keeps its place by time."""
    epochs = {
        path: epoch_of(path) for path in ordered if progress[path] == Progress() and epoch_of(path) >= 0
    }
    by_epoch = iter(sorted(epochs, key=epochs.__getitem__, reverse=True))
    return [next(by_epoch) if path in epochs else path for path in ordered]


def newest_first(folder: Path, paths: list[Path], by_any_number: bool) -> list[tuple[Path, Progress]]:
    """Order a folder's checkpoints. With `by_any_number`, the last number in any name is a step."""
    progress = {path: progress_of(path, folder, by_any_number) for path in paths}

    def age(path: Path) -> tuple[object, ...]:
        keep_alive()
        try:
            # A link such as `last.ckpt` yields to the file of the same step.
            return (progress[path][:2], not path.is_symlink(), path.stat().st_mtime, natural_key(path.name))
        except OSError:
            return (Progress()[:2], False, 0.0, [])

    ordered = _with_epochs_in_order(sorted(paths, key=age, reverse=True), progress)
    return [(path, progress[path]) for path in ordered]

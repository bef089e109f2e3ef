"""Choosing the checkpoint to resume from."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from .._storage.documents import PATIENCE
from .._system.errors import NshenvError, describe
from .._system.files import PathLike, read_text
from .._system.text import listing, natural_key, printable
from .._system.time_limit import TimeLimitError, deadline_in, keep_alive, within
from ._checkpoints import fault_of, stage_count, stored_step

_T = TypeVar("_T")
_log = logging.getLogger("nshenv")
_KNOWN_NAME = re.compile(r"((global_)?step|iter)[_-]?[0-9]+(\.pth?)?|checkpoint-[0-9]+|[^.].*\.ckpt")
# Not `loss_step=0.5`, which is a metric.
_STEP_IN_NAME = re.compile(r"(?:(?:^|-|global_)step[=_-]?|^iter[_-]?|^checkpoint-)([0-9]{1,18})(?![0-9kKmM])")
# Other layouts are not guessed at, but a job must not start over in silence beside them.
_OTHER_NAME = re.compile(
    r"""(?ix) (checkpoint|ckpt|epoch) [_-]? [0-9]+
    | ( (checkpoint|ckpt|snapshot|last|latest) ([_-](last|latest))?
      | (checkpoint|ckpt|snapshot|epoch|step|model) ([_-](step|epoch|iter))? [_=-]? [0-9].*
      ) \.(pth?|pth\.tar|pkl|safetensors)"""
)
_NEAR_MISSES = (".metadata", "checkpoints/*.ckpt", "checkpoints/step*", "lightning_logs/*/checkpoints/*.ckpt")


def _in_time(path: Path, look: Callable[[], _T]) -> _T:
    """Return what a look at a path gives. One that stalls is an error, since it may hold the newest step."""
    try:
        return within(deadline_in(PATIENCE), look)
    except TimeLimitError as error:
        raise NshenvError(printable(f"cannot look for checkpoints in {path}: {error}")) from None


def _latest(folder: Path) -> Path | None:
    """What `latest` stands for: it is a link, a checkpoint itself, or a text file with a name."""
    latest = folder / "latest"
    if latest.is_symlink():
        # The link may move on while the caller is loading, so its target is the answer.
        target = latest.resolve() if latest.exists() else folder / os.readlink(latest)
        return folder / target.name if target.parent == folder.resolve() else target
    if latest.is_file() and latest.stat().st_size < 256:
        return folder / (os.path.basename(read_text(latest) or "").replace("\0", "") or "(empty latest)")
    return latest if latest.exists() else None


def _is_of_other_layout(path: Path) -> bool:
    return bool(_OTHER_NAME.fullmatch(path.name)) or (
        path.name.isdigit() and os.path.exists(path / ".metadata")
    )


def _step(path: Path, by_any_number: bool) -> int | None:
    keep_alive()
    if match := _STEP_IN_NAME.search(path.name):
        return int(match[1])
    # The number in `hpc_ckpt_3.ckpt` or `epoch=3.ckpt` is no step, so look inside.
    if path.suffix == ".ckpt":
        return stored_step(path)
    numbers = re.findall(r"[0-9]{1,18}", re.sub(r"[0-9]+\.[0-9]+", "", path.name)) if by_any_number else []
    return int(numbers[-1]) if numbers else None


def _newest_first(paths: list[Path], by_any_number: bool) -> list[tuple[Path, int | None]]:
    steps = {path: _step(path, by_any_number) for path in paths}

    def age(path: Path) -> tuple[object, ...]:
        step = steps[path]
        try:
            # A link such as `last.ckpt` yields to the file of the same step.
            return (
                -1 if step is None else step,
                not path.is_symlink(),
                path.stat().st_mtime,
                natural_key(path.name),
            )
        except OSError:
            return (-1, False, 0.0, [])

    return [(path, steps[path]) for path in sorted(paths, key=age, reverse=True)]


def resolve_resume_path(
    dir: PathLike,
    *,
    strict: bool = False,
    is_complete: Callable[[Path], bool] | None = None,
    pipeline_stages: int | None = None,
) -> Path | None:
    """A complete `latest`, else the complete checkpoint with the highest step. Each one skipped is logged.

    With no checkpoints, the answer is None. If there are some but none is usable, that is logged as an
    error and the answer is None; `strict` raises instead.

    Args:
        is_complete: Replaces the built-in tests. Any entry with a number in its name is then a candidate.
        pipeline_stages: How many `pp<k>` folders a checkpoint has; by default, the most that any has.
    """
    folder = Path(dir)
    try:
        names = _in_time(folder, lambda: os.listdir(folder))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise NshenvError(f"cannot look for checkpoints in {describe(error)}") from error
    known = set(filter(_KNOWN_NAME.fullmatch, names))
    others = sorted(name for name in {*names} - known - {"latest"} if _is_of_other_layout(folder / name))
    if is_complete:
        known.update(others, (name for name in names if re.match(r"(?!\.).*[0-9]", name)))
    elif others:
        _log.warning(
            "Skipping %s in %s: for this layout, pass is_complete", listing(others, 3), printable(str(folder))
        )
    paths = [folder / name for name in known]
    most_stages = functools.cache(lambda: pipeline_stages or max(map(stage_count, paths), default=0))

    @functools.cache
    def is_usable(path: Path) -> bool:
        try:
            if not _in_time(path, path.exists):
                fault: str | None = "a link or `latest` names it, but it does not exist"
            elif is_complete:
                fault = None if is_complete(path) else "is_complete rejects it"
            else:
                fault = _in_time(path, lambda: fault_of(path, most_stages() if stage_count(path) else 0))
        except OSError as error:
            fault = describe(error)
        if fault:
            _log.warning("%s", printable(f"Skipping checkpoint {path}: {fault}"))
        return not fault

    def candidates() -> Iterator[Path]:
        latest = _in_time(folder, lambda: _latest(folder))
        if latest:
            yield latest
        ordered = _in_time(folder, lambda: _newest_first(paths, is_complete is not None))
        # One too damaged to tell its step may be the newest, so it is named as well.
        for path in (path for path, step in ordered if step is None):
            is_usable(path)
        yield from (path for path, _ in ordered)

    if chosen := next(filter(is_usable, candidates()), None):
        return chosen
    if paths or others or "latest" in names:
        message = printable(f"{folder} holds checkpoints, but none is complete")
        message += " in a layout that nshenv knows" if others and not is_complete else ""
        if strict:
            raise NshenvError(message)
        _log.error("%s", message)
    elif near := next((path for pattern in _NEAR_MISSES for path in folder.glob(pattern)), None):
        _log.warning("%s", printable(f"No checkpoint lies directly in {folder}, but there is {near}"))
    return None

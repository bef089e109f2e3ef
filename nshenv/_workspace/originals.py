"""Keeping a command that is run again from changing the original run's files.

A restore moves the paths in the command into its destination, but not the paths that are written into scripts and
configs. So the watch's native library guards every program of the rerun. Outside the rerun's own folder, it refuses
any change within a folder that the original's record names, and to any file that was there before the rerun began.
The second rule covers what the record lacks: an earlier attempt's files, or those that a killed run never came to.
"""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .._observer import log
from .._observer.variables import GUARD_VARIABLE, preloading
from .._probes.inputs import split_files_of_suffix
from .._system.errors import NshenvError
from .._system.text import listing
from .._watch import preload
from .._watch.classify import LOCK_FILES, tools_caches
from .._watch.logs import entries_in
from .plan import Plan

_GUARDS_LOG = ".held-back"
_LONGEST_RULES = 100_000
"""Characters of the rules that name paths. Linux allows a variable 128 kB."""
_COARSE_CLOCK = 5
# Every run changes these, and none is a result. Each ends a name, unless it ends with `_` or `/`.
_HOUSEKEEPING = (
    *LOCK_FILES,
    "/__pycache__/",
    "/torchinductor_",
    "/huggingface/datasets/",
    "/refs/main",
    "/.triton/",
    "/.nv/",
    "/.config/",
    "/wandb/latest-run",
    "/wandb/debug.log",
    "/wandb/debug-internal.log",
)
# These are often static or written in Go, and change no result.
_HARMLESS_TOOLS = (
    "ldconfig", "ldconfig.real", "git-lfs", "wandb-core", "gpu_stats", "uv", "uvx", "micromamba", "pixi",
)  # fmt: skip
_WITHOUT_GUARD = (
    "To go on, rerun a pack on a machine without those files; "
    "or use `nshenv restore`, and run the command that it prints"
)


def now_ns() -> int:
    """Return the time by the clock with which Linux stamps files, so that no later write seems earlier."""
    return time.clock_gettime_ns(_COARSE_CLOCK) if sys.platform == "linux" else time.time_ns()


def _holds_files(path: Path) -> bool:
    """Return whether a path is a file, or a folder with one beneath it."""
    return path.is_file() or (path.is_dir() and any(file.is_file() for file in path.rglob("*")))


def outputs_in_the_way(plan: Plan) -> list[Path]:
    """Return what the run wrote outside its checkout, if it is still there and no argument sends it elsewhere."""
    return [path for path in plan.written_outside if _holds_files(path) and not plan.is_redirected(path)]


def _in_reach(plan: Plan) -> list[str]:
    """Return the original's checkout and outputs, as far as they are on this machine."""
    return [str(path) for path in (plan.root, *plan.written_outside) if _holds_files(path)]


def require_guard_holds(plan: Plan) -> None:
    """Raise if the original's files are here, and some program of the run could not be kept from them."""
    if not preload.library():
        cause = "nshenv's native library is missing or cannot be loaded here, so no program can be held back"
    elif plan.watched.escaped:
        cause = f"the run starts {listing(plan.watched.escaped)}, which cannot be held back"
    else:
        return
    if in_reach := _in_reach(plan):
        raise NshenvError(f"{cause} from changing {listing(in_reach)}. {_WITHOUT_GUARD}")


def _rules(letter: str, paths: Iterable[Path | str]) -> str:
    return "".join(f"\n{letter}{os.path.realpath(path)}" for path in paths)


def _is_too_broad(path: Path) -> bool:
    return path in (Path("/"), Path.home(), Path("/tmp"))


def _rules_of_recorded_paths(plans: Sequence[Plan]) -> str:
    """Return the P rules and then the I rules, as many as there is room for."""
    paths: list[Path | None] = []
    inputs: list[str] = []
    for plan in plans:
        paths += [*plan.moves, plan.record.base_dir, plan.record.log_dir, plan.record.checkpoint_dir]
        written = dict.fromkeys(plan.written_outside)
        paths += (path for path in (*plan.given.values(), *written) if _holds_files(path))
        paths += (path for path in plan.read if not plan.within_project(path))
        unwritten = (path for path in plan.read if path.suffix != ".py" and path not in written)
        inputs += (split_files_of_suffix(str(path))[0] for path in unwritten)
    protected = (path for path in paths if path and path.exists() and not _is_too_broad(path))
    rules = _rules("P", protected) + _rules("I", inputs)
    return rules[:_LONGEST_RULES].rpartition("\n")[0] if len(rules) > _LONGEST_RULES else rules


def guarded(
    variables: dict[str, str], workspace: Plan, plans: Sequence[Plan], until_ns: int
) -> dict[str, str]:
    """Return the variables with those added that keep every program from changing these plans' runs.

    The guard's has a rule on each line, after a letter: O for the rerun's own folder, P for a protected path, A for
    text that any path may have and be changed, U for when the rerun began, and L for its log. I is for an input
    that the original did not write: a program that opens it for update gets it read-only. If there are T rules,
    they name the only programs that may start although the library cannot enter them.
    """
    library = preload.library()
    if library is None:
        return variables
    rules = f"\nU{until_ns}"
    rules += _rules("O", [workspace.dest]) + _rules("L", [workspace.dest / _GUARDS_LOG])
    rules += _rules_of_recorded_paths(plans)
    caches = (folder for folder in tools_caches(variables) if not _is_too_broad(Path(folder)))
    rules += _rules("A", caches) + "".join(f"\nA{text}" for text in _HOUSEKEEPING)
    knows_its_programs = workspace.watched.watched_by == "library" and workspace.watched.exit_code == 0
    if not knows_its_programs and _in_reach(workspace):
        rules += "".join(f"\nT{name}" for name in _HARMLESS_TOOLS)
    return {**variables, GUARD_VARIABLE: rules, **preloading(library, variables)}


class HeldBack(NamedTuple):
    """What the guard did to a command."""

    refusal: str | None
    """What it was kept from, and what to do, as the end of a sentence."""
    read_only: str | None
    """The inputs that it opened for update and could only read, as the end of a sentence."""


def held_back(workspace: Plan) -> HeldBack:
    """Return what the guard has logged, and forget it."""
    file = workspace.dest / _GUARDS_LOG
    entries = {(entry.kind, entry.text) for entry, _ in entries_in(file)} if file.is_file() else set()
    file.unlink(missing_ok=True)

    def paths_of(wanted: str) -> list[str]:
        return sorted(path for kind, path in entries if kind == wanted and "/__pycache__" not in path)

    refusal = None
    if programs := paths_of(log.EXECUTED):
        danger = "which cannot be held back from changing the original's files"
        refusal = f"kept from starting {listing(programs)}, {danger}. {_WITHOUT_GUARD}"
    elif paths := paths_of(log.WRITTEN):
        advice = "Move that aside, or take the absolute path out of the code that writes there"
        refusal = f"kept from changing {listing(paths)}, which may be the original's. {advice}"
    inputs = paths_of(log.READ)
    return HeldBack(refusal, f"allowed only to read {listing(inputs)}, opened for update" if inputs else None)

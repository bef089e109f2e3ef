"""Keeping a command that is run again from writing over the original run's results.

A restore moves the paths in the command into its destination, but not the paths that are written into scripts
and configs. And nothing can hold back a shell or native code once it runs. So this module reads the run's code
for paths that lead out of the destination, and looks there for files that were written since the original began.
It also sets up the guard, which holds Python back from the paths that only show while it runs.
"""

import contextlib
import functools
import glob
import marshal
import math
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .._code.code_rule import CodeRule
from .._observer import guard
from .._observer.log import GUARD_VARIABLE
from .._system.errors import NshenvError
from .._system.files import MIB, read_bytes
from .._system.folders import ENVIRONMENT_MARKERS
from .._system.text import listing
from .inputs import Copy, normalized
from .layout import Command
from .plan import Plan

_MOST_PROTECTED = 500
_COARSE_CLOCK = 5
_CLOCK_TICK_NS = 20_000_000
"""Files are stamped by a coarse clock, which may be this far behind."""
# Python runs a `.pth` file even if a script has replaced PYTHONPATH or passes -I. It may run it twice.
_PTH_LINE = (
    "import os, sys; os.environ.get({variable!a}) and '_nshenv_guard' not in sys.modules and exec({code!a})\n"
)
_START_GUARD = """
package = sys.modules["_nshenv_guard"] = type(sys)("_nshenv_guard")
package.__path__ = [{folder!a}]
from _nshenv_guard.guard import start_without_observer
start_without_observer()
"""

_LARGEST_TEXT = 4 * MIB
_CLOCK_SKEW_NS = 2_000_000_000
_PARTS_OF_AN_ENVIRONMENT = ("bin", "lib", "lib64", "include", "share", "etc", "pyvenv.cfg")
_SCRIPTS = (".py", ".pyc", ".sh", ".bash", ".sbatch")
_PYTHON_AND_CONFIG = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")

_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#.*")
_COMMENT_LINE_TO_SBATCH = re.compile(r"(?m)^[ \t]*#(?!SBATCH).*")
# `$NAME`, `${NAME}`, `${NAME:-default}`, make's `$(NAME)` and Hydra's `${oc.env:NAME,default}`.
_VARIABLE = re.compile(
    r"""(?x) \$ (?P<bare> \w+ )
    | \$ [{(] (?:oc\.env:)? (?P<name> \w+ ) (?: (?: :?[-=] | , ) (?P<default> [^{}]*? ) | : [^{}]*? )? [})]"""
)
_DEEPEST_DEFAULT = 4
_CHANGES_FOLDER = re.compile(r"\b(cd|pushd)\b")
_QUOTED = re.compile(r"""["']([^"'\n]+)["']""")
# Not the tail of `$out/x`, `{out}/x` or `out/x`, whose start is found where `out` is set.
_ABSOLUTE_PATH = re.compile(r"""(?:(?<![\w.})\]/*~-])|(?<=:-)|(?<=\s-\w))(?:~|/)[^\s"'`:;,&|<>()\[\]\\?]*""")
_WORD = re.compile(r"[\w.@+/-]+")
_TAIL_AFTER_VARIABLE = re.compile(r"""(?:\$\w+|[})])"?/([\w./-]+)""")
_PLACEHOLDER = re.compile(r"[${}%*]")
# `Path.home()`, or a bare `cd`.
_ASKS_FOR_HOME = re.compile(r"(?m)\.home\(\)|(?:^|[;&(])[ \t]*cd[ \t]*(?:$|[;&|)])")


def _text_of(file: Path) -> str | None:
    """Return the text of a script or a config; None for any other file."""
    is_named_as_code = CodeRule.has_code_name(file.name) or file.suffix in ("", ".env")
    with contextlib.suppress(OSError):
        if is_named_as_code and file.is_file() and file.stat().st_size <= _LARGEST_TEXT:
            content = read_bytes(file)
            return None if b"\0" in content else os.fsdecode(content)
    return None


def _words_in(text: str) -> set[str]:
    """Return the words that may be relative paths. Of `$here/fit.sh`, that is `fit.sh`."""
    return {word.strip("/") for word in _WORD.findall(_VARIABLE.sub(" ", text))}


def _holds_no_results(path: str) -> bool:
    """Return whether a path is a cache or the like, or belongs to a virtualenv or a conda environment."""
    for folder in (Path(path), *Path(path).parents):
        is_part = folder.name in _PARTS_OF_AN_ENVIRONMENT
        if is_part and any(os.path.exists(folder.parent / name) for name in ENVIRONMENT_MARKERS):
            return True
    return guard.is_housekeeping(path)


def _files_below(path: str) -> Iterator[str]:
    """Yield a path and all that is beneath it, without the folders that hold no results."""
    yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not _holds_no_results(os.path.join(folder, name))]
        for name in (*subfolders, *names):
            yield os.path.join(folder, name)


def _expanded(text: str, variables: Mapping[str, str]) -> str:
    """Return a text with each variable's value, else its default, which may name another: `${OUT:-$HOME/results}`."""

    def value_of(variable: re.Match[str]) -> str:
        name = variable["bare"] or variable["name"]
        return variables.get(name) or variable["default"] or f"${name}"

    for _ in range(_DEEPEST_DEFAULT):
        text = _VARIABLE.sub(value_of, text)
    return text


def _absolute_paths_in(text: str, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the existing absolute paths in a text. Each is read up to its first placeholder, which becomes `*`."""
    quoted = _QUOTED.findall(text)
    spellings = {*_ABSOLUTE_PATH.findall(text), *quoted}
    # A quoted word may be the name of a variable, as in `os.environ["SCRATCH"]`.
    spellings.update(variables[name] for name in quoted if name in variables)
    if _ASKS_FOR_HOME.search(text):
        spellings.add("~")
    if "gettempdir()" in text:
        spellings.add(tempfile.gettempdir())
    for spelling in spellings:
        start, *rest = _PLACEHOLDER.split(spelling, maxsplit=1)
        if start.startswith(("/", "~")):
            has_open_end = bool(rest) and not start.endswith("/")
            yield from glob.glob(glob.escape(os.path.expanduser(start)) + "*" * has_open_end)


def _paths_named_in(text: str, cwd: Path, variables: Mapping[str, str], shared: set[str]) -> set[str]:
    """Return the real paths that a text names by an absolute path, a variable, `~`, `..` or a link.

    The `shared` folders hold far more than one run's files, so only what the text names within them counts.
    """
    text = _expanded(text, variables)
    words = _words_in(text)
    waiting = [*(str(normalized(cwd / word)) for word in words), *_absolute_paths_in(text, variables)]
    # What may be joined to a shared folder, as in `Path.home() / "results"` or `$base/results`.
    tails = {tail.strip("/") for tail in (*_QUOTED.findall(text), *_TAIL_AFTER_VARIABLE.findall(text))}
    tails.update(variables.get(name, "") for name in tails & {"USER", "LOGNAME"})
    if _CHANGES_FOLDER.search(text):
        tails |= words  # After `cd ~`, any relative path starts there.
    found = set()
    while waiting:
        named = waiting.pop()
        if not os.path.exists(named) or os.path.realpath(named) in found:
            continue
        path = os.path.realpath(named)
        found.add(path)
        if path in shared and path != "/":
            waiting += (os.path.join(path, tail) for tail in tails if not tail.startswith(".."))
    return found - shared


def _start_ns(plan: Plan) -> int:
    """Return a time before which the run wrote nothing; 0 if the record does not say."""
    moments = [moment for moment in (plan.record.captured_at, plan.watched.started_at) if moment]
    return int(min(moments).timestamp() * 1e9) - _CLOCK_TICK_NS if moments else 0


def _written_since_start(path: str, plan: Plan) -> list[str]:
    """Return the files at a real path that were written since the original run began, and may be its results."""
    own_places = (plan.dest, *plan.given.values())
    if _holds_no_results(path) or any(Path(path).is_relative_to(place.resolve()) for place in own_places):
        return []
    start_ns = _start_ns(plan)
    ended_at = plan.watched.ended_at
    end_ns = ended_at.timestamp() * 1e9 + _CLOCK_SKEW_NS if ended_at else math.inf
    written = []
    # Others may have added to a folder of data since. It matters only if it changed during the run too.
    is_runs = not os.path.isdir(path) or Path(path).is_relative_to(plan.root.resolve())
    for entry in _files_below(path):
        try:
            info = os.lstat(entry)
        except OSError:
            continue
        if info.st_mtime_ns < start_ns:
            continue
        is_runs = is_runs or info.st_mtime_ns <= end_ns
        # A script may be newer for being edited.
        if stat.S_ISREG(info.st_mode) and not (guard.is_housekeeping(entry) or entry.endswith(_SCRIPTS)):
            written.append(entry)
    return sorted(written) if is_runs else []


def _texts(plan: Plan, command: Command, is_restored: bool) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of the command, of the run's scripts, and of the restored ones that those name."""
    scripts = []
    for file in plan.files:
        if is_restored:
            scripts.append(plan.place_of(file.name))
        elif found := plan.find_copy(file, *filter(_text_of, plan.original_places(file))):
            scripts.append(found.path)
    if is_restored and (plan.record.run is None or plan.watched.unseen):  # The record may not list each one.
        scripts += (Path(path) for path in _files_below(str(plan.code)) if path.endswith(_PYTHON_AND_CONFIG))
    is_sbatch = os.path.basename(command.argv[0]) == "sbatch"
    comments = _COMMENT_LINE_TO_SBATCH if is_sbatch else _COMMENT_LINE
    seen = set(scripts)

    def follow(text: str, folder: Path) -> str:
        # The watch does not see a script that a shell runs, as in `"$here/evaluate.sh"`.
        named = {normalized(start / word) for word in _words_in(text) for start in (command.cwd, folder)}
        scripts.extend(path for path in sorted(named - seen) if path.is_relative_to(plan.dest))
        seen.update(named)
        return text

    line = " ".join(f'"{part}"' for part in (*command.argv, *command.variables.values()))
    yield "the command", follow(line, command.cwd)
    while scripts:
        script = scripts.pop()
        if text := _text_of(script):
            yield script.name, follow(comments.sub("", text), script.parent)


def require_originals_out_of_reach(plan: Plan, command: Command, *, is_restored: bool) -> None:
    """Raise if the run's command or code names a place that still holds its results.

    Before the restore, only the code that is still in its original place can be read. So call this after it too.
    """
    variables = plan.variables_for(command)
    folders = [Path.home(), Path("/tmp"), Path(tempfile.gettempdir()), Path("/dev/shm")]
    folders += [parent for folder in (*folders, plan.root, plan.dest) for parent in folder.parents]
    shared = set(map(os.path.realpath, folders))
    named_in: dict[str, str] = {}
    for name, text in _texts(plan, command, is_restored):
        for path in _paths_named_in(text, command.cwd, variables, shared):
            named_in.setdefault(path, name)
    inputs = {place.resolve(): file for place, file in zip(plan.read, plan.files, strict=True)}
    # An input that is as it was read is newer only for being copied.
    is_unaltered = functools.cache(lambda place: place in inputs and Copy(place).matches(inputs[place]))
    reasons = []
    for path, name in sorted(named_in.items()):
        written = map(Path, _written_since_start(path, plan))
        files = [file for file in written if not any(map(is_unaltered, (file, *file.parents)))]
        if files:
            inner = listing(os.path.relpath(file, path) for file in files)
            where = path if files == [Path(path)] else f"{inner} in {path}"
            reasons.append(f"{where}, which {name} names")
    if reasons:
        raise NshenvError(
            f"running the command again could write over what was written since the original run began: "
            f"{'; '.join(reasons)}. To go on, move that aside; a script with relative paths needs no such step. "
            "If the run only reads it, use `nshenv restore` and run the command that it prints"
        )


def _holds_files(path: Path) -> bool:
    """Return whether a path is a file, or a folder with one beneath it."""
    return path.is_file() or (path.is_dir() and any(file.is_file() for file in path.rglob("*")))


def require_outside_outputs_gone(paths: Iterable[Path], advice: str = "") -> None:
    """Raise if one of these, which a run wrote outside its checkout, is still there."""
    in_the_way = listing(str(path) for path in paths if _holds_files(path))
    if in_the_way:
        raise NshenvError(
            f"the run wrote outside its checkout, and running it again could write over {in_the_way}. "
            f"To go on, move that aside{advice}"
        )


def install_guard(workspace: Plan, plans: Sequence[Plan]) -> dict[str, str]:
    """Return the variable that keeps Python from changing the folders and files of these plans' runs.

    The workspace's environment then starts the guard too, for a Python that the watch cannot reach.
    """
    code = _START_GUARD.format(folder=os.path.dirname(guard.__file__))
    for site in workspace.site_folders:
        (site / "nshenv-guard.pth").write_text(_PTH_LINE.format(variable=GUARD_VARIABLE, code=code))
    paths: list[Path | None] = []
    for plan in plans:
        paths += [*plan.moves, plan.record.base_dir, plan.record.log_dir, plan.record.checkpoint_dir]
        paths += (path for path in plan.read if not plan.within_project(path))
        paths += (path for path in (*plan.given.values(), *plan.written_outside) if _holds_files(path))
    too_broad = (Path("/"), Path.home(), Path("/tmp"))
    protected = [path for path in paths if path and path.exists() and path not in too_broad]
    own, *others = (os.path.join(path.resolve(), "") for path in (workspace.dest, *protected))
    # By the clock with which Linux stamps files, no later write seems earlier.
    now_ns = time.clock_gettime_ns(_COARSE_CLOCK) if sys.platform == "linux" else time.time_ns()
    setting = (own, tuple(others[:_MOST_PROTECTED]), min(map(_start_ns, plans), default=now_ns), now_ns)
    return {GUARD_VARIABLE: marshal.dumps(setting).hex()}

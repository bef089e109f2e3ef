"""Keeping a command that is run again from writing over the original run's results.

A restore moves the paths in the command into its destination, but not the paths that are written into scripts
and configs. And nothing can hold back a shell or native code once it runs. So this module reads the run's code
for paths that lead out of the destination, and looks there for files that were written since the original began.
It also sets up the guard, which holds Python back from the paths that only show while it runs.
"""

import functools
import glob
import math
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .._code.code_rule import CodeRule
from .._observer import guard
from .._observer.guard import is_housekeeping
from .._observer.log import GUARD_VARIABLE
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import MIB, read_bytes
from .._system.text import listing
from .command import Command
from .inputs import RecordedFile, find_copy, original_places
from .layout import Layout, normalized, watched
from .plan import Plan

_MOST_PROTECTED = 500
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
_SCRIPT_SUFFIXES = (".py", ".pyc", ".sh", ".bash", ".sbatch")
_PYTHON_AND_CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")

_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#.*")
_COMMENT_LINE_TO_SBATCH = re.compile(r"(?m)^[ \t]*#(?!SBATCH).*")
# `$NAME`, `${NAME}`, `${NAME:-default}`, make's `$(NAME)` and Hydra's `${oc.env:NAME,default}`.
_VARIABLE = re.compile(
    r"""(?x) \$ (?P<bare> \w+ )
    | \$ [{(] (?:oc\.env:)? (?P<name> \w+ ) (?: (?: :?[-=] | , ) (?P<default> [^{}]*? ) | : [^{}]*? )? [})]"""
)
_DEEPEST_DEFAULT = 4
_CHANGES_FOLDER = re.compile(r"\b(cd|pushd)\b")
_CHANGE_TO_HOME = re.compile(r"(?m)(?:^|[;&(])[ \t]*cd[ \t]*(?:$|[;&|)])")
_QUOTED = re.compile(r"""["']([^"'\n]+)["']""")
# Not the tail of `$out/x`, `{out}/x` or `out/x`, whose start is found where `out` is set.
_ABSOLUTE_PATH = re.compile(r"""(?:(?<![\w.})\]/*~-])|(?<=:-)|(?<=\s-\w))(?:~|/)[^\s"'`:;,&|<>()\[\]\\?]*""")
_WORD = re.compile(r"[\w.@+/-]+")
_TAIL_AFTER_VARIABLE = re.compile(r"""(?:\$\w+|[})])"?/([\w./-]+)""")
_PLACEHOLDER = re.compile(r"[${}%*]")
_ASKS_FOR_HOME = re.compile(r"\.home\(\)")
_ASKS_FOR_TEMPORARY_FOLDER = re.compile(r"\bgettempdir\(\)")


def _text_of(file: Path) -> str | None:
    """Return the text of a script or a config; None for any other file."""
    is_named_as_code = CodeRule.has_code_name(file.name) or file.suffix in ("", ".env")
    try:
        if not is_named_as_code or not file.is_file() or file.stat().st_size > _LARGEST_TEXT:
            return None
        content = read_bytes(file)
    except OSError:
        return None
    return None if b"\0" in content else os.fsdecode(content)


def _words_in(text: str) -> set[str]:
    """Return the words that may be relative paths. Of `$here/fit.sh`, that is `/fit.sh`."""
    return set(_WORD.findall(_VARIABLE.sub(" ", text)))


def _holds_no_results(path: str) -> bool:
    """Return whether a path is a cache or the like, or belongs to a virtualenv or a conda environment."""
    for folder in (Path(path), *Path(path).parents):
        is_part = folder.name in _PARTS_OF_AN_ENVIRONMENT
        if is_part and any(os.path.exists(folder.parent / name) for name in ("pyvenv.cfg", "conda-meta")):
            return True
    return is_housekeeping(path)


def _files_below(path: str) -> Iterator[str]:
    """Yield a path and all that is beneath it, without the folders that hold no results."""
    yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not _holds_no_results(os.path.join(folder, name))]
        for name in (*subfolders, *names):
            yield os.path.join(folder, name)


class _NamedPaths:
    """Finds the existing paths that a text names by an absolute path, a variable, `~` or a link."""

    def __init__(self, plan: Plan, command: Command) -> None:
        self._cwd = command.cwd
        self._variables: Mapping[str, str] = plan.variables_for(command)
        # These hold far more than one run's files, so only what the text names within them counts.
        shared = [Path.home(), Path("/tmp"), Path(tempfile.gettempdir()), Path("/dev/shm")]
        above = [parent for folder in (*shared, plan.layout.root, plan.dest) for parent in folder.parents]
        self._shared_folders = {os.path.realpath(folder) for folder in (*shared, *above)}

    def _value_of(self, variable: re.Match[str]) -> str:
        """Return a variable's value, else its default, else a placeholder."""
        name = variable["bare"] or variable["name"]
        return self._variables.get(name) or variable["default"] or f"${name}"

    def _expanded(self, text: str) -> str:
        """Return a text with its variables filled in. A default may name another: `${OUT:-$HOME/results}`."""
        for _ in range(_DEEPEST_DEFAULT):
            text = _VARIABLE.sub(self._value_of, text)
        return text

    def _spelled_out(self, text: str) -> set[str]:
        """Return the absolute paths in a text, each up to its first placeholder, which becomes `*`."""
        quoted = _QUOTED.findall(text)
        spellings = {*_ABSOLUTE_PATH.findall(text), *quoted}
        # A quoted word may be the name of a variable, as in `os.environ["SCRATCH"]`.
        spellings.update(self._variables[name] for name in quoted if name in self._variables)
        if _ASKS_FOR_HOME.search(text) or _CHANGE_TO_HOME.search(text):
            spellings.add("~")
        if _ASKS_FOR_TEMPORARY_FOLDER.search(text):
            spellings.add(tempfile.gettempdir())
        patterns = set()
        for spelling in spellings:
            start, *rest = _PLACEHOLDER.split(spelling, maxsplit=1)
            if start.startswith(("/", "~")):
                has_open_end = bool(rest) and not start.endswith("/")
                patterns.add(glob.escape(os.path.expanduser(start)) + "*" * has_open_end)
        return patterns

    def _through_links(self, text: str) -> Iterator[str]:
        """Yield where each relative path in a text really leads. It may climb out, or pass through a link."""
        for word in _words_in(text):
            path = normalized(self._cwd / word.lstrip("/"))
            if os.path.exists(path):
                yield str(path)

    def in_text(self, text: str) -> Iterator[str]:
        """Yield the real paths."""
        text = self._expanded(text)
        waiting = list(self._through_links(text))
        for pattern in self._spelled_out(text):
            waiting += glob.glob(pattern) if os.path.isabs(pattern) else []
        # What may be joined to a shared folder, as in `Path.home() / "results"` or `$base/results`.
        tails = {tail.strip("/") for tail in (*_QUOTED.findall(text), *_TAIL_AFTER_VARIABLE.findall(text))}
        tails.update(self._variables.get(name, "") for name in tails & {"USER", "LOGNAME"})
        if _CHANGES_FOLDER.search(text):
            # After `cd ~`, any relative path starts there.
            tails.update(word.strip("/") for word in _words_in(text))
        seen = set()
        while waiting:
            path = os.path.realpath(waiting.pop())
            if path in seen:
                continue
            seen.add(path)
            if path not in self._shared_folders:
                yield path
            elif path != "/":
                joined = (os.path.join(path, tail) for tail in tails if not tail.startswith(".."))
                waiting += filter(os.path.exists, joined)


def _start_ns(record: EnvironmentConfig) -> int:
    """Return a time before which the run wrote nothing; 0 if the record does not say."""
    moments = [moment for moment in (record.captured_at, watched(record).started_at) if moment]
    if not moments:
        return 0
    return int(min(moments).timestamp() * 1e9) - _CLOCK_TICK_NS


class _Originals:
    """Tells which files on this machine may be the original run's results."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._start_ns = _start_ns(plan.record)
        ended_at = watched(plan.record).ended_at
        self._end_ns = ended_at.timestamp() * 1e9 + _CLOCK_SKEW_NS if ended_at else math.inf
        self._recorded = {
            os.path.realpath(plan.layout.original(recorded.name)): recorded for recorded in plan.files
        }
        self._is_as_it_was_read = functools.cache(self._has_recorded_digest)

    def _has_recorded_digest(self, recorded: RecordedFile) -> bool:
        found = find_copy(recorded, [self._plan.layout.original(recorded.name)], self._plan.record)
        return found is not None and found.is_whole

    def _is_only_read(self, file: str) -> bool:
        """Return whether a file is a script or an unaltered input, which may be newer for being edited or copied."""
        if file.endswith(_SCRIPT_SUFFIXES):
            return True
        places = (file, *map(str, Path(file).parents))
        return any(
            self._is_as_it_was_read(self._recorded[place]) for place in places if place in self._recorded
        )

    def at(self, path: str) -> list[str]:
        """Return the files at a real path that were written since the original run began."""
        own_places = (self._plan.dest, *self._plan.given.values())
        if _holds_no_results(path) or any(Path(path).is_relative_to(place.resolve()) for place in own_places):
            return []
        written = []
        # Others may have added to a folder of data since. It matters only if it changed during the run too.
        is_runs = not os.path.isdir(path) or Path(path).is_relative_to(self._plan.layout.root.resolve())
        for entry in _files_below(path):
            try:
                info = os.lstat(entry)
            except OSError:
                continue
            if info.st_mtime_ns < self._start_ns:
                continue
            is_runs = is_runs or info.st_mtime_ns <= self._end_ns
            if stat.S_ISREG(info.st_mode) and not is_housekeeping(entry) and not self._is_only_read(entry):
                written.append(entry)
        return sorted(written) if is_runs else []


def _original_scripts(plan: Plan) -> Iterator[Path]:
    """Yield the run's scripts and configs that are still where they were, unaltered."""
    for recorded in plan.files:
        places = original_places(recorded, plan.record, plan.layout)
        found = find_copy(recorded, [place for place in places if _text_of(place)], plan.record)
        if found:
            yield found.path


def _restored_scripts(plan: Plan) -> Iterator[Path]:
    """Yield the run's scripts and configs in a restore; all of them, if the record may not list each one."""
    for recorded in plan.files:
        yield plan.layout.place_of(recorded.name)
    run = plan.record.run
    if run is None or run.unseen:
        for file in _files_below(str(plan.layout.code)):
            if file.endswith(_PYTHON_AND_CONFIG_SUFFIXES):
                yield Path(file)


def _texts(command: Command, scripts: Iterable[Path], plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of the command, of some scripts, and of the restored scripts that they name."""
    is_sbatch = os.path.basename(command.argv[0]) == "sbatch"
    comments = _COMMENT_LINE_TO_SBATCH if is_sbatch else _COMMENT_LINE
    waiting = list(scripts)
    seen = set()

    def follow(text: str, folder: Path) -> None:
        # The watch does not see a script that a shell runs, as in `"$here/evaluate.sh"`.
        for word in _words_in(text):
            for start in (command.cwd, folder):
                file = normalized(start / word.lstrip("/"))
                if file.is_relative_to(plan.dest) and os.path.isfile(file):
                    waiting.append(file)

    line = " ".join(f'"{part}"' for part in (*command.argv, *command.variables.values()))
    follow(line, command.cwd)
    yield "the command", line
    while waiting:
        file = waiting.pop()
        text = None if file in seen else _text_of(file)
        seen.add(file)
        if text:
            text = comments.sub("", text)
            follow(text, file.parent)
            yield file.name, text


def require_originals_out_of_reach(plan: Plan, command: Command, *, is_restored: bool) -> None:
    """Raise if the run's command or code names a place that still holds its results.

    Before the restore, only the code that is still in its original place can be read. So call this after it too.
    """
    scripts = _restored_scripts(plan) if is_restored else _original_scripts(plan)
    named_paths = _NamedPaths(plan, command)
    originals = _Originals(plan)
    named_in: dict[str, str] = {}
    for name, text in _texts(command, scripts, plan):
        for path in named_paths.in_text(text):
            named_in.setdefault(path, name)
    reasons = []
    for path, name in sorted(named_in.items()):
        files = originals.at(path)
        if files == [path]:
            reasons.append(f"{path}, which {name} names")
        elif files:
            inner = listing(os.path.relpath(file, path) for file in files)
            reasons.append(f"{inner} in {path}, which {name} names")
    if reasons:
        raise NshenvError(
            f"running the command again could write over what was written since the original run began: "
            f"{'; '.join(reasons)}. To go on, move that aside; a script with relative paths needs no such step. "
            "If the run only reads it, "
            "use `nshenv restore` and run the command that it prints"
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


def _protected_paths(plan: Plan) -> list[str]:
    """Return the original run's folders and files, as far as they are still there."""
    record = plan.record
    folders = (plan.layout.root, record.base_dir, record.log_dir, record.checkpoint_dir, *plan.layout.moves)
    paths = [folder for folder in folders if folder]
    paths += (path for path in plan.paths.read if not plan.layout.within_project(path))
    paths += filter(_holds_files, [*plan.given.values(), *plan.paths.written_outside])
    too_broad = (Path("/"), Path.home(), Path("/tmp"))
    return [str(path) for path in paths if path.exists() and path not in too_broad]


def install_guard(plans: Sequence[Plan], layout: Layout) -> str:
    """Return the value of `GUARD_VARIABLE` that keeps Python from changing the files of these plans' runs.

    The workspace's environment then starts the guard too, for a Python that the watch cannot reach.
    """
    code = _START_GUARD.format(folder=os.path.dirname(guard.__file__))
    for site in layout.venv.glob("lib/python*/site-packages"):
        (site / "nshenv-guard.pth").write_text(_PTH_LINE.format(variable=GUARD_VARIABLE, code=code))
    protected = [path for plan in plans for path in _protected_paths(plan)]
    now_ns = guard.file_clock_ns()
    start_ns = min((_start_ns(plan.record) for plan in plans), default=now_ns)
    return guard.as_variable(str(layout.dest), protected[:_MOST_PROTECTED], start_ns, now_ns)

"""Where the paths of the original run lie in a workspace, and its command with those paths in it."""

import functools
import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import SITE_PREFIX
from .._model.arguments import OUTPUT
from .._model.markers import Kind
from .._probes.invocation import VARIABLE_KINDS
from .._regex import regex
from .._storage.run import Run
from .._system.arguments import is_python, is_users_command, split_option
from .._system.files import PathLike
from .._system.text import printable, with_raw_bytes
from .inputs import Copy, RecordedFile, normalized, project_root, recorded_files, watched

UNPACKED = ".unpacked"
OWN_PARTS = ("code", "venv", "editable", "outside", "wheels", "run", "environment.yml", UNPACKED)
"""What nshenv builds in a destination."""
VARIABLE_NAME = regex(r"[A-Za-z_][A-Za-z0-9_]*")
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")

_MANAGERS = ("uv", "poetry", "pdm", "hatch", "pipenv", "pixi", "conda", "mamba", "micromamba")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "bash", "sh", "make")
_PATH_IN_SHELL_LINE = regex(r"""(?<![^\s=:'"])(/|[\w.]+/bin/)[^\s:;'"&|<>()]*""")


@dataclass(frozen=True)
class Command:
    """What to run, where, and with which variables."""

    argv: list[str]
    cwd: Path
    variables: dict[str, str]
    programs: Path | None = None
    """The folder to put first on PATH, for a command that finds Python there."""
    unset: tuple[str, ...] = ()
    """The variables of this process that it must not inherit."""

    def as_text(self) -> str:
        """Return it as a line for a shell, without the caps and thread counts that this machine sets already."""
        words = []
        for name, value in self.variables.items():
            if VARIABLE_KINDS.kinds.get(name) is not Kind.ROUNDING or os.environ.get(name) != value:
                words.append(f"{name}={shlex.quote(value)}")
        if self.programs:
            words.append(f'PATH={shlex.quote(str(self.programs))}:"$PATH"')
        words.append(shlex.join(self.argv))
        return printable(f"cd {shlex.quote(str(self.cwd))} && {' '.join(words)}")


def _without_manager(command: list[str], program: str) -> list[str]:
    """Return a command without a leading `uv run` or the like, which would build an environment of its own."""
    if os.path.basename(command[0]) not in _MANAGERS or "run" not in command:
        return command
    for index in range(command.index("run") + 1, len(command)):
        name = os.path.basename(command[index])
        if name.endswith(".py") or name == "-m":
            return ["python", *command[index:]]
        is_program = is_python(name) or name in (*_LAUNCHERS, os.path.basename(program))
        if is_program and command[index - 1] not in ("--python", "-p", "-n", "--name", "--package"):
            return command[index:]
    return command


class Layout:
    """Maps the original run's paths into a destination. `given` has the places that the user named for some."""

    def __init__(self, run: Run, dest: PathLike, given: Mapping[str, PathLike]) -> None:
        self.run = run
        self.record = run.record
        self.watched = watched(run.record)
        self.root = project_root(run.record)
        self.dest = Path(os.path.abspath(dest))
        self.code = self.dest / "code"
        self.venv = self.dest / "venv"
        self.has_environment = False
        """Whether `venv` is built, or is still to be."""
        self.unpacked = self.dest / UNPACKED / os.urandom(4).hex()
        """Where the run's archive is unpacked. A bisect has two in one workspace."""
        self.wheels = self.dest / "wheels" / self.unpacked.name
        self.moves = {self.root: self.code}
        """The folders that have a place of their own: the checkout, a snapshot, an editable install."""
        self.snapshot = None if run.record.snapshot is None else run.record.snapshot.snapshot_dir
        if self.snapshot:
            self.moves[self.snapshot] = self.code
        self.given = {}
        for old, new in given.items():
            self.given[self.original(os.path.expanduser(old))] = Path(os.path.abspath(new))
        self.files = recorded_files(run.record)
        self.read = [self.original(file.name) for file in self.files]
        """Where the run's sources and inputs lay."""

    @property
    def python(self) -> str:
        return str(self.venv / "bin" / "python") if self.has_environment else "python"

    @property
    def site_folders(self) -> list[Path]:
        return list(self.venv.glob("lib/python*/site-packages"))

    @functools.cached_property
    def written_outside(self) -> list[Path]:
        """The files and folders outside the checkout that the run is known to have written."""
        names = dict.fromkeys([*(self.watched.written_outside or ()), *(self.watched.outputs or ())])
        return [path for path in map(self.original, names) if not self.within_project(path)]

    def uses(self, path: Path) -> bool:
        """Return whether the run read or wrote at or beneath a path."""
        return any(known.is_relative_to(path) for known in (*self.written_outside, *self.read))

    def original(self, name: str) -> Path:
        """Return where a recorded name lay."""
        return normalized(self.root / with_raw_bytes(name))

    def original_places(self, file: RecordedFile) -> list[Path]:
        """Return where the original run may have had a file."""
        if file.is_in_package:
            packages = (self.record.python_packages or {}).values()
            sites = dict.fromkeys(package.path for package in packages if package.path)
            return [site / file.name.removeprefix(SITE_PREFIX) for site in sites]
        return [
            normalized(folder / with_raw_bytes(file.name)) for folder in (self.root, self.snapshot) if folder
        ]

    def find_copy(self, file: RecordedFile, *places: Path) -> Copy | None:
        """Return the first of some places that holds what the run had. A folder may also hold what the run added."""
        for path in places:
            if Copy(path).matches(file):
                return Copy(path)
            if self.watched.started_at and not path.is_file():
                as_at_start = Copy(path, self.watched.started_at.timestamp() * 1e9)
                if as_at_start.matches(file):
                    return as_at_start
        return None

    def within_project(self, path: Path) -> Path | None:
        """Return the new place of a path in one of `moves`; None for any other."""
        for old in (path, *path.parents):
            if old in self.moves:
                return self.moves[old] / path.relative_to(old)
        return None

    def moved(self, path: Path) -> Path:
        """Return the new place of any absolute path. A neighbour of the checkout stays one, for `../data`."""
        if inside := self.within_project(path):
            return inside
        if self.root.parent in path.parents:
            rest = path.relative_to(self.root.parent)
            if rest.parts[0] not in OWN_PARTS:
                return self.dest / rest
        return self.dest / "outside" / path.relative_to("/")

    def place_of(self, name: str) -> Path:
        """Return the new place of a recorded name."""
        return self.moved(self.original(name))

    def holds(self, path: Path) -> bool:
        """Return whether a path is in the destination, with no link that leads it out."""
        return path.resolve().is_relative_to(self.dest.resolve())

    def make_way_to(self, target: Path) -> None:
        """Make the folders above a path in the destination. Remove any link on the way that leads out of it."""
        step = self.dest
        for part in target.relative_to(self.dest).parts:
            step /= part
            if step.is_symlink() and not self.holds(step):
                step.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)

    def copy_in(self, source: Path, target: Path) -> None:
        """Copy a file into the destination, and write through no link."""
        self.make_way_to(target)
        target.unlink(missing_ok=True)  # uv links a package's files to its cache.
        shutil.copy2(source, target)

    # The command

    def redirected(self, path: Path) -> Path:
        """Return where an absolute path in the command leads now. One that has nothing to do with the run stays."""
        for old, new in self.given.items():
            if path.is_relative_to(old) and not any(file.is_relative_to(old) for file in self.read):
                return new / path.relative_to(old)
        if inside := self.within_project(path):
            return inside
        if self.root.is_relative_to(path):
            return path
        for known in (*self.read, *self.written_outside):
            if path.is_relative_to(known) or known.is_relative_to(path):
                return self.moved(path)
        return path

    def output_places(self) -> dict[str, list[Path]]:
        """Return where each declared output may turn up: where it is sent now, or where the code has it written."""
        places = {}
        for name in self.watched.outputs or ():
            old = self.original(name)
            places[name] = [self.redirected(old)]
            if not self.within_project(old) and not self.is_redirected(old):
                places[name].append(old)
        return places

    def is_redirected(self, old: Path) -> bool:
        """Return whether an argument or a variable names the new place of a path, or a folder above that."""
        command = self.command()
        if command is None:
            return False
        for text in (*command.argv[1:], *command.variables.values()):
            named = normalized(command.cwd / split_option(text)[1])
            # `..` holds the whole workspace, and says nothing about one output.
            if self.redirected(old).is_relative_to(named) and not self.code.is_relative_to(named):
                return self.redirected(old) != old
        return False

    def _installed_program(self, path: Path) -> str | None:
        """Return the new environment's copy of a program that lay beside the recorded interpreter."""
        old = self.record.python_executable
        if old is None or path.parent != old.parent:
            return None
        if is_python(path.name):
            return self.python
        if (self.venv / "bin" / path.name).exists():
            return str(self.venv / "bin" / path.name)
        was_in_virtualenv = (old.parents[1] / "pyvenv.cfg").exists()
        return path.name if was_in_virtualenv else None

    def _value(self, text: str, cwd: Path) -> str:
        may_lead_out = os.path.isabs(text) or text.startswith("../") or "/bin/" in text
        if not may_lead_out or "\0" in text:
            return text
        path = normalized(cwd / text)
        if program := self._installed_program(path):
            return program
        new = self.redirected(path)
        if normalized(self.moved(cwd) / text) == new:
            return text
        return f"{new}/" if text.endswith("/") else str(new)

    def argument(self, text: str, cwd: Path) -> str:
        """Return an argument whose value, or each path in whose shell line, leads to the new place."""
        option, value = split_option(text)
        if " " in value and not os.path.isabs(value):
            return _PATH_IN_SHELL_LINE.sub(lambda path: self._value(path[0], cwd), text)
        return option + self._value(value, cwd)

    def variables(self) -> dict[str, str]:
        """Return the recorded variables that change results, and the search paths that lead to the run's files."""
        cwd = self.record.cwd or self.watched.cwd or self.root
        recorded = self.record.environment_variables or {}
        values = {name: value for name, value in recorded.items() if name in VARIABLE_KINDS.kinds}
        for name in SEARCH_PATHS:
            entries = [normalized(cwd / entry) for entry in recorded.get(name, "").split(":") if entry]
            moved = [old for old in entries if self.redirected(old) != old and old.name != ".nshenv"]
            if moved:
                values[name] = ":".join(dict.fromkeys(str(self.redirected(old)) for old in moved))
        for name, value in (self.watched.variables or {}).items():
            if not os.path.isabs(value) and "/" in value and self.original(value) in self.read:
                values[name] = str(self.place_of(value))
            else:
                values[name] = self._value(value, cwd)
        names = filter(VARIABLE_NAME.fullmatch, values)
        return {name: values[name] for name in names if values[name] != OUTPUT}

    def _is_runs_file(self, path: Path) -> bool:
        return path in self.read or (path.suffix == ".py" and self.within_project(path) is not None)

    def command(self) -> Command | None:
        """Return the run's command; None if the record is from nshenv's own command line."""
        argv = self.record.argv or []
        if self.watched.command:
            cwd = self.watched.cwd or self.root
            argv = _without_manager(self.watched.command, argv[0] if argv else "")
            if self.watched.has_raw_bytes:
                argv = list(map(with_raw_bytes, argv))
        elif is_users_command(argv):
            cwd = self.record.cwd or self.root
            if not self._installed_program(normalized(cwd / argv[0])):
                argv = ["python", *argv]
        else:
            return None
        folder = self.within_project(cwd)
        if folder is None:
            folder = self.moved(cwd) if self.watched.command else self.code
            # Relative paths then start outside the checkout, and are spelled out where they lead to the run's files.
            argv = [str(cwd / part) if self._is_runs_file(normalized(cwd / part)) else part for part in argv]
        argv = [self.argument(part, cwd) for part in argv]
        if is_python(argv[0]):
            return Command([self.python, *argv[1:]], folder, self.variables())
        return Command(argv, folder, self.variables(), self.venv / "bin" if self.has_environment else None)

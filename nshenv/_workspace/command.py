"""The recorded command, with its paths moved into a workspace."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._model.arguments import OUTPUT
from .._model.markers import Kind
from .._probes.variables import VARIABLE_KINDS
from .._sections.root import EnvironmentConfig
from .._system.arguments import is_users_command, split_option
from .._system.text import printable
from .inputs import recorded_files
from .layout import Layout, normalized, watched

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")

_PYTHON = re.compile(r"python[0-9.]*t?")
_MANAGERS = ("uv", "poetry", "pdm", "hatch", "pipenv", "pixi", "conda", "mamba", "micromamba")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "bash", "sh", "make")
_PATH_IN_SHELL_LINE = re.compile(r"""(?<![^\s=:'"])(/|[\w.]+/bin/)[^\s:;'"&|<>()]*""")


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


def _without_manager(command: list[str], record: EnvironmentConfig) -> list[str]:
    """Return a command without a leading `uv run` or the like, which would build an environment of its own."""
    if os.path.basename(command[0]) not in _MANAGERS or "run" not in command:
        return command
    program = os.path.basename((record.argv or [""])[0])
    for index in range(command.index("run") + 1, len(command)):
        name = os.path.basename(command[index])
        if name.endswith(".py") or name == "-m":
            return ["python", *command[index:]]
        is_program = _PYTHON.fullmatch(name) or name in (*_LAUNCHERS, program)
        if is_program and command[index - 1] not in ("--python", "-p", "-n", "--name", "--package"):
            return command[index:]
    return command


class PathMap:
    """Rewrites the paths in a run's command for a workspace.

    `given` has the places that the user named in place of the run's, and `python` is the new interpreter.
    """

    def __init__(
        self, record: EnvironmentConfig, layout: Layout, given: Mapping[Path, Path], python: str | None
    ) -> None:
        self._record = record
        self._layout = layout
        self._given = given
        self._python = python
        self.read = [layout.original(file.name) for file in recorded_files(record)]
        """Where the run's sources and inputs lay."""
        run = watched(record)
        names = dict.fromkeys([*(run.written_outside or ()), *(run.outputs or ())])
        self.written_outside = [
            path for path in map(layout.original, names) if not layout.within_project(path)
        ]
        """The files and folders outside the checkout that the run is known to have written."""

    def path(self, path: Path) -> Path:
        """Return where an absolute path leads now. One that has nothing to do with the run stays."""
        for old, new in self._given.items():
            if path.is_relative_to(old) and not any(file.is_relative_to(old) for file in self.read):
                return new / path.relative_to(old)
        if self._layout.within_project(path):
            return self._layout.moved(path)
        if self._layout.root.is_relative_to(path):
            return path
        for known in (*self.read, *self.written_outside):
            if path.is_relative_to(known) or known.is_relative_to(path):
                return self._layout.moved(path)
        return path

    def output_places(self) -> dict[str, list[Path]]:
        """Return where each declared output may turn up: where it is sent now, or where the code has it written."""
        places = {}
        for name in watched(self._record).outputs or ():
            old = self._layout.original(name)
            places[name] = [self.path(old)]
            if not self._layout.within_project(old) and not self.is_redirected(old):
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
            if self.path(old).is_relative_to(named) and not self._layout.code.is_relative_to(named):
                return self.path(old) != old
        return False

    def _installed_program(self, path: Path) -> str | None:
        """Return the new environment's copy of a program that lay beside the recorded interpreter."""
        old = self._record.python_executable
        if old is None or path.parent != old.parent:
            return None
        if _PYTHON.fullmatch(path.name):
            return self._python or "python"
        if self._python and Path(self._python).with_name(path.name).exists():
            return str(Path(self._python).with_name(path.name))
        was_in_virtualenv = (old.parents[1] / "pyvenv.cfg").exists()
        return path.name if was_in_virtualenv else None

    def _value(self, text: str, cwd: Path) -> str:
        may_lead_out = os.path.isabs(text) or text.startswith("../") or "/bin/" in text
        if not may_lead_out or "\0" in text:
            return text
        path = normalized(cwd / text)
        program = self._installed_program(path)
        if program:
            return program
        new = self.path(path)
        if normalized(self._layout.moved(cwd) / text) == new:
            return text
        return f"{new}/" if text.endswith("/") else str(new)

    def argument(self, text: str, cwd: Path) -> str:
        """Return an argument whose value, or each path in whose shell line, leads to the new place."""
        option, value = split_option(text)
        if " " in value and not os.path.isabs(value):
            return _PATH_IN_SHELL_LINE.sub(lambda path: self._value(path[0], cwd), text)
        return option + self._value(value, cwd)

    def variables(self, cwd: Path) -> dict[str, str]:
        """Return the recorded variables that change results, and the search paths that lead to the run's files."""
        recorded = self._record.environment_variables or {}
        values = {name: value for name, value in recorded.items() if name in VARIABLE_KINDS.kinds}
        for name in SEARCH_PATHS:
            entries = [normalized(cwd / entry) for entry in recorded.get(name, "").split(":") if entry]
            moved = [
                str(self.path(old)) for old in entries if self.path(old) != old and old.name != ".nshenv"
            ]
            if moved:
                values[name] = ":".join(dict.fromkeys(moved))
        for name, value in (watched(self._record).variables or {}).items():
            if not os.path.isabs(value) and "/" in value and self._layout.original(value) in self.read:
                values[name] = str(self._layout.place_of(value))
            else:
                values[name] = self._value(value, cwd)
        return {
            name: value for name, value in values.items() if VARIABLE_NAME.fullmatch(name) and value != OUTPUT
        }

    def _is_runs_file(self, path: Path) -> bool:
        is_script = path.suffix == ".py" and self._layout.within_project(path) is not None
        return is_script or path in self.read

    def command(self) -> Command | None:
        """Return the run's command; None if the record is from nshenv's own command line."""
        record = self._record
        run = watched(record)
        if run.command:
            cwd = run.cwd or self._layout.root
            argv = _without_manager(run.command, record)
        elif record.argv and is_users_command(record.argv):
            cwd = record.cwd or self._layout.root
            argv = record.argv
            if not self._installed_program(normalized(cwd / argv[0])):
                argv = ["python", *argv]
        else:
            return None
        folder = self._layout.within_project(cwd)
        if folder is None:
            folder = self._layout.code if record.run is None else self._layout.moved(cwd)
            # Relative paths then start outside the checkout, and are spelled out where they lead to the run's files.
            argv = [str(cwd / part) if self._is_runs_file(normalized(cwd / part)) else part for part in argv]
        argv = [self.argument(part, cwd) for part in argv]
        programs = None
        if _PYTHON.fullmatch(os.path.basename(argv[0])):
            argv[0] = self._python or "python"
        elif self._python:
            programs = Path(self._python).parent
        return Command(argv, folder, self.variables(record.cwd or cwd), programs)

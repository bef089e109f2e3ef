"""The recorded command, as it is to be run in a restore."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._compare.commands import command_of
from .._compare.run_fields import run_field
from .._model.markers import Kind
from .._probes.variables import VARIABLE_KINDS
from .._sections.root import EnvironmentConfig
from .._system.text import printable
from .layout import Layout, split_option
from .needs import needs_of

OUTPUT = "(output)"
"""In a record, the value of an argument or a variable that only names where output goes."""

_PYTHON = re.compile(r"python[0-9.]*t?")
_MANAGERS = ("uv", "poetry", "pdm", "hatch", "pipenv", "pixi", "conda", "mamba", "micromamba")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "bash", "sh", "make")
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Command:
    """What to run, where, and with which variables."""

    argv: list[str]
    cwd: Path
    variables: dict[str, str]
    programs: Path | None = None
    """The folder to put first on PATH, for a command that finds Python there."""

    def as_text(self) -> str:
        """Return it as a line for a shell, without the caps and thread counts that this machine sets already."""
        settings = [
            f"{name}={shlex.quote(value)}"
            for name, value in self.variables.items()
            if VARIABLE_KINDS.kinds.get(name) is not Kind.ROUNDING or os.environ.get(name) != value
        ]
        settings += [f'PATH={shlex.quote(str(self.programs))}:"$PATH"'] if self.programs else []
        return printable(f"cd {shlex.quote(str(self.cwd))} && {' '.join([*settings, shlex.join(self.argv)])}")


def outside_outputs(record: EnvironmentConfig, layout: Layout) -> list[Path]:
    """Return the files and folders outside the checkout that the run is known to have written."""
    names = [*(run_field(record, "written_outside") or ()), *(run_field(record, "outputs") or ())]
    return [path for path in map(layout.original, dict.fromkeys(names)) if not layout.within_project(path)]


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


class Mover:
    """Rewrites the paths in a run's command for a destination."""

    def __init__(
        self, record: EnvironmentConfig, layout: Layout, given: Mapping[Path, Path], python: str | None
    ) -> None:
        self._record, self._layout, self._given, self._python = record, layout, given, python
        self._needs = [layout.original(need.name) for need in needs_of(record, layout)]
        self._outputs = outside_outputs(record, layout)

    def path(self, path: Path) -> Path:
        """Return where an absolute path leads now. One that has nothing to do with the run stays."""
        for old, new in self._given.items():
            if path.is_relative_to(old) and not any(need.is_relative_to(old) for need in self._needs):
                return new / path.relative_to(old)
        is_related = any(
            path.is_relative_to(known) or known.is_relative_to(path)
            for known in (*self._needs, *self._outputs)
        )
        is_moved = self._layout.within_project(path) or (
            is_related and not self._layout.root.is_relative_to(path)
        )
        return self._layout.moved(path) if is_moved else path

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
        path = Path(os.path.normpath(cwd / text)) if text and "\0" not in text else None
        if path is None or not (os.path.isabs(text) or text.startswith("../") or "/bin/" in text):
            return text
        program = self._installed_program(path)
        if program:
            return program
        new = self.path(path)
        is_same = os.path.normpath(self._layout.moved(cwd) / text) == str(new)
        return text if is_same else str(new) + "/" * text.endswith("/")

    def argument(self, text: str, cwd: Path) -> str:
        """Return an argument whose value, or each path in whose shell line, leads to the new place."""
        option, value = split_option(text)
        if " " in value and not os.path.isabs(value):
            return re.sub(
                r"""(?<![^\s=:'"])(/|[\w.]+/bin/)[^\s:;'"&|<>()]*""",
                lambda path: self._value(path[0], cwd),
                text,
            )
        return option + self._value(value, cwd)

    def variables(self, cwd: Path) -> dict[str, str]:
        """Return the recorded variables that change results, and the search paths that lead to the run's files."""
        recorded = self._record.environment_variables or {}
        values = {name: value for name, value in recorded.items() if name in VARIABLE_KINDS.kinds}
        for name in _SEARCH_PATHS:
            entries = [
                Path(os.path.normpath(cwd / entry)) for entry in recorded.get(name, "").split(":") if entry
            ]
            moved = [
                str(self.path(entry))
                for entry in entries
                if self.path(entry) != entry and entry.name != ".nshenv"
            ]
            values |= {name: ":".join(dict.fromkeys(moved))} if moved else {}
        for name, value in (run_field(self._record, "variables") or {}).items():
            is_in_project = (
                not os.path.isabs(value) and "/" in value and self._layout.original(value) in self._needs
            )
            values[name] = str(self._layout.place_of(value)) if is_in_project else self._value(value, cwd)
        return {
            name: value for name, value in values.items() if VARIABLE_NAME.fullmatch(name) and value != OUTPUT
        }

    def command(self) -> Command | None:
        """Return the run's command; None if the record is from nshenv's own command line."""
        record, run, python = self._record, self._record.run, self._python or "python"
        if run is not None and run.command:
            given, cwd = _without_manager(run.command, record), run.cwd or self._layout.root
        else:
            argv, cwd = command_of(record), record.cwd or self._layout.root
            if argv is None:
                return None
            is_installed = self._installed_program(Path(os.path.normpath(cwd / argv[0])))
            given = argv if is_installed else ["python", *argv]
        folder = self._layout.within_project(cwd)
        if folder is None:
            # Relative paths then start outside the checkout, and are spelled out where they lead to the run's files.
            given = [str(cwd / part) if self._is_runs_file(cwd / part) else part for part in given]
        moved = [self.argument(part, cwd) for part in given]
        moved[0] = python if _PYTHON.fullmatch(os.path.basename(moved[0])) else moved[0]
        programs = Path(self._python).parent if self._python and moved[0] != python else None
        elsewhere = self._layout.moved(cwd) if run is not None else self._layout.code
        return Command(moved, folder or elsewhere, self.variables(record.cwd or cwd), programs)

    def _is_runs_file(self, path: Path) -> bool:
        plain = Path(os.path.normpath(path))
        return plain in self._needs or (
            plain.suffix == ".py" and self._layout.within_project(plain) is not None
        )

"""Finding the recorded Python, and building a virtualenv with uv or pip."""

import glob
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._probes import interpreter
from .._sections.root import version_number
from .._system import process
from .._system.errors import NshenvError
from .._system.time_limit import deadline_in
from .export import Requirement

_TIME_FOR_AN_INSTALL = 4 * 3600
HIDDEN_VARIABLES = dict.fromkeys(
    ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")
)
"""These would send packages elsewhere, or make them look installed."""


@dataclass(frozen=True)
class Python:
    executable: str
    version: str

    @classmethod
    def at(cls, path: str) -> "Python":
        found = interpreter.ask(path, deadline_in(30))
        return cls(found.executable, version_number(found.version))


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _candidates(version: str) -> Iterator[str]:
    """Never the record's own `python_executable`, which could name any program."""
    yield sys.executable
    yield from filter(None, (shutil.which(f"python{_minor(version)}", path=p) for p in os.get_exec_path()))
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    yield from sorted(glob.glob(os.path.join(glob.escape(pyenv), "versions", f"{_minor(version)}.*")))
    if uv := shutil.which("uv"):
        for wanted in (version, _minor(version)):
            found = process.run([uv, "python", "find", "--system", "--no-project", wanted], deadline_in(30))
            yield from os.fsdecode(found.out).splitlines()


def find_python(version: str) -> Python:
    """That version, or failing that one of the same series."""
    nearest = None
    for candidate in _candidates(version):
        try:
            python = Python.at(candidate)
        except NshenvError:
            continue  # Such as pyenv's shim for a version that is not selected.
        if python.version == version:
            return python
        if nearest is None and _minor(python.version) == _minor(version):
            nearest = python
    if nearest is None:
        raise NshenvError(
            f"Python {version} is not installed here. Install it (`uv python install {version}`, or "
            f"`pyenv install {version}`), or name an interpreter with --python"
        )
    return nearest


def find_installer(python: Python) -> list[str]:
    """The command for uv if it is there, else for a pip that can install into another environment."""
    if uv := shutil.which("uv"):
        return [uv, "pip"]
    for command in (
        [python.executable, "-m", "pip"],
        [sys.executable, "-m", "pip"],
        [shutil.which("pip") or "pip"],
    ):
        try:
            if b"--python" in process.run([*command, "--help"], deadline_in(60)).out:
                return command
        except NshenvError:
            continue
    raise NshenvError("restoring packages needs uv, or pip 22.3 or later; install one, or pass --code-only")


class Virtualenv:
    """A new environment that gets what it is told to install, and nothing else."""

    def __init__(self, folder: Path, python: Python, installer: list[str]) -> None:
        self._folder, self._is_uv = folder, installer[1:] == ["pip"]
        if self._is_uv:
            self._run([installer[0], "venv", "--no-project", "--python", python.executable, str(folder)])
        else:
            self._run([python.executable, "-m", "venv", "--without-pip", str(folder)])
        self.python = interpreter.find_executable(str(folder))
        target = ["--python", self.python]
        verb = ["install", *target] if self._is_uv else [*target, "install", "--no-input"]
        self._install = [*installer, *verb, "--no-deps"]

    def _run(self, command: list[str]) -> None:
        label = "uv" if self._is_uv else command[2] if command[1] == "-m" else "pip"
        process.run(command, deadline_in(_TIME_FOR_AN_INSTALL), label=label, cwd=self._folder.parent).output()

    def try_install(self, *arguments: str) -> str | None:
        """The installer's complaint, or None."""
        try:
            self._run([*self._install, *arguments])
        except NshenvError as error:
            return str(error)[:600]
        return None

    def install(self, requirements: list[Requirement], on_progress: Callable[[str], None]) -> dict[str, str]:
        """All at once, or in halves to find those that fail. Returns the complaint about each of those."""
        if not requirements:
            return {}
        first, middle = requirements[0], len(requirements) // 2
        on_progress(f"Installing {len(requirements)} packages" if middle else f"Installing {first.name}")
        if not (complaint := self.try_install("--", *(str(item.line) for item in requirements))):
            return {}
        if middle:
            halves = requirements[:middle], requirements[middle:]
            return self.install(halves[0], on_progress) | self.install(halves[1], on_progress)
        # torch's index is asked last, and only for what needs it, so that it replaces no other package.
        if first.index:
            complaint = self.try_install("--index-url", first.index, "--", str(first.line))
        return {first.name: complaint} if complaint else {}

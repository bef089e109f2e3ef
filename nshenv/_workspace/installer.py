"""Finding the recorded Python, and the programs that build an environment and install into it."""

import functools
import glob
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._probes import interpreter
from .._probes.interpreter import KnownPython
from .._sections.root import version_number
from .._system import process
from .._system.errors import NshenvError
from .._system.time_limit import deadline_in

INSTALLERS = ("uv", "pip")

_TIME_FOR_AN_INSTALL = 4 * 3600
_MAX_COMPLAINT = 600
# These would send packages elsewhere, or make them look installed.
_HIDDEN = ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")


def clean_variables() -> dict[str, str]:
    """Return this process's variables without those that lead into another environment."""
    return {name: value for name, value in os.environ.items() if name not in _HIDDEN}


def describe_python(path: str) -> KnownPython:
    """Return an interpreter as it is without this process's search path."""
    found = interpreter.ask(path, deadline_in(30), clean_variables())
    return KnownPython.of(found.executable, found.version, found.implementation, found.prefix, found.path)


@dataclass(frozen=True)
class Python:
    executable: str
    version: str
    path: Sequence[str] = ()

    @classmethod
    def at(cls, path: str) -> "Python":
        found = describe_python(path).description
        return cls(found.executable, version_number(found.version), found.path)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _candidates(version: str) -> Iterator[str]:
    """Yield interpreters to try. Never the record's own `python_executable`, which could name any program."""
    yield getattr(sys, "_base_executable", sys.executable)
    yield from filter(None, (shutil.which(f"python{_minor(version)}", path=p) for p in os.get_exec_path()))
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    yield from sorted(glob.glob(os.path.join(glob.escape(pyenv), "versions", f"{_minor(version)}.*")))
    uv = shutil.which("uv")
    for wanted in (version, _minor(version)) if uv else ():
        found = process.run([str(uv), "python", "find", "--system", "--no-project", wanted], deadline_in(30))
        yield from os.fsdecode(found.out).splitlines()


def find_python(version: str, sites: Collection[str] = ()) -> Python:
    """Return that version, if possible one that has these folders of packages; else one of the same series."""
    found = []
    for candidate in _candidates(version):
        try:
            python = Python.at(candidate)
        except NshenvError:
            continue  # Such as pyenv's shim for a version that is not selected.
        if python.version == version and set(sites) <= set(python.path):
            return python
        if _minor(python.version) == _minor(version):
            found.append(python)
    if not found:
        raise NshenvError(
            f"Python {version} is not installed here. Install it (`uv python install {version}`, or "
            f"`pyenv install {version}`), or name an interpreter with --python"
        )
    return max(found, key=lambda python: python.version == version)


def find_pip(python: str) -> list[str] | None:
    """Return the command for a pip that can install into another environment, if there is one."""
    for command in ([sys.executable, "-m", "pip"], [python, "-m", "pip"], [shutil.which("pip") or "pip"]):
        try:
            if b"--python" in process.run([*command, "--help"], deadline_in(60), env=clean_variables()).out:
                return command
        except NshenvError:
            continue
    return None


def find_conda() -> str | None:
    """Return micromamba, mamba or conda, whichever is there."""
    found = (shutil.which(name) for name in ("micromamba", "mamba", "conda"))
    return next(filter(None, (*found, os.environ.get("MAMBA_EXE"), os.environ.get("CONDA_EXE"))), None)


def run_tool(
    command: Sequence[str], label: str, cwd: Path, variables: Mapping[str, str] | None = None
) -> str | None:
    """Run an installer, and return its complaint; None if it succeeded."""
    env = clean_variables() | dict(variables or {})
    try:
        process.run(command, deadline_in(_TIME_FOR_AN_INSTALL), label=label, env=env, cwd=cwd).output()
    except NshenvError as error:
        return str(error)[:_MAX_COMPLAINT]
    return None


def create_virtualenv(folder: Path, python: Python, *, with_system_packages: bool) -> None:
    """Make an empty virtualenv, in place of one that is there."""
    shutil.rmtree(folder, ignore_errors=True)
    uv = shutil.which("uv")
    by_uv = [str(uv), "venv", "--no-project", "--python", python.executable]
    command = by_uv if uv else [python.executable, "-m", "venv", "--without-pip"]
    options = ["--system-site-packages"] if with_system_packages else []
    complaint = run_tool([*command, *options, str(folder)], "uv" if uv else "venv", folder.parent)
    if complaint:
        raise NshenvError(complaint)


class Installer:
    """Installs what it is told into an environment, and nothing else."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.python = folder, interpreter.find_executable(str(folder))

    def _command(self, tool: str, verb: str) -> list[str] | None:
        """Return the start of a command such as `install` for this environment; None if the tool is not there."""
        if tool == "uv":
            uv = shutil.which("uv")
            return [uv, "pip", verb, "--python", self.python] if uv else None
        return [*self._pip, "--python", self.python, verb, "--no-input"] if self._pip else None

    @functools.cached_property
    def _pip(self) -> list[str] | None:
        return find_pip(self.python)

    def install(
        self,
        tool: str,
        arguments: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        again: bool = False,
    ) -> str | None:
        """Run `uv` or `pip`, and return its complaint or None. With `again`, replace what is installed."""
        command = self._command(tool, "install")
        if command is None:
            return f"{tool} is not installed"
        options = {"uv": ["--reinstall"], "pip": ["--force-reinstall"]}[tool] if again else []
        return run_tool([*command, "--no-deps", *options, *arguments], tool, self._folder.parent, variables)

    def uninstall(self, tool: str, names: Sequence[str]) -> str | None:
        """Remove packages, and return the tool's complaint or None."""
        command = self._command(tool, "uninstall")
        if command is None:
            return f"{tool} is not installed"
        return run_tool(
            [*command, *(["--yes"] if tool == "pip" else []), "--", *names], tool, self._folder.parent
        )

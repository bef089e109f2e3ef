"""What there is to build an environment with: interpreters, uv, pip and conda, and the project's own indexes."""

import functools
import glob
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .._model.document import value_at
from .._probes import interpreter
from .._probes.interpreter import KnownPython, version_number
from .._secrets.redaction import redact
from .._sections.packages import EnvironmentPackageConfig
from .._system import process
from .._system.errors import NshenvError
from .._system.time_limit import deadline_in
from .._system.toml import loads
from .._system.untrusted import require_safe_value
from .layout import normalized

ReadFile = Callable[[str], bytes | None]
"""Gives one of the project's files by its name."""

_TIME_FOR_AN_INSTALL = 4 * 3600
_MAX_COMPLAINT = 600
# These would send packages elsewhere, make them look installed, or keep bytecode that outlives its source.
_HIDDEN = (
    "PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "VIRTUAL_ENV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX",
    "PIP_ROOT",
)  # fmt: skip
_NAME_IN_SETUP = re.compile(r"""\bname *= *["']?([\w.-]+)""")
_PUBLIC_INDEX = re.compile(r"https://pypi\.(python\.)?org/simple/?")
_REQUIREMENTS_OPTION = re.compile(r"(?m)^\s*(--index-url|-i|--extra-index-url|--find-links|-f)[ =]+(\S+)")


def clean_variables() -> dict[str, str]:
    """Return this process's variables without those that lead into another environment."""
    return {name: value for name, value in os.environ.items() if name not in _HIDDEN}


# Interpreters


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


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _interpreters_to_try(version: str) -> Iterator[str]:
    """Yield candidates. Never the record's own `python_executable`, which could name any program."""
    yield getattr(sys, "_base_executable", sys.executable)
    for folder in os.get_exec_path():
        if program := shutil.which(f"python{_series(version)}", path=folder):
            yield program
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    yield from sorted(glob.glob(os.path.join(glob.escape(pyenv), "versions", f"{_series(version)}.*")))
    if uv := shutil.which("uv"):
        for wanted in (version, _series(version)):
            found = process.run([uv, "python", "find", "--system", "--no-project", wanted], deadline_in(30))
            yield from os.fsdecode(found.out).splitlines()


def find_python(version: str, sites: Collection[str] = ()) -> Python:
    """Return that version, if possible one that has these folders of packages; else one of the same series."""
    found = []
    for candidate in _interpreters_to_try(version):
        try:
            python = Python.at(candidate)
        except NshenvError:
            continue  # Such as pyenv's shim for a version that is not selected.
        if python.version == version and set(sites) <= set(python.path):
            return python
        if _series(python.version) == _series(version):
            found.append(python)
    if not found:
        raise NshenvError(
            f"Python {version} is not installed here. Install it (`uv python install {version}`, or "
            f"`pyenv install {version}`), or name an interpreter with --python"
        )
    return max(found, key=lambda python: python.version == version)


# Installers


def _find_pip(python: str) -> list[str] | None:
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
    for name in ("micromamba", "mamba", "conda"):
        if program := shutil.which(name):
            return program
    return os.environ.get("MAMBA_EXE") or os.environ.get("CONDA_EXE") or None


def available(packages: Mapping[str, EnvironmentPackageConfig], python: str, chosen: str | None) -> list[str]:
    """Return the installers that may be used for these packages, the fastest first."""
    if chosen not in (None, "uv", "pip"):
        raise NshenvError(f"installer is {chosen!r}; it must be one of uv, pip")
    tools = []
    if shutil.which("uv") and chosen != "pip":
        tools.append("uv")
    # Asking for pip takes a while, so beside uv it is taken on trust until it is needed.
    is_needed = not tools or any(package.installer == "pip" for package in packages.values())
    if chosen != "uv" and (not is_needed or _find_pip(python)):
        tools.append("pip")
    if not tools:
        needed = chosen or "uv, or pip 22.3 or later"
        raise NshenvError(f"restoring packages needs {needed}; install that, or pass --code-only")
    return tools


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
    if uv := shutil.which("uv"):
        command = [uv, "venv", "--no-project", "--python", python.executable]
    else:
        command = [python.executable, "-m", "venv", "--without-pip"]
    if with_system_packages:
        command.append("--system-site-packages")
    complaint = run_tool([*command, str(folder)], "uv" if uv else "venv", folder.parent)
    if complaint:
        raise NshenvError(complaint)


class Installer:
    """Runs `uv` or `pip` on one environment. Each method returns the tool's complaint, or None."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._python = interpreter.find_executable(str(folder))

    @functools.cached_property
    def _pip(self) -> list[str] | None:
        return _find_pip(self._python)

    def _run(
        self, tool: str, verb: str, arguments: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> str | None:
        if tool == "uv" and (uv := shutil.which("uv")):
            command = [uv, "pip", verb, "--python", self._python]
        elif tool == "pip" and self._pip:
            command = [*self._pip, "--python", self._python, verb, "--no-input"]
        else:
            return f"{tool} is not installed"
        return run_tool([*command, *arguments], tool, self._folder.parent, variables)

    def install(
        self, tool: str, arguments: Sequence[str], variables: Mapping[str, str] | None = None, *, again: bool
    ) -> str | None:
        """Install just what is named. With `again`, replace it even if that version is installed."""
        options = ["--no-deps"]
        if again:
            options.append("--reinstall" if tool == "uv" else "--force-reinstall")
        return self._run(tool, "install", [*options, *arguments], variables)

    def uninstall(self, tool: str, names: Sequence[str]) -> str | None:
        options = ["--yes"] if tool == "pip" else []
        return self._run(tool, "uninstall", [*options, "--", *names])


# The indexes that a project names in uv's, Poetry's and pip's files


@dataclass(frozen=True)
class Index:
    """Somewhere to get packages from."""

    location: str
    is_flat: bool = False
    """Whether it is a page or folder of files, as against a folder for each package."""

    def options(self) -> list[str]:
        """Return the options by which pip and uv ask this index."""
        if self.is_flat:
            return ["--no-index", "--find-links", self.location]
        return ["--index-url", self.location]

    def __str__(self) -> str:
        return redact(self.location)


@dataclass
class ProjectIndexes:
    pinned: dict[str, Index] = field(default_factory=dict)
    """The index that a package must come from."""
    others: list[Index] = field(default_factory=list)
    """Those to try for a package that the user's own indexes lack, or have another build of."""


def _tables(value: Any) -> list[dict[str, Any]]:
    """Return a TOML table, or an array of them, as a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


def _text(read: ReadFile, name: str) -> str:
    return (read(name) or b"").decode("utf-8-sig", errors="replace")


def _toml(read: ReadFile, name: str) -> dict[str, Any]:
    try:
        return loads(_text(read, name))
    except ValueError:
        return {}  # Its own tool could not have used it either.


def project_name(read: ReadFile) -> str | None:
    """Return the normalised name under which a project installs, if one of its files spells that out."""
    table = _toml(read, "pyproject.toml")
    name = value_at(table, "project", "name") or value_at(table, "tool", "poetry", "name")
    if not name:
        in_setup = _NAME_IN_SETUP.search(_text(read, "setup.cfg") + _text(read, "setup.py"))
        name = in_setup and in_setup[1]
    return canonicalize_name(str(name)) if name else None


def _index_at(location: Any, roots: list[Path], is_flat: bool = False) -> Index | None:
    if not isinstance(location, str) or _PUBLIC_INDEX.fullmatch(location):
        return None
    if "://" in location:
        try:
            return Index(require_safe_value(location, "url", "an index"), is_flat)
        except NshenvError:
            return (
                None  # Such as one with a variable for its password, which the user's own settings may have.
            )
    folders = [normalized(root / location) for root in roots]
    folder = next(filter(os.path.isdir, folders), folders[0])
    return Index(folder.as_uri(), is_flat or any(folder.glob("*.whl")) or any(folder.glob("*.tar.gz")))


def indexes_of(read: ReadFile, roots: list[Path]) -> ProjectIndexes:
    """Return a project's indexes, given a reader of its files. A relative one lies in the first root that has it."""
    project = _toml(read, "pyproject.toml")
    declared = _tables(value_at(project, "tool", "uv", "index"))
    declared += _tables(_toml(read, "uv.toml").get("index"))
    declared += _tables(value_at(project, "tool", "poetry", "source"))
    by_name = {}
    others = []
    for item in declared:
        index = _index_at(item.get("url"), roots, item.get("format") == "flat")
        by_name[item.get("name")] = index
        if not item.get("explicit"):
            others.append(index)
    for option, url in _REQUIREMENTS_OPTION.findall(_text(read, "requirements.txt")):
        others.append(_index_at(url, roots, option in ("--find-links", "-f")))

    pinned: dict[Any, Index | None] = {}
    for tool, section, key in (("uv", "sources", "index"), ("poetry", "dependencies", "source")):
        for table in _tables(value_at(project, "tool", tool, section)):
            for name, sources in table.items():
                named = [source[key] for source in _tables(sources) if key in source]
                pinned[name] = by_name.get(str(named[0])) if named else None
    flat = {index.location for index in by_name.values() if index and index.is_flat}
    for package in _tables(_toml(read, "uv.lock").get("package")):
        location = value_at(package, "source", "registry")
        if index := _index_at(location, roots, location in flat):
            pinned[package.get("name")] = index
    for package in _tables(_toml(read, "poetry.lock").get("package")):
        if value_at(package, "source", "type") == "legacy":
            pinned[package.get("name")] = _index_at(value_at(package, "source", "url"), roots)
    return ProjectIndexes(
        {canonicalize_name(str(name)): index for name, index in pinned.items() if index},
        [index for index in dict.fromkeys(others) if index],
    )

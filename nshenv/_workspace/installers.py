"""Finding an interpreter, and making the packages of an environment as wanted with uv or pip."""

import contextlib
import functools
import glob
import importlib.metadata
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._code.commands import NEW_REPOSITORIES
from .._probes import interpreter
from .._probes.interpreter import KnownPython, version_number
from .._secrets.redaction import redact
from .._sections.capture import capture_document
from .._sections.packages import EnvironmentPackageConfig
from .._storage.run import Run
from .._system import process
from .._system.errors import NshenvError, log_progress
from .._system.time_limit import deadline_in
from .layout import Layout
from .project import Index
from .wheels import is_published_binary

_TIME_FOR_AN_INSTALL = 4 * 3600
_MAX_COMPLAINT = 600
# These would send packages elsewhere, make them look installed, or keep bytecode that outlives its source.
_HIDDEN = (
    "PYTHONPATH", "PYTHONHOME", "PYTHONPYCACHEPREFIX", "VIRTUAL_ENV", "PIP_USER", "PIP_TARGET", "PIP_PREFIX",
    "PIP_ROOT",
)  # fmt: skip
# The variables by which build back ends take a version, in place of what git describes.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
)  # fmt: skip


def clean_variables() -> dict[str, str]:
    """Return this process's variables without those that lead into another environment."""
    return {name: value for name, value in os.environ.items() if name not in _HIDDEN}


def run_tool(command: Sequence[str], label: str, cwd: Path, variables: Mapping[str, str] = {}) -> str | None:
    """Run an installer, and return its complaint; None if it succeeded."""
    env = clean_variables() | NEW_REPOSITORIES | dict(variables)  # uv fetches into a new repository.
    try:
        process.run(command, deadline_in(_TIME_FOR_AN_INSTALL), label=label, env=env, cwd=cwd).output()
    except NshenvError as error:
        return str(error)[:_MAX_COMPLAINT]
    return None


def describe_python(path: str) -> KnownPython:
    """Return an interpreter as it is without this process's search path."""
    found = interpreter.ask(path, deadline_in(30), clean_variables())
    return KnownPython.of(found.executable, found.version, found.implementation, found.prefix, found.path)


def version_of(python: KnownPython) -> str:
    return version_number(python.description.version)


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _interpreters_to_try(version: str) -> Iterator[str]:
    """Yield candidates. Never the record's own `python_executable`, which could name any program."""
    yield getattr(sys, "_base_executable", sys.executable)
    for folder in os.get_exec_path():
        yield os.path.join(folder, f"python{_series(version)}")
    pyenv = os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv")
    yield from sorted(glob.glob(os.path.join(glob.escape(pyenv), "versions", f"{_series(version)}.*")))
    if uv := shutil.which("uv"):
        for wanted in (version, _series(version)):
            found = process.run([uv, "python", "find", "--system", "--no-project", wanted], deadline_in(30))
            yield from os.fsdecode(found.out).splitlines()


def find_python(version: str, sites: Collection[str]) -> KnownPython:
    """Return that version, if possible one that has these folders of packages; else one of the same series."""
    found = []
    for candidate in _interpreters_to_try(version):
        with contextlib.suppress(NshenvError):  # Such as for pyenv's shim of a version that is not selected.
            python = describe_python(candidate)
            if version_of(python) == version and set(sites) <= set(python.description.path):
                return python
            if _series(version_of(python)) == _series(version):
                found.append(python)
    if not found:
        raise NshenvError(
            f"Python {version} is not installed here. Install it (`uv python install {version}`, or "
            f"`pyenv install {version}`), or name an interpreter with --python"
        )
    return max(found, key=lambda python: version_of(python) == version)


def _find_pip(python: str) -> list[str] | None:
    """Return the command for a pip that can install into another environment, if there is one."""
    for command in ([sys.executable, "-m", "pip"], [python, "-m", "pip"], [shutil.which("pip") or "pip"]):
        with contextlib.suppress(NshenvError):
            if b"--python" in process.run([*command, "--help"], deadline_in(60), env=clean_variables()).out:
                return command
    return None


def capture_of(layout: Layout, *unread: str) -> Run:
    """Return the record of a workspace's checkout, and of its environment if it has one."""
    options: dict[str, Any] = {"skip": ["hardware", "linux", "torch", "conda", "python_packages"]}
    if layout.has_environment:
        options = {"python": describe_python(layout.python), "builds": True, "skip": unread}
    return Run(capture_document(git_root=layout.code, timeout=300, **options))


def is_other_build(name: str, recorded: EnvironmentPackageConfig, among: Run) -> bool:
    """Return whether a package is there in its version, but is neither the recorded build nor its source built anew."""
    found = (among.record.python_packages or {}).get(name)
    if found is None or found.version != recorded.version or recorded.build in (None, found.build):
        return False
    return recorded.code_build != found.code_build or is_published_binary(name, found)


@dataclass(frozen=True)
class Install:
    """How to install one package."""

    name: str
    line: str
    """A requirement, or the path of a wheel or a project in the workspace."""
    recorded: EnvironmentPackageConfig = field(compare=False)
    indexes: Sequence[Index] = field(default=((),), compare=False)
    """Those to ask, in order."""
    is_project: bool = False
    is_editable: bool = False

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.line)


class Installer:
    """Runs uv and pip on a workspace's environment, which is built on `python`. The user may have `chosen` one."""

    def __init__(self, layout: Layout, python: str, chosen: str | None) -> None:
        if chosen not in (None, "uv", "pip"):
            raise NshenvError(f"installer is {chosen!r}; it must be one of uv, pip")
        self._layout = layout
        recorded = (layout.record.python_packages or {}).values()
        # A package that was installed over another's files must come after that one.
        self._winners = {name for package in recorded for name in package.overwritten_by or ()}
        self._tools = ["uv"] if shutil.which("uv") and chosen != "pip" else []
        """Those that may be used, the fastest first."""
        # Asking for pip takes a while, so beside uv it is taken on trust until it is needed.
        is_needed = not self._tools or any(package.installer == "pip" for package in recorded)
        if chosen != "uv" and (not is_needed or _find_pip(python)):
            self._tools.append("pip")
        if not self._tools:
            needed = chosen or "uv, or pip 22.3 or later"
            raise NshenvError(f"restoring packages needs {needed}; install that, or pass --code-only")
        self.installed: dict[str, Install | None] = {}
        """What is installed under each name; None if that is not known, as after a failure."""
        self.failures: dict[str, str] = {}
        """The complaint about each package that the last sync could not install."""
        self.is_switching = False
        """Whether the environment is built, and a bisect now replaces packages in it."""

    def read_installed(self) -> Run:
        return capture_of(self._layout, "git", "hardware", "linux", "torch", "conda", "snapshot")

    @functools.cached_property
    def _pip(self) -> list[str] | None:
        return _find_pip(self._layout.python)

    def _run(self, tool: str, verb: str, *arguments: str, **variables: str) -> str | None:
        """Return the tool's complaint; None if it succeeded."""
        if tool == "uv":
            command = [shutil.which("uv") or "uv", "pip", verb, "--python", self._layout.python]
        elif self._pip:
            command = [*self._pip, "--python", self._layout.python, verb, "--no-input"]
        else:
            return "pip is not installed"
        return run_tool([*command, *arguments], tool, self._layout.dest, variables)

    def ways_to(self, install: Install) -> list[tuple[str, ...]]:
        """Return each tool, with the options of an index, by which a package may be had, the likeliest first."""
        tools = self._tools
        # Its own has the settings for it. For a wheel on disk and for the many switches, speed matters more.
        if not self.is_switching and (install.is_project or not install.is_local):
            tools = sorted(tools, key=lambda tool: tool != install.recorded.installer)
        return [(tool, *index) for index in install.indexes for tool in tools]

    def _install(self, installs: list[Install], tool: str, *options: str, again: bool) -> str | None:
        """Install just these, or one project. With `again`, replace them even if those versions are installed."""
        first = installs[0]
        if again:
            options += ("--reinstall" if tool == "uv" else "--force-reinstall",)
        lines = ["--editable" if first.is_editable else "--", *(install.line for install in installs)]
        version = first.recorded.version if first.is_project else None
        variables = dict.fromkeys(_VERSION_VARIABLES, version) if version else {}
        complaint = self._run(tool, "install", "--no-deps", *options, *lines, **variables)
        if complaint is None:
            for install in installs:
                self.installed[install.name] = install
                self.failures.pop(install.name, None)
        return complaint

    def _install_together(self, installs: list[Install]) -> None:
        """Install all at once, or in halves to find those that fail."""
        way = self.ways_to(installs[0])[0]
        if not self.is_switching:
            what = f"{len(installs)} packages" if len(installs) > 1 else installs[0].name
            log_progress(f"Installing {what} with {redact(' '.join(way))}")
        # Another file or URL may hold the version that is installed, and the tool would then do nothing.
        again = self.is_switching and not all("==" in install.line for install in installs)
        complaint = self._install(installs, *way, again=again)
        if complaint and len(installs) == 1:
            self.failures[installs[0].name] = complaint
        elif complaint:
            middle = len(installs) // 2
            self._install_together(installs[:middle])
            self._install_together(installs[middle:])

    def try_other_ways(self, install: Install) -> None:
        """Try for a package that would not install, or came as another build, until the recorded one is there."""
        first, *others = self.ways_to(install)
        if install.name in self.failures:
            # Some import a package, such as torch, while they are built.
            others.append((*first, "--no-build-isolation"))
        for way in others:
            log_progress(f"Installing {install.name} again, with {redact(' '.join(way))}")
            if self._install([install], *way, again=True):
                continue
            if install.is_local or not is_other_build(install.name, install.recorded, self.read_installed()):
                return

    def _remove_bytecode(self, names: Collection[str]) -> None:
        """Remove the bytecode of installed packages.

        uv leaves some behind, which Python would use for another version whose source has the same size and time.
        """
        sites = list(map(str, self._layout.site_folders))
        for name in names:
            for distribution in importlib.metadata.distributions(name=name, path=sites):
                for file in distribution.files or ():
                    if file.suffix == ".py":
                        cache = Path(file.locate()).with_name("__pycache__")
                        for bytecode in cache.glob(f"{glob.escape(file.stem)}.*.pyc"):
                            bytecode.unlink()

    def sync(self, wanted: Mapping[str, Install | None], stale: Collection[str] = ()) -> None:
        """Make the named packages as wanted, where None is absent. The `stale` ones are installed anew."""
        self.failures = {}
        changed = [name for name in wanted if name in stale or wanted[name] != self.installed.get(name)]
        absent = [name for name in wanted if wanted[name] is None and name in self.installed]
        self._remove_bytecode([*changed, *absent])
        self.installed |= dict.fromkeys([*changed, *absent])
        options = ["--yes"] if self._tools[0] == "pip" else []
        if absent and (complaint := self._run(self._tools[0], "uninstall", *options, "--", *absent)):
            self.failures = dict.fromkeys(absent, complaint)
            return
        for name in absent:
            del self.installed[name]

        groups: dict[tuple[Any, ...], list[Install]] = {}
        for install in filter(None, map(wanted.get, changed)):
            if install.is_local and not self._layout.holds(Path(install.line)):
                self.failures[install.name] = f"{install.line} is a link that leads out of the destination"
                continue
            # The projects come last, and each alone, under its recorded version.
            project = install.name if install.is_project else ""
            order = (project, install.name in self._winners, install.is_local, len(install.indexes))
            groups.setdefault((*order, self.ways_to(install)[0]), []).append(install)
        for key in sorted(groups):
            self._install_together(groups[key])
        for key in sorted(groups):
            for install in groups[key]:
                if install.name in self.failures:
                    self.try_other_ways(install)

"""Where each recorded package is to come from."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._model.knowledge import is_unknown
from .._probes.distributions import local_path
from .._sections.packages import EnvironmentPackageConfig
from .._sections.root import EnvironmentConfig, version_number
from .._storage.requirements import (
    OWN_NAME,
    Requirement,
    folder_within,
    notes_of,
    requirements_of,
)
from .._storage.save import to_document
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.folders import is_site_folder
from .._system.text import listing
from .._system.untrusted import require_safe_value
from . import export, installer
from .fetch import Code
from .indexes import Index, ProjectIndexes
from .installer import INSTALLERS, Python

_ARCHIVE = re.compile(r"\.(whl|zip|tar\.\w+)$")


@dataclass
class PackagePlan:
    """How an environment is to be built."""

    python: Python | None = None
    """The base of a virtualenv; None for a conda environment."""
    conda: str | None = None
    """The program that builds a conda environment, if the run had one and such a program is here."""
    conda_file: str | None = None
    tools: list[str] = field(default_factory=list)
    """The installers that may be used."""
    requirements: list[Requirement] = field(default_factory=list)
    projects: dict[str, tuple[Path, bool]] = field(default_factory=dict)
    """The packages that come from restored code: the folder of each, and whether it is editable."""
    dependencies: dict[Path, Code] = field(default_factory=dict)
    """The checkouts of editable installs from other repositories, by where they will lie."""
    moves: dict[Path, Path] = field(default_factory=dict)
    """Where the folders of those installs lay, and will lie."""
    packed_wheels: dict[str, str] = field(default_factory=dict)
    packed_projects: list[str] = field(default_factory=list)
    needs_own_copy: bool = False
    system_sites: list[str] = field(default_factory=list)
    """The folders outside the virtualenv in which the run found packages."""
    indexes: ProjectIndexes = field(default_factory=ProjectIndexes)
    notes: list[str] = field(default_factory=list)

    def tools_for(self, package: EnvironmentPackageConfig) -> list[str]:
        """Return the installers to try for a package. Its own comes first, since that has the settings for it."""
        return sorted(self.tools, key=lambda tool: tool != package.installer)

    def ways_to(
        self, item: Requirement, package: EnvironmentPackageConfig
    ) -> Iterator[tuple[str, Index | None]]:
        """Yield each installer and index by which a package may be had, the likeliest first.

        Other indexes than the user's are asked last, and for one package, so that they replace no other.
        """
        pinned, own = self.indexes.pinned.get(item.name), [Index(item.index)] if item.index else []
        for index in [pinned] if pinned else [None, *self.indexes.others, *own]:
            yield from ((tool, index) for tool in self.tools_for(package))

    def steps(self, record: EnvironmentConfig, dest: Path) -> Iterator[str]:
        """Yield what will be done, for the user to approve."""
        if self.conda_file:
            yield (
                f"Build {dest / 'venv'} with {self.conda}"
                if self.conda
                else f"Write {dest / 'environment.yml'} for conda"
            )
        elif self.python:
            yield f"Build {dest / 'venv'} on Python {self.python.version} ({self.python.executable})"
        packages = record.python_packages or {}
        for tool in self.tools:
            pinned = [item.name for item in self.requirements if "://" not in str(item.line)]
            names = listing((name for name in pinned if self.tools_for(packages[name])[0] == tool), 8)
            yield from [f"Install with {tool}, at the recorded versions: {names}"] if names else []
        wanted = {
            item.name: self.indexes.pinned[item.name]
            for item in self.requirements
            if item.name in self.indexes.pinned
        }
        for index in dict.fromkeys(wanted.values()):
            yield f"Ask the project's index {index} for {listing(name for name in wanted if wanted[name] == index)}"
        for index in self.indexes.others:
            yield f"Ask the project's index {index} for what your own indexes lack"
        for url in sorted({item.index for item in self.requirements if item.index}):
            yield f"Ask {url} for the torch builds that your own indexes lack"
        yield from (f"Install {item.line}" for item in self.requirements if "://" in str(item.line))
        yield from (f"Install {name} from the pack" for name in self.packed_wheels)
        yield from ["Install the nshenv that is running"] if self.needs_own_copy else []
        yield from (f"Install {name} from {folder}" for name, (folder, _) in self.projects.items())


def own_projects(record: EnvironmentConfig, root: Path, code: Path) -> dict[str, tuple[Path, bool]]:
    """Return the packages that were installed from folders of the checkout, as `PackagePlan.projects` has them."""
    projects = {}
    for name, package in (record.python_packages or {}).items():
        within = folder_within(package.model_dump(mode="json"), root, name)
        is_ignored = package.editable and package.git is None and within != "."
        if (
            within
            and not is_ignored
            and not _ARCHIVE.search(within)
            and record.git is not None
            and record.git.root
        ):
            projects[name] = code / within, bool(package.editable)
    return projects


def has_lost_origins(record: EnvironmentConfig) -> bool:
    """Return whether a record gives versions alone, also of packages that came from no index, as wandb's does."""
    return is_unknown(record, "python_packages", "*", "commit")


def _system_sites(record: EnvironmentConfig) -> list[str]:
    """Return the folders of packages that belong to a virtualenv's base, or to the operating system."""
    prefix = record.python_executable.parent.parent if record.python_executable else None
    sites = {package.path for package in (record.python_packages or {}).values() if package.path}
    foreign = (
        site for site in sites if prefix and (not site.is_relative_to(prefix) or site.name == "dist-packages")
    )
    return sorted(str(site) for site in foreign if is_site_folder(site))


def _available_tools(record: EnvironmentConfig, python: str, chosen: str | None) -> list[str]:
    if chosen not in (None, *INSTALLERS):
        raise NshenvError(f"installer is {chosen!r}; it must be one of {', '.join(INSTALLERS)}")
    tools = ["uv"] if shutil.which("uv") and chosen != "pip" else []
    # Asking for pip takes a while, so beside uv it is taken on trust until it is needed.
    is_wanted = any(package.installer == "pip" for package in (record.python_packages or {}).values())
    if chosen != "uv" and ((tools and not is_wanted) or installer.find_pip(python)):
        tools.append("pip")
    if not tools:
        needed = chosen or "uv, or pip 22.3 or later"
        raise NshenvError(f"restoring packages needs {needed}; install that, or pass --code-only")
    return tools


class _Planner:
    def __init__(
        self, record: EnvironmentConfig, root: Path, dest: Path, code: Code, packed: dict[str, Any]
    ) -> None:
        self.plan, self._record, self._dest = PackagePlan(), record, dest
        self._own_projects = own_projects(record, root, dest / "code")
        # A repository may lie within another, and be no submodule of it.
        self._own_roots = {root, *(root / path for path in code.submodules)}
        self._packed_wheels = dict(packed.get("wheels", {}))
        self._packed_projects = list(packed.get("projects", ()))

    def _add_other_repository(self, name: str, package: EnvironmentPackageConfig) -> bool:
        other, plan = package.git, self.plan
        if other is None or other.root is None or other.root in self._own_roots or not other.commit_hash:
            return False
        inner = folder_within(package.model_dump(mode="json"), other.root, name)
        if inner is None:
            return False
        code = Code.of(other, f"python_packages.{name}.git")
        same = (folder for folder, known in plan.dependencies.items() if known == code)
        folder = next(same, self._dest / "editable" / name)
        plan.dependencies[folder] = code
        plan.moves[other.root] = folder
        plan.projects[name] = folder / inner, True
        if other.changes_sha256:
            plan.notes.append(f"{name} had uncommitted changes in its own repository, which are in no patch")
        return True

    def add(self, requirement: Requirement) -> None:
        plan, name = self.plan, requirement.name
        package = (self._record.python_packages or {})[name]
        if name in self._packed_wheels:
            plan.packed_wheels[name] = require_safe_value(
                self._packed_wheels[name], "name", f"the wheel of {name}"
            )
        elif name in self._packed_projects:
            plan.packed_projects.append(name)
            plan.projects[name] = self._dest / "editable" / name, True
            plan.moves |= dict.fromkeys(
                filter(None, [editable_folder(package)]), self._dest / "editable" / name
            )
        elif name == OWN_NAME and name not in self._own_projects:
            plan.needs_own_copy = True
        elif self._add_other_repository(name, package):
            return
        elif name in self._own_projects:
            plan.projects[name] = self._own_projects[name]
            if not package.editable and not package.build:
                plan.notes.append(
                    f"{name} was a plain install from the checkout, which may have moved on since"
                )
        else:
            plan.requirements.append(requirement)
            if package.editable and requirement.line and package.git is None:
                plan.notes.append(f"git did not hold the code of {name}, so it is installed as it is now")


def editable_folder(package: EnvironmentPackageConfig) -> Path | None:
    """Return the project folder of an editable install; None for any other."""
    folder = local_path(package.url) if package.editable else None
    return folder / (package.subdirectory or "") if folder else None


def plan_packages(
    record: EnvironmentConfig,
    root: Path,
    dest: Path,
    code: Code,
    packed: dict[str, Any],
    python: PathLike | None,
    tool: str | None,
) -> PackagePlan:
    """Return how to build a record's environment. `packed` is the manifest of its pack, or empty."""
    planner = _Planner(record, root, dest, code, packed)
    for requirement in requirements_of(to_document(record)):
        if not export.is_from_conda(record, requirement.name):
            planner.add(requirement)
    plan = planner.plan
    plan.system_sites = [] if record.conda is not None else _system_sites(record)
    lacking = [item for item in plan.requirements if not item.line]
    plan.notes += notes_of(to_document(record), lacking)
    if has_lost_origins(record):
        plan.notes.append(
            "The record does not say where its packages came from, so they are asked of your index"
        )
    plan.requirements = [item for item in plan.requirements if item.line]
    if record.conda is not None:
        lines = {name: "-e " * editable + path.as_uri() for name, (path, editable) in plan.projects.items()}
        plan.conda, plan.conda_file = installer.find_conda(), export.as_conda(record, lines).text
        plan.notes += export.token_notes(record)
        plan.tools = _available_tools(record, "python", tool) if plan.conda else []
        return plan
    if not (python or record.python_version):
        raise NshenvError("the record names no Python version; name an interpreter with --python")
    version = require_safe_value(version_number(record.python_version or "3"), "version", "python_version")
    plan.python = (
        Python.at(os.fspath(python)) if python else installer.find_python(version, plan.system_sites)
    )
    plan.tools = _available_tools(record, plan.python.executable, tool)
    if record.python_version and plan.python.version != version:
        plan.notes.append(f"The run had Python {version}, not {plan.python.version}; --python names another")
    return plan

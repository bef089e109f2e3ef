"""Where each recorded package is to come from."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._probes.distributions import local_path
from .._sections.packages import EnvironmentPackageConfig
from .._sections.root import EnvironmentConfig
from .._storage.requirements import (
    OWN_NAME,
    Requirement,
    folder_within,
    notes_of,
    requirement_of,
    requirements_of,
)
from .._storage.run import Run
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.folders import is_site_folder
from .._system.text import listing
from .._system.untrusted import require_safe_value
from . import export, installers
from .checkout import Checkout
from .installers import Index, ProjectIndexes, Python, ReadFile
from .layout import Layout

_ARCHIVE = re.compile(r"\.(whl|zip|tar\.\w+)$")


@dataclass(frozen=True)
class Install:
    """How to install one package from an index, a URL or a wheel."""

    name: str
    line: str
    recorded: EnvironmentPackageConfig = field(compare=False)
    indexes: tuple[Index | None, ...] = field(default=(None,), compare=False)
    """Those to ask, in order. None stands for the user's own."""
    wheel: Path | None = None
    """The file that is to be copied to `line` first."""


class LocalProject(NamedTuple):
    """A package that is installed from a folder of the workspace."""

    folder: Path
    is_editable: bool


def own_projects(run: Run, layout: Layout) -> dict[str, LocalProject]:
    """Return the packages that were installed from folders of the run's checkout."""
    record = run.record
    if record.git is None or not record.git.root:
        return {}
    projects = {}
    for name, package in (record.python_packages or {}).items():
        within = folder_within(run.document["python_packages"][name], layout.root, name)
        is_ignored_by_git = package.editable and package.git is None and within != "."
        if within and not is_ignored_by_git and not _ARCHIVE.search(within):
            projects[name] = LocalProject(layout.code / within, bool(package.editable))
    return projects


def editable_folder(package: EnvironmentPackageConfig) -> Path | None:
    """Return the project folder of an editable install; None for any other."""
    folder = local_path(package.url) if package.editable else None
    return folder / (package.subdirectory or "") if folder else None


def _system_sites(record: EnvironmentConfig) -> list[str]:
    """Return the folders of packages that belong to a virtualenv's base, or to the operating system."""
    if record.python_executable is None:
        return []
    prefix = record.python_executable.parent.parent
    sites = {package.path for package in (record.python_packages or {}).values() if package.path}
    foreign = (site for site in sites if not site.is_relative_to(prefix) or site.name == "dist-packages")
    return sorted(str(site) for site in foreign if is_site_folder(site))


class PackagePlan:
    """How a run's environment is to be built. `python` and `installer` are the user's choices, if any."""

    def __init__(
        self,
        run: Run,
        layout: Layout,
        submodules: Iterable[str],
        unpacked: Path,
        python: PathLike | None,
        installer: str | None,
    ) -> None:
        self.run = run
        self.layout = layout
        self.unpacked = unpacked
        self.recorded = run.record.python_packages or {}
        self.requirements: dict[str, Requirement] = {}
        """The packages that come from an index or a URL."""
        self.projects: dict[str, LocalProject] = {}
        self.checkouts: dict[Path, Checkout] = {}
        """The other repositories that hold editable installs, by where they will lie."""
        self.moves: dict[Path, Path] = {}
        """Where the folders of editable installs lay, and will lie."""
        self.packed_wheels: dict[str, str] = {}
        self.packed_projects: list[str] = []
        self.needs_nshenv = False
        self.indexes = ProjectIndexes()
        self.notes: list[str] = []
        self.python: Python | None = None
        """The base of a virtualenv; None for a conda environment."""
        self.system_sites: list[str] = []
        self.conda: str | None = None
        """The program that builds a conda environment, if the run had one and such a program is here."""
        self.tools: list[str] = []
        """The installers that may be used, the fastest first."""

        # A repository may lie within another, and be no submodule of it.
        self._own_roots = {layout.root, *(layout.root / path for path in submodules)}
        self._own_projects = own_projects(run, layout)
        # Another tool's file, such as wandb's, gives versions alone, also of packages that came from no index.
        self._has_lost_origins = not run.facts.knows("python_packages", "*", "commit")
        self._add_packages()
        if run.record.conda is None:
            self._choose_python(python, installer)
        else:
            self.conda = installers.find_conda()
            self.notes += export.token_notes(run.record)
            if self.conda:
                self.tools = installers.available(self.recorded, "python", installer)

    def _add_packages(self) -> None:
        lacking = []
        for item in requirements_of(self.run.document):
            if export.is_from_conda(self.run.record, item.name) or self._add_local(item.name):
                continue
            if not item.line:
                lacking.append(item)
                continue
            self.requirements[item.name] = item
            package = self.recorded[item.name]
            if package.editable and package.git is None:
                self.notes.append(
                    f"git did not hold the code of {item.name}, so it is installed as it is now"
                )
        self.notes += notes_of(self.run.document, lacking)
        if self._has_lost_origins:
            self.notes.append(
                "The record does not say where its packages came from, so they are asked of your index"
            )

    def _add_local(self, name: str) -> bool:
        """Add a package that comes from the pack, a checkout or this process. Return whether it does."""
        package = self.recorded[name]
        manifest = self.run.pack.facts if self.run.pack else {}
        if name in manifest.get("wheels", {}):
            wheel = manifest["wheels"][name]
            self.packed_wheels[name] = require_safe_value(wheel, "name", f"the wheel of {name}")
        elif name in manifest.get("projects", ()):
            folder = self.layout.dest / "editable" / name
            self.packed_projects.append(name)
            self.projects[name] = LocalProject(folder, is_editable=True)
            if old := editable_folder(package):
                self.moves[old] = folder
        elif name == OWN_NAME and name not in self._own_projects:
            self.needs_nshenv = True
        elif self._add_other_repository(name):
            pass
        elif name in self._own_projects:
            self.projects[name] = self._own_projects[name]
            if not package.editable and not package.build:
                self.notes.append(
                    f"{name} was a plain install from the checkout, which may have moved on since"
                )
        else:
            return False
        return True

    def _add_other_repository(self, name: str) -> bool:
        git = self.recorded[name].git
        if git is None or git.root is None or git.root in self._own_roots or not git.commit_hash:
            return False
        inner = folder_within(self.run.document["python_packages"][name], git.root, name)
        if inner is None:
            return False
        checkout = Checkout.of(git, f"python_packages.{name}.git")
        shared = (folder for folder, known in self.checkouts.items() if known == checkout)
        folder = next(shared, self.layout.dest / "editable" / name)
        self.checkouts[folder] = checkout
        self.moves[git.root] = folder
        self.projects[name] = LocalProject(folder / inner, is_editable=True)
        if git.changes_sha256:
            self.notes.append(f"{name} had uncommitted changes in its own repository, which are in no patch")
        return True

    def _choose_python(self, python: PathLike | None, installer: str | None) -> None:
        recorded = self.run.record.python_version
        if not (python or recorded):
            raise NshenvError("the record names no Python version; name an interpreter with --python")
        version = export.python_version_of(self.run.record)
        self.system_sites = _system_sites(self.run.record)
        if python:
            self.python = Python.at(os.fspath(python))
        else:
            self.python = installers.find_python(version, self.system_sites)
        self.tools = installers.available(self.recorded, self.python.executable, installer)
        if recorded and self.python.version != version:
            self.notes.append(
                f"The run had Python {version}, not {self.python.version}; --python names another"
            )

    def read_project(self, read: ReadFile, roots: list[Path]) -> None:
        """Take the project's indexes from its files, and its own name if the record has lost where that came from."""
        self.indexes = installers.indexes_of(read, roots)
        name = installers.project_name(read) if self._has_lost_origins else None
        # An index may well have a stranger's package of that name.
        if name and self.requirements.pop(name, None):
            self.projects[name] = LocalProject(self.layout.code, is_editable=True)

    def tools_for(self, package: EnvironmentPackageConfig) -> list[str]:
        """Return the installers to try for a package. Its own comes first, since that has the settings for it."""
        return sorted(self.tools, key=lambda tool: tool != package.installer)

    def install_of(self, name: str) -> Install | None:
        """Return how a recorded package is installed without a folder of the workspace; None if it cannot be."""
        package = self.recorded[name]
        if name in self.packed_wheels:
            member = f"wheels/{self.packed_wheels[name]}"
            return Install(name, str(self.layout.dest / member), package, wheel=self.unpacked / member)
        item = self.requirements.get(name)
        is_elsewhere = name in self.projects and not self.projects[name].folder.is_relative_to(
            self.layout.code
        )
        if is_elsewhere and package.git is not None and not package.git.changes_sha256:
            item = requirement_of(name, self.run.document["python_packages"][name])
        if item is None or not item.line:
            return None
        if name in self.indexes.pinned:
            return Install(name, item.line, package, (self.indexes.pinned[name],))
        # Other indexes than the user's are asked last, and for one package, so that they replace no other.
        own = [Index(item.index)] if item.index else []
        return Install(name, item.line, package, (None, *self.indexes.others, *own))

    def steps(self) -> Iterator[str]:
        """Yield what will be done, for the user to approve."""
        if self.python:
            yield f"Build {self.layout.venv} on Python {self.python.version} ({self.python.executable})"
        elif self.conda:
            yield f"Build {self.layout.venv} with {self.conda}"
        else:
            yield f"Write {self.layout.dest / 'environment.yml'} for conda"
        items = self.requirements.values()
        by_version = [item.name for item in items if "://" not in str(item.line)]
        for tool in self.tools:
            names = [name for name in by_version if self.tools_for(self.recorded[name])[0] == tool]
            if names:
                yield f"Install with {tool}, at the recorded versions: {listing(names, 8)}"
        by_index: dict[Index, list[str]] = {}
        for name in self.requirements:
            if name in self.indexes.pinned:
                by_index.setdefault(self.indexes.pinned[name], []).append(name)
        for index, names in by_index.items():
            yield f"Ask the project's index {index} for {listing(names)}"
        for index in self.indexes.others:
            yield f"Ask the project's index {index} for what your own indexes lack"
        for url in sorted({item.index for item in items if item.index}):
            yield f"Ask {url} for the torch builds that your own indexes lack"
        for item in items:
            if item.name not in by_version:
                yield f"Install {item.line}"
        for name in self.packed_wheels:
            yield f"Install {name} from the pack"
        if self.needs_nshenv:
            yield "Install the nshenv that is running"
        for name, project in self.projects.items():
            yield f"Install {name} from {project.folder}"

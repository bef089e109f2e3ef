"""A workspace's environment: where each recorded package is to come from, and building it."""

import os
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._probes.interpreter import KnownPython
from .._probes.metadata import local_path
from .._regex import regex
from .._secrets.redaction import redact
from .._sections.packages import EnvironmentPackageConfig
from .._storage.requirements import OWN_NAME, Requirement, folder_within, notes_of, requirements_of
from .._storage.run import Run
from .._system import environ
from .._system.arguments import require_safe_value
from .._system.errors import NshenvError, log_progress
from .._system.files import MIB, PathLike, read_start, write_atomically
from .._system.folders import is_site_folder
from .._system.text import listing
from . import export, installers, wheels
from .checkout import Checkout, check_out
from .installers import Install, Installer, capture_of, is_other_build, run_tool, version_of
from .layout import Layout
from .project import Project

MAX_PROJECT_FILE = 64 * MIB

_ARCHIVE = regex(r"\.(whl|zip|tar\.\w+)$")

_SEEDED = ("pip", "setuptools")
"""`python -m venv` installs these from copies that Debian and others have patched, and that no index has."""


def folder_in_checkout(name: str, layout: Layout) -> Path | None:
    """Return the new folder of a package that was installed from one of the run's checkout; else None."""
    package = (layout.record.python_packages or {})[name]
    if layout.record.git is None:
        return None
    within = folder_within(layout.run.document["python_packages"][name], layout.record.git.root, name)
    is_ignored_by_git = package.editable and package.git is None and within != "."
    return layout.code / within if within and not is_ignored_by_git and not _ARCHIVE.search(within) else None


def editable_folder(package: EnvironmentPackageConfig) -> Path | None:
    """Return the project folder of an editable install; None for any other."""
    folder = local_path(package.url) if package.editable else None
    return folder / (package.subdirectory or "") if folder else None


def _find_conda() -> str | None:
    programs = [shutil.which(name) for name in ("micromamba", "mamba", "conda")]
    return next(filter(None, programs), None) or environ.text("MAMBA_EXE", "CONDA_EXE")


class Packages:
    """A run's packages. Nothing is changed before `build`. `python` and `tool` are the user's choices, if any."""

    def __init__(
        self, layout: Layout, submodules: Iterable[str], python: PathLike | None, tool: str | None
    ) -> None:
        self._layout = layout
        self._run = layout.run
        self._recorded = layout.record.python_packages or {}
        # A repository may lie within another, and be no submodule of it.
        self._own_roots = {layout.root, *(layout.root / path for path in submodules)}
        # Another tool's file, such as wandb's, gives versions alone, also of packages that came from no index.
        self._has_lost_origins = not layout.run.facts.knows("python_packages", "*", "commit")
        self._requirements: list[Requirement] = []
        self.installs: dict[str, Install] = {}
        self.checkouts: dict[Path, Checkout] = {}
        """The other repositories that hold editable installs, by where they will lie."""
        self._needs_nshenv = False
        self.unrestorable: list[str] = []
        """The paths in a record that differ in any restore, however faithful."""
        self.notes: list[str] = []
        self._add_packages()
        self._system_sites = self._find_system_sites()
        self.python = self._choose_python(python) if layout.record.conda is None else None
        """The base of a virtualenv; None for a conda environment."""
        self._conda = None if self.python else _find_conda()
        can_build = self.python or self._conda
        self.installer = Installer(layout, self.python or "python", tool) if can_build else None

    def _add_packages(self) -> None:
        lacking = []
        for item in requirements_of(self._run.document):
            name = item.name
            if export.is_from_conda(self._run.record, name) or self._add_local(name):
                continue
            if not item.line:
                lacking.append(item)
                continue
            self._requirements.append(item)
            if self._recorded[name].editable and self._recorded[name].git is None:
                self.notes.append(f"git did not hold the code of {name}, so it is installed as it is now")
        self.notes += notes_of(self._run.document, lacking) + export.token_notes(self._run)
        if self._has_lost_origins:
            self.notes.append("The record gives no source of its packages, so they are asked of your index")

    def _add_project(self, name: str, folder: Path, is_editable: bool = True) -> None:
        recorded = self._recorded[name]
        self.installs[name] = Install(name, str(folder), recorded, is_project=True, is_editable=is_editable)

    def _add_local(self, name: str) -> bool:
        """Add a package that comes from the pack, a checkout or this process. Return whether it does."""
        layout = self._layout
        package = self._recorded[name]
        path = f"python_packages.{name}"
        manifest = self._run.pack.facts if self._run.pack else {}
        own_folder = folder_in_checkout(name, layout)
        # A pack's wheels come without their repositories, and so do its projects.
        if name in manifest.get("wheels", {}):
            wheel = require_safe_value(manifest["wheels"][name], "name", f"the wheel of {name}")
            self.installs[name] = Install(name, str(layout.wheels / wheel), package)
            self.unrestorable.append(f"{path}.commit")
        elif name in manifest.get("projects", ()):
            self._add_project(name, layout.dest / "editable" / name)
            if old := editable_folder(package):
                layout.moves[old] = layout.dest / "editable" / name
            if package.git is not None:
                self.unrestorable += [f"{path}.git", f"{path}.source_sha256"]
        elif name == OWN_NAME and not own_folder:
            self._needs_nshenv = True
        elif folder := self._add_other_repository(name):
            self._add_project(name, folder)
        elif own_folder:
            self._add_project(name, own_folder, bool(package.editable))
            if not package.editable and not package.build:
                self.notes.append(f"{name} was a plain install from the checkout, which may have moved on")
        else:
            return False
        return True

    def _add_other_repository(self, name: str) -> Path | None:
        """Return the new folder of a package that lay in another repository, and add that one's checkout."""
        git = self._recorded[name].git
        if git is None or git.root is None or git.root in self._own_roots or not git.commit_hash:
            return None
        inner = folder_within(self._run.document["python_packages"][name], git.root, name)
        if inner is None:
            return None
        checkout = Checkout.of(git, f"python_packages.{name}.git")
        shared = (folder for folder, known in self.checkouts.items() if known == checkout)
        folder = next(shared, self._layout.dest / "editable" / name)
        self.checkouts[folder] = checkout
        self._layout.moves[git.root] = folder
        if git.changes_sha256:
            self.notes.append(f"{name} had uncommitted changes in its own repository, which are in no patch")
        return folder / inner

    def _find_system_sites(self) -> set[str]:
        """Return the folders of packages that belong to a virtualenv's base, or to the operating system."""
        if self._run.record.python_executable is None:
            return set()
        prefix = self._run.record.python_executable.parent.parent
        sites = {package.path for package in self._recorded.values() if package.path}
        foreign = (site for site in sites if not site.is_relative_to(prefix) or site.name == "dist-packages")
        return {str(site) for site in foreign if is_site_folder(site)}

    def _choose_python(self, chosen: PathLike | None) -> KnownPython:
        recorded = self._run.record.python_version
        if not (chosen or recorded):
            raise NshenvError("the record names no Python version; name an interpreter with --python")
        version = export.python_version_of(self._run.record)
        if chosen:
            python = installers.describe_python(os.fspath(chosen))
        else:
            python = installers.find_python(version, self._system_sites)
        if recorded and version_of(python) != version:
            self.notes.append(f"The run had Python {version}, not {version_of(python)}; see --python")
        return python

    def read_project(self, read: Callable[[str], bytes | None]) -> None:
        """Plan the rest by the project's own files, given a reader of them. A later call may know them better."""
        self._project = Project(read, [self._layout.code, self._layout.root])
        own_name = self._project.name() if self._has_lost_origins else None
        for item in self._requirements:
            if item.name == own_name:
                # An index may well have a stranger's package of that name.
                self._add_project(item.name, self._layout.code)
            else:
                self.installs[item.name] = self.install_of(item)

    def install_of(self, item: Requirement) -> Install:
        """Return how a requirement that has a line is installed."""
        # Other indexes than the user's are asked last, and for one package, so that they replace no other.
        indexes = [(), *self._project.others]
        if item.name in self._project.pinned:
            indexes = [self._project.pinned[item.name]]
        elif item.index:
            indexes.append(("--index-url", item.index))
        return Install(item.name, str(item.line), self._recorded[item.name], indexes)

    def index_steps(self) -> Iterator[str]:
        """Yield a step for each index that is asked, other than the user's own."""
        names_by_url: dict[str, list[str]] = {}
        for name in sorted(self._project.pinned.keys() & self.installs.keys()):
            names_by_url.setdefault(self._project.pinned[name][-1], []).append(name)
        for url, names in names_by_url.items():
            yield f"Ask the project's index {redact(url)} for {listing(names)}"
        for index in self._project.others:
            yield f"Ask the project's index {redact(index[-1])} for what your own indexes lack"
        for url in sorted({item.index for item in self._requirements if item.index}):
            yield f"Ask {url} for the torch builds that your own indexes lack"

    def steps(self) -> Iterator[str]:
        """Yield what will be done, for the user to approve."""
        if self.python:
            yield f"Build {self._layout.venv} on Python {version_of(self.python)} ({self.python})"
        elif self._conda:
            yield f"Build {self._layout.venv} with {self._conda}"
        else:
            yield f"Write {self._layout.dest / 'environment.yml'} for conda"
        names_by_tool: dict[str, list[str]] = {}
        for name, install in self.installs.items():
            if install.is_local:
                yield f"Install {name} from {install.line if install.is_project else 'the pack'}"
            elif "://" in install.line:
                yield f"Install {install.line}"
            elif self.installer:
                names_by_tool.setdefault(self.installer.ways_to(install)[0][0], []).append(name)
        for tool, names in names_by_tool.items():
            yield f"Install with {tool}, at the recorded versions: {listing(names, 8)}"
        yield from self.index_steps()
        if self._needs_nshenv:
            yield "Install the nshenv that is running"

    # Building

    def _create_with_conda(self) -> bool:
        layout = self._layout
        complaint: str | None = "neither micromamba, mamba nor conda is installed"
        if self._conda:
            channels, specs = export.conda_specs(layout.run)
            log_progress(f"Installing {len(specs)} conda packages")
            command = [self._conda, "create", "--yes", "--quiet", "--prefix", str(layout.venv)]
            command += ["--override-channels", *(f"--channel={channel}" for channel in channels), *specs]
            complaint = run_tool(command, Path(self._conda).name, layout.dest)
        if complaint is None:
            return True
        shutil.rmtree(layout.venv, ignore_errors=True)
        lines = {}
        for name, install in self.installs.items():
            if install.is_project:
                lines[name] = ("-e " if install.is_editable else "") + Path(install.line).as_uri()
        file = layout.dest / "environment.yml"
        file.write_text(export.as_conda(layout.run, lines).text)
        create = shlex.join(["conda", "env", "create", "-p", f"{layout.dest}/env", "-f", str(file)])
        self.notes.append(f"The conda environment was not built: {complaint}. Go on with: {create}")
        return False

    def _make_empty_virtualenv(self, python: str, *options: str) -> None:
        shutil.rmtree(self._layout.venv, ignore_errors=True)
        command = [python, "-m", "venv", "--without-pip"]
        if uv := shutil.which("uv"):
            command = [uv, "venv", "--no-project", "--python", python]
        command += [*options, str(self._layout.venv)]
        if complaint := run_tool(command, "uv" if uv else "venv", self._layout.dest):
            raise NshenvError(complaint)

    def _create_virtualenv(self, python: KnownPython, installer: Installer) -> None:
        """Make the virtualenv. The packages that its base has as recorded count as installed."""
        log_progress("Building the virtualenv")
        if self._system_sites and self._system_sites <= set(python.description.path):
            self._make_empty_virtualenv(python, "--system-site-packages")
            base = installer.read_installed()
            # A base that has gained packages since would bring them along.
            found = base.record.python_packages or {}
            if found.keys() <= self._recorded.keys():
                for name, install in self.installs.items():
                    has_version = name in found and found[name].version == install.recorded.version
                    if has_version and not (install.is_local or is_other_build(name, install.recorded, base)):
                        installer.installed[name] = install
                return
        self._make_empty_virtualenv(python)

    def _bring_local_packages(self) -> None:
        layout = self._layout
        if (layout.unpacked / "projects").is_dir():
            shutil.copytree(layout.unpacked / "projects", layout.dest / "editable")
        for folder, checkout in self.checkouts.items():
            try:
                check_out(folder, checkout, log_progress, {})
            except NshenvError as error:
                self.notes.append(str(error))
        if self._needs_nshenv:
            name, content = wheels.own_wheel()
            write_atomically(layout.wheels / name, content)
            self.installs[OWN_NAME] = Install(OWN_NAME, str(layout.wheels / name), self._recorded[OWN_NAME])

    def build(self) -> Run:
        """Build the recorded environment, unless conda fails to, and return the workspace's record."""
        layout = self._layout
        # Only now are the project's files sure to be at hand, and patched.
        self.read_project(lambda name: read_start(layout.code / name, MAX_PROJECT_FILE))
        if not self.python and not self._create_with_conda():
            layout.has_environment = False
            return capture_of(layout)
        assert self.installer is not None
        if self.python:
            self._create_virtualenv(self.python, self.installer)
        self._bring_local_packages()
        self.installer.sync(self.installs)
        log_progress("Comparing the result with the record")
        result = capture_of(layout)
        fetched = [install for install in self.installs.values() if not install.is_local]
        other_builds = [item for item in fetched if is_other_build(item.name, item.recorded, result)]
        seeded = [item.name for item in other_builds if item.name in _SEEDED]
        other_builds = [item for item in other_builds if item.name not in seeded]
        if seeded:
            self.notes.append(
                f"The index has the recorded version of {' and '.join(seeded)}, in another build"
            )
        if other_builds:
            for install in other_builds:
                self.installer.try_other_ways(install)
            result = capture_of(layout)
        for name, package in self._recorded.items():
            if name in seeded or not is_other_build(name, package, result):
                self.unrestorable.append(f"python_packages.{name}.build")
        found = result.record.python_packages or {}
        if self._needs_nshenv and OWN_NAME in found:
            self.unrestorable.append(f"python_packages.{OWN_NAME}")
            if found[OWN_NAME].code_build != self._recorded[OWN_NAME].code_build:
                self.notes.append(
                    "The restored environment has this copy of nshenv, and not the recorded one"
                )
        for name, complaint in self.installer.failures.items():
            self.notes.append(f"{name} would not install; install it into {layout.venv}. {complaint}")
        self.installer.installed = dict.fromkeys(found) | self.installer.installed
        return result

"""A workspace's environment: building it, checking each package's build, and replacing packages in it."""

import glob
import importlib.metadata
import shlex
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from .._sections.capture import capture_document
from .._sections.packages import EnvironmentPackageConfig
from .._storage.requirements import OWN_NAME
from .._storage.run import Run
from .._system.errors import NshenvError, Progress
from .._system.files import write_atomically
from . import export, installers, wheels
from .checkout import check_out
from .installers import Index, Installer
from .package_plan import Install, PackagePlan

# The variables by which build back ends take a version, in place of what git describes.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
)  # fmt: skip
_NO_ISOLATION = "--no-build-isolation"


def capture_of(python: Path | None, code: Path, *, packages_only: bool = False) -> Run:
    """Return the record of a workspace's checkout and environment."""
    unread = ["git", "hardware", "linux", "torch", "conda", "snapshot"] if packages_only else []
    if python is None:
        unread = ["hardware", "linux", "torch", "conda", "python_packages"]
    known = installers.describe_python(str(python)) if python else None
    return Run(
        capture_document(git_root=code, python=known, builds=known is not None, skip=unread, timeout=300)
    )


def is_other_build(
    name: str, recorded: EnvironmentPackageConfig, found: EnvironmentPackageConfig | None
) -> bool:
    """Return whether a package of the recorded version is neither the recorded build nor its source built anew."""
    if found is None or found.version != recorded.version or recorded.build in (None, found.build):
        return False
    return recorded.code_build != found.code_build or wheels.is_published_binary(name, found)


class Packages:
    """The packages in `dest/venv`."""

    def __init__(self, plan: PackagePlan, say: Progress) -> None:
        self._plan = plan
        self._say = say
        self._dest = plan.layout.dest
        self._folder = plan.layout.venv
        self._installer: Installer
        self._installed: dict[str, Install | None] = {}
        """What is installed under each name; None if that is not known, as after a failure."""
        self._is_built = False
        self.failures: dict[str, str] = {}
        """The installer's complaint about each package that the last sync could not install."""
        self.notes: list[str] = []

    # Making the environment

    def _create_with_conda(self) -> bool:
        plan = self._plan
        complaint: str | None = "neither micromamba, mamba nor conda is installed"
        if plan.conda:
            channels, specs = export.conda_specs(plan.run.record)
            self._say(f"Installing {len(specs)} conda packages")
            command = [plan.conda, "create", "--yes", "--quiet", "--prefix", str(self._folder)]
            command += ["--override-channels", *(f"--channel={channel}" for channel in channels), *specs]
            complaint = installers.run_tool(command, Path(plan.conda).name, self._dest)
        if complaint is None:
            return True
        shutil.rmtree(self._folder, ignore_errors=True)
        lines = {}
        for name, (folder, is_editable) in plan.projects.items():
            lines[name] = f"-e {folder.as_uri()}" if is_editable else folder.as_uri()
        file = self._dest / "environment.yml"
        file.write_text(export.as_conda(plan.run, lines).text)
        create = shlex.join(["conda", "env", "create", "-p", f"{self._dest}/env", "-f", str(file)])
        self.notes.append(f"The conda environment was not built: {complaint}. Go on with: {create}")
        return False

    def _read_installed(self) -> dict[str, EnvironmentPackageConfig]:
        return capture_of(self._folder, self._dest, packages_only=True).record.python_packages or {}

    def _create_virtualenv(self) -> None:
        """Make the virtualenv. The packages that its base has as recorded count as installed."""
        plan = self._plan
        assert plan.python is not None
        self._say("Building the virtualenv")
        if plan.system_sites and set(plan.system_sites) <= set(plan.python.path):
            installers.create_virtualenv(self._folder, plan.python, with_system_packages=True)
            found = self._read_installed()
            # A base that has gained packages since would bring them along.
            if found.keys() <= plan.recorded.keys():
                for name in found.keys() & plan.requirements.keys():
                    recorded = plan.recorded[name]
                    if found[name].version == recorded.version and not is_other_build(
                        name, recorded, found[name]
                    ):
                        self._installed[name] = plan.install_of(name)
                return
        installers.create_virtualenv(self._folder, plan.python, with_system_packages=False)

    def _bring_other_projects(self) -> None:
        for name in self._plan.packed_projects:
            shutil.copytree(self._plan.unpacked / "projects" / name, self._dest / "editable" / name)
        for folder, checkout in self._plan.checkouts.items():
            try:
                check_out(folder, checkout, self._say)
            except NshenvError as error:
                self.notes.append(str(error))

    def _recorded_installs(self) -> dict[str, Install]:
        plan = self._plan
        installs = filter(None, map(plan.install_of, [*plan.requirements, *plan.packed_wheels]))
        wanted = {install.name: install for install in installs}
        if plan.needs_nshenv:
            name, content = wheels.own_wheel()
            wheel = plan.unpacked / "own" / name
            write_atomically(wheel, content)
            line = str(self._dest / "wheels" / name)
            wanted[OWN_NAME] = Install(OWN_NAME, line, plan.recorded[OWN_NAME], wheel=wheel)
        return wanted

    def build(self) -> Run | None:
        """Build the recorded environment and return its record; None if a conda environment could not be made."""
        if self._plan.python:
            self._create_virtualenv()
        elif not self._create_with_conda():
            return None
        self._installer = Installer(self._folder)
        self._bring_other_projects()
        wanted = self._recorded_installs()
        self.sync(wanted)
        for name in self._plan.projects:
            self._install_project(name)
        self._say("Comparing the result with the record")
        result = capture_of(self._folder, self._plan.layout.code)
        found = result.record.python_packages or {}
        other_builds = [
            install
            for name, install in wanted.items()
            if not install.wheel and is_other_build(name, install.recorded, found.get(name))
        ]
        for install in other_builds:
            self._try_other_ways(install)
        if other_builds:
            result = capture_of(self._folder, self._plan.layout.code)
        own = found.get(OWN_NAME) if self._plan.needs_nshenv else None
        if own is not None and own.code_build != self._plan.recorded[OWN_NAME].code_build:
            self.notes.append("nshenv is the copy that made this restore")
        for name, complaint in self.failures.items():
            self.notes.append(
                f"{name} would not install; install it yourself into {self._folder}. {complaint}"
            )
        self._installed = dict.fromkeys(found) | self._installed
        for name in self._plan.projects.keys() - self.failures.keys():
            self._installed[name] = self._plan.install_of(name)
        self._is_built = True
        return result

    # Installing

    def _ways_to(self, install: Install) -> list[tuple[str, Index | None]]:
        """Return each installer and index by which a package may be had, the likeliest first."""
        # For a wheel on disk and for the many switches of a bisect, speed matters more than the user's settings.
        wants_speed = install.wheel or self._is_built
        tools = self._plan.tools if wants_speed else self._plan.tools_for(install.recorded)
        return [(tool, index) for index in install.indexes for tool in tools]

    def _install(
        self, installs: list[Install], tool: str, index: Index | None, *options: str, again: bool
    ) -> str | None:
        source = index.options() if index else []
        lines = [install.line for install in installs]
        complaint = self._installer.install(tool, [*options, *source, "--", *lines], again=again)
        if complaint is None:
            for install in installs:
                self._installed[install.name] = install
                self.failures.pop(install.name, None)
        return complaint

    def _install_together(self, installs: list[Install], tool: str, index: Index | None) -> None:
        """Install all at once, or in halves to find those that fail."""
        if not self._is_built:
            what = f"{len(installs)} packages" if len(installs) > 1 else installs[0].name
            self._say(f"Installing {what} from {index}" if index else f"Installing {what}")
        # Another file or URL may hold the version that is installed, and the tool would then do nothing.
        again = self._is_built and not all("==" in install.line for install in installs)
        complaint = self._install(installs, tool, index, again=again)
        if complaint and len(installs) == 1:
            self.failures[installs[0].name] = complaint
        elif complaint:
            middle = len(installs) // 2
            self._install_together(installs[:middle], tool, index)
            self._install_together(installs[middle:], tool, index)

    def _try_other_ways(self, install: Install) -> None:
        """Try for a package that would not install, or came as another build, until the recorded one is there."""
        first, *others = self._ways_to(install)
        tries: list[tuple[str, Index | None, list[str]]] = [(tool, index, []) for tool, index in others]
        if install.name in self.failures:
            # Some import a package, such as torch, while they are built.
            tries.append((*first, [_NO_ISOLATION]))
        for tool, index, options in tries:
            source = f", from {index}" if index else ""
            self._say(f"Trying {install.name} again with {' '.join([tool, *options])}{source}")
            if self._install([install], tool, index, *options, again=True):
                continue
            if not is_other_build(install.name, install.recorded, self._read_installed().get(install.name)):
                return

    def _remove_bytecode(self, names: Collection[str]) -> None:
        """Remove the bytecode of installed packages.

        uv leaves some behind, which Python would use for another version whose source has the same size and time.
        """
        sites = [str(site) for site in self._folder.glob("lib/python*/site-packages")]
        for name in names:
            for distribution in importlib.metadata.distributions(name=name, path=sites):
                for file in distribution.files or ():
                    if file.suffix == ".py":
                        cache = Path(file.locate()).with_name("__pycache__")
                        for bytecode in cache.glob(f"{glob.escape(file.stem)}.*.pyc"):
                            bytecode.unlink()

    def _uninstall(self, names: list[str]) -> None:
        self._remove_bytecode(names)
        complaint = self._installer.uninstall(self._plan.tools[0], names)
        for name in names:
            if complaint:
                self.failures[name] = complaint
                self._installed[name] = None
            else:
                self._installed.pop(name, None)

    def sync(self, wanted: Mapping[str, Install | None]) -> None:
        """Make the named packages as wanted, where None is absent. What fails is in `failures`."""
        self.failures = {}
        unwanted = [name for name, install in wanted.items() if install is None and name in self._installed]
        if unwanted:
            self._uninstall(unwanted)
        installs = [item for item in wanted.values() if item and item != self._installed.get(item.name)]
        self._remove_bytecode([install.name for install in installs])
        # A package that was installed over another's files must come after that one.
        winners = {name for item in self._plan.recorded.values() for name in item.overwritten_by or ()}
        groups: dict[tuple[bool, bool, int, str, Index | None], list[Install]] = {}
        for install in installs:
            self._installed[install.name] = None
            if install.wheel:
                Path(install.line).parent.mkdir(exist_ok=True)
                shutil.copyfile(install.wheel, install.line)
            order = (install.name in winners, install.wheel is not None, len(install.indexes))
            groups.setdefault((*order, *self._ways_to(install)[0]), []).append(install)
        for key in sorted(groups, key=lambda key: key[:3]):
            self._install_together(groups[key], key[3], key[4])
        for install in installs:
            if install.name in self.failures and not install.wheel:
                self._try_other_ways(install)

    def _install_project(self, name: str) -> None:
        """Install a project from its folder in the workspace, under its recorded version."""
        folder, is_editable = self._plan.projects[name]
        if not folder.resolve().is_relative_to(self._dest.resolve()):
            self.failures[name] = f"{folder} is a link that leads out of {self._dest}"
            return
        recorded = self._plan.recorded[name]
        tool = self._plan.tools[0]
        if not self._is_built:
            self._say(f"Installing {name} from {folder}")
            tool = self._plan.tools_for(recorded)[0]
        variables = dict.fromkeys(_VERSION_VARIABLES, recorded.version) if recorded.version else None
        target = ["--editable" if is_editable else "--", str(folder)]
        complaint = self._installer.install(tool, target, variables, again=False)
        if complaint and self._installer.install(tool, [_NO_ISOLATION, *target], variables, again=False):
            self.failures[name] = complaint

    def reinstall_project(self, name: str) -> str | None:
        """Install a project anew, after its code has changed. Return the installer's complaint, if any."""
        self.failures = {}
        self._uninstall([name])
        if not self.failures:
            self._install_project(name)
        return self.failures.get(name)

"""Building the environment that a plan describes, and seeing that each package is the recorded build."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from .._sections.packages import EnvironmentPackageConfig
from .._sections.root import EnvironmentConfig
from .._storage.requirements import OWN_NAME, Requirement
from .._system.errors import NshenvError, Progress
from .._system.files import write_atomically
from . import export, fetch, installer, wheels
from .indexes import Index
from .installer import Installer
from .package_plan import PackagePlan

Packages = dict[str, EnvironmentPackageConfig]

# The variables by which build back ends take a version, in place of what git describes.
_VERSION_VARIABLES = (
    "SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION", "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "UV_DYNAMIC_VERSIONING_BYPASS",
)  # fmt: skip
_NO_ISOLATION = "--no-build-isolation"


def capture_of(python: str | None, code: Path, *, packages_only: bool = False) -> EnvironmentConfig:
    """Return the record of a restored checkout and interpreter."""
    unread = ["git", "hardware", "linux", "torch", "conda", "snapshot"] if packages_only else []
    known = installer.describe_python(python) if python else None
    return EnvironmentConfig.from_current_environment(
        git_root=code, python=known, builds=True, skip=unread, timeout=300
    )


def is_other_build(
    name: str, recorded: EnvironmentPackageConfig, found: EnvironmentPackageConfig | None
) -> bool:
    """Return whether a package of the recorded version is neither the recorded build nor its source built anew."""
    build, code_build = recorded.build, recorded.code_build
    if found is None or found.version != recorded.version or build in (None, found.build):
        return False
    return code_build != found.code_build or wheels.is_published_binary(name, found)


def install_project(
    into: Installer, tool: str, recorded: EnvironmentPackageConfig, folder: Path, is_editable: bool
) -> str | None:
    """Install a project from its folder, under its recorded version. Return the installer's complaint, if any."""
    variables = dict.fromkeys(_VERSION_VARIABLES, recorded.version) if recorded.version else None
    target = ["--editable" if is_editable else "--", str(folder)]
    complaint = into.install(tool, target, variables)
    if complaint and into.install(tool, [_NO_ISOLATION, *target], variables) is None:
        return None
    return complaint


class Builder:
    """Builds one environment in `dest/venv`."""

    def __init__(
        self,
        record: EnvironmentConfig,
        plan: PackagePlan,
        dest: Path,
        unpacked: Path | None,
        on_progress: Progress,
    ) -> None:
        self._record, self._plan, self._dest = record, plan, dest
        self._unpacked, self._say = unpacked, on_progress
        self._recorded: Packages = record.python_packages or {}
        self._folder = dest / "venv"
        self._installer: Installer
        self._failures: dict[str, str] = {}
        self.notes: list[str] = []

    def _create_with_conda(self) -> bool:
        assert self._plan.conda_file is not None
        complaint: str | None = "neither micromamba, mamba nor conda is installed"
        if self._plan.conda:
            channels, specs = export.conda_specs(self._record)
            self._say(f"Installing {len(specs)} conda packages")
            sources = ["--override-channels", *(f"--channel={channel}" for channel in channels)]
            command = [
                self._plan.conda,
                "create",
                "--yes",
                "--quiet",
                "--prefix",
                str(self._folder),
                *sources,
                *specs,
            ]
            complaint = installer.run_tool(command, Path(self._plan.conda).name, self._dest)
        if complaint:
            shutil.rmtree(self._folder, ignore_errors=True)
            (self._dest / "environment.yml").write_text(self._plan.conda_file)
            create = [
                "conda",
                "env",
                "create",
                "-p",
                f"{self._dest}/env",
                "-f",
                f"{self._dest}/environment.yml",
            ]
            self.notes.append(
                f"The conda environment was not built: {complaint}. Go on with: {shlex.join(create)}"
            )
        return complaint is None

    def _create_virtualenv(self) -> set[str]:
        """Make the virtualenv, and return the packages that its base has as recorded."""
        python = self._plan.python
        assert python is not None
        self._say("Building the virtualenv")
        if self._plan.system_sites and set(self._plan.system_sites) <= set(python.path):
            installer.create_virtualenv(self._folder, python, with_system_packages=True)
            found = self._installed(str(self._folder))
            # A base that has gained packages since would bring them along.
            if found.keys() <= self._recorded.keys():
                same = (name for name, item in found.items() if item.version == self._recorded[name].version)
                return {name for name in same if not is_other_build(name, self._recorded[name], found[name])}
        installer.create_virtualenv(self._folder, python, with_system_packages=False)
        return set()

    def _installed(self, python: str) -> Packages:
        return capture_of(python, self._dest, packages_only=True).python_packages or {}

    def _ways_to(self, item: Requirement) -> Iterator[tuple[str, Index | None]]:
        return self._plan.ways_to(item, self._recorded[item.name])

    def _install_together(self, items: list[Requirement], tool: str, index: Index | None) -> None:
        """Install all at once, or in halves to find those that fail."""
        middle, source = len(items) // 2, f" from {index}" if index else ""
        self._say(
            f"Installing {len(items)} packages{source}" if middle else f"Installing {items[0].name}{source}"
        )
        lines = [str(item.line) for item in items]
        complaint = self._installer.install(tool, [*(index.options() if index else ()), "--", *lines])
        if complaint and middle:
            self._install_together(items[:middle], tool, index)
            self._install_together(items[middle:], tool, index)
        elif complaint:
            self._failures[items[0].name] = complaint

    def _install_requirements(self, items: list[Requirement]) -> None:
        """Install each package in its likeliest way. One that was installed over another comes after that one."""
        winners = {name for item in self._recorded.values() for name in item.overwritten_by or ()}
        groups: dict[tuple[bool, bool, str, Index | None], list[Requirement]] = {}
        for item in items:
            groups.setdefault(
                (item.name in winners, bool(item.index), *next(self._ways_to(item))), []
            ).append(item)
        for (_, _, tool, index), group in sorted(groups.items(), key=lambda group: group[0][:2]):
            self._install_together(group, tool, index)

    def _try_other_ways(self, item: Requirement, has_failed: bool) -> None:
        """Try for a package that would not install, or came as another build, until the recorded one is there."""
        ways = list(self._ways_to(item))
        tries: list[tuple[str, Index | None, list[str]]] = [(tool, index, []) for tool, index in ways[1:]]
        # Some import a package, such as torch, while they are built.
        tries += [(*ways[0], [_NO_ISOLATION])] if has_failed else []
        for tool, index, options in tries:
            self._say(
                f"Trying {item.name} again with {' '.join([tool, *options])}{f', from {index}' if index else ''}"
            )
            arguments = [*options, *(index.options() if index else ()), "--", str(item.line)]
            if not self._installer.install(tool, arguments, again=True):
                self._failures.pop(item.name, None)
                if not is_other_build(
                    item.name,
                    self._recorded[item.name],
                    self._installed(self._installer.python).get(item.name),
                ):
                    return

    def _install_wheels(self) -> None:
        """Install the pack's wheels, and nshenv's own."""
        folder, files = self._dest / "wheels", {}
        for name, wheel in self._plan.packed_wheels.items():
            assert self._unpacked is not None
            folder.mkdir(exist_ok=True)
            files[name] = shutil.move(self._unpacked / "wheels" / wheel, folder / wheel)
        if self._plan.needs_own_copy:
            wheel, content = wheels.own_wheel()
            write_atomically(folder / wheel, content)
            files[OWN_NAME] = folder / wheel
        items = [Requirement(name, str(file)) for name, file in files.items()]
        if items:
            self._install_together(items, self._plan.tools[0], None)

    def _install_project(self, name: str, folder: Path, is_editable: bool) -> None:
        self._say(f"Installing {name} from {folder}")
        if not folder.resolve().is_relative_to(self._dest.resolve()):
            self._failures[name] = f"{folder} is a link that leads out of {self._dest}"
            return
        recorded = self._recorded[name]
        complaint = install_project(
            self._installer, self._plan.tools_for(recorded)[0], recorded, folder, is_editable
        )
        if complaint:
            self._failures[name] = complaint

    def _bring_other_projects(self) -> None:
        for name in self._plan.packed_projects:
            assert self._unpacked is not None
            shutil.copytree(self._unpacked / "projects" / name, self._dest / "editable" / name)
        for folder, code in self._plan.dependencies.items():
            try:
                fetch.rebuild(folder, code, self._say)
            except NshenvError as error:
                self.notes.append(str(error).removesuffix(fetch.REPO_ADVICE))

    def build(self) -> EnvironmentConfig | None:
        """Build the environment and return its record; None if a conda environment could not be made."""
        if self._plan.conda_file and not self._create_with_conda():
            return None
        present = set() if self._plan.conda_file else self._create_virtualenv()
        self._installer = Installer(self._folder)
        wanted = [item for item in self._plan.requirements if item.name not in present]
        self._bring_other_projects()
        self._install_requirements(wanted)
        self._install_wheels()
        for item in [item for item in wanted if item.name in self._failures]:
            self._try_other_ways(item, has_failed=True)
        for name, (folder, is_editable) in self._plan.projects.items():
            self._install_project(name, folder, is_editable)
        self._say("Comparing the result with the record")
        result = capture_of(self._installer.python, self._dest / "code")
        found = result.python_packages or {}
        impostors = [
            item
            for item in wanted
            if is_other_build(item.name, self._recorded[item.name], found.get(item.name))
        ]
        for item in impostors:
            self._try_other_ways(item, has_failed=False)
        self.notes += (
            f"{name} would not install; install it yourself into {self._folder}. {complaint}"
            for name, complaint in self._failures.items()
        )
        return capture_of(self._installer.python, self._dest / "code") if impostors else result

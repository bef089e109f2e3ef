"""What a restore will do. Making the plan checks the whole record and changes nothing."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._git import frozen
from .._git.patch import Patch, digest_in, left_out_notes, patch_path_for
from .._model.knowledge import is_unknown
from .._probes.snapshot import live_code_warnings
from .._sections.git import GitRepositoryConfig
from .._sections.root import EnvironmentConfig, version_number
from .._storage.any_record import AnyRecord
from .._storage.load import load
from .._system import unfinished
from .._system.errors import NshenvError
from .._system.files import PathLike, require_empty_folder
from .._system.redaction import redact
from .._system.text import listing, printable
from . import export, installer
from .export import Requirement
from .fetch import Code
from .installer import Python
from .record_patch import patch_digest
from .untrusted import require_safe_value


@dataclass
class Plan:
    record: EnvironmentConfig
    dest: Path
    code: Code
    patch: Patch | None
    code_only: bool
    python: Python | None = None
    installer: list[str] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    projects: dict[str, tuple[Path, bool]] = field(default_factory=dict)
    """The packages that come from restored code: the folder of each, and whether it is editable."""
    dependencies: dict[Path, Code] = field(default_factory=dict)
    """The checkouts of editable installs from other repositories, by where they will lie."""
    conda_file: str | None = None
    notes: list[str] = field(default_factory=list)
    """What is known beforehand not to come back."""

    def _steps(self) -> Iterator[str]:
        if unfinished.is_abandoned(self.dest):
            yield f"Remove what an unfinished restore left in {self.dest}"
        for folder, code in {self.dest / "code": self.code, **self.dependencies}.items():
            sources = " or ".join(map(redact, code.sources)) or "nowhere (no checkout and no remote is known)"
            yield (
                f"Fetch commit {code.commit[:12]} from {sources} into {folder}"
                if code.commit
                else f"Create {folder}"
            )
        if self.code.submodules:
            yield f"Fetch the submodules {listing(self.code.submodules)}"
        if self.patch:
            yield f"Apply the uncommitted changes ({len(self.patch.body):,} bytes)"
        if self.conda_file:
            yield f"Write {self.dest / 'environment.yml'} for conda"
        if self.python:
            tool = "uv" if self.installer[1:] == ["pip"] else "pip"
            yield f"Build {self.dest / 'venv'} on Python {self.python.version} ({self.python.executable})"
            if pinned := [item.name for item in self.requirements if "://" not in str(item.line)]:
                yield f"Install with {tool}, at the recorded versions: {listing(pinned, 8)}"
            for index in sorted({item.index for item in self.requirements if item.index}):
                yield f"Ask {index} for the torch builds that your own indexes lack"
            yield from (f"Install {item.line}" for item in self.requirements if "://" in str(item.line))
            yield from (f"Install {name} from {folder}" for name, (folder, _) in self.projects.items())

    def steps(self) -> list[str]:
        return list(map(printable, self._steps()))


def _find_patch(path: Path, record: EnvironmentConfig, digest: str, given: PathLike | None) -> Patch:
    """A checkpoint has no patch beside it, so the run's directory is searched too."""
    folders = [folder for folder in (*path.absolute().parents[:4], record.base_dir) if folder]
    others = [file for folder in folders if os.path.isdir(folder) for file in sorted(folder.glob("*.patch"))]
    if record.snapshot is not None and record.snapshot.snapshot_dir:
        others.append(record.snapshot.snapshot_dir / frozen.PATCH)
    found = (file for file in (patch_path_for(path), *others) if digest_in(file) == digest)
    file = Path(given) if given else next(found, patch_path_for(path))
    if not file.is_file():
        raise NshenvError(
            f"the run had uncommitted changes, but their patch {file} is missing; "
            "give it with --patch, or restore the commit alone with --no-patch"
        )
    if (patch := Patch.read(file)).changes_sha256 != digest:
        raise NshenvError(
            f"{file} is the patch of another record; give the right one with --patch, or use --no-patch"
        )
    return patch


def _own_projects(plan: Plan, section: GitRepositoryConfig) -> dict[str, tuple[Path, bool]]:
    """The packages that were installed from folders of the checkout."""
    projects = {}
    for name, package in (plan.record.python_packages or {}).items():
        within = export.folder_within(package, section.root, name)
        is_ignored = package.editable and package.git is None and within != "."
        if within and not is_ignored and not re.search(r"\.(whl|zip|tar\.\w+)$", within):
            projects[name] = plan.dest / "code" / within, bool(package.editable)
    return projects


def _plan_packages(plan: Plan, section: GitRepositoryConfig, python: PathLike | None) -> None:
    record, own_projects = plan.record, _own_projects(plan, section)
    for requirement in export.requirements_of(record):
        name, package = requirement.name, (record.python_packages or {})[requirement.name]
        # A repository may lie within another, and be no submodule of it.
        own = {section.root, *(section.root / path for path in plan.code.submodules if section.root)}
        other = package.git if package.git is not None and package.git.root not in own else None
        if (
            other is not None
            and other.commit_hash
            and (inner := export.folder_within(package, other.root, name))
        ):
            code = Code.of(other, f"python_packages.{name}.git")
            same = (folder for folder, known in plan.dependencies.items() if known == code)
            plan.dependencies[folder := next(same, plan.dest / "editable" / name)] = code
            plan.projects[name] = folder / inner, True
            if other.changes_sha256:
                plan.notes.append(
                    f"{name} had uncommitted changes in its own repository, which are in no patch"
                )
        elif name in own_projects:
            plan.projects[name] = own_projects[name]
            if not package.editable:
                plan.notes.append(
                    f"{name} was a plain install from the checkout, which may have moved on since"
                )
        else:
            plan.requirements.append(requirement)
            if package.editable and requirement.line and package.git is None:
                plan.notes.append(f"git did not hold the code of {name}, so it is installed as it is now")
    plan.notes += export.notes_of(record, [item for item in plan.requirements if not item.line])
    plan.requirements = [item for item in plan.requirements if item.line]
    if not (python or record.python_version):
        raise NshenvError("the record names no Python version; name an interpreter with --python")
    version = require_safe_value(version_number(record.python_version or "3"), "version", "python_version")
    plan.python = Python.at(os.fspath(python)) if python else installer.find_python(version)
    plan.installer = installer.find_installer(plan.python)
    if plan.python.version != version:
        plan.notes.append(f"The run had Python {version}, not {plan.python.version}; --python names another")


def make_plan(
    path: PathLike,
    dest: PathLike,
    *,
    repo: PathLike | None,
    python: PathLike | None,
    patch: PathLike | bool,
    code_only: bool,
) -> Plan:
    record, folder = load(path, cls=AnyRecord), Path(os.path.abspath(dest))
    section = record.git
    if section is None or not (section.commit_hash or patch_digest(section)):
        raise NshenvError(
            f"{path} names no commit, so there is no code to restore; `nshenv export` gives its packages"
        )
    plan = Plan(record, folder, Code.of(section, "git", os.fspath(repo) if repo else None), None, code_only)
    if record.python_packages:
        export.requirements_of(record)  # An unsafe record is refused as a whole.
    if not unfinished.is_abandoned(folder):
        require_empty_folder(folder)
    if patch_digest(section) and patch is not False:
        digest = require_safe_value(patch_digest(section), "commit", "git.changes_sha256")
        plan.patch = _find_patch(Path(path), record, digest, None if patch is True else patch)
        plan.notes += left_out_notes(plan.patch)
    plan.notes += (f"In the run, {warning}" for warning in live_code_warnings(record))
    if has_unknown_changes(record):
        plan.notes.append(
            "The run's checkout may have had uncommitted changes, which the record does not hold"
        )
    if record.conda is not None and not code_only:
        own = _own_projects(plan, section).items()
        conda = export.as_conda(
            record, {name: "-e " * editable + path.as_uri() for name, (path, editable) in own}
        )
        plan.conda_file = conda.text
        plan.notes += conda.notes
    elif not code_only:
        _plan_packages(plan, section, python)
    return plan


def has_unknown_changes(record: EnvironmentConfig) -> bool:
    is_clean = record.git is not None and record.git.is_dirty is False
    return not is_clean and is_unknown(record, "git", "changes_sha256")

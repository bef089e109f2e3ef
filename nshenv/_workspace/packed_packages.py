"""The packages that a pack must hold, since they came from the author's own disk."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from .._code import commands
from .._code.code_rule import CodeRule
from .._code.secret_check import Candidate
from .._probes.distributions import local_path
from .._sections.git import GitRepositoryConfig
from .._sections.packages import EnvironmentPackageConfig
from .._storage.requirements import OWN_NAME, folder_within
from .._system.errors import NshenvError
from .._system.files import MIB, read_bytes
from .._system.time_limit import deadline_in
from . import fetch, wheels
from .package_plan import editable_folder, own_projects
from .plan import Plan

_MAX_PROJECT_FILE = 10 * MIB


class Packer(Protocol):
    """What this file needs of the pack that is being filled."""

    left_out: list[str]
    incomplete: list[str]

    def add(self, member: str, content: bytes | Path, is_executable: bool = False) -> None: ...
    def add_file(self, member: str, file: Path) -> None: ...
    def hold_back(self, candidates: Iterable[Candidate], owner: str = "") -> set[str]: ...


def _without_secrets(name: str, files: wheels.Files, packer: Packer) -> wheels.Files:
    candidates = (Candidate(path, content) for path, (content, _) in files.items())
    held = packer.hold_back(candidates, owner=name)
    packer.incomplete += (f"{path} of {name}" for path in sorted(held))
    return {path: file for path, file in files.items() if path not in held}


def _add_wheel(name: str, package: EnvironmentPackageConfig, plan: Plan, packer: Packer) -> str | None:
    """Add a wheel of a package: made of its installed files, else the one that it came from. Return its name."""
    files = wheels.installed_files(name, package)
    earlier = (plan.archive.facts.get("wheels", {}) if plan.archive else {}).get(name)
    source = (
        plan.layout.unpacked / "wheels" / os.path.basename(earlier) if earlier else local_path(package.url)
    )
    if files:
        wheel, content = wheels.wheel_of(_without_secrets(name, files, packer))
    elif source and source.suffix == ".whl" and source.is_file():
        wheel, content = source.name, read_bytes(source)
        files = wheels.files_in(source)
        kept = _without_secrets(name, files, packer)
        if len(kept) < len(files):
            wheel, content = wheels.wheel_of(kept)
    else:
        return None
    packer.add(f"wheels/{wheel}", content)
    return wheel


def _folder_as_recorded(
    name: str, package: EnvironmentPackageConfig, folder: Path, plan: Plan
) -> Path | None:
    """Return a folder with an editable install's code as it was: the live one, or a checkout of its commit."""
    recorded, earlier = package.git, plan.layout.unpacked / "projects" / name
    if earlier.is_dir():
        return earlier
    if recorded is None:
        return folder if folder.is_dir() else None
    now = GitRepositoryConfig.from_current_environment(folder) if folder.is_dir() else None
    if now is not None and (now.commit_hash, now.changes_sha256) == (
        recorded.commit_hash,
        recorded.changes_sha256,
    ):
        return folder
    inner = folder_within(package.model_dump(mode="json"), recorded.root, name)
    if recorded.changes_sha256 or inner is None:
        return None
    try:
        fetch.rebuild(
            plan.dest / "editable" / name,
            fetch.Code.of(recorded, f"python_packages.{name}.git"),
            lambda _: None,
        )
    except NshenvError:
        return None
    return plan.dest / "editable" / name / inner


def _project_files(folder: Path) -> list[str]:
    """Return a project's files: those that git tracks or does not ignore, or without git, all but generated ones."""
    listed = commands.start(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").finish(
        deadline_in(600)
    )
    paths = [] if listed.code else os.fsdecode(listed.out).split("\0")[:-1]
    paths = paths or [
        file.relative_to(folder).as_posix() for file in folder.rglob("*") if ".git" not in file.parts
    ]
    rule = CodeRule(folder)
    return sorted({path for path in paths if (folder / path).is_file() and not rule.in_output_folder(path)})


def _add_project(name: str, folder: Path, packer: Packer) -> None:
    paths = []
    for path in _project_files(folder):
        if (folder / path).stat().st_size > _MAX_PROJECT_FILE:
            packer.left_out.append(f"{path} of {name} (too large)")
        else:
            paths.append(path)
    held = packer.hold_back((Candidate(path, folder / path, [folder / path]) for path in paths), owner=name)
    for path in paths:
        if path not in held:
            packer.add_file(f"projects/{name}/{path}", folder / path)


def add_all(plan: Plan, packer: Packer, *, with_remote: bool) -> dict[str, Any]:
    """Add each package from a local path and, `with_remote`, from any URL. Return the manifest's entries."""
    record, found_wheels, projects = plan.record, {}, []
    in_checkout = own_projects(record, plan.layout.root, plan.layout.code)
    for name, package in (record.python_packages or {}).items():
        folder = editable_folder(package)
        is_local = local_path(package.url) is not None or (with_remote and package.url is not None)
        if not is_local or name == OWN_NAME or (folder and name in in_checkout):
            continue
        source = _folder_as_recorded(name, package, folder, plan) if folder else None
        wheel = None if folder else _add_wheel(name, package, plan, packer)
        if source:
            _add_project(name, source, packer)
            projects.append(name)
        elif wheel:
            found_wheels[name] = wheel
        elif name not in in_checkout:
            packer.left_out.append(
                f"the package {name} (it is gone from {package.url}, or has changed since the run)"
            )
    return {"wheels": found_wheels, "projects": projects}

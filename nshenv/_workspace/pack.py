"""`pack`: what goes into the one zip that holds all that a run needs."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._code import commands, patch_builder, worktree
from .._code.archive import MAX_SIZE, ArchiveWriter, member_of
from .._code.changes import read_changes
from .._code.code_rule import CodeRule
from .._code.frozen_commit import Freezer
from .._code.patch import Limits, Patch
from .._code.secret_check import Candidate
from .._probes.distributions import local_path
from .._probes.inputs import Project, as_paths
from .._sections.git import GitRepositoryConfig
from .._sections.root import EnvironmentConfig
from .._storage.requirements import OWN_NAME, folder_within
from .._storage.run import Run
from .._system.errors import NshenvError, Progress, log_progress
from .._system.files import MIB, PathLike, read_bytes, writing
from .._system.text import listing
from .._system.time_limit import deadline_in
from . import inputs as recorded
from . import wheels
from .checkout import Checkout, check_out
from .git import git, git_text, nobodys_commit, try_git
from .inputs import Copy, RecordedFile, files_in, find_copy
from .pack_writer import NOT_SAVED, PackWriter
from .package_plan import editable_folder, own_projects
from .plan import PATCH, Plan, make_plan
from .workspace import Workspace

MAX_INPUT_SIZE = 100 * MIB

_MAX_PROJECT_FILE = 10 * MIB

_log = logging.getLogger("nshenv")


# The code


def _squash(workspace: Workspace, pack: PackWriter) -> str:
    """Replace the workspace's repositories by one with a single commit of nobody's. Return its id."""
    plan = workspace.plan
    code = plan.layout.code
    for name in plan.patch.left_out if plan.patch else ():
        if name in pack.on_purpose:
            recorded.copy_file(pack.on_purpose[name], code / name, plan.layout)
        else:
            pack.incomplete.append(name)
    files = {file.relative_to(code).as_posix(): file for file in files_in(code) if not file.is_symlink()}
    for name in sorted(pack.hold_back(Candidate(name, file, [file]) for name, file in files.items())):
        files[name].unlink()
        pack.incomplete.append(name)
    for names in workspace.stand_ins.values():
        pack.incomplete += names
    for repository in list(code.rglob(".git")):
        shutil.rmtree(repository, ignore_errors=True)
    git(code, "init", "--quiet")
    git(code, "add", "--all", "--force", settings=["core.autocrlf=false"])
    commit = nobodys_commit(code)
    git(code, "update-ref", "HEAD", commit)
    return commit


def _checked_patch(patch: Patch, code: Path, pack: PackWriter) -> Patch:
    """Return the patch without what is held back. An older nshenv, or another tool, may have made it."""
    limits = Limits(MAX_SIZE, MAX_SIZE)
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    changes = read_changes(worktree.read_worktree(code, deadline), CodeRule(code), deadline, limits)
    checked = patch_builder.build(changes, limits, deadline, pack.on_purpose)
    if not checked.secrets:
        return patch
    if patch.is_plain:
        raise NshenvError(
            f"the run's patch holds credentials in {listing(checked.secrets)}, and another tool's patch "
            "can only be packed whole; to do that on purpose, name those files with --input"
        )
    secrets = tuple(sorted({*patch.secrets, *checked.secrets}))
    return replace(patch, body=checked.body, left_out=patch.left_out | checked.left_out, secrets=secrets)


def _add_patch(patch: Patch, code: Path, pack: PackWriter) -> None:
    if not pack.is_anonymous:
        patch = _checked_patch(patch, code, pack)
        pack.add(PATCH, patch.to_bytes())
    for name in sorted(patch.left_out.keys() - pack.on_purpose.keys()):
        if name in patch.secrets:
            pack.held_back.append(name)
        else:
            pack.leave_out(name, NOT_SAVED)


def _add_code(workspace: Workspace, pack: PackWriter) -> dict[str, Any]:
    """Add the commit of the checkout and of each submodule, and the patch. Return the manifest's `repositories`."""
    plan = workspace.plan
    code = plan.layout.code
    if plan.checkout is None:
        if plan.record.run is None:
            sources = recorded.saved_sources(plan.unpacked)
            pack.incomplete += sorted(sources.keys() - pack.add_checked(sources))
        return {}
    if plan.patch:
        _add_patch(plan.patch, code, pack)
    deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
    freezer = Freezer(code, pack.add, deadline, with_lfs_files=True, allowed=pack.on_purpose)
    if pack.is_anonymous:
        return {"": freezer.freeze("", "HEAD")}
    names = list(plan.checkout.submodules)
    if plan.checkout.commit:
        names.insert(0, "")
    repositories = {}
    for name in names:
        entry = freezer.freeze(name, git_text(code / name, "rev-parse", "HEAD"))
        if name in workspace.stand_ins:
            entry |= {"commit": None, "missing": entry["missing"] + workspace.stand_ins[name]}
            for path in workspace.stand_ins[name]:
                pack.leave_out(path, NOT_SAVED)
        repositories[name] = entry
    pack.held_back += freezer.held_back
    return repositories


# The packages that came from the author's own disk


def _without_secrets(name: str, files: wheels.Files, pack: PackWriter) -> wheels.Files:
    held = pack.hold_back((Candidate(path, content) for path, (content, _) in files.items()), package=name)
    pack.incomplete += (f"{path} of {name}" for path in sorted(held))
    return {path: file for path, file in files.items() if path not in held}


def _add_wheel(name: str, plan: Plan, pack: PackWriter) -> str | None:
    """Add a wheel of a package: made of its installed files, else the one that it came from. Return its name."""
    package = (plan.record.python_packages or {})[name]
    source = local_path(package.url)
    if earlier := plan.manifest.get("wheels", {}).get(name):
        source = plan.unpacked / "wheels" / os.path.basename(earlier)
    if files := wheels.installed_files(name, package):
        wheel, content = wheels.wheel_of(_without_secrets(name, files, pack))
    elif source and source.suffix == ".whl" and source.is_file():
        files = wheels.files_in(source)
        kept = _without_secrets(name, files, pack)
        wheel, content = (source.name, read_bytes(source)) if kept == files else wheels.wheel_of(kept)
    else:
        return None
    pack.add(f"wheels/{wheel}", content)
    return wheel


def _project_as_recorded(name: str, folder: Path, plan: Plan) -> Path | None:
    """Return a folder with an editable install's code as it was: the live one, or a checkout of its commit."""
    if (plan.unpacked / "projects" / name).is_dir():
        return plan.unpacked / "projects" / name
    then = (plan.record.python_packages or {})[name].git
    if then is None:
        return folder if folder.is_dir() else None
    if folder.is_dir():
        now = GitRepositoryConfig.from_current_environment(folder)
        if now.commit_hash == then.commit_hash and now.changes_sha256 == then.changes_sha256:
            return folder
    inner = folder_within(plan.run.document["python_packages"][name], then.root, name)
    if then.changes_sha256 or inner is None:
        return None
    try:
        checkout = Checkout.of(then, f"python_packages.{name}.git")
        check_out(plan.dest / "editable" / name, checkout, lambda _: None)
    except NshenvError:
        return None
    return plan.dest / "editable" / name / inner


def _add_project(name: str, folder: Path, pack: PackWriter) -> None:
    """Add the files that git tracks or does not ignore; without git, all but generated ones."""
    paths = []
    with contextlib.suppress(NshenvError):
        listed = try_git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").output()
        paths = os.fsdecode(listed).split("\0")[:-1]
    rule = CodeRule(folder)
    files = {}
    for path in sorted(paths) or [file.relative_to(folder).as_posix() for file in files_in(folder)]:
        if not (folder / path).is_file() or rule.in_output_folder(path):
            continue
        if (folder / path).stat().st_size > _MAX_PROJECT_FILE:
            pack.leave_out(f"{path} of {name}", "too large")
        else:
            files[path] = folder / path
    held = pack.hold_back((Candidate(path, file, [file]) for path, file in files.items()), package=name)
    for path, file in files.items():
        if path not in held:
            pack.add_file(f"projects/{name}/{path}", file)


def _add_packages(plan: Plan, pack: PackWriter) -> dict[str, Any]:
    """Add each package from a local path; to an anonymous pack, from any URL. Return the manifest's entries."""
    added_wheels = {}
    projects = []
    in_checkout = own_projects(plan.run, plan.layout)
    for name, package in (plan.record.python_packages or {}).items():
        folder = editable_folder(package)
        is_wanted = local_path(package.url) or (pack.is_anonymous and package.url)
        if not is_wanted or name == OWN_NAME or (folder and name in in_checkout):
            continue
        if folder and (source := _project_as_recorded(name, folder, plan)):
            _add_project(name, source, pack)
            projects.append(name)
        elif not folder and (wheel := _add_wheel(name, plan, pack)):
            added_wheels[name] = wheel
        elif name not in in_checkout:
            pack.leave_out(
                f"the package {name}", f"it is gone from {package.url}, or has changed since the run"
            )
    return {"wheels": added_wheels, "projects": projects}


# The sources and inputs


def _add_copy(file: RecordedFile, copy: Copy, pack: PackWriter) -> None:
    files = {}
    for source, relative in copy.files():
        # The project's own folder has no name in a record.
        name = Path(*relative.parts[1:]) if file.name == "." else Path(file.name).parent / relative
        files[name.as_posix()] = source
    kept = pack.add_checked(files)
    if len(kept) < len(files):
        pack.added += kept  # The folder's digest no longer finds them.


def _add_recorded_files(
    plan: Plan, pack: PackWriter, given: Sequence[Path], room: int, say: Progress
) -> None:
    """Add the sources and inputs that the code does not hold, the smallest first."""
    record = plan.record
    for file in sorted(plan.files, key=lambda file: file.size or 0):
        is_in_checkout = plan.checkout and not file.is_in_package
        if is_in_checkout and find_copy(file, [plan.layout.place_of(file.name)], record):
            continue
        is_given = any(map(plan.layout.original(file.name).is_relative_to, given))
        size = 0 if file.is_source or is_given else file.size or 0
        if size > room or not pack.zip.has_room(size, file.count):
            pack.leave_out(file.name, "too large; see --max-input-size")
            continue
        if file.is_slow_to_check:
            say(f"Checking {file.name}")
        places = [plan.unpacked / member_of(file.name), *recorded.original_places(file, record, plan.layout)]
        if copy := find_copy(file, places, record):
            room -= size
            _add_copy(file, copy, pack)
        elif is_given:
            _log.warning(
                "%s is packed as it is now, which may not be as the run read it", listing([file.name])
            )
        elif file.name not in pack.held_back:
            pack.leave_out(file.name, "it is gone, or has changed since the run")
    pack.held_back += recorded.secrets_read_by(record)
    for name, revision in recorded.hub_revisions(record).items():
        pack.leave_out(name, f"revision {revision}, on the hub")


def _add_given_files(plan: Plan, pack: PackWriter, given: Sequence[Path]) -> None:
    """Add what the user named, and what was added to the pack from which this one is made."""
    project = Project((str(plan.layout.root),))
    files = {name: plan.unpacked / member_of(name) for name in plan.names_in_manifest("added")}
    for path in given:
        for file in [path] if path.is_file() else files_in(path):
            files[project.name_of(str(file))] = file
    pack.added += pack.add_checked(files)


def write_pack(
    record: EnvironmentConfig | PathLike,
    path: Path,
    anonymous: bool,
    max_input_size: int,
    inputs: PathLike | Iterable[PathLike],
    overwrite: bool,
    say: Progress,
) -> list[str]:
    """Write a pack, and return what it leaves out. The code is that of a real workspace, so it is the record's."""
    if path.suffix == ".json":
        raise NshenvError(f"a pack is a zip, and {path} is named as a record is; name it {path.stem}.zip")
    given = [Path(item) for item in as_paths(inputs)]
    for item in given:
        if not (item.is_file() or item.is_dir()):
            raise NshenvError(f"cannot add {item} to the pack: there is no such file or folder")
        if Path(os.path.abspath(path)).is_relative_to(item):
            raise NshenvError(
                f"cannot add {item} to a pack that is written into it; write the pack elsewhere"
            )
    run = Run.open(record)
    with writing(path, overwrite=overwrite) as file, tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        plan = make_plan(run, Path(scratch, "restored"), code_only=True)
        workspace = Workspace(plan, say)
        workspace.sync_code()
        with contextlib.closing(ArchiveWriter(file)) as archive:
            pack = PackWriter(archive, plan, given, anonymous=anonymous)
            pack.add_record(_squash(workspace, pack) if anonymous and plan.checkout else None)
            say("Packing the code")
            entries = {"repositories": _add_code(workspace, pack)}
            say("Packing the packages from local paths")
            entries |= _add_packages(plan, pack)
            say("Packing the sources and inputs")
            _add_recorded_files(plan, pack, given, max_input_size, say)
            _add_given_files(plan, pack, given)
            left_out = pack.finish(entries)
    for reason, names in pack.left_out.items():
        each = "each: " if len(names) > 1 else ""
        _log.warning("The pack leaves out: %s (%s%s)", listing(names, 50), each, reason)
    return left_out


def pack(
    record: EnvironmentConfig | PathLike,
    path: PathLike,
    *,
    anonymous: bool = False,
    max_input_size: int = MAX_INPUT_SIZE,
    inputs: PathLike | Iterable[PathLike] = (),
    overwrite: bool = False,
) -> list[str]:
    """Write one zip with a run's record, code, local packages and inputs. Return what it leaves out, and why.

    Args:
        record: A record, its file, a checkpoint, or a run's folder.
        anonymous: Drop the user, host, author, remote, history and home paths. Raise if a name is left.
        max_input_size: The most bytes of inputs to include.
        inputs: More files and folders, of any size. A file that is named itself goes in even if it holds a credential.
    """
    return write_pack(record, Path(path), anonymous, max_input_size, inputs, overwrite, log_progress)

"""`restore`: syncing a workspace, and saying how close it came to the record."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from .._code.code_rule import CodeRule
from .._code.patch import untracked_notes
from .._compare.compare import compare
from .._compare.report import Diff
from .._compare.rule import Rule
from .._sections.root import EnvironmentConfig
from .._storage.requirements import OWN_NAME
from .._storage.run import Run
from .._system.errors import log_progress
from .._system.files import PathLike
from .._system.text import encodable, listing, printable
from .inputs import uncached_revisions
from .packages import is_other_build
from .plan import make_plan
from .workspace import Workspace

_log = logging.getLogger("nshenv")
_CODE = ("git.commit_hash", "git.changes_sha256")
_BUILT = ("code", "python", "packages", "builds")
_MACHINE = ("platform", "accelerator")
"""A restore cannot change these. They are shown, and do not decide whether it matches."""


@dataclass(frozen=True)
class Restored:
    """What a restore built, and how close that is to the record."""

    code: Path
    venv: Path | None
    matches: bool
    """Whether code, Python, packages and the run's sources and inputs are as recorded; with `code_only`, the code."""
    diff: Diff
    """What still differs, the platform and the GPUs included."""
    notes: list[str]
    """What did not come back, and what to do about it."""
    command: str | None
    """The recorded command line, for the restored folders."""
    argv: list[str] | None = None
    """That command's arguments."""
    cwd: Path | None = None
    """The folder in which to run it."""
    variables: dict[str, str] = field(default_factory=dict)
    """The variables to set for it."""


def _changed_by_restoring(workspace: Workspace) -> list[str]:
    """Return the paths that differ in any restore of this plan, however faithful."""
    plan = workspace.plan
    paths = ["run", "loaded_sources"]
    if plan.checkout is None:
        paths.append("git")
    if plan.packages is None or not workspace.has_environment:
        return paths
    found = workspace.captured.record.python_packages or {}
    # A pack's projects come without their repositories, and so do its wheels.
    for name in plan.packages.packed_projects:
        if plan.packages.recorded[name].git is not None:
            paths += [f"python_packages.{name}.git", f"python_packages.{name}.source_sha256"]
    paths += (f"python_packages.{name}.commit" for name in plan.packages.packed_wheels)
    if plan.packages.needs_nshenv and OWN_NAME in found:
        paths.append(f"python_packages.{OWN_NAME}")
    for name, package in plan.packages.recorded.items():
        if not is_other_build(name, package, found.get(name)):
            paths.append(f"python_packages.{name}.build")
    return paths


def _compare(workspace: Workspace, *, with_machine: bool) -> Diff:
    only: tuple[str, ...] = _CODE
    if workspace.has_environment:
        only = (*_BUILT, *_MACHINE) if with_machine else _BUILT
    rule = Rule(only, tuple(_changed_by_restoring(workspace)))
    facts = [workspace.plan.run.facts, workspace.captured.facts]
    return compare(facts, rule, ["recorded", "restored"])


def has_recorded_environment(workspace: Workspace) -> bool:
    """Return whether a synced workspace has the run's code and, if they were to be restored, its packages."""
    plan = workspace.plan
    if workspace.stand_ins or plan.lost_code(workspace.found_elsewhere()):
        return False
    if plan.packages and not workspace.has_environment:
        return False
    return _compare(workspace, with_machine=False).verdict == "same"


def _untracked_not_restored(workspace: Workspace) -> list[str]:
    """Return the run's untracked files, less those that came back and those already named."""
    plan = workspace.plan
    if plan.record.git is None:
        return []
    accounted_for = set(encodable([*workspace.patched, *(plan.patch.left_out if plan.patch else ())]))
    rule = CodeRule(plan.layout.code)
    lacking = []
    for path in plan.record.git.untracked_files or ():
        is_there = path in accounted_for or os.path.lexists(plan.layout.code / path)
        if not is_there and not rule.in_output_folder(path):
            lacking.append(path)
    return lacking


def _notes(workspace: Workspace) -> list[str]:
    found = workspace.found_elsewhere()
    notes = workspace.plan.notes(found)
    notes += (
        f"{name} was not saved with the run, so it was copied from {path}" for name, path in found.items()
    )
    lacking = [name for names in workspace.stand_ins.values() for name in names]
    if lacking:
        notes.append(
            f"The saved commit lacks {listing(lacking, 50)}, so a new commit of the rest stands in for it"
        )
    if workspace.packages:
        notes += workspace.packages.notes
    return notes + workspace.missing


def result_of(workspace: Workspace) -> Restored:
    """Return how close a synced workspace is to its record."""
    plan = workspace.plan
    has_python = workspace.has_environment
    uncached = list(uncached_revisions(plan.record)) if plan.packages else []
    notes = [*_notes(workspace), *uncached, *untracked_notes(_untracked_not_restored(workspace))]
    command = plan.command(has_python=has_python)
    return Restored(
        code=plan.layout.code,
        venv=plan.layout.venv if has_python else None,
        matches=has_recorded_environment(workspace) and not workspace.missing and not uncached,
        diff=_compare(workspace, with_machine=True),
        notes=list(map(printable, notes)),
        command=command.as_text() if command else None,
        argv=command.argv if command else None,
        cwd=command.cwd if command else None,
        variables=command.variables if command else {},
    )


def restore_into(workspace: Workspace) -> Restored:
    """Sync a workspace that is to stay, and return how close it is to its record."""
    workspace.sync()
    workspace.remove_unpacked()
    return result_of(workspace)


def restore(
    path: EnvironmentConfig | PathLike,
    dest: PathLike,
    *,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    patch: PathLike | bool = True,
    code_only: bool = False,
    installer: str | None = None,
) -> Restored:
    """Rebuild a run's code in `dest/code` and its packages in `dest/venv`, without asking.

    Installing runs the code of the packages that the record names. Raises `NshenvError` if the code
    cannot be restored; anything else that falls short is in the result, whose `matches` is then false.

    Args:
        path: A record, its file, a pack, a checkpoint, or a run's folder.
        repo: A clone or URL to fetch from, in place of the recorded checkout and remote.
        python: The interpreter to build on, in place of one of the recorded version.
        patch: The patch, if it is not beside the record; False restores the commit alone.
        installer: `"uv"` or `"pip"`, in place of the one that installed each package.
    """
    plan = make_plan(
        Run.open(path), dest, repo=repo, python=python, patch=patch, code_only=code_only, installer=installer
    )
    restored = restore_into(Workspace(plan, log_progress))
    if not restored.matches:
        lines = [f"{plan.dest} is not quite the recorded run."]
        if restored.diff:
            lines.append(str(restored.diff))
        _log.warning("%s", "\n".join([*lines, *restored.notes]))
    return restored

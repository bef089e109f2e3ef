"""Rebuilding a run's code, packages and inputs from its record."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._code.archive import member_of
from .._code.code_rule import CodeRule
from .._code.frozen_commit import FrozenCommit
from .._code.patch import untracked_notes
from .._compare.changes import Diff
from .._compare.diff import compare
from .._compare.gaps import blind_spots
from .._model.fields import FieldTable
from .._model.markers import Kind
from .._model.selection import Selection
from .._sections.root import EnvironmentConfig
from .._storage.requirements import OWN_NAME
from .._system import unfinished
from .._system.errors import NshenvError, Progress, describe, log_progress
from .._system.files import PathLike, read_bytes, require_empty_folder
from .._system.folders import is_site_folder
from .._system.text import encodable, listing, printable
from .._system.untrusted import require_safe_value
from . import fetch
from .environment import Builder, capture_of, is_other_build
from .layout import OWN_PARTS
from .needs import clear_way_to, needs_of
from .plan import Plan, make_plan
from .supply import Supply, uncached_revisions

_log = logging.getLogger("nshenv")
_MUST_MATCH = (Kind.CODE, Kind.PYTHON, Kind.PACKAGES, Kind.BUILDS)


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


@dataclass(frozen=True)
class Outcome:
    """A restore's result, and which of its faults a rerun may find mended."""

    restored: Restored
    python: str | None
    missing: list[str]
    """The sources and inputs that are not as recorded."""
    is_same_environment: bool


def _remove_own_parts(dest: Path) -> None:
    """Remove what a restore builds in its destination, and nothing else."""
    for part in (dest / name for name in OWN_PARTS):
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)


def _fetch_code(plan: Plan, unpacked: Path, on_progress: Progress) -> list[str]:
    """Unpack the archive, and build the checkout. Return the patched paths."""
    code, facts = plan.code, plan.archive.facts if plan.archive else {}
    if plan.archive:
        on_progress(f"Unpacking {plan.archive.path}")
        plan.archive.extract(unpacked)
    if code is None:
        plan.layout.code.mkdir()
        return []
    try:
        # A pack has its commits under one key, and the code that was saved with an attempt under another.
        frozen = FrozenCommit.all_in(unpacked, facts.get("repositories") or facts.get("commits", {}))
        bundles = {
            path: unpacked / require_safe_value(name, "subdirectory", "a bundle")
            for path, name in facts.get("bundles", {}).items()
        }
    except (KeyError, TypeError, AttributeError, ValueError):
        raise NshenvError("refusing the pack: its manifest is damaged") from None
    with_archive = replace(code, bundles=bundles, frozen=frozen, is_packed=plan.has_packed_commit)
    stand_ins = fetch.rebuild(plan.layout.code, with_archive, on_progress)
    plan.stand_ins = {name: frozen[name].missing for name in stand_ins}
    plan.code = replace(code, commit=stand_ins.get("", code.commit))
    return fetch.apply(plan.layout.code, code, plan.patch) if plan.patch else []


def _put_added_files(plan: Plan, names: Iterable[str]) -> None:
    """Put files in place that a pack holds beside its code, whether or not the record has their digests."""
    for name in names:
        packed, target = plan.layout.unpacked / member_of(name), plan.layout.place_of(name)
        clear_way_to(target, plan.dest)
        target.unlink(missing_ok=True)
        shutil.copy(packed, target)


def _restore_code(plan: Plan, unpacked: Path, on_progress: Progress, is_new: bool) -> list[str]:
    """As `_fetch_code`. On failure the destination is as it was, so that it can be tried again."""
    try:
        return _fetch_code(plan, unpacked, on_progress)
    except BaseException:
        with contextlib.suppress(OSError):
            _remove_own_parts(plan.dest)
            (plan.dest / unfinished.MARKER).unlink()
            if is_new:
                plan.dest.rmdir()
        raise


def restore_code_alone(plan: Plan, on_progress: Progress) -> None:
    """Build the checkout in a new destination, and leave the archive unpacked beside it."""
    plan.dest.mkdir()
    _fetch_code(plan, plan.layout.unpacked, on_progress)


def _not_restored(plan: Plan, patched: list[str]) -> list[str]:
    """Return the run's untracked files, less those that came back and those already named."""
    untracked = [] if plan.record.git is None else plan.record.git.untracked_files or []
    accounted_for = set(encodable([*patched, *(plan.patch.left_out if plan.patch else ())]))
    rule = CodeRule(plan.layout.code)
    lacking = (
        path
        for path in untracked
        if path not in accounted_for and not os.path.lexists(plan.layout.code / path)
    )
    return [path for path in lacking if not rule.in_output_folder(path)]


def _absent_script(plan: Plan) -> list[str]:
    """Return a message if another tool's patch did not bring back the script that was run."""
    command = plan.command(None) if plan.patch and plan.patch.is_plain else None
    if command is None or len(command.argv) < 2:
        return []
    script = command.argv[1]
    if not script.endswith(".py") or (command.cwd / script).exists():
        return []
    return [f"The script {script} was not tracked by git; wandb keeps a copy in the run's files/code"]


def _compare(plan: Plan, result: EnvironmentConfig, has_packages: bool) -> tuple[Diff, bool, list[str]]:
    """Return what differs from the record, whether all that must match does, and notes on what was let go."""
    record, packages, notes = plan.record, plan.packages, []
    # A pack's editable projects come without their repositories.
    ignore = [f"python_packages.{name}.git" for name in (packages.packed_projects if packages else ())]
    ignore += (f"python_packages.{name}.commit" for name in (packages.packed_wheels if packages else ()))
    ignore += ["run", *([] if plan.code else ["git"])]
    found = result.python_packages or {}
    for name, package in (record.python_packages or {}).items() if has_packages else ():
        if name == OWN_NAME and packages and packages.needs_own_copy and name in found:
            ignore.append(f"python_packages.{name}")
            if found[name].code_build != package.code_build:
                notes.append("nshenv is the copy that made this restore")
        elif not is_other_build(name, package, found.get(name)):
            ignore.append(f"python_packages.{name}.build")
    needed = tuple(map(str, _MUST_MATCH)) if has_packages else ("git.commit_hash", "git.changes_sha256")
    shown = (*needed, Kind.PLATFORM.value, Kind.ACCELERATOR.value) if has_packages else needed
    diff = compare([record, result], ["recorded", "restored"], Selection(shown, tuple(ignore)))
    must_know = Selection(needed, tuple(ignore))
    is_known = not blind_spots(result, FieldTable(EnvironmentConfig), must_know, must_know.counts)
    return diff, is_known and not any(change.kind in _MUST_MATCH for change in diff.changes), notes


def _link_projects_virtualenv(plan: Plan) -> None:
    """Link the new environment to where the old one lay in or beside the checkout, for scripts that name that."""
    old, layout = plan.record.python_executable, plan.layout
    if old is None or old.parent.name != "bin" or not old.is_relative_to(layout.root.parent):
        return
    place = layout.moved(old.parent.parent)
    is_free = not os.path.lexists(place) and not place.is_relative_to(plan.dest / "outside")
    if is_free and place.parent.resolve().is_relative_to(plan.dest.resolve()):
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(plan.layout.venv)


def _carry_out(plan: Plan, on_progress: Progress, is_new: bool) -> Outcome:
    record, code, notes = plan.record, plan.layout.code, list(plan.notes)
    unpacked = plan.layout.unpacked
    patched = _restore_code(plan, unpacked, on_progress, is_new)
    lacking = [name for names in plan.stand_ins.values() for name in names]
    if lacking:
        notes.append(
            f"The saved commit lacks {listing(lacking, 50)}, so a new commit of the rest stands in for it"
        )
    # Those that the patch lacks belong to the code. The others come later, or they could count as changes to it.
    added = set(plan.names_in_manifest("added"))
    added_code = added.intersection(plan.patch.left_out if plan.patch else ())
    _put_added_files(plan, added_code)
    supply = Supply(record, plan.layout, unpacked if plan.archive else None, None, plan.given)
    if plan.code is None and not any(need.is_source for need in needs_of(record, plan.layout)):
        supply.bring_unlisted_sources()
    result = None
    if plan.packages:
        # Only now are the project's files sure to be at hand, and patched.
        plan.learn_from_project(
            lambda name: read_bytes(code / name) if (code / name).is_file() else None,
            [code, plan.layout.root],
        )
        builder = Builder(record, plan.packages, plan.dest, supply.unpacked, on_progress)
        result = builder.build()
        notes += builder.notes
    python = str(result.python_executable) if result is not None else None
    diff, is_same, remarks = _compare(
        plan, capture_of(None, code) if result is None else result, python is not None
    )
    is_same = is_same and not plan.is_incomplete and not plan.stand_ins
    is_same = is_same and (python is not None or plan.packages is None)
    sites = (
        path for path in (result.python_path or () if result is not None else ()) if is_site_folder(path)
    )
    site = next((path for path in sites if path.is_relative_to(plan.dest)), None)
    _put_added_files(plan, added - added_code)
    missing = list(replace(supply, site=site).bring_all(plan.packages is not None, on_progress))
    missing += _absent_script(plan)
    uncached = list(uncached_revisions(record)) if plan.packages else []
    notes += [*remarks, *missing, *uncached, *untracked_notes(_not_restored(plan, patched))]
    if python:
        _link_projects_virtualenv(plan)
    shutil.rmtree(unpacked, ignore_errors=True)
    command = plan.command(python)
    restored = Restored(
        code,
        plan.layout.venv if python else None,
        is_same and not missing and not uncached,
        diff,
        list(map(printable, notes)),
        command.as_text() if command else None,
    )
    if command:
        restored = replace(restored, argv=command.argv, cwd=command.cwd, variables=command.variables)
    return Outcome(restored, python, missing, is_same)


def carry_out(plan: Plan, on_progress: Progress) -> Outcome:
    """Do what a plan says. A destination that a killed restore left is started afresh."""
    is_new = not plan.dest.exists()
    if not unfinished.is_abandoned(plan.dest):
        require_empty_folder(plan.dest)
    try:
        with unfinished.filling(plan.dest):
            _remove_own_parts(plan.dest)
            return _carry_out(plan, on_progress, is_new)
    except OSError as error:
        raise NshenvError(f"cannot restore into {plan.dest}: {describe(error)}") from error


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
        path, dest, repo=repo, python=python, patch=patch, code_only=code_only, installer=installer
    )
    restored = carry_out(plan, log_progress).restored
    if not restored.matches:
        _log.warning(
            "%s", "\n".join([f"{plan.dest} is not quite the recorded run. {restored.diff}", *restored.notes])
        )
    return restored

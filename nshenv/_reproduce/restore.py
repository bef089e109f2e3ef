"""Rebuilding a run's code and packages from its record."""

import contextlib
import logging
import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._compare.changes import Diff
from .._compare.diff import compare
from .._compare.gaps import blind_spots
from .._git.code_rule import CodeRule
from .._git.patch import untracked_notes
from .._model.fields import FieldTable
from .._model.markers import Kind
from .._model.selection import Selection
from .._probes.snapshot import live_code_warnings
from .._sections.root import EnvironmentConfig
from .._system import environ, unfinished
from .._system.errors import NshenvError, describe
from .._system.files import PathLike, require_empty_folder
from .._system.text import encodable, printable
from . import fetch
from .installer import HIDDEN_VARIABLES, Virtualenv
from .plan import Plan, has_unknown_changes, make_plan

_log = logging.getLogger("nshenv")
_MUST_MATCH = (Kind.CODE, Kind.PYTHON, Kind.PACKAGES)
_OWN_PARTS = ("code", "venv", "editable", "environment.yml")
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Restored:
    """What a restore built, and how close that is to the record."""

    code: Path
    venv: Path | None
    matches: bool
    """Whether code, Python and packages are as recorded; with `code_only`, the code."""
    diff: Diff
    """What still differs, the platform and the GPUs included."""
    notes: list[str]
    """What did not come back, and what to do about it."""
    command: str | None
    """The recorded command line, for the restored folders."""


def _remove_own_parts(dest: Path) -> None:
    """Remove what a restore builds in its destination, and nothing else."""
    for part in (dest / name for name in _OWN_PARTS):
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)


def _restore_code(plan: Plan, on_progress: Progress, is_new: bool) -> list[str]:
    """Return the patched paths. On failure the destination is as it was, so that it can be tried again."""
    try:
        fetch.rebuild(plan.dest / "code", plan.code, on_progress)
        return fetch.apply(plan.dest / "code", plan.code, plan.patch) if plan.patch else []
    except BaseException:
        with contextlib.suppress(OSError):
            _remove_own_parts(plan.dest)
            (plan.dest / unfinished.MARKER).unlink()
            if is_new:
                plan.dest.rmdir()
        raise


def _install(plan: Plan, venv: Virtualenv, on_progress: Progress) -> Iterator[str]:
    for folder, code in plan.dependencies.items():
        try:
            fetch.rebuild(folder, code, on_progress)
        except NshenvError as error:
            yield str(error).removesuffix(", or name that clone with --repo")
    failures = venv.install([item for item in plan.requirements if not item.index], on_progress)
    failures |= venv.install([item for item in plan.requirements if item.index], on_progress)
    for name, (folder, is_editable) in plan.projects.items():
        on_progress(f"Installing {name} from {folder}")
        if not folder.resolve().is_relative_to(plan.dest.resolve()):
            failures[name] = f"{folder} is a link that leads out of {plan.dest}"
        elif complaint := venv.try_install("--editable" if is_editable else "--", str(folder)):
            failures[name] = complaint
    for name, complaint in failures.items():
        yield f"{name} would not install; install it yourself into {plan.dest / 'venv'}. {complaint}"


def _command(record: EnvironmentConfig, code: Path, python: str) -> str | None:
    if not record.argv:
        return None
    snapshot = None if record.snapshot is None else record.snapshot.snapshot_dir
    moves = {snapshot: code, None if record.git is None else record.git.root: code}
    if record.python_executable and os.path.isabs(python):
        moves = {record.python_executable.parent: Path(python).parent, **moves}

    def moved(text: str) -> str:
        """An argument, or the value after its `=`, may be a path in the checkout."""
        option, path = re.fullmatch(r"([^/=]*=)?(.*)", text, re.DOTALL).groups("")  # type: ignore[union-attr]
        places = (
            new / Path(path).relative_to(old)
            for old, new in moves.items()
            if old and Path(path).is_relative_to(old)
        )
        return f"{option}{next(places, path)}"

    script, *arguments = record.argv
    if (folder := moved(str(record.cwd))) == str(record.cwd):
        folder = str(code)
        script = script if script.startswith("-") else os.path.normpath(Path(record.cwd or "", script))
    return printable(f"cd {shlex.quote(folder)} && {shlex.join([python, *map(moved, [script, *arguments])])}")


def _not_restored(plan: Plan, patched: list[str]) -> list[str]:
    """The run's untracked files, less those that came back and those already named as too large."""
    untracked = [] if plan.record.git is None else plan.record.git.untracked_files or []
    accounted_for = set(encodable([*patched, *(plan.patch.left_out if plan.patch else ())]))
    rule = CodeRule(plan.dest / "code")
    return [path for path in untracked if path not in accounted_for and not rule.in_output_folder(path)]


def _carry_out(plan: Plan, on_progress: Progress, is_new: bool) -> Restored:
    record, code, notes, python = plan.record, plan.dest / "code", list(plan.notes), None
    patched = _restore_code(plan, on_progress, is_new)
    notes += untracked_notes(_not_restored(plan, patched))
    if plan.conda_file:
        (plan.dest / "environment.yml").write_text(plan.conda_file)
        create = shlex.join(
            ["conda", "env", "create", "-p", f"{plan.dest}/env", "-f", f"{plan.dest}/environment.yml"]
        )
        notes.append(f"The run used conda, so its packages are not installed yet. Go on with: {create}")
    if plan.python:
        on_progress("Building the virtualenv")
        venv = Virtualenv(plan.dest / "venv", plan.python, plan.installer)
        notes += _install(plan, venv, on_progress)
        python = venv.python
    on_progress("Comparing the result with the record")
    result = EnvironmentConfig.from_current_environment(git_root=code, python=python, timeout=300)
    kinds = (*_MUST_MATCH, Kind.PLATFORM, Kind.ACCELERATOR)
    selection = Selection(tuple(map(str, kinds)) if python else ("git.commit_hash", "git.changes_sha256"))
    diff = compare([record, result], ["recorded", "restored"], selection)
    needed = Selection(tuple(map(str, _MUST_MATCH))) if python else selection
    is_unverified = (
        has_unknown_changes(record)
        or live_code_warnings(record)
        or blind_spots(result, FieldTable(EnvironmentConfig), needed, needed.counts)
    )
    matches = not (
        is_unverified or plan.conda_file or any(change.kind in _MUST_MATCH for change in diff.changes)
    )
    venv_folder = plan.dest / "venv" if python else None
    return Restored(
        code,
        venv_folder,
        matches,
        diff,
        list(map(printable, notes)),
        _command(record, code, python or "python"),
    )


def carry_out(plan: Plan, on_progress: Progress) -> Restored:
    """Do what a plan says. A destination that a killed restore left is started afresh."""
    is_new = not plan.dest.exists()
    if not unfinished.is_abandoned(plan.dest):
        require_empty_folder(plan.dest)
    try:
        with unfinished.filling(plan.dest), environ.replaced(HIDDEN_VARIABLES):
            _remove_own_parts(plan.dest)
            return _carry_out(plan, on_progress, is_new)
    except OSError as error:
        raise NshenvError(f"cannot restore into {plan.dest}: {describe(error)}") from error


def restore(
    path: PathLike,
    dest: PathLike,
    *,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    patch: PathLike | bool = True,
    code_only: bool = False,
) -> Restored:
    """Rebuild a record's code in `dest/code` and its packages in `dest/venv`, without asking.

    Installing runs the code of the packages that the record names. Raises `NshenvError` if the code
    cannot be restored; anything else that falls short is in the result, whose `matches` is then false.

    Args:
        repo: A clone or URL to fetch from, in place of the recorded checkout and remote.
        python: The interpreter to build on, in place of one of the recorded version.
        patch: The patch, if it is not beside the record; False restores the commit alone.
    """
    plan = make_plan(path, dest, repo=repo, python=python, patch=patch, code_only=code_only)
    restored = carry_out(plan, lambda step: _log.info("%s", printable(step)))
    if not restored.matches:
        _log.warning(
            "%s", "\n".join([f"{plan.dest} is not quite the recorded run. {restored.diff}", *restored.notes])
        )
    return restored

"""The commits and the source lines between two runs, from a restore of each one's code."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import SITE_PREFIX
from .._code.patch import Limits
from .._code.record_patch import keeping_code, save_with_patch
from .._compare.causes import is_the_project
from .._compare.diff import compare
from .._model.markers import Kind
from .._model.selection import Selection
from .._sections.root import EnvironmentConfig
from .._storage.save import to_document, to_json
from .._system.errors import NshenvError, Progress
from .._system.files import Content
from .._system.text import listing
from .._system.time_limit import deadline_in
from .commits import Commit, commits_between, git_in
from .needs import Need, clear_way_to, find, needs_of
from .plan import Plan, has_unknown_changes, make_plan
from .restore import carry_out

_SIDES = ("a", "b")
_OUTSIDE = "(outside)"
"""The folder under which a diff shows the sources that lay outside the checkout."""
_TIME_FOR_A_PATCH = 60


@dataclass(frozen=True)
class CodeDiff:
    """How the code of a second run differs from that of a first."""

    only_first: list[Commit]
    only_second: list[Commit]
    """The commits that only the second run has, oldest first."""
    patch: bytes
    notes: list[str]
    """What the commits and the patch do not show."""
    differs: bool


def _record_of_here(folder: Path) -> Path:
    """Save the record and the patch of the working directory's checkout."""
    with keeping_code(Limits()) as kept:
        record = EnvironmentConfig.from_current_environment(
            git_root=".", skip=["hardware", "argv", "python_packages"]
        )
    file = Content(folder / "here.json", to_json(record).encode())
    save_with_patch(to_document(record), file, kept, False, deadline_in(_TIME_FOR_A_PATCH))
    return folder / "here.json"


def _sources_of(plan: Plan) -> list[Need]:
    needs = needs_of(plan.record, plan.layout)
    return [need for need in needs if need.is_source and not need.name.startswith(SITE_PREFIX)]


def _lost_sources(plan: Plan) -> list[Need]:
    """Return the loaded sources whose recorded content did not come back."""
    return [
        need for need in _sources_of(plan) if not find(need, [plan.layout.place_of(need.name)], plan.record)
    ]


def _place_of(name: str, plan: Plan) -> Path:
    return plan.layout.place_of(name).relative_to(plan.dest)


def _add_present_sources(run: Plan, here: Plan) -> None:
    """Give the restore of this checkout today's copy of each source of the run that git does not hold."""
    for need in _sources_of(run):
        present, target = here.layout.original(need.name), here.dest / _place_of(need.name, run)
        if present.is_file() and not os.path.lexists(target):
            clear_way_to(target, here.dest)
            shutil.copy(present, target)


def _as_plain_tree(dest: Path, tree: Path, lost: list[Path]) -> None:
    """Move a restore's files to a folder, without git's own and without the `lost`."""
    for file in (dest / name for name in lost):
        if file.is_file() and file.parent.resolve().is_relative_to(dest):
            file.unlink()
    for folder in list(dest.rglob(".git")):
        shutil.rmtree(folder)
    (dest / "code").rename(tree)
    if any(dest.iterdir()):
        dest.rename(tree / _OUTSIDE)


def _unshown(plans: Sequence[Plan], paths: list[str], lost: list[Path]) -> Iterator[str]:
    """Yield a note on each part of the code that the patch does not cover, given the paths that differ."""
    records = [plan.record for plan in plans]
    if lost:
        names = listing(sorted({str(path).removeprefix("code/") for path in lost}))
        yield f"Not shown, since a run's copy of them was not saved: {names}"
    for side, record in zip(("first", "second"), records, strict=True):
        if has_unknown_changes(record):
            yield f"The {side} run may have had uncommitted changes, which its record does not hold"
    installs = {path.split(".")[1] for path in paths if path.startswith("python_packages.")}
    others = [name for name in sorted(installs) if not is_the_project(name, records)]
    if others:
        yield f"These editable installs differ too, and are not shown: {listing(others)}"
    if any(path.startswith("run.sources.<") for path in paths):
        yield "A notebook's cells differ too, and a record holds only their digests"


def code_diff(sources: Sequence[Path], on_progress: Progress) -> CodeDiff:
    """Return the code diff between two records, packs or runs' folders; with one, between it and here."""
    if len(sources) > 2:
        raise NshenvError("--code compares two runs, or one with this checkout")
    with tempfile.TemporaryDirectory(prefix="nshenv-") as name:
        scratch = Path(os.path.realpath(name))
        pair = [*sources, *([] if sources[1:] else [_record_of_here(scratch)])]
        plans = [
            make_plan(source, scratch / f"restored-{side}", code_only=True)
            for source, side in zip(pair, _SIDES, strict=True)
        ]
        for plan in plans:
            carry_out(plan, on_progress)
        only_first, only_second, notes = commits_between(*plans)
        if not sources[1:]:
            _add_present_sources(*plans)
        lost = {_place_of(name, plan): True for plan in plans if plan.patch for name in plan.patch.left_out}
        for plan, other in (plans, plans[::-1]):
            lost |= {
                _place_of(need.name, plan): need not in _sources_of(other) for need in _lost_sources(plan)
            }
        is_source_lost = bool(_lost_sources(plans[0]))
        for plan, side in zip(plans, _SIDES, strict=True):
            _as_plain_tree(plan.dest, scratch / side, list(lost))
        options = (
            "--no-index",
            "--no-prefix",
            "--no-ext-diff",
            "--no-textconv",
            "--no-color",
            "--no-renames",
        )
        patch = git_in(scratch, "diff", *options, "--", *_SIDES, statuses=(0, 1))
    changes = compare([plan.record for plan in plans], list(_SIDES), Selection((Kind.CODE.value,))).changes
    # What only a watch records differs when one run loaded fewer files, which is no difference in code.
    paths = [item.path for item in changes if not (item.path.startswith("run.") and None in item.values)]
    unlike = [place for place, may_differ in lost.items() if may_differ]
    notes += _unshown(plans, paths, unlike)
    has_changed_since = not sources[1:] and is_source_lost
    return CodeDiff(only_first, only_second, patch, notes, bool(patch or paths or has_changed_since))

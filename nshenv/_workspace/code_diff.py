"""`diff --code`: the commits and the source lines between two runs, from a workspace for each."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._code.patch import Limits
from .._code.record_patch import keeping_code, save_with_patch
from .._compare.compare import compare
from .._compare.rule import Rule
from .._model.document import to_json
from .._sections.capture import capture_document
from .._storage.run import Run
from .._system.errors import NshenvError, Progress
from .._system.files import Content
from .._system.text import listing
from .._system.time_limit import deadline_in
from .git import Commit, join_histories, log, try_git
from .inputs import RecordedFile, copy_file, find_copy
from .plan import Plan, has_unknown_changes, make_plan
from .workspace import Workspace

_SIDES = ("a", "b")
_OUTSIDE = "(outside)"
"""The folder under which a diff shows the sources that lay outside the checkout."""
_DIFF = ("diff", "--no-index", "--no-prefix", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames")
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


def _record_here(file: Path) -> Path:
    """Save the record and the patch of the working directory's checkout."""
    with keeping_code(Limits()) as kept:
        document = capture_document(git_root=".", skip=["hardware", "argv", "python_packages"])
    content = Content(file, to_json(document).encode())
    save_with_patch(document, content, kept, False, deadline_in(_TIME_FOR_A_PATCH))
    return file


def _commits_between(first: Workspace, second: Workspace) -> tuple[list[Commit], list[Commit], list[str]]:
    """Return the commits that only the first has, those that only the second has, and notes."""
    old = first.head()
    new = second.head()
    if not old or not new or old == new:
        return [], [], []
    # A pack holds one commit, and would cut short the history of the repository that fetched it.
    whole, other = (first, second) if second.plan.has_packed_commit else (second, first)
    folder = whole.layout.code
    if join_histories(folder, other.layout.code, (old, new)):
        return log(folder, f"{new}..{old}"), log(folder, f"{old}..{new}"), []
    note = "Only each run's own commit is listed: no history at hand joins them, and a pack holds none"
    return log(folder, "--no-walk", old), log(folder, "--no-walk", new), [note]


def _sources_of(plan: Plan) -> list[RecordedFile]:
    return [file for file in plan.files if file.is_source and not file.is_in_package]


def _lost_sources(plan: Plan) -> list[RecordedFile]:
    """Return the loaded sources whose recorded content did not come back."""
    sources = _sources_of(plan)
    return [file for file in sources if not find_copy(file, [plan.layout.place_of(file.name)], plan.record)]


def _place_of(name: str, plan: Plan) -> Path:
    return plan.layout.place_of(name).relative_to(plan.dest)


def _add_present_sources(run: Plan, here: Plan) -> None:
    """Give the workspace of this checkout today's copy of each source of the run that git does not hold."""
    for file in _sources_of(run):
        present = here.layout.original(file.name)
        target = here.dest / _place_of(file.name, run)
        if present.is_file() and not os.path.lexists(target):
            copy_file(present, target, here.layout)


def _lost_files(first: Workspace, second: Workspace) -> dict[Path, bool]:
    """Return the files that either workspace lacks, and whether each may differ between the runs."""
    lost = {}
    for workspace in (first, second):
        patch = workspace.plan.patch
        for name in patch.left_out if patch else ():
            lost[_place_of(name, workspace.plan)] = True
    for plan, other in ((first.plan, second.plan), (second.plan, first.plan)):
        others_sources = set(_sources_of(other))
        for file in _lost_sources(plan):
            lost[_place_of(file.name, plan)] = file not in others_sources
    return lost


def _move_files(workspace: Workspace, folder: Path, lost: list[Path]) -> None:
    """Move a workspace's files to a folder, without git's own and without the `lost`."""
    dest = workspace.plan.dest
    workspace.remove_unpacked()
    for name in lost:
        if (dest / name).is_file() and (dest / name).parent.resolve().is_relative_to(dest):
            (dest / name).unlink()
    for repository in list(dest.rglob(".git")):
        shutil.rmtree(repository)
    workspace.layout.code.rename(folder)
    if any(dest.iterdir()):
        dest.rename(folder / _OUTSIDE)


def _is_own_checkout(name: str, run: Run) -> bool:
    """Return whether a package is an editable install of the run's own checkout."""
    package = (run.record.python_packages or {}).get(name)
    if package is None or package.git is None or run.record.git is None:
        return False
    return package.git.root == run.record.git.root


def _not_shown(runs: Sequence[Run], paths: list[str], lost: list[Path]) -> Iterator[str]:
    """Yield a note on each part of the code that the patch does not cover, given the paths that differ."""
    if lost:
        names = listing(sorted({str(path).removeprefix("code/") for path in lost}))
        yield f"Not shown, since a run's copy of them was not saved: {names}"
    for side, run in zip(("first", "second"), runs, strict=True):
        if has_unknown_changes(run):
            yield f"The {side} run may have had uncommitted changes, which its record does not hold"
    installs = {path.split(".")[1] for path in paths if path.startswith("python_packages.")}
    others = [name for name in sorted(installs) if not all(_is_own_checkout(name, run) for run in runs)]
    if others:
        yield f"These editable installs differ too, and are not shown: {listing(others)}"
    if any(path.startswith("run.sources.<") for path in paths):
        yield "A notebook's cells differ too, and a record holds only their digests"


def code_diff(sources: Sequence[Path], say: Progress) -> CodeDiff:
    """Return the code diff between two records, packs or runs' folders; with one, between it and here."""
    if len(sources) > 2:
        raise NshenvError("--code compares two runs, or one with this checkout")
    is_with_here = len(sources) == 1
    with tempfile.TemporaryDirectory(prefix="nshenv-") as name:
        scratch = Path(os.path.realpath(name))
        if is_with_here:
            sources = [*sources, _record_here(scratch / "here.json")]
        runs = list(map(Run.open, sources))
        first = Workspace(make_plan(runs[0], scratch / "first", code_only=True), say)
        second = Workspace(make_plan(runs[1], scratch / "second", code_only=True), say)
        first.sync()
        second.sync()
        only_first, only_second, notes = _commits_between(first, second)
        if is_with_here:
            _add_present_sources(first.plan, second.plan)
        has_changed_since = is_with_here and bool(_lost_sources(first.plan))
        lost = _lost_files(first, second)
        _move_files(first, scratch / _SIDES[0], list(lost))
        _move_files(second, scratch / _SIDES[1], list(lost))
        result = try_git(scratch, *_DIFF, "--", *_SIDES)
        patch = result.out if result.code == 1 else result.output()
    changes = compare([run.facts for run in runs], Rule(("code",), include=("unused",)), list(_SIDES)).changes
    # What only a watch records differs when one run loaded fewer files, which is no difference in code.
    paths = [item.path for item in changes if not (item.path.startswith("run.") and None in item.values)]
    notes += _not_shown(runs, paths, [place for place, may_differ in lost.items() if may_differ])
    return CodeDiff(only_first, only_second, patch, notes, bool(patch or paths or has_changed_since))

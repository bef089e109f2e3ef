"""`diff --code`: the commits and the source lines between two runs, from a workspace for each."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._code.patch_builder import save_with_patch
from .._code.worktree import KeptCode, Limits, keeping_code
from .._compare.compare import compare
from .._compare.rule import Rule
from .._model.document import to_json
from .._sections.capture import capture_document
from .._storage.run import Run
from .._system.errors import NshenvError
from .._system.files import Content
from .._system.text import listing
from .._system.time_limit import deadline_in
from .checkout import Commit, join_histories, log, try_git
from .plan import has_unknown_changes
from .workspace import Workspace

_OUTSIDE = "(outside)"
"""The folder under which a diff shows the sources that lay outside the checkout."""
_DIFF = ("diff", "--no-index", "--no-prefix", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames")
_TIME_FOR_A_PATCH = 60


class CodeDiff(NamedTuple):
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
    with keeping_code(KeptCode(Limits())) as kept:
        document = capture_document(git_root=".", skip=["hardware", "argv", "python_packages"])
    content = Content(file, to_json(document).encode())
    save_with_patch(document, content, kept, False, deadline_in(_TIME_FOR_A_PATCH))
    return file


def _commits_between(first: Workspace, second: Workspace) -> tuple[list[Commit], list[Commit], list[str]]:
    """Return the commits that only the first has, those that only the second has, and notes."""
    old = first.head
    new = second.head
    if not old or not new or old == new:
        return [], [], []
    # A pack holds one commit, and would cut short the history of the repository that fetched it.
    whole, other = (first, second) if second.has_packed_commit else (second, first)
    if join_histories(whole.code, other.code, (old, new)):
        return log(whole.code, f"{new}..{old}"), log(whole.code, f"{old}..{new}"), []
    note = "Only each run's own commit is listed: no history at hand joins them, and a pack holds none"
    return log(whole.code, "--no-walk", old), log(whole.code, "--no-walk", new), [note]


def _place_of(name: str, plan: Workspace) -> Path:
    return plan.place_of(name).relative_to(plan.dest)


def _add_present_sources(run: Workspace, here: Workspace) -> None:
    """Give the workspace of this checkout today's copy of each source of the run that git does not hold."""
    for file in run.files:
        present = here.original(file.name)
        target = here.dest / _place_of(file.name, run)
        if file.is_source and not file.is_in_package and present.is_file() and not os.path.lexists(target):
            here.copy_in(present, target)


def _lost_files(first: Workspace, second: Workspace) -> dict[Path, bool]:
    """Return the files that either workspace lacks, and whether each may differ between the runs."""
    lost = {_place_of(name, plan): True for plan in (first, second) for name in plan.left_out}
    for workspace, other in ((first, second), (second, first)):
        for file in workspace.missing:
            if file.is_source:
                lost[_place_of(file.name, workspace)] = file not in other.files
    return lost


def _move_files(plan: Workspace, folder: Path, lost: Iterable[Path]) -> None:
    """Move a workspace's files to a folder, without git's own and without the `lost`."""
    for name in lost:
        if (plan.dest / name).is_file() and plan.holds((plan.dest / name).parent):
            (plan.dest / name).unlink()
    for repository in list(plan.dest.rglob(".git")):
        shutil.rmtree(repository)
    plan.code.rename(folder)
    if any(plan.dest.iterdir()):
        plan.dest.rename(folder / _OUTSIDE)


def _is_own_checkout(name: str, run: Run) -> bool:
    """Return whether a package is an editable install of the run's own checkout."""
    root = run.facts.value("git", "root")
    return root is not None and root == run.facts.value("python_packages", name, "git", "root")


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


def code_diff(sources: Sequence[Path]) -> CodeDiff:
    """Return the code diff between two records, packs or runs' folders; with one, between it and here."""
    if len(sources) > 2:
        raise NshenvError("--code compares two runs, or one with this checkout")
    is_with_here = len(sources) == 1
    with tempfile.TemporaryDirectory(prefix="nshenv-") as name:
        scratch = Path(os.path.realpath(name))
        if is_with_here:
            sources = [*sources, _record_here(scratch / "here.json")]
        runs = list(map(Run.open, sources))
        first = Workspace(runs[0], scratch / "first", code_only=True)
        second = Workspace(runs[1], scratch / "second", code_only=True)
        for workspace in (first, second):
            workspace.sync(lambda _: None)  # A status line would hide git's request for a password.
        only_first, only_second, notes = _commits_between(first, second)
        if is_with_here:
            _add_present_sources(first, second)
        has_changed_since = is_with_here and any(file.is_source for file in first.missing)
        lost = _lost_files(first, second)
        _move_files(first, scratch / "a", lost)
        _move_files(second, scratch / "b", lost)
        result = try_git(scratch, *_DIFF, "--", "a", "b")
        patch = result.out if result.code == 1 else result.output()
    changes = compare([run.facts for run in runs], Rule(("code",), include=("unused",)), ["a", "b"]).changes
    # What only a watch records differs when one run loaded fewer files, which is no difference in code.
    paths = [item.path for item in changes if not (item.path.startswith("run.") and None in item.values)]
    notes += _not_shown(runs, paths, [place for place, may_differ in lost.items() if may_differ])
    return CodeDiff(only_first, only_second, patch, notes, bool(patch or paths or has_changed_since))

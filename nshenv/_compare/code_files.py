"""The files behind a changed commit, and behind changed uncommitted edits."""

import os
import re
from collections.abc import Iterable, Sequence

from .._code import commands, output
from .._code.patch import Patch, digest_in, not_uploaded, patch_path_for
from .._model.paths import dotted
from .._system.errors import NshenvError
from .._system.time_limit import deadline_in
from .causes import COMMIT, EDITS, uncommitted_code
from .change import Change
from .sources import Named

_TIME_FOR_GIT = 3.0
_COMMIT_ID = re.compile(r"[0-9a-f]{40,64}")
_SOURCES = "run.sources."


def _between_commits(named: Sequence[Named], commits: list[str]) -> list[str]:
    """Return the files that differ between two commits, if a checkout that has both is at hand."""
    if not all(_COMMIT_ID.fullmatch(str(commit)) for commit in commits):
        return []
    roots = [item.record.git.root for item in named if item.record.git is not None]
    for root in dict.fromkeys([*map(str, filter(None, roots)), "."]):
        try:
            arguments = ("diff-tree", "-r", "-z", "--name-only", *commits, "--")
            names = commands.run(root, *arguments, deadline=deadline_in(_TIME_FOR_GIT))
        except NshenvError:
            continue
        return os.fsdecode(names).split("\0")[:-1]
    return []


def _edits_by_file(item: Named) -> dict[str, object] | None:
    """Return what a record's patch does to each file; None if the patch is not beside the record."""
    digest = None if item.record.git is None else item.record.git.changes_sha256
    if digest is None:
        return {}
    if item.file is None:
        return None
    beside = patch_path_for(item.file)
    file = next((file for file in (beside, not_uploaded(beside)) if digest_in(file) == digest), None)
    if file is None:
        return None
    try:
        patch = Patch.read(file)
        parts = re.split(rb"(?m)^(?=diff --git )", patch.body)[1:]
        return {output.parse_diff_start(part.partition(b"\n")[0]): part for part in parts} | patch.left_out
    except (NshenvError, ValueError):
        return None


def _between_edits(named: Sequence[Named]) -> list[str]:
    """Return the files whose uncommitted edits differ; without the patches, all that have such edits."""
    first, second = map(_edits_by_file, named) if len(named) == 2 else (None, None)
    if first is None or second is None:
        return sorted({name for item in named for name in uncommitted_code(item.record)})
    return sorted(name for name in first | second if first.get(name) != second.get(name))


def files_behind(changes: Iterable[Change], named: Sequence[Named]) -> dict[str, list[str]]:
    """Return the files of the change of commit and of edits, by its path. Those that a run loaded come first."""
    by_path = {change.path: change for change in changes}
    loaded = [path.removeprefix(_SOURCES) for path in by_path if path.startswith(_SOURCES)]
    files = {dotted(EDITS): _between_edits(named)} if dotted(EDITS) in by_path else {}
    if dotted(COMMIT) in by_path and len(named) == 2:
        files[dotted(COMMIT)] = _between_commits(named, by_path[dotted(COMMIT)].values)
    return {path: sorted(names, key=lambda name: name not in loaded) for path, names in files.items()}

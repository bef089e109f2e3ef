"""Which changes are causes. Others only follow from one, or are changes to what no run used."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from .._code.code_rule import CodeRule
from .._model.markers import Kind
from .._model.paths import FieldPath
from .._probes.metadata import local_path
from .._storage.facts import Facts
from .change import Change

Changes = Mapping[FieldPath, Change]

COMMIT: FieldPath = ("git", "commit_hash")
EDITS: FieldPath = ("git", "changes_sha256")


def _uncommitted_code(facts: Facts) -> dict[str, str]:
    """Return the files behind a record's digest of its uncommitted changes, each with a digest of its own."""
    listed = {path[2]: digest for path, digest in facts.values_under("git", "changed_code").items()}
    if listed or not facts.value(*EDITS):
        return listed
    # The record does not list them, so any dirty file may be behind any change of its digest.
    untracked = filter(CodeRule.has_code_name, facts.value("git", "untracked_files") or ())
    return dict.fromkeys([*(facts.value("git", "changed_files") or ()), *untracked], facts.value(*EDITS))


def edited_files(records: Sequence[Facts]) -> list[str]:
    """Return the files whose uncommitted changes are not the same in all records."""
    tables = [_uncommitted_code(facts) for facts in records]
    return [name for name in sorted(set().union(*tables)) if len({table.get(name) for table in tables}) > 1]


def _told_by(paths: Sequence[FieldPath], change: Change, changes: Changes) -> bool:
    """Return whether records that agree at some paths, of which one has changed, always agree in this change."""
    causes = [changes[path] for path in paths if path in changes]
    unknown = set(change.unknown)
    if not causes or any(not unknown.issuperset(cause.unknown) for cause in causes):
        return False
    seen: dict[str, str] = {}
    for index, value in enumerate(change.values):
        given = repr([cause.values[index] for cause in causes])
        if index not in unknown and seen.setdefault(given, repr(value)) != repr(value):
            return False
    return True


def is_echo(path: FieldPath, changes: Changes) -> bool:
    """Return whether a change says nothing new, and so is left out: the build of an upgraded package, and the like."""
    change = changes[path]
    if path[-1] == "code_build" or path[-3:-1] == ("git", "changed_code"):
        return True
    if path[:2] == ("run", "torch_switches"):
        return ("torch", path[2]) in changes and changes["torch", path[2]].values == change.values
    if path[0] == "inputs":
        digests = [(*path[:2], name) for name in ("sha256", "sample_sha256", "revision")]
        if not change.is_significant:
            return any(digest in changes for digest in digests)
        return path[-1] == "sample_sha256" and _told_by(digests[:1], change, changes)
    if path[0] == "python_packages" or path[:2] == ("conda", "packages"):
        version = (*path[: 2 if path[0] == "python_packages" else 3], "version")
        if not change.is_significant:
            return version in changes
        return change.kind is Kind.BUILDS and path[-1] == "build" and _told_by([version], change, changes)
    return False


class _Causes:
    def __init__(self, changes: Changes, records: Sequence[Facts]) -> None:
        self._changes = changes
        self._records = records
        self._uncommitted = set(edited_files(records)) if EDITS in changes else set()
        self._has_other_arguments = any(path[:2] == ("run", "arguments") for path in changes)

    def _of_source(self, name: str) -> list[FieldPath]:
        """Return what would tell of a change in a file, given its path from the checkout."""
        if os.path.isabs(name) or name.startswith(("../", "<")):
            return []
        return [COMMIT, EDITS] if COMMIT in self._changes or name in self._uncommitted else []

    def _of_class(self, role: str) -> list[FieldPath]:
        first = self._records[0]
        is_one_class = len({facts.value(role, "full_name") for facts in self._records}) == 1
        if not is_one_class or not all(facts.value(role, "source_file_path") for facts in self._records):
            return []
        package = canonicalize_name((first.value(role, "module") or "").partition(".")[0])
        causes: list[FieldPath] = [("python_packages", package, "version")]
        root = first.value("git", "root")
        file = first.value(role, "source_file_path")
        if root and "site-packages" not in Path(file).parts:
            causes += self._of_source(os.path.relpath(file, root))
        return causes

    def _possible_causes(self, path: FieldPath) -> list[FieldPath]:
        match path:
            case ("python_packages", name, "git", *rest):
                # The project may be an editable install of its own checkout.
                roots = [
                    (facts.value(*path[:3], "root"), facts.value("git", "root")) for facts in self._records
                ]
                return [("git", *rest)] if all(root and root == own for root, own in roots) else []
            case ("config" | "model" | "datamodule" as role, "source_sha256"):
                return self._of_class(role)
            case ("run", "sources", name):
                return self._of_source(name)
            case ("loaded_sources", name):
                return [("run", "sources", name), *self._of_source(name)]
            case ("run", "arguments", flag):
                return [("params", flag.lstrip("-+").replace("-", "_"))]
            case ("run", "torch_seed"):
                return [("seed",)]
            case ("run", "seeds", _):
                return [("seed",), ("run", "torch_seed")]
            case ("run", "caches", _):
                return [other for other in self._changes if other[0] == "inputs" and other[-1] == "sha256"]
            case ("git", "changed_files"):
                return [EDITS]
            case ("torch", "version"):
                return [("python_packages", "torch", "version")]
            case ("conda", "packages", name, "version"):
                return [("python_packages", canonicalize_name(name), "version")]
        return []

    def is_repeat(self, path: FieldPath) -> bool:
        if path in (("argv",), ("run", "command")):
            return self._has_other_arguments
        if path == ("run", "steps"):
            return any(other[:2] in (("run", "outputs"), ("run", "metrics")) for other in self._changes)
        return _told_by(self._possible_causes(path), self._changes[path], self._changes)


def repeats_among(changes: Changes, records: Sequence[Facts]) -> list[FieldPath]:
    """Return the changes whose cause another change tells. They get no row in a report, and no column in `ls`."""
    causes = _Causes(changes, records)
    # What the user asked to count keeps its row.
    return [path for path, change in changes.items() if not change.is_included and causes.is_repeat(path)]


def unused_among(changes: Changes, records: Sequence[Facts], read_the_same: bool) -> set[FieldPath]:
    """Return the changes to packages that no run loaded, and to commits and edits if all ran the same code.

    Args:
        read_the_same: Whether the runs' sources and configs are equal.
    """
    used = {name for facts in records for name in facts.value("run", "packages")}
    rebuilt = {path[1] for path in changes if path[0] == "python_packages" and path[2:] == ("build",)} & used
    ran_the_same_code = read_the_same
    for facts, name in itertools.product(records, rebuilt):
        # A package that was installed from the checkout holds a copy of its code.
        folder = local_path(facts.value("python_packages", name, "url"))
        if folder and facts.value("git", "root") and folder.is_relative_to(facts.value("git", "root")):
            ran_the_same_code = False

    def is_unused_package(name: str) -> bool:
        is_installed = any(facts.value("python_packages", name, "version") for facts in records)
        return is_installed and name not in used

    def is_unused(path: FieldPath) -> bool:
        match path:
            case ("python_packages", name, "git" | "source_sha256", *_):
                return name not in used or ran_the_same_code
            case ("python_packages", name, *_):
                return name not in used
            case ("conda", "packages", name, *_):
                # Of conda's other packages, such as a compiler's runtime, no import tells.
                return is_unused_package(canonicalize_name(name))
            case ("torch", *_):
                return is_unused_package("torch")
            case ("git", *_):
                return ran_the_same_code
        return False

    return {path for path, change in changes.items() if change.is_significant and is_unused(path)}

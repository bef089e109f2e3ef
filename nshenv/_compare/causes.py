"""Which changes only repeat another, so that a report gives one row to each cause. JSON keeps them all."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from .._code.code_rule import CodeRule
from .._model.paths import FieldPath
from .._sections.root import EnvironmentConfig
from .change import Change

COMMIT: FieldPath = ("git", "commit_hash")
EDITS: FieldPath = ("git", "changes_sha256")
_CLASSES = ("config", "model", "datamodule")


def uncommitted_code(record: EnvironmentConfig) -> list[str]:
    """Return the files that may be behind a record's digest of its uncommitted changes."""
    git = record.git
    if git is None or not git.changes_sha256:
        return []
    return [*(git.changed_files or ()), *filter(CodeRule.has_code_name, git.untracked_files or ())]


def parameter_for(flag: str) -> FieldPath:
    """Return the path of the parameter that an argument such as `--batch-size` would set."""
    return "params", flag.lstrip("-+").replace("-", "_")


def _root_of(record: EnvironmentConfig) -> Path | None:
    return None if record.git is None else record.git.root


def is_the_project(name: str, records: Sequence[EnvironmentConfig]) -> bool:
    """Return whether a package is, in every record, an editable install of that record's own checkout."""
    for record in records:
        package = (record.python_packages or {}).get(name)
        if package is None or package.git is None or package.git.root != _root_of(record):
            return False
    return True


class _Causes:
    def __init__(self, changes: Mapping[FieldPath, Change], records: Sequence[EnvironmentConfig]) -> None:
        self._changes, self._records = changes, records
        self._uncommitted = {name for record in records for name in uncommitted_code(record)}

    def _agrees_with(self, other: FieldPath, change: Change) -> bool:
        """Return whether another path changed in the same way. An argument's text stands for its value."""
        twin = self._changes.get(other)
        return twin is not None and list(map(str, twin.values)) == list(map(str, change.values))

    def _is_of_changed_code(self, name: str) -> bool:
        """Return whether the row of the commit or of the edits covers a file, given its path from the root."""
        if os.path.isabs(name) or name.startswith(("../", "<")):
            return False
        return COMMIT in self._changes or (EDITS in self._changes and name in self._uncommitted)

    def _class_follows_its_file(self, role: str) -> bool:
        classes = [getattr(record, role) for record in self._records]
        if any(item is None or not item.source_file_path for item in classes):
            return False
        if len({item.full_name for item in classes}) > 1:
            return False
        package = canonicalize_name((classes[0].module or "").partition(".")[0])
        if ("python_packages", package, "version") in self._changes:
            return True
        root, file = _root_of(self._records[0]), classes[0].source_file_path
        if root is None or "site-packages" in file.parts:
            return False
        return self._is_of_changed_code(os.path.relpath(file, root))

    def is_repeat(self, path: FieldPath, change: Change) -> bool:
        """Return whether another change tells the cause of this one."""
        if path[0] == "python_packages" and path[2] == "git":
            return is_the_project(path[1], self._records) and self._agrees_with(path[2:], change)
        if path[0] in _CLASSES and path[1] == "source_sha256":
            return self._class_follows_its_file(path[0])
        if path[:2] == ("run", "sources"):
            return self._is_of_changed_code(path[2])
        if path[:2] == ("run", "arguments"):
            return self._agrees_with(parameter_for(path[2]), change)
        if path in (("argv",), ("run", "command")):
            return any(other[:2] == ("run", "arguments") for other in self._changes)
        if path == ("git", "changed_files"):
            return EDITS in self._changes
        if path == ("torch", "version"):
            return ("python_packages", "torch", "version") in self._changes
        if path[:2] == ("conda", "packages") and path[-1] == "version":
            return self._agrees_with(("python_packages", canonicalize_name(path[2]), "version"), change)
        return path == ("run", "torch_seed") and self._agrees_with(("seed",), change)


def repeats_among(
    changes: Mapping[FieldPath, Change], records: Sequence[EnvironmentConfig]
) -> Iterator[FieldPath]:
    """Yield the path of each change whose cause another change tells."""
    causes = _Causes(changes, records)
    # What the user asked to count keeps its row.
    return (path for path, item in changes.items() if not item.is_included and causes.is_repeat(path, item))

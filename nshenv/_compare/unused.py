"""Which differences between watched runs neither run can have felt."""

from collections.abc import Mapping, Sequence, Set

from packaging.utils import canonicalize_name

from .._model.knowledge import failed_paths
from .._model.paths import FieldPath
from .._probes.distributions import local_path
from .._sections.root import EnvironmentConfig
from .change import Change


def were_watched_whole(records: Sequence[EnvironmentConfig]) -> bool:
    """Return whether each record's watch saw its run to the end, and missed nothing that it knows of."""
    runs = [record.run for record in records]
    return all(run is not None and run.packages is not None and not run.unseen for run in runs)


def _read_the_same(records: Sequence[EnvironmentConfig], alike: Set[FieldPath]) -> bool:
    """Return whether every source and input is known, and equal in all or else among the `alike`."""
    if any(path.startswith(("run.sources", "inputs")) for record in records for path in failed_paths(record)):
        return False

    def contents(record: EnvironmentConfig) -> dict[FieldPath, object]:
        inputs, sources = record.inputs or {}, record.run.sources or {}
        found: dict[FieldPath, object] = {
            ("run", "sources", name): digest for name, digest in sources.items()
        }
        found |= {
            ("inputs", name): (item.sha256, item.sample_sha256, item.revision)
            for name, item in inputs.items()
        }
        return {path: value for path, value in found.items() if path not in alike}

    return all(contents(record) == contents(records[0]) for record in records[1:])


def _is_from_checkout(name: str, record: EnvironmentConfig) -> bool:
    """Return whether a package was installed from the record's checkout, and so holds a copy of its code."""
    package, root = (record.python_packages or {}).get(name), getattr(record.git, "root", None)
    folder = None if package is None else local_path(package.url)
    return bool(folder and root and folder.is_relative_to(root))


def unused_among(
    changes: Mapping[FieldPath, Change], records: Sequence[EnvironmentConfig], alike: Set[FieldPath]
) -> set[FieldPath]:
    """Return the paths of the changes to packages that no run used, and to commits if all ran the same code."""
    if not were_watched_whole(records):
        return set()
    used = {name for record in records for name in record.run.packages}
    installed = {name for record in records for name in record.python_packages or ()}
    rebuilt = {path[1] for path in changes if path[0] == "python_packages" and path[2:] == ("build",)} & used
    is_same_code = _read_the_same(records, alike) and not any(
        _is_from_checkout(name, record) for name in rebuilt for record in records
    )

    def is_unused(path: FieldPath) -> bool:
        if path[0] == "python_packages":
            return path[1] not in used or (is_same_code and path[2] == "git")
        if path[:2] == ("conda", "packages"):
            # Of conda's other packages, such as a compiler's runtime, no import tells.
            return canonicalize_name(path[2]) in installed - used
        if path[0] == "torch":
            return "torch" in installed - used
        return path[0] == "git" and is_same_code

    return {path for path, change in changes.items() if change.is_significant and is_unused(path)}

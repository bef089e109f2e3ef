"""Files that are the same and lay elsewhere in each run: in its own folder, or staged outside the checkout."""

import os
from collections.abc import Mapping, Sequence

from .._model.paths import FieldPath
from .._sections.root import EnvironmentConfig
from .run_fields import run_field


def _moved(tables: Sequence[Mapping[str, object]], run_dirs: tuple[str, ...]) -> set[str]:
    """Return the paths that not all tables have, where each has one file of that name and digest."""
    places: dict[tuple[str, object], list[list[str]]] = {}
    for index, table in enumerate(tables):
        for path, digest in table.items():
            if digest and path.startswith(("/", *run_dirs)) and not all(path in other for other in tables):
                places.setdefault((os.path.basename(path), digest), [[] for _ in tables])[index].append(path)
    return {
        paths[0] for found in places.values() if all(len(paths) == 1 for paths in found) for paths in found
    }


def moved_files(records: Sequence[EnvironmentConfig]) -> set[FieldPath]:
    """Return the paths of the inputs and sources that differ only in where they lay."""
    inputs = [record.inputs or {} for record in records]
    sources = [run_field(record, "sources") or {} for record in records]
    folders = ((record.base_dir, record.git.root if record.git is not None else None) for record in records)
    run_dirs = tuple(f"{os.path.relpath(folder, root)}/" for folder, root in folders if folder and root)
    digests = [{name: item.sha256 or item.sample_sha256 for name, item in table.items()} for table in inputs]
    return {("inputs", name) for name in _moved(digests, run_dirs)} | {
        ("run", "sources", name) for name in _moved(sources, run_dirs)
    }

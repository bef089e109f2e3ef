"""Files outside the checkout that lay elsewhere in each run and are the same, as data staged for a job is."""

import os
from collections.abc import Mapping, Sequence

from .._model.annotations import our_value
from .._model.paths import FieldPath
from .._sections.root import EnvironmentConfig


def _moved(tables: Sequence[Mapping[str, object]]) -> set[str]:
    """Return the paths that not all tables have, where each has one file of that name and digest."""
    places: dict[tuple[str, object], list[list[str]]] = {}
    for index, table in enumerate(tables):
        for path, digest in table.items():
            if digest and os.path.isabs(path) and not all(path in other for other in tables):
                places.setdefault((os.path.basename(path), digest), [[] for _ in tables])[index].append(path)
    return {
        paths[0] for found in places.values() if all(len(paths) == 1 for paths in found) for paths in found
    }


def moved_files(records: Sequence[EnvironmentConfig]) -> set[FieldPath]:
    """Return the paths of the inputs and sources that differ only in where they lay."""
    inputs = [our_value(record, "inputs") or {} for record in records]
    sources = [getattr(our_value(record, "run"), "sources", None) or {} for record in records]
    digests = [{name: item.sha256 or item.sample_sha256 for name, item in table.items()} for table in inputs]
    return {("inputs", name) for name in _moved(digests)} | {
        ("run", "sources", name) for name in _moved(sources)
    }

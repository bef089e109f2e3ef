"""A run's metrics: what it declared or its trainer logged, and the last numbers in the tables that it wrote."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from .._regex import regex
from .._storage.values import TABLES, Number, metrics_in

_MOST_FILES = 30
_MOST_METRICS = 300
# Their numbers are settings or data.
_NO_METRICS = regex(
    r"(?i)conf|cfg|token|vocab|args|param|setting|option|index|meta|manifest|_info|split|label|^environment|mapping"
)
_TRAINERS_STATE = "trainer_state.json"
_TRAINERS_OWN = regex(r"(all|train|eval|test|predict)_results\.json")
"""`Trainer` writes the same numbers into several of these."""
_SETTINGS_OF_TRAINER = regex(
    r"stateful_callbacks\.|(eval|logging|save|max)_steps$|num_train_epochs$|train_batch_size$"
)


def _newest_of_each_name(paths: Iterable[str]) -> list[str]:
    """Return the tables among some files, oldest first. Of those in a series of checkpoints, only the last."""
    by_name: dict[str, str] = {}
    with_times = []
    for path in paths:
        if path.endswith(TABLES) and not _NO_METRICS.search(os.path.basename(path)):
            with contextlib.suppress(OSError):
                with_times.append((os.stat(path).st_mtime_ns, path))
    for _, path in sorted(with_times):
        series = re.sub(r"[0-9]+", "0", path)
        by_name.pop(series, None)
        by_name[series] = path
    return list(by_name.values())[-_MOST_FILES:]


def metrics_of(paths: Iterable[str], logged: Mapping[str, Number]) -> dict[str, Number]:
    """Return a run's metrics, given the files that it wrote. A name that two files have gets theirs in front."""
    tables: dict[str, dict[str, Number]] = {}
    for path in _newest_of_each_name(paths):
        name = os.path.basename(path)
        numbers = metrics_in(path)
        if name == _TRAINERS_STATE:
            numbers = {key: value for key, value in numbers.items() if not _SETTINGS_OF_TRAINER.match(key)}
        if name == _TRAINERS_STATE or _TRAINERS_OWN.fullmatch(name):
            tables.setdefault("", {}).update(numbers)
            continue
        label = os.path.splitext(name)[0]
        tables[f"{os.path.basename(os.path.dirname(path))}/{label}" if label in tables else label] = numbers
    metrics = tables.pop("", {}) | dict(logged)
    from_files = {}
    for label, numbers in tables.items():
        for key, value in numbers.items():
            if key not in metrics:
                is_shared = sum(key in other for other in tables.values()) > 1
                from_files[f"{label}/{key}" if is_shared else key] = value
    return dict(list((metrics | from_files).items())[:_MOST_METRICS])

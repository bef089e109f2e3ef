"""Telling the watches that enclose this process what the run is given."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._observer.observer import observers
from .._system.errors import describe
from .._system.files import PathLike
from .._system.time_limit import deadline_in, or_warning

Paths = PathLike | Iterable[PathLike]

_TIME_TO_DECLARE = 10.0


def _as_note(params: object, inputs: Paths, outputs: Paths) -> dict[str, Any]:
    # Imported here, so that a call under no watch costs nothing.
    from .._probes.inputs import as_paths
    from .._probes.params import flatten
    from .._secrets.redaction import redact

    values, failures = (None, {}) if params is None else flatten(params)
    paths = as_paths(inputs)
    return {
        "params": None if values is None else json.dumps(values),
        "failures": {key: describe(error) for key, error in failures.items()},
        "inputs": [path for path in paths if "://" not in path],
        "outputs": list(as_paths(outputs)),
        "unseen": [
            f"its input {redact(path)} is a URL, which has no digest" for path in paths if "://" in path
        ],
    }


def declare(params: object = None, inputs: Paths = (), outputs: Paths = ()) -> None:
    """Add to the watch that is under way, be it `nshenv run` or `nshenv.watch`. With none, do nothing.

    Args:
        params: Hyperparameters, as for a capture. A later value replaces an earlier one of the same key.
        inputs: Files and folders that the run reads, such as those that only native code opens.
        outputs: Files and folders whose digests are taken when the run ends.
    """
    if not observers():
        return
    failure = "What was declared is not recorded"
    note = or_warning(failure, deadline_in(_TIME_TO_DECLARE), lambda: _as_note(params, inputs, outputs))
    for observer in observers():
        observer.note(**(note or {**_as_note(None, (), ()), "unseen": ["a declaration could not be read"]}))


def observer_of(folder: Path, filename: str) -> Any:
    """Return the observer of the enclosing watch that records into this folder under this name, if there is one."""
    from .._storage.finding import attempt_number

    for observer in observers():
        record = observer.setting.record
        is_same_name = attempt_number(os.path.basename(record), filename) is not None
        if is_same_name and os.path.realpath(os.path.dirname(record)) == os.path.realpath(folder):
            return observer
    return None

"""The record in a checkpoint, read without torch and without unpickling."""

import re
from pathlib import Path
from typing import Any

from .._system import torch_archive
from . import pickles
from .objects import as_plain_data

CHECKPOINT_KEY = "nshenv_record"
CHECKPOINT_TAG = "nshenv-record:"
"""Starts the one string that holds the record in a checkpoint."""

DISTINCTIVE_FIELDS = frozenset(
    {"captured_at", "python_version", "python_executable", "python_packages", "linux", "hardware", "git"}
)
"""The fields by which a record is known among other data."""

_START_OF_TEXT = CHECKPOINT_TAG.encode() + rb'|\{\s{0,32}"'
_DUMPED_RECORD = re.compile(r'\{\s*"schema_version": ?[0-9]+,\s*"captured_at"')
_RECORD_KEY = re.compile(r'"(captured_at|python_version)"\s*:')


def is_sharded_checkpoint(path: Path) -> bool:
    """Return whether a path is the folder of one of Lightning's sharded checkpoints."""
    return (path / torch_archive.SHARDED_META).is_file()


def may_hold_record(text: str) -> bool:
    """Return whether text looks like the JSON of a record, or of a config with one in it."""
    return text.startswith("{") and bool(_RECORD_KEY.search(text))


def json_text_in(archive: Path) -> str | None:
    """Return the JSON text that holds a checkpoint's record, if it has one.

    The callback's comes first; then a dumped record under the key `environment`; then the first dumped record;
    then the first dumped config that holds one.
    """
    record = config = None
    for key, value in torch_archive.strings_starting(
        archive, _START_OF_TEXT, (CHECKPOINT_KEY, "environment")
    ):
        if key == CHECKPOINT_KEY and value.startswith(CHECKPOINT_TAG):
            return value.removeprefix(CHECKPOINT_TAG)
        if _DUMPED_RECORD.match(value):
            record = value if key == "environment" else record or value
        elif config is None and may_hold_record(value):
            config = value
    return record or config


def plain_data_in(archive: Path) -> Any:
    """Return all but a checkpoint's tensors as JSON's types, for a record that is there as a dict or object."""
    if not torch_archive.strings_among(archive, DISTINCTIVE_FIELDS):
        return {}
    return as_plain_data(pickles.values_in(torch_archive.opcodes(archive)))

"""A folder of records: a run's attempts, or one record per node."""

import re
from pathlib import Path

from .._system.errors import NshenvError
from .._system.text import natural_key
from .checkpoints import is_sharded_checkpoint
from .documents import UnreadableError, in_time, naming
from .formats import is_tracked_run

DEFAULT_FILENAME = "environment.json"
REFUSED_SUFFIX = ".refused"
"""Of the file that lies beside the record of an attempt which was not allowed to run."""


def is_folder_of_records(path: Path) -> bool:
    """Return whether a path is a folder, other than one that is a single checkpoint or another tool's run."""

    def is_one_record() -> bool:
        return is_sharded_checkpoint(path) or (
            is_tracked_run(path) and not (path / DEFAULT_FILENAME).exists()
        )

    with naming(path):
        return in_time(lambda: path.is_dir() and not is_one_record())


def json_files_in(folder: Path) -> list[Path]:
    """Return the files of a folder that may be records, with `_v9` before `_v10`."""
    with naming(folder):
        files = in_time(lambda: [file for file in folder.glob("*.json") if not file.is_fifo()])
    return sorted(files, key=lambda file: natural_key(file.stem))


def attempt_number(name: str, filename: str = DEFAULT_FILENAME) -> int | None:
    """Return which attempt a file of this name records, given the first one's `filename`; None if none."""
    match = re.fullmatch(re.escape(filename.removesuffix(".json")) + r"(?:_v([0-9]{1,9}))?\.json", name)
    return int(match[1] or 0) if match else None


def attempts_in(folder: Path) -> list[Path]:
    """Return the records that `record_run` wrote into a folder under their default names, oldest first."""
    return [file for file in json_files_in(folder) if attempt_number(file.name) is not None]


def was_refused(record: Path) -> bool:
    """Return whether a record is of an attempt that was not allowed to run."""
    return bool(record.name) and record.with_suffix(REFUSED_SUFFIX).exists()


def last_attempt_in(path: Path) -> Path | None:
    """Return the newest attempt that was allowed to run, if a path is the folder of a run that has one."""
    attempts = attempts_in(path) if is_folder_of_records(path) else []
    return next((file for file in reversed(attempts) if not was_refused(file)), None)


def no_record_in(folder: Path) -> NshenvError:
    """Return the error for a folder that was to hold records."""
    return UnreadableError(
        f"{folder}: the folder holds no record (*.json); if it holds runs' folders, name those"
    )

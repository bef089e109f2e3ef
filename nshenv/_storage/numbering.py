"""The names and numbers of the attempts' files in a run's folder."""

import os
import re
from pathlib import Path

from .._code.code_rule import EXPORT_HEADER, FROZEN_REQUIREMENTS
from .._system.files import AlreadyExistsError, write_atomically

DEFAULT_FILENAME = "environment.json"
REFUSED_SUFFIX = ".refused"
"""Of the file that lies beside the record of an attempt which was not allowed to run."""
NO_REQUIREMENTS = f"{EXPORT_HEADER}. The packages could not be listed; see the record.\n".encode()


def attempt_number(name: str, filename: str = DEFAULT_FILENAME) -> int | None:
    """Return which attempt a file of this name records, given the first one's `filename`; None if none."""
    match = re.fullmatch(re.escape(filename.removesuffix(".json")) + r"(?:_v([0-9]{1,9}))?\.json", name)
    return int(match[1] or 0) if match else None


def attempt_numbers(folder: Path, filename: str) -> list[int]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    numbers = (attempt_number(name, filename) for name in names)
    return sorted(number for number in numbers if number is not None)


def numbered(folder: Path, filename: str, number: int) -> Path:
    """Return an attempt's file: `environment.json`, `environment_v1.json` and so on."""
    stem, suffix = os.path.splitext(filename)
    return folder / (f"{stem}_v{number}{suffix}" if number else filename)


def requirements_beside(record: Path, filename: str) -> Path:
    return numbered(record.parent, f"{FROZEN_REQUIREMENTS}.txt", attempt_number(record.name, filename) or 0)


def reserve(folder: Path, filename: str, requirements: bytes = NO_REQUIREMENTS) -> Path:
    """Return the record of the next attempt. Creating its requirements gives racing writers different ones."""
    number = max(attempt_numbers(folder, filename), default=-1)
    while True:
        number += 1
        record = numbered(folder, filename, number)
        # What is left of an attempt whose record was deleted.
        leftovers = (f"{record.stem}{REFUSED_SUFFIX}", f"{record.stem}.patch", f"_{record.stem}.patch")
        if any(os.path.lexists(folder / name) for name in leftovers):
            continue
        try:
            write_atomically(requirements_beside(record, filename), requirements)
        except AlreadyExistsError:
            continue
        return record

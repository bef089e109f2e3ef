"""The records that an argument of a command stands for: a file, a run's folder, or `-` for standard input."""

import logging
from collections.abc import Iterator
from pathlib import Path

from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from . import documents, folders
from .any_record import AnyRecord
from .load import Loader

_STANDARD_INPUT = "standard input"

_log = logging.getLogger("nshenv")

Outcome = tuple[str, EnvironmentConfig | NshenvError]
"""A file's name, and its record or why it has none."""


def _outcome(loader: Loader, path: Path) -> Outcome:
    name = _STANDARD_INPUT if str(path) == "-" else str(path)
    try:
        if str(path) != "-":
            return name, loader.load(path, AnyRecord)
        with documents.naming(name):
            return name, loader.from_document(documents.read_standard_input(), name, AnyRecord)
    except NshenvError as error:
        return name, error


def every_record(loader: Loader, path: Path) -> Iterator[Outcome]:
    """Yield the outcome of loading each record that an argument stands for.

    In a folder, JSON that holds no record is passed over. So is a damaged file beside a run's attempts, which is
    the run's own output; in any other folder it may be a node's record.
    """
    if str(path) == "-" or not folders.is_folder_of_records(path):
        yield _outcome(loader, path)
        return
    attempts, count = folders.attempts_in(path), 0
    for file in folders.json_files_in(path):
        name, outcome = _outcome(loader, file)
        is_damaged_output = attempts and isinstance(outcome, documents.MalformedError)
        if (is_damaged_output or isinstance(outcome, documents.NoRecordError)) and file not in attempts:
            _log.info("skipped %s", outcome)
        else:
            count += 1
            yield name, outcome
    if not count:
        yield str(path), folders.no_record_in(path)


def newest_record(path: Path) -> EnvironmentConfig:
    """Return the record that an argument stands for; for a folder, its last attempt or else its newest record."""
    is_folder = str(path) != "-" and folders.is_folder_of_records(path)
    attempts = folders.attempts_in(path) if is_folder else []
    records = {}
    for name, outcome in every_record(Loader(), attempts[-1] if attempts else path):
        if isinstance(outcome, NshenvError):
            raise outcome
        records[name] = outcome
    times = {name: item.captured_at.timestamp() if item.captured_at else 0 for name, item in records.items()}
    newest, count = max(times, key=times.__getitem__), len(attempts or records)
    is_refused = is_folder and folders.was_refused(Path(newest))
    if count > 1 or is_refused:
        _log.info("%s is the newest of %d%s", newest, count, ", and was refused" if is_refused else "")
    return records[newest]

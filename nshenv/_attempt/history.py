"""The files of a run's attempts."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._code.code_rule import EXPORT_HEADER, FROZEN_REQUIREMENTS
from .._code.patch import Patch, not_uploaded, patch_path_for
from .._code.saved_code import SavedCode, saved_path_for
from .._probes.snapshot import live_code_warnings
from .._sections.root import EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.finding import DEFAULT_FILENAME, REFUSED_SUFFIX, attempt_number, was_refused
from .._storage.load import load
from .._storage.requirements import (
    as_requirements,
)
from .._storage.save import save, to_document, to_json
from .._system import time_limit
from .._system.errors import NshenvError, warn
from .._system.files import AlreadyExistsError, Content, PathLike, write_atomically, write_together
from .._system.text import printable
from .._watch.declaring import observer_of

_log = logging.getLogger("nshenv")
_SHARE_OF_ONE_READ = 0.5


def _requirements_of(record: EnvironmentConfig) -> bytes:
    unlisted = f"{EXPORT_HEADER}. The packages could not be listed; see the record.\n".encode()
    if "python_packages" in (record.not_recorded or ()):
        return unlisted
    try:
        return as_requirements(to_document(record)).text.encode()
    except Exception as error:
        warn("The requirements could not be listed", error)
        return unlisted


def _load_unless_refused(file: Path) -> EnvironmentConfig | None:
    if was_refused(file):
        return None
    if not file.is_file():
        raise NshenvError("it is not a regular file")
    return load(file, cls=AnyRecord)


class UnsharedCode(NamedTuple):
    """The code of an attempt that is nowhere else."""

    patch: Patch | None = None
    saved: SavedCode | None = None


class History:
    """The attempts in a run's directory: `environment.json`, `environment_v1.json` and so on."""

    def __init__(
        self, folder: PathLike, filename: str = DEFAULT_FILENAME, *, may_be_uploaded: bool = False
    ) -> None:
        """`may_be_uploaded` is for a `Trainer`'s output folder, which `push_to_hub` makes public."""
        if os.path.basename(filename) != filename or not filename.endswith(".json"):
            raise NshenvError(f"filename is {filename!r}; it must be a plain name that ends with .json")
        self.may_be_uploaded = may_be_uploaded
        self.is_remote = "://" in os.fspath(folder)
        self.folder, self._stem = Path(folder), filename.removesuffix(".json")
        # Without a working directory a relative folder stays so, and writing to it fails with a warning.
        with contextlib.suppress(FileNotFoundError):
            self.folder = Path(os.path.abspath(folder))
        self.observer = observer_of(self.folder, filename)
        """Of the watch that has this attempt's record in this folder already, if there is one."""
        self.own_file = Path(self.observer.setting.record) if self.observer else None
        self._listed_packages: object = None

    def _file(self, number: int, stem: str | None = None, suffix: str = ".json") -> Path:
        return self.folder / f"{stem or self._stem}{f'_v{number}' if number else ''}{suffix}"

    def _patch_path(self, record: Path) -> Path:
        return patch_path_for(not_uploaded(record) if self.may_be_uploaded else record)

    def saved_code_path(self, record: Path) -> Path:
        """Return the path of the zip of code that belongs to one of these attempts."""
        return saved_path_for(not_uploaded(record) if self.may_be_uploaded else record)

    def _numbers(self) -> list[int]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        numbers = (attempt_number(name, f"{self._stem}.json") for name in names)
        return sorted(number for number in numbers if number is not None)

    def accepted(self, deadline: float) -> Iterator[EnvironmentConfig]:
        """Yield the attempts that were allowed to run and can be read in time, newest first."""
        numbers = time_limit.or_warning(
            "Earlier records cannot be read", time_limit.share_of(deadline, _SHARE_OF_ONE_READ), self._numbers
        )
        own_name = self.own_file.name if self.own_file else None
        for file in map(self._file, reversed(numbers or ())):
            if file.name == own_name:
                continue
            record = time_limit.or_warning(
                f"An earlier record, {file.name}, is passed over",
                time_limit.share_of(deadline, _SHARE_OF_ONE_READ),
                functools.partial(_load_unless_refused, file),
            )
            if record is not None:
                yield record
            elif time.monotonic() > deadline + time_limit.LEAST_TIME:
                _log.warning(
                    "The records before %s are passed over, as the time limit was reached", file.name
                )
                return

    def _reserve_next(self, requirements: bytes) -> Path:
        """Reserve the next attempt number and return its record's path.

        Creating the requirements file is the reservation, so racing writers get different numbers.
        """
        number = max(self._numbers(), default=-1)
        while True:
            number += 1
            record = self._file(number)
            if not (
                os.path.lexists(self._patch_path(record))
                or os.path.lexists(record.with_suffix(REFUSED_SUFFIX))
            ):
                try:
                    write_atomically(self._file(number, FROZEN_REQUIREMENTS, ".txt"), requirements)
                    return record
                except AlreadyExistsError:
                    continue

    def add(self, record: EnvironmentConfig, code: UnsharedCode, refusal: Exception | None) -> None:
        """Write an attempt's files, or pass it to the enclosing watch. Patch and saved code fail with a warning."""
        for warning in live_code_warnings(record):
            _log.warning("%s", printable(f"In this run, {warning}"))
        if self.observer:
            self.observer.note(joined=to_json(record), refusal=refusal and str(refusal))
            return
        if self.is_remote:
            _log.warning("The run's directory is a URL, and nshenv writes its files to local folders only")
            return
        file = self._reserve_next(_requirements_of(record))
        # The record comes last, so that whoever sees it sees its patch and its verdict too.
        if refusal:
            write_atomically(file.with_suffix(REFUSED_SUFFIX), f"{refusal}\n".encode())
        for part, path, failure in (
            (code.patch, self._patch_path(file), "The uncommitted changes were not saved as a patch"),
            (
                code.saved,
                self.saved_code_path(file),
                "The code that no remote has was not saved with the run",
            ),
        ):
            try:
                write_together([part.as_file(path)] if part else [])
            except NshenvError as error:
                warn(failure, error)
        save(record, file)
        self.own_file, self._listed_packages = file, record.python_packages

    def replace(self, file: Path, record: EnvironmentConfig, refusal: str | None) -> None:
        """Write a watched attempt's files anew. Only the watch that added the attempt may."""
        contents = [Content(file, to_json(record).encode())]
        if record.python_packages is not self._listed_packages:
            number = attempt_number(file.name, f"{self._stem}.json") or 0
            contents.append(
                Content(self._file(number, FROZEN_REQUIREMENTS, ".txt"), _requirements_of(record))
            )
        if refusal:
            contents.append(Content(file.with_suffix(REFUSED_SUFFIX), f"{refusal}\n".encode()))
        write_together(contents[::-1], overwrite=True)
        self._listed_packages = record.python_packages

"""The attempts in a run's folder: their numbers and files, reading the earlier ones, and adding one."""

import functools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from .._code.code_rule import EXPORT_HEADER, FROZEN_REQUIREMENTS
from .._code.patch import Patch, not_uploaded, patch_path_for
from .._code.saved_code import SavedCode, saved_path_for
from .._model.document import Document, to_json
from .._system.errors import NshenvError, warn
from .._system.files import AlreadyExistsError, Content, write_atomically, write_together
from .._system.time_limit import LEAST_TIME, half_of, or_warning
from .finding import REFUSED_SUFFIX, attempt_number
from .requirements import as_requirements
from .run import Opener, Run

_log = logging.getLogger("nshenv")


def _numbered(folder: Path, filename: str, number: int) -> Path:
    """Return an attempt's file: `environment.json`, `environment_v1.json` and so on."""
    stem, suffix = os.path.splitext(filename)
    return folder / (f"{stem}_v{number}{suffix}" if number else filename)


def _attempt_numbers(folder: Path, filename: str) -> list[int]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    numbers = (attempt_number(name, filename) for name in names)
    return sorted(number for number in numbers if number is not None)


def _requirements_of(document: Document) -> bytes:
    if "python_packages" not in (document.get("not_recorded") or ()):
        try:
            return as_requirements(document).text.encode()
        except Exception as error:
            warn("The requirements could not be listed", error)
    return f"{EXPORT_HEADER}. The packages could not be listed; see the record.\n".encode()


def _open_unless_refused(file: Path) -> Run | None:
    if file.with_suffix(REFUSED_SUFFIX).exists():
        return None
    if not file.is_file():
        raise NshenvError("it is not a regular file")
    return Opener().open(file)


def accepted_in(folder: Path, filename: str, deadline: float, besides: Path | None) -> Iterator[Run]:
    """Yield a folder's attempts that were allowed to run and can be read in time, newest first."""
    find = functools.partial(_attempt_numbers, folder, filename)
    numbers = or_warning("Earlier records cannot be read", half_of(deadline), find)
    for number in reversed(numbers or ()):
        file = _numbered(folder, filename, number)
        if besides and file.name == besides.name:
            continue
        failure = f"An earlier record, {file.name}, is passed over"
        read = functools.partial(_open_unless_refused, file)
        run = or_warning(failure, half_of(deadline), read)
        if run:
            yield run
        elif time.monotonic() > deadline + LEAST_TIME:
            _log.warning("The records before %s are passed over, as the time limit was reached", file.name)
            return


class NewRun(Run):
    """An attempt that this process adds to a run's folder. Only this process ever writes its files."""

    file: Path

    def __init__(self, folder: Path, filename: str, document: Document, *, may_be_uploaded: bool) -> None:
        """Reserve the next number by creating its requirements, so that racing writers get different ones."""
        self._may_be_uploaded = may_be_uploaded
        requirements = _requirements_of(document)
        number = max(_attempt_numbers(folder, filename), default=-1)
        while True:
            number += 1
            self.file = _numbered(folder, filename, number)
            self._requirements = _numbered(folder, f"{FROZEN_REQUIREMENTS}.txt", number)
            self._refusal = self.file.with_suffix(REFUSED_SUFFIX)
            if os.path.lexists(self._code_files()[0]) or os.path.lexists(self._refusal):
                continue
            try:
                write_atomically(self._requirements, requirements)
            except AlreadyExistsError:
                continue
            break
        super().__init__(document, self.file)

    def _code_files(self) -> tuple[Path, Path]:
        """Return the paths of the patch and of the saved code."""
        record = not_uploaded(self.file) if self._may_be_uploaded else self.file
        return patch_path_for(record), saved_path_for(record)

    def write(self, patch: Patch | None, saved: SavedCode | None, refusal: str | None) -> None:
        """Write the attempt's files. The record comes last, so that whoever sees it sees the others too."""
        if refusal:
            write_atomically(self._refusal, f"{refusal}\n".encode())
        try:
            write_together([patch.as_file(self._code_files()[0])] if patch else [])
        except NshenvError as error:
            warn("The uncommitted changes were not saved as a patch", error)
        self.save_code(saved)
        write_atomically(self.file, to_json(self.document).encode())

    def save_code(self, saved: SavedCode | None) -> None:
        """Write the code that no remote has, in place of any that was saved before. A failure is a warning."""
        try:
            write_together([saved.as_file(self._code_files()[1])] if saved else [], overwrite=True)
        except NshenvError as error:
            warn("The code that no remote has was not saved with the run", error)

    def replace(self, document: Document, refusal: str | None) -> None:
        """Write the record anew, as a watch does."""
        contents = [Content(self._refusal, f"{refusal}\n".encode())] if refusal else []
        if document.get("python_packages") is not self.document.get("python_packages"):
            contents.append(Content(self._requirements, _requirements_of(document)))
        write_together([*contents, Content(self.file, to_json(document).encode())], overwrite=True)
        self.document = document

    def keep_code_from_upload(self) -> None:
        """Give the patch and the saved code names that `Trainer.push_to_hub` leaves out."""
        files = self._code_files()
        self._may_be_uploaded = True
        for old, new in zip(files, self._code_files(), strict=True):
            if old.exists():
                old.replace(new)

"""The attempts in a run's folder: reading the earlier ones, and adding one."""

import functools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from .._code.patch import Patch, not_uploaded, patch_path_for
from .._code.saved_code import SavedCode, saved_path_for
from .._model.document import Document, to_json
from .._system.errors import NshenvError, warn
from .._system.files import Content, write_atomically, write_together
from .._system.time_limit import LEAST_TIME, half_of, or_warning
from .numbering import (
    NO_REQUIREMENTS,
    REFUSED_SUFFIX,
    attempt_numbers,
    numbered,
    requirements_beside,
    reserve,
)
from .requirements import as_requirements
from .run import Opener, Run

_log = logging.getLogger("nshenv")


def _requirements_of(document: Document) -> bytes:
    if "python_packages" not in (document.get("not_recorded") or ()):
        try:
            return as_requirements(document).text.encode()
        except Exception as error:
            warn("The requirements could not be listed", error)
    return NO_REQUIREMENTS


def _open_unless_refused(file: Path) -> Run | None:
    if file.with_suffix(REFUSED_SUFFIX).exists():
        return None
    if not file.is_file():
        raise NshenvError("it is not a regular file")
    return Opener().open(file)


def accepted_in(folder: Path, filename: str, deadline: float, besides: Path | None) -> Iterator[Run]:
    """Yield a folder's attempts that were allowed to run and can be read in time, newest first."""
    find = functools.partial(attempt_numbers, folder, filename)
    numbers = or_warning("Earlier records cannot be read", half_of(deadline), find)
    for number in reversed(numbers or ()):
        file = numbered(folder, filename, number)
        if besides and file.name == besides.name:
            continue
        failure = f"An earlier record, {file.name}, is passed over"
        read = functools.partial(_open_unless_refused, file)
        run = or_warning(failure, half_of(deadline), read)
        if run:
            yield run
        elif time.monotonic() > deadline + LEAST_TIME:
            _log.warning("Time ran out, so the attempts before %s were not read", file.name)
            return


class NewRun(Run):
    """An attempt that this process adds to a run's folder. Only this process ever writes its files."""

    file: Path

    def __init__(
        self, folder: Path, filename: str, document: Document, reserved: Path | None, *, may_be_uploaded: bool
    ) -> None:
        """Take the next number, or that of a first record which this process has `reserved`."""
        super().__init__(document, reserved or reserve(folder, filename, _requirements_of(document)))
        self._filename = filename
        self._may_be_uploaded = False
        if may_be_uploaded:
            self.keep_code_from_upload()
        self._replaces = reserved is not None
        self._requirements = requirements_beside(self.file, filename)
        self._refusal = self.file.with_suffix(REFUSED_SUFFIX)

    def _code_files(self) -> tuple[Path, Path]:
        """Return the paths of the patch and of the saved code."""
        record = not_uploaded(self.file) if self._may_be_uploaded else self.file
        return patch_path_for(record), saved_path_for(record)

    def write(self, patch: Patch | None, saved: SavedCode | None, refusal: str | None) -> None:
        """Write the attempt's files. The record comes last, so that whoever sees it sees the others too."""
        if refusal:
            write_atomically(self._refusal, f"{refusal}\n".encode())
        try:
            write_together([patch.as_file(self._code_files()[0])] if patch else [], overwrite=self._replaces)
        except NshenvError as error:
            warn("The uncommitted changes were not saved as a patch", error)
        self.save_code(saved)
        if self._replaces:
            write_atomically(self._requirements, _requirements_of(self.document), overwrite=True)
        write_atomically(self.file, to_json(self.document).encode(), overwrite=self._replaces)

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
        """Give the patches and the saved code of all attempts names that `Trainer.push_to_hub` leaves out."""
        self._may_be_uploaded = True
        for number in attempt_numbers(self.file.parent, self._filename):
            record = numbered(self.file.parent, self._filename, number)
            for path_for in (patch_path_for, saved_path_for):
                if path_for(record).exists():
                    path_for(record).replace(path_for(not_uploaded(record)))

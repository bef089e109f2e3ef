"""Refusing to go on in an environment that is not the one expected."""

import logging

from .._model.custom import class_that_captures
from .._model.selection import Terms
from .._sections.root import EnvironmentConfig
from .._storage import formats
from .._storage.load import require_record_class
from .._system.errors import NshenvError
from .._system.text import listing
from .changes import Diff
from .expectation import Expectation
from .installed_files import with_edited_files
from .sources import Source

Gate = Expectation
"""The name that pickles from the first release, such as a queued submitit job, know it by."""


class MismatchError(NshenvError):
    """The environment is not the one expected."""

    diff: Diff
    """Each way in which it differs."""

    def __init__(self, message: str, diff: Diff | None = None) -> None:
        super().__init__(message)
        # `diff` may be left out because unpickling passes the message alone, and sets the rest afterwards.
        self.diff = Diff(["expected", "found"], []) if diff is None else diff


def enforce(expectation: Expectation, record: EnvironmentConfig, *, files: bool = False) -> None:
    """Raise `MismatchError` unless a record is as expected and, with `files`, no installed file was edited."""
    violations = expectation.violations(record)
    if files:
        violations = with_edited_files(violations, expectation.exemptions(), None, lambda _: None)
    if violations:
        raise MismatchError(f"the environment does not match {expectation.name}. {violations}", violations)
    if violations.not_compared:
        gaps = listing(violations.not_compared)
        logging.getLogger("nshenv").warning("Unknown to %s, so not checked: %s", expectation.name, gaps)


def check(
    path: Source,
    record: EnvironmentConfig | None = None,
    *,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    cls: type[EnvironmentConfig] | None = None,
    files: bool = False,
) -> None:
    """Check this environment, or `record`, against a lock or a record.

    Raises `MismatchError` if it does not match or a locked field cannot be read, with every violation in the
    message and in `error.diff`. Raises a plain `NshenvError` if the lock itself cannot be used.

    Args:
        cls: The subclass that captures this environment; by default, that of a record which was given.
        files: Also check each installed file against its package's RECORD.
    """
    given = next((item for item in (record, path) if isinstance(item, EnvironmentConfig)), None)
    if cls is None:
        cls = EnvironmentConfig if given is None else class_that_captures(given)
    require_record_class(cls)
    expectation = Expectation.open(path, only, ignore, include, cls)
    if record is None:
        record = cls.from_current_environment(**expectation.capture_options())
    enforce(expectation, formats.upgraded(record), files=files)

"""The base of every error, and the one way an exception becomes a message."""

import logging
from typing import Any

from .._secrets.redaction import redact
from .messages import protect
from .text import encodable, printable

# Here, since whatever logs has imported this module first.
protect(logging.getLogger("nshenv"))


class NshenvError(Exception):
    """Something nshenv was asked to do cannot be done. The message says why."""

    diff: Any = None
    """The differences, if the error is a `MismatchError`; otherwise None."""


class MissingExtraError(NshenvError, ImportError):
    """An integration was imported without the package that it integrates."""

    def __init__(self, extra: str) -> None:
        super().__init__(
            f"nshenv.{extra} needs the {extra} package: install nshenv with its extra, nshenv[{extra}], "
            f"as in `pip install './nshenv[{extra}]'`"
        )


def describe(error: BaseException) -> str:
    """A message for `error` that holds no credentials."""
    if isinstance(error, NshenvError):
        text = str(error)
    elif isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        text = f"{type(error).__name__}: {error}"
    return redact(encodable(text))


def warn(what: str, error: Exception) -> None:
    """Log what went wrong, and why, on one line and without credentials."""
    logging.getLogger("nshenv").warning("%s", printable(f"{what}: {describe(error)}"))

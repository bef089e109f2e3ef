"""Telling the user which step of a long job is under way."""

import logging
from collections.abc import Callable

from .text import printable

Progress = Callable[[str], None]
"""Is told each step as it begins."""

_log = logging.getLogger("nshenv")


def log_progress(step: str) -> None:
    """Log a step at INFO level, for callers that have no status line."""
    _log.info("%s", printable(step))

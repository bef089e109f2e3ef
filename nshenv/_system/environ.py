"""Typed reads and temporary changes of environment variables. An empty variable counts as unset."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from .errors import NshenvError


def text(*names: str) -> str | None:
    """The value of the first of these variables that is set."""
    return next((value for name in names if (value := os.environ.get(name))), None)


def integer(*names: str) -> int | None:
    """As `text`, but a number."""
    for name in filter(text, names):
        try:
            return int(os.environ[name])
        except ValueError:
            raise NshenvError(f"the variable {name} is not a whole number") from None
    return None


def hostname() -> str:
    """The host's own name, which a scheduler may spell otherwise."""
    import socket  # `nshenv run` would wait for it.

    return socket.gethostname()


def cache_home() -> str:
    """The folder in which this user's programs keep their caches."""
    return text("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def replaced(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for a block; None unsets one."""
    before = {name: os.environ.get(name) for name in values}
    try:
        _assign(values)
        yield
    finally:
        _assign(before)

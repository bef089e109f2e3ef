"""Handing what a capture read of a working tree on to the patch, so that the tree is read once."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from .._code.changes import Changes
from .._code.patch import Limits


@dataclass
class KeptCode:
    """The changes that a capture read, with the bytes of those that may fit into a patch."""

    limits: Limits
    by_root: dict[Path, Changes] = field(default_factory=dict)


_kept: ContextVar[KeptCode | None] = ContextVar("nshenv_kept_code", default=None)


@contextlib.contextmanager
def keeping_code(limits: Limits | None) -> Iterator[KeptCode | None]:
    """Have the captures in a block keep what they read. Without `limits` no patch is wanted, and nothing is kept."""
    kept = KeptCode(limits) if limits else None
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


def kept_code() -> KeptCode | None:
    """Return where the capture under way is to keep the changes, if anywhere."""
    return _kept.get()

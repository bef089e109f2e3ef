"""Checks on a record's text before it goes into a command, a requirements file or a path."""

import re
from pathlib import PurePosixPath

from .errors import NshenvError
from .text import printable

_PATTERNS = {
    "name": r"[A-Za-z0-9_][A-Za-z0-9._+-]*",
    "version": r"[A-Za-z0-9][A-Za-z0-9.+!_~*:-]*",
    "commit": r"[0-9a-f]{40}|[0-9a-f]{64}",
    "revision": r"[A-Za-z0-9][A-Za-z0-9._-]*",
    # pip would expand ${NAME}, and read what follows a space or a backslash as options.
    "url": r"((hg|svn|bzr)\+)?(https?|ssh|git|svn|file)://(?!-)[^\s\\$]*",
    "remote": r"(https?|ssh|git|file)://(?!-)[^\s]*|(?!.*::)([\w.-]+@)?\w[\w.-]*:(?!//|-)\S+|/.*|[A-Za-z]:[\\/].*",
    "subdirectory": r"[^-/\\:][^\\]*",
    "channel": r"[A-Za-z0-9/][^\s]*",
}


def require_safe_value(value: object, what: str, field: str) -> str:
    """`value`, if it has the plain form of a `what`."""
    text = value if isinstance(value, str) else str(value)
    parts = PurePosixPath(re.sub(r"[\\:]", "/", re.sub("(?i)%2e", ".", text))).parts
    escapes = ".." in parts or (what == "subdirectory" and ".git" in map(str.lower, parts))
    if escapes or " -" in text or not text.isprintable() or not re.fullmatch(_PATTERNS[what], text):
        raise NshenvError(
            f"refusing the record: {printable(field)} is not a plain {what}, and could act as an option "
            f"or a path: {text[:100]!r}"
        )
    return text

"""The code that differs from the commit, and its digest."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._system.errors import NshenvError
from .._system.text import listing
from .code_rule import CodeRule
from .worktree import Worktree


@dataclass(frozen=True, slots=True)
class Change:
    """The present state of a path that differs from its commit."""

    mode: str
    """Git's file mode; `ABSENT` for a deleted path."""
    digest: str = ""
    """SHA-256 of the content, or a submodule's commit."""
    size: int = 0
    is_tracked: bool = True
    repository: str = ""
    """The submodule that holds the path, with a closing slash; empty for the top one."""
    head_id: str | None = None
    """Git's id of the committed content; None for a new file."""
    permissions: int = 0o777
    modified_ns: int = field(default=0, compare=False)

    @property
    def state(self) -> str:
        """The mode and the digest, in the form that `digest_of` hashes and a patch's header keeps."""
        return f"{self.mode} {self.digest}"


@dataclass
class Changes:
    """One reading of a working tree, which serves the record and the patch alike."""

    tree: Worktree
    rule: CodeRule
    found: dict[str, Change] = field(default_factory=dict)
    contents: dict[str, bytes] = field(default_factory=dict)
    """The bytes that were hashed, of the files that may fit into a patch."""
    unread: dict[str, str] = field(default_factory=dict)
    """The code files that could not be read, each with the reason."""
    bulk_data: dict[str, int] = field(default_factory=dict)
    """The folders and series of JSON files that were taken for data, each with its number of files."""
    other_untracked: list[str] = field(default_factory=list)
    """The rest of the untracked files that are not code."""

    def states(self) -> dict[str, str]:
        """Return the state of each change by path, as `digest_of` takes them."""
        return {path: change.state for path, change in self.found.items()}


def digest_of(states: Mapping[str, str]) -> str | None:
    """Return the SHA-256 over `path NUL state NUL`, sorted by the path's bytes; None if nothing changed."""
    if not states:
        return None
    lines = sorted(os.fsencode(f"{path}\0{state}\0") for path, state in states.items())
    return hashlib.sha256(b"".join(lines)).hexdigest()


def urgency(path: str, is_tracked: bool) -> int:
    """Return a file's turn when time or room is short: Python and tracked edits, other code, then JSON."""
    if is_tracked or path.endswith(".py"):
        return 0
    return 2 if path.endswith(".json") else 1


def require_all_read(changes: Changes) -> None:
    """Raise an error that names the code which could not be read, if there is any."""
    if changes.unread:
        reason = next(iter(changes.unread.values()))
        raise NshenvError(f"not all the changed code was read ({reason}): {listing(changes.unread)}")

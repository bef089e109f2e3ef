"""Parsers for what git prints. Each stands beside the arguments that produce its input."""

import itertools
import os
import re
from typing import NamedTuple

from .._regex import regex
from .._system.errors import NshenvError

# Git's modes for a submodule, for a path that does not exist, and for regular files.
GITLINK = "160000"
ABSENT = "000000"
FILE_MODES = ("100644", "100755")


def _unexpected_output(command: str) -> NshenvError:
    return NshenvError(f"git {command} printed something unexpected")


def _split_at_nul(data: bytes, command: str) -> list[str]:
    """Return the items that a command printed under `-z`. Output that was cut short is an error."""
    if data and not data.endswith(b"\0"):
        raise _unexpected_output(command)
    return [item for item in os.fsdecode(data).split("\0") if item]


class StatusEntry(NamedTuple):
    """A tracked path that differs between HEAD, the index and the working tree."""

    head_mode: str
    head_id: str
    mode: str
    """The mode in the working tree."""


class Status:
    """What `git status` says of one repository. Paths are relative to its root."""

    def __init__(self, commit: str | None = None) -> None:
        self.commit = commit
        """None before the first commit."""
        self.branch: str | None = None
        """None on a detached HEAD."""
        self.is_at_upstream = False
        """Whether the branch is at the same commit as the one that it tracks."""
        self.entries: dict[str, StatusEntry] = {}
        self.untracked: list[str] = []


STATUS = (
    "status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames",
    "--untracked-files=all", "--ignore-submodules=none",
)  # fmt: skip
TRACKED_STATUS = (*STATUS, "--untracked-files=no")

# After the kind and two state codes, a changed file has the modes in HEAD, the index and the working tree, and two
# ids. A conflict has a mode and an id for each of three stages, of which HEAD's is the second.
_CHANGED = regex(r"1 \S+ \S+ (\S+) \S+ (\S+) (\S+) \S+ (.*)", re.DOTALL)
_CONFLICTED = regex(r"u \S+ \S+ \S+ (\S+) \S+ (\S+) \S+ (\S+) \S+ (.*)", re.DOTALL)


def parse_status(data: bytes) -> Status:
    status = Status()
    headers = {}
    for item in _split_at_nul(data, "status"):
        if item.startswith("? "):
            status.untracked.append(item.removeprefix("? "))
        elif item.startswith("# "):
            name, _, value = item.removeprefix("# ").partition(" ")
            headers[name] = value
        elif entry := _CHANGED.fullmatch(item) or _CONFLICTED.fullmatch(item):
            head_mode, mode, head_id, path = entry.groups()
            status.entries[path] = StatusEntry(head_mode, head_id, mode)
        else:
            raise _unexpected_output("status")
    if "branch.oid" not in headers or "branch.head" not in headers:
        raise _unexpected_output("status")
    status.commit = None if headers["branch.oid"] == "(initial)" else headers["branch.oid"]
    status.branch = None if headers["branch.head"] == "(detached)" else headers["branch.head"]
    status.is_at_upstream = headers.get("branch.ab") == "+0 -0"
    return status


class Commit(NamedTuple):
    """A commit, with its author as `Name <address>` and the date of committing in ISO 8601."""

    id: str
    author: str
    date: str
    message: str


# rev-list, unlike log, reads none of the user's `log.*` settings.
COMMIT = (
    "rev-list", "--max-count=1", "--ignore-missing", "--encoding=UTF-8",
    "--format=%an <%ae>%x00%cI%x00%B", "HEAD", "--",
)  # fmt: skip


def parse_commit(data: bytes) -> Commit | None:
    """Return HEAD's commit from the output of `COMMIT`; None before the first commit."""
    if not data:
        return None
    match = re.fullmatch(r"(?s)commit ([0-9a-f]{40,64})\n(.*?)\0(.*?)\0(.*)", data.decode(errors="replace"))
    if not match:
        raise _unexpected_output("rev-list")
    commit_id, author, date, message = match.groups()
    # Newer versions of git write Z where older ones write +00:00.
    return Commit(commit_id, author, date.replace("Z", "+00:00"), message.strip())


SETTINGS = ("config", "-z", "--get-regexp", r"^(remote\..*\.url|branch\..*\.remote|core\.(bare|worktree))$")
SUBMODULE_PATHS = ("config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")


def parse_settings(data: bytes) -> dict[str, str]:
    """Return what `SETTINGS` or `SUBMODULE_PATHS` printed. The first value of a key counts, as it does for a fetch."""
    settings: dict[str, str] = {}
    for item in _split_at_nul(data, "config"):
        key, _, value = item.partition("\n")
        settings.setdefault(key, value)
    return settings


class IndexEntry(NamedTuple):
    """A tracked path, with the marks that tell git not to look at its file."""

    mode: str
    id: str
    is_assumed_unchanged: bool
    skips_worktree: bool


INDEX = ("ls-files", "-z", "--stage", "-v")


def parse_index(data: bytes) -> dict[str, IndexEntry]:
    """Return each tracked path's entry from the output of `INDEX`, where a letter tells its marks."""
    index = {}
    for item in _split_at_nul(data, "ls-files"):
        facts, _, path = item.partition("\t")
        parts = facts.split(" ")
        if not path or len(parts) != 4:
            raise _unexpected_output("ls-files")
        tag, mode, object_id, _stage = parts
        index[path] = IndexEntry(mode, object_id, tag.islower(), tag.upper() == "S")
    return index


PATCHED_PATHS = ("apply", "--numstat", "-z", "-")


def parse_patched_paths(data: bytes) -> set[str]:
    # An item is the lines added, the lines removed and the path, with tabs between them.
    return {item.split("\t", 2)[-1] for item in _split_at_nul(data, "apply")}


def quoted_lines(paths: list[str]) -> bytes:
    """Return the input for a command that reads one path per line, quoted so that any name survives."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    return os.fsencode("".join(f'"{path.translate(escapes)}"\n' for path in paths))


def split_diff(text: memoryview) -> dict[str, memoryview]:
    """Return each file's part of a diff. A file that became a link has two in a row, which stay together."""
    starts: dict[str, int] = {}
    for line in re.finditer(rb"(?m)^diff --git (.*)", text):
        first = line[1][: len(line[1]) // 2]  # The path stands there twice, perhaps quoted.
        if first.startswith(b'"'):
            first = first[1:-1].decode("unicode_escape").encode("latin-1")
        starts.setdefault(os.fsdecode(first.removeprefix(b"a/")), line.start())
    spans = itertools.pairwise([*starts.values(), len(text)])
    return {path: text[start:end] for path, (start, end) in zip(starts, spans, strict=True)}

"""Parsers for what git prints. Each stands beside the arguments that produce its input."""

import os
import re
from dataclasses import dataclass, field

from .._system.errors import NshenvError

GITLINK = "160000"
ABSENT = "000000"
FILE_MODES = ("100644", "100755")


def _unexpected(command: str) -> NshenvError:
    return NshenvError(f"git {command} printed something unexpected")


def _items(data: bytes, command: str) -> list[str]:
    if data and not data.endswith(b"\0"):
        raise _unexpected(command)
    return [item for item in os.fsdecode(data).split("\0") if item]


@dataclass(frozen=True)
class Entry:
    """A tracked path that differs between HEAD, the index and the working tree."""

    head_mode: str
    head_id: str
    mode: str


@dataclass
class Status:
    commit: str | None = None
    branch: str | None = None
    is_at_upstream: bool = False
    entries: dict[str, Entry] = field(default_factory=dict)
    untracked: list[str] = field(default_factory=list)


STATUS = (
    "status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames",
    "--untracked-files=all", "--ignore-submodules=none",
)  # fmt: skip


def parse_status(data: bytes) -> Status:
    status, headers = Status(), {}
    for item in _items(data, "status"):
        if item.startswith("? "):
            status.untracked.append(item[2:])
        elif item.startswith("# "):
            name, _, value = item[2:].partition(" ")
            headers[name] = value
        elif item.startswith("1 ") and len(parts := item.split(" ", 8)) == 9:
            status.entries[parts[8]] = Entry(head_mode=parts[3], head_id=parts[6], mode=parts[5])
        elif item.startswith("u ") and len(parts := item.split(" ", 10)) == 11:
            # In a conflict, HEAD's version is the second stage.
            status.entries[parts[10]] = Entry(head_mode=parts[4], head_id=parts[8], mode=parts[6])
        else:
            raise _unexpected("status")
    if "branch.oid" not in headers or "branch.head" not in headers:
        raise _unexpected("status")
    status.commit = None if headers["branch.oid"] == "(initial)" else headers["branch.oid"]
    status.branch = None if headers["branch.head"] == "(detached)" else headers["branch.head"]
    status.is_at_upstream = headers.get("branch.ab") == "+0 -0"
    return status


@dataclass(frozen=True)
class Commit:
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
    """HEAD's commit, or None before the first one."""
    if not data:
        return None
    match = re.fullmatch(r"(?s)commit ([0-9a-f]{40,64})\n(.*?)\0(.*?)\0(.*)", data.decode(errors="replace"))
    if not match:
        raise _unexpected("rev-list")
    # Newer versions of git write Z where older ones write +00:00.
    return Commit(match[1], match[2], match[3].replace("Z", "+00:00"), match[4].strip())


SETTINGS = ("config", "-z", "--get-regexp", r"^(remote\..*\.url|branch\..*\.remote|core\.(bare|worktree))$")
SUBMODULE_PATHS = ("config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")


def parse_settings(data: bytes) -> dict[str, str]:
    """Keys and values from `git config -z`. The first value of a key counts, as it does for a fetch."""
    settings: dict[str, str] = {}
    for item in _items(data, "config"):
        key, _, value = item.partition("\n")
        settings.setdefault(key, value)
    return settings


INDEX = ("ls-files", "-z", "--stage")


def parse_index(data: bytes) -> dict[str, tuple[str, str]]:
    """The mode and object id of each tracked path."""
    index = {}
    for item in _items(data, "ls-files"):
        facts, _, path = item.partition("\t")
        if not path or len(parts := facts.split(" ")) != 3:
            raise _unexpected("ls-files")
        index[path] = (parts[0], parts[1])
    return index


PATCHED_PATHS = ("apply", "--numstat", "-z", "-")


def parse_patched_paths(data: bytes) -> set[str]:
    return {item.split("\t", 2)[-1] for item in _items(data, "apply")}


FILTERED_IDS = ("hash-object", "--stdin-paths")


def quoted_lines(paths: list[str]) -> bytes:
    """Input for a command that reads one path per line."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})
    return os.fsencode("".join(f'"{path.translate(escapes)}"\n' for path in paths))

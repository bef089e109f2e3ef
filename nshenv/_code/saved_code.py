"""Saving with an attempt the code that no remote has: an unpushed commit, or a script with no repository."""

import contextlib
import io
import logging
import os
import re
import stat
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._system.arguments import is_nshenv_command
from .._system.errors import NshenvError
from .._system.files import MIB, Content, read_start, relative_name
from .._system.text import listing
from .._system.time_limit import deadline_in, or_warning
from . import commands
from .archive import ArchiveWriter, member_of
from .code_rule import is_users_file
from .frozen_commit import Freezer
from .patch import Limits
from .secret_check import Candidate, held_back, held_back_note

SAVED_SUFFIX = ".code.zip"

_TIME_FOR_GIT = 10

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class SavedCode:
    """The content of the zip beside an attempt's record."""

    data: bytes
    widest_mode: int

    def as_file(self, path: Path) -> Content:
        return Content(path, self.data, self.widest_mode)


def saved_path_for(record: Path) -> Path:
    """Return the path of the saved code that belongs beside a record."""
    return record.with_suffix(SAVED_SUFFIX)


def owner_of(document: Mapping[str, Any]) -> str:
    """Return what ties saved code to its record: the commits, or with none the moment of the capture."""
    git = document.get("git") or {}
    if git.get("commit_hash"):
        return " ".join([git["commit_hash"], *(git.get("submodules") or {}).values()])
    # A zip holds the moment as `datetime.isoformat` spells it.
    moment = (document.get("captured_at") or "").replace("Z", "+00:00")
    return re.sub(r"\.[0-9]+", lambda fraction: fraction[0].ljust(7, "0"), moment)


def has_no_repository(document: Mapping[str, Any]) -> bool:
    """Return whether a record's code is known to lie outside any repository."""
    return (document.get("git") or {}).get("is_git_repo") is False


def _last_pushed(folder: Path, commit: str, deadline: float) -> str | None:
    """Return the newest commit in the history of `commit` that a remote has, which may be that one itself."""
    unpushed = ("rev-list", "--boundary", commit, "--not", "--remotes", "--")
    lines = commands.run(folder, *unpushed, deadline=deadline).decode().split()
    if not lines:
        return commit
    # A dash marks the pushed commits on which the others build.
    return next((line[1:] for line in lines if line.startswith("-")), None)


def _unpushed_commits(document: Mapping[str, Any], limits: Limits, deadline: float) -> SavedCode | None:
    """Return a zip of the files in which the run's commits differ from what a remote has. It holds no history."""
    git = document["git"]
    root = Path(git["root"])
    commits = {} if git.get("is_pushed") else {"": git["commit_hash"]}
    commits.update(git.get("submodules") or {})
    buffer = io.BytesIO()
    with contextlib.closing(ArchiveWriter(buffer)) as writer:
        # The patch's limit is on the zip, in which source code takes much less room than it is given here.
        freezer = Freezer(root, writer.add, deadline, room=limits.edited_bytes)
        frozen = {}
        for name, commit in commits.items():
            base = _last_pushed(root / name, commit, deadline)
            if base != commit:
                frozen[name] = freezer.freeze(name, commit, base)
        if not frozen:
            return None
        writer.finish({"owner": owner_of(document), "commits": frozen})
    advice = "push them to keep the run restorable"
    if buffer.tell() > limits.patch:
        raise NshenvError(f"the unpushed commits of {root} take over {limits.patch / MIB:g} MiB; {advice}")
    if freezer.too_large:
        _log.warning("Too large to save of the unpushed commits (%s): %s", advice, listing(freezer.too_large))
    if freezer.held_back:
        _log.warning("%s", held_back_note(freezer.held_back))
    folders = [folder for folder in (root, root / ".git") if folder.exists()]
    mode = min((stat.S_IMODE(folder.stat().st_mode) for folder in folders), default=0)
    return SavedCode(buffer.getvalue(), mode | stat.S_IRWXU)


def sources_as_saved(
    document: Mapping[str, Any], contents: Mapping[str, bytes], limits: Limits
) -> SavedCode | None:
    """Return a zip of the sources of a run with no repository, given their contents by absolute path."""
    if not contents:
        return None
    project = (document.get("run") or {}).get("cwd") or document.get("cwd") or "/"
    names = {path: relative_name(path, [project]) for path in contents}
    candidates = (Candidate(names[path], content, [Path(path)]) for path, content in contents.items())
    held = held_back(candidates, deadline_in(_TIME_FOR_GIT))
    room = limits.patch
    mode = 0o777
    too_large = []
    buffer = io.BytesIO()
    with contextlib.closing(ArchiveWriter(buffer)) as writer:
        for path, content in contents.items():
            if names[path] in held:
                continue
            if len(content) > min(room, limits.untracked_file):
                too_large.append(names[path])
                continue
            writer.add(member_of(names[path]), content)
            room -= len(content)
            with contextlib.suppress(FileNotFoundError):
                mode &= stat.S_IMODE(os.stat(path).st_mode)
        writer.finish({"owner": owner_of(document), "incomplete": sorted(too_large + held)})
    if too_large:
        _log.warning(
            "There is no repository, and these are too large to save with the run: %s", listing(too_large)
        )
    if held:
        _log.warning("%s", held_back_note(held))
    return SavedCode(buffer.getvalue(), mode | stat.S_IRWXU)


def loaded_sources(document: Mapping[str, Any]) -> list[str]:
    """Return the user's Python files that this process has imported, but for editable installs in git."""
    installs = []
    for package in (document.get("python_packages") or {}).values():
        root = (package.get("git") or {}).get("root")
        if root:
            installs.append(root)

    paths = set()
    for module in list(sys.modules.values()):
        if not isinstance(module, type(sys)):
            continue
        # Asking a lazy module for an attribute would import it.
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if not isinstance(file, str) or not file.endswith(".py"):
            continue
        path = Path(os.path.abspath(file))
        if is_users_file(path) and not any(map(path.is_relative_to, installs)) and path.is_file():
            paths.add(str(path))
    return sorted(paths)


def code_to_save(document: Mapping[str, Any], limits: Limits, deadline: float) -> SavedCode | None:
    """Return what is to be saved beside a record that was just captured; None if a remote has it all."""
    git = document.get("git") or {}
    if git.get("root") and git.get("commit_hash"):
        return _unpushed_commits(document, limits, deadline)
    # A watch saves the sources itself, as it sees them loaded.
    if not has_no_repository(document) or document.get("run") is not None:
        return None
    argv = document.get("argv")
    if not argv or is_nshenv_command(argv) or not document.get("cwd"):
        return None
    # Of a file that is too large, enough is read to show that.
    contents = {path: read_start(path, limits.untracked_file + 1) or b"" for path in loaded_sources(document)}
    return sources_as_saved(document, contents, limits)


def saved_or_warning(document: Mapping[str, Any], limits: Limits, deadline: float) -> SavedCode | None:
    """As `code_to_save`, but a failure or a stall is a warning."""
    failure = "The code that no remote has was not saved with the run"
    return or_warning(failure, deadline, lambda: code_to_save(document, limits, deadline))

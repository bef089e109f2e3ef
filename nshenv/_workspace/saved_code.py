"""Saving with an attempt the code that no remote has: an unpushed commit, or a script with no repository."""

import contextlib
import io
import logging
import os
import stat
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._code import commands
from .._code.patch import Limits
from .._code.secret_check import Candidate, held_back, held_back_note
from .._compare.commands import command_of
from .._probes.checkout import is_users_file
from .._probes.inputs import Project
from .._sections.root import EnvironmentConfig
from .._storage.archive import ArchiveWriter
from .._system.errors import NshenvError
from .._system.files import MIB, Content, read_start
from .._system.text import listing
from .._system.time_limit import deadline_in, or_warning
from .frozen_commit import Freezer
from .layout import member_of, project_root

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


def owner_of(record: EnvironmentConfig) -> str:
    """Return what ties saved code to its record: the commits, or with none the moment of the capture."""
    git = record.git
    if git is not None and git.commit_hash:
        return " ".join([git.commit_hash, *(git.submodules or {}).values()])
    return record.captured_at.isoformat() if record.captured_at else ""


def has_no_repository(record: EnvironmentConfig) -> bool:
    return record.git is not None and record.git.is_git_repo is False


def _last_pushed(folder: Path, commit: str, deadline: float) -> str | None:
    """Return the newest commit in the history of `commit` that a remote has, which may be that one itself."""
    unpushed = ("rev-list", "--boundary", commit, "--not", "--remotes", "--")
    lines = commands.run(folder, *unpushed, deadline=deadline).decode().split()
    if not lines:
        return commit
    # A dash marks the pushed commits on which the others build.
    return next((line[1:] for line in lines if line.startswith("-")), None)


def _unpushed_commits(record: EnvironmentConfig, limits: Limits, deadline: float) -> SavedCode | None:
    """Return a zip of the files in which the run's commits differ from what a remote has. It holds no history."""
    git = record.git
    assert git is not None and git.root is not None and git.commit_hash is not None
    commits = ({} if git.is_pushed else {"": git.commit_hash}) | (git.submodules or {})
    buffer = io.BytesIO()
    with contextlib.closing(ArchiveWriter(buffer)) as writer:
        # The patch's limit is on the zip, in which source code takes much less room than it is given here.
        freezer = Freezer(git.root, writer.add, deadline, room=limits.edited_bytes)
        frozen = {}
        for name, commit in commits.items():
            base = _last_pushed(git.root / name, commit, deadline)
            if base != commit:
                frozen[name] = freezer.freeze(name, commit, base)
        if not frozen:
            return None
        writer.finish({"owner": owner_of(record), "commits": frozen})
    advice = "push them to keep the run restorable"
    if buffer.tell() > limits.patch:
        raise NshenvError(
            f"the unpushed commits of {git.root} take over {limits.patch / MIB:g} MiB; {advice}"
        )
    if freezer.too_large:
        _log.warning("Too large to save of the unpushed commits (%s): %s", advice, listing(freezer.too_large))
    if freezer.held_back:
        _log.warning("%s", held_back_note(freezer.held_back))
    folders = [folder for folder in (git.root, git.root / ".git") if folder.exists()]
    mode = min((stat.S_IMODE(folder.stat().st_mode) for folder in folders), default=0)
    return SavedCode(buffer.getvalue(), mode | stat.S_IRWXU)


def sources_as_saved(
    record: EnvironmentConfig, contents: Mapping[str, bytes], limits: Limits
) -> SavedCode | None:
    """Return a zip of the sources of a run with no repository, given their contents by absolute path."""
    if not contents:
        return None
    project = Project((str(project_root(record)),))
    names = {path: project.name_of(path) for path in contents}
    candidates = (Candidate(names[path], content, [Path(path)]) for path, content in contents.items())
    held = held_back(candidates, deadline_in(_TIME_FOR_GIT))
    room, mode, too_large = limits.patch, 0o777, []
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
        writer.finish({"owner": owner_of(record), "incomplete": sorted(too_large + held)})
    if too_large:
        _log.warning(
            "There is no repository, and these are too large to save with the run: %s", listing(too_large)
        )
    if held:
        _log.warning("%s", held_back_note(held))
    return SavedCode(buffer.getvalue(), mode | stat.S_IRWXU)


def _loaded_sources(record: EnvironmentConfig, limits: Limits) -> dict[str, bytes]:
    """Return the user's files that this process has imported so far, but for those of editable installs."""
    installs = [
        item.git.root
        for item in (record.python_packages or {}).values()
        if item.git is not None and item.git.root
    ]
    modules = (module for module in list(sys.modules.values()) if isinstance(module, type(sys)))
    files = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    paths = {os.path.abspath(file) for file in files if isinstance(file, str) and file.endswith(".py")}
    own = (
        path
        for path in sorted(paths)
        if is_users_file(Path(path)) and not any(map(Path(path).is_relative_to, installs))
    )
    # Of a file that is too large, enough is read to show that.
    return {path: read_start(path, limits.untracked_file + 1) or b"" for path in own if os.path.isfile(path)}


def code_to_save(record: EnvironmentConfig, limits: Limits, deadline: float) -> SavedCode | None:
    """Return what is to be saved beside a record that was just captured; None if a remote has it all."""
    git = record.git
    if has_no_repository(record):
        # A watch saves the sources itself, as it sees them loaded.
        is_own = record.run is None and command_of(record) and record.cwd
        return sources_as_saved(record, _loaded_sources(record, limits), limits) if is_own else None
    if git is None or git.root is None or git.commit_hash is None:
        return None
    return _unpushed_commits(record, limits, deadline)


def saved_or_warning(record: EnvironmentConfig, limits: Limits, deadline: float) -> SavedCode | None:
    """As `code_to_save`, but a failure or a stall is a warning."""
    failure = "The code that no remote has was not saved with the run"
    return or_warning(failure, deadline, lambda: code_to_save(record, limits, deadline))

"""Saving with an attempt the code that no remote has: unpushed commits, or a script with no repository."""

import io
import logging
import os
import stat
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._compare.commands import command_of
from .._git import commands
from .._git.code_rule import looks_secret
from .._git.patch import Limits, credentials_note
from .._model.annotations import our_value
from .._probes.checkout import is_users_file
from .._probes.inputs import Project
from .._sections.root import EnvironmentConfig
from .._storage.archive import ArchiveWriter
from .._system.errors import NshenvError
from .._system.files import MIB, Content, read_start
from .._system.own_secrets import own_secrets
from .._system.process import TooMuchOutputError
from .._system.secret_forms import holds_credential
from .._system.text import listing
from .._system.time_limit import or_warning
from .layout import member_of, project_root

SAVED_SUFFIX = ".code.zip"

_UNPUSHED = ("HEAD", "--not", "--remotes")
# One thread and no search for new deltas, since this runs beside the job.
_GENTLE = ("pack.threads=1", "pack.window=0", "pack.compression=1")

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


def _zipped(
    record: EnvironmentConfig, files: Mapping[str, bytes], facts: dict[str, Any], mode: int
) -> SavedCode | None:
    if not files:
        return None
    buffer = io.BytesIO()
    writer = ArchiveWriter(buffer)
    for name, content in files.items():
        writer.add(name, [content])
    writer.close({"owner": owner_of(record), **facts})
    return SavedCode(buffer.getvalue(), mode | stat.S_IRWXU)


def _bundle_of(folder: Path, commit: str, limit: int, deadline: float) -> bytes | None:
    """Return a git bundle of the commits that no remote has; None if there are none."""
    finished = commands.start(folder, "bundle", "create", "-", *_UNPUSHED, settings=_GENTLE).finish(
        deadline, limit
    )
    if finished.code and not commands.run(
        folder, "rev-list", "--max-count=1", *_UNPUSHED, "--", deadline=deadline
    ):
        return None
    bundle = finished.output()
    header = bundle.partition(b"\n\n")[0]
    # Under a snapshot, the checkout may have moved on. The bundle then serves if the commit is an ancestor.
    is_ancestor = ("merge-base", "--is-ancestor", commit, "HEAD")
    if commit.encode() not in header and commands.start(folder, *is_ancestor).finish(deadline).code:
        raise NshenvError("the checkout has moved to another commit")
    return bundle


def _unpushed_commits(record: EnvironmentConfig, limits: Limits, deadline: float) -> SavedCode | None:
    git = record.git
    assert git is not None and git.root is not None and git.commit_hash is not None
    commits = ({} if git.is_pushed else {"": git.commit_hash}) | (git.submodules or {})
    files, names = dict[str, bytes](), {}
    for path, commit in commits.items():
        try:
            bundle = _bundle_of(
                git.root / path, commit, limits.patch - sum(map(len, files.values())), deadline
            )
        except NshenvError as error:
            cause = (
                f"they take over {limits.patch / MIB:g} MiB"
                if isinstance(error, TooMuchOutputError)
                else error
            )
            _log.warning(
                "The unpushed commits of %s were not saved with the run (%s); push them to keep it restorable",
                git.root / path,
                cause,
            )
            continue
        if bundle:
            names[path] = f"commits/{len(files)}.bundle"
            files[names[path]] = bundle
    modes = (
        stat.S_IMODE(os.stat(folder).st_mode) for folder in (git.root, git.root / ".git") if folder.exists()
    )
    return _zipped(record, files, {"bundles": names}, min(modes, default=0))


def sources_as_saved(
    record: EnvironmentConfig, contents: Mapping[str, bytes], limits: Limits
) -> SavedCode | None:
    """Return a zip of the sources of a run with no repository, given their contents by absolute path."""
    project, secrets, room = Project((str(project_root(record)),)), own_secrets(), limits.patch
    files, mode, too_large, with_credentials = {}, 0o777, [], []
    for path, content in contents.items():
        name = project.name_of(path)
        if looks_secret(name) or holds_credential(name, content, secrets):
            with_credentials.append(name)
        elif len(content) > min(room, limits.untracked_file):
            too_large.append(name)
        else:
            files[member_of(name)], room = content, room - len(content)
            mode &= stat.S_IMODE(os.stat(path).st_mode) if os.path.exists(path) else mode
    if too_large:
        _log.warning(
            "There is no repository, and these are too large to save with the run: %s", listing(too_large)
        )
    if with_credentials:
        _log.warning("%s", credentials_note(with_credentials))
    return _zipped(record, files, {"incomplete": sorted(too_large + with_credentials)}, mode)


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
        is_own = our_value(record, "run") is None and command_of(record) and record.cwd
        return sources_as_saved(record, _loaded_sources(record, limits), limits) if is_own else None
    if git is None or git.root is None or git.commit_hash is None:
        return None
    return _unpushed_commits(record, limits, deadline)


def saved_or_warning(record: EnvironmentConfig, limits: Limits, deadline: float) -> SavedCode | None:
    """As `code_to_save`, but a failure or a stall is a warning."""
    failure = "The code that no remote has was not saved with the run"
    return or_warning(failure, deadline, lambda: code_to_save(record, limits, deadline))

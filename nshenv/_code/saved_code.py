"""Putting into a zip the code that no remote has: a commit, or a script with no repository.

A commit goes in as plain files, without its history, from which the same commit can be made again. If some of it had
to be left out, what is made again is a stand-in: a new commit of the other files.
"""

import contextlib
import io
import logging
import math
import os
import re
import stat
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .._regex import regex
from .._secrets.redaction import own_secrets
from .._system.errors import NshenvError
from .._system.files import MIB, Content, read_start, relative_name
from .._system.text import listing
from .._system.time_limit import deadline_in, or_warning
from . import commands
from .archive import ArchiveWriter, member_of
from .code_rule import is_users_file
from .commands import Blob, read_blobs
from .output import FILE_MODES, GITLINK
from .secret_check import Candidate, held_back, held_back_note, holds_credential
from .worktree import Limits

SAVED_SUFFIX = ".code.zip"

_TIME_FOR_GIT = 10
_LFS_POINTER = regex(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")

_log = logging.getLogger("nshenv")


@dataclass
class Freezer:
    """Puts the commit of a checkout, and those of its submodules, into one zip."""

    root: Path
    add: Callable[[str, bytes | Path, bool], None]
    """Adds a file to the zip, given its path, its content and whether it is executable."""
    deadline: float
    with_lfs_files: bool = False
    room: float = math.inf
    """How many more bytes may be added."""
    allowed: Collection[str] = ()
    """The paths that go in even if they hold a credential."""
    held_back: list[str] = field(default_factory=list)
    too_large: list[str] = field(default_factory=list)
    _secrets: list[str] = field(default_factory=own_secrets, repr=False)

    def _files_in(self, folder: Path, commit: str) -> dict[str, Blob]:
        listed = commands.run(folder, "ls-tree", "-r", "-z", "--long", commit, deadline=self.deadline)
        files = {}
        for item in os.fsdecode(listed).split("\0")[:-1]:
            facts, _, path = item.partition("\t")
            mode, _, blob, size = facts.split()
            # A submodule has no size, and nor has a file that a partial clone lacks.
            files[path] = Blob(blob, int(size) if size.isdigit() else 0, mode)
        return files

    def freeze(self, name: str, commit: str, base: str | None = None) -> dict[str, Any]:
        """Add the files of a commit, and return what else makes it, for the manifest.

        `name` is a submodule's path, or empty. What is the same in `base`, a commit that can be fetched, stays out.
        """
        folder = self.root / name
        prefix = f"{name}/" if name else ""
        files = self._files_in(folder, commit)
        in_base = self._files_in(folder, base) if base else {}
        new = {path: file for path, file in files.items() if in_base.get(path) != file}
        with_content = {prefix + path: file for path, file in new.items() if file.mode != GITLINK}
        missing = self._add_files(folder, with_content)
        for path in missing:
            del files[path.removeprefix(prefix)]

        text = commands.run(folder, "cat-file", "commit", commit, deadline=self.deadline)
        if holds_credential("message", text, self._secrets):
            missing.append(f"the message of commit {commit[:12]}")
            self.held_back.append(missing[-1])
        special = [path for path in new if path in files and new[path].mode not in FILE_MODES]
        return {
            "commit": None if missing else text.decode("latin-1"),
            "missing": missing,
            "modes": {path: [new[path].mode, new[path].id] for path in special},
            "base": base,
            "removed": [path for path in in_base if path not in files],
        }

    def _large_file(self, folder: Path, content: bytes) -> Path | None:
        """Return where Git LFS keeps the file that a blob stands for, if that is to be added too."""
        pointer = _LFS_POINTER.match(content)
        if not pointer or not self.with_lfs_files:
            return None
        oid = pointer[1].decode()
        file = folder / ".git" / "lfs" / "objects" / oid[:2] / oid[2:4] / oid
        return file if file.is_file() else None

    def _add_files(self, folder: Path, files: dict[str, Blob]) -> list[str]:
        """Add the files that have room and pass the check, the smallest first. Return the others."""
        too_large = []
        for path in sorted(files, key=lambda path: files[path].size):
            if files[path].size <= self.room:
                self.room -= files[path].size
            else:
                too_large.append(path)
                del files[path]
        held = []
        for path, content in read_blobs(folder, files, self.deadline):
            large_file = self._large_file(folder, content)
            # A blob is as it was committed. Under git-crypt that is the encrypted form, which may be saved.
            if path not in self.allowed and holds_credential(path, large_file or content, self._secrets):
                held.append(path)
                continue
            self.add(f"code/{path}", content, files[path].mode == "100755")
            if large_file:
                self.add(large_file.relative_to(folder / ".git").as_posix(), large_file, False)
        self.held_back += sorted(held)
        self.too_large += too_large
        return sorted(held) + too_large


class SavedCode(NamedTuple):
    """The content of the zip beside an attempt's record."""

    data: bytes
    widest_mode: int

    def as_file(self, path: Path) -> Content:
        return Content(path, self.data, self.widest_mode)


def saved_path_for(record: Path) -> Path:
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
            selection = ("--boundary", commit, "--not", "--remotes", "--")
            unpushed = commands.run(root / name, "rev-list", *selection, deadline=deadline).decode().split()
            # A dash marks the pushed commits on which the others build, the newest first.
            base = next((line[1:] for line in unpushed if line.startswith("-")), None)
            if unpushed:
                frozen[name] = freezer.freeze(name, commit, base)
        if not frozen:
            return None
        writer.finish({"owner": owner_of(document), "commits": frozen})
    advice = "push them to keep the run restorable"
    if buffer.tell() > limits.patch:
        raise NshenvError(f"the unpushed commits of {root} take over {limits.patch / MIB:g} MiB; {advice}")
    if freezer.too_large:
        _log.warning(
            "These files of unpushed commits are too large to save (%s): %s",
            advice,
            listing(freezer.too_large),
        )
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
        shown = listing(too_large)
        _log.warning("There is no repository, and these are too large to save with the run: %s", shown)
    if held:
        _log.warning("%s", held_back_note(held))
    return SavedCode(buffer.getvalue(), mode | stat.S_IRWXU)


def loaded_sources(document: Mapping[str, Any]) -> list[str]:
    """Return the user's Python files that this process has imported, but for editable installs in git."""
    packages = (document.get("python_packages") or {}).values()
    roots = [(package.get("git") or {}).get("root") for package in packages]
    installs = list(filter(None, roots))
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


def _code_to_save(document: Mapping[str, Any], limits: Limits, deadline: float) -> SavedCode | None:
    """Return what is to be saved beside a record that was just captured; None if a remote has it all."""
    git = document.get("git") or {}
    if git.get("root") and git.get("commit_hash"):
        return _unpushed_commits(document, limits, deadline)
    # A watch saves the sources itself, as it sees them loaded.
    if not has_no_repository(document) or document.get("run") is not None:
        return None
    argv = document.get("argv")
    is_no_run = not argv or os.path.basename(argv[0]) == "nshenv" or argv[:2] == ["-m", "nshenv"]
    if is_no_run or not document.get("cwd"):
        return None
    # Of a file that is too large, enough is read to show that.
    contents = {path: read_start(path, limits.untracked_file + 1) or b"" for path in loaded_sources(document)}
    return sources_as_saved(document, contents, limits)


def saved_or_warning(document: Mapping[str, Any], limits: Limits, deadline: float) -> SavedCode | None:
    """As `_code_to_save`, but a failure or a stall is a warning."""
    failure = "The code that no remote has was not saved with the run"
    return or_warning(failure, deadline, lambda: _code_to_save(document, limits, deadline))

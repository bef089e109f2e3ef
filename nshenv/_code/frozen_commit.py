"""One commit as plain files in a zip, without its history, from which the same commit can be made again.

If some of it had to be left out, what is made again is a stand-in: a new commit of the other files.
"""

import math
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .._system.errors import NshenvError
from .._system.time_limit import deadline_in
from .._system.untrusted import require_safe_value
from . import commands, output
from .archive import is_plain_path
from .commands import read_blobs
from .secret_check import Candidate, held_back

Add = Callable[[str, bytes | Path, bool], None]
"""Adds a file to a zip, given its path, its content and whether it is executable."""

_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")
_MODES = (*output.FILE_MODES, "120000", output.GITLINK)
_NOBODY_SIGNS = "anonymous <> 946684800 +0000"


class _TreeEntry(NamedTuple):
    mode: str
    blob: str
    size: int


def _git(folder: Path, *arguments: str, stdin: bytes = b"", deadline: float | None = None) -> bytes:
    deadline = deadline or deadline_in(commands.TIME_OUTSIDE_A_JOB)
    return commands.run(folder, *arguments, stdin=stdin, deadline=deadline)


def nobodys_commit(folder: Path) -> str:
    """Commit a repository's index with no parent, author or date of its own, and return the commit's id."""
    tree = _git(folder, "write-tree").decode().strip()
    text = f"tree {tree}\nauthor {_NOBODY_SIGNS}\ncommitter {_NOBODY_SIGNS}\n\nThe run's code\n"
    return _git(folder, "hash-object", "-w", "-t", "commit", "--stdin", stdin=text.encode()).decode().strip()


def _lfs_path(oid: str) -> str:
    return f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def _files_in(folder: Path, commit: str, deadline: float) -> dict[str, _TreeEntry]:
    listed = _git(folder, "ls-tree", "-r", "-z", "--long", commit, deadline=deadline)
    files = {}
    for item in os.fsdecode(listed).split("\0")[:-1]:
        facts, _, path = item.partition("\t")
        mode, _, blob, size = facts.split()
        # A submodule has no size, and nor has a file that a partial clone lacks.
        files[path] = _TreeEntry(mode, blob, int(size) if size.isdigit() else 0)
    return files


@dataclass
class Freezer:
    """Puts the commit of a checkout, and those of its submodules, into one zip."""

    root: Path
    add: Add
    deadline: float
    with_lfs_files: bool = False
    room: float = math.inf
    """How many more bytes may be added."""
    allowed: Collection[str] = ()
    """The paths that go in even if they hold a credential."""
    held_back: list[str] = field(default_factory=list)
    too_large: list[str] = field(default_factory=list)

    def freeze(self, name: str, commit: str, base: str | None = None) -> dict[str, Any]:
        """Add the files of a commit, and return what else makes it, for the manifest.

        `name` is a submodule's path, or empty. What is the same in `base`, a commit that can be fetched, stays out.
        """
        folder, prefix = self.root / name, f"{name}/" if name else ""
        files = _files_in(folder, commit, self.deadline)
        in_base = _files_in(folder, base, self.deadline) if base else {}
        new = {path: file for path, file in files.items() if in_base.get(path) != file}
        with_content = {prefix + path: file for path, file in new.items() if file.mode != output.GITLINK}
        missing = self._add_files(folder, with_content)

        text = _git(folder, "cat-file", "commit", commit, deadline=self.deadline)
        if held_back([Candidate("message", text)], self.deadline):
            missing.append(f"the message of commit {commit[:12]}")
            self.held_back.append(missing[-1])
        lacking = set(missing)
        return {
            "commit": None if missing else text.decode("latin-1"),
            "missing": missing,
            "modes": {
                path: [file.mode, file.blob]
                for path, file in new.items()
                if file.mode not in output.FILE_MODES and prefix + path not in lacking
            },
            "base": base,
            "removed": [path for path in in_base if path not in files or prefix + path in lacking],
        }

    def _add_files(self, folder: Path, files: dict[str, _TreeEntry]) -> list[str]:
        """Add the files that have room and pass the check, the smallest first. Return the others."""
        fitting, too_large = {}, []
        for path, file in sorted(files.items(), key=lambda item: item[1].size):
            if file.size <= self.room:
                self.room -= file.size
                fitting[path] = file
            else:
                too_large.append(path)

        # A blob is as it was committed. Under git-crypt that is the encrypted form, which may be saved.
        def candidates() -> Iterator[Candidate]:
            for path, content, large_file in self._contents(folder, fitting):
                if path not in self.allowed:
                    yield Candidate(path, large_file[1] if large_file else content)

        held = held_back(candidates(), self.deadline)
        for path in held:
            del fitting[path]
        for path, content, large_file in self._contents(folder, fitting):
            self.add(f"code/{path}", content, fitting[path].mode == "100755")
            if large_file:
                self.add(*large_file, False)
        self.held_back += held
        self.too_large += too_large
        return held + too_large

    def _contents(
        self, folder: Path, files: dict[str, _TreeEntry]
    ) -> Iterator[tuple[str, bytes, tuple[str, Path] | None]]:
        """Yield each file's path and content, and for one of Git LFS the name and place of what it stands for."""
        paths_by_blob: dict[str, list[str]] = {}
        for path, file in files.items():
            paths_by_blob.setdefault(file.blob, []).append(path)
        sizes = {file.blob: file.size for file in files.values()}
        for blob, content in read_blobs(folder, sizes, self.deadline):
            large_file = None
            pointer = _LFS_POINTER.match(content)
            if pointer and self.with_lfs_files:
                member = _lfs_path(pointer[1].decode())
                if (folder / ".git" / member).is_file():
                    large_file = (member, folder / ".git" / member)
            for path in paths_by_blob[blob]:
                yield path, content, large_file


@dataclass(frozen=True)
class FrozenCommit:
    """A commit in a zip that has been unpacked. The zip is untrusted."""

    unpacked: Path
    files: dict[str, Path]
    """Where each file lies, by its path in the commit."""
    text: bytes | None
    """Git's commit object; None if there can only be a stand-in."""
    missing: list[str]
    modes: dict[str, tuple[str, str]]
    """The mode and the id of each link and submodule."""
    base: str | None
    removed: list[str]
    """The paths of `base` that the commit lacks."""

    @classmethod
    def all_in(cls, unpacked: Path, entries: dict[str, Any]) -> dict[str, "FrozenCommit"]:
        """Return the commit of each repository, given what `Freezer.freeze` returned for it."""
        commits = {}
        for name, facts in entries.items():
            if name:
                require_safe_value(name, "subdirectory", "a repository of the pack")
            prefix = f"{name}/" if name else ""
            inner = tuple(f"{other}/" for other in entries if other and other.startswith(prefix))
            top = unpacked / "code"
            files = {
                file.relative_to(top / name).as_posix(): file
                for file in (top / name).rglob("*")
                if file.is_file() and not file.relative_to(top).as_posix().startswith(inner)
            }
            # Format 1 has only `commit` and `modes`.
            base = facts.get("base")
            commits[name] = cls(
                unpacked,
                files,
                text=None if facts["commit"] is None else facts["commit"].encode("latin-1"),
                missing=list(map(str, facts.get("missing", ()))),
                modes={path: (mode, blob) for path, (mode, blob) in facts["modes"].items()},
                base=require_safe_value(base, "commit", "a saved commit's base") if base else None,
                removed=list(map(str, facts.get("removed", ()))),
            )
        return commits

    def _fill_index(self, folder: Path) -> None:
        listed = output.quoted_lines([str(file) for file in self.files.values()])
        blobs = _git(folder, "hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listed)
        entries = {}
        for (path, file), blob in zip(self.files.items(), blobs.decode().split(), strict=True):
            entries[path] = ("100755" if file.stat().st_mode & 0o100 else "100644", blob)
        entries |= self.modes
        if not all(is_plain_path(path) and mode in _MODES for path, (mode, _) in entries.items()):
            raise NshenvError("refusing the pack: its commit has a path or a mode that git does not allow")
        if self.base:
            _git(folder, "read-tree", self.base)
            removed = os.fsencode("".join(f"{path}\0" for path in self.removed))
            _git(folder, "update-index", "-z", "--force-remove", "--stdin", stdin=removed)
        lines = "".join(f"{mode} {blob}\t{path}\0" for path, (mode, blob) in entries.items())
        _git(folder, "update-index", "-z", "--index-info", stdin=os.fsencode(lines))

    def write_into(self, folder: Path) -> str:
        """Make the commit, or its stand-in, in a new repository that has `base`. Return its id."""
        self._fill_index(folder)
        if (self.unpacked / "lfs").is_dir():
            shutil.copytree(self.unpacked / "lfs", folder / ".git" / "lfs", dirs_exist_ok=True)
        if self.text is None:
            commit = nobodys_commit(folder)
        elif self.text.startswith(b"tree " + _git(folder, "write-tree")):
            store = ("hash-object", "-w", "-t", "commit", "--literally", "--stdin")
            commit = _git(folder, *store, stdin=self.text).decode().strip()
            self._cut_history_at(commit, folder)
        else:
            raise NshenvError("refusing the pack: its files are not those of its commit, so it was altered")
        _git(folder, "read-tree", "--empty")  # The checkout that follows is to start afresh.
        return commit

    def _cut_history_at(self, commit: str, folder: Path) -> None:
        """Tell git not to look for a commit's parents, unless the only one is `base`."""
        parents = re.findall(rb"(?m)^parent (\w+)$", (self.text or b"").partition(b"\n\n")[0])
        if parents != [str(self.base).encode()]:
            with open(folder / ".git" / "shallow", "a") as shallow:
                shallow.write(f"{commit}\n")

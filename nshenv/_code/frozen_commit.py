"""One commit as plain files in a zip, without its history, from which the same commit can be made again.

If some of it had to be left out, what is made again is a stand-in: a new commit of the other files.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import commands, output
from .commands import read_blobs
from .secret_check import Candidate, held_back

Add = Callable[[str, bytes | Path, bool], None]
"""Adds a file to a zip, given its path, its content and whether it is executable."""

_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")


class _TreeEntry(NamedTuple):
    mode: str
    blob: str
    size: int


def _lfs_path(oid: str) -> str:
    return f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def _files_in(folder: Path, commit: str, deadline: float) -> dict[str, _TreeEntry]:
    listed = commands.run(folder, "ls-tree", "-r", "-z", "--long", commit, deadline=deadline)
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

        text = commands.run(folder, "cat-file", "commit", commit, deadline=self.deadline)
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

"""States of a workspace's files, which can be mixed, merged and put back in place."""

import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._system import unfinished
from .._system.files import chunks_of, open_regular
from .git import try_git
from .layout import UNPACKED

_NOT_FILES_OF_A_RUN = ("venv", "wheels", UNPACKED, unfinished.MARKER)


class SavedFile(NamedTuple):
    """A file by the name of its saved copy, which is its digest, or a link by its target."""

    content: str
    is_link: bool = False
    is_executable: bool = False


Tree = dict[str, SavedFile]
"""By path from the top of a workspace, such as `code/train.py`."""


def differing(first: Tree, second: Tree) -> list[str]:
    """Return the paths at which two trees differ."""
    return sorted(path for path in first | second if first.get(path) != second.get(path))


def with_files_of(tree: Tree, other: Tree, paths: Iterable[str]) -> Tree:
    """Return a tree in which these paths are as in another."""
    result = dict(tree)
    for path in paths:
        result.pop(path, None)
        if path in other:
            result[path] = other[path]
    return result


def _entries(top: Path, below: str = "") -> Iterator[os.DirEntry[str]]:
    """Yield the files, links and folders of a workspace, each folder after what it holds."""
    with os.scandir(top / below) as found:
        entries = list(found)
    for entry in entries:
        if entry.name == ".git" or (not below and entry.name in _NOT_FILES_OF_A_RUN):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(top, os.path.join(below, entry.name))
        yield entry


def _signature(path: str | Path) -> tuple[str | int, ...]:
    info = os.lstat(path)
    return str(path), info.st_ino, info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class Trees:
    """Keeps one copy of each content that a tree names, in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[tuple[str | int, ...], SavedFile] = {}

    def _keep(self, chunks: Iterable[bytes]) -> str:
        self._folder.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as copy:
            for chunk in chunks:
                digest.update(chunk)
                copy.write(chunk)
        os.replace(copy.name, self._folder / digest.hexdigest())
        return digest.hexdigest()

    def save(self, path: str | Path) -> SavedFile:
        """Return the state of a file or link, and keep its content."""
        if os.path.islink(path):
            saved = SavedFile(os.readlink(path), is_link=True)
        elif _signature(path) in self._known:
            return self._known[_signature(path)]
        else:
            with open_regular(path) as file:
                is_executable = bool(os.stat(path).st_mode & stat.S_IXUSR)
                saved = SavedFile(self._keep(chunks_of(file)), is_executable=is_executable)
        self._known[_signature(path)] = saved
        return saved

    def read(self, top: Path) -> Tree:
        """Return the state of a workspace's files."""
        files = (entry for entry in _entries(top) if entry.is_symlink() or entry.is_file())
        return {os.path.relpath(entry.path, top): self.save(entry.path) for entry in files}

    def write(self, tree: Tree, top: Path) -> None:
        """Make a workspace's files those of a tree. What a command left there goes, compiled bytecode too."""
        for entry in _entries(top):
            if entry.is_dir(follow_symlinks=False):
                if not os.listdir(entry.path):
                    os.rmdir(entry.path)
                continue
            wanted = tree.get(os.path.relpath(entry.path, top))
            if wanted is None or self._known.get(_signature(entry.path)) != wanted:
                os.unlink(entry.path)
        for name, file in tree.items():
            path = top / name
            # In a mix, one run's link may stand where the other has a folder. Nothing is written through it.
            if os.path.lexists(path) or any(str(folder) in tree for folder in Path(name).parents):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.is_link:
                path.symlink_to(file.content)
            else:
                shutil.copyfile(self._folder / file.content, path)
                path.chmod(0o755 if file.is_executable else 0o644)
            self._known[_signature(path)] = file

    def _merged(
        self, ours: SavedFile | None, old: SavedFile | None, new: SavedFile | None
    ) -> SavedFile | None:
        """Return a file with the change from `old` to `new` made in it; None if they conflict."""
        if ours is None or old is None or new is None or ours.is_link or old.is_link or new.is_link:
            return None
        merge = try_git(self._folder, "merge-file", "--stdout", ours.content, old.content, new.content)
        return None if merge.code else ours._replace(content=self._keep([merge.out]))

    def with_change(self, tree: Tree, old: Tree, new: Tree) -> tuple[Tree, list[str]]:
        """Return a tree with the change from `old` to `new` made in it, and the paths where that conflicts."""
        changed = differing(old, new)
        untouched = {path for path in changed if tree.get(path) in (old.get(path), new.get(path))}
        result = with_files_of(tree, new, untouched)
        conflicts = []
        for path in changed:
            if path in untouched:
                continue
            if merged := self._merged(tree.get(path), old.get(path), new.get(path)):
                result[path] = merged
            else:
                conflicts.append(path)
        return result, conflicts

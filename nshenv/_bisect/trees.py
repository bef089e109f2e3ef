"""States of a restore's files, which can be mixed, merged and put back in place."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._system import unfinished
from .._system.files import chunks_of, open_regular
from .._workspace.commits import git_in

_NOT_FILES_OF_A_RUN = ("venv", "wheels", unfinished.MARKER)
"""At the top of a restore."""


class File(NamedTuple):
    """A file by the digest of its content, or a link by its target."""

    content: str
    is_link: bool = False
    is_executable: bool = False


Tree = dict[str, File]
"""By path from the top of a restore, such as `code/train.py`."""


def differing(first: Tree, second: Tree) -> list[str]:
    """Return the paths at which two trees differ."""
    return sorted(path for path in first | second if first.get(path) != second.get(path))


def with_files_of(tree: Tree, other: Tree, paths: Iterable[str]) -> Tree:
    """Return a tree in which these paths are as in another."""
    taken = set(paths)
    return {path: file for path, file in tree.items() if path not in taken} | {
        path: other[path] for path in taken if path in other
    }


def _entries(top: Path, below: str = "") -> Iterator[os.DirEntry[str]]:
    """Yield the files, links and folders of a restore, each folder after what it holds."""
    with os.scandir(top / below) as found:
        entries = list(found)
    for entry in entries:
        if entry.name == ".git" or (not below and entry.name in _NOT_FILES_OF_A_RUN):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(top, os.path.join(below, entry.name))
        yield entry


def _signature(path: str | Path) -> tuple[int, ...]:
    info = os.lstat(path)
    return info.st_ino, info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class Store:
    """Keeps a copy of each content that a tree names."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._known: dict[tuple[str, tuple[int, ...]], File] = {}

    def _keep(self, chunks: Iterable[bytes]) -> str:
        digest = hashlib.sha256()
        with open(self._folder / "new", "wb") as copy:
            for chunk in chunks:
                digest.update(chunk)
                copy.write(chunk)
        os.replace(self._folder / "new", self._folder / digest.hexdigest())
        return digest.hexdigest()

    def add(self, path: str | Path) -> File:
        """Return the state of a file or link, and keep its content."""
        key = (str(path), _signature(path))
        if key not in self._known and os.path.islink(path):
            self._known[key] = File(os.readlink(path), is_link=True)
        elif key not in self._known:
            with open_regular(path) as file:
                is_executable = bool(os.stat(path).st_mode & stat.S_IXUSR)
                self._known[key] = File(self._keep(chunks_of(file)), is_executable=is_executable)
        return self._known[key]

    def scan(self, top: Path) -> Tree:
        """Return the state of a restore's files."""
        files = (entry for entry in _entries(top) if entry.is_symlink() or entry.is_file())
        return {os.path.relpath(entry.path, top): self.add(entry.path) for entry in files}

    def _write(self, file: File, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.is_link:
            path.symlink_to(file.content)
        else:
            shutil.copyfile(self._folder / file.content, path)
            path.chmod(0o755 if file.is_executable else 0o644)
        self._known[str(path), _signature(path)] = file

    def put_in_place(self, tree: Tree, top: Path) -> None:
        """Make a restore's files those of a tree. What a trial left there goes, compiled bytecode too."""
        for entry in _entries(top):
            if entry.is_dir(follow_symlinks=False):
                if not os.listdir(entry.path):
                    os.rmdir(entry.path)
                continue
            wanted = tree.get(os.path.relpath(entry.path, top))
            if wanted is None or self._known.get((entry.path, _signature(entry.path))) != wanted:
                os.unlink(entry.path)
        for name, file in tree.items():
            # In a mix, one run's link may stand where the other has a folder. Nothing is written through it.
            is_behind_a_file = any(str(folder) in tree for folder in Path(name).parents)
            if not is_behind_a_file and not os.path.lexists(top / name):
                self._write(file, top / name)

    def _merged_file(self, ours: File | None, old: File | None, new: File | None) -> File | None:
        """Return a file with the change from `old` to `new` made in it; None if they conflict."""
        if ours is None or old is None or new is None or any(file.is_link for file in (ours, old, new)):
            return None
        names = (ours.content, old.content, new.content)
        clean, with_ours = (
            git_in(self._folder, "merge-file", "--stdout", *option, *names, statuses=range(256))
            for option in ((), ("--ours",))
        )
        return ours._replace(content=self._keep([clean])) if clean and clean == with_ours else None

    def with_change(self, tree: Tree, old: Tree, new: Tree) -> tuple[Tree, list[str]]:
        """Return a tree with the change from `old` to `new` made in it, and the paths where that conflicts."""
        result, conflicts = dict(tree), []
        for path in differing(old, new):
            if tree.get(path) in (old.get(path), new.get(path)):
                result = with_files_of(result, new, [path])
            elif merged := self._merged_file(tree.get(path), old.get(path), new.get(path)):
                result[path] = merged
            else:
                conflicts.append(path)
        return result, conflicts

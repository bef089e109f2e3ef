"""One commit as plain files in a pack, from which the same commit can be made again."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._git import commands, output
from .._storage.archive import is_plain_path
from .._system.errors import NshenvError
from .._system.files import MIB, chunks_of, open_regular
from .._system.time_limit import deadline_in
from .untrusted import require_safe_value

Add = Callable[[str, Iterator[bytes], bool], None]
"""Adds a file to a pack, given its path, its content and whether it is executable."""

_BATCH = 32 * MIB
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")
_MODES = (*output.FILE_MODES, "120000", output.GITLINK)


def _git(folder: Path, *arguments: str, stdin: bytes = b"", limit: int = 64 * MIB) -> bytes:
    return (
        commands.start(folder, *arguments, stdin=stdin)
        .finish(deadline_in(commands.TIME_OUTSIDE_A_JOB), limit)
        .output()
    )


def _blobs(folder: Path, sizes: dict[str, int]) -> Iterator[tuple[str, bytes]]:
    """Yield each blob's id and content, reading a bounded amount at a time."""
    waiting = list(sizes)
    while waiting:
        batch = [waiting.pop()]
        total = sizes[batch[0]]
        while waiting and total + sizes[waiting[-1]] <= _BATCH:
            batch.append(waiting.pop())
            total += sizes[batch[-1]]
        data = _git(
            folder, "cat-file", "--batch", stdin="\n".join([*batch, ""]).encode(), limit=total + _BATCH
        )
        position = 0
        for blob in batch:
            start = data.index(b"\n", position) + 1
            yield blob, data[start : start + sizes[blob]]
            position = start + sizes[blob] + 1


def _lfs_path(oid: str) -> str:
    return f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}"


def freeze(folder: Path, prefix: str, add: Add) -> dict[str, Any]:
    """Add the files of the commit that is checked out in a repository, and return what else makes that commit."""
    paths_by_blob: dict[str, list[tuple[str, str]]] = {}
    sizes, odd = {}, {}
    for item in os.fsdecode(_git(folder, "ls-tree", "-r", "-z", "--long", "HEAD")).split("\0")[:-1]:
        facts, _, path = item.partition("\t")
        mode, _, blob, size = facts.split()
        if mode not in output.FILE_MODES:
            odd[path] = [mode, blob]
        if mode != output.GITLINK:
            sizes[blob] = int(size)
            paths_by_blob.setdefault(blob, []).append((path, mode))
    for blob, content in _blobs(folder, sizes):
        for path, mode in paths_by_blob[blob]:
            add(f"code/{prefix}{path}", iter([content]), mode == "100755")
        pointer = _LFS_POINTER.match(content)
        large = folder / ".git" / _lfs_path(pointer[1].decode()) if pointer else None
        if pointer and large and large.is_file():
            with open_regular(large) as file:
                add(_lfs_path(pointer[1].decode()), chunks_of(file), False)
    return {"commit": _git(folder, "cat-file", "commit", "HEAD").decode("latin-1"), "modes": odd}


def _files_of(tree: Path, others: list[str]) -> list[str]:
    """Return the files below a folder, without those of the repositories within."""
    found = (
        (file.relative_to(tree).as_posix() for file in tree.rglob("*") if file.is_file())
        if tree.is_dir()
        else ()
    )
    return [path for path in found if not path.startswith(tuple(f"{other}/" for other in others))]


def thaw(unpacked: Path, repositories: dict[str, Any], into: Path) -> None:
    """Make a repository of each frozen commit, laid out as the checkout was, for a restore to fetch from."""
    for name, facts in sorted(repositories.items()):
        if name:
            require_safe_value(name, "subdirectory", "a repository of the pack")
        folder, tree, commit = into / name, unpacked / "code" / name, facts["commit"].encode("latin-1")
        folder.mkdir(parents=True, exist_ok=True)
        is_sha256 = bool(re.match(rb"tree [0-9a-f]{64}", commit))
        _git(folder, "init", "--quiet", *(["--object-format=sha256"] if is_sha256 else []))
        prefix = f"{name}/" if name else ""
        inner = [other.removeprefix(prefix) for other in repositories if other and other.startswith(prefix)]
        paths = _files_of(tree, inner)
        listed = output.quoted_lines([str(tree / path) for path in paths])
        blobs = (
            _git(folder, "hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listed).decode().split()
        )
        entries = {
            path: ["100755" if (tree / path).stat().st_mode & 0o100 else "100644", blob]
            for path, blob in zip(paths, blobs, strict=True)
        }
        entries |= facts["modes"]
        if not all(is_plain_path(path) and mode in _MODES for path, (mode, _) in entries.items()):
            raise NshenvError("refusing the pack: its commit has a path or a mode that git does not allow")
        lines = "".join(f"{mode} {blob}\t{path}\0" for path, (mode, blob) in entries.items())
        _git(folder, "update-index", "-z", "--index-info", stdin=os.fsencode(lines))
        if not commit.startswith(b"tree " + _git(folder, "write-tree")):
            raise NshenvError("refusing the pack: its files are not those of its commit, so it was altered")
        commit_id = _git(folder, "hash-object", "-w", "-t", "commit", "--literally", "--stdin", stdin=commit)
        (folder / ".git" / "shallow").write_bytes(commit_id)
        _git(folder, "update-ref", "HEAD", commit_id.decode().strip())
        if (unpacked / "lfs").is_dir():
            shutil.copytree(unpacked / "lfs", folder / ".git" / "lfs", dirs_exist_ok=True)

"""Which files a snapshot holds, and copying them."""

import logging
import os
import posixpath
import re
import stat
import zlib
from collections.abc import Callable, Iterable
from fnmatch import translate
from pathlib import Path

from .._git import commands, frozen, output
from .._git.code_rule import CodeRule, looks_secret
from .._git.output import ABSENT, GITLINK
from .._git.worktree import Change
from .._system.errors import NshenvError
from .._system.files import MIB, READ_FLAGS

_log = logging.getLogger("nshenv")
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    """A shell pattern for a file or a folder above it, from the root. `*` also matches `/`."""
    pattern = posixpath.normpath(pattern).lstrip("/").replace("**/", "*")
    return re.compile(f"{translate(pattern)}|{translate(pattern + '/*')}").match


def _included(rule: CodeRule, prefixes: list[str], patterns: list[str], deadline: float) -> set[str]:
    listings = (
        (p, commands.run(rule.root / p, "ls-files", "-z", "--others", deadline=deadline)) for p in prefixes
    )
    others = [prefix + path for prefix, data in listings for path in os.fsdecode(data).split("\0") if path]
    chosen = set()
    for pattern in patterns:
        matches = list(filter(_matcher(pattern), others))
        if not matches and not os.path.lexists(rule.root / pattern):
            raise NshenvError(f"include {pattern!r} matches no untracked file; patterns start at {rule.root}")
        allowed = {path for path in matches if not looks_secret(path) and not rule.in_output_folder(path)}
        if matches and not allowed:
            _log.warning(
                "include %r matches only secrets and run outputs, which only `git add` lets in", pattern
            )
        chosen |= allowed
    return chosen


def choose(
    rule: CodeRule,
    changes: dict[str, Change],
    submodules: Iterable[str],
    include: list[str],
    exclude: list[str],
    deadline: float,
) -> tuple[list[str], list[str]]:
    """Tracked files, new files that are code, and those asked for; and the last of these alone."""
    prefixes = ["", *(f"{path}/" for path in submodules)]
    paths = {
        path for path, change in changes.items() if change.repository in prefixes and change.mode != GITLINK
    }
    for prefix in prefixes:
        index = output.parse_index(commands.run(rule.root / prefix, *output.INDEX, deadline=deadline))
        paths.update(prefix + path for path, (mode, _) in index.items() if mode != GITLINK)
    paths -= {path for path, change in changes.items() if change.mode == ABSENT}
    included = _included(rule, prefixes, include, deadline) - paths if include else set()
    paths |= included
    for pattern in exclude:
        if not (excluded := set(filter(_matcher(pattern), paths))):
            _log.warning("exclude %r matches no file; patterns start at %s", pattern, rule.root)
        paths -= excluded
    paths = {path for path in paths if not path.startswith(f"{frozen.OWN_FOLDER}/")}
    return sorted(paths), sorted(included & paths)


def missing_modules(root: Path, paths: list[str], import_roots: list[str], exclude: list[str]) -> list[str]:
    """Modules that the checkout can import and the snapshot cannot, such as an ignored `_version.py`."""
    packages = (path.rpartition("/")[0] for path in paths if path.endswith("/__init__.py"))
    found = {
        posixpath.normpath(f"{folder}/{name}")
        for folder in {*import_roots, *packages}
        if (root / folder).is_dir()
        for name in os.listdir(root / folder)
        if name.endswith((".py", ".so", ".pyd"))
    }
    unwanted = list(map(_matcher, exclude))
    return sorted(path for path in found.difference(paths) if not any(test(path) for test in unwanted))


def _copy_content(source: str, target: str, info: os.stat_result) -> tuple[int, int, int]:
    size = checksum = 0
    reader = os.open(source, READ_FLAGS)
    try:
        writer = os.open(target, _WRITE_FLAGS, 0o600)
        try:
            while chunk := os.read(reader, min(info.st_size + 1, MIB)):
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
                while chunk:
                    chunk = chunk[os.write(writer, chunk) :]
                if size == info.st_size:
                    break
            handle = writer if os.utime in os.supports_fd else target
            os.chmod(handle, stat.S_IMODE(info.st_mode))
            os.utime(handle, ns=(info.st_atime_ns, info.st_mtime_ns))
        finally:
            os.close(writer)
    finally:
        os.close(reader)
    return size, info.st_mtime_ns, checksum


def copy(
    root: Path, paths: list[str], into: Path, on_progress: Callable[[str], None]
) -> dict[str, tuple[int, int, int]]:
    """Copy files and links with their modes and times; returns the manifest's `files`."""
    for folder in sorted({path.rpartition("/")[0] for path in paths}):
        os.makedirs(into / folder, exist_ok=True)
    files = {}
    for number, path in enumerate(paths):
        if number % 500 == 0:
            on_progress(f"Copying file {number + 1} of {len(paths)}")
        source, target = f"{root}/{path}", f"{into}/{path}"
        try:
            info = os.lstat(source)
        except (FileNotFoundError, NotADirectoryError):
            continue  # Outside a sparse checkout.
        if stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISREG(info.st_mode):
            files[path] = _copy_content(source, target, info)
    return files

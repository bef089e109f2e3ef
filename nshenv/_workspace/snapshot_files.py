"""Which files a snapshot holds, copying them, and holding a submitted job to what they were."""

import contextlib
import json
import logging
import os
import posixpath
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from pathlib import Path

from .._code import commands, frozen, output
from .._code.changes import Changes, FileChange
from .._code.code_rule import CodeRule, looks_secret
from .._code.output import ABSENT, GITLINK
from .._observer import submitted
from .._system import environ
from .._system.errors import NshenvError, Progress
from .._system.files import MIB, READ_FLAGS

_log = logging.getLogger("nshenv")
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_TEXT_SUFFIXES = ("", ".txt", ".csv", ".tsv", ".jsonl", ".xml", ".env")
_FOLDER_OF_CONFIGS = re.compile(r"(?i)(conf|config|cfg|setting)s?")
_LONGEST_PATH = 4096


def matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    """Return a test for a shell pattern, which names a file or a folder above it. `*` also matches `/`."""
    pattern = posixpath.normpath(pattern).lstrip("/").replace("**/", "*")
    return re.compile(f"{translate(pattern)}|{translate(pattern + '/*')}").match


def _included(rule: CodeRule, prefixes: list[str], patterns: list[str], deadline: float) -> set[str]:
    others = []
    for prefix in prefixes:
        listed = commands.run(rule.root / prefix, "ls-files", "-z", "--others", deadline=deadline)
        others += [prefix + path for path in os.fsdecode(listed).split("\0") if path]
    chosen = set()
    for pattern in patterns:
        matches = list(filter(matcher(pattern), others))
        if not matches and not os.path.lexists(rule.root / pattern):
            raise NshenvError(f"include {pattern!r} matches no untracked file; patterns start at {rule.root}")
        allowed = {path for path in matches if not rule.in_output_folder(path)}
        if matches and not allowed:
            _log.warning("include %r matches only run outputs, which only `git add` lets in", pattern)
        chosen |= allowed
    return chosen


def choose(
    rule: CodeRule,
    changes: dict[str, FileChange],
    submodules: Iterable[str],
    include: list[str],
    exclude: list[str],
    deadline: float,
) -> tuple[list[str], list[str]]:
    """Return the files to copy (tracked ones, new code, and what `include` adds), and those that `include` added."""
    prefixes = ["", *(f"{path}/" for path in submodules)]
    paths = {
        path for path, change in changes.items() if change.repository in prefixes and change.mode != GITLINK
    }
    for prefix in prefixes:
        index = output.parse_index(commands.run(rule.root / prefix, *output.INDEX, deadline=deadline))
        paths.update(prefix + path for path, entry in index.items() if entry.mode != GITLINK)
    paths -= {path for path, change in changes.items() if change.mode == ABSENT}
    included = _included(rule, prefixes, include, deadline) - paths if include else set()
    paths |= included
    for pattern in exclude:
        if not (excluded := set(filter(matcher(pattern), paths))):
            _log.warning("exclude %r matches no file; patterns start at %s", pattern, rule.root)
        paths -= excluded
    paths = {path for path in paths if not path.startswith(f"{frozen.OWN_FOLDER}/")}
    return sorted(paths), sorted(included & paths)


def untracked_secrets(
    changes: Changes, included: list[str], submodules: list[str], exclude: list[str]
) -> list[str]:
    """Return the untracked files that would be frozen, as code or by `include`, but are named like secrets."""
    absent = tuple(prefix for prefix in changes.tree.statuses if prefix and prefix[:-1] not in submodules)
    unwanted = list(map(matcher, exclude))
    return [
        path
        for path in sorted({*filter(changes.rule.has_code_name, changes.other_untracked), *included})
        if looks_secret(path)
        and not path.startswith(absent)
        and not changes.rule.in_output_folder(path)
        and not any(matches(path) for matches in unwanted)
    ]


def link_to_checkout(root: Path, paths: list[str], into: Path) -> None:
    """Give a snapshot links to files such as `credentials.py`, which its job needs and which are not to be copied."""
    _make_folders(root, paths, into)
    for path in paths:
        (into / path).symlink_to(root / path)


def missing_modules(root: Path, paths: list[str], import_roots: list[str], exclude: list[str]) -> list[str]:
    """Return the modules that the checkout can import and the snapshot cannot, such as an ignored `_version.py`."""
    packages = (path.rpartition("/")[0] for path in paths if path.endswith("/__init__.py"))
    found = {
        posixpath.normpath(f"{folder}/{name}")
        for folder in {*import_roots, *packages}
        if (root / folder).is_dir()
        for name in os.listdir(root / folder)
        if name.endswith((".py", ".so"))
    }
    unwanted = list(map(matcher, exclude))
    return sorted(path for path in found.difference(paths) if not any(test(path) for test in unwanted))


def _copy_content(source: str, target: str, info: os.stat_result) -> tuple[int, int, int]:
    size = checksum = 0
    reader = os.open(source, READ_FLAGS)
    try:
        writer = os.open(target, _WRITE_FLAGS, 0o600)
        try:
            while chunk := os.read(reader, min(info.st_size + 1, MIB)):
                size += len(chunk)
                checksum = zlib.crc32(chunk, checksum)
                while chunk:
                    chunk = chunk[os.write(writer, chunk) :]
                if size == info.st_size:
                    break
            os.chmod(writer, stat.S_IMODE(info.st_mode))
            os.utime(writer, ns=(info.st_atime_ns, info.st_mtime_ns))
        finally:
            os.close(writer)
    finally:
        os.close(reader)
    return size, info.st_mtime_ns, checksum


def _write_as_read(target: str, change: FileChange, content: bytes) -> tuple[int, int, int]:
    """Write a changed file with the bytes that its digest is of, whatever has become of it since."""
    with open(os.open(target, _WRITE_FLAGS, 0o600), "wb") as file:
        file.write(content)
    os.chmod(target, change.permissions)
    os.utime(target, ns=(change.modified_ns, change.modified_ns))
    return len(content), change.modified_ns, zlib.crc32(content)


def _make_folders(root: Path, paths: list[str], into: Path) -> None:
    """Make the folders of `paths` in the copy, each open to no more people than the original."""
    leaves = {path.rpartition("/")[0] for path in paths}
    for folder in sorted(
        {Path(), *(above for leaf in leaves for above in (Path(leaf), *Path(leaf).parents))}
    ):
        (into / folder).mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            closed = ~os.stat(root / folder).st_mode & (stat.S_IRWXG | stat.S_IRWXO)
            os.chmod(into / folder, stat.S_IMODE(os.stat(into / folder).st_mode) & ~closed)


def copy(
    changes: Changes, paths: list[str], into: Path, on_progress: Progress
) -> dict[str, tuple[int, int, int]]:
    """Copy files and links with their modes and times. Return the manifest's `files`."""
    root = changes.rule.root
    files = {}
    _make_folders(root, paths, into)
    for number, path in enumerate(paths):
        if number % 500 == 0:
            on_progress(f"Copying file {number + 1} of {len(paths)}")
        source = f"{root}/{path}"
        target = f"{into}/{path}"
        if path in changes.contents and changes.found[path].mode in output.FILE_MODES:
            files[path] = _write_as_read(target, changes.found[path], changes.contents[path])
            continue
        try:
            info = os.lstat(source)
        except (FileNotFoundError, NotADirectoryError):
            continue  # Outside a sparse checkout.
        if stat.S_ISLNK(info.st_mode):
            os.symlink(os.readlink(source), target)
        elif stat.S_ISREG(info.st_mode):
            files[path] = _copy_content(source, target, info)
    return files


# A submitted job's configs and scripts


def _named_in(argument: object, depth: int = 0) -> Iterator[str]:
    """Yield the texts in a job's arguments that may be paths."""
    if isinstance(argument, (str, Path)) and len(str(argument)) < _LONGEST_PATH:
        yield str(argument).rpartition("=")[2]
    elif isinstance(argument, (list, tuple, dict)) and depth < 3:
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from _named_in(item, depth + 1)


def _files_near(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield the files in some folders, and all beneath their folders such as `configs`."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                if _FOLDER_OF_CONFIGS.fullmatch(path.name):
                    yield from path.rglob("*")
                yield path


def write_list(file: Path, snapshot: Path, arguments: object, exclude: list[str]) -> None:
    """List a snapshot's text files by their live paths, and the configs that it lacks, such as ignored ones.

    Binary files are left out: native code may write them unseen, and then they would pass for edited.
    """
    manifest = frozen.read_manifest(snapshot)
    source = Path(manifest.source)
    files: dict[str, tuple[int, int, int | None]] = {}
    for name, state in manifest.files.items():
        if CodeRule.has_code_name(name) or Path(name).suffix in _TEXT_SUFFIXES:
            files[str(source / name)] = state

    folders = {Path.cwd(), *(Path(path).parent for path in files)}
    unwanted = list(map(matcher, exclude))
    for path in (*_files_near(folders), *map(Path, set(_named_in(arguments)))):
        if not (CodeRule.has_code_name(path.name) or path.name == ".env") or not os.path.isfile(path):
            continue
        entry = submitted.entry_of(str(path))
        if entry in files or any(matches(os.path.relpath(entry, source)) for matches in unwanted):
            continue
        with contextlib.suppress(FileNotFoundError):
            info = path.stat()
            # It may have been left out for a credential, so nothing is kept of its content.
            files[entry] = (info.st_size, info.st_mtime_ns, None)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"snapshot": str(snapshot), "files": files}))


@contextlib.contextmanager
def checking_reads(file: Path) -> Iterator[None]:
    """Within a block, make this process and its Python children fail to read a listed file that has changed."""
    check = submitted.start(str(file))
    try:
        with environ.replaced(
            {submitted.VARIABLE: json.dumps([os.path.dirname(submitted.__file__), str(file)])}
        ):
            yield
    finally:
        # An audit hook cannot be removed, and the debug executor runs jobs in this process.
        check.is_active = False

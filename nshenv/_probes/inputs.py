"""What a record calls the files that a run reads, and their digests, within a budget."""

import contextlib
import functools
import hashlib
import itertools
import logging
import math
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._code.code_rule import CONFIG_SUFFIXES, CodeRule
from .._model.capture import current, not_looked_at
from .._regex import regex
from .._secrets.redaction import redact
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike, open_regular, read_text, relative_name, sha256_of
from .._system.folders import NOT_CONTENT, PROJECT_FILES, TOOL_FOLDERS
from .._system.text import printable, with_raw_bytes
from .._system.time_limit import TimeLimitError, deadline_in, half_of, keep_alive, require_time_left
from .git import locate, manifest_of

HUB_PREFIX = "hf://"
BUDGET_SECONDS = 5.0
SMALL_FILE = 1 * MIB
"""A file up to this size is always read whole."""

_BUDGET_BYTES = 2048 * MIB
_MOST_FILES_HASHED = 50_000
_SAMPLES = 16
_SAMPLE_SIZE = 65536
_MODULUS = 1 << 256

_MOST_PROJECT_ENTRIES = 200_000
_MOST_SOURCE_BYTES = 512 * MIB
_ENTRIES_OF_A_DATA_FOLDER = 5000
_HUB_PATH = regex(
    r"(.*/(models|datasets|spaces)--([\w.-]+?))(?:/snapshots/([0-9a-f]{40})(?:/.*)?|/?)", re.DOTALL
)
_FILES_OF_SUFFIX = regex(r"(.*)/\((\.\w+|other) files\)", re.DOTALL)

_log = logging.getLogger("nshenv")


@dataclass
class Budget:
    """How much may still be hashed. Another thread may bring the deadline forward."""

    deadline: float
    size: int = _BUDGET_BYTES

    @classmethod
    def unhurried(cls, *, is_exact: bool) -> "Budget":
        """Return the budget for checking a recorded digest. What is known by its samples alone is not read whole."""
        return cls(math.inf, sys.maxsize if is_exact else -1)

    def take(self, size: int) -> bool:
        """Reserve room for this many bytes, if there is any."""
        if size > self.size:
            return False
        self.size -= size
        return True

    def require_time(self) -> None:
        require_time_left(self.deadline, "hashing it")


@dataclass(frozen=True)
class Digest:
    """What is known of a file or a folder. The names are those of the record's fields."""

    type: str
    size: int | None = None
    file_count: int | None = None
    sha256: str | None = None
    sample_sha256: str | None = None
    revision: str | None = None
    modified: str | None = None
    """Only if the digest is inexact: a file's time of last change in ns, or a digest of a folder's files' times."""

    @property
    def is_exact(self) -> bool:
        return self.sha256 is not None or self.sample_sha256 is None


class RecordedInputs(tuple[str, ...]):
    """The names of another record's inputs, to be read again here. A relative one starts at the project."""


@dataclass(frozen=True)
class Project:
    """The folders from which paths are relative: the checkout and its snapshot, or else the working directory."""

    folders: tuple[str, ...]

    @classmethod
    def find(cls, git_root: PathLike | None) -> "Project":
        checkout = locate(git_root)
        if checkout is None:
            return cls((os.getcwd(),))
        live = [] if checkout.within is None else [manifest_of(checkout.folder).source]
        return cls((str(checkout.folder), *live))

    def name_of(self, path: str) -> str:
        """Return what a record calls an absolute path. A link within the project keeps its own name."""
        return relative_name(path, self.folders)

    def path_of(self, name: str) -> str:
        """Return where a recorded name lies here."""
        return os.path.normpath(os.path.join(self.folders[-1], with_raw_bytes(name)))


def hub_entry(path: str) -> tuple[str, Digest] | None:
    """Return the name and revision of a repository in the Hugging Face cache, for a path in it; else None."""
    match = _HUB_PATH.fullmatch(path)
    if match is None:
        return None
    folder, kind, repository, revision = match.groups()
    revision = revision or read_text(f"{folder}/refs/main")
    name = HUB_PREFIX + ("" if kind == "models" else f"{kind}/") + repository.replace("--", "/")
    return (name, Digest("hub", revision=revision)) if revision else None


def suffix_of(path: str) -> str:
    """Return the suffix by which many files in one folder are grouped, or `other`."""
    suffix = os.path.splitext(path)[1]
    return suffix if re.fullmatch(r"\.[A-Za-z]\w*", suffix) else "other"


def files_of_suffix(folder: str, suffix: str) -> str:
    """Return a path that stands for a folder's own files of one suffix."""
    return f"{folder.rstrip('/')}/({suffix} files)"


def split_files_of_suffix(path: str) -> tuple[str, str | None]:
    """Return the folder and the suffix that `files_of_suffix` was given; for any other path, that and None."""
    group = _FILES_OF_SUFFIX.fullmatch(path)
    return (group[1] or "/", group[2]) if group else (path, None)


def _digest_file(path: str, size: int, budget: Budget) -> Digest:
    """Return a file's digest, and for a large one that of its samples, which is all if the budget is spent."""
    if size <= SMALL_FILE:
        return Digest("file", size, sha256=sha256_of(path))
    # The samples are its size, and pieces spread evenly from its start to its end.
    samples = hashlib.sha256(b"%d\0" % size)
    with open_regular(path) as file:
        for number in range(_SAMPLES):
            file.seek((size - _SAMPLE_SIZE) * number // (_SAMPLES - 1))
            samples.update(file.read(_SAMPLE_SIZE))
    if budget.take(size):
        with contextlib.suppress(TimeLimitError):
            whole = sha256_of(path, budget.require_time)
            return Digest("file", size, sha256=whole, sample_sha256=samples.hexdigest())
    return Digest("file", size, sample_sha256=samples.hexdigest(), modified=str(os.stat(path).st_mtime_ns))


def files_below(
    folder: str, budget: Budget, enclosing: tuple[tuple[int, int], ...] = (), *, is_deep: bool = True
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the regular files below a folder, in no order and in bounded memory. Links are followed."""
    info = os.stat(folder)
    if (info.st_dev, info.st_ino) in enclosing:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            budget.require_time()
            if entry.name in NOT_CONTENT:
                continue
            if entry.is_file():
                yield entry.path, entry.stat()
            elif is_deep and entry.is_dir():
                yield from files_below(entry.path, budget, (*enclosing, (info.st_dev, info.st_ino)))


class _SetDigest:
    """A digest of named items that does not depend on their order, so that no list must be kept and sorted."""

    _sum = 0

    def add(self, name: str, value: object) -> None:
        self._sum += int.from_bytes(hashlib.sha256(os.fsencode(f"{name}\0{value}")).digest(), "big")

    def hexdigest(self) -> str:
        return hashlib.sha256((self._sum % _MODULUS).to_bytes(32, "big")).hexdigest()


def digest_of_contents(files: Iterable[tuple[str, str]]) -> str:
    """Return the digest of a folder, given each file's path within it and its SHA-256."""
    contents = _SetDigest()
    for name, sha256 in files:
        contents.add(name, sha256)
    return contents.hexdigest()


def _digest_folder(folder: str, files: Iterable[tuple[str, os.stat_result]], budget: Budget) -> Digest:
    """Return the digest of a folder's listing, and if the budget allows, of its files' contents."""
    sizes = _SetDigest()
    times = _SetDigest()
    size = count = 0
    paths = []
    start = len(os.path.join(folder, ""))
    for path, info in files:
        sizes.add(path[start:], info.st_size)
        times.add(path[start:], info.st_mtime_ns)
        size += info.st_size
        count += 1
        if count <= _MOST_FILES_HASHED:
            paths.append(path)
    if count <= _MOST_FILES_HASHED and budget.take(size):
        with contextlib.suppress(TimeLimitError):
            contents = []
            for path in paths:
                budget.require_time()
                contents.append((path[start:], sha256_of(path, budget.require_time)))
            return Digest("folder", size, count, digest_of_contents(contents), sizes.hexdigest())
    return Digest("folder", size, count, sample_sha256=sizes.hexdigest(), modified=times.hexdigest())


def digest_input(
    path: str, budget: Budget, counts: Callable[[str, os.stat_result], bool] = lambda *_: True
) -> Digest:
    """Return the digest of a file, a folder, or what `files_of_suffix` stands for; or say that there is none."""
    folder, suffix = split_files_of_suffix(path)
    if suffix is None:
        try:
            info = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return Digest("missing")
        if stat.S_ISREG(info.st_mode):
            return _digest_file(path, info.st_size, budget)
        if not stat.S_ISDIR(info.st_mode):
            raise NshenvError("it is a pipe or a device, which has no digest")
    files = files_below(folder, budget, is_deep=suffix is None)
    if suffix:
        files = (file for file in files if suffix_of(file[0]) == suffix)
    return _digest_folder(folder, (file for file in files if counts(*file)), budget)


def _project_code(rule: CodeRule) -> Iterator[str]:
    """Yield a project's code outside its folders of data and outputs.

    Nothing here tells a config from a run's `results.json`, so such files count only within a package.
    """
    waiting = [("", False)]
    entries_seen = 0
    while waiting:
        keep_alive()
        prefix, in_package = waiting.pop()
        in_package = in_package or os.path.isfile(rule.root / prefix / "__init__.py")
        may_be_data = bool(prefix) and not in_package
        try:
            with os.scandir(rule.root / prefix) as listed:
                most = _ENTRIES_OF_A_DATA_FOLDER if may_be_data else _MOST_PROJECT_ENTRIES + 1
                entries = list(itertools.islice(listed, most))
        except (FileNotFoundError, PermissionError):
            continue  # Python cannot import from it either.
        if may_be_data and len(entries) == _ENTRIES_OF_A_DATA_FOLDER:
            continue
        entries_seen += len(entries)
        if entries_seen > _MOST_PROJECT_ENTRIES:
            raise NshenvError(f"{rule.root} has too many files to search for code; put it under git")
        for entry in entries:
            path = prefix + entry.name
            if entry.is_file():
                is_config = os.path.splitext(path)[1].lower() in CONFIG_SUFFIXES
                if (in_package or not is_config or path in PROJECT_FILES) and rule.is_code(path):
                    yield path
            elif entry.is_dir(follow_symlinks=False):
                is_tools = entry.name.startswith(".") or entry.name in TOOL_FOLDERS
                if not is_tools and not rule.in_output_folder(f"{path}/"):
                    waiting.append((f"{path}/", in_package))


def editable_source_sha256(folder: Path, outputs: Iterable[Path]) -> str:
    """Return a digest of the code of an editable install that no repository holds. `outputs` are the run's folders."""
    root = Path(os.path.realpath(folder))
    budget = Budget(math.inf, _MOST_SOURCE_BYTES)
    contents = _SetDigest()
    for path in _project_code(CodeRule(root, outputs)):
        if not budget.take(os.path.getsize(root / path)):
            raise NshenvError(f"{root} has too much code to hash; put it under git")
        contents.add(path, sha256_of(root / path))
    return contents.hexdigest()


def as_paths(inputs: PathLike | Iterable[PathLike]) -> Sequence[str]:
    """Return one path, or several, as absolute paths. A URL stays as it is."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    texts = [os.fsdecode(path) for path in given]
    return [text if "://" in text else os.path.abspath(os.path.expanduser(text)) for text in texts]


def add_hub_entry(found: dict[str, Digest], name: str, digest: Digest) -> None:
    """Add a repository under its name. A second revision of it gets a name of its own."""
    found[name if found.get(name, digest) == digest else f"{name}@{digest.revision}"] = digest


def input_entry(digest: Digest, found_by: str | None) -> dict[str, Any]:
    return {**vars(digest), "is_exact": digest.is_exact, "found_by": found_by}


def _size_or_most(path: str) -> float:
    return os.path.getsize(path) if os.path.isfile(path) else math.inf


def declared_inputs(
    inputs: PathLike | Iterable[PathLike] | None, git_root: PathLike | None
) -> dict[str, dict[str, Any]] | None:
    """Return a record's `inputs`; with none given, they are not recorded. The smallest files get the budget first."""
    if inputs is None:
        not_looked_at()
        return None
    state = current()
    project = Project.find(git_root)
    budget = Budget(min(deadline_in(BUDGET_SECONDS), max(half_of(state.deadline), deadline_in(1))))
    if isinstance(inputs, RecordedInputs):
        # Which revision a run would get here depends on its code.
        state.not_recorded += [f"inputs.{name}" for name in inputs if "://" in name]
        paths = {name: project.path_of(name) for name in inputs if "://" not in name}
    else:
        paths = {redact(path) if "://" in path else project.name_of(path): path for path in as_paths(inputs)}

    def read(name: str, path: str) -> Digest:
        if path.startswith(HUB_PREFIX):
            raise NshenvError("which revision of it was loaded is not known")
        if "://" in path:
            raise NshenvError("it is a URL, and nshenv reads local files only")
        digest = digest_input(path, budget)
        if digest.type == "missing" and not isinstance(inputs, RecordedInputs):
            _log.warning("%s", printable(f"The input {name} does not exist"))
        return digest

    found: dict[str, Digest] = {}
    readers = {}
    for name, path in sorted(paths.items(), key=lambda item: (_size_or_most(item[1]), item[0])):
        entry = hub_entry(path)
        if entry:
            add_hub_entry(found, *entry)
        else:
            readers[name] = functools.partial(read, name, path)
    found |= {name: digest for name, digest in state.read_each(readers).items() if digest}
    state.not_recorded += [f"inputs.{name}.sha256" for name, digest in found.items() if not digest.is_exact]
    return {name: input_entry(found[name], "declaration") for name in sorted(found)}

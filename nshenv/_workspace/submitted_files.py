"""Listing the configs and scripts of a job as it is submitted, and holding the job to that list."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._code import frozen
from .._code.code_rule import CodeRule
from .._observer import submitted
from .._system import environ
from .snapshot_files import matcher

_TEXT_SUFFIXES = ("", ".txt", ".csv", ".tsv", ".jsonl", ".xml", ".env")
_FOLDER_OF_CONFIGS = re.compile(r"(?i)(conf|config|cfg|setting)s?")
_LONGEST_PATH = 4096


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
        with suppress(OSError):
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
        with suppress(FileNotFoundError):
            info = path.stat()
            # It may have been left out for a credential, so nothing is kept of its content.
            files[entry] = (info.st_size, info.st_mtime_ns, None)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"snapshot": str(snapshot), "files": files}))


@contextmanager
def checking_reads(file: Path) -> Iterator[None]:
    """Within a block, make this process and its Python children fail to read a listed file that has changed."""
    check = submitted.start(str(file))
    try:
        with environ.replaced(
            {submitted.VARIABLE: json.dumps([os.path.dirname(submitted.__file__), str(file)])}
        ):
            yield
    finally:
        check.is_active = (
            False  # An audit hook cannot be removed, and the debug executor runs jobs in this process.
        )

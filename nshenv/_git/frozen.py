"""Finding a code snapshot on disk, and reading its manifest."""

import json
import os
import sys
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._system.errors import NshenvError
from .._system.files import MIB

OWN_FOLDER = ".nshenv"
MANIFEST = f"{OWN_FOLDER}/snapshot.json"
PATCH = f"{OWN_FOLDER}/changes.patch"
_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    """What a snapshot says of itself. Paths other than `source` are relative to the snapshot."""

    source: str
    """Root of the checkout that was copied."""
    import_roots: list[str]
    modules: list[str]
    repositories: dict[str, dict[str, Any]]
    """The git section of the checkout (under ".") and of each submodule."""
    files: dict[str, tuple[int, int, int]]
    """Size, modification time in nanoseconds and CRC-32 of each regular file."""
    included: list[str]
    """The files that are there by `include` alone, and so are no part of the commit or its changes."""

    def has_code_in(self, folder: str) -> bool:
        return any(path.startswith(f"{folder}/") for path in self.files.keys() - set(self.included))

    def to_bytes(self) -> bytes:
        return json.dumps({"schema_version": _VERSION, **vars(self)}).encode()


def read_manifest(snapshot: Path) -> Manifest:
    try:
        fields = json.loads((snapshot / MANIFEST).read_bytes())
        if (version := fields.pop("schema_version")) > _VERSION:
            raise NshenvError(f"the snapshot {snapshot} has format {version}; upgrade nshenv to read it")
        return Manifest(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise NshenvError(f"{snapshot / MANIFEST} is damaged") from error


def is_snapshot(folder: Path) -> bool:
    return os.path.isfile(os.path.join(folder, MANIFEST))


def active_snapshot() -> Path | None:
    """The snapshot whose code this process, or its children, import."""
    for entry in (*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path):
        if str(entry).endswith(OWN_FOLDER) and is_snapshot(Path(entry).parent):
            return Path(entry).parent.resolve()
    return None


def _checksum(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(MIB):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def altered_files(snapshot: Path, files: Iterable[tuple[str, tuple[int, int, int]]]) -> dict[str, str]:
    """The files that someone edited or removed after the snapshot was taken, with their present state."""
    altered = {}
    for path, (size, modified, checksum) in files:
        location = os.path.join(snapshot, path)
        try:
            info = os.stat(location)
        except (FileNotFoundError, NotADirectoryError):
            altered[path] = "removed"
            continue
        # A snapshot that was copied elsewhere has new times and the same bytes.
        if (info.st_size, info.st_mtime_ns) != (size, modified) and (now := _checksum(location)) != checksum:
            altered[path] = f"{info.st_size} {now}"
    return altered

"""Finding a code snapshot on disk, and reading its manifest."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._system.errors import NshenvError
from .._system.files import chunks_of, open_regular, read_bytes
from .._system.time_limit import keep_alive

OWN_FOLDER = ".nshenv"
MANIFEST = f"{OWN_FOLDER}/snapshot.json"
PATCH = f"{OWN_FOLDER}/changes.patch"
_SCHEMA_VERSION = 1


class Manifest(NamedTuple):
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

    def to_bytes(self) -> bytes:
        return json.dumps({"schema_version": _SCHEMA_VERSION, **self._asdict()}).encode()


def read_manifest(snapshot: Path) -> Manifest:
    """Return a snapshot's manifest. Raise `NshenvError` if it is damaged or from a newer nshenv."""
    try:
        fields = json.loads(read_bytes(snapshot / MANIFEST))
        version = fields.pop("schema_version")
        if version > _SCHEMA_VERSION:
            raise NshenvError(f"the snapshot {snapshot} has format {version}; upgrade nshenv to read it")
        return Manifest(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise NshenvError(f"{snapshot / MANIFEST} is damaged") from error


def is_snapshot(folder: Path) -> bool:
    return os.path.isfile(os.path.join(folder, MANIFEST))


def snapshot_on(search_path: Iterable[str]) -> Path | None:
    """Return the snapshot whose own folder is on a search path; None if there is none."""
    for entry in search_path:
        if str(entry).endswith(OWN_FOLDER) and is_snapshot(Path(entry).parent):
            return Path(entry).parent.resolve()
    return None


def altered_files(snapshot: Path, manifest: Manifest, prefix: str) -> dict[str, str]:
    """Return the state of each file below `prefix` that has changed since: "removed", or its size and CRC-32."""
    altered = {}
    for path, (size, modified, checksum) in manifest.files.items():
        if not path.startswith(prefix):
            continue
        keep_alive()
        location = os.path.join(snapshot, path)
        try:
            info = os.stat(location)
        except (FileNotFoundError, NotADirectoryError):
            altered[path] = "removed"
            continue
        if (info.st_size, info.st_mtime_ns) == (size, modified):
            continue
        # A snapshot that was copied elsewhere has new times and the same bytes.
        present_checksum = 0
        with open_regular(location) as file:
            for chunk in chunks_of(file):
                present_checksum = zlib.crc32(chunk, present_checksum)
        if present_checksum != checksum:
            altered[path] = f"{info.st_size} {present_checksum}"
    return altered

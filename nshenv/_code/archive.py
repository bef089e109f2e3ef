"""The zip of a pack, and of the code saved with an attempt: plain files, and a manifest of their digests.

One that is read is untrusted. Nothing of it is written to disk before all of it has been checked.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

from .._system.errors import NshenvError
from .._system.files import MIB, chunks_of, open_regular, read_start

MANIFEST = "nshenv-pack.json"
RECORD = "record.json"
SITE_PREFIX = "site-packages/"
"""Starts the name of a file among the packages."""
MOST_FILES = 50_000
MAX_SIZE = 4096 * MIB

_FORMAT = 2
"""Since 2, a commit may lack files or build on another, and no zip holds a git bundle."""
_MAX_DIRECTORY = 7 * MIB
_MAX_MANIFEST = 24 * MIB
_FIRST_NAME = slice(30, 300)
_TOO_MANY_FILES = f"it has more than the limit of {MOST_FILES:,} files"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError)

_member_name = functools.partial(quote, safe="/ !#$&'()+,;=@[]^{}", errors="surrogateescape")
_path_of = functools.partial(unquote, errors="surrogateescape")


class _RefusedError(NshenvError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"refusing the pack: {reason}")


class _BoundedFile(io.BufferedReader):
    """`zipfile` reads a whole directory at once, and takes seconds and gigabytes to parse a huge one."""

    def __init__(self, path: Path) -> None:
        super().__init__(open_regular(path).detach())  # type: ignore[attr-defined]

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_DIRECTORY:
            raise _RefusedError(_TOO_MANY_FILES)
        return super().read(size)


def is_plain_path(path: str) -> bool:
    """Return whether a relative path stays below its start, and out of any repository's own folder."""
    parts = path.replace("\\", "/").split("/")
    return "\0" not in path and not any(part.lower() in ("", ".", "..", ".git") for part in parts)


def open_content(content: bytes | Path) -> IO[bytes]:
    """Open a file that is given by its bytes, or by where they lie."""
    return io.BytesIO(content) if isinstance(content, bytes) else open_regular(content)


class ArchiveWriter:
    """Adds files to a zip, and at last the manifest."""

    def __init__(self, file: IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file, "w")
        self._members: dict[str, tuple[int, str]] = {}
        self.size = 0

    def __contains__(self, path: str) -> bool:
        return _member_name(path) in self._members

    def has_room(self, size: int, count: int) -> bool:
        return self.size + size <= MAX_SIZE and len(self._members) + count < MOST_FILES

    def add(self, path: str, content: bytes | Path, is_executable: bool = False) -> None:
        """Add a file, given its bytes or where they lie, unless one of that path is there."""
        if path in self:
            return
        # With no time and no owner, the same files give the same bytes.
        info = zipfile.ZipInfo(_member_name(path))
        info.external_attr = (stat.S_IFREG | (0o755 if is_executable else 0o644)) << 16
        info.compress_type = zipfile.ZIP_STORED if path.endswith((".whl", ".zip")) else zipfile.ZIP_DEFLATED
        digest = hashlib.sha256()
        with open_content(content) as stream, self._zip.open(info, "w", force_zip64=True) as member:
            for chunk in chunks_of(stream):
                member.write(chunk)
                digest.update(chunk)
        if path != MANIFEST:
            self._members[info.filename] = (info.file_size, digest.hexdigest())
            self.size += info.file_size
        if not self.has_room(0, 0):
            raise NshenvError(f"a pack holds {MOST_FILES:,} files and {MAX_SIZE // MIB:,} MiB at most")

    def finish(self, facts: dict[str, Any]) -> None:
        """Add the manifest, which makes the zip whole."""
        manifest = {"schema_version": _FORMAT, **facts, "members": self._members}
        self.add(MANIFEST, json.dumps(manifest).encode())
        self._zip.close()

    def close(self) -> None:
        """Let go of the zip, finished or not."""
        with contextlib.suppress(OSError, ValueError):
            self._zip.close()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with _BoundedFile(path) as file, zipfile.ZipFile(file) as archive:
            yield archive
    except _DAMAGE as error:
        raise _RefusedError("it is truncated or damaged") from error


def is_archive(path: Path) -> bool:
    """Return whether a zip file is one of these, as against a checkpoint."""
    start = read_start(path, _FIRST_NAME.stop) if path.is_file() else None
    if not start or not start.startswith(b"PK") or b"/data.pkl" in start[_FIRST_NAME]:
        return False
    if start[_FIRST_NAME].startswith(RECORD.encode()):
        return True  # Even if it was cut short.
    with contextlib.suppress(*_DAMAGE), _BoundedFile(path) as file, zipfile.ZipFile(file) as archive:
        return MANIFEST in archive.NameToInfo
    return False


def _require_sound_entries(entries: list[zipfile.ZipInfo]) -> None:
    if len(entries) > MOST_FILES:
        raise _RefusedError(_TOO_MANY_FILES)
    if sum(entry.file_size for entry in entries) > MAX_SIZE + _MAX_MANIFEST:
        raise _RefusedError(f"its contents are larger than the limit of {MAX_SIZE // MIB:,} MiB")
    paths = set()
    for entry in entries:
        path = _path_of(entry.orig_filename)
        if not is_plain_path(path):
            raise _RefusedError(f"its entry {path[:200]!r} leads outside")
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
            raise _RefusedError(f"its entry {path[:200]!r} is a link or a device")
        if path in paths or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise _RefusedError(f"its entry {path[:200]!r} is there twice, or is packed in an unknown way")
        paths.add(path)


class Archive:
    """An archive whose entries agree with its manifest. Each file's digest is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _opened(path) as archive:
            _require_sound_entries(archive.infolist())
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
            if MANIFEST not in sizes:
                raise _RefusedError("it has no manifest, so it is truncated or is no pack")
            if sizes.pop(MANIFEST) > _MAX_MANIFEST:
                raise _RefusedError(f"its manifest is larger than the limit of {_MAX_MANIFEST // MIB} MiB")
            with archive.open(MANIFEST) as member:
                text = b"".join(chunks_of(member))
        try:
            self.facts: dict[str, Any] = json.loads(text)
            if self.facts["schema_version"] > _FORMAT:
                raise NshenvError("the pack is from a newer nshenv; upgrade nshenv")
            members = self.facts.pop("members")
            self._members = {name: (size, digest) for name, (size, digest) in members.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise _RefusedError("its manifest is damaged") from None
        for name in sizes.keys() | self._members.keys():
            if sizes.get(name) != self._members.get(name, (None,))[0]:
                raise _RefusedError(
                    f"{name[:200]!r} does not match its size and digest in the manifest, so it was altered"
                )
        self.paths = [_path_of(name) for name in self._members]

    def _chunks(self, archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with archive.open(name) as member:
            for chunk in chunks_of(member):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != self._members[name][1]:
            raise _RefusedError(f"{name[:200]!r} does not match its digest, so it was altered")

    def read(self, path: str, limit: int) -> bytes | None:
        """Return a file's content; None if there is no such file."""
        name = _member_name(path)
        if name not in self._members:
            return None
        if self._members[name][0] > limit:
            raise _RefusedError(f"{path} is larger than the limit of {limit // MIB} MiB")
        with _opened(self.path) as archive:
            return b"".join(self._chunks(archive, name))

    def verify(self) -> None:
        """Check the digest of every file, the smallest first."""
        with _opened(self.path) as archive:
            for name in sorted(self._members, key=lambda name: self._members[name][0]):
                for _ in self._chunks(archive, name):
                    pass

    def extract_one(self, path: str, target: Path) -> None:
        if path not in self.paths:
            raise _RefusedError(f"it lacks {path}")
        with _opened(self.path) as archive, open(target, "xb") as file:
            file.writelines(self._chunks(archive, _member_name(path)))

    def extract(self, folder: Path) -> None:
        """Write every file below a new folder, other than outputs and the packs of earlier steps."""
        folder.mkdir()
        with _opened(self.path) as archive:
            for name in (name for name in self._members if not name.startswith(("steps/", "outputs/"))):
                target = folder / _path_of(name)
                target.parent.mkdir(parents=True, exist_ok=True)
                mode = 0o777 if archive.getinfo(name).external_attr >> 16 & stat.S_IXUSR else 0o666
                with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                    file.writelines(self._chunks(archive, name))


def member_of(name: str) -> str:
    """Return where a pack holds the file or folder of a recorded name, or refuse one that leads outside."""
    if name.startswith("/"):
        member = f"outside{name}"
    elif name.startswith(SITE_PREFIX):
        member = name
    else:
        member = f"files/{name}"
    if not is_plain_path(member.removesuffix("/.")):
        raise NshenvError(
            f"refusing the record: its path {name[:200]!r} is not plain, and could lead elsewhere"
        )
    return member.removesuffix("/.")

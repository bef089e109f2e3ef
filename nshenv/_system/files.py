"""Reads that are bounded and writes that are whole or absent."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

from .errors import NshenvError
from .text import encodable
from .time_limit import keep_alive

PathLike = str | os.PathLike[str]
MIB = 1 << 20
TEMPORARY_SUFFIX = ".nshenv-tmp"

# O_NONBLOCK keeps a named pipe, where a file was expected, from blocking for ever.
READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK


class AlreadyExistsError(NshenvError):
    """A write would have replaced a file."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(f"{path} already exists; to replace it, pass --force (overwrite=True in Python)")


def open_regular(path: PathLike) -> BinaryIO:
    """Open a regular file to read it. Anything else, such as a named pipe, is refused without waiting."""
    file = open(path, "rb", opener=lambda name, _: os.open(name, READ_FLAGS))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(errno.EINVAL, "it is a pipe or a device, not a file", os.fspath(path))
    return file


def read_bytes(path: PathLike) -> bytes:
    with open_regular(path) as file:
        return file.read()


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the rest of a stream in pieces, showing with each that the step is getting on."""
    while chunk := stream.read(MIB):
        keep_alive()
        yield chunk


def read_start(path: PathLike, size: int = 65536) -> bytes | None:
    """Return up to `size` bytes of a file, or None if there is no such file."""
    try:
        descriptor = os.open(path, READ_FLAGS)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data = bytearray()
        # Files under /proc come a page at a time.
        while len(data) < size and (chunk := os.read(descriptor, min(size - len(data), 65536))):
            data += chunk
        return bytes(data)
    finally:
        os.close(descriptor)


def read_text(path: PathLike, size: int = 65536) -> str | None:
    """As `read_start`, decoded and stripped."""
    data = read_start(path, size)
    return None if data is None else os.fsdecode(data).strip()


def temporary_sibling(path: Path) -> Path:
    """An unused name beside `path` that no reader takes for a finished file."""
    return path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}{TEMPORARY_SUFFIX}")


def require_empty_folder(path: Path) -> None:
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise NshenvError(f"{path} exists and is not an empty folder; choose another destination")


def _publish_new(temporary: Path, path: Path) -> None:
    """Give a file a name that must be free. Raise `FileExistsError` if it is not."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EACCES):
            raise
        # A file system without hard links: claim the name, then fill it.
        path.touch(exist_ok=False)
        os.replace(temporary, path)


class Content(NamedTuple):
    """A file that is to be written."""

    path: Path
    data: bytes
    widest_mode: int = 0o777
    """The permissions that it may have at most. The umask, or the file that it replaces, may narrow them."""


def _put_on_disk(file: BinaryIO) -> None:
    if not file.closed:
        file.flush()
        os.fsync(file.fileno())
        file.close()


@contextlib.contextmanager
def writing(path: Path, *, overwrite: bool, widest_mode: int = 0o777) -> Iterator[BinaryIO]:
    """Give a file to fill, which appears under its name only when the block has ended without an error.

    A file that is replaced hands its permissions on. A link is written through, and stays.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise NshenvError(f"cannot write {path}: it is a folder or a device; name a file")
    if os.path.lexists(path) and not overwrite:
        raise AlreadyExistsError(path)
    target = Path(os.path.realpath(path)) if overwrite else path
    temporary = temporary_sibling(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "xb", opener=functools.partial(os.open, mode=0o666 & widest_mode)) as file:
            with contextlib.suppress(OSError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode) & widest_mode)
            yield file
            _put_on_disk(file)
        (os.replace if overwrite else _publish_new)(temporary, target)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise AlreadyExistsError(path) from None
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise NshenvError(f"cannot write {path}: {cause}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_together(contents: Sequence[Content], *, overwrite: bool = False) -> None:
    """Write files that belong together, creating their folders. They appear in order, once all are on the disk."""
    with contextlib.ExitStack() as publishing:
        for path, data, widest_mode in reversed(contents):
            file = publishing.enter_context(writing(path, overwrite=overwrite, widest_mode=widest_mode))
            file.write(data)
            _put_on_disk(file)


def write_atomically(path: PathLike, data: bytes, *, overwrite: bool = False) -> None:
    """Write a whole file, creating its folder. Of two racing writers, one gets `AlreadyExistsError`."""
    write_together([Content(Path(path), data)], overwrite=overwrite)


def relative_name(path: str, folders: Sequence[str]) -> str:
    """Return an absolute path as relative to the first folder that holds it, if one does. A link keeps its name."""
    parent, name = os.path.split(path)
    for spelling in (path, os.path.join(os.path.realpath(parent), name), os.path.realpath(path)):
        for folder in folders:
            if Path(spelling).is_relative_to(folder):
                return str(encodable(Path(spelling).relative_to(folder).as_posix()))
    return str(encodable(path))


def new_hash(algorithm: str = "sha256", data: bytes = b"") -> Any:
    """As `hashlib.new`. That module loads OpenSSL, for which `nshenv run` in a clean checkout need not wait."""
    import hashlib

    return hashlib.new(algorithm, data, usedforsecurity=False)


def hash_file(path: PathLike, algorithm: str, on_chunk: Callable[[], None] = lambda: None) -> bytes:
    """Return the digest of a regular file's content. `on_chunk` may raise to give up."""
    digest = new_hash(algorithm)
    with open_regular(path) as file:
        for chunk in chunks_of(file):
            on_chunk()
            digest.update(chunk)
    return bytes(digest.digest())


def sha256_of(path: PathLike, on_chunk: Callable[[], None] = lambda: None) -> str:
    """Return the SHA-256 of a regular file's content, in hexadecimal."""
    return hash_file(path, "sha256", on_chunk).hex()

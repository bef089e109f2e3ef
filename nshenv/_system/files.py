"""Reads that are bounded and writes that are whole or absent."""

import contextlib
import errno
import os
import stat
from pathlib import Path

from .errors import NshenvError

PathLike = str | os.PathLike[str]
MIB = 1 << 20
TEMPORARY_SUFFIX = ".nshenv-tmp"

# O_NONBLOCK keeps a named pipe, where a file was expected, from blocking for ever.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class AlreadyExistsError(NshenvError):
    """A write would have replaced a file."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(f"{path} already exists; to replace it, pass --force (overwrite=True in Python)")


def read_start(path: PathLike, size: int = 65536) -> bytes | None:
    """Up to `size` bytes of a file, or None if there is no such file."""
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
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise AlreadyExistsError(path) from None
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL, errno.EACCES):
            raise
        # A file system without hard links: claim the name, then fill it.
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise AlreadyExistsError(path) from None
        os.replace(temporary, path)


def write_atomically(path: PathLike, data: bytes, *, overwrite: bool = False) -> None:
    """Write a whole file, creating its folder. Of two racing writers, one gets `AlreadyExistsError`."""
    path = Path(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise NshenvError(f"cannot write {path}: it is a folder or a device; name a file")
    target = Path(os.path.realpath(path)) if overwrite else path
    temporary = temporary_sibling(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            with contextlib.suppress(OSError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            os.replace(temporary, target)
        else:
            _publish_new(temporary, target)
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise NshenvError(f"cannot write {path}: {cause}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()

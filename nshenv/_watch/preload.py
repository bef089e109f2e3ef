"""The native library from outside: whether it can be used here, and which programs it cannot be loaded into."""

import contextlib
import functools
import os
import re
import stat
import struct
from pathlib import Path

from .. import _observer
from .._observer.variables import LIBRARY
from .._system.files import read_start

_FOLDER = Path(_observer.__file__).parent
_START_OF_PROGRAM = 8192
_ELF = b"\x7fELF"
_64_BIT_LITTLE_ENDIAN = b"\x02\x01"
_PT_INTERP = 3
_GO_BUILD_NOTE = b"\x04\0\0\0Go\0\0"


def _linked_plainly() -> Path:
    """Return a link to the library's folder whose path can stand in LD_PRELOAD. It stays, as a daemon may need it."""
    import tempfile

    link = Path(tempfile.mkdtemp(prefix="nshenv-"), _FOLDER.name)
    link.symlink_to(_FOLDER)
    return link


@functools.cache
def library() -> str | None:
    """Return the library's path; None if it was not built, or cannot be loaded on this machine."""
    with contextlib.suppress(OSError, ImportError, AttributeError):
        from _ctypes import dlopen  # The rest of ctypes takes ten times as long to import.

        dlopen(str(_FOLDER / LIBRARY), os.RTLD_NOW)
        return str((_linked_plainly() if re.search(r"[\s:$]", str(_FOLDER)) else _FOLDER) / LIBRARY)
    return None


def why_unwatchable(program: str) -> str | None:
    """Return why the library cannot see a program's files; None if it can, or if that is no program."""
    try:
        start = read_start(program, _START_OF_PROGRAM) or b""
        if interpreter := re.match(rb"#![ \t]*(/\S+)", start):
            program = os.fsdecode(interpreter[1])
            start = read_start(program, _START_OF_PROGRAM) or b""
        info = os.stat(program)
    except OSError:
        return None
    if not start.startswith(_ELF):
        return None
    if not start.startswith(_ELF + _64_BIT_LITTLE_ENDIAN):
        return "it is built for another kind of machine"
    if info.st_mode & stat.S_ISUID and info.st_uid != os.geteuid():
        return "it runs as another user"
    if _GO_BUILD_NOTE in start:
        return "it is written in Go, which bypasses the C library"
    with contextlib.suppress(struct.error):
        table, size, count = struct.unpack_from("<32xQ14xHH", start)
        if _PT_INTERP not in (
            struct.unpack_from("<I", start, table + index * size)[0] for index in range(count)
        ):
            return "it is linked statically"
    return None

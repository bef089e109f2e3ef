"""Plain values out of a `torch.save` archive, without torch and without unpickling."""

import pickletools
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from .errors import NshenvError
from .files import MIB

SHARDED_META = "meta.pt"
"""The archive that holds all but the tensors in Lightning's sharded checkpoints."""

_MAX_PICKLE = 256 * MIB
_BOOKKEEPING = frozenset({"PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME"})


def literals(path: Path) -> Iterator[object]:
    """Yield the strings and numbers in the archive's `data.pkl` in order, and None for each other opcode."""
    return (argument for name, argument in opcodes(path) if name not in _BOOKKEEPING)


def opcodes(path: Path) -> Iterator[tuple[str, object]]:
    """Yield the name and argument of each opcode in the archive's `data.pkl`."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = (item for item in archive.infolist() if item.filename.split("/")[1:] == ["data.pkl"])
            if (member := next(members, None)) is None:
                raise NshenvError("a zip archive, but not a checkpoint: it has no data.pkl")
            if member.file_size > _MAX_PICKLE:
                raise NshenvError(f"its data.pkl is larger than {_MAX_PICKLE // MIB} MiB")
            with archive.open(member) as stream:
                for opcode, argument, _ in pickletools.genops(stream):
                    yield opcode.name, argument
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise NshenvError("a truncated or damaged checkpoint") from error

"""Reading committed files from git's object store, with no filter."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from .._system.files import MIB
from . import commands

_BATCH = 8 * MIB
_ROOM_PER_HEADER = 128


def read_blobs(folder: Path, sizes: Mapping[str, int], deadline: float) -> Iterator[tuple[str, bytes]]:
    """Yield the id and the content of each blob, given their sizes by id. A bounded amount is read at a time."""
    waiting = list(sizes)
    while waiting:
        batch = [waiting.pop()]
        total = sizes[batch[0]]
        while waiting and total + sizes[waiting[-1]] <= _BATCH:
            batch.append(waiting.pop())
            total += sizes[batch[-1]]
        child = commands.start(folder, "cat-file", "--batch", stdin="\n".join([*batch, ""]).encode())
        data = child.finish(deadline, total + _ROOM_PER_HEADER * len(batch)).output()
        position = 0
        for blob in batch:
            # Each blob follows a line that describes it, and is followed by a line break.
            start = data.index(b"\n", position) + 1
            yield blob, data[start : start + sizes[blob]]
            position = start + sizes[blob] + 1

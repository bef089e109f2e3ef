"""Hugging Face's two caches: the hub's blobs, and the Arrow files of `datasets`."""

import contextlib
import glob
import hashlib
import os
import re

from .._probes.inputs import HUB_PREFIX, Digest, hub_entry
from .._regex import regex
from .._system.files import MIB, chunks_of, open_regular

_BLOB = regex(r"(.*/(?:models|datasets|spaces)--[\w.-]+)/blobs/[0-9a-f]+", re.DOTALL)
_DATA_SET_ON_HUB = regex(r"hf://(datasets/[^@]+)@([0-9a-f]{40}).*")
# `load_dataset` builds NAME/CONFIG/VERSION/[HASH/], and `map` adds files to whichever folder its data came from.
_BUILT = regex(
    r"/(?P<name>[^/]+)/[^/]+/[0-9]+\.[0-9]+\.[0-9]+(/[0-9a-f]{16,64})?(\.incomplete)?/([^/]*\.arrow|dataset_info\.json)$"
)
_MAPPED = regex(r"/(?P<name>[^/]+)/cache-[0-9a-f]{16}(_[0-9]+_of_[0-9]+)?\.arrow$")
_BEING_BUILT = regex(r"/[0-9]+\.[0-9]+\.[0-9]+(/[0-9a-f]{16,64})?\.incomplete$")
_LARGEST_READ_WHOLE = 256 * MIB
_SAMPLES = 64


def hub_entry_of_file(path: str) -> tuple[str, Digest] | None:
    """Return the repository and revision of a file in the hub's cache, also if it was opened by its blob."""
    blob = _BLOB.fullmatch(path)
    if blob is None:
        return hub_entry(path) if "/snapshots/" in path else None
    links = glob.iglob(f"{glob.escape(blob[1])}/snapshots/**", recursive=True)
    entries = [hub_entry(link) for link in sorted(links) if os.path.realpath(link) == os.path.realpath(path)]
    # Several revisions may share a blob.
    main = hub_entry(blob[1])
    return main if main in entries else next(iter(entries), None)


def hub_entry_of_url(url: str) -> tuple[str, Digest] | None:
    """Return the repository and revision of a file as `datasets` names it."""
    match = _DATA_SET_ON_HUB.fullmatch(url)
    return (HUB_PREFIX + match[1], Digest("hub", revision=match[2])) if match else None


def cache_name(path: str) -> str | None:
    """Return what a record calls the cache of `datasets` that a file is part of; None if it is of none."""
    if not path.endswith((".arrow", "/dataset_info.json")):
        return None
    match = _BUILT.search(path) or _MAPPED.search(path)
    return f"datasets/{match['name']}" if match else None


def is_cache_being_built(folder: str) -> bool:
    return bool(_BEING_BUILT.search(folder))


def digest_of_rows(path: str) -> str | None:
    """Return a digest of an Arrow stream's rows, or of samples if it is large; None if it cannot be read.

    Its first message, the schema, is left out. That holds a fingerprint of the source's path and time.
    """
    digest = hashlib.sha256()
    with contextlib.suppress(OSError), open_regular(path) as file:
        start = 8 + int.from_bytes(file.read(8)[4:], "little")
        size = os.fstat(file.fileno()).st_size - start
        file.seek(start)
        if size <= _LARGEST_READ_WHOLE:
            for chunk in chunks_of(file):
                digest.update(chunk)
        else:
            for number in range(_SAMPLES):
                file.seek(start + (size - MIB) * number // (_SAMPLES - 1))
                digest.update(file.read(MIB))
        return f"{size} {digest.hexdigest()}"
    return None

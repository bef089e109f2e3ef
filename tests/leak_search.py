"""Made-up credentials, and a search for them in all that nshenv writes."""

import gzip
import io
import random
import string
import subprocess
import tempfile
import zipfile
from pathlib import Path


def made_up(seed, length=34, alphabet=string.ascii_letters + string.digits):
    """Random text that is the same for the same seed."""
    return "".join(random.Random(seed).choices(alphabet, k=length))


def hub_token(seed):
    return "hf" + "_" + made_up(seed)


def wandb_key(seed):
    return made_up(seed, 40, "0123456789abcdef")


def _git(folder, *arguments, data=b""):
    return subprocess.run(
        ["git", "-C", folder, *arguments], input=data, capture_output=True, check=True
    ).stdout


def _objects(repository):
    return _git(repository, "cat-file", "--batch-all-objects", "--batch")


def _unwrapped(data):
    """Yield some bytes, and what is in them if they are a zip, a gzip or a git bundle."""
    yield data
    if data.startswith(b"PK\3\4"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from _unwrapped(archive.read(name))
    elif data.startswith(b"\x1f\x8b"):
        yield from _unwrapped(gzip.decompress(data))
    elif data.startswith((b"# v2 git bundle", b"# v3 git bundle")):
        with tempfile.TemporaryDirectory() as folder:
            _git(folder, "init")
            _git(folder, "unpack-objects", data=data.partition(b"\n\n")[2])
            yield _objects(folder)


def found_in(words, *places):
    """Those of the words that are in some files or folders, inside archives and git's objects too."""
    contents = []
    for place in map(Path, places):
        assert place.exists()
        for path in [place, *place.rglob("*")]:
            if path.is_symlink():
                continue
            if path.is_file():
                contents += _unwrapped(path.read_bytes())
            elif path.name == ".git":
                contents.append(_objects(path.parent))
    # Without its zero bytes, UTF-16 reads as UTF-8 does.
    everything = b"\n".join(contents).replace(b"\0", b"")
    return [word for word in words if word.encode() in everything]

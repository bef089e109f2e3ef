"""The interpreter's conda environment, read from its `conda-meta` folder."""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from .._secrets.redaction import redact_address
from .._system.errors import NshenvError
from .._system.files import read_bytes, read_text
from .interpreter import interpreter


class CondaPackage(NamedTuple):
    """One package's file in `conda-meta`, with what its name tells."""

    file: Path
    version: str
    build: str

    def channel(self) -> str | None:
        # The channel comes early; the rest of the file lists every file of the package.
        match = re.search(r'"channel": *"([^"\\]*)"', read_text(self.file, 4096) or "")
        if match:
            return redact_address(match[1])
        try:
            channel = json.loads(read_bytes(self.file)).get("channel")
        except (ValueError, AttributeError):
            raise NshenvError(f"{self.file} is damaged") from None
        return redact_address(channel) if isinstance(channel, str) else None


def prefix() -> Path | None:
    """Return the environment's folder; None if conda did not install the interpreter."""
    folder = Path(interpreter().prefix)
    return folder if os.path.isdir(folder / "conda-meta") else None


def environment_name(folder: Path) -> str:
    return "base" if (folder / "condabin").is_dir() else folder.name


def packages() -> dict[str, CondaPackage]:
    found = {}
    for file in sorted(Path(interpreter().prefix, "conda-meta").glob("*-*-*.json")):
        name, version, build = file.stem.rsplit("-", 2)
        found[name] = CondaPackage(file, version, build)
    return found

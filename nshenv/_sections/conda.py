"""The conda environment that the interpreter belongs to."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model import capture
from .._model.markers import Kind
from .._model.section import Section
from .._probes.interpreter import interpreter
from .._system.errors import NshenvError
from .._system.files import read_text
from .._system.redaction import redact


class EnvironmentCondaPackageConfig(Section):
    """One package that conda installed."""

    version: Annotated[str | None, Kind.PACKAGES] = None
    """Version of the package."""

    build: Annotated[str | None, Kind.PACKAGES] = None
    """Build string, such as `py311h06a4308_0`."""

    channel: Annotated[str | None, Kind.CONTEXT] = None
    """Name or URL of the channel that it came from."""

    @classmethod
    def from_current_environment(cls) -> dict[str, Self]:
        """Every conda package, keyed by name."""
        with capture.join() as state:
            return state.read("", cls._read_all) or {}

    @classmethod
    def _read_all(cls) -> dict[str, Self]:
        readers = {}
        for file in sorted(Path(interpreter().prefix, "conda-meta").glob("*-*-*.json")):
            name, version, build = file.stem.rsplit("-", 2)
            readers[name] = functools.partial(cls._read_one, file, version, build)
        return cls._collect_each(readers)

    @classmethod
    def _read_one(cls, file: Path, version: str, build: str) -> Self:
        return cls._collect(version=lambda: version, build=lambda: build, channel=lambda: _channel(file))


class EnvironmentCondaConfig(Section):
    """The interpreter's conda environment, read from its `conda-meta` folder."""

    prefix: Annotated[Path | None, Kind.CONTEXT] = None
    """Folder of the environment."""

    name: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the environment."""

    packages: Annotated[dict[str, EnvironmentCondaPackageConfig] | None, Kind.PACKAGES] = None
    """Its packages, keyed by name."""

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None if conda did not install the interpreter, whichever environment the shell has active."""
        with capture.join() as state:
            prefix = state.read("", lambda: Path(interpreter().prefix))
            if prefix is None or not os.path.isdir(prefix / "conda-meta"):
                return None
            return cls._collect(
                prefix=lambda: prefix,
                name=lambda: "base" if (prefix / "condabin").is_dir() else prefix.name,
                packages=EnvironmentCondaPackageConfig._read_all,
            )


def _channel(file: Path) -> str | None:
    # The channel comes early; the rest of the file lists every file of the package.
    if match := re.search(r'"channel": *"([^"\\]*)"', read_text(file, 4096) or ""):
        return redact(match[1])
    try:
        channel = json.loads(file.read_bytes()).get("channel")
    except (ValueError, AttributeError):
        raise NshenvError(f"{file} is damaged") from None
    return redact(channel) if isinstance(channel, str) else None

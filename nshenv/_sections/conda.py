"""The conda environment that the interpreter belongs to."""

import functools
from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model import capture
from .._model.markers import Kind, ReadBy, ReadFrom
from .._model.section import Section
from .._probes import conda


class EnvironmentCondaPackageConfig(Section):
    """One package that conda installed."""

    version: Annotated[str | None, Kind.PACKAGES, ReadFrom(lambda package: package.version)] = None
    """Version of the package."""

    build: Annotated[str | None, Kind.PACKAGES, ReadFrom(lambda package: package.build)] = None
    """Build string, such as `py311h06a4308_0`."""

    channel: Annotated[str | None, Kind.CONTEXT, ReadFrom(conda.Package.channel)] = None
    """Name or URL of the channel that it came from."""

    @classmethod
    def from_current_environment(cls) -> dict[str, Self]:  # type: ignore[override]
        """Every conda package, keyed by name."""
        with capture.join() as state:
            return state.read("", cls._read_all) or {}

    @classmethod
    def _read_all(cls) -> dict[str, Self]:
        packages = conda.packages().items()
        return cls._collect_each({name: functools.partial(cls._collect, item) for name, item in packages})


class EnvironmentCondaConfig(Section):
    """The interpreter's conda environment, read from its `conda-meta` folder."""

    prefix: Annotated[Path | None, Kind.CONTEXT, ReadFrom(lambda prefix: prefix)] = None
    """Folder of the environment."""

    name: Annotated[str | None, Kind.CONTEXT, ReadFrom(conda.environment_name)] = None
    """Name of the environment."""

    packages: Annotated[
        dict[str, EnvironmentCondaPackageConfig] | None,
        Kind.PACKAGES,
        ReadBy(EnvironmentCondaPackageConfig._read_all),
    ] = None
    """Its packages, keyed by name."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None if conda did not install the interpreter, whichever environment the shell has active."""
        with capture.join() as state:
            prefix = state.read("", conda.prefix)
            return None if prefix is None else cls._collect(prefix)

"""The conda environment that the interpreter belongs to."""

from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, ReadBy, ReadFrom
from .._probes import conda
from .base import Section


class EnvironmentCondaPackageConfig(Section):
    """One package that conda installed."""

    version: Annotated[str | None, Kind.PACKAGES, ReadFrom(lambda package: package.version)] = None
    """Version of the package."""

    build: Annotated[str | None, Kind.PACKAGES, ReadFrom(lambda package: package.build)] = None
    """Build string, such as `py311h06a4308_0`."""

    channel: Annotated[str | None, Kind.CONTEXT, ReadFrom(conda.CondaPackage.channel)] = None
    """Name or URL of the channel that it came from."""

    @classmethod
    def from_current_environment(cls) -> dict[str, Self]:  # type: ignore[override]
        """Every conda package, keyed by name."""
        return cls._read_each(conda.packages)


class EnvironmentCondaConfig(Section):
    """The interpreter's conda environment, read from its `conda-meta` folder."""

    prefix: Annotated[Path | None, Kind.CONTEXT, ReadFrom(lambda prefix: prefix)] = None
    """Folder of the environment."""

    name: Annotated[str | None, Kind.CONTEXT, ReadFrom(conda.environment_name)] = None
    """Name of the environment."""

    packages: Annotated[
        dict[str, EnvironmentCondaPackageConfig] | None, Kind.PACKAGES, ReadBy(conda.packages)
    ] = None
    """Its packages, keyed by name."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None if conda did not install the interpreter, whichever environment the shell has active."""
        return cls._read(conda.prefix)

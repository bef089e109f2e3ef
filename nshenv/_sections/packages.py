"""The installed Python packages."""

from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.markers import ComparedAs, Kind, Personal, Since
from .._probes import packages
from .base import Section
from .git import GitRepositoryConfig


class EnvironmentPackageConfig(Section):
    """One installed Python package."""

    name: Annotated[str | None, Kind.CONTEXT] = None
    """Name as the package spells it."""

    version: Annotated[str | None, Kind.PACKAGES, ComparedAs(packages.version_by_value)] = None
    """Version exactly as installed, such as `2.4.0+cu121`."""

    path: Annotated[Path | None, Kind.CONTEXT] = None
    """The entry of `sys.path` that holds it."""

    summary: Annotated[str | None, Kind.CONTEXT] = None
    """One-line description."""

    author: Annotated[str | None, Kind.CONTEXT, Personal(is_author=True)] = None
    """Author's name, or failing that the address."""

    license: Annotated[str | None, Kind.CONTEXT] = None
    """The licence's expression, or the first line of its text."""

    requires: Annotated[list[str] | None, Kind.CONTEXT] = None
    """Its requirements, without those for extras."""

    installer: Annotated[str | None, Kind.CONTEXT] = None
    """The tool that installed it, such as `pip`, `uv` or `conda`."""

    url: Annotated[str | None, Kind.CONTEXT] = None
    """The repository, archive or folder that it was installed from; null for an index."""

    commit: Annotated[str | None, Kind.PACKAGES] = None
    """The commit that it was installed from, for a version control URL."""

    subdirectory: Annotated[str | None, Kind.CONTEXT] = None
    """The project's folder within `url`."""

    editable: Annotated[bool | None, Kind.CONTEXT] = None
    """Whether it is an editable install."""

    git: Annotated[GitRepositoryConfig | None, Kind.CODE] = None
    """The checkout of an editable install."""

    source_sha256: Annotated[str | None, Kind.CODE, Since(3)] = None
    """Digest of the code of an editable install that no repository holds."""

    shadowed: Annotated[list[str] | None, Kind.CONTEXT] = None
    """Other copies later on the path, each as `<version> in <path>`."""

    build: Annotated[str | None, Kind.BUILDS, Since(2)] = None
    """Digest of its RECORD, which is the same under any installer; null if it has none or is editable."""

    code_build: Annotated[str | None, Kind.CONTEXT, Since(2)] = None
    """The same without compiled files and metadata, which two builds of one source have in common."""

    overwritten_by: Annotated[list[str] | None, Kind.BUILDS, Since(2)] = None
    """The packages whose files lie in place of some of its own."""

    @classmethod
    def from_current_environment(cls) -> dict[str, Self]:  # type: ignore[override]
        """Every package, keyed by normalised name."""
        return cls._read_each(packages.installed_packages)

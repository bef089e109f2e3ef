"""The installed Python packages."""

import functools
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import Self

from .._model import capture
from .._model.capture import current, shared
from .._model.markers import Kind, Since
from .._model.section import Section
from .._probes import builds
from .._probes.checkout import editable_checkout
from .._probes.distributions import Distribution, installed
from .._probes.repository import start_reading
from .._system.errors import NshenvError
from .git import GitRepositoryConfig

BUILD_PATHS = ("python_packages.*.build", "python_packages.*.code_build", "python_packages.*.overwritten_by")


class EnvironmentPackageConfig(Section):
    """One installed Python package."""

    name: Annotated[str | None, Kind.CONTEXT] = None
    """Name as the package spells it."""

    version: Annotated[str | None, Kind.PACKAGES] = None
    """Version exactly as installed, such as `2.4.0+cu121`."""

    path: Annotated[Path | None, Kind.CONTEXT] = None
    """The entry of `sys.path` that holds it."""

    summary: Annotated[str | None, Kind.CONTEXT] = None
    """One-line description."""

    author: Annotated[str | None, Kind.CONTEXT] = None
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
        with capture.join() as state:
            return state.read("", cls._read_all) or {}

    @classmethod
    def _read_all(cls, with_builds: bool = False) -> dict[str, Self]:
        state, found = current(), shared(installed)
        if not with_builds:
            state.not_recorded += BUILD_PATHS
        for name, reason in found.broken.items():
            state.fail(f"{name}.shadowed" if name in found.copies else name, NshenvError(reason))
        for copies in found.copies.values():
            folder = copies[0].editable_folder()
            if folder:
                start_reading(editable_checkout, folder)
        readers = {
            key: functools.partial(cls._read_one, key, copies, with_builds)
            for key, copies in sorted(found.copies.items())
        }
        return cls._collect_each(readers)

    @classmethod
    def _read_one(cls, key: str, copies: list[Distribution], with_builds: bool) -> Self:
        """Describe the copy that Python would import. A reader per field would slow a capture noticeably."""
        state = current()
        first, *others = copies
        values: dict[str, Any] = {
            **vars(first.headers),
            "path": first.location,
            "installer": first.installer,
            "editable": False,
            "shadowed": [f"{other.version} in {other.location}" for other in others] or None,
        }
        if first.direct_url is not None or first.is_develop:
            for name in ("url", "commit", "subdirectory", "editable"):
                values[name] = state.read(name, lambda name=name: getattr(first.origin, name))  # type: ignore[misc]
            folder = first.editable_folder()
            if folder:
                values["git"] = state.read("git", lambda: GitRepositoryConfig._of_editable(folder))
        if with_builds:
            values["build"] = state.read("build", lambda: builds.build_of(key))
            values["code_build"] = state.read("code_build", lambda: builds.code_build_of(key))
            values["overwritten_by"] = state.read(
                "overwritten_by", lambda: shared(builds.overwriters).get(key)
            )
        return cls._build(values)

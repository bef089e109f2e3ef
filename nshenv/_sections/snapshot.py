"""The code snapshot that the process runs from."""

from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._system.environ import text
from .base import Section
from .capture import shared
from .checkout import manifest_of, own_snapshot
from .markers import Kind


class EnvironmentSnapshotConfig(Section):
    """nshenv's or nshrunner's code snapshot. Both fields are null outside one."""

    snapshot_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """Folder of the snapshot."""

    modules: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The top-level modules that it holds."""

    @classmethod
    def from_current_environment(cls) -> Self:
        return cls._collect(
            snapshot_dir=lambda: shared(own_snapshot) or text("NSHRUNNER_SNAPSHOT_DIR"),
            modules=_modules,
        )


def _modules() -> list[str] | None:
    if snapshot := shared(own_snapshot):
        return manifest_of(snapshot).modules
    names = text("NSHRUNNER_SNAPSHOT_MODULES")
    return names.split(",") if names else None

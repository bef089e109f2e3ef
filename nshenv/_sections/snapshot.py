"""The code snapshot that the process runs from."""

from pathlib import Path
from typing import Annotated

from .._model.markers import Kind, ReadBy
from .._probes import snapshot
from .base import Section


class EnvironmentSnapshotConfig(Section):
    """nshenv's or nshrunner's code snapshot. Both fields are null outside one."""

    snapshot_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(snapshot.folder)] = None
    """Folder of the snapshot."""

    modules: Annotated[list[str] | None, Kind.CONTEXT, ReadBy(snapshot.modules)] = None
    """The top-level modules that it holds."""

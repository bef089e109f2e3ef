"""The code snapshot that the process runs from."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import Self

from .._git.frozen import OWN_FOLDER
from .._model.capture import current, shared
from .._model.markers import Kind
from .._model.section import Section
from .._probes.checkout import editable_checkout, manifest_of, own_snapshot, source_files
from .._probes.distributions import installed
from .._system.environ import text
from .._system.text import listing

_NOT_FROZEN = "not all the code is frozen"


class EnvironmentSnapshotConfig(Section):
    """nshenv's or nshrunner's code snapshot. Both fields are null outside one."""

    snapshot_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """Folder of the snapshot."""

    modules: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The top-level modules that it holds."""

    @classmethod
    def from_current_environment(cls) -> Self:
        return cls._collect(
            snapshot_dir=_folder,
            modules=_modules,
        )


def _live_code(snapshot: Path) -> Iterator[str]:
    """What this process takes from the live checkout although it runs from a snapshot."""
    source = Path(manifest_of(snapshot).source)
    for name, copies in shared(installed).copies.items():
        folder = copies[0].editable_folder()
        if folder and folder.resolve().is_relative_to(source):
            checkout = editable_checkout(folder)
            if checkout and checkout.within is None:
                yield f"the editable install {name}"
    for script in shared(source_files, None):
        if script.is_relative_to(source) and not script.is_relative_to(snapshot):
            twin = snapshot / script.relative_to(source)
            if not twin.is_file() or twin.read_bytes() != script.read_bytes():
                yield f"the script {script}"


def live_code_warnings(problems: Iterable[Any] | None) -> list[str]:
    """The messages of those of a record's problems that say its snapshot did not hold."""
    messages = (str(item.message) for item in problems or () if item.field == "snapshot.snapshot_dir")
    return [message for message in messages if message.startswith(_NOT_FROZEN)]


def _folder() -> Path | str | None:
    if not (snapshot := shared(own_snapshot)):
        return text("NSHRUNNER_SNAPSHOT_DIR")
    if live := listing(_live_code(snapshot)):
        current().note(
            "",
            f"{_NOT_FROZEN}: {live} came from the live checkout; "
            f"run the snapshot's own script, with {snapshot / OWN_FOLDER} on PYTHONPATH",
        )
    return snapshot


def _modules() -> list[str] | None:
    if snapshot := shared(own_snapshot):
        return manifest_of(snapshot).modules
    names = text("NSHRUNNER_SNAPSHOT_MODULES")
    return names.split(",") if names else None

"""The code snapshot that the process runs from, and the code that escapes it."""

from collections.abc import Iterator
from pathlib import Path

from .._code.frozen import OWN_FOLDER
from .._model.capture import current
from .._model.document import Document, problems_of, value_at
from .._system.environ import text
from .._system.text import listing
from .git import editable_checkout, manifest_of, own_snapshot, source_files
from .metadata import installed


def _live_code(snapshot: Path) -> Iterator[str]:
    """Name what this process takes from the live checkout although it runs from a snapshot."""
    source = Path(manifest_of(snapshot).source)
    for name, copies in installed().copies.items():
        project = copies[0].editable_folder()
        if project and project.resolve().is_relative_to(source):
            checkout = editable_checkout(project)
            if checkout and checkout.within is None:
                yield f"the editable install {name}"
    for script in source_files(None):
        if script.is_relative_to(source) and not script.is_relative_to(snapshot):
            twin = snapshot / script.relative_to(source)
            if not twin.is_file() or twin.read_bytes() != script.read_bytes():
                yield f"the script {script}"


def folder() -> Path | str | None:
    """Return the folder of nshenv's or nshrunner's snapshot. Code that escapes it is noted as a problem."""
    snapshot = own_snapshot()
    if snapshot is None:
        return text("NSHRUNNER_SNAPSHOT_DIR")
    live = listing(_live_code(snapshot))
    if live:
        current().note(
            "",
            f"not all the code is frozen: {live} came from the live checkout; "
            f"run the snapshot's own script, with {snapshot / OWN_FOLDER} on PYTHONPATH",
        )
    return snapshot


def modules() -> list[str] | None:
    snapshot = own_snapshot()
    if snapshot:
        return manifest_of(snapshot).modules
    names = text("NSHRUNNER_SNAPSHOT_MODULES")
    return names.split(",") if names else None


def live_code_warnings(document: Document) -> list[str]:
    """Return a record's problems that say its snapshot did not hold.

    A failure to read the snapshot's folder leaves it null, so a problem beside a folder is `folder`'s note.
    """
    problem = problems_of(document).get("snapshot.snapshot_dir")
    return [problem] if problem and value_at(document, "snapshot", "snapshot_dir") else []

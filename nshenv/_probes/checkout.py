"""Which checkout, or which snapshot of one, holds the code that runs."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code import frozen
from .._code.code_rule import is_users_file
from .._model.capture import current, shared
from .._system.errors import NshenvError
from .._system.files import PathLike
from .interpreter import main_script


@dataclass(frozen=True)
class Checkout:
    """A git checkout, or a snapshot of one."""

    folder: Path
    """Holds `.git`, or a snapshot's manifest."""
    within: str | None = None
    """For a snapshot, the path within it that was asked about; None for a live checkout."""


def _script_in_argv() -> Path | None:
    """Return the Python file that `sys.argv` starts with, if any.

    A launcher such as cProfile keeps `__main__` for itself and names the script there.
    """
    program = sys.argv[0] if sys.argv else None
    if isinstance(program, str) and program.endswith(".py") and os.path.isfile(program):
        return Path(program)
    return None


def source_files(model_source: Path | None) -> list[Path]:
    """Return the real paths of the model's file and the main script, where they are the user's own."""
    files = [model_source, main_script(), _script_in_argv()]
    real_paths = dict.fromkeys(Path(os.path.realpath(file)) for file in files if file)
    return list(filter(is_users_file, real_paths))


def _enclosing_checkout(path: Path) -> Checkout | None:
    """Return the nearest snapshot or checkout at or above `path`."""
    for folder in (path, *path.parents):
        if frozen.is_snapshot(folder):
            return Checkout(folder, path.relative_to(folder).as_posix())
        # A file points to the repository of a linked worktree or a submodule.
        if os.path.isfile(f"{folder}/.git") or os.path.lexists(f"{folder}/.git/HEAD"):
            return Checkout(folder)
    return None


def manifest_of(snapshot: Path) -> frozen.Manifest:
    """Return a snapshot's manifest, which is read once per capture."""
    return shared(frozen.read_manifest, snapshot)


def frozen_twin(path: Path, snapshot: Path | None) -> Checkout | None:
    """Return where a snapshot holds its copy of the live folder `path`; None if it has no copy."""
    if snapshot is None:
        return None
    source = manifest_of(snapshot).source
    if not path.is_relative_to(source):
        return None
    within = path.relative_to(source)
    return Checkout(snapshot, within.as_posix()) if (snapshot / within).is_dir() else None


def checkout_at(path: Path) -> Checkout | None:
    """Return the checkout or snapshot that holds `path`, which must exist; None if none does.

    While a snapshot is active, it stands in for the checkout that it was taken from.
    """
    path = Path(os.path.realpath(path))
    if not os.path.exists(path):
        raise NshenvError(f"{path} does not exist")
    found = _enclosing_checkout(path)
    if found is None or found.within is not None:
        return found
    return frozen_twin(found.folder, shared(frozen.active_snapshot)) or found


def _places_to_search() -> Iterator[Path]:
    """Yield the folders in which `main_checkout` looks, in order."""
    yield from (file.parent for file in shared(source_files, current().model_source) if file.exists())
    with contextlib.suppress(FileNotFoundError):  # The working directory was deleted.
        yield Path.cwd()
    active = shared(frozen.active_snapshot)
    if active:
        yield active


def main_checkout() -> Checkout | None:
    """Return the checkout that holds the run's code; None if there is none.

    It is the first found at the model's source file, the main script, the working directory or the
    active snapshot.
    """
    for place in _places_to_search():
        found = checkout_at(place)
        if found:
            return found
    return None


def own_snapshot() -> Path | None:
    """Return the nshenv snapshot that this process runs from; None if it runs from none."""
    active = shared(frozen.active_snapshot)
    if active:
        return active
    found = shared(main_checkout)
    if found is None or found.within is None:
        return None
    return found.folder


def _is_imported_from(twin: Checkout) -> bool:
    """Return whether Python would import a project from `twin`, its copy in a snapshot."""
    copy = twin.folder / str(twin.within)
    import_roots = [twin.folder / root for root in manifest_of(twin.folder).import_roots]
    import_root = copy / "src" if copy / "src" in import_roots else copy
    search_path = [str(entry) for entry in sys.path]
    if not shared(source_files, current().model_source):
        # The command line stands for a script in the working directory.
        search_path.append("")
    if shared(frozen.active_snapshot):
        return True
    return str(import_root) in map(os.path.realpath, search_path)


def editable_checkout(folder: Path) -> Checkout | None:
    """Return the checkout that holds the code of the editable install at `folder`; None if none does.

    That is a snapshot only if Python would really find the snapshot's copy first.
    """
    folder = Path(os.path.realpath(folder))
    twin = frozen_twin(folder, own_snapshot())
    if twin and _is_imported_from(twin):
        return twin
    # A checkout that was moved or deleted is absent, and no failure.
    return _enclosing_checkout(folder) if folder.exists() else None


def locate(path: PathLike | None) -> Checkout | None:
    """Return the checkout that holds `path`; for None, the one that holds the run's code."""
    return shared(main_checkout) if path is None else shared(checkout_at, Path(path))

"""Which checkout, or which snapshot of one, holds the code that runs."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._git import frozen
from .._model.capture import current, shared
from .._system.errors import NshenvError
from .._system.files import PathLike
from .interpreter import is_site_folder, main_script

_OWN_PACKAGE = os.path.dirname(os.path.dirname(__file__))


@dataclass(frozen=True)
class Checkout:
    folder: Path
    """Holds `.git`, or a snapshot's manifest."""
    within: str | None = None
    """For a snapshot, the path within it that was asked about."""


def _is_users_file(path: Path) -> bool:
    """Not an installed module, a launcher such as `torchrun`, or Python's own (pyenv is a repository)."""
    scripts = os.path.join(sys.prefix, "Scripts" if sys.platform == "win32" else "bin")
    folders = (_OWN_PACKAGE, os.path.dirname(os.__file__), scripts)
    is_foreign = str(path).startswith(tuple(os.path.realpath(folder) + os.sep for folder in folders))
    return not is_foreign and not any(map(is_site_folder, path.parts))


def source_files(model_source: Path | None) -> list[Path]:
    """The model's file and the main script, where they are the user's own."""
    files = [model_source, main_script()]
    # A launcher such as cProfile keeps `__main__` for itself and names the script in argv.
    if (
        sys.argv
        and isinstance(sys.argv[0], str)
        and sys.argv[0].endswith(".py")
        and os.path.isfile(sys.argv[0])
    ):
        files.append(Path(sys.argv[0]))
    real = dict.fromkeys(Path(os.path.realpath(file)) for file in files if file)
    return list(filter(_is_users_file, real))


def _enclosing(path: Path) -> Checkout | None:
    for folder in (path, *path.parents):
        if frozen.is_snapshot(folder):
            return Checkout(folder, path.relative_to(folder).as_posix())
        # A file points to the repository of a linked worktree or a submodule.
        if os.path.isfile(f"{folder}/.git") or os.path.lexists(f"{folder}/.git/HEAD"):
            return Checkout(folder)
    return None


def manifest_of(snapshot: Path) -> frozen.Manifest:
    return shared(frozen.read_manifest, snapshot)


def frozen_twin(path: Path, snapshot: Path | None) -> Checkout | None:
    """Where a snapshot holds its copy of a live folder."""
    if snapshot is None or not path.is_relative_to(source := manifest_of(snapshot).source):
        return None
    within = path.relative_to(source)
    return Checkout(snapshot, within.as_posix()) if (snapshot / within).is_dir() else None


def checkout_at(path: Path) -> Checkout | None:
    """While a snapshot is active, it stands in for the checkout that it was taken from."""
    path = Path(os.path.realpath(path))
    if not os.path.exists(path):
        raise NshenvError(f"{path} does not exist")
    found = _enclosing(path)
    if found is None or found.within is not None:
        return found
    return frozen_twin(found.folder, shared(frozen.active_snapshot)) or found


def _places() -> Iterator[Path]:
    yield from (file.parent for file in shared(source_files, current().model_source) if file.exists())
    yield Path.cwd()
    if active := shared(frozen.active_snapshot):
        yield active


def main_checkout() -> Checkout | None:
    """The first found at the model's source file, the main script, the working directory or the snapshot."""
    return next(filter(None, map(checkout_at, _places())), None)


def own_snapshot() -> Path | None:
    """The nshenv snapshot that this process runs from."""
    if active := shared(frozen.active_snapshot):
        return active
    found = shared(main_checkout)
    return found.folder if found and found.within is not None else None


def editable_checkout(folder: Path) -> Checkout | None:
    """An editable install is frozen only if Python would really find the snapshot's copy first."""
    folder = Path(os.path.realpath(folder))
    if twin := frozen_twin(folder, own_snapshot()):
        copy = twin.folder / str(twin.within)
        roots = [twin.folder / root for root in manifest_of(twin.folder).import_roots]
        needed = copy / "src" if copy / "src" in roots else copy
        # The command line stands for a script in the working directory.
        path = [*map(str, sys.path), *([] if shared(source_files, current().model_source) else [""])]
        if shared(frozen.active_snapshot) or str(needed) in map(os.path.realpath, path):
            return twin
    # A checkout that was moved or deleted is absent, and no failure.
    return _enclosing(folder) if folder.exists() else None


def locate(path: PathLike | None) -> Checkout | None:
    """Return the checkout that holds `path`; for None, the one that holds the run's code."""
    return shared(main_checkout) if path is None else shared(checkout_at, Path(path))

"""Freezing the code of a job that will run later."""

import contextlib
import json
import logging
import os
import shutil
import stat
import time
from collections.abc import Iterable
from pathlib import Path

from typing_extensions import Self

from .._code import frozen, patch_builder, worktree
from .._code.changes import Changes, read_changes, require_all_read
from .._code.patch import Limits, bulk_data_note, left_out_notes, untracked_notes
from .._code.record_patch import keeping_code
from .._model import capture
from .._model.capture import Capture, shared
from .._probes.checkout import locate
from .._probes.distributions import installed, is_project
from .._probes.git import Repository
from .._sections.git import GitRepositoryConfig
from .._system import environ, unfinished
from .._system.errors import NshenvError, Progress, describe
from .._system.files import (
    TEMPORARY_SUFFIX,
    PathLike,
    require_empty_folder,
    temporary_sibling,
    write_together,
)
from .._system.text import as_list, listing
from .._system.time_limit import deadline_in
from . import import_hook, snapshot_files

_log = logging.getLogger("nshenv")
_TIME_FOR_GIT = 600
_AGE_OF_LEFTOVER = 24 * 3600


class CodeSnapshot:
    """A copy of the working tree, taken when this object is made. It appears whole or not at all.

    Within `with`, child processes import the copy in place of the live checkout.

    Args:
        dest: A folder that is empty or does not exist.
        root: A path in the repository; by default the main script's, else the working directory's.
        include: Patterns of more files to copy, such as ignored build outputs.
        exclude: Patterns of files not to copy.
        chdir: Whether `with` also moves to the snapshot's copy of the working directory.
    """

    path: Path
    """The snapshot's folder."""

    def __init__(
        self,
        dest: PathLike,
        root: PathLike | None = None,
        with_submodules: bool = True,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        *,
        chdir: bool = True,
    ) -> None:
        self.path = Path(os.path.realpath(dest))
        self._chdir = chdir
        self._entered: list[contextlib.ExitStack] = []
        take(self.path, root, with_submodules, as_list(include), as_list(exclude))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"CodeSnapshot({str(self.path)!r})"

    def __enter__(self) -> Self:
        self._entered.append(enter(self.path, chdir=self._chdir))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()


def enter(snapshot: Path, *, chdir: bool) -> contextlib.ExitStack:
    """Have child processes import a snapshot. Closing the result restores PYTHONPATH and the working directory."""
    manifest = frozen.read_manifest(snapshot)
    folders = [str(snapshot / name) for name in (*manifest.import_roots, frozen.OWN_FOLDER)]
    python_path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        changed = {"PYTHONPATH": python_path}
        if chdir:
            cwd = Path.cwd()
            twin = snapshot
            if cwd.is_relative_to(manifest.source):
                twin /= cwd.relative_to(manifest.source)
            os.chdir(twin if twin.is_dir() else snapshot)
            stack.callback(os.chdir, cwd)
            changed["PWD"] = os.getcwd()
        stack.enter_context(environ.replaced(changed))
        return stack.pop_all()


def _import_roots(root: Path, copy: Path) -> list[str]:
    """Return a snapshot's folders for PYTHONPATH: the project's own, and those of editable installs within it."""
    editables = (copies[0].editable_folder() for copies in installed().copies.values())
    inside = (folder.resolve() for folder in editables if folder and folder.resolve().is_relative_to(root))
    roots = []
    for project in (copy, *sorted(copy / folder.relative_to(root) for folder in inside)):
        # A `src` that is itself a package, or is in no installable project, is imported as `src.x`.
        if is_project(project) and not (project / "src" / "__init__.py").exists():
            roots.append(project / "src")
        roots.append(project)
    return list(dict.fromkeys(folder.relative_to(copy).as_posix() for folder in roots if folder.is_dir()))


def _modules(folders: Iterable[Path]) -> list[str]:
    entries = (entry for folder in folders for entry in folder.iterdir())
    names = {entry.stem for entry in entries if entry.suffix == ".py" or (entry / "__init__.py").is_file()}
    return sorted(name for name in names if name.isidentifier())


def _repository(path: PathLike | None) -> Repository:
    """Return the repository that holds a path, or raise if there is none or this process runs from a snapshot."""
    checkout = locate(path)
    if checkout and checkout.within is not None:
        raise NshenvError(f"this process already runs from the snapshot {checkout.folder}; use that one")
    repository = shared(Repository, checkout.folder) if checkout else None
    if repository is not None and shared(repository.root):
        return repository
    raise NshenvError(f"{path or Path.cwd()} is not in a git repository, which is what tells code from data")


def _fill(
    copy: Path,
    root: PathLike | None,
    with_submodules: bool,
    include: list[str],
    exclude: list[str],
    limits: Limits,
    on_progress: Progress,
) -> None:
    deadline = capture.current().deadline
    repository = _repository(root)
    changes = shared(repository.changes)
    rule = changes.rule
    source = rule.root
    submodules = list((with_submodules and shared(repository.submodules)) or ())
    sections = {
        name: GitRepositoryConfig.from_current_environment(path).model_dump(mode="json")
        for name, path in {".": root, **{name: source / name for name in submodules}}.items()
    }
    patch = patch_builder.build(changes, limits, deadline) if changes.found else None
    paths, included = snapshot_files.choose(rule, changes.found, submodules, include, exclude, deadline)
    linked = snapshot_files.untracked_secrets(changes, included, submodules, exclude)
    paths = sorted(set(paths).difference(linked))
    included = sorted(set(included).difference(linked))
    files = snapshot_files.copy(changes, paths, copy, on_progress)
    snapshot_files.link_to_checkout(source, linked, copy)
    # The job needs the code that the patch may not hold. Its copy is for the owner's eyes alone.
    for path in files.keys() & (patch.secrets if patch else ()):
        os.chmod(copy / path, os.stat(copy / path).st_mode & stat.S_IRWXU)
    _require_same_code(changes, deadline)
    (copy / frozen.OWN_FOLDER).mkdir(parents=True)
    roots = _import_roots(source, copy)
    manifest = frozen.Manifest(
        str(source), roots, _modules(copy / name for name in roots), sections, files, included
    )
    shutil.copyfile(import_hook.__file__, copy / frozen.OWN_FOLDER / "sitecustomize.py")
    (copy / frozen.OWN_FOLDER / "imports.json").write_text(json.dumps([str(source), roots]))
    if patch:
        write_together([patch.as_file(copy / frozen.PATCH)])
    (copy / frozen.MANIFEST).write_bytes(manifest.to_bytes())
    absent = sorted(set(changes.other_untracked).difference(paths, linked))
    for note in untracked_notes(filter(rule.may_be_missed, absent)):
        _log.info("%s", note)
    if linked:
        _log.info("Linked and not copied, as they look like secrets: %s", listing(linked, 50))
    if changes.bulk_data:
        _log.warning("%s", bulk_data_note(changes.bulk_data))
    missing = listing(snapshot_files.missing_modules(source, [*paths, *linked], roots, exclude), 10)
    if missing:
        _log.warning(
            "The frozen code cannot import %s; add what it needs with `include` or `git add`", missing
        )
    for note in left_out_notes(patch) if patch else ():
        _log.warning("The snapshot has all the code, but its patch does not. %s", note)


def _require_same_code(before: Changes, deadline: float) -> None:
    """Raise if a file that was copied from the disk, and not from `before` itself, has changed since that."""
    tree = worktree.read_worktree(before.rule.root, deadline)
    after = read_changes(tree, before.rule, deadline).found
    from_disk = {*before.found, *(path for path, change in after.items() if change.is_tracked)} - {
        *before.contents
    }
    is_at_same_commit = tree.statuses[""].commit == before.tree.statuses[""].commit
    if not is_at_same_commit or any(before.found.get(path) != after.get(path) for path in from_disk):
        raise _EditedMeanwhileError(
            "the code kept changing while it was copied; try again when it is at rest"
        )


def _remove_abandoned_copies(dest: Path) -> None:
    """Remove what snapshots that were killed have left beside `dest`."""
    own_start = temporary_sibling(dest).name.rsplit(".", 2)[0] + "."
    for copy in dest.parent.glob(f".*{TEMPORARY_SUFFIX}"):
        # Where locks do not reach across hosts, another snapshot's copy may be in use although it looks abandoned.
        with contextlib.suppress(OSError):
            is_due = copy.name.startswith(own_start) or time.time() - copy.stat().st_mtime > _AGE_OF_LEFTOVER
            if is_due and unfinished.is_abandoned(copy):
                shutil.rmtree(copy)


class _EditedMeanwhileError(NshenvError):
    """The copy would not be the code that its manifest names."""


def take(
    dest: Path,
    root: PathLike | None,
    with_submodules: bool = True,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    *,
    outputs: PathLike | None = None,
    limits: Limits = Limits(),
    on_progress: Progress = lambda _: None,
) -> None:
    """Build a snapshot beside `dest`, then rename it. `outputs` is a folder that holds no code."""
    require_empty_folder(dest)
    _remove_abandoned_copies(dest)
    run_dirs = {"base_dir": Path(outputs)} if outputs else {}
    for tries_left in (2, 1, 0):
        copy = temporary_sibling(dest)
        try:
            state = Capture(deadline_in(_TIME_FOR_GIT), strict=True, run_dirs=run_dirs)
            with keeping_code(limits), capture.begin(state):
                # Read first, so that git does not list the copy if that lies in the checkout.
                require_all_read(shared(_repository(root).changes))
                with unfinished.filling(copy):
                    _fill(copy, root, with_submodules, list(include), list(exclude), limits, on_progress)
            os.replace(copy, dest)
            return
        except _EditedMeanwhileError:
            if not tries_left:
                raise
        except OSError as error:
            raise NshenvError(f"cannot take the snapshot {dest}: {describe(error)}") from error
        finally:
            shutil.rmtree(copy, ignore_errors=True)

"""Which checkout holds the code that runs, and its git section: read from the repository, or from a snapshot of it."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .._code import commands, frozen, output, worktree
from .._code.code_rule import CodeRule, is_users_file
from .._code.worktree import Changes, digest_of, kept_code, read_changes, read_worktree, require_all_read
from .._model.capture import already_read, current, shared
from .._secrets.redaction import redact, redact_address
from .._system.errors import NshenvError
from .._system.files import PathLike, new_hash
from .._system.process import Child, Finished, TooMuchOutputError
from .._system.time_limit import TimeLimitError, each, most_of
from . import once
from .interpreter import main_script

_BRANCH = ("symbolic-ref", "--quiet", "HEAD")
_UNPUSHED = ("rev-list", "--max-count=1", "HEAD", "--not", "--remotes", "--")
_SEEN_FILES = ("ls-files", "--cached", "--others", "--exclude-standard", "--")
_MAX_MESSAGE = 2000
_MAX_LISTED_FILES = 1000
# Git's exit codes.
_FOUND_NOTHING = 1
_FATAL_ERROR = 128

_NO_REPOSITORY = {"is_git_repo": False}

manifest_of = once(frozen.read_manifest)


class Checkout(NamedTuple):
    """A git checkout, or a snapshot of one."""

    folder: Path
    """Holds `.git`, or a snapshot's manifest."""
    within: str | None = None
    """For a snapshot, the path within it that was asked about; None for a live checkout."""


def source_files(model_source: Path | None) -> list[Path]:
    """Return the real paths of the model's file and the main script, where they are the user's own."""
    files = [model_source, main_script()]
    # A launcher such as cProfile keeps `__main__` for itself, and names the script in `sys.argv`.
    program = sys.argv[0] if sys.argv else None
    if isinstance(program, str) and program.endswith(".py") and os.path.isfile(program):
        files.append(Path(program))
    real_paths = dict.fromkeys(Path(os.path.realpath(file)) for file in files if file)
    return list(filter(is_users_file, real_paths))


@once
def _own_sources() -> list[Path]:
    return source_files(current().model_source)


@once
def _active_snapshot() -> Path | None:
    """Return the snapshot whose code this process, or its children, import."""
    return frozen.snapshot_on((*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path))


def _enclosing_checkout(path: Path) -> Checkout | None:
    for folder in (path, *path.parents):
        if frozen.is_snapshot(folder):
            return Checkout(folder, path.relative_to(folder).as_posix())
        if commands.is_repository(folder):
            return Checkout(folder)
    return None


def _frozen_twin(path: Path, snapshot: Path | None) -> Checkout | None:
    """Return where a snapshot holds its copy of the live folder `path`; None if it has no copy."""
    if snapshot is None or not path.is_relative_to(manifest_of(snapshot).source):
        return None
    within = path.relative_to(manifest_of(snapshot).source)
    return Checkout(snapshot, within.as_posix()) if (snapshot / within).is_dir() else None


@once
def _checkout_at(path: Path) -> Checkout | None:
    path = Path(os.path.realpath(path))
    if not os.path.exists(path):
        raise NshenvError(f"{path} does not exist")
    found = _enclosing_checkout(path)
    if found is None or found.within is not None:
        return found
    return _frozen_twin(found.folder, _active_snapshot()) or found


def locate(path: PathLike | None) -> Checkout | None:
    """Return the checkout that holds `path`, which must exist. An active snapshot stands in for its source.

    For None it is the first found at the model's file, the main script, the working directory or the active snapshot.
    """
    if path is not None:
        return _checkout_at(Path(path))
    places = [file.parent for file in _own_sources() if shared(Path.exists, file)]
    with contextlib.suppress(FileNotFoundError):  # The working directory was deleted.
        places.append(Path.cwd())
    places += filter(None, [_active_snapshot()])
    return next(filter(None, map(_checkout_at, places)), None)


def own_snapshot() -> Path | None:
    """Return the nshenv snapshot that this process runs from; None if it runs from none."""
    if _active_snapshot():
        return _active_snapshot()
    found = locate(None)
    return found.folder if found and found.within is not None else None


def editable_checkout(folder: Path) -> Checkout | None:
    """Return the checkout that holds the code of the editable install at `folder`; None if none does.

    That is a snapshot only if Python would really find the snapshot's copy first.
    """
    folder = Path(os.path.realpath(folder))
    twin = _frozen_twin(folder, own_snapshot())
    if twin:
        copy = twin.folder / str(twin.within)
        import_roots = [twin.folder / root for root in manifest_of(twin.folder).import_roots]
        import_root = copy / "src" if copy / "src" in import_roots else copy
        # The command line stands for a script in the working directory.
        search_path = sys.path if _own_sources() else [*sys.path, ""]
        if _active_snapshot() or str(import_root) in map(os.path.realpath, map(str, search_path)):
            return twin
    # A checkout that was moved or deleted is absent, and no failure.
    return _enclosing_checkout(folder) if folder.exists() else None


class Repository:
    """Reads the fields of one live checkout during a capture, running each git command at most once."""

    def __init__(self, folder: Path) -> None:
        """Start the usual three commands in `folder`, which holds `.git`. They are read when needed."""
        self._folder = folder
        for command in (output.STATUS, output.COMMIT, output.SETTINGS):
            self._start(command)

    @once
    def _start(self, command: tuple[str, ...]) -> Child:
        child = commands.start(self._folder, *command)
        current().children.append(child)
        return child

    @once
    def _wait(self, command: tuple[str, ...]) -> Finished:
        deadline = current().deadline
        if command == output.STATUS and kept_code.get():
            deadline = most_of(deadline)  # If it is too slow, the tracked files' edits are still to be saved.
        return self._start(command).finish(deadline)

    def _search(self, command: tuple[str, ...]) -> bytes:
        """Return the output of a command for which finding nothing is no failure."""
        result = self._wait(command)
        return b"" if result.code == _FOUND_NOTHING else result.output()

    @once
    def _settings(self) -> dict[str, str]:
        return output.parse_settings(self._search(output.SETTINGS))

    @once
    def _status(self) -> output.Status:
        return output.parse_status(self._wait(output.STATUS).output())

    @once
    def _tree(self) -> worktree.Worktree:
        return read_worktree(self.top_folder(), current().deadline, self._status())

    def _of_commit(self, name: str) -> str | None:
        """Return one fact of HEAD's commit; None before the first commit."""
        commit = output.parse_commit(self._wait(output.COMMIT).output())
        return getattr(commit, name) if commit else None

    @once
    def root(self) -> Path | None:
        """Return the top of the working tree; None if git finds none here. Raise if git refuses to read it."""
        try:
            result = self._wait(output.COMMIT)
            settings = self._settings()
        except NshenvError:
            return self._folder  # Reported under the fields that these commands feed.
        if b"not a git repository (or any" in result.err or settings.get("core.bare") == "true":
            # A linked worktree of a bare repository shares its `core.bare`, yet is a working tree.
            is_linked_worktree = result.code == 0 and (self._folder / ".git").is_file()
            return self._folder if is_linked_worktree else None
        if result.code == _FATAL_ERROR:
            raise NshenvError(f"git cannot read the repository: {result.complaint()}")
        if "core.worktree" in settings:
            return Path(os.fsdecode(self._wait(("rev-parse", "--show-toplevel")).output()).removesuffix("\n"))
        return self._folder

    def top_folder(self) -> Path:
        return self.root() or self._folder

    def branch(self) -> str | None:
        """Return the branch even if `git status` fails."""
        try:
            return self._status().branch
        except NshenvError:
            return os.fsdecode(self._search(_BRANCH)).strip().removeprefix("refs/heads/") or None

    def commit_hash(self) -> str | None:
        return self._of_commit("id")

    def commit_message(self) -> str | None:
        message = self._of_commit("message")
        # More is redacted than is kept, so that the cut cannot leave half a credential unrecognised.
        return message and redact(message[: 2 * _MAX_MESSAGE])[:_MAX_MESSAGE]

    def author(self) -> str | None:
        return self._of_commit("author")

    def commit_date(self) -> str | None:
        return self._of_commit("date")

    def _remote_urls(self) -> list[str]:
        return [url for key, url in self._settings().items() if key.startswith("remote.")]

    def _tracked_url(self) -> str | None:
        remote = self._settings().get(f"branch.{self.branch()}.remote")
        return self._settings().get(f"remote.{remote}.url") if remote else None

    def remote_url(self) -> str | None:
        """Return the URL of the remote that the branch tracks, else of `origin`, else of the first."""
        if not self._remote_urls():
            return None
        url = self._tracked_url() or self._settings().get("remote.origin.url") or self._remote_urls()[0]
        if url.startswith(("./", "../")):
            return os.path.normpath(self.top_folder() / url)
        if url.lower().startswith("http"):
            # A space would end the URL for `redact`, and a password may hold one.
            url = url.replace(" ", "%20")
        return redact_address(url)

    def is_pushed(self) -> bool | None:
        if not self.commit_hash():
            return None
        if not self._remote_urls():
            return False
        # The status, which is read anyway, often answers without another command.
        with contextlib.suppress(NshenvError):
            if self._status().is_at_upstream and self._tracked_url():
                return True
        return not self._wait(_UNPUSHED).output()

    def is_dirty(self) -> bool:
        return bool(self._tree().changed or self._tree().untracked)

    def changed_files(self) -> list[str]:
        return _cut_to_limit(self._tree().changed)

    def untracked_files(self) -> list[str]:
        return _cut_to_limit(self._tree().untracked)

    def changes(self) -> Changes:
        """Return the code that differs from the commit, as far as it can be read."""
        state = current()
        kept = kept_code.get()
        unlisted = {}
        try:
            tree = self._tree()
        except (TimeLimitError, TooMuchOutputError) as error:
            if kept is None:
                raise
            # Git finds the tracked files' changes without a walk through the untracked ones.
            status = output.parse_status(self._wait(output.TRACKED_STATUS).output())
            tree = read_worktree(self.top_folder(), state.deadline, status)
            unlisted["the untracked files"] = str(error)
        rule = CodeRule(self.top_folder(), state.run_dirs.values(), _own_sources())
        changes = read_changes(tree, rule, state.deadline, kept.limits if kept else None)
        changes.unread |= unlisted
        if kept:
            kept.by_root[self.top_folder()] = changes
        return changes

    def changes_sha256(self) -> str | None:
        require_all_read(shared(self.changes))
        return digest_of(shared(self.changes).states())

    def partial_changes_sha256(self) -> str | None:
        """Return the digest of the changes that could be read, if a patch is to hold them and others could not."""
        changes = already_read(self.changes) if kept_code.get() else None
        return digest_of(changes.states()) if changes and changes.unread else None

    def changed_code(self) -> dict[str, str] | None:
        """Return a short digest of each changed file, so that a comparison can tell which of them differ."""
        changes = already_read(self.changes)
        states = changes.states() if changes else {}
        if not 0 < len(states) <= _MAX_LISTED_FILES:
            return None
        return {path: new_hash(data=state.encode()).hexdigest()[:12] for path, state in states.items()}

    def submodules(self) -> dict[str, str] | None:
        if not worktree.may_have_submodules(self.top_folder()):
            return None  # Known even if `git status` fails.
        return self._tree().submodules or None

    def has_files_in(self, folder: Path) -> bool:
        """Return whether git sees anything in a folder of its tree, which it may ignore as a whole."""
        return folder == self.top_folder() or bool(self._wait((*_SEEN_FILES, str(folder))).output())


def _cut_to_limit(paths: list[str]) -> list[str]:
    """Return as many paths as a record lists, and note among the capture's problems if there are more."""
    if len(paths) > _MAX_LISTED_FILES:
        current().note("", f"the list is cut to the first {_MAX_LISTED_FILES:,} of {len(paths):,} files")
    return paths[:_MAX_LISTED_FILES]


def start_reading(find: Callable[[], Checkout | None]) -> None:
    """Start git on a checkout, so that it works while other readers do. A failure is reported with the section."""

    def start() -> None:
        with contextlib.suppress(Exception):
            checkout = find()
            if checkout and checkout.within is None:
                shared(Repository, checkout.folder)

    each(current().deadline, [start])


def _frozen_fields(snapshot: Path, within: Path) -> dict[str, Any]:
    """Return the git section that a snapshot saved for a path in it, with any later edits as changes."""
    manifest = manifest_of(snapshot)
    repository = next(name for name in map(str, (within, *within.parents)) if name in manifest.repositories)
    fields = manifest.repositories[repository]
    prefix = "" if repository == "." else f"{repository}/"
    altered = frozen.altered_files(snapshot, manifest, prefix)
    if not altered:
        return fields
    changed_files = {*(fields["changed_files"] or ()), *(path.removeprefix(prefix) for path in altered)}
    digest = digest_of({**altered, "": fields["changes_sha256"] or ""})
    return {**fields, "is_dirty": True, "changed_files": sorted(changed_files), "changes_sha256": digest}


def _subject_of(checkout: Checkout | None) -> Repository | dict[str, Any]:
    if checkout is None:
        commands.executable()  # Without git this raises, and the section is unknown.
        return _NO_REPOSITORY
    if checkout.within is not None:
        return _frozen_fields(checkout.folder, Path(checkout.within))
    repository = shared(Repository, checkout.folder)
    return repository if repository.root() else _NO_REPOSITORY


def checkout_holding(path: PathLike | None) -> Repository | dict[str, Any]:
    """Return the subject of the git section for `locate`'s checkout. If git cannot tell, every field is null."""
    return current().read("", lambda: _subject_of(locate(path))) or {}


def checkout_of_editable(folder: Path) -> Repository | dict[str, Any] | None:
    """Return the checkout of an editable install; None if no repository holds its code."""
    checkout = editable_checkout(folder)
    subject = _subject_of(checkout) if checkout else None
    if checkout is None or subject is _NO_REPOSITORY:
        return None
    # The commit of a repository that ignores the project says nothing about it.
    if isinstance(subject, Repository):
        return subject if subject.has_files_in(folder.resolve()) else None
    manifest = manifest_of(checkout.folder)
    code_files = manifest.files.keys() - set(manifest.included)
    is_held = checkout.within == "." or any(path.startswith(f"{checkout.within}/") for path in code_files)
    return subject if is_held else None

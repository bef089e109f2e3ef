"""What a git section describes: a live repository, or the values that stand for one.

The usual three git commands start at once, and are read when needed.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._code import commands, output, worktree
from .._code.changes import Changes, digest_of, read_changes, require_all_read
from .._code.code_rule import CodeRule
from .._code.output import Commit, Status
from .._code.record_patch import kept_code
from .._model.capture import already_read, current, shared
from .._secrets.redaction import redact, redact_address
from .._system import time_limit
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.process import Child, Finished, TooMuchOutputError
from .._system.time_limit import TimeLimitError, most_of
from .checkout import Checkout, editable_checkout, locate, manifest_of, source_files
from .snapshot import frozen_git_fields

_BRANCH = ("symbolic-ref", "--quiet", "HEAD")
_TOP_FOLDER = ("rev-parse", "--show-toplevel")
_UNPUSHED = ("rev-list", "--max-count=1", "HEAD", "--not", "--remotes", "--")
_SEEN_FILES = ("ls-files", "--cached", "--others", "--exclude-standard", "--")

_MAX_MESSAGE = 2000
_MAX_LISTED_FILES = 1000

# Git's exit codes.
_FOUND_NOTHING = 1
_FATAL_ERROR = 128

_GitCommand = tuple[str, ...]

_NO_REPOSITORY = {"is_git_repo": False}


class Repository:
    """Reads the facts of one live checkout during a capture, running each git command at most once."""

    def __init__(self, folder: Path) -> None:
        """Start the usual commands in `folder`, which holds `.git`."""
        self._folder = folder
        usual = (output.STATUS, output.COMMIT, output.SETTINGS)
        self._started: dict[_GitCommand, Child] = {command: self._start(command) for command in usual}

    def _start(self, command: _GitCommand) -> Child:
        child = commands.start(self._folder, *command)
        current().children.append(child)
        return child

    def _wait(self, command: _GitCommand) -> Finished:
        """Return a command's result, starting it first unless it is one of the usual three."""
        child = self._started.get(command) or self._start(command)
        deadline = current().deadline
        if command == output.STATUS and kept_code() is not None:
            deadline = most_of(deadline)  # If it is too slow, the tracked files' edits are still to be saved.
        return child.finish(deadline)

    def _output(self, command: _GitCommand, *, may_find_nothing: bool = False) -> bytes:
        """Return a command's output, or raise if it failed. A search that finds nothing may be excused."""
        result = shared(self._wait, command)
        if may_find_nothing and result.code == _FOUND_NOTHING:
            return b""
        return result.output()

    def _settings(self) -> dict[str, str]:
        return output.parse_settings(self._output(output.SETTINGS, may_find_nothing=True))

    def _status(self) -> Status:
        return output.parse_status(self._output(output.STATUS))

    def root(self) -> Path | None:
        """Return the top of the working tree; None if git finds no working tree here.

        Raise `NshenvError` if git refuses to read the one that it finds.
        """
        try:
            result = shared(self._wait, output.COMMIT)
            settings = shared(self._settings)
        except NshenvError:
            return self._folder  # Reported under the fields that these commands feed.
        if b"not a git repository (or any" in result.err or settings.get("core.bare") == "true":
            # A linked worktree of a bare repository shares its `core.bare`, yet is a working tree.
            is_linked_worktree = result.code == 0 and (self._folder / ".git").is_file()
            return self._folder if is_linked_worktree else None
        if result.code == _FATAL_ERROR:
            raise NshenvError(f"git cannot read the repository: {result.complaint()}")
        if "core.worktree" in settings:
            return Path(os.fsdecode(self._output(_TOP_FOLDER)).removesuffix("\n"))
        return self._folder

    def branch(self) -> str | None:
        """Return the branch that is checked out, even if `git status` fails; None on a detached HEAD."""
        try:
            return shared(self._status).branch
        except NshenvError:
            name = os.fsdecode(self._output(_BRANCH, may_find_nothing=True)).strip()
            return name.removeprefix("refs/heads/") or None

    def commit(self) -> Commit | None:
        """Return HEAD's commit; None before the first commit."""
        return output.parse_commit(self._output(output.COMMIT))

    def commit_hash(self) -> str | None:
        """Return the id of HEAD's commit. Like the next three, it is None before the first commit."""
        commit = shared(self.commit)
        return commit.id if commit else None

    def commit_message(self) -> str | None:
        """Return the start of that commit's message, without credentials."""
        commit = shared(self.commit)
        if commit is None:
            return None
        # More is redacted than is kept, so that the cut cannot leave half a credential unrecognised.
        return redact(commit.message[: 2 * _MAX_MESSAGE])[:_MAX_MESSAGE]

    def author(self) -> str | None:
        """Return that commit's author."""
        commit = shared(self.commit)
        return commit.author if commit else None

    def commit_date(self) -> str | None:
        """Return when that commit was made."""
        commit = shared(self.commit)
        return commit.date if commit else None

    def _remote_urls(self) -> dict[str, str]:
        """Return the URL of each remote, by the remote's name."""
        return {
            key.removeprefix("remote.").removesuffix(".url"): url
            for key, url in shared(self._settings).items()
            if key.startswith("remote.")
        }

    def _tracked_remote(self) -> str | None:
        return shared(self._settings).get(f"branch.{self.branch()}.remote")

    def remote_url(self) -> str | None:
        """Return the URL of the remote that the branch tracks, else of `origin`, else of the first.

        Credentials are removed, and a relative path is made absolute. None if there is no remote.
        """
        urls = self._remote_urls()
        if not urls:
            return None
        preferred_names = (self._tracked_remote(), "origin", *urls)
        url = next(urls[name] for name in preferred_names if name in urls)
        if url.startswith(("./", "../")):
            return os.path.normpath(self.top_folder() / url)
        if url.lower().startswith("http"):
            # A space would end the URL for `redact`, and a password may hold one.
            url = url.replace(" ", "%20")
        return redact_address(url)

    def is_pushed(self) -> bool | None:
        """Return whether a remote branch held HEAD at the last fetch or push; None with no commit yet."""
        if not shared(self.commit):
            return None
        urls = self._remote_urls()
        if not urls:
            return False
        # The status, which is read anyway, often answers without another command.
        with contextlib.suppress(NshenvError):
            if shared(self._status).is_at_upstream and self._tracked_remote() in urls:
                return True
        return not self._output(_UNPUSHED)

    def top_folder(self) -> Path:
        """Return the top of the working tree."""
        return shared(self.root) or self._folder

    def tree(self) -> worktree.Worktree:
        """Return what git says is dirty, in submodules too."""
        return worktree.read_worktree(self.top_folder(), current().deadline, shared(self._status))

    def is_dirty(self) -> bool:
        """Return whether `git status` lists anything."""
        tree = shared(self.tree)
        return bool(tree.changed or tree.untracked)

    def changed_files(self) -> list[str]:
        """Return the first of the tracked paths that have changes."""
        return _cut_to_limit(shared(self.tree).changed)

    def untracked_files(self) -> list[str]:
        """Return the first of the untracked paths that git does not ignore."""
        return _cut_to_limit(shared(self.tree).untracked)

    def rule(self) -> CodeRule:
        """Return the rule for which untracked files are code, given this run's directories and sources."""
        state = current()
        return CodeRule(self.top_folder(), state.run_dirs.values(), shared(source_files, state.model_source))

    def _tracked_tree(self) -> worktree.Worktree:
        """Return the tracked files' changes alone, which git finds without a walk through the untracked ones."""
        status = output.parse_status(self._output(output.TRACKED_STATUS))
        return worktree.read_worktree(self.top_folder(), current().deadline, status)

    def changes(self) -> Changes:
        """Return the code that differs from the commit, as far as it can be read."""
        kept = kept_code()
        unlisted = {}
        try:
            tree = shared(self.tree)
        except (TimeLimitError, TooMuchOutputError) as error:
            if kept is None:
                raise
            tree = self._tracked_tree()
            unlisted["the untracked files"] = str(error)
        rule = shared(self.rule)
        if tree.changed or tree.untracked:
            changes = read_changes(tree, rule, current().deadline, kept.limits if kept else None)
        else:
            changes = Changes(tree, rule)
        changes.unread |= unlisted
        if kept:
            kept.by_root[self.top_folder()] = changes
        return changes

    def changes_sha256(self) -> str | None:
        """Return the digest of the code that differs from the commit; None if none does."""
        changes = shared(self.changes)
        require_all_read(changes)
        return digest_of(changes.states())

    def changed_code(self) -> dict[str, str] | None:
        """Return a short digest of each of those files, so that a comparison can tell which of them differ."""
        changes = already_read(self.changes)
        states = changes.states() if changes else {}
        if not 0 < len(states) <= _MAX_LISTED_FILES:
            return None
        return {path: hashlib.sha256(state.encode()).hexdigest()[:12] for path, state in states.items()}

    def partial_changes_sha256(self) -> str | None:
        """Return the digest of the changes that could be read, if a patch is to hold them and others could not."""
        kept = kept_code()
        changes = kept.by_root.get(self.top_folder()) if kept else None
        return digest_of(changes.states()) if changes and changes.unread else None

    def submodules(self) -> dict[str, str] | None:
        """Return the commit of each submodule that is checked out, by path; None if there are none."""
        if not worktree.may_have_submodules(self.top_folder()):
            return None  # Known even if `git status` fails.
        return worktree.submodule_commits(self.top_folder(), shared(self.tree), current().deadline) or None

    def has_files_in(self, folder: Path) -> bool:
        """Return whether git sees anything in a folder of its tree, which it may ignore as a whole."""
        return folder == self.top_folder() or bool(self._output((*_SEEN_FILES, str(folder))))


def _cut_to_limit(paths: list[str]) -> list[str]:
    """Return as many paths as a record lists, and note among the capture's problems if there are more."""
    if len(paths) > _MAX_LISTED_FILES:
        current().note("", f"the list is cut to the first {_MAX_LISTED_FILES:,} of {len(paths):,} files")
    return paths[:_MAX_LISTED_FILES]


def start_reading(find: Callable[..., Checkout | None], *arguments: Any) -> None:
    """Start git on the checkout that `find` gives, so that it works while other readers do.

    A failure is reported when the section is read.
    """

    def start() -> None:
        with contextlib.suppress(Exception):
            checkout = find(*arguments)
            if checkout and checkout.within is None:
                shared(Repository, checkout.folder)

    time_limit.each(current().deadline, [start])


def _subject_of(checkout: Checkout | None) -> Repository | dict[str, Any]:
    if checkout is None:
        commands.executable()  # Without git this raises, and the section is unknown.
        return _NO_REPOSITORY
    if checkout.within is not None:
        return frozen_git_fields(checkout.folder, checkout.within)
    repository = shared(Repository, checkout.folder)
    return _NO_REPOSITORY if shared(repository.root) is None else repository


def checkout_holding(path: PathLike | None) -> Repository | dict[str, Any]:
    """Return the checkout that holds `path`; for None, the one that holds the run's code.

    If git cannot tell, the section is there all the same, with a null in every field.
    """
    return current().read("", lambda: _subject_of(locate(path))) or {}


def checkout_of_editable(folder: Path) -> Repository | dict[str, Any] | None:
    """Return the checkout of an editable install; None if no repository holds its code."""
    checkout = editable_checkout(folder)
    if checkout is None:
        return None
    subject = _subject_of(checkout)
    if subject is _NO_REPOSITORY:
        return None
    # The commit of a repository that ignores the project says nothing about it.
    if isinstance(subject, Repository):
        return subject if subject.has_files_in(folder.resolve()) else None
    is_held = checkout.within == "." or manifest_of(checkout.folder).has_code_in(str(checkout.within))
    return subject if is_held else None

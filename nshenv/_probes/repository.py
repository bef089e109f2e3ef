"""The git commands behind the git section. The usual three start at once and are read when needed."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._git import commands, output, submodules, worktree
from .._git.code_rule import CodeRule
from .._git.output import Commit, Status
from .._model.capture import current, shared
from .._system.errors import NshenvError
from .._system.process import Child, Finished
from .._system.redaction import redact
from .checkout import Checkout, source_files

_BRANCH = ("symbolic-ref", "--quiet", "HEAD")
_TOP = ("rev-parse", "--show-toplevel")
_UNPUSHED = ("rev-list", "--max-count=1", "HEAD", "--not", "--remotes", "--")
_SEEN_FILES = ("ls-files", "--cached", "--others", "--exclude-standard", "--")

_MAX_MESSAGE = 2000
_MAX_LISTED_FILES = 1000

Command = tuple[str, ...]


class Repository:
    def __init__(self, folder: Path) -> None:
        """`folder` holds `.git`."""
        self._folder = folder
        usual = (output.STATUS, output.COMMIT, output.SETTINGS)
        self._started: dict[Command, Child] = {command: self._start(command) for command in usual}

    def _start(self, command: Command) -> Child:
        child = commands.start(self._folder, *command, deadline=current().share_of_time(0.5))
        current().children.append(child)
        return child

    def _wait(self, command: Command) -> Finished:
        return (self._started.get(command) or self._start(command)).finish(current().deadline)

    def _output(self, command: Command, *, may_find_nothing: bool = False) -> bytes:
        result = shared(self._wait, command)
        return b"" if may_find_nothing and result.code == 1 else result.output()

    def _settings(self) -> dict[str, str]:
        return output.parse_settings(self._output(output.SETTINGS, may_find_nothing=True))

    def _status(self) -> Status:
        return output.parse_status(self._output(output.STATUS))

    def root(self) -> Path | None:
        """None if git finds no working tree here; an error if it refuses to read the one it finds."""
        try:
            result, settings = shared(self._wait, output.COMMIT), shared(self._settings)
        except NshenvError:
            return self._folder  # Reported under the fields that these commands feed.
        if b"not a git repository (or any" in result.err or settings.get("core.bare") == "true":
            return self._folder if result.code == 0 and (self._folder / ".git").is_file() else None
        if result.code == 128:
            raise NshenvError(f"git cannot read the repository: {result.complaint()}")
        return Path(os.fsdecode(self._output(_TOP)[:-1])) if "core.worktree" in settings else self._folder

    def branch(self) -> str | None:
        try:
            return shared(self._status).branch
        except NshenvError:
            name = os.fsdecode(self._output(_BRANCH, may_find_nothing=True)).strip()
            return name.removeprefix("refs/heads/") or None

    def commit(self) -> Commit | None:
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

    def _remotes(self) -> dict[str, str]:
        return {key[7:-4]: url for key, url in shared(self._settings).items() if key.startswith("remote.")}

    def _tracked_remote(self) -> str | None:
        return shared(self._settings).get(f"branch.{self.branch()}.remote")

    def remote_url(self) -> str | None:
        urls = self._remotes()
        names = (self._tracked_remote(), "origin", *urls) if urls else ()
        url = next((urls[name] for name in names if name in urls), None)
        if url and url.startswith(("./", "../")):
            return os.path.normpath(self.top_folder() / url)
        # A space would end the URL for `redact`, and a password may hold one.
        return url and redact(url.replace(" ", "%20") if url.lower().startswith("http") else url)

    def is_pushed(self) -> bool | None:
        if not shared(self.commit):
            return None
        if not (urls := self._remotes()):
            return False
        with contextlib.suppress(NshenvError):
            if shared(self._status).is_at_upstream and self._tracked_remote() in urls:
                return True
        return not self._output(_UNPUSHED)

    def top_folder(self) -> Path:
        """Return the top of the working tree."""
        return shared(self.root) or self._folder

    def tree(self) -> worktree.Worktree:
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
        state = current()
        return CodeRule(self.top_folder(), state.run_dirs.values(), shared(source_files, state.model_source))

    def changes(self) -> dict[str, worktree.Change]:
        tree = shared(self.tree)
        if not (tree.changed or tree.untracked):
            return {}
        return worktree.read_changes(tree, shared(self.rule), current().deadline)

    def changes_sha256(self) -> str | None:
        return worktree.digest_of(worktree.states_of(shared(self.changes)))

    def submodules(self) -> dict[str, str] | None:
        if not submodules.may_have_any(self.top_folder()):
            return None
        return submodules.read(self.top_folder(), shared(self.tree), current().deadline) or None

    def has_files_in(self, folder: Path) -> bool:
        """Whether git sees anything in a folder of its tree, which it may ignore as a whole."""
        return folder == self.top_folder() or bool(self._output((*_SEEN_FILES, str(folder))))


def _cut_to_limit(paths: list[str]) -> list[str]:
    if len(paths) > _MAX_LISTED_FILES:
        current().note("", f"the list is cut to the first {_MAX_LISTED_FILES:,} of {len(paths):,} files")
    return paths[:_MAX_LISTED_FILES]


def start_reading(find: Callable[..., Checkout | None], *arguments: Any) -> None:
    """Start git on the checkout that `find` gives, so that it works while other readers do.

    A failure is reported when the section is read.
    """
    with contextlib.suppress(Exception):
        checkout = find(*arguments)
        if checkout and checkout.within is None:
            shared(Repository, checkout.folder)

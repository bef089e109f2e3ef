"""The git commands behind the git section. All start at once and are read when needed."""

import os
from pathlib import Path

from .._system import git, git_output, worktree
from .._system.code_rule import CodeRule
from .._system.errors import NshenvError
from .._system.git_output import Commit
from .._system.process import Child, Finished
from .._system.redaction import redact
from .capture import current, shared
from .checkout import source_files

_LOCATION = ("rev-parse", "--show-toplevel", "--symbolic-full-name", "HEAD", "--")
_UNPUSHED = ("rev-list", "--max-count=1", "--ignore-missing", "HEAD", "--not", "--remotes", "--")


class Repository:
    def __init__(self, folder: Path) -> None:
        self._children: dict[tuple[str, ...], Child] = {}
        for command in (git_output.STATUS, _LOCATION, git_output.COMMIT, git_output.REMOTES, _UNPUSHED):
            self._children[command] = git.start(folder, *command, deadline=current().share_of_time(0.5))
            current().children.append(self._children[command])

    def _wait(self, command: tuple[str, ...]) -> Finished:
        return self._children[command].finish(current().deadline)

    def _result(self, command: tuple[str, ...]) -> Finished:
        return shared(self._wait, command)

    def root(self) -> Path | None:
        """None if git finds no working tree here."""
        result = self._result(_LOCATION)
        # Before the first commit the command fails, but only after it has printed the root.
        root = os.fsdecode(result.out) if result.code else os.fsdecode(result.out).rsplit("\n", 3)[0]
        while root and not os.path.isdir(root):
            root = root.rpartition("\n")[0]
        if root:
            return Path(root)
        if b"not a git repository (or any" in result.err or b"must be run in a work tree" in result.err:
            return None
        raise NshenvError(f"git cannot read the repository: {result.complaint()}")

    def branch(self) -> str | None:
        result = self._result(_LOCATION)
        if result.code:
            return shared(self.tree).statuses[""].branch
        name = os.fsdecode(result.out).splitlines()[-2]
        return name.removeprefix("refs/heads/") if name.startswith("refs/heads/") else None

    def commit(self) -> Commit | None:
        return git_output.parse_commit(self._result(git_output.COMMIT).output())

    def remote_url(self) -> str | None:
        result = self._result(git_output.REMOTES)
        # `git config` exits with 1 when nothing matches.
        settings = git_output.parse_settings(b"" if result.code == 1 else result.output())
        urls = {key[7:-4]: url for key, url in settings.items() if key.startswith("remote.")}
        for name in (settings.get(f"branch.{self.branch()}.remote"), "origin", *urls):
            if name in urls:
                return redact(urls[name])
        return None

    def is_pushed(self) -> bool | None:
        return not self._result(_UNPUSHED).output() if shared(self.commit) else None

    def _top(self) -> Path:
        root = shared(self.root)
        assert root is not None
        return root

    def tree(self) -> worktree.Worktree:
        status = git_output.parse_status(self._result(git_output.STATUS).output())
        return worktree.read_worktree(self._top(), current().deadline, status)

    def changes_sha256(self) -> str | None:
        state = current()
        rule = CodeRule(self._top(), state.run_dirs.values(), shared(source_files, state.model_source))
        changes = worktree.read_changes(shared(self.tree), rule, state.deadline)
        return worktree.digest_of(worktree.states_of(changes))

    def submodules(self) -> dict[str, str] | None:
        if not (self._top() / ".gitmodules").is_file():
            return None
        return worktree.read_submodules(self._top(), shared(self.tree), current().deadline) or None

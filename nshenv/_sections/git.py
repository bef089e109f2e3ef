"""The state of a git checkout."""

from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, Main, Personal, ReadFrom, Since
from .._probes import git
from .._probes.git import Repository
from .._system.files import PathLike
from . import checks
from .base import Section


class GitRepositoryConfig(Section):
    """A git checkout. Inside a code snapshot, the checkout as it was when the snapshot was taken."""

    is_git_repo: Annotated[bool | None, Kind.CONTEXT, ReadFrom(lambda repository: True)] = None
    """Whether there is a repository; null if git could not tell."""

    root: Annotated[Path | None, Kind.CONTEXT, ReadFrom(Repository.top_folder)] = None
    """Top folder of the working tree."""

    branch: Annotated[str | None, Kind.CONTEXT, Personal(), ReadFrom(Repository.branch)] = None
    """The branch that is checked out; null on a detached HEAD."""

    commit_hash: Annotated[str | None, Kind.CODE, checks.COMMIT, ReadFrom(Repository.commit_hash)] = None
    """Full id of HEAD's commit; null before the first commit."""

    commit_message: Annotated[
        str | None, Kind.CONTEXT, Personal(is_author=True), ReadFrom(Repository.commit_message)
    ] = None
    """That commit's message, up to 2,000 characters."""

    author: Annotated[str | None, Kind.CONTEXT, Personal(is_author=True), ReadFrom(Repository.author)] = None
    """That commit's author, as `Name <address>`."""

    commit_date: Annotated[str | None, Kind.CONTEXT, Personal(), ReadFrom(Repository.commit_date)] = None
    """When it was committed, in ISO 8601."""

    remote_url: Annotated[str | None, Kind.CONTEXT, Personal(), ReadFrom(Repository.remote_url)] = None
    """URL of the remote that the branch tracks, else of `origin`, else of the first; without credentials."""

    is_pushed: Annotated[bool | None, Kind.CONTEXT, Personal(), ReadFrom(Repository.is_pushed)] = None
    """Whether a remote branch held the commit, as of the last fetch or push."""

    is_dirty: Annotated[bool | None, Kind.CONTEXT, ReadFrom(Repository.is_dirty)] = None
    """Whether anything differs from the commit: what `git status` lists, or an edit that it was told to pass over."""

    changed_files: Annotated[list[str] | None, Kind.CONTEXT, ReadFrom(Repository.changed_files)] = None
    """Tracked paths with staged or unstaged changes, in submodules too; the first 1,000."""

    untracked_files: Annotated[list[str] | None, Kind.CONTEXT, ReadFrom(Repository.untracked_files)] = None
    """Untracked paths that git does not ignore; the first 1,000."""

    changes_sha256: Annotated[
        str | None, Kind.CODE, Main(), checks.SHA256, ReadFrom(Repository.changes_sha256)
    ] = None
    """SHA-256 over the code that differs from the commit; null if none does."""

    changed_code: Annotated[
        dict[str, str] | None, Kind.CONTEXT, Since(3), ReadFrom(Repository.changed_code)
    ] = None
    """A short digest of each file behind `changes_sha256`, by path; null if there are none, or over 1,000."""

    partial_changes_sha256: Annotated[
        str | None, Kind.CONTEXT, Since(2), ReadFrom(Repository.partial_changes_sha256)
    ] = None
    """If not all of that code could be read, the same digest over what was. It ties the patch to the record."""

    submodules: Annotated[dict[str, str] | None, Kind.CONTEXT, ReadFrom(Repository.submodules)] = None
    """The commit of each submodule that is checked out, by path."""

    @classmethod
    def from_current_environment(cls, path: PathLike | None = None) -> Self:
        """The repository that holds `path`; by default, the main script or the working directory."""
        section = cls._read(lambda: git.checkout_holding(path))
        return cls() if section is None else section

    @classmethod
    def from_current_directory(cls) -> Self:
        """The repository that holds the working directory."""
        return cls.from_current_environment(".")

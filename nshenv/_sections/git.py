"""The state of a git checkout."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._code import commands
from .._model import capture
from .._model.capture import shared
from .._model.markers import Kind, ReadBy, ReadFrom, Since
from .._model.section import Section
from .._probes.checkout import Checkout, editable_checkout, locate, manifest_of
from .._probes.repository import Repository
from .._probes.snapshot import frozen_git_fields
from .._system.files import PathLike


class GitRepositoryConfig(Section):
    """A git checkout. Inside a code snapshot, the checkout as it was when the snapshot was taken."""

    is_git_repo: Annotated[bool | None, Kind.CONTEXT, ReadBy(lambda: True)] = None
    """Whether there is a repository; null if git could not tell."""

    root: Annotated[Path | None, Kind.CONTEXT, ReadFrom(Repository.top_folder)] = None
    """Top folder of the working tree."""

    branch: Annotated[str | None, Kind.CONTEXT, ReadFrom(Repository.branch)] = None
    """The branch that is checked out; null on a detached HEAD."""

    commit_hash: Annotated[str | None, Kind.CODE, ReadFrom(Repository.commit_hash)] = None
    """Full id of HEAD's commit; null before the first commit."""

    commit_message: Annotated[str | None, Kind.CONTEXT, ReadFrom(Repository.commit_message)] = None
    """That commit's message, up to 2,000 characters."""

    author: Annotated[str | None, Kind.CONTEXT, ReadFrom(Repository.author)] = None
    """That commit's author, as `Name <address>`."""

    commit_date: Annotated[str | None, Kind.CONTEXT, ReadFrom(Repository.commit_date)] = None
    """When it was committed, in ISO 8601."""

    remote_url: Annotated[str | None, Kind.CONTEXT, ReadFrom(Repository.remote_url)] = None
    """URL of the remote that the branch tracks, else of `origin`, else of the first; without credentials."""

    is_pushed: Annotated[bool | None, Kind.CONTEXT, ReadFrom(Repository.is_pushed)] = None
    """Whether a remote branch held the commit, as of the last fetch or push."""

    is_dirty: Annotated[bool | None, Kind.CONTEXT, ReadFrom(Repository.is_dirty)] = None
    """Whether `git status` lists anything, untracked files included."""

    changed_files: Annotated[list[str] | None, Kind.CONTEXT, ReadFrom(Repository.changed_files)] = None
    """Tracked paths with staged or unstaged changes, in submodules too; the first 1,000."""

    untracked_files: Annotated[list[str] | None, Kind.CONTEXT, ReadFrom(Repository.untracked_files)] = None
    """Untracked paths that git does not ignore; the first 1,000."""

    changes_sha256: Annotated[str | None, Kind.CODE, ReadFrom(Repository.changes_sha256)] = None
    """SHA-256 over the code that differs from the commit; null if none does."""

    partial_changes_sha256: Annotated[
        str | None, Kind.CONTEXT, Since(2), ReadFrom(Repository.partial_changes_sha256)
    ] = None
    """If not all of that code could be read, the same digest over what was. It ties the patch to the record."""

    submodules: Annotated[dict[str, str] | None, Kind.CONTEXT, ReadFrom(Repository.submodules)] = None
    """The commit of each submodule that is checked out, by path."""

    @classmethod
    def from_current_environment(cls, path: PathLike | None = None) -> Self:
        """The repository that holds `path`; by default, the main script or the working directory."""
        return cls._read(lambda: locate(path))

    @classmethod
    def from_current_directory(cls) -> Self:
        """The repository that holds the working directory."""
        return cls.from_current_environment(".")

    @classmethod
    def _of_editable(cls, folder: Path) -> Self | None:
        """Describe the checkout of an editable install; None if no repository holds its code."""
        found = editable_checkout(folder)
        if found is None:
            return None
        section = cls._read(lambda: found)
        if not section.is_git_repo or found.within == ".":
            return section
        # The commit of a repository that ignores the project says nothing about it.
        if found.within is None:
            return section if shared(Repository, found.folder).has_files_in(folder.resolve()) else None
        return section if manifest_of(found.folder).has_code_in(found.within) else None

    @classmethod
    def _read(cls, find: Callable[[], Checkout | None]) -> Self:
        with capture.join() as state:
            section = state.read("", lambda: cls._describe(find()))
            return cls() if section is None else section

    @classmethod
    def _describe(cls, checkout: Checkout | None) -> Self:
        if checkout is None:
            commands.executable()  # Without git this raises, and the section is unknown.
            return cls(is_git_repo=False)
        if checkout.within is not None:
            return cls._build(frozen_git_fields(checkout.folder, checkout.within))
        repository = shared(Repository, checkout.folder)
        return cls(is_git_repo=False) if shared(repository.root) is None else cls._collect(repository)

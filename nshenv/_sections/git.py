"""The state of a git checkout."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import Self

from .._git import commands, frozen, worktree
from .._model import capture
from .._model.capture import current, shared
from .._model.markers import Kind
from .._model.section import Section
from .._probes.checkout import Checkout, checkout_at, editable_checkout, main_checkout, manifest_of
from .._probes.repository import Repository
from .._system.files import PathLike
from .._system.redaction import redact

MAX_LISTED_FILES = 1000


class GitRepositoryConfig(Section):
    """A git checkout. Inside a code snapshot, the checkout as it was when the snapshot was taken."""

    is_git_repo: Annotated[bool | None, Kind.CONTEXT] = None
    """Whether there is a repository; null if git could not tell."""

    root: Annotated[Path | None, Kind.CONTEXT] = None
    """Top folder of the working tree."""

    branch: Annotated[str | None, Kind.CONTEXT] = None
    """The branch that is checked out; null on a detached HEAD."""

    commit_hash: Annotated[str | None, Kind.CODE] = None
    """Full id of HEAD's commit; null before the first commit."""

    commit_message: Annotated[str | None, Kind.CONTEXT] = None
    """That commit's message, up to 2,000 characters."""

    author: Annotated[str | None, Kind.CONTEXT] = None
    """That commit's author, as `Name <address>`."""

    commit_date: Annotated[str | None, Kind.CONTEXT] = None
    """When it was committed, in ISO 8601."""

    remote_url: Annotated[str | None, Kind.CONTEXT] = None
    """URL of the remote that the branch tracks, else of `origin`, else of the first; without credentials."""

    is_pushed: Annotated[bool | None, Kind.CONTEXT] = None
    """Whether a remote branch held the commit, as of the last fetch or push."""

    is_dirty: Annotated[bool | None, Kind.CONTEXT] = None
    """Whether `git status` lists anything, untracked files included."""

    changed_files: Annotated[list[str] | None, Kind.CONTEXT] = None
    """Tracked paths with staged or unstaged changes, in submodules too; the first 1,000."""

    untracked_files: Annotated[list[str] | None, Kind.CONTEXT] = None
    """Untracked paths that git does not ignore; the first 1,000."""

    changes_sha256: Annotated[str | None, Kind.CODE] = None
    """SHA-256 over the code that differs from the commit; null if none does."""

    submodules: Annotated[dict[str, str] | None, Kind.CONTEXT] = None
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
            commands.executable()
            return cls(is_git_repo=False)
        if checkout.within is not None:
            return cls._build(_frozen_fields(checkout.folder, checkout.within))
        repository = shared(Repository, checkout.folder)
        if (root := shared(repository.root)) is None:
            return cls(is_git_repo=False)

        def of_commit(name: str) -> Any:
            commit = shared(repository.commit)
            return commit and getattr(commit, name)

        return cls._collect(
            is_git_repo=lambda: True,
            root=lambda: root,
            branch=repository.branch,
            commit_hash=lambda: of_commit("id"),
            commit_message=lambda: (message := of_commit("message")) and redact(message[:4000])[:2000],
            author=lambda: of_commit("author"),
            commit_date=lambda: of_commit("date"),
            remote_url=repository.remote_url,
            is_pushed=repository.is_pushed,
            is_dirty=lambda: bool(shared(repository.tree).changed or shared(repository.tree).untracked),
            changed_files=lambda: _first(shared(repository.tree).changed),
            untracked_files=lambda: _first(shared(repository.tree).untracked),
            changes_sha256=lambda: shared(repository.changes_sha256),
            submodules=lambda: shared(repository.submodules),
        )


def locate(path: PathLike | None) -> Checkout | None:
    return shared(main_checkout) if path is None else shared(checkout_at, Path(path))


def start_reading(find: Callable[..., Checkout | None], *arguments: Any) -> None:
    """Let git work while other readers do. A failure is reported when the section is read."""
    with contextlib.suppress(Exception):
        if (checkout := find(*arguments)) and checkout.within is None:
            shared(Repository, checkout.folder)


def _first(paths: list[str]) -> list[str]:
    if len(paths) > MAX_LISTED_FILES:
        current().note("", f"the list is cut to the first {MAX_LISTED_FILES:,} of {len(paths):,} files")
    return paths[:MAX_LISTED_FILES]


def _frozen_fields(snapshot: Path, within: str) -> dict[str, Any]:
    manifest = manifest_of(snapshot)
    repository = next(
        name
        for path in (Path(within), *Path(within).parents)
        if (name := path.as_posix()) in manifest.repositories
    )
    fields = manifest.repositories[repository]
    prefix = "" if repository == "." else f"{repository}/"
    files = (item for item in manifest.files.items() if item[0].startswith(prefix))
    if not (altered := frozen.altered_files(snapshot, files)):
        return fields
    return {
        **fields,
        "is_dirty": True,
        "changed_files": sorted(
            {*(fields["changed_files"] or ()), *(path[len(prefix) :] for path in altered)}
        ),
        "changes_sha256": worktree.digest_of({**altered, "": fields["changes_sha256"] or ""}),
    }

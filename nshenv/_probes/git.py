"""The subject of a git section: a live repository, or the values that stand for one."""

from pathlib import Path
from typing import Any

from .._code import commands
from .._model.capture import shared
from .._system.files import PathLike
from .checkout import Checkout, editable_checkout, locate, manifest_of
from .repository import Repository
from .snapshot import frozen_git_fields

_NO_REPOSITORY = {"is_git_repo": False}


def _subject_of(checkout: Checkout | None) -> Repository | dict[str, Any]:
    if checkout is None:
        commands.executable()  # Without git this raises, and the section is unknown.
        return _NO_REPOSITORY
    if checkout.within is not None:
        return frozen_git_fields(checkout.folder, checkout.within)
    repository = shared(Repository, checkout.folder)
    return _NO_REPOSITORY if shared(repository.root) is None else repository


def checkout_holding(path: PathLike | None) -> Repository | dict[str, Any]:
    """Return the checkout that holds `path`; for None, the one that holds the run's code."""
    return _subject_of(locate(path))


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

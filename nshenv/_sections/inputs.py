"""The data, configs and pretrained models that a run read."""

from typing import Annotated

from .._model.markers import Kind, Since
from .base import Count, Section


class EnvironmentInputConfig(Section):
    """A file, a folder, or a repository in the Hugging Face cache."""

    type: Annotated[str | None, Kind.CONTEXT] = None
    """`file`, `folder`, `hub`, or `missing` for a path that does not exist."""

    size: Annotated[Count | None, Kind.CONTEXT] = None
    """Its size in bytes; for a folder, that of all its files."""

    file_count: Annotated[Count | None, Kind.CONTEXT] = None
    """Number of files below a folder."""

    sha256: Annotated[str | None, Kind.INPUTS] = None
    """SHA-256 of a file's content, or of the names and contents of a folder's files; null if it is inexact."""

    sample_sha256: Annotated[str | None, Kind.INPUTS] = None
    """For a file over 1 MiB, the digest of its size and of 16 samples. For a folder, of its files' names and sizes."""

    modified: Annotated[str | None, Kind.CONTEXT, Since(3)] = None
    """If it is inexact: a file's time of last change, in nanoseconds; for a folder, a digest of its files' times."""

    revision: Annotated[str | None, Kind.INPUTS] = None
    """The commit of a Hugging Face repository."""

    is_exact: Annotated[bool | None, Kind.CONTEXT] = None
    """False if the budget for hashing was spent, so that an edit which keeps the size may go unseen."""

    found_by: Annotated[str | None, Kind.CONTEXT] = None
    """`declaration`, `open`, `argument`, `listing`, or `cache` if it was read to build one; formerly `glimpse`."""

"""The data, configs and pretrained models that a run read."""

from collections.abc import Iterable
from typing import Annotated

from typing_extensions import Self

from .._model.capture import current, not_looked_at
from .._model.markers import Kind
from .._model.paths import dotted
from .._model.section import Section
from .._model.types import Count
from .._probes.digests import Digest
from .._probes.inputs import read_inputs
from .._system.files import PathLike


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

    revision: Annotated[str | None, Kind.INPUTS] = None
    """The commit of a Hugging Face repository."""

    is_exact: Annotated[bool | None, Kind.CONTEXT] = None
    """False if the budget for hashing was spent, so that an edit which keeps the size may go unseen."""

    found_by: Annotated[str | None, Kind.CONTEXT] = None
    """`declaration`, `argument`, `open`, or `glimpse` for a file that native code happened to have open."""

    @classmethod
    def _of(cls, digest: Digest, found_by: str | None) -> Self:
        known = {name: value for name, value in vars(digest).items() if name in cls.model_fields}
        return cls(**known, is_exact=digest.is_exact, found_by=found_by)

    @classmethod
    def _read_all(
        cls, inputs: PathLike | Iterable[PathLike] | None, git_root: PathLike | None
    ) -> dict[str, Self] | None:
        if inputs is None:
            not_looked_at()
            return None
        state, digests = current(), read_inputs(inputs, git_root)
        inexact = (name for name, digest in digests.items() if not digest.is_exact)
        state.not_recorded += [dotted((*state.path_of(name), "sha256")) for name in inexact]
        return {name: cls._of(digests[name], "declaration") for name in sorted(digests)}

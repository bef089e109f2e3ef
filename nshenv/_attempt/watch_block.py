"""Watching a block of a program."""

import contextlib
from collections.abc import Iterator
from typing import cast

from typing_extensions import TypeVar, Unpack

from .._code.patch import Limits
from .._compare.sources import Source
from .._model.selection import Terms
from .._probes.inputs import as_paths
from .._probes.request import CaptureOptions
from .._sections.root import EnvironmentConfig
from .._storage.finding import DEFAULT_FILENAME
from .._system.files import PathLike
from .._watch.declaring import Paths
from .._watch.from_within import ending_by
from .policy import OnDrift
from .recording import Recording, Settings, deadline_for

_Record = TypeVar("_Record", bound=EnvironmentConfig, default=EnvironmentConfig)


@contextlib.contextmanager
def watch(
    run_dir: PathLike,
    outputs: Paths = (),
    *,
    lock: Source | None = None,
    on_drift: OnDrift = "warn",
    ignore: Terms = (),
    filename: str = DEFAULT_FILENAME,
    patch: bool = True,
    max_file_size: int = Limits.untracked_file,
    max_patch_size: int = Limits.patch,
    rank: int | None = None,
    include: Terms = (),
    cls: type[_Record] = EnvironmentConfig,  # type: ignore[assignment]
    **options: Unpack[CaptureOptions],
) -> Iterator[_Record | None]:
    """Record an attempt as `record_run` does, and when the block ends, add what it used and how it ended.

    It gives the record as it is at the start; None on other ranks than 0, whose reads join that record.

    Args:
        outputs: Files and folders whose digests are taken at the end. The rest is as for `record_run`.
    """
    deadline, limits = deadline_for(options), Limits(max_file_size, max_patch_size) if patch else None
    settings = Settings.of(lock, on_drift, ignore, include, limits, cls, options)
    recording = Recording.in_folder(run_dir, filename, rank, settings, deadline)
    recording.begin(watch=True, outputs=as_paths(outputs))
    try:
        yield cast("_Record | None", recording.record)
    except BaseException as error:
        recording.end(ending_by(error))
        raise
    recording.end(ending_by(None))

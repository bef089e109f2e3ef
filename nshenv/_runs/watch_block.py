"""Watching a block of a program."""

import contextlib
from collections.abc import Iterator
from typing import cast

from typing_extensions import TypeVar, Unpack

from .._compare.sources import Source
from .._git.patch import Limits
from .._model.options import CaptureOptions
from .._model.selection import Terms
from .._probes.inputs import as_paths
from .._sections.root import EnvironmentConfig
from .._storage.folders import DEFAULT_FILENAME
from .._system.files import PathLike
from .policy import OnDrift
from .ranks import world_size
from .start import Start
from .watching.declaring import Paths, declare
from .watching.from_within import WatchFromWithin, as_started
from .watching.logs import Ranks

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
    limits = Limits(max_file_size, max_patch_size) if patch else None
    start = Start.of(run_dir, lock, on_drift, ignore, filename, limits, rank, include, cls, options)
    ranks, output_paths = Ranks(start.rank, max(world_size(), start.rank + 1)), as_paths(outputs)
    record, is_joined = start.capture(), start.history.observer is not None
    if record is not None:
        record = record if is_joined else as_started(record, ranks.count)
        start.attempt.conclude(record, start.history, writes=start.writes)
    own = cast(_Record, record) if start.writes else None
    if is_joined:
        declare(outputs=output_paths)
        yield own
        return
    watching = WatchFromWithin(own, start.history, ranks, output_paths, limits)
    try:
        yield own
    except BaseException as error:
        watching.finish(error)
        raise
    watching.finish(None)

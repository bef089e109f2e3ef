"""Recording a plain training loop."""

import contextlib
import os
from collections.abc import Iterator
from typing import cast

from typing_extensions import TypeVar, Unpack

from .._code.patch import Limits
from .._compare.rule import Terms
from .._probes.request import CaptureOptions
from .._sections.root import EnvironmentConfig
from .._storage.finding import DEFAULT_FILENAME
from .._system.files import PathLike
from .._watch.launch import Paths, ending_by
from .attempt import Attempt
from .options import OnDrift, Options
from .ranks import find_ranks

_Record = TypeVar("_Record", bound=EnvironmentConfig, default=EnvironmentConfig)


def record_run(
    run_dir: PathLike,
    *,
    lock: EnvironmentConfig | PathLike | None = None,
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
) -> _Record | None:
    """Record this attempt of a run, and check it against the attempt before and against `lock`.

    Call it on every rank or on rank 0 alone; it is no collective. Rank 0 writes and gets the record,
    and the others get None. It raises only for a broken lock, or for drift under `on_drift="error"`.

    Args:
        ignore: Kinds and path patterns that do not count as drift.
        max_file_size: The largest untracked file in the patch, in bytes.
        max_patch_size: The largest patch, in bytes.
        rank: This process's rank, if neither a process group nor a launcher tells it.
        include: Kinds and paths, such as `"rounding"`, whose drift is an error too.
        cls: The subclass that captures the record.
        options: Passed to `EnvironmentConfig.from_current_environment`, such as `model` or `seed`.
            Its `timeout` covers this whole call.
    """
    limits = Limits(max_file_size, max_patch_size) if patch else None
    chosen = Options.parse(options, lock, on_drift, ignore, include, filename, limits, cls)
    attempt = Attempt(chosen, os.path.expanduser(run_dir), find_ranks(rank))
    attempt.begin()
    return cast("_Record | None", attempt.record())


@contextlib.contextmanager
def watch(
    run_dir: PathLike,
    outputs: Paths = (),
    *,
    lock: EnvironmentConfig | PathLike | None = None,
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
    chosen = Options.parse(options, lock, on_drift, ignore, include, filename, limits, cls, outputs=outputs)
    attempt = Attempt(chosen, os.path.expanduser(run_dir), find_ranks(rank))
    attempt.begin(watch=True)
    try:
        yield cast("_Record | None", attempt.record())
    except BaseException as error:
        attempt.end(ending_by(error))
        raise
    attempt.end(ending_by(None))

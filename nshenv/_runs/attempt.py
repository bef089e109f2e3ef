"""Recording this attempt, with each rank doing its own part."""

import contextlib
import itertools
import os
import time

from typing_extensions import TypeVar, Unpack

from .._compare.sources import Source
from .._git.patch import Limits
from .._model.options import CaptureOptions, require_known_options
from .._model.selection import Terms
from .._probes import launcher
from .._reproduce.record_patch import patch_or_warning
from .._sections.root import EnvironmentConfig
from .._storage.folders import DEFAULT_FILENAME
from .._system import environ
from .._system.errors import NshenvError
from .._system.files import PathLike
from ..cluster._gather import process_group
from .history import History
from .policy import INSTALLED, SAME_ON_EVERY_RANK, OnDrift, Policy

_Record = TypeVar("_Record", bound=EnvironmentConfig, default=EnvironmentConfig)


def _step_of(record: EnvironmentConfig) -> tuple[object, ...] | None:
    job, restarts = record.slurm, getattr(record.launcher, "restart_count", None)
    if job is None or job.step_id is None:
        return None
    return job.raw_job_id, job.restart_count, job.step_id, restarts


def _launch_time() -> float:
    """Return when this rank began, which for a wrapper script is before Python did."""
    import psutil

    began, rank = time.time(), environ.text("RANK")
    with contextlib.suppress(psutil.Error, OSError):
        began = (own := psutil.Process()).create_time()
        for parent in itertools.takewhile(
            lambda item: rank and item.environ().get("RANK") == rank, own.parents()
        ):
            began = parent.create_time()
    return began


def _is_this_attempt(saved: EnvironmentConfig, own: EnvironmentConfig) -> bool:
    """Return whether rank 0 saved a record within this SLURM step, or since this rank began."""
    step = _step_of(own)
    if step and step == _step_of(saved):
        return True
    return saved.captured_at is not None and saved.captured_at.timestamp() >= _launch_time()


def record_attempt(
    record: EnvironmentConfig, history: History, policy: Policy, limits: Limits | None, *, writes: bool
) -> None:
    """Judge an attempt, save it if this rank `writes`, and raise if it may not run."""
    if writes:
        refusal = policy.judge([record], history.accepted())
        history.add(record, patch_or_warning(record, limits) if limits else None, refusal)
    else:
        earlier = list(itertools.islice(history.accepted(), 2)) if policy.on_drift == "error" else []
        if earlier and _is_this_attempt(earlier[0], record):
            # Rank 0 has accepted the code, and may since have written files that count as code.
            refusal = policy.judge([record], earlier[1:], INSTALLED)
        else:
            refusal = policy.judge([record], earlier, SAME_ON_EVERY_RANK)
    if refusal:
        raise refusal


def _own_rank() -> int:
    distributed = process_group()
    if distributed:
        return int(distributed.get_rank())
    try:
        # Lightning's launcher and submitit's local one set no RANK. Only whether this is rank 0 matters.
        others = map(environ.integer, ("LOCAL_RANK", "NODE_RANK", "SUBMITIT_LOCAL_GLOBALRANK"))
        return launcher.rank() or next(filter(None, others), 0)
    except NshenvError:
        return 0


def record_run(
    run_dir: PathLike,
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
) -> _Record | None:
    """Record this attempt of a run, and check it against the attempt before and against `lock`.

    Call it on every rank or on rank 0 alone; it is no collective. Rank 0 writes and gets the record,
    and the others get None. It raises only for a broken lock, or for drift under `on_drift="error"`.

    Args:
        ignore: Kinds and path patterns that do not count as drift.
        max_file_size: The largest untracked file in the patch, in bytes.
        max_patch_size: The largest patch, in bytes.
        rank: This process's rank, if neither a process group nor a launcher tells it.
        include: Kinds and paths, such as `"inputs"`, whose drift is an error too and not only a warning.
        cls: The subclass that captures the record.
        options: Passed to `EnvironmentConfig.from_current_environment`, such as `model` or `seed`.
    """
    policy = Policy.of(lock, on_drift, ignore, include, cls)
    require_known_options(cls, options)
    run_dir = os.path.expanduser(run_dir)
    history = History(run_dir, filename)
    writes = (_own_rank() if rank is None else int(rank)) == 0
    if not writes and policy.gate is None and on_drift != "error":
        return None
    options.setdefault("base_dir", run_dir)
    record = cls.from_current_environment(**options)
    record_attempt(
        record, history, policy, Limits(max_file_size, max_patch_size) if patch else None, writes=writes
    )
    return record if writes else None

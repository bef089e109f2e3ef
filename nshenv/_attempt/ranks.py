"""Which rank this process is, and whether a saved record is of the attempt that it belongs to."""

import contextlib
import itertools
import time

from .._probes.schedulers import batch, launcher
from .._probes.torch import process_group
from .._sections.root import EnvironmentConfig
from .._system import environ
from .._system.errors import NshenvError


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


def is_this_attempt(saved: EnvironmentConfig, own: EnvironmentConfig) -> bool:
    """Return whether rank 0 saved a record within this SLURM step, or since this rank began."""
    step = _step_of(own)
    if step and step == _step_of(saved):
        return True
    return saved.captured_at is not None and saved.captured_at.timestamp() >= _launch_time()


def world_size() -> int:
    """Return the number of ranks, as a process group or a launcher tells it; else 1."""
    distributed, found = process_group(), launcher.detect()
    if distributed:
        return int(distributed.get_world_size())
    try:
        return (found.world_size() if found else None) or 1
    except NshenvError:
        return 1


def own_rank() -> int:
    """Return this process's rank, as a process group or a launcher tells it; else 0."""
    distributed = process_group()
    if distributed:
        return int(distributed.get_rank())
    try:
        # Lightning's launcher and submitit's local one set no RANK. Only whether this is rank 0 matters.
        others = map(launcher.number_in, ("LOCAL_RANK", "NODE_RANK", "SUBMITIT_LOCAL_GLOBALRANK"))
        is_beyond_first_host = batch.is_beyond_first_lsf_host() and launcher.rank() is None
        return launcher.rank() or next(filter(None, others), int(is_beyond_first_host))
    except NshenvError:
        return 0

"""The ranks of an attempt: which one this process is, and how a trainer's ranks stop together."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from .._model.document import Document, value_at
from .._model.types import parse_moment
from .._probes.schedulers import launcher
from .._system import environ
from .._system.errors import NshenvError
from .._watch.logs import Ranks

Decision = tuple[str | None, NshenvError | None]
"""The record as text for the checkpoints, and the error that stops every rank."""

_PAUSE_BEFORE_STOPPING = 0.5


@dataclass(frozen=True)
class Team:
    """A trainer's collectives. Every rank takes part in the same ones, whatever happens to it."""

    may_span_nodes: bool
    broadcast: Callable[[Decision], Decision]
    barrier: Callable[[], object]

    def agree_on(self, decision: Decision, ranks: Ranks) -> Decision:
        """Return rank 0's decision. If that is to stop, return only when it is safe to exit."""
        text, refusal = self.broadcast(decision)
        if refusal:
            self.barrier()
        if refusal and ranks.count > 1:
            # A process aborts if it exits while gloo's thread still holds a collective's tensors.
            # That thread may need the GIL to let go of them, and torch offers no way to wait for it.
            time.sleep(_PAUSE_BEFORE_STOPPING)
        return text, refusal


def find_ranks(rank: int | None = None) -> Ranks:
    """Return this process's place: as given, else as a process group or a launcher tells it, else rank 0 of 1."""
    own = launcher.own_rank() if rank is None else int(rank)
    return Ranks(own, max(launcher.world_size(), own + 1))


def _step_of(document: Document) -> tuple[object, ...] | None:
    job = document.get("slurm") or {}
    if job.get("step_id") is None:
        return None
    restarts = value_at(document, "launcher", "restart_count")
    return job.get("raw_job_id"), job.get("restart_count"), job["step_id"], restarts


def _launch_time() -> float:
    """Return when this rank began, which for a wrapper script is before Python did."""
    import psutil

    began = time.time()
    rank = environ.text("RANK")
    with contextlib.suppress(psutil.Error, OSError):
        own = psutil.Process()
        began = own.create_time()
        for parent in own.parents():
            if not rank or parent.environ().get("RANK") != rank:
                break
            began = parent.create_time()
    return began


def is_same_attempt(saved: Document, own: Document) -> bool:
    """Return whether rank 0 saved a record within this SLURM step, or since this rank began."""
    step = _step_of(own)
    if step and step == _step_of(saved):
        return True
    captured_at = saved.get("captured_at")
    return captured_at is not None and parse_moment(captured_at).timestamp() >= _launch_time()

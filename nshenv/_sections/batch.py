"""LSF's and PBS's views of the job, which have the same fields."""

from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, ReadBy, ReadFrom
from .._probes import batch, launcher
from .._system import environ
from . import checks
from .base import Section


class _BatchJob(Section):
    hostname: Annotated[str | None, Kind.CONTEXT, ReadBy(environ.hostname)] = None
    """Name of this host."""

    hostnames: Annotated[list[str] | None, Kind.CONTEXT, ReadFrom(lambda job: job.hosts())] = None
    """The job's worker hosts, in order, each once."""

    job_id: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda job: job.job_id)] = None
    """The job's id. The elements of an LSF array share it."""

    array_job_id: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda job: job.array_job_id())] = None
    """Id of the array."""

    array_task_id: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda job: job.array_task_id)] = None
    """Index within the array."""

    num_tasks: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadFrom(lambda job: job.slot_count())
    ] = None
    """Number of slots, which need not be the number of processes."""

    num_nodes: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadFrom(lambda job: job.node_count())
    ] = None
    """Number of worker hosts."""

    node: Annotated[str | int | None, Kind.CONTEXT, ReadFrom(lambda job: job.node_index())] = None
    """This host's index in `hostnames`, as text."""

    global_rank: Annotated[int | None, Kind.CONTEXT, ReadBy(launcher.rank)] = None
    """This process's rank, from the launcher."""

    local_rank: Annotated[int | None, Kind.CONTEXT, ReadBy(launcher.local_rank)] = None
    """This process's rank on its host, from the launcher."""

    job_name: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda job: job.name())] = None
    """Name of the job, with credentials masked."""

    queue: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda job: job.queue)] = None
    """The queue that it runs in."""

    restarted: Annotated[bool | None, Kind.CONTEXT, ReadFrom(lambda job: job.was_restarted())] = None
    """True if the scheduler says that the job was restarted; null when unknown, as always under PBS."""

    @property
    def is_requeued(self) -> bool | None:
        """Whether this is a later attempt; None when unknown."""
        return self.restarted


class EnvironmentLSFInformationConfig(_BatchJob):
    """The LSF job. For the processes that really run, see `launcher`."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None outside an LSF job."""
        return cls._read(batch.lsf_job)


class EnvironmentPBSInformationConfig(_BatchJob):
    """The OpenPBS, PBS Professional or Torque job. For the processes that really run, see `launcher`."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None outside a PBS job, and under SLURM, which can set PBS's variables."""
        return cls._read(batch.pbs_job)

"""LSF's and PBS's views of the job, which have the same fields."""

import re
import socket
from collections.abc import Callable
from typing import Annotated, Any

from typing_extensions import Self

from .._model.capture import shared
from .._model.markers import Kind
from .._model.section import Section
from .._probes.job_hosts import index_of_this_host, lsf_hosts, pbs_hosts, pbs_slots
from .._system.environ import integer, text
from .._system.redaction import redact
from . import launcher, slurm


class _BatchJob(Section):
    hostname: Annotated[str | None, Kind.CONTEXT] = None
    """Name of this host."""

    hostnames: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The job's worker hosts, in order, each once."""

    job_id: Annotated[str | None, Kind.CONTEXT] = None
    """The job's id. The elements of an LSF array share it."""

    array_job_id: Annotated[str | None, Kind.CONTEXT] = None
    """Id of the array."""

    array_task_id: Annotated[str | None, Kind.CONTEXT] = None
    """Index within the array."""

    num_tasks: Annotated[int | None, Kind.CONTEXT] = None
    """Number of slots, which need not be the number of processes."""

    num_nodes: Annotated[int | None, Kind.CONTEXT] = None
    """Number of worker hosts."""

    node: Annotated[str | int | None, Kind.CONTEXT] = None
    """This host's index in `hostnames`, as text."""

    global_rank: Annotated[int | None, Kind.CONTEXT] = None
    """This process's rank, from the launcher."""

    local_rank: Annotated[int | None, Kind.CONTEXT] = None
    """This process's rank on its host, from the launcher."""

    job_name: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the job, with credentials masked."""

    queue: Annotated[str | None, Kind.CONTEXT] = None
    """The queue that it runs in."""

    restarted: Annotated[bool | None, Kind.CONTEXT] = None
    """True if the scheduler says that the job was restarted; null when unknown, as always under PBS."""

    @property
    def is_requeued(self) -> bool | None:
        """Whether this is a later attempt; None when unknown."""
        return self.restarted

    @classmethod
    def _collect_job(
        cls, hosts: Callable[[], list[str] | None], name: str, **readers: Callable[[], Any]
    ) -> Self:
        return cls._collect(
            hostname=socket.gethostname,
            hostnames=lambda: shared(hosts),
            num_nodes=lambda: len(shared(hosts) or ()) or integer("PBS_NUM_NODES"),
            node=lambda: index_of_this_host(shared(hosts)),
            global_rank=launcher.rank,
            local_rank=launcher.local_rank,
            job_name=lambda: (job_name := text(name)) and redact(job_name),
            **readers,
        )


class EnvironmentLSFInformationConfig(_BatchJob):
    """The LSF job. For the processes that really run, see `launcher`."""

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None outside an LSF job."""
        if not (job_id := text("LSB_JOBID")):
            return None
        index = None if text("LSB_JOBINDEX") == "0" else text("LSB_JOBINDEX")
        return cls._collect_job(
            lsf_hosts,
            "LSB_JOBNAME",
            job_id=lambda: job_id,
            array_job_id=lambda: index and job_id,
            array_task_id=lambda: index,
            num_tasks=lambda: integer("LSB_DJOB_NUMPROC"),
            queue=lambda: text("LSB_QUEUE"),
            restarted=lambda: text("LSB_RESTART") == "Y" or None,
        )


class EnvironmentPBSInformationConfig(_BatchJob):
    """The OpenPBS, PBS Professional or Torque job. For the processes that really run, see `launcher`."""

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None outside a PBS job, and under SLURM, which can set PBS's variables."""
        if slurm.raw_job_id() or not (job_id := text("PBS_JOBID")):
            return None
        index = text("PBS_ARRAY_INDEX", "PBS_ARRAYID")
        return cls._collect_job(
            pbs_hosts,
            "PBS_JOBNAME",
            job_id=lambda: job_id,
            array_job_id=lambda: index and (text("PBS_ARRAY_ID") or re.sub(r"\[[0-9]+\]", "[]", job_id)),
            array_task_id=lambda: index,
            num_tasks=lambda: integer("PBS_NP") or len(pbs_slots()) or None,
            queue=lambda: text("PBS_QUEUE"),
        )

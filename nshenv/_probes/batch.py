"""LSF's and PBS's variables, behind one set of questions."""

import abc
import re

from .._model.capture import shared
from .._secrets.redaction import redact
from .._system.environ import integer, text
from . import job_hosts, slurm


class BatchJob(abc.ABC):
    """A job of either scheduler."""

    def __init__(self, job_id: str, *, index: str | None, name: str | None, queue: str | None) -> None:
        self.job_id = job_id
        self.array_task_id = index
        self.queue = queue
        self._name = name

    @abc.abstractmethod
    def hosts(self) -> list[str] | None:
        """Return the worker hosts in order, each once."""

    @abc.abstractmethod
    def array_job_id(self) -> str | None:
        """Return the id of the array that the job belongs to, if any."""

    @abc.abstractmethod
    def slot_count(self) -> int | None:
        """Return the number of slots, which need not be the number of processes."""

    @abc.abstractmethod
    def was_restarted(self) -> bool | None:
        """Return True if the scheduler says so. Neither ever says that a job was not."""

    def name(self) -> str | None:
        """Return the job's name without credentials. LSF names a job after its command."""
        return None if self._name is None else redact(self._name)

    def node_count(self) -> int | None:
        """Return the number of worker hosts. Torque tells it even where the node file is missing."""
        return len(self.hosts() or ()) or integer("PBS_NUM_NODES")

    def node_index(self) -> str | None:
        """Return this host's place among the workers."""
        return job_hosts.index_of_this_host(self.hosts())


class _LSFJob(BatchJob):
    def hosts(self) -> list[str] | None:
        return shared(job_hosts.lsf_hosts)

    def array_job_id(self) -> str | None:
        return self.job_id if self.array_task_id else None

    def slot_count(self) -> int | None:
        return integer("LSB_DJOB_NUMPROC")

    def was_restarted(self) -> bool | None:
        return True if text("LSB_RESTART") == "Y" else None


class _PBSJob(BatchJob):
    def hosts(self) -> list[str] | None:
        return shared(job_hosts.pbs_hosts)

    def array_job_id(self) -> str | None:
        if not self.array_task_id:
            return None
        return text("PBS_ARRAY_ID") or re.sub(r"\[[0-9]+\]", "[]", self.job_id)

    def slot_count(self) -> int | None:
        return integer("PBS_NP") or len(job_hosts.pbs_slots()) or None

    def was_restarted(self) -> bool | None:
        return None


def lsf_job() -> BatchJob | None:
    """Return the LSF job, or None outside one."""
    job_id = text("LSB_JOBID")
    if not job_id:
        return None
    index = None if text("LSB_JOBINDEX") == "0" else text("LSB_JOBINDEX")
    return _LSFJob(job_id, index=index, name=text("LSB_JOBNAME"), queue=text("LSB_QUEUE"))


def pbs_job() -> BatchJob | None:
    """Return the PBS job; None outside one, and under SLURM, which can set PBS's variables."""
    job_id = text("PBS_JOBID")
    if not job_id or slurm.raw_job_id():
        return None
    index = text("PBS_ARRAY_INDEX", "PBS_ARRAYID")
    return _PBSJob(job_id, index=index, name=text("PBS_JOBNAME"), queue=text("PBS_QUEUE"))

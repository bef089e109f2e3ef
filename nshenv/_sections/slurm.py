"""SLURM's view of the job."""

import re
import socket
from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind
from .._model.section import Section
from .._system.environ import integer, text
from .._system.hostlist import expand_counts, expand_hosts
from .._system.redaction import redact

# Ids from here up, which newer versions print as negative, name the batch, extern and interactive steps.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class EnvironmentSLURMInformationConfig(Section):
    """The SLURM job. For the processes that really run, see `launcher`."""

    hostname: Annotated[str | None, Kind.CONTEXT] = None
    """This node's name in SLURM's spelling; outside a node, the host's name."""

    hostnames: Annotated[list[str] | None, Kind.CONTEXT] = None
    """The job's nodes, in order."""

    job_id: Annotated[str | None, Kind.CONTEXT] = None
    """The job's id as `squeue` shows it: `4_7` in an array."""

    raw_job_id: Annotated[str | None, Kind.CONTEXT] = None
    """`SLURM_JOB_ID`, which differs between the elements of an array."""

    array_job_id: Annotated[str | None, Kind.CONTEXT] = None
    """Id of the array."""

    array_task_id: Annotated[str | None, Kind.CONTEXT] = None
    """Index within the array."""

    num_tasks: Annotated[int | None, Kind.CONTEXT] = None
    """`SLURM_NTASKS`; null unless a number of tasks was asked for."""

    num_nodes: Annotated[int | None, Kind.CONTEXT] = None
    """Number of nodes of the job, of which a step may use fewer."""

    node: Annotated[str | int | None, Kind.CONTEXT] = None
    """This node's index, `SLURM_NODEID`, as text."""

    global_rank: Annotated[int | None, Kind.CONTEXT] = None
    """This task's index, `SLURM_PROCID`."""

    local_rank: Annotated[int | None, Kind.CONTEXT] = None
    """This task's index on its node."""

    job_name: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the job, with credentials masked."""

    partition: Annotated[str | None, Kind.CONTEXT] = None
    """The partition that it runs in."""

    cluster_name: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the cluster."""

    submit_dir: Annotated[Path | None, Kind.CONTEXT] = None
    """The folder that it was submitted from."""

    step_id: Annotated[int | None, Kind.CONTEXT] = None
    """Number of the `srun` step; null in a batch script or an `salloc` shell."""

    tasks_per_node: Annotated[list[int] | None, Kind.CONTEXT] = None
    """Number of tasks on each node, of the step if there is one."""

    cpus_per_task: Annotated[int | None, Kind.CONTEXT] = None
    """Number of processors per task, if asked for."""

    memory_per_node: Annotated[int | None, Kind.CONTEXT] = None
    """Memory allotted on this node, in bytes, if asked for."""

    gpus_per_node: Annotated[int | None, Kind.CONTEXT] = None
    """Number of GPUs allotted on this node."""

    restart_count: Annotated[int | None, Kind.CONTEXT] = None
    """Number of times that the job was requeued."""

    @property
    def is_requeued(self) -> bool | None:
        """Whether this is a later attempt; None in a record that does not say."""
        return None if self.restart_count is None else self.restart_count > 0

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None outside a SLURM job."""
        if not raw_job_id():
            return None
        return cls._collect(
            hostname=node_name,
            hostnames=job_hosts,
            job_id=_job_id,
            raw_job_id=raw_job_id,
            array_job_id=lambda: text("SLURM_ARRAY_JOB_ID"),
            array_task_id=lambda: text("SLURM_ARRAY_TASK_ID"),
            num_tasks=lambda: integer("SLURM_NTASKS"),
            num_nodes=lambda: integer("SLURM_JOB_NUM_NODES") or len(job_hosts() or ()) or None,
            node=lambda: text("SLURM_NODEID"),
            global_rank=lambda: integer("SLURM_PROCID"),
            local_rank=lambda: integer("SLURM_LOCALID"),
            job_name=lambda: (name := text("SLURM_JOB_NAME")) and redact(name),
            partition=lambda: text("SLURM_JOB_PARTITION"),
            cluster_name=lambda: text("SLURM_CLUSTER_NAME"),
            submit_dir=lambda: text("SLURM_SUBMIT_DIR"),
            step_id=step_id,
            tasks_per_node=tasks_per_node,
            cpus_per_task=lambda: integer("SLURM_CPUS_PER_TASK"),
            memory_per_node=_memory_per_node,
            gpus_per_node=_gpus_per_node,
            restart_count=lambda: integer("SLURM_RESTART_COUNT") or 0,
        )


def raw_job_id() -> str | None:
    return text("SLURM_JOB_ID", "SLURM_JOBID")


def node_name() -> str:
    """This node as the scheduler knows it, which tells apart several nodes on one host."""
    return text("SLURMD_NODENAME") or socket.gethostname()


def _job_id() -> str | None:
    array, index = text("SLURM_ARRAY_JOB_ID"), text("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else raw_job_id()


def job_hosts() -> list[str] | None:
    hosts = text("SLURM_JOB_NODELIST", "SLURM_NODELIST")
    return expand_hosts(hosts) if hosts else None


def step_id() -> int | None:
    """A batch script has a rank and perhaps a task count, yet is one process and no step."""
    number = text("SLURM_STEP_ID", "SLURM_STEPID") or ""
    is_step = text("SLURM_STEP_NUM_TASKS") and re.fullmatch(r"[0-9]{1,10}", number)
    return int(number) if is_step and int(number) < _FIRST_SPECIAL_STEP else None


def step_hosts() -> list[str] | None:
    hosts = step_id() is not None and text("SLURM_STEP_NODELIST")
    return expand_hosts(hosts) if hosts else job_hosts()


def tasks_per_node() -> list[int] | None:
    counts = (step_id() is not None and text("SLURM_STEP_TASKS_PER_NODE")) or text("SLURM_TASKS_PER_NODE")
    return expand_counts(counts) if counts else None


def tasks_on_this_node() -> int | None:
    hosts, counts = step_hosts() or [], tasks_per_node() or []
    index = hosts.index(node_name()) if node_name() in hosts else integer("SLURM_NODEID")
    return counts[index] if index is not None and 0 <= index < len(counts) else None


def _memory_per_node() -> int | None:
    per_cpu = (integer("SLURM_MEM_PER_CPU") or 0) * (integer("SLURM_CPUS_ON_NODE") or 0)
    return (integer("SLURM_MEM_PER_NODE") or per_cpu) << 20 or None


def _gpus_per_node() -> int | None:
    if (count := integer("SLURM_GPUS_ON_NODE")) is not None:
        return count
    # A request may name types: `a100:2,v100:1`.
    counts = re.findall(r"(?:^|[:,])([0-9]+)(?=,|$)", text("SLURM_GPUS_PER_NODE") or "")
    return sum(map(int, counts)) if counts else None

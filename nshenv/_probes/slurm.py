"""SLURM's variables, as plain values."""

import re
import socket

from .._secrets.redaction import redact
from .._system.environ import integer, text
from .._system.hostlist import expand_counts, expand_hosts

# Ids from here up, which newer versions print as negative, name the batch, extern and interactive steps.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def raw_job_id() -> str | None:
    """Return `SLURM_JOB_ID`, which is what shows that this is a job; None outside one."""
    return text("SLURM_JOB_ID", "SLURM_JOBID")


def job_id() -> str | None:
    """Return the job's id as `squeue` shows it."""
    array, index = text("SLURM_ARRAY_JOB_ID"), text("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else raw_job_id()


def job_name() -> str | None:
    """Return the job's name without credentials. `sbatch --wrap` may name a job after its command."""
    name = text("SLURM_JOB_NAME")
    return None if name is None else redact(name)


def node_name() -> str:
    """Return this node's name as the scheduler knows it, which tells apart several nodes on one host."""
    return text("SLURMD_NODENAME") or socket.gethostname()


def job_hosts() -> list[str] | None:
    """Return the job's nodes in order; None if SLURM lists none."""
    hosts = text("SLURM_JOB_NODELIST", "SLURM_NODELIST")
    return expand_hosts(hosts) if hosts else None


def recorded_hosts() -> list[str] | None:
    """Return the job's nodes. With no list, a job that does not claim several has just this one."""
    hosts = job_hosts()
    if hosts:
        return hosts
    return None if _is_known_to_span_nodes() else [node_name()]


def _is_known_to_span_nodes() -> bool:
    return (integer("SLURM_JOB_NUM_NODES", "SLURM_NNODES") or 1) > 1


def node_count() -> int | None:
    """Return the number of nodes of the whole job."""
    return integer("SLURM_JOB_NUM_NODES") or len(recorded_hosts() or ()) or integer("SLURM_NNODES")


def step_id() -> int | None:
    """Return the number of the `srun` step, or None outside one.

    A batch script has a rank and perhaps a task count, yet is one process and no step.
    """
    number = text("SLURM_STEP_ID", "SLURM_STEPID") or ""
    if not text("SLURM_STEP_NUM_TASKS") or not re.fullmatch(r"[0-9]{1,10}", number):
        return None
    return int(number) if int(number) < _FIRST_SPECIAL_STEP else None


def _step_variable(name: str) -> str | None:
    return None if step_id() is None else text(name)


def step_hosts() -> list[str] | None:
    """Return the nodes of the step, which may be fewer than the job's; outside a step, the job's."""
    hosts = _step_variable("SLURM_STEP_NODELIST")
    return expand_hosts(hosts) if hosts else job_hosts()


def tasks_per_node() -> list[int] | None:
    """Return the number of tasks on each node of the step, or outside one of the job."""
    counts = _step_variable("SLURM_STEP_TASKS_PER_NODE") or text("SLURM_TASKS_PER_NODE")
    if counts:
        return expand_counts(counts)
    asked_for = integer("SLURM_NTASKS_PER_NODE")
    if asked_for is None:
        return None
    nodes = node_count() or 1
    # The option is only a ceiling when a number of tasks was asked for too.
    is_exact = integer("SLURM_NTASKS") in (None, asked_for * nodes)
    return expand_counts(f"{asked_for}(x{nodes})") if is_exact else None


def tasks_on_this_node() -> int | None:
    """Return this node's entry in `tasks_per_node`."""
    hosts, counts = step_hosts() or [], tasks_per_node() or []
    index = hosts.index(node_name()) if node_name() in hosts else integer("SLURM_NODEID")
    return counts[index] if index is not None and 0 <= index < len(counts) else None


def memory_per_node() -> int | None:
    """Return the memory allotted on this node in bytes, whether it was asked for by node or by processor."""
    by_processor = (integer("SLURM_MEM_PER_CPU") or 0) * (integer("SLURM_CPUS_ON_NODE") or 0)
    mebibytes = integer("SLURM_MEM_PER_NODE") or by_processor
    return mebibytes << 20 if mebibytes else None


def gpus_per_node() -> int | None:
    """Return the number of GPUs allotted on this node, or failing that the number asked for."""
    allotted = integer("SLURM_GPUS_ON_NODE")
    if allotted is not None:
        return allotted
    # A request may name types: `a100:2,v100:1`.
    counts = re.findall(r"(?:^|[:,])([0-9]+)(?=,|$)", text("SLURM_GPUS_PER_NODE") or "")
    return sum(map(int, counts)) if counts else None

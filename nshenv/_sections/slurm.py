"""SLURM's view of the job."""

from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, ReadBy
from .._probes import slurm
from .._system.environ import integer, text
from . import checks
from .base import Section


class EnvironmentSLURMInformationConfig(Section):
    """The SLURM job. For the processes that really run, see `launcher`."""

    hostname: Annotated[str | None, Kind.CONTEXT, ReadBy(slurm.node_name)] = None
    """This node's name in SLURM's spelling; outside a node, the host's name."""

    hostnames: Annotated[list[str] | None, Kind.CONTEXT, ReadBy(slurm.recorded_hosts)] = None
    """The job's nodes, in order."""

    job_id: Annotated[str | None, Kind.CONTEXT, ReadBy(slurm.job_id)] = None
    """The job's id as `squeue` shows it: `4_7` in an array."""

    raw_job_id: Annotated[str | None, Kind.CONTEXT, ReadBy(slurm.raw_job_id)] = None
    """`SLURM_JOB_ID`, which differs between the elements of an array."""

    array_job_id: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: text("SLURM_ARRAY_JOB_ID"))] = None
    """Id of the array."""

    array_task_id: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: text("SLURM_ARRAY_TASK_ID"))] = None
    """Index within the array."""

    num_tasks: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadBy(lambda: integer("SLURM_NTASKS"))
    ] = None
    """`SLURM_NTASKS`; null unless a number of tasks was asked for."""

    num_nodes: Annotated[int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadBy(slurm.node_count)] = None
    """Number of nodes of the job, of which a step may use fewer."""

    node: Annotated[str | int | None, Kind.CONTEXT, ReadBy(lambda: text("SLURM_NODEID"))] = None
    """This node's index, `SLURM_NODEID`, as text."""

    global_rank: Annotated[
        int | None, Kind.CONTEXT, checks.rank_among("num_tasks"), ReadBy(lambda: integer("SLURM_PROCID"))
    ] = None
    """This task's index, `SLURM_PROCID`."""

    local_rank: Annotated[int | None, Kind.CONTEXT, ReadBy(lambda: integer("SLURM_LOCALID"))] = None
    """This task's index on its node."""

    job_name: Annotated[str | None, Kind.CONTEXT, ReadBy(slurm.job_name)] = None
    """Name of the job, with credentials masked."""

    partition: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: text("SLURM_JOB_PARTITION"))] = None
    """The partition that it runs in."""

    cluster_name: Annotated[str | None, Kind.CONTEXT, ReadBy(lambda: text("SLURM_CLUSTER_NAME"))] = None
    """Name of the cluster."""

    submit_dir: Annotated[Path | None, Kind.CONTEXT, ReadBy(lambda: text("SLURM_SUBMIT_DIR"))] = None
    """The folder that it was submitted from."""

    step_id: Annotated[int | None, Kind.CONTEXT, ReadBy(slurm.step_id)] = None
    """Number of the `srun` step; null in a batch script or an `salloc` shell."""

    tasks_per_node: Annotated[list[int] | None, Kind.CONTEXT, ReadBy(slurm.tasks_per_node)] = None
    """Number of tasks on each node, of the step if there is one."""

    cpus_per_task: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadBy(lambda: integer("SLURM_CPUS_PER_TASK"))
    ] = None
    """Number of processors per task, if asked for."""

    memory_per_node: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadBy(slurm.memory_per_node)
    ] = None
    """Memory allotted on this node, in bytes, if asked for."""

    gpus_per_node: Annotated[int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadBy(slurm.gpus_per_node)] = (
        None
    )
    """Number of GPUs allotted on this node."""

    restart_count: Annotated[
        int | None, Kind.CONTEXT, ReadBy(lambda: integer("SLURM_RESTART_COUNT") or 0)
    ] = None
    """Number of times that the job was requeued."""

    @property
    def is_requeued(self) -> bool | None:
        """Whether this is a later attempt; None in a record that does not say."""
        return None if self.restart_count is None else self.restart_count > 0

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None outside a SLURM job."""
        return cls._read(slurm.raw_job_id)

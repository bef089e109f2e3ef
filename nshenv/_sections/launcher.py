"""The program that started this process as one of several."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind
from .._model.section import Section
from .._probes.job_hosts import lsf_hosts, pbs_hosts
from .._system.environ import integer, text
from .._system.redaction import redact
from . import slurm


class EnvironmentLauncherConfig(Section):
    """The processes that really run, as their launcher numbers them."""

    name: Annotated[str | None, Kind.CONTEXT] = None
    """`torchrun`, `jsrun`, `openmpi`, `pals`, `hydra`, `srun`, `blaunch`, or `env` for ranks set by hand."""

    rank: Annotated[int | None, Kind.CONTEXT] = None
    """Index of this process, from 0."""

    world_size: Annotated[int | None, Kind.CONTEXT] = None
    """Number of processes; null if the launcher does not say."""

    local_rank: Annotated[int | None, Kind.CONTEXT] = None
    """Index of this process on its node, from 0."""

    local_world_size: Annotated[int | None, Kind.CONTEXT] = None
    """Number of processes on this node."""

    master_addr: Annotated[str | None, Kind.CONTEXT] = None
    """`MASTER_ADDR` if it is set, else the first host of the step or job."""

    restart_count: Annotated[int | None, Kind.CONTEXT] = None
    """Number of times that torchrun has restarted the workers."""

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None for a lone process."""
        if not (launcher := detect()):
            return None
        return cls._collect(
            name=lambda: launcher.name,
            rank=launcher.rank,
            world_size=launcher.world_size,
            local_rank=launcher.local_rank,
            local_world_size=launcher.local_world_size,
            master_addr=lambda: (address := master_addr()) and redact(address),
            restart_count=lambda: (
                integer("TORCHELASTIC_RESTART_COUNT") if launcher.name == "torchrun" else None
            ),
        )


Number = Callable[[], int | None]


@dataclass(frozen=True)
class Launcher:
    name: str
    is_present: Callable[[], object]
    rank: Number
    world_size: Number
    local_rank: Number
    local_world_size: Number


def _numbers(*variables: str) -> list[Number]:
    return [lambda name=name: integer(name) for name in variables]  # type: ignore[misc]


def _prefixed(name: str, prefix: str) -> Launcher:
    variables = [f"{prefix}_{ending}" for ending in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    return Launcher(name, lambda: text(variables[0]), *_numbers(*variables))


_TORCH = _numbers("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

# The first that is present wins: an inner launcher inherits the variables of the one that started it.
_LAUNCHERS = (
    Launcher("torchrun", lambda: text("TORCHELASTIC_RUN_ID"), *_TORCH),
    _prefixed("jsrun", "JSM_NAMESPACE"),
    _prefixed("openmpi", "OMPI_COMM_WORLD"),
    Launcher(
        "pals",
        lambda: text("PALS_RANKID"),
        *_numbers("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    ),
    Launcher(
        "hydra",
        lambda: text("MPI_LOCALRANKID"),
        *_numbers("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ),
    Launcher(
        "srun",
        lambda: slurm.step_id() is not None,
        lambda: integer("SLURM_PROCID"),
        lambda: integer("SLURM_STEP_NUM_TASKS"),
        lambda: integer("SLURM_LOCALID"),
        slurm.tasks_on_this_node,
    ),
    Launcher(
        "blaunch",
        lambda: text("LSF_PM_TASKID"),
        lambda: (integer("LSF_PM_TASKID") or 1) - 1,
        lambda: None,
        lambda: None,
        lambda: None,
    ),
    Launcher("env", lambda: text("RANK") and text("WORLD_SIZE"), *_TORCH),
)


def detect() -> Launcher | None:
    return next((launcher for launcher in _LAUNCHERS if launcher.is_present()), None)


def rank() -> int | None:
    return launcher.rank() if (launcher := detect()) else None


def local_rank() -> int | None:
    return launcher.local_rank() if (launcher := detect()) else None


def hosts() -> list[str] | None:
    """Where the processes may run, rank 0's host first."""
    if slurm.raw_job_id():
        launcher = detect()
        # mpirun starts its own daemons as a step, which need not include rank 0's node.
        return slurm.job_hosts() if launcher and launcher.name in ("openmpi", "hydra") else slurm.step_hosts()
    return lsf_hosts() if text("LSB_JOBID") else pbs_hosts()


def master_addr() -> str | None:
    return text("MASTER_ADDR") or next(iter(hosts() or ()), None)

"""Which launcher started this process, and how it numbers its processes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from .._system.environ import integer, text
from .._system.redaction import redact
from . import slurm
from .job_hosts import lsf_hosts, pbs_hosts

Number = Callable[[], int | None]


@dataclass(frozen=True)
class Launcher:
    """How to recognise one launcher, and where it puts each number."""

    name: str
    is_present: Callable[[], object]
    rank: Number
    world_size: Number
    local_rank: Number
    local_world_size: Number


def _numbers(*variables: str) -> list[Number]:
    """Return a reader for each variable."""
    return [functools.partial(integer, name) for name in variables]


def _prefixed(name: str, prefix: str) -> Launcher:
    """Describe a launcher whose four variables differ only in their endings."""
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
    """Return the launcher that started this process; None for a lone process."""
    return next((launcher for launcher in _LAUNCHERS if launcher.is_present()), None)


def rank() -> int | None:
    """Return this process's index among all; None for a lone process."""
    launcher = detect()
    return launcher.rank() if launcher else None


def local_rank() -> int | None:
    """Return this process's index on its node; None for a lone process."""
    launcher = detect()
    return launcher.local_rank() if launcher else None


def restart_count(launcher: Launcher) -> int | None:
    """Return how often the workers were restarted, which only torchrun tells."""
    return integer("TORCHELASTIC_RESTART_COUNT") if launcher.name == "torchrun" else None


def hosts() -> list[str] | None:
    """Return the hosts where the processes may run, rank 0's first."""
    if slurm.raw_job_id():
        launcher = detect()
        # mpirun starts its own daemons as a step, which need not include rank 0's node.
        return slurm.job_hosts() if launcher and launcher.name in ("openmpi", "hydra") else slurm.step_hosts()
    return lsf_hosts() if text("LSB_JOBID") else pbs_hosts()


def master_addr() -> str | None:
    """Return `MASTER_ADDR`, or failing that rank 0's host."""
    return text("MASTER_ADDR") or next(iter(hosts() or ()), None)


def redacted_master_addr() -> str | None:
    """Return `master_addr` as it may be recorded."""
    address = master_addr()
    return None if address is None else redact(address)

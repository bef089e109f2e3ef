"""Which launcher started this process, and how it numbers its processes."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._secrets.redaction import redact
from .._system.environ import integer, text
from .._system.errors import NshenvError
from . import batch, slurm

_Number = Callable[[], int | None]


def is_set(variable: str) -> bool:
    """Return whether a variable has a value. LOCAL_RANK=-1 has none: it is Hugging Face's "not distributed"."""
    value = text(variable)
    return value is not None and (variable, value) != ("LOCAL_RANK", "-1")


def number_in(*variables: str) -> int | None:
    """Return the rank or size in the first of some variables that has a value."""
    return integer(*filter(is_set, variables))


def _reading(*variables: str) -> _Number:
    return lambda: number_in(*variables)


class Launcher(NamedTuple):
    """How to recognise one launcher, and where it puts each number. It need not tell them all."""

    name: str
    is_present: Callable[[], object]
    rank: _Number
    world_size: _Number = _reading()
    local_rank: _Number = _reading()
    local_world_size: _Number = _reading()
    is_on_one_node: Callable[[], object] = lambda: False


def _known_by_rank(name: str, *variables: str) -> Launcher:
    """Describe a launcher by the variables of its numbers, of which the first shows that it is there."""
    return Launcher(name, lambda: text(variables[0]), *map(_reading, variables))


def _prefixed(name: str, prefix: str) -> Launcher:
    return _known_by_rank(name, *(prefix + end for end in ("_RANK", "_SIZE", "_LOCAL_RANK", "_LOCAL_SIZE")))


def _is_in_step() -> bool:
    """Return whether srun numbers the processes. A step of one task may hold a launcher, which then does."""
    if slurm.step_id() is None:
        return False
    has_more_ranks = any(text(name) not in (None, "1") for name in ("PMI_SIZE", "HOROVOD_SIZE"))
    has_more_ranks = has_more_ranks or (text("RANK") is not None and text("WORLD_SIZE") not in (None, "1"))
    has_other_server = text("PMI_ID") or not (text("PMIX_NAMESPACE") or "slurm").startswith("slurm")
    return text("SLURM_STEP_NUM_TASKS") != "1" or not (has_more_ranks or has_other_server)


def _is_numbered_by_hand() -> bool:
    """Return whether RANK and WORLD_SIZE count. A world of one among another launcher's ranks is a stale preset."""
    if not (text("RANK") and text("WORLD_SIZE")):
        return False
    if text("WORLD_SIZE") != "1":
        return True
    for prefix in ("HOROVOD", "MV2_COMM_WORLD", "PMI"):
        if text(f"{prefix}_RANK") and text(f"{prefix}_SIZE") not in (None, "1"):
            return False
    ranks = ("HOROVOD_RANK", "MV2_COMM_WORLD_RANK", *_PMI_RANKS, "PMIX_RANK", *_OTHER_RANKS)
    return all(text(name) in (None, "0") for name in ranks)


def _is_on_one_node_under_pmi() -> bool:
    """MPICH's gforker, which alone sets MPI_APPNUM beside a descriptor, only forks. Flux counts its nodes."""
    is_forked = text("MPI_APPNUM") and text("PMI_FD", "MPIEXEC_USE_PORT")
    return bool(is_forked) or text("FLUX_JOB_NNODES") == "1"


def _blaunch_rank() -> int:
    return (integer("LSF_PM_TASKID") or 1) - 1


def _blaunch_local_rank() -> int | None:
    ranks = batch.lsf_ranks_here()
    return ranks.index(_blaunch_rank()) if _blaunch_rank() in ranks else None


def _is_beyond_first_lsf_host() -> bool:
    """Return whether some launcher must have started this process: a job's script runs on the first host."""
    ranks = batch.lsf_ranks_here()
    return bool(ranks) and 0 not in ranks and not text("CSM_ALLOCATION_ID")


def _only_lsf_rank_here() -> int | None:
    ranks = batch.lsf_ranks_here()
    return ranks[0] if len(ranks) == 1 else None


_TORCH = [_reading(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
# With a port in place of a descriptor, PMI gives an id and keeps the size to itself.
_PMI_RANKS = ("PMI_RANK", "PMI_ID")
# These show that the process is one of several, and do not tell enough to number it.
_OTHER_RANKS = ("ALPS_APP_PE", "MP_CHILD", "MPIRUN_RANK", "FLUX_TASK_RANK")

# The first that is present wins: an inner launcher inherits the variables of the one that started it.
_LAUNCHERS = (
    Launcher("torchrun", lambda: text("TORCHELASTIC_RUN_ID"), *_TORCH),
    Launcher(
        "deepspeed",
        lambda: all(map(text, ("CROSS_RANK", "LOCAL_SIZE", "RANK", "WORLD_SIZE"))),
        *map(_reading, ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ),
    _prefixed("jsrun", "JSM_NAMESPACE"),
    _prefixed("openmpi", "OMPI_COMM_WORLD"),
    _known_by_rank("pals", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    Launcher(
        "hydra",
        lambda: text("MPI_LOCALRANKID"),
        _reading(*_PMI_RANKS),
        *map(_reading, ("PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")),
    ),
    Launcher(
        "srun",
        _is_in_step,
        _reading("SLURM_PROCID"),
        _reading("SLURM_STEP_NUM_TASKS"),
        _reading("SLURM_LOCALID"),
        slurm.tasks_on_this_node,
    ),
    Launcher("blaunch", lambda: text("LSF_PM_TASKID"), _blaunch_rank, local_rank=_blaunch_local_rank),
    Launcher("env", _is_numbered_by_hand, *_TORCH),
    _prefixed("horovod", "HOROVOD"),
    _prefixed("mvapich", "MV2_COMM_WORLD"),
    Launcher(
        "pmi",
        lambda: text(*_PMI_RANKS),
        _reading(*_PMI_RANKS),
        _reading("PMI_SIZE"),
        _reading("PMI_LOCAL_RANK", "FLUX_TASK_LOCAL_ID"),
        _reading("PMI_LOCAL_SIZE"),
        _is_on_one_node_under_pmi,
    ),
    _known_by_rank("pmix", "PMIX_RANK"),
    Launcher("lsf", _is_beyond_first_lsf_host, _only_lsf_rank_here),
    Launcher("unknown", lambda: text("PMI_FD", "PMI_PORT", *_OTHER_RANKS), _reading(*_OTHER_RANKS)),
)


def process_group() -> Any:
    """Return `torch.distributed`, if its default group is initialised."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def detect() -> Launcher | None:
    """Return the launcher that started this process; None for a lone process."""
    return next((launcher for launcher in _LAUNCHERS if launcher.is_present()), None)


def rank() -> int | None:
    launcher = detect()
    return launcher.rank() if launcher else None


def local_rank() -> int | None:
    launcher = detect()
    return launcher.local_rank() if launcher else None


def own_rank() -> int:
    """Return this process's rank, as a process group or a launcher tells it; else 0. It never raises."""
    distributed = process_group()
    if distributed:
        return int(distributed.get_rank())
    try:
        told = rank()
        if told:
            return told
        # Lightning's launcher and submitit's local one set no RANK. Only whether this is rank 0 matters.
        for variable in ("LOCAL_RANK", "NODE_RANK", "SUBMITIT_LOCAL_GLOBALRANK"):
            if number := number_in(variable):
                return number
        return int(told is None and _is_beyond_first_lsf_host())
    except NshenvError:
        return 0


def world_size() -> int:
    """Return the number of ranks, from the same sources as `own_rank`; else 1."""
    distributed = process_group()
    if distributed:
        return int(distributed.get_world_size())
    launcher = detect()
    try:
        return (launcher.world_size() if launcher else None) or 1
    except NshenvError:
        return 1


def restart_count(launcher: Launcher) -> int | None:
    """Return how often the workers were restarted, which only torchrun tells."""
    return integer("TORCHELASTIC_RESTART_COUNT") if launcher.name == "torchrun" else None


def hosts() -> list[str] | None:
    """Return the hosts where the processes may run, rank 0's first."""
    if slurm.raw_job_id():
        launcher = detect()
        # mpirun starts its own daemons as a step, which need not include rank 0's node.
        return slurm.job_hosts() if launcher and launcher.name in ("openmpi", "hydra") else slurm.step_hosts()
    return batch.lsf_hosts() if text("LSB_JOBID") else batch.pbs_hosts()


def master_addr() -> str | None:
    return text("MASTER_ADDR") or next(iter(hosts() or ()), None)


def redacted_master_addr() -> str | None:
    address = master_addr()
    return None if address is None else redact(address)

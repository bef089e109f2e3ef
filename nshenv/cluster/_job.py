"""The job that this process belongs to, and hiding its variables so that it can submit another."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator

from .._sections.batch import EnvironmentLSFInformationConfig, EnvironmentPBSInformationConfig
from .._sections.slurm import EnvironmentSLURMInformationConfig
from .._system import environ
from .._system.text import as_list, listing, printable

_SchedulerJob = (
    EnvironmentSLURMInformationConfig | EnvironmentLSFInformationConfig | EnvironmentPBSInformationConfig
)

_log = logging.getLogger("nshenv")
_SCHEDULERS: dict[type[_SchedulerJob], str] = {
    EnvironmentSLURMInformationConfig: "SLURM",
    EnvironmentLSFInformationConfig: "LSF",
    EnvironmentPBSInformationConfig: "PBS",
}

_PREFIXES = (
    "SLURM_", "SLURMD_", "SLURMSTEPD_", "SRUN_", "LSB_", "LSF_PM_", "JSM_", "CSM_", "PBS_", "PALS_",
    "OMPI_", "OPAL_", "PRTE_", "PMI_", "PMIX_", "MPI_LOCAL", "HYDI_", "TORCHELASTIC_", "SUBMITIT_",
    "MV2_COMM_WORLD_", "FLUX_TASK_", "FLUX_JOB_",
)  # fmt: skip
_NAMES = (
    "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK",
    "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "LS_JOBPID",
    "LS_SUBCWD", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE", "MPI_APPNUM", "ALPS_APP_PE", "MP_CHILD", "MPIRUN_RANK",
    "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE",
)  # fmt: skip
_DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# These tell the commands how to reach the scheduler, or are the user's own defaults.
_CLIENT_SETTINGS = (
    "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_TIME_FORMAT",
    "SLURM_ACCOUNT", "SLURM_QOS", "SLURM_PARTITION", "SLURM_EXIT_ERROR", "SLURM_DEBUG_FLAGS",
    "SLURM_ROOT", "SLURM_HOME",
    "PBS_DEFAULT", "PBS_SERVER", "PBS_CONF_FILE", "PBS_EXEC", "PBS_HOME", "PBS_DPREFIX",
    "LSB_CONFDIR", "LSB_SHAREDIR", "OPAL_PREFIX", "OMPI_CC", "OMPI_CXX", "OMPI_FC",
    "OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "SUBMITIT_PREEMPT_SIGNAL",
)  # fmt: skip
_CLIENT_PREFIXES = ("LSB_DEFAULT", "OMPI_MCA_btl", "OMPI_MCA_pml", "OMPI_MCA_mtl", "OMPI_MCA_coll")


def current_job() -> _SchedulerJob | None:
    """Return the SLURM, LSF or PBS job, in that order; None outside a job."""
    jobs = (scheduler.from_current_environment() for scheduler in _SCHEDULERS)
    return next((job for job in jobs if job is not None), None)


def is_requeued() -> bool:
    """Return whether the scheduler says that this is a later attempt. PBS never does."""
    job = current_job()
    return job is not None and bool(job.is_requeued)


def describe_job(job: _SchedulerJob) -> str:
    """Return one line about a job."""
    facts: dict[str, object] = {
        "name": job.job_name,
        "nodes": f"{job.num_nodes} ({listing(job.hostnames, 3)})" if job.hostnames else job.num_nodes,
        "tasks": job.num_tasks,
    }
    if isinstance(job, EnvironmentSLURMInformationConfig):
        tasks = job.num_tasks or sum(job.tasks_per_node or ()) or None
        facts |= {"tasks": tasks, "partition": job.partition, "restarts": job.restart_count}
    else:
        facts |= {"queue": job.queue, "restarts": "some" if job.is_requeued else "unknown"}
    known = " ".join(f"{name}={value}" for name, value in facts.items() if value is not None)
    return printable(f"{_SCHEDULERS[type(job)]} job {job.job_id}: {known}")


def log_job_info() -> None:
    """Log one line about the job, at INFO level on the `nshenv` logger."""
    job = current_job()
    _log.info("%s", "Not in a SLURM, LSF or PBS job" if job is None else describe_job(job))


def _is_job_state(name: str) -> bool:
    if name in _CLIENT_SETTINGS or name.startswith(_CLIENT_PREFIXES):
        return False
    return name in _NAMES or name.startswith(_PREFIXES)


@contextlib.contextmanager
def clean_env(extra_names: str | Iterable[str] = ()) -> Iterator[None]:
    """Hide job and launcher variables, and `extra_names`, for a block. Client settings stay.

    Afterwards each of them is as it was before, even if the block set it or raised.
    """
    hidden = {*filter(_is_job_state, os.environ), *as_list(extra_names)}
    if environ.text("SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID"):
        hidden.update(_DEVICE_LISTS)  # They name this job's GPUs, not the next one's.
    with environ.replaced(dict.fromkeys(hidden)):
        try:
            yield
        finally:
            for name in list(filter(_is_job_state, os.environ)):
                del os.environ[name]

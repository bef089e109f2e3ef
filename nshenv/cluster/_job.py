"""The job that this process belongs to, and hiding its variables so that it can submit another."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator

from .._sections.batch import EnvironmentLSFInformationConfig, EnvironmentPBSInformationConfig
from .._sections.slurm import EnvironmentSLURMInformationConfig
from .._system import environ
from .._system.text import as_list
from ._description import describe_job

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
    """Return the SLURM, LSF or PBS job, in that order; None outside a job.

    Example:
        if job := nshenv.cluster.current_job():
            print(job.job_id)
    """
    jobs = (scheduler.from_current_environment() for scheduler in _SCHEDULERS)
    return next((job for job in jobs if job is not None), None)


def is_requeued() -> bool:
    """Return whether the scheduler says that this is a later attempt. PBS never does.

    Example:
        if not nshenv.cluster.is_requeued():
            prepare_data()
    """
    job = current_job()
    return job is not None and bool(job.is_requeued)


def log_job_info() -> None:
    """Log one line about the job, at INFO level on the `nshenv` logger.

    Example:
        logging.basicConfig(level=logging.INFO)
        nshenv.cluster.log_job_info()
    """
    job = current_job()
    if job is None:
        _log.info("Not in a SLURM, LSF or PBS job")
    else:
        _log.info("%s", describe_job(_SCHEDULERS[type(job)].lower(), vars(job)))


def _is_job_state(name: str) -> bool:
    if name in _CLIENT_SETTINGS or name.startswith(_CLIENT_PREFIXES):
        return False
    return name in _NAMES or name.startswith(_PREFIXES)


@contextlib.contextmanager
def clean_env(extra_names: str | Iterable[str] = ()) -> Iterator[None]:
    """Hide job and launcher variables, and `extra_names`, for a block. Client settings stay.

    Afterwards each of them is as it was before, even if the block set it or raised.

    Example:
        with nshenv.cluster.clean_env():
            subprocess.run(["sbatch", "next.sh"], check=True)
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

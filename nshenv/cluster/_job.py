"""The job that this process belongs to."""

import logging

from .._sections.batch import EnvironmentLSFInformationConfig, EnvironmentPBSInformationConfig
from .._sections.slurm import EnvironmentSLURMInformationConfig
from .._system.text import listing, printable

Job = EnvironmentSLURMInformationConfig | EnvironmentLSFInformationConfig | EnvironmentPBSInformationConfig

_log = logging.getLogger("nshenv")
_SCHEDULERS: dict[type[Job], str] = {
    EnvironmentSLURMInformationConfig: "SLURM",
    EnvironmentLSFInformationConfig: "LSF",
    EnvironmentPBSInformationConfig: "PBS",
}


def current_job() -> Job | None:
    """The SLURM, LSF or PBS job, in that order; None outside a job."""
    jobs = (scheduler.from_current_environment() for scheduler in _SCHEDULERS)
    return next((job for job in jobs if job is not None), None)


def is_requeued() -> bool:
    """Whether the scheduler says that this is a later attempt. PBS never does."""
    job = current_job()
    return job is not None and bool(job.is_requeued)


def describe_job(job: Job) -> str:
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

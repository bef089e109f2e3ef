"""A job in one line."""

from collections.abc import Mapping
from typing import Any

from .._system.text import listing, printable

SCHEDULERS = ("slurm", "lsf", "pbs")
"""The fields of a record that may hold its job."""


def describe_job(scheduler: str, job: Mapping[str, Any]) -> str:
    """Return one line about a job, given the name and the values of its section."""
    nodes = job.get("num_nodes")
    facts: dict[str, object] = {
        "name": job.get("job_name"),
        "nodes": f"{nodes} ({listing(job['hostnames'], 3)})" if job.get("hostnames") else nodes,
        "tasks": job.get("num_tasks"),
    }
    if scheduler == "slurm":
        tasks = job.get("num_tasks") or sum(job.get("tasks_per_node") or ()) or None
        facts |= {"tasks": tasks, "partition": job.get("partition"), "restarts": job.get("restart_count")}
    else:
        facts |= {"queue": job.get("queue"), "restarts": "some" if job.get("is_requeued") else "unknown"}
    known = " ".join(f"{name}={value}" for name, value in facts.items() if value is not None)
    return printable(f"{scheduler.upper()} job {job.get('job_id')}: {known}")

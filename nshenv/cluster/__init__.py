"""Helpers for jobs under SLURM, LSF and PBS."""

from ._clean_env import clean_env
from ._distributed import TorchDistributedEnvironment
from ._gather import gather
from ._job import current_job, is_requeued, log_job_info
from ._resume import resolve_resume_path

__all__ = [
    "TorchDistributedEnvironment",
    "clean_env",
    "current_job",
    "gather",
    "is_requeued",
    "log_job_info",
    "resolve_resume_path",
]

"""Helpers for jobs under SLURM, LSF and PBS."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._distributed import TorchDistributedEnvironment as TorchDistributedEnvironment
    from ._gather import gather as gather
    from ._job import clean_env as clean_env
    from ._job import current_job as current_job
    from ._job import is_requeued as is_requeued
    from ._job import log_job_info as log_job_info
    from ._resume import resolve_resume_path as resolve_resume_path

# Each is imported on first use, since only some need pydantic.
_MODULES = {
    "TorchDistributedEnvironment": "_distributed",
    "clean_env": "_job",
    "current_job": "_job",
    "gather": "_gather",
    "is_requeued": "_job",
    "log_job_info": "_job",
    "resolve_resume_path": "_resume",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return list(_MODULES)

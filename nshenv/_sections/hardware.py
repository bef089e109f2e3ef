"""Processors, memory and disk: the host's totals and the job's share."""

import os
import shutil
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import Self

from .._model.capture import current, shared
from .._model.markers import Kind
from .._model.section import Section
from .._probes import cgroup, machine
from . import gpu
from .gpu import EnvironmentCUDAConfig, EnvironmentGPUConfig


class EnvironmentHardwareConfig(Section):
    """The host's hardware, and the share of it that this process may use."""

    cpu_model: Annotated[str | None, Kind.CONTEXT] = None
    """Model name of the processor."""

    cpu_count_physical: Annotated[int | None, Kind.CONTEXT] = None
    """Number of physical cores of the host."""

    cpu_count_logical: Annotated[int | None, Kind.CONTEXT] = None
    """Number of logical processors of the host."""

    cpu_count_available: Annotated[int | None, Kind.CONTEXT] = None
    """Number of logical processors that this process may run on (its affinity)."""

    cpu_quota: Annotated[float | None, Kind.CONTEXT] = None
    """The tightest cgroup limit on processor time, in processors; null if unlimited."""

    cpu_frequency_current: Annotated[float | None, Kind.VOLATILE] = None
    """Present clock frequency, in MHz."""

    cpu_frequency_min: Annotated[float | None, Kind.CONTEXT] = None
    """Lowest clock frequency, in MHz."""

    cpu_frequency_max: Annotated[float | None, Kind.CONTEXT] = None
    """Highest clock frequency, in MHz."""

    ram_total: Annotated[int | None, Kind.CONTEXT] = None
    """Memory of the host, in bytes."""

    ram_available: Annotated[int | None, Kind.VOLATILE] = None
    """Memory of the host that is free for use, in bytes."""

    ram_limit: Annotated[int | None, Kind.CONTEXT] = None
    """The tightest cgroup limit on memory, in bytes; null if unlimited."""

    disk_path: Annotated[Path | None, Kind.CONTEXT] = None
    """A folder on the file system that the disk figures describe: the run's, or the working directory."""

    disk_total: Annotated[int | None, Kind.CONTEXT] = None
    """Size of that file system, in bytes."""

    disk_used: Annotated[int | None, Kind.VOLATILE] = None
    """Space used on that file system, in bytes."""

    disk_free: Annotated[int | None, Kind.VOLATILE] = None
    """Space left on that file system, in bytes."""

    gpu_count: Annotated[int | None, Kind.ACCELERATOR] = None
    """Number of GPUs that the process sees: 0 with none, null if the probe failed."""

    gpus: Annotated[list[EnvironmentGPUConfig] | None, Kind.ACCELERATOR] = None
    """The GPUs that the process sees, in CUDA's order."""

    cuda: Annotated[EnvironmentCUDAConfig | None, Kind.ACCELERATOR] = None
    """The GPU driver and libraries."""

    @classmethod
    def from_current_environment(cls) -> Self:
        return cls._collect(
            cpu_model=lambda: shared(machine.cpu_model),
            cpu_count_physical=_physical_cores,
            cpu_count_logical=os.cpu_count,
            cpu_count_available=_available_processors,
            cpu_quota=cgroup.cpu_quota,
            cpu_frequency_current=lambda: _frequency("current"),
            cpu_frequency_min=lambda: _frequency("min"),
            cpu_frequency_max=lambda: _frequency("max"),
            ram_total=lambda: shared(machine.memory).total,
            ram_available=lambda: shared(machine.memory).available,
            ram_limit=cgroup.ram_limit,
            disk_path=lambda: shared(_disk_path),
            disk_total=lambda: shared(_disk).total,
            disk_used=lambda: shared(_disk).used,
            disk_free=lambda: shared(_disk).free,
            gpu_count=lambda: len(shared(gpu.devices)),
            gpus=gpu.read_gpus,
            cuda=EnvironmentCUDAConfig.from_current_environment,
        )


def _physical_cores() -> int | None:
    import psutil

    return psutil.cpu_count(logical=False)


def _available_processors() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def _frequencies() -> Any:
    import psutil

    return psutil.cpu_freq() if hasattr(psutil, "cpu_freq") else None


def _frequency(which: str) -> float | None:
    frequencies = shared(_frequencies)
    # psutil gives 0 for a frequency that it does not know.
    return (getattr(frequencies, which) or None) if frequencies else None


def _disk_path() -> Path:
    wanted = current().run_dirs.get("base_dir") or Path.cwd()
    return next(folder for folder in (wanted, *wanted.parents) if os.path.isdir(folder))


def _disk() -> Any:
    return shutil.disk_usage(shared(_disk_path))

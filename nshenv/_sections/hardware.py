"""Processors, memory and disk: the host's totals and the job's share."""

from pathlib import Path
from typing import Annotated

from .._model.markers import Kind, Personal, ReadBy, Since
from .._probes import gpu, hardware
from .._probes.torch import loaded_blas
from . import checks
from .base import Count, NonNegative, Section
from .gpu import EnvironmentCUDAConfig, EnvironmentGPUConfig


class EnvironmentHardwareConfig(Section):
    """The host's hardware, and the share of it that this process may use."""

    cpu_model: Annotated[str | None, Kind.CONTEXT, ReadBy(hardware.cpu_model)] = None
    """Model name of the processor."""

    cpu_instruction_sets: Annotated[
        list[str] | None, Kind.ROUNDING, Since(2), ReadBy(hardware.cpu_instruction_sets)
    ] = None
    """The processor's vector and matrix extensions, such as `avx2`, by which libraries choose their kernels."""

    blas: Annotated[list[str] | None, Kind.ROUNDING, Since(2), ReadBy(loaded_blas)] = None
    """File names of the BLAS libraries that were loaded; recorded only once numpy or torch is imported."""

    cpu_count_physical: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.physical_cores)] = None
    """Number of physical cores of the host."""

    cpu_count_logical: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.logical_processors)] = None
    """Number of logical processors of the host."""

    cpu_count_available: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.available_processors)] = None
    """Number of logical processors that this process may run on (its affinity)."""

    cpu_quota: Annotated[NonNegative | None, Kind.CONTEXT, ReadBy(hardware.cpu_quota)] = None
    """The tightest cgroup limit on processor time, in processors; null if unlimited."""

    cpu_frequency_current: Annotated[
        float | None, Kind.VOLATILE, ReadBy(lambda: hardware.frequency("current"))
    ] = None
    """Present clock frequency, in MHz."""

    cpu_frequency_min: Annotated[float | None, Kind.CONTEXT, ReadBy(lambda: hardware.frequency("min"))] = None
    """Lowest clock frequency, in MHz."""

    cpu_frequency_max: Annotated[float | None, Kind.CONTEXT, ReadBy(lambda: hardware.frequency("max"))] = None
    """Highest clock frequency, in MHz."""

    ram_total: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.total_memory)] = None
    """Memory of the host, in bytes."""

    ram_available: Annotated[int | None, Kind.VOLATILE, ReadBy(hardware.available_memory)] = None
    """Memory of the host that is free for use, in bytes."""

    ram_limit: Annotated[Count | None, Kind.CONTEXT, ReadBy(hardware.ram_limit)] = None
    """The tightest cgroup limit on memory, in bytes; null if unlimited."""

    disk_path: Annotated[Path | None, Kind.CONTEXT, Personal(), ReadBy(hardware.disk_path)] = None
    """Mount point of the file system that the disk figures describe: the run's, or the working directory's."""

    disk_total: Annotated[Count | None, Kind.CONTEXT, ReadBy(lambda: hardware.disk_usage().total)] = None
    """Size of that file system, in bytes."""

    disk_used: Annotated[int | None, Kind.VOLATILE, ReadBy(lambda: hardware.disk_usage().used)] = None
    """Space used on that file system, in bytes."""

    disk_free: Annotated[int | None, Kind.VOLATILE, ReadBy(lambda: hardware.disk_usage().free)] = None
    """Space left on that file system, in bytes."""

    gpu_count: Annotated[Count | None, Kind.ACCELERATOR, checks.counts("gpus"), ReadBy(gpu.count)] = None
    """Number of GPUs that the process sees: 0 with none, null if the probe failed or cannot read their make."""

    gpus: Annotated[list[EnvironmentGPUConfig] | None, Kind.ACCELERATOR, ReadBy(gpu.numbered_devices)] = None
    """The GPUs that the process sees, in CUDA's order."""

    cuda: Annotated[EnvironmentCUDAConfig | None, Kind.ACCELERATOR] = None
    """The GPU driver and libraries."""

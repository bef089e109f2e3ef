"""GPUs, their driver and their libraries."""

from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, Personal, ReadBy
from .._probes import gpu, torch
from .base import Count, Section


class EnvironmentGPUConfig(Section):
    """One GPU, or one MIG instance."""

    index: Annotated[Count | None, Kind.CONTEXT] = None
    """The number by which this process addresses it, as in `cuda:0`."""

    name: Annotated[str | None, Kind.ACCELERATOR] = None
    """Model name."""

    total_memory: Annotated[Count | None, Kind.CONTEXT] = None
    """Memory, in bytes. NVML reports more than CUDA does for the same device."""

    major: Annotated[Count | None, Kind.ACCELERATOR] = None
    """Major number of the compute capability."""

    minor: Annotated[Count | None, Kind.ACCELERATOR] = None
    """Minor number of the compute capability."""

    multi_processor_count: Annotated[Count | None, Kind.CONTEXT] = None
    """Number of streaming multiprocessors; null when the source is NVML."""

    uuid: Annotated[str | None, Kind.CONTEXT, Personal()] = None
    """Unique id of the device."""

    source: Annotated[str | None, Kind.CONTEXT] = None
    """Who described it: `cuda`, `nvml` or `torch`."""

    @classmethod
    def from_current_environment(cls, index: int = 0) -> Self:
        """The visible GPU with this index; every field is null if there is none."""
        section = cls._read(lambda: dict(enumerate(gpu.numbered_devices() or ())).get(index))
        return cls() if section is None else section


class EnvironmentCUDAConfig(Section):
    """The GPU driver, and the GPU libraries that torch uses."""

    is_available: Annotated[bool | None, Kind.ACCELERATOR, ReadBy(gpu.is_available)] = None
    """Whether torch can use a GPU; without torch, whether one is visible."""

    version: Annotated[str | None, Kind.PACKAGES, ReadBy(lambda: torch.build_fact("cuda"))] = None
    """The CUDA version that torch was built for."""

    hip_version: Annotated[str | None, Kind.PACKAGES, ReadBy(lambda: torch.build_fact("hip"))] = None
    """The HIP version that a ROCm build of torch was built for."""

    cudnn_version: Annotated[Count | None, Kind.ACCELERATOR, ReadBy(gpu.cudnn_version)] = None
    """Version of cuDNN as torch gives it: 90100 for 9.1.0, 8902 for 8.9.2."""

    nccl_version: Annotated[str | None, Kind.ACCELERATOR, ReadBy(gpu.nccl_version)] = None
    """Version of the NCCL that torch loads, such as `2.21.5`."""

    driver_version: Annotated[str | None, Kind.ACCELERATOR, ReadBy(gpu.driver_version)] = None
    """Version of the NVIDIA driver."""

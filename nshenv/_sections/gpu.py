"""GPUs, their driver and their libraries."""

import functools
from typing import Annotated

from typing_extensions import Self

from .._model import capture
from .._model.markers import Kind, ReadBy, ReadFrom
from .._model.section import Section
from .._model.types import Count
from .._probes import gpu, gpu_libraries, torch


class EnvironmentGPUConfig(Section):
    """One GPU, or one MIG instance."""

    index: Annotated[Count | None, Kind.CONTEXT, ReadFrom(lambda device: device.get("index"))] = None
    """The number by which this process addresses it, as in `cuda:0`."""

    name: Annotated[str | None, Kind.ACCELERATOR, ReadFrom(lambda device: device.get("name"))] = None
    """Model name."""

    total_memory: Annotated[
        Count | None, Kind.CONTEXT, ReadFrom(lambda device: device.get("total_memory"))
    ] = None
    """Memory, in bytes. NVML reports more than CUDA does for the same device."""

    major: Annotated[Count | None, Kind.ACCELERATOR, ReadFrom(lambda device: device.get("major"))] = None
    """Major number of the compute capability."""

    minor: Annotated[Count | None, Kind.ACCELERATOR, ReadFrom(lambda device: device.get("minor"))] = None
    """Minor number of the compute capability."""

    multi_processor_count: Annotated[
        Count | None, Kind.CONTEXT, ReadFrom(lambda device: device.get("multi_processor_count"))
    ] = None
    """Number of streaming multiprocessors; null when the source is NVML."""

    uuid: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda device: device.get("uuid"))] = None
    """Unique id of the device."""

    source: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda device: device.get("source"))] = None
    """Who described it: `cuda`, `nvml` or `torch`."""

    @classmethod
    def from_current_environment(cls, index: int = 0) -> Self:
        """The visible GPU with this index; every field is null if there is none."""
        with capture.join() as state:
            found = state.read("", gpu.devices) or []
            return cls._collect({**found[index], "index": index}) if 0 <= index < len(found) else cls()

    @classmethod
    def _read_all(cls) -> list[Self] | None:
        count = gpu.count()
        if count is None:
            return None
        indexes = range(count)
        readers = {str(index): functools.partial(cls.from_current_environment, index) for index in indexes}
        return list(cls._collect_each(readers).values())


class EnvironmentCUDAConfig(Section):
    """The GPU driver, and the GPU libraries that torch uses."""

    is_available: Annotated[bool | None, Kind.ACCELERATOR, ReadBy(gpu.is_available)] = None
    """Whether torch can use a GPU; without torch, whether one is visible."""

    version: Annotated[str | None, Kind.PACKAGES, ReadBy(lambda: torch.build_fact("cuda"))] = None
    """The CUDA version that torch was built for."""

    hip_version: Annotated[str | None, Kind.PACKAGES, ReadBy(lambda: torch.build_fact("hip"))] = None
    """The HIP version that a ROCm build of torch was built for."""

    cudnn_version: Annotated[Count | None, Kind.ACCELERATOR, ReadBy(gpu_libraries.cudnn_version)] = None
    """Version of cuDNN as torch gives it: 90100 for 9.1.0, 8902 for 8.9.2."""

    nccl_version: Annotated[str | None, Kind.ACCELERATOR, ReadBy(gpu_libraries.nccl_version)] = None
    """Version of the NCCL that torch loads, such as `2.21.5`."""

    driver_version: Annotated[str | None, Kind.ACCELERATOR, ReadBy(gpu.driver_version)] = None
    """Version of the NVIDIA driver."""

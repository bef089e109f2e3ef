"""GPUs, their driver and their libraries."""

import functools
import os
import re
from typing import Annotated

from typing_extensions import Self

from .._model import capture
from .._model.capture import shared
from .._model.markers import Kind
from .._model.section import Section
from .._probes.distributions import installed
from .._probes.gpu_sources import Device, from_nvml, from_torch, torch_can_answer, visible
from .torch import build_fact, build_facts


class EnvironmentGPUConfig(Section):
    """One GPU, or one MIG instance."""

    index: Annotated[int | None, Kind.CONTEXT] = None
    """The number by which this process addresses it, as in `cuda:0`."""

    name: Annotated[str | None, Kind.ACCELERATOR] = None
    """Model name."""

    total_memory: Annotated[int | None, Kind.CONTEXT] = None
    """Memory, in bytes. NVML reports more than torch does for the same device."""

    major: Annotated[int | None, Kind.ACCELERATOR] = None
    """Major number of the compute capability."""

    minor: Annotated[int | None, Kind.ACCELERATOR] = None
    """Minor number of the compute capability."""

    multi_processor_count: Annotated[int | None, Kind.CONTEXT] = None
    """Number of streaming multiprocessors; null when the source is NVML."""

    uuid: Annotated[str | None, Kind.CONTEXT] = None
    """Unique id of the device."""

    source: Annotated[str | None, Kind.CONTEXT] = None
    """Who described it: `torch` or `nvml`."""

    @classmethod
    def from_current_environment(cls, index: int = 0) -> Self:
        """The visible GPU with this index; every field is null if there is none."""
        with capture.join() as state:
            found = state.read("", lambda: shared(devices)) or []
            return cls._build({**found[index], "index": index} if 0 <= index < len(found) else {})


class EnvironmentCUDAConfig(Section):
    """The GPU driver, and the GPU libraries that torch uses."""

    is_available: Annotated[bool | None, Kind.ACCELERATOR] = None
    """Whether torch can use a GPU; without torch, whether one is visible."""

    version: Annotated[str | None, Kind.PACKAGES] = None
    """The CUDA version that torch was built for."""

    hip_version: Annotated[str | None, Kind.PACKAGES] = None
    """The HIP version that a ROCm build of torch was built for."""

    cudnn_version: Annotated[int | None, Kind.ACCELERATOR] = None
    """Version of cuDNN as torch gives it: 90100 for 9.1.0, 8902 for 8.9.2."""

    nccl_version: Annotated[str | None, Kind.ACCELERATOR] = None
    """Version of NCCL, such as `2.21.5`."""

    driver_version: Annotated[str | None, Kind.ACCELERATOR] = None
    """Version of the NVIDIA driver."""

    @classmethod
    def from_current_environment(cls) -> Self:
        return cls._collect(
            is_available=_is_available,
            version=lambda: build_fact("cuda"),
            hip_version=lambda: build_fact("hip"),
            cudnn_version=_cudnn_version,
            nccl_version=_nccl_version,
            driver_version=lambda: from_nvml("driver_version"),
        )


def devices() -> list[Device]:
    """NVML answers where torch cannot, so that a GPU which torch is unable to use still shows."""
    found: list[Device] | None = from_torch("devices")
    return found or visible(from_nvml("devices") or [], os.environ.get("CUDA_VISIBLE_DEVICES"))


def read_gpus() -> list[EnvironmentGPUConfig]:
    read, indexes = EnvironmentGPUConfig.from_current_environment, range(len(shared(devices)))
    return [
        *EnvironmentGPUConfig._collect_each({str(i): functools.partial(read, i) for i in indexes}).values()
    ]


def _is_available() -> bool:
    if shared(build_facts) is None:
        return bool(shared(devices))
    return bool(from_torch("is_available"))


def _library_release(library: str) -> list[int] | None:
    """The first three numbers of the version of the NVIDIA wheel that torch's CUDA build loads."""
    cuda = build_fact("cuda")
    copies = cuda and shared(installed).copies.get(f"nvidia-{library}-cu{cuda.split('.')[0]}")
    release = copies and re.match(r"(\d+)\.(\d+)\.(\d+)", copies[0].version)
    return [int(number) for number in release.groups()] if release else None


def _cudnn_version() -> int | None:
    if torch_can_answer():
        version: int | None = from_torch("cudnn_version")
        return version
    if not (release := _library_release("cudnn")):
        return None
    major, minor, patch = release
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch


def _nccl_version() -> str | None:
    if torch_can_answer():
        version: str | None = from_torch("nccl_version")
        return version
    release = _library_release("nccl")
    return ".".join(map(str, release)) if release else None

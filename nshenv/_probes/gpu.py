"""The visible GPUs and their driver, from whichever source can answer."""

import contextlib
import os
import platform
import sys

from .._model.capture import not_looked_at, shared
from .._system.errors import NshenvError
from .gpu_sources import from_cuda, from_nvml, from_torch, has_amd_driver, has_nvidia_driver
from .torch import build_fact, build_facts
from .visible_devices import Device, visible

# From cuda.h: what `cuInit` gives where there is no GPU, and where the library is only a stub to link against.
_NO_GPU = (100, 34)


def uses_rocm() -> bool:
    """Return whether there is a ROCm build of torch, and a driver for it."""
    return bool(build_fact("hip")) and has_amd_driver()


def _has_other_accelerator() -> bool:
    """Return whether torch may use Intel's or Apple's GPUs, which nothing here can list."""
    is_xpu_build = build_fact("xpu") or (build_fact("__version__") or "").endswith("+xpu")
    is_apple = sys.platform == "darwin" and platform.machine() == "arm64"
    return bool(is_xpu_build) or (is_apple and shared(build_facts) is not None)


def _visible_to_nvml() -> list[Device]:
    found = visible(from_nvml()["devices"], os.environ.get("CUDA_VISIBLE_DEVICES"))
    for device in found:
        if "error" in device:
            raise NshenvError(device["error"])
    return found


def _with_mig_prefixes(found: list[Device]) -> list[Device]:
    """Return the devices with `MIG-` before the UUID of each that NVML knows as an instance."""
    instances = set()
    with contextlib.suppress(NshenvError):
        instances = {item["uuid"] for gpu in from_nvml()["devices"] for item in gpu["instances"].values()}
    as_instances = (device["uuid"].replace("GPU-", "MIG-") for device in found)
    return [
        {**device, "uuid": uuid} if uuid in instances else device
        for device, uuid in zip(found, as_instances, strict=True)
    ]


def _nvidia_devices() -> list[Device]:
    """Return CUDA's devices. Where it has none NVML answers, so that a GPU which cannot be used still shows."""
    try:
        cuda = from_cuda()
    except NshenvError:
        if not from_nvml()["devices"]:
            raise
        return _visible_to_nvml()
    if cuda["devices"]:
        return _with_mig_prefixes(cuda["devices"])
    if cuda["status"] in _NO_GPU:
        try:
            return _visible_to_nvml()
        except NshenvError:
            return []
    if cuda["status"] and not from_nvml()["devices"] and from_nvml()["driver_version"] is None:
        raise NshenvError(f"cuInit gave CUDA error {cuda['status']}")
    return _visible_to_nvml()


def _find_devices() -> list[Device]:
    if uses_rocm():
        return list(from_torch("devices"))
    return _nvidia_devices() if shared(has_nvidia_driver) else []


def devices() -> list[Device] | None:
    """Return the visible GPUs in CUDA's order; None, and not recorded, where they are of a make that is not read."""
    found = shared(_find_devices)
    if not found and _has_other_accelerator():
        not_looked_at()
        return None
    return found


def numbered_devices() -> list[Device] | None:
    """Return `devices`, each with its index."""
    found = devices()
    return None if found is None else [{**device, "index": index} for index, device in enumerate(found)]


def count() -> int | None:
    """Return the number of `devices`."""
    found = devices()
    return None if found is None else len(found)


def is_available() -> bool:
    """Return whether torch can use a GPU; without torch, whether one is visible."""
    if shared(build_facts) is None or uses_rocm():
        return bool(shared(_find_devices))
    built_for = build_fact("cuda")
    if not built_for or not shared(has_nvidia_driver):
        return False
    cuda = from_cuda()
    # CUDA's runtime works on any driver of its own major version or a later one.
    return bool(cuda["devices"]) and cuda["version"] // 1000 >= int(built_for.partition(".")[0])


def driver_version() -> str | None:
    """Return the version of the NVIDIA driver; None if there is none, or it has no NVML."""
    return from_nvml()["driver_version"] if shared(has_nvidia_driver) else None

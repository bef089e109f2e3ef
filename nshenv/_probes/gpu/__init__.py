"""The visible GPUs, their driver, and the cuDNN and NCCL that torch loads, from whichever source can answer."""

import contextlib
import os
import platform
import re
import sys
from typing import Any

from ..._model.capture import not_looked_at, shared
from ..._system import environ
from ..._system.errors import NshenvError
from ..distributions import installed
from ..torch import build_fact, build_facts, package_folders
from .sources import from_cuda, from_nvml, from_torch, has_amd_driver, has_nvidia_driver

Device = dict[str, Any]

# From cuda.h: what `cuInit` gives where there is no GPU, and where the library is only a stub to link against.
_NO_GPU = (100, 34)


def _device_named_by(entry: str, gpus: list[Device]) -> Device | None:
    """Return the device that an entry of CUDA_VISIBLE_DEVICES names; None unless it names exactly one.

    An entry is an index, the start of a UUID, or the older name of a MIG instance.
    """
    number = re.match(r"\+?[0-9]{1,9}", entry)
    if number:
        index = int(number[0])
        return gpus[index] if index < len(gpus) else None
    if entry.startswith("GPU-"):
        matches = [gpu for gpu in gpus if gpu["uuid"].startswith(entry)]
    elif entry.startswith("MIG-"):
        instances = (item for gpu in gpus for item in gpu["instances"].items())
        matches = [device for name, device in instances if name == entry or device["uuid"].startswith(entry)]
    else:
        return None
    return matches[0] if len(matches) == 1 else None


def visible(gpus: list[Device], setting: str | None) -> list[Device]:
    """Return the devices that `setting`, the value of CUDA_VISIBLE_DEVICES, leaves visible.

    As in CUDA, the list stops at an invalid entry, and a repeated device hides everything.
    """
    chosen = gpus if setting is None else []
    for entry in (setting or "").split(","):
        device = _device_named_by(entry.strip(), gpus)
        if not device:
            break
        if any(device is earlier for earlier in chosen):
            return []
        chosen.append(device)
    return [{key: value for key, value in device.items() if key != "instances"} for device in chosen]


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


# NVIDIA's wheels tell a library's version. torch is started only if it may load another copy.


def _wheel_name(library: str) -> str:
    return f"nvidia-{library}-cu{(build_fact('cuda') or '').partition('.')[0]}"


def _wheel_release(library: str) -> list[int] | None:
    """Return the first three numbers of the version of NVIDIA's wheel for torch's CUDA build."""
    copies = shared(installed).copies.get(_wheel_name(library))
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", copies[0].version) if copies else None
    return [int(number) for number in release.groups()] if release else None


def _has_rival(library: str, major: int) -> bool:
    """Return whether torch may load another copy than the wheel's: its own, conda's, or one that a variable names."""
    packages = shared(installed).copies
    file = f"lib{library}.so.{major}"
    requires = packages["torch"][0].headers.requires if "torch" in packages else None
    if requires is not None and not any(item.startswith(_wheel_name(library)) for item in requires):
        return True
    folders = [os.path.join(folder, "lib") for folder in package_folders()]
    folders += filter(None, (environ.text("LD_LIBRARY_PATH") or "").split(os.pathsep))
    wheels = os.path.realpath(packages[_wheel_name(library)][0].location / "nvidia") + os.sep
    paths = (os.path.realpath(os.path.join(folder, file)) for folder in folders)
    is_on_path = any(os.path.exists(path) and not path.startswith(wheels) for path in paths)
    return is_on_path or f"lib{library}.so" in (environ.text("LD_PRELOAD") or "")


def _must_ask_torch(library: str) -> bool:
    """Return whether only torch knows the version. With no driver it is not asked, since it loads nothing then."""
    if uses_rocm():
        return True
    if not build_fact("cuda") or not shared(has_nvidia_driver):
        return False
    release = _wheel_release(library)
    return release is None or _has_rival(library, release[0])


def cudnn_version() -> int | None:
    """Return cuDNN's version as torch numbers it."""
    if _must_ask_torch("cudnn"):
        version: int | None = from_torch("cudnn")
        return version
    release = _wheel_release("cudnn")
    if not release:
        return None
    major, minor, patch = release
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch


def nccl_version() -> str | None:
    """Return the version of the NCCL that runs, which need not be the one that torch was compiled with."""
    if _must_ask_torch("nccl"):
        version: str | None = from_torch("nccl")
        return version
    release = _wheel_release("nccl")
    return ".".join(map(str, release)) if release else None

"""The visible GPUs, their driver and their libraries, from whichever source can answer."""

import os
import re

from .._model.capture import shared
from .distributions import installed
from .gpu_sources import Device, from_nvml, from_torch, torch_can_answer, visible
from .torch import build_fact, build_facts


def _find_devices() -> list[Device]:
    found: list[Device] | None = from_torch("devices")
    return found or visible(from_nvml("devices") or [], os.environ.get("CUDA_VISIBLE_DEVICES"))


def devices() -> list[Device]:
    """Return the visible GPUs in CUDA's order.

    NVML answers where torch cannot, so that a GPU which torch is unable to use still shows.
    """
    return shared(_find_devices)


def is_available() -> bool:
    """Return whether torch can use a GPU; without torch, whether one is visible."""
    if shared(build_facts) is None:
        return bool(devices())
    return bool(from_torch("is_available"))


def driver_version() -> str | None:
    """Return the version of the NVIDIA driver; None if there is none."""
    version: str | None = from_nvml("driver_version")
    return version


def _wheel_release(library: str) -> list[int] | None:
    """Return the first three numbers of the version of the NVIDIA wheel that torch's CUDA build loads."""
    cuda = build_fact("cuda")
    if not cuda:
        return None
    copies = shared(installed).copies.get(f"nvidia-{library}-cu{cuda.split('.')[0]}")
    if not copies:
        return None
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", copies[0].version)
    return [int(number) for number in release.groups()] if release else None


def cudnn_version() -> int | None:
    """Return cuDNN's version as torch numbers it: from torch, or with no driver from the wheel."""
    if torch_can_answer():
        version: int | None = from_torch("cudnn_version")
        return version
    release = _wheel_release("cudnn")
    if not release:
        return None
    major, minor, patch = release
    return major * (10000 if major >= 9 else 1000) + minor * 100 + patch


def nccl_version() -> str | None:
    """Return NCCL's version: from torch, or with no driver from the wheel."""
    if torch_can_answer():
        version: str | None = from_torch("nccl_version")
        return version
    release = _wheel_release("nccl")
    return ".".join(map(str, release)) if release else None

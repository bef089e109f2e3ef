"""The cuDNN and NCCL that torch loads. Their wheels tell the version; torch is started only if it loads others."""

import os
import re

from .._model.capture import shared
from .._system import environ
from .distributions import installed
from .gpu import uses_rocm
from .gpu_sources import from_torch, has_nvidia_driver
from .torch import build_fact, package_folders


def _wheel_name(library: str) -> str:
    return f"nvidia-{library}-cu{(build_fact('cuda') or '').partition('.')[0]}"


def _wheel_release(library: str) -> list[int] | None:
    """Return the first three numbers of the version of NVIDIA's wheel for torch's CUDA build."""
    copies = shared(installed).copies.get(_wheel_name(library))
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", copies[0].version) if copies else None
    return [int(number) for number in release.groups()] if release else None


def _has_rival(library: str, major: int) -> bool:
    """Return whether torch may load another copy than the wheel's: its own, conda's, or one that a variable names."""
    packages, file = shared(installed).copies, f"lib{library}.so.{major}"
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

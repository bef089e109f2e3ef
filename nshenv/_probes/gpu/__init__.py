"""The visible GPUs, their driver, and the cuDNN and NCCL that torch loads, from whichever source can answer.

CUDA's state in this process stays as it is.
"""

import contextlib
import ctypes
import os
import platform
import re
import sys
from collections.abc import Callable
from typing import Any

from ..._model.capture import current, not_looked_at, shared
from ..._system import environ, process
from ..._system.errors import NshenvError
from ..._system.time_limit import half_of, most_of, remaining
from .. import metadata, once
from ..interpreter import interpreter
from ..metadata import Distribution, installed
from ..torch import build_fact, build_facts, imported_torch, package_folders
from . import probe

Device = dict[str, Any]

NVIDIA_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/nvhost-gpu")
AMD_FILES = ("/dev/kfd",)
# From cuda.h: what `cuInit` gives where there is no GPU, and where the library is only a stub to link against.
_NO_GPU = (100, 34)


@once
def _has_nvidia_driver() -> bool:
    """Return whether there is a driver to ask. WSL has its libraries and none of its files."""
    if any(map(os.path.exists, NVIDIA_FILES)):
        return True
    for library in (probe.NVML_LIBRARY, probe.CUDA_LIBRARY):
        with contextlib.suppress(OSError):
            ctypes.CDLL(library)  # This does not touch the device.
            return True
    return False


def _has_started_cuda() -> bool:
    torch = imported_torch()
    return bool(torch and torch.cuda.is_initialized())


def _ask_child(python: list[str], whom: list[str], path: list[str], deadline: float) -> dict[str, Any]:
    """Run `probe` in a child process that imports from `path`, and return its answers."""
    label = f"the GPU probe ({', '.join(whom)})"
    # The rest of the child's time is for starting, and for saying what it has.
    seconds = max(remaining(most_of(deadline)), 0.5)
    command = [*python, "-B", probe.__file__, ",".join(whom), str(seconds), *path]
    finished = process.run(command, deadline, label=label)
    answers: dict[str, Any] | None = finished.answer(probe.TAG)
    if answers is None:
        raise NshenvError(f"{label} failed: {finished.complaint(lines=1)}")
    return answers


def _value_of(answer: dict[str, Any] | NshenvError) -> Any:
    """Return an answer's value, or raise the error that the probe met."""
    if isinstance(answer, NshenvError):
        raise answer
    if "error" in answer:
        raise NshenvError(f"the GPU probe failed: {answer['error']}")
    return answer["value"]


@once
def _driver_answers() -> dict[str, Any]:
    """Ask in a bare child, since `cuInit` spoils a later fork and a call into a hung driver cannot be interrupted."""
    python = [sys.executable, "-I", "-S"]
    path = [str(entry) for entry in sys.path]
    failure = None
    if not _has_started_cuda():
        try:
            return _ask_child(python, ["cuda", "nvml"], path, half_of(current().deadline))
        except NshenvError as error:
            failure = error  # CUDA may have crashed the child, and NVML can answer without it.
    return {"cuda": failure, **_ask_child(python, ["nvml"], path, half_of(current().deadline))}


def _from_cuda() -> Any:
    """A process that has started CUDA asks for itself, since its variables may have changed since then."""
    return shared(probe.ask_cuda) if _has_started_cuda() else _value_of(_driver_answers()["cuda"])


def _from_nvml() -> Any:
    return _value_of(_driver_answers()["nvml"])


@once
def _torch_answers() -> Any:
    """Return those of `probe.ask_torch`. Until this process has started CUDA, a child imports torch."""
    if _has_started_cuda():
        return probe.ask_torch()
    python = interpreter()
    answers = _ask_child([python.executable], ["torch"], python.path, most_of(current().deadline))
    return _value_of(answers["torch"])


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


def _uses_rocm() -> bool:
    return bool(build_fact("hip")) and any(map(os.path.exists, AMD_FILES))


def _has_other_accelerator() -> bool:
    """Return whether torch may use Intel's or Apple's GPUs, which nothing here can list."""
    is_xpu_build = build_fact("xpu") or (build_fact("__version__") or "").endswith("+xpu")
    is_apple = sys.platform == "darwin" and platform.machine() == "arm64"
    return bool(is_xpu_build) or (is_apple and build_facts() is not None)


def _visible_to_nvml() -> list[Device]:
    found = visible(_from_nvml()["devices"], os.environ.get("CUDA_VISIBLE_DEVICES"))
    for device in found:
        if "error" in device:
            raise NshenvError(device["error"])
    return found


def _nvidia_devices() -> list[Device]:
    """Return CUDA's devices. Where it has none NVML answers, so that a GPU which cannot be used still shows."""
    try:
        cuda = _from_cuda()
    except NshenvError:
        if not _from_nvml()["devices"]:
            raise
        return _visible_to_nvml()
    if cuda["devices"]:
        with contextlib.suppress(NshenvError):
            # CUDA's UUIDs all begin with `GPU-`. NVML knows which are those of MIG instances.
            instances = {
                item["uuid"] for gpu in _from_nvml()["devices"] for item in gpu["instances"].values()
            }
            for device in cuda["devices"]:
                if device["uuid"].replace("GPU-", "MIG-") in instances:
                    device["uuid"] = device["uuid"].replace("GPU-", "MIG-")
        return list(cuda["devices"])
    if cuda["status"] in _NO_GPU:
        with contextlib.suppress(NshenvError):
            return _visible_to_nvml()
        return []
    if cuda["status"] and not _from_nvml()["devices"] and _from_nvml()["driver_version"] is None:
        raise NshenvError(f"cuInit gave CUDA error {cuda['status']}")
    return _visible_to_nvml()


@once
def _devices() -> list[Device]:
    if _uses_rocm():
        return list(_value_of(_torch_answers()["devices"]))
    return _nvidia_devices() if _has_nvidia_driver() else []


def numbered_devices() -> list[Device] | None:
    """Return the visible GPUs in CUDA's order; None, and not recorded, where they are of a make that is not read."""
    if not _devices() and _has_other_accelerator():
        not_looked_at()
        return None
    return [{**device, "index": index} for index, device in enumerate(_devices())]


def count() -> int | None:
    found = numbered_devices()
    return None if found is None else len(found)


def is_available() -> bool:
    """Return whether torch can use a GPU; without torch, whether one is visible."""
    if build_facts() is None or _uses_rocm():
        return bool(_devices())
    built_for = build_fact("cuda")
    if not built_for or not _has_nvidia_driver():
        return False
    cuda = _from_cuda()
    # CUDA's runtime works on any driver of its own major version or a later one.
    return bool(cuda["devices"]) and cuda["version"] // 1000 >= int(built_for.partition(".")[0])


def driver_version() -> str | None:
    return _from_nvml()["driver_version"] if _has_nvidia_driver() else None


def _has_rival(wheel: str, library: str, major: int) -> bool:
    """Return whether torch may load another copy than the wheel's: its own, conda's, or one that a variable names."""
    packages = installed().copies
    requires = packages["torch"][0].headers.requires if "torch" in packages else [wheel]
    if not any(item.startswith(wheel) for item in requires):
        return True
    folders = [os.path.join(folder, "lib") for folder in package_folders()]
    folders += filter(None, (environ.text("LD_LIBRARY_PATH") or "").split(os.pathsep))
    wheels = os.path.realpath(packages[wheel][0].location / "nvidia") + os.sep
    paths = (os.path.realpath(f"{folder}/lib{library}.so.{major}") for folder in folders)
    is_on_path = any(os.path.exists(path) and not path.startswith(wheels) for path in paths)
    return is_on_path or f"lib{library}.so" in (environ.text("LD_PRELOAD") or "")


def _owner_of_library(wheel: str, library: str) -> Distribution | None:
    """Return the wheel whose library is on disk. Those for CUDA 12 and 13 install it at the same path."""
    packages = installed().copies
    if wheel not in packages:
        return None
    own = packages[wheel][0]
    siblings = [copies[0] for name, copies in packages.items() if name.startswith(f"nvidia-{library}-cu")]
    if len(siblings) == 1:
        return own
    entries = {}
    for copy in siblings:
        for file in metadata.parsed(metadata.lines_of(copy.metadata_folder) or ()):
            if copy.location == own.location and os.path.basename(file.path).startswith(f"lib{library}.so"):
                entries[copy] = file
    owners = {
        file: copy for copy, file in entries.items() if own in entries and file.path == entries[own].path
    }
    if len(owners) < 2:
        return own
    winner = metadata.the_one_on_disk(list(owners), own.location)
    return owners[winner] if winner else None


def _library_version(library: str, spell: Callable[[int, int, int], object]) -> Any:
    """Return the version that NVIDIA's wheel tells. torch is asked only if it may load another copy."""
    wheel = f"nvidia-{library}-cu{(build_fact('cuda') or '').partition('.')[0]}"
    owner = _owner_of_library(wheel, library)
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", owner.version) if owner else None
    # With no driver, torch loads nothing.
    is_loaded = build_fact("cuda") and _has_nvidia_driver()
    if _uses_rocm() or (is_loaded and (not release or _has_rival(wheel, library, int(release[1])))):
        return _value_of(_torch_answers()[library])
    return spell(*map(int, release.groups())) if release else None


def cudnn_version() -> Any:
    """Return cuDNN's version as torch numbers it."""

    def number(major: int, minor: int, patch: int) -> int:
        return major * (10000 if major >= 9 else 1000) + minor * 100 + patch

    return _library_version("cudnn", number)


def nccl_version() -> Any:
    """Return the version of the NCCL that runs, which need not be the one that torch was compiled with."""
    return _library_version("nccl", "{}.{}.{}".format)

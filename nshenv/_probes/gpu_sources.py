"""Whom to ask about GPUs, and how, so that CUDA's state in this process stays as it is."""

import json
import os
import re
import sys
from typing import Any

from .._model.capture import current, shared
from .._system import process
from .._system.errors import NshenvError
from . import gpu_probe
from .interpreter import interpreter
from .torch import build_facts, imported_torch

Device = dict[str, Any]

NVIDIA_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/nvhost-gpu")
AMD_FILES = ("/dev/kfd",)

# The share of the capture's remaining time that each child may take.
_NVML_TIME_SHARE = 0.4
_TORCH_TIME_SHARE = 0.85


def _has_nvidia_driver() -> bool:
    if any(map(os.path.exists, NVIDIA_FILES)):
        return True
    # Windows and WSL have none of those files. Loading the library does not touch the device.
    import ctypes

    try:
        ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _ask_child(python: str, module: str, path: list[str], time_share: float) -> dict[str, Any]:
    """Run `gpu_probe` in a child process that imports `module` from `path`, and return its answers."""
    label = f"the GPU probe ({module})"
    command = [python, "-B", gpu_probe.__file__, module, *path]
    finished = process.run(command, current().share_of_time(time_share), label=label)
    # An answer counts even if the driver then crashes the child on its way out.
    for line in finished.out.decode(errors="replace").splitlines():
        if line.startswith(gpu_probe.TAG):
            return dict(json.loads(line.removeprefix(gpu_probe.TAG)))
    raise NshenvError(f"{label} failed: {finished.complaint(lines=1)}")


def _answer_to(answers: dict[str, Any], name: str) -> Any:
    """Return the probe's answer to one question, or raise the error that it met."""
    if "error" in answers[name]:
        raise NshenvError(f"the GPU probe failed: {answers[name]['error']}")
    return answers[name]["value"]


def _nvml_answers() -> dict[str, Any] | None:
    if not _has_nvidia_driver():
        return None
    # In a child, because a call into a hung driver cannot be interrupted.
    return _ask_child(sys.executable, "pynvml", [str(entry) for entry in sys.path], _NVML_TIME_SHARE)


def from_nvml(name: str) -> Any:
    """Return NVML's answer to one of the questions in `gpu_probe.ask_nvml`; None with no driver."""
    answers = shared(_nvml_answers)
    return _answer_to(answers, name) if answers else None


def _nvidia_may_work() -> bool:
    try:
        return from_nvml("driver_version") is not None
    except NshenvError:
        return True  # CUDA can work where NVML does not.


def _torch_answers() -> dict[str, Any] | None:
    """Return torch's answers; None without a GPU build of torch and a driver for it.

    Asking initialises CUDA, so a child does it unless this process has initialised CUDA already.
    """
    torch = imported_torch()
    if torch and torch.cuda.is_initialized():
        return gpu_probe.ask_torch(torch)
    build = shared(build_facts) or {}
    has_amd_driver = any(map(os.path.exists, AMD_FILES))
    if (build.get("hip") and has_amd_driver) or (build.get("cuda") and _nvidia_may_work()):
        return _ask_child(interpreter().executable, "torch", interpreter().path, _TORCH_TIME_SHARE)
    return None


def torch_can_answer() -> bool:
    """Return whether there is a GPU build of torch, and a driver for it."""
    return shared(_torch_answers) is not None


def from_torch(name: str) -> Any:
    """Return torch's answer to one of the questions in `gpu_probe.ask_torch`; None if it cannot answer."""
    answers = shared(_torch_answers)
    return _answer_to(answers, name) if answers else None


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
        if device in chosen:
            return []
        chosen.append(device)
    return [{key: value for key, value in device.items() if key != "instances"} for device in chosen]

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


def _ask_child(python: str, module: str, path: list[str], share: float) -> dict[str, Any]:
    label = f"the GPU probe ({module})"
    command = [python, "-B", gpu_probe.__file__, module, *path]
    finished = process.run(command, current().share_of_time(share), label=label)
    # An answer counts even if the driver then crashes the child on its way out.
    for line in finished.out.decode(errors="replace").splitlines():
        if line.startswith(gpu_probe.TAG):
            return dict(json.loads(line.removeprefix(gpu_probe.TAG)))
    raise NshenvError(f"{label} failed: {finished.complaint(lines=1)}")


def _value(answers: dict[str, Any], name: str) -> Any:
    if "error" in answers[name]:
        raise NshenvError(f"the GPU probe failed: {answers[name]['error']}")
    return answers[name]["value"]


def _nvml_answers() -> dict[str, Any] | None:
    if not _has_nvidia_driver():
        return None
    # In a child, because a call into a hung driver cannot be interrupted.
    return _ask_child(sys.executable, "pynvml", [str(entry) for entry in sys.path], share=0.4)


def from_nvml(name: str) -> Any:
    """None with no driver."""
    answers = shared(_nvml_answers)
    return answers and _value(answers, name)


def _nvidia_may_work() -> bool:
    try:
        return from_nvml("driver_version") is not None
    except NshenvError:
        return True  # CUDA can work where NVML does not.


def _torch_answers() -> dict[str, Any] | None:
    torch = imported_torch()
    if torch and torch.cuda.is_initialized():
        return gpu_probe.ask_torch(torch)
    build = shared(build_facts) or {}
    has_amd_driver = any(map(os.path.exists, AMD_FILES))
    if (build.get("hip") and has_amd_driver) or (build.get("cuda") and _nvidia_may_work()):
        return _ask_child(interpreter().executable, "torch", interpreter().path, share=0.85)
    return None


def torch_can_answer() -> bool:
    """Whether there is a GPU build of torch, and a driver for it."""
    return shared(_torch_answers) is not None


def from_torch(name: str) -> Any:
    answers = shared(_torch_answers)
    return answers and _value(answers, name)


def _named_by(entry: str, gpus: list[Device]) -> Device | None:
    if index := re.match(r"\+?[0-9]{1,9}", entry):
        return gpus[int(index[0])] if int(index[0]) < len(gpus) else None
    if entry.startswith("GPU-"):
        matches = [gpu for gpu in gpus if gpu["uuid"].startswith(entry)]
    elif entry.startswith("MIG-"):
        instances = (item for gpu in gpus for item in gpu["instances"].items())
        matches = [device for name, device in instances if name == entry or device["uuid"].startswith(entry)]
    else:
        return None
    return matches[0] if len(matches) == 1 else None


def visible(gpus: list[Device], setting: str | None) -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES as CUDA does: stop at an invalid entry; a repeat hides everything."""
    chosen = gpus if setting is None else []
    for entry in (setting or "").split(","):
        if not (device := _named_by(entry.strip(), gpus)):
            break
        if device in chosen:
            return []
        chosen.append(device)
    return [{key: value for key, value in device.items() if key != "instances"} for device in chosen]

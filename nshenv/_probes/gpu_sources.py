"""Whom to ask about GPUs, and how, so that CUDA's state in this process stays as it is."""

import ctypes
import json
import os
import sys
from typing import Any

from .._model.capture import current, shared
from .._system import process
from .._system.errors import NshenvError
from .._system.time_limit import remaining
from . import gpu_probe
from .gpu_probe import CUDA_LIBRARY, NVML_LIBRARY, ask_cuda, ask_torch
from .interpreter import interpreter
from .torch import imported_torch

NVIDIA_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/nvhost-gpu")
AMD_FILES = ("/dev/kfd",)

# The share of the capture's remaining time that each child may take.
_DRIVER_TIME_SHARE = 0.5
_TORCH_TIME_SHARE = 0.85
_SHARE_FOR_QUESTIONS = 0.8
"""Of a child's time. The rest is for starting, and for saying what it has."""


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)  # This does not touch the device.
    except OSError:
        return False
    return True


def has_nvidia_driver() -> bool:
    """Return whether there is a driver to ask. Windows and WSL have its libraries and none of its files."""
    return any(map(os.path.exists, NVIDIA_FILES)) or _can_load(NVML_LIBRARY) or _can_load(CUDA_LIBRARY)


def has_amd_driver() -> bool:
    return any(map(os.path.exists, AMD_FILES))


def _has_started_cuda() -> bool:
    torch = imported_torch()
    return bool(torch and torch.cuda.is_initialized())


def _ask_child(python: list[str], whom: list[str], path: list[str], time_share: float) -> dict[str, Any]:
    """Run `gpu_probe` in a child process that imports from `path`, and return its answers."""
    label, deadline = f"the GPU probe ({', '.join(whom)})", current().share_of_time(time_share)
    seconds = max(remaining(deadline) * _SHARE_FOR_QUESTIONS, 0.5)
    command = [*python, "-B", gpu_probe.__file__, ",".join(whom), str(seconds), *path]
    finished = process.run(command, deadline, label=label)
    for line in finished.out.decode(errors="replace").splitlines():
        if line.startswith(gpu_probe.TAG):
            return dict(json.loads(line.removeprefix(gpu_probe.TAG)))
    raise NshenvError(f"{label} failed: {finished.complaint(lines=1)}")


def _value_of(answer: dict[str, Any]) -> Any:
    """Return an answer's value, or raise the error that the probe met."""
    if "failure_of_child" in answer:
        raise NshenvError(answer["failure_of_child"])  # It names the probe already.
    if "error" in answer:
        raise NshenvError(f"the GPU probe failed: {answer['error']}")
    return answer["value"]


def _driver_answers() -> dict[str, Any]:
    """Ask in a bare child, since `cuInit` spoils a later fork and a call into a hung driver cannot be interrupted."""
    python, path = [sys.executable, "-I", "-S"], [str(entry) for entry in sys.path]
    if _has_started_cuda():
        return _ask_child(python, ["nvml"], path, _DRIVER_TIME_SHARE)
    try:
        return _ask_child(python, ["cuda", "nvml"], path, _DRIVER_TIME_SHARE)
    except NshenvError as error:
        # CUDA may have crashed the child, and NVML can answer without it.
        answers = _ask_child(python, ["nvml"], path, _DRIVER_TIME_SHARE)
        return {"cuda": {"failure_of_child": str(error)}, **answers}


def from_cuda() -> dict[str, Any]:
    """Return the answer of `gpu_probe.ask_cuda`.

    A process that has started CUDA asks for itself, since its variables may have changed since then.
    """
    return shared(ask_cuda) if _has_started_cuda() else dict(_value_of(shared(_driver_answers)["cuda"]))


def from_nvml() -> dict[str, Any]:
    """Return the answer of `gpu_probe.ask_nvml`."""
    return dict(_value_of(shared(_driver_answers)["nvml"]))


def _torch_answers() -> dict[str, Any]:
    if _has_started_cuda():
        return ask_torch()
    answers = _ask_child([interpreter().executable], ["torch"], interpreter().path, _TORCH_TIME_SHARE)
    return dict(_value_of(answers["torch"]))


def from_torch(name: str) -> Any:
    """Return one answer of `gpu_probe.ask_torch`. Until this process has started CUDA, a child imports torch."""
    return _value_of(shared(_torch_answers)[name])

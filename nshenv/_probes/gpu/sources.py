"""Whom to ask about GPUs, and how, so that CUDA's state in this process stays as it is."""

import ctypes
import json
import os
import sys
from typing import Any

from ..._model.capture import current, shared
from ..._system import process
from ..._system.errors import NshenvError
from ..._system.time_limit import half_of, most_of, remaining
from ..interpreter import interpreter
from ..torch import imported_torch
from . import probe
from .probe import CUDA_LIBRARY, NVML_LIBRARY, ask_cuda, ask_torch

NVIDIA_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/nvhost-gpu")
AMD_FILES = ("/dev/kfd",)


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)  # This does not touch the device.
    except OSError:
        return False
    return True


def has_nvidia_driver() -> bool:
    """Return whether there is a driver to ask. WSL has its libraries and none of its files."""
    return any(map(os.path.exists, NVIDIA_FILES)) or _can_load(NVML_LIBRARY) or _can_load(CUDA_LIBRARY)


def has_amd_driver() -> bool:
    """Return whether ROCm's driver is there."""
    return any(map(os.path.exists, AMD_FILES))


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
    for line in finished.out.decode(errors="replace").splitlines():
        if line.startswith(probe.TAG):
            return dict(json.loads(line.removeprefix(probe.TAG)))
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
    python = [sys.executable, "-I", "-S"]
    path = [str(entry) for entry in sys.path]
    if _has_started_cuda():
        return _ask_child(python, ["nvml"], path, half_of(current().deadline))
    try:
        return _ask_child(python, ["cuda", "nvml"], path, half_of(current().deadline))
    except NshenvError as error:
        # CUDA may have crashed the child, and NVML can answer without it.
        answers = _ask_child(python, ["nvml"], path, half_of(current().deadline))
        return {"cuda": {"failure_of_child": str(error)}, **answers}


def from_cuda() -> dict[str, Any]:
    """Return the answer of `probe.ask_cuda`.

    A process that has started CUDA asks for itself, since its variables may have changed since then.
    """
    return shared(ask_cuda) if _has_started_cuda() else dict(_value_of(shared(_driver_answers)["cuda"]))


def from_nvml() -> dict[str, Any]:
    """Return the answer of `probe.ask_nvml`."""
    return dict(_value_of(shared(_driver_answers)["nvml"]))


def _torch_answers() -> dict[str, Any]:
    if _has_started_cuda():
        return ask_torch()
    answers = _ask_child(
        [interpreter().executable], ["torch"], interpreter().path, most_of(current().deadline)
    )
    return dict(_value_of(answers["torch"]))


def from_torch(name: str) -> Any:
    """Return one answer of `probe.ask_torch`. Until this process has started CUDA, a child imports torch."""
    return _value_of(shared(_torch_answers)[name])

"""Questions for torch and NVML.

This file also runs as a script in an interpreter that has no nshenv, so it imports the standard
library only, and its syntax suits older Pythons. The script's arguments are the module to ask, `torch`
or `pynvml`, and then the entries of the path to import it from. It prints `TAG` and the answers as JSON.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

TAG = "nshenv-gpu:"


def _answer_each(**questions: Callable[[], Any]) -> dict[str, Any]:
    """Return each question's answer as `{"value": ...}` or `{"error": ...}`, since any can fail alone."""
    answers = {}
    for name, question in questions.items():
        try:
            answers[name] = {"value": question()}
        except Exception as error:
            answers[name] = {"error": f"{type(error).__name__}: {error}"}
    return answers


def _prefixed_uuid(uuid: str) -> str | None:
    """Return a UUID from torch with the prefix that NVML and CUDA_VISIBLE_DEVICES use, which torch omits."""
    if not uuid:
        return None
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"


def _torch_device(torch: Any, index: int) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(index)
    names = ("name", "total_memory", "major", "minor", "multi_processor_count")
    uuid = str(getattr(properties, "uuid", ""))
    return {
        **{name: getattr(properties, name) for name in names},
        "uuid": _prefixed_uuid(uuid),
        "source": "torch",
    }


def _nccl_version(torch: Any) -> str | None:
    """Return NCCL's version as `major.minor.patch`; None in builds without it, as for Windows and Jetson."""
    if not hasattr(torch._C, "_nccl_version"):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()[:3]))


def ask_torch(torch: Any) -> dict[str, Any]:
    """Return torch's answers about the visible GPUs and their libraries. Asking initialises CUDA."""

    def devices() -> list[dict[str, Any]]:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        return [_torch_device(torch, index) for index in range(count)]

    return _answer_each(
        is_available=lambda: bool(torch.cuda.is_available()),
        devices=devices,
        cudnn_version=lambda: torch.backends.cudnn.version(),
        nccl_version=lambda: _nccl_version(torch),
    )


def _as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _nvml_device(nvml: Any, handle: Any, parent: Any) -> dict[str, Any]:
    """Return the facts of a GPU or a MIG instance. `parent` is the instance's GPU, or the GPU itself."""
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(parent)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    except nvml.NVMLError:
        memory = None  # Unified memory, or the parent of MIG instances.
    return {
        "name": _as_text(nvml.nvmlDeviceGetName(handle)),
        "total_memory": memory,
        "major": major,
        "minor": minor,
        "uuid": _as_text(nvml.nvmlDeviceGetUUID(handle)),
        "source": "nvml",
    }


def _mig_instances(nvml: Any, parent: Any) -> dict[str, dict[str, Any]]:
    """Return a GPU's MIG instances by their older names.

    Those have the form `MIG-<GPU's UUID>/<GPU instance>/<compute instance>`.
    """
    try:
        slots = nvml.nvmlDeviceGetMaxMigDeviceCount(parent)
    except nvml.NVMLError:
        return {}
    instances = {}
    for slot in range(slots):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
        except nvml.NVMLError:
            continue  # An empty slot.
        gpu_instance = nvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = nvml.nvmlDeviceGetComputeInstanceId(handle)
        name = f"MIG-{_as_text(nvml.nvmlDeviceGetUUID(parent))}/{gpu_instance}/{compute_instance}"
        instances[name] = _nvml_device(nvml, handle, parent)
    return instances


def ask_nvml(nvml: Any) -> dict[str, Any]:
    """Return NVML's answers about the driver and all the host's GPUs, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value not in (nvml.NVML_ERROR_DRIVER_NOT_LOADED, nvml.NVML_ERROR_LIBRARY_NOT_FOUND):
            raise
        return _answer_each(driver_version=lambda: None, devices=list)

    def devices() -> list[dict[str, Any]]:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return [{**_nvml_device(nvml, gpu, gpu), "instances": _mig_instances(nvml, gpu)} for gpu in handles]

    return _answer_each(driver_version=lambda: _as_text(nvml.nvmlSystemGetDriverVersion()), devices=devices)


if __name__ == "__main__":
    module, *import_path = sys.argv[1:]
    sys.path[:] = import_path
    ask = ask_torch if module == "torch" else ask_nvml
    print("\n" + TAG + json.dumps(ask(__import__(module))), flush=True)

"""Questions for the CUDA driver, NVML and torch.

This file also runs as a script in an interpreter that has no nshenv, so it imports the standard
library only, and its syntax suits older Pythons. The script's arguments are whom to ask, joined by commas,
the seconds that they have, and the entries of the path to import from. It prints `TAG` and the answers as JSON.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

TAG = "nshenv-gpu:"
CUDA_LIBRARY = "libcuda.so.1"
NVML_LIBRARY = "libnvidia-ml.so.1"

# From cuda.h: the attributes of a device.
_ATTRIBUTES = {"multi_processor_count": 16, "major": 75, "minor": 76}
_NAME_SIZE, _UUID_SIZE = 256, 16


def _answer(question: Callable[[], Any]) -> dict[str, Any]:
    """Return `{"value": ...}` or `{"error": ...}`, since any question can fail alone."""
    try:
        return {"value": question()}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _call(function: Any, *arguments: Any) -> None:
    status = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} gave CUDA error {status}")


def _integer_from(function: Any, *arguments: int) -> int:
    """Return what a function of the driver writes to the `int *` that is its first argument."""
    result = ctypes.c_int()
    _call(function, ctypes.byref(result), *arguments)
    return result.value


def _cuda_device(cuda: Any, ordinal: int) -> dict[str, Any]:
    device = _integer_from(cuda.cuDeviceGet, ordinal)
    name, uuid = ctypes.create_string_buffer(_NAME_SIZE), ctypes.create_string_buffer(_UUID_SIZE)
    memory = ctypes.c_size_t()
    _call(cuda.cuDeviceGetName, name, _NAME_SIZE, device)
    _call(cuda.cuDeviceTotalMem_v2, ctypes.byref(memory), device)
    # The second version, from CUDA 11.4, tells a MIG instance from its GPU.
    _call(getattr(cuda, "cuDeviceGetUuid_v2", None) or cuda.cuDeviceGetUuid, uuid, device)
    digits = uuid.raw.hex()
    return {
        "name": name.value.decode(errors="replace"),
        "total_memory": memory.value,
        **{key: _integer_from(cuda.cuDeviceGetAttribute, code, device) for key, code in _ATTRIBUTES.items()},
        "uuid": "-".join(("GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])),
        "source": "cuda",
    }


def ask_cuda() -> dict[str, Any]:
    """Return the devices that CUDA can use, in its order, and the CUDA version that the driver supports.

    Asking initialises the driver, after which a forked process cannot use it. It makes no context.
    """
    try:
        cuda = ctypes.CDLL(CUDA_LIBRARY)
    except OSError:
        return {"devices": [], "version": 0, "status": None}
    status = cuda.cuInit(0)
    if status:
        return {"devices": [], "version": 0, "status": status}
    devices = [_cuda_device(cuda, ordinal) for ordinal in range(_integer_from(cuda.cuDeviceGetCount))]
    return {"devices": devices, "version": _integer_from(cuda.cuDriverGetVersion), "status": 0}


def _text_from(function: Any, *arguments: Any) -> str:
    try:
        text = function(*arguments)
    except UnicodeDecodeError as error:
        text = error.object  # pynvml decodes strictly.
    # An older package with a module of the same name may shadow nvidia-ml-py, and gives bytes.
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def _nvml_device(nvml: Any, handle: Any, parent: Any) -> dict[str, Any]:
    """Return the facts of a GPU or a MIG instance. `parent` is the instance's GPU, or the GPU itself."""
    major = minor = None
    if hasattr(nvml, "nvmlDeviceGetCudaComputeCapability"):  # nvidia-ml-py3 lacks it.
        major, minor = nvml.nvmlDeviceGetCudaComputeCapability(parent)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    except nvml.NVMLError:
        memory = None  # Unified memory, or the parent of MIG instances.
    return {
        "name": _text_from(nvml.nvmlDeviceGetName, handle),
        "total_memory": memory,
        "major": major,
        "minor": minor,
        "uuid": _text_from(nvml.nvmlDeviceGetUUID, handle),
        "source": "nvml",
    }


def _mig_instances(nvml: Any, parent: Any) -> dict[str, dict[str, Any]]:
    """Return a GPU's MIG instances by their older names: `MIG-<GPU's UUID>/<GPU instance>/<compute instance>`."""
    try:
        slots = nvml.nvmlDeviceGetMaxMigDeviceCount(parent)
    except (nvml.NVMLError, AttributeError):  # A pynvml from before MIG lacks the function.
        return {}
    instances = {}
    for slot in range(slots):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(parent, slot)
        except nvml.NVMLError:
            continue  # An empty slot.
        gpu_instance = nvml.nvmlDeviceGetGpuInstanceId(handle)
        compute_instance = nvml.nvmlDeviceGetComputeInstanceId(handle)
        name = f"MIG-{_text_from(nvml.nvmlDeviceGetUUID, parent)}/{gpu_instance}/{compute_instance}"
        instances[name] = _nvml_device(nvml, handle, parent)
    return instances


def _nvml_gpu(nvml: Any, index: int) -> dict[str, Any]:
    """Return one of the host's GPUs. One that is lost or forbidden keeps its place, with an `error`."""
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        return {**_nvml_device(nvml, handle, handle), "instances": _mig_instances(nvml, handle)}
    except nvml.NVMLError as error:
        return {"uuid": "", "instances": {}, "error": f"GPU {index} cannot be read: {error}"}


def ask_nvml() -> dict[str, Any]:
    """Return the driver's version and all the host's GPUs, whatever CUDA_VISIBLE_DEVICES says."""
    nvml = __import__("pynvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        if error.value not in (nvml.NVML_ERROR_DRIVER_NOT_LOADED, nvml.NVML_ERROR_LIBRARY_NOT_FOUND):
            raise
        return {"driver_version": None, "devices": []}
    return {
        "driver_version": _text_from(nvml.nvmlSystemGetDriverVersion),
        "devices": [_nvml_gpu(nvml, index) for index in range(nvml.nvmlDeviceGetCount())],
    }


def _torch_devices(torch: Any) -> list[dict[str, Any]]:
    if not torch.cuda.is_available():
        return []
    torch.cuda.init()  # Until then, torch counts devices by another library, and may count otherwise.
    devices = []
    for properties in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        device = {name: getattr(properties, name) for name in ("name", "total_memory", *_ATTRIBUTES)}
        uuid = str(getattr(properties, "uuid", ""))
        if uuid:  # torch omits the prefix that the lists of visible devices use.
            device["uuid"] = uuid if uuid.startswith("GPU-") else f"GPU-{uuid}"
        devices.append({**device, "source": "torch"})
    return devices


def _cudnn_version(torch: Any) -> int | None:
    """Return the version of the cuDNN that torch runs with; None in builds without it.

    `cudnn.version()` checks only on its first call that the version suits torch, and that error is the job's to get.
    """
    binding = torch.backends.cudnn._cudnn
    return None if binding is None else int(binding.getVersionInt())


def _nccl_version(torch: Any) -> str | None:
    """Return the version of the NCCL that torch runs with; None in builds without it, as for Jetson."""
    if not hasattr(torch._C, "_nccl_version"):
        return None
    try:
        loaded = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:
        # It is linked into torch, so the version that torch was compiled with is the one that runs.
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    number = _integer_from(loaded.ncclGetVersion)
    major, rest = divmod(number, 10000 if number >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def ask_torch() -> dict[str, Any]:
    """Return torch's answers about the visible GPUs and their libraries. Asking initialises CUDA."""
    torch = __import__("torch")
    return {
        "devices": _answer(lambda: _torch_devices(torch)),
        "cudnn": _answer(lambda: _cudnn_version(torch)),
        "nccl": _answer(lambda: _nccl_version(torch)),
    }


def _ask_side_by_side(names: list[str], seconds: float) -> dict[str, Any]:
    """Return each one's answer. Each has a thread, so that one which hangs does not cost the other's."""
    questions = {"cuda": ask_cuda, "nvml": ask_nvml, "torch": ask_torch}
    answers = {name: {"error": "there was no answer within the time limit"} for name in names}

    def ask(name: str) -> None:
        answers[name] = _answer(questions[name])

    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=ask, args=(name,), daemon=True) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(answers)


if __name__ == "__main__":
    whom, time_limit, *import_path = sys.argv[1:]
    sys.path[:] = import_path
    answers = _ask_side_by_side(whom.split(","), min(float(time_limit), 3600))
    print("\n" + TAG + json.dumps(answers), flush=True)
    os._exit(0)  # A driver's own clean-up may hang or crash.

"""A stand-in for a GPU build of torch, on the stand-in driver. STANDIN_TORCH picks a fault."""

import ctypes
import os
import time
import uuid
from types import SimpleNamespace

with open(os.environ["STANDIN_LOG"] + "-torch", "a") as _log:
    print(os.getpid(), file=_log)

_FAULT = os.environ.get("STANDIN_TORCH")
_driver = ctypes.CDLL(os.environ.get("STANDIN_ROCM", "libcuda.so.1"))
_initialised = []
_cudnn_calls = []


def _integer(function, *arguments):
    result = ctypes.c_int()
    function(ctypes.byref(result), *arguments)
    return result.value


def _is_available():
    if _FAULT == "hang":
        time.sleep(600)
    if _FAULT == "crash":
        os._exit(134)
    return _driver.cuInit(0) == 0


def _initialise():
    assert _is_available()
    _initialised.append(True)


def _device_count():
    """Until CUDA starts, torch counts by NVML, which under MIG gives another number."""
    return _integer(_driver.cuDeviceGetCount) if _initialised or _FAULT != "miscount" else 7


def _properties(index):
    _initialise()
    device, name, memory = (
        _integer(_driver.cuDeviceGet, index),
        ctypes.create_string_buffer(99),
        ctypes.c_size_t(),
    )
    identity = ctypes.create_string_buffer(16)
    _driver.cuDeviceGetName(name, 99, device)
    _driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    _driver.cuDeviceGetUuid_v2(identity, device)
    attributes = {"multi_processor_count": 16, "major": 75, "minor": 76}
    return SimpleNamespace(
        name=name.value.decode(),
        total_memory=memory.value,
        uuid=uuid.UUID(bytes=identity.raw),
        **{key: _integer(_driver.cuDeviceGetAttribute, number, device) for key, number in attributes.items()},
    )


def _cudnn_version():
    """As in torch, only the first call checks that the version suits the build."""
    _cudnn_calls.append(True)
    if _FAULT == "cudnn" and len(_cudnn_calls) == 1:
        raise RuntimeError("cuDNN version incompatibility")
    return 90100


_C = SimpleNamespace(_nccl_version=None)
cuda = SimpleNamespace(
    init=_initialise,
    is_initialized=lambda: bool(_initialised),
    is_available=_is_available,
    device_count=_device_count,
    get_device_properties=_properties,
    nccl=SimpleNamespace(version=lambda: (2, 21, 5)),
)
backends = SimpleNamespace(
    cuda=SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False)),
    cudnn=SimpleNamespace(
        version=_cudnn_version,
        _cudnn=SimpleNamespace(getVersionInt=lambda: 90100),
        allow_tf32=True,
        benchmark=False,
        deterministic=False,
    ),
)
get_float32_matmul_precision = "highest".lower
get_default_dtype = "torch.float32".lower
are_deterministic_algorithms_enabled = bool
get_num_threads = os.cpu_count

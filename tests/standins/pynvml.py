"""A stand-in for NVML: two GPUs, the second with a MIG instance. STANDIN_NVML picks a fault."""

import os
import time
from types import SimpleNamespace

NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND = 9, 12

_MIG = SimpleNamespace(name=b"NVIDIA A100 MIG 1g.10gb", uuid="MIG-bb21", total=10 << 30)
_GPUS = [
    SimpleNamespace(
        name=os.environ.get("STANDIN_GPU", "NVIDIA H100"), uuid="GPU-aa01", total=80 << 30, cc=(9, 0)
    ),
    SimpleNamespace(name="NVIDIA A100", uuid="GPU-aa11", total=80 << 30, cc=(8, 0)),
]


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def nvmlInit():
    fault = os.environ.get("STANDIN_NVML")
    if fault == "hang":
        time.sleep(600)
    if fault:
        raise NVMLError(int(fault))


def nvmlDeviceGetMaxMigDeviceCount(gpu):
    if gpu is _GPUS[0]:
        raise NVMLError(3)
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot):
    if slot != 2:
        raise NVMLError(6)
    return _MIG


_ANSWERS = {
    "nvmlSystemGetDriverVersion": lambda: "580.65.06",
    "nvmlDeviceGetCount": lambda: len(_GPUS),
    "nvmlDeviceGetHandleByIndex": lambda index: _GPUS[index],
    "nvmlDeviceGetName": lambda gpu: gpu.name,
    "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
    "nvmlDeviceGetMemoryInfo": lambda gpu: gpu,
    "nvmlDeviceGetCudaComputeCapability": lambda gpu: gpu.cc,
    "nvmlDeviceGetGpuInstanceId": lambda instance: 5,
    "nvmlDeviceGetComputeInstanceId": lambda instance: 0,
}
globals().update(_ANSWERS)

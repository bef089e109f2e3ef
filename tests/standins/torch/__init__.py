"""A stand-in for a GPU build of torch. STANDIN_TORCH picks a fault; STANDIN_LOG notes who initialised CUDA."""

import os
import time
from types import SimpleNamespace

_FAULT = os.environ.get("STANDIN_TORCH")
_GPUS = {"0": ("NVIDIA H100", 9, 0, 132), "1": ("NVIDIA A100", 8, 0, 108)}
_initialised = []


def _visible():
    return [] if _FAULT == "no devices" else os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")


def _initialise():
    with open(os.environ["STANDIN_LOG"], "a") as log:
        print(os.getpid(), file=log)
    if _FAULT == "hang":
        time.sleep(600)
    if _FAULT == "crash":
        os.abort()
    _initialised.append(True)


def _is_available():
    _initialise()
    return bool(_visible())


def _properties(index):
    _initialise()
    number = _visible()[index]
    name, major, minor, count = _GPUS[number]
    return SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        multi_processor_count=count,
        total_memory=79 << 30,
        uuid=f"aa{number}1",
    )


def _cudnn_version():
    _initialise()
    if _FAULT == "cudnn":
        raise RuntimeError("cuDNN version incompatibility")
    return 90100


_C = SimpleNamespace(_nccl_version=None)
cuda = SimpleNamespace(
    init=_initialise,
    is_initialized=lambda: bool(_initialised),
    is_available=_is_available,
    device_count=lambda: len(_visible()),
    get_device_properties=_properties,
    nccl=SimpleNamespace(version=lambda: (2, 21, 5)),
)
backends = SimpleNamespace(
    cuda=SimpleNamespace(matmul=SimpleNamespace(allow_tf32=False)),
    cudnn=SimpleNamespace(version=_cudnn_version, allow_tf32=True, benchmark=False, deterministic=False),
)
get_float32_matmul_precision = "highest".lower
get_default_dtype = "torch.float32".lower
are_deterministic_algorithms_enabled = bool
get_num_threads = os.cpu_count

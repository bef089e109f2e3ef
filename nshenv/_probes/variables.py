"""The environment variables that are recorded."""

import os
from collections.abc import Collection, Mapping

from .._model.markers import KeyKinds, Kind
from .._observer.variables import unwatched
from .._secrets.redaction import own_secrets, redact_value

_RECORDED_PREFIXES = (
    "CUDA_", "CUDNN_", "CUBLAS_", "CUBLASLT_", "NVIDIA_", "NCCL_", "GLOO_", "ROCM_", "ROCR_", "HIP_", "HSA_",
    "RCCL_", "MIOPEN_", "OMP_", "MKL_", "OPENBLAS_", "TORCH_", "PYTORCH_", "TORCHINDUCTOR_", "TORCHDYNAMO_",
)  # fmt: skip
_RECORDED_NAMES = frozenset(
    (
        "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "MASTER_ADDR", "MASTER_PORT", "RANK",
        "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "TOKENIZERS_PARALLELISM",
    )
)  # fmt: skip
_NAMES_THAT_CHANGE_RESULTS = (
    "CUBLAS_WORKSPACE_CONFIG",
    "MKL_CBWR",
    "NCCL_ALGO",
    "NVIDIA_TF32_OVERRIDE",
    "PYTHONHASHSEED",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)
# Caps on the instruction set, and thread counts. The first release recorded these by their prefixes.
_NAMES_THAT_CHANGE_ROUNDING = (
    "MKL_ENABLE_INSTRUCTIONS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS",
)  # fmt: skip
_NAMES_SINCE_FORMAT_2 = (
    "ATEN_CPU_CAPABILITY", "DNNL_DEFAULT_FPMATH_MODE", "DNNL_MAX_CPU_ISA", "NPY_DISABLE_CPU_FEATURES",
    "NPY_ENABLE_CPU_FEATURES", "ONEDNN_DEFAULT_FPMATH_MODE", "ONEDNN_MAX_CPU_ISA",
)  # fmt: skip
# The time zone and the locale. Python sets `LC_CTYPE` itself, so that one would tell of Python and not of the job.
_NAMES_SINCE_FORMAT_3 = ("LANG", "LC_ALL", "LC_COLLATE", "LC_NUMERIC", "TZ")
VARIABLE_KINDS = KeyKinds(
    dict.fromkeys(_NAMES_THAT_CHANGE_RESULTS, Kind.NUMERICS)
    | dict.fromkeys(
        (*_NAMES_THAT_CHANGE_ROUNDING, *_NAMES_SINCE_FORMAT_2, *_NAMES_SINCE_FORMAT_3), Kind.ROUNDING
    ),
    since=dict.fromkeys(_NAMES_SINCE_FORMAT_2, 2) | dict.fromkeys(_NAMES_SINCE_FORMAT_3, 3),
)


def masked(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables sorted by name, with their credentials masked."""
    secrets = own_secrets()
    return {name: redact_value(name, value, secrets) for name, value in sorted(variables.items())}


def read_variables(more: Collection[str]) -> dict[str, str]:
    """Return the usual variables and those named in `more`, where they are set, without secrets."""
    wanted = {*_RECORDED_NAMES, *VARIABLE_KINDS.kinds, *more}
    variables = unwatched(os.environ).items()
    return masked(
        {name: value for name, value in variables if name in wanted or name.startswith(_RECORDED_PREFIXES)}
    )

"""Reading torch's seed and switches, without importing it."""

from __future__ import annotations

import os

from . import variables
from .patches import imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ATTENTION_BACK_ENDS = ("flash", "mem_efficient", "math", "cudnn")
_LARGEST_CHOSEN_SEED = 1 << 32
"""torch's own choice has 64 random bits. People's have 32 at most."""


def _allows_tf32(backend: Any, operator: str | None = None) -> Any:
    """Return whether one of torch's back ends, or one operator of it, may use TF32."""
    try:
        return backend.allow_tf32
    except RuntimeError:
        # torch refuses to read the old switch once the new one disagrees, and the new one decides.
        return (getattr(backend, operator) if operator else backend).fp32_precision == "tf32"


def _matmul_precision(torch: Any) -> Any:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        # As above. The old switch set the new ones of both back ends.
        chosen = {torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision}
        return "medium" if "bf16" in chosen else "high" if "tf32" in chosen else "highest"


def _attention_backends(torch: Any) -> list[str]:
    tests = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled", None) for name in _ATTENTION_BACK_ENDS}
    return [name for name, is_enabled in tests.items() if is_enabled and is_enabled()]


# How to read each run-time switch, given the module. The names are those of the record's fields.
SWITCHES: dict[str, Callable[[Any], Any]] = {
    "matmul_allow_tf32": lambda torch: _allows_tf32(torch.backends.cuda.matmul),
    "cudnn_allow_tf32": lambda torch: _allows_tf32(torch.backends.cudnn, "conv"),
    "float32_matmul_precision": _matmul_precision,
    "deterministic_algorithms": lambda torch: torch.are_deterministic_algorithms_enabled(),
    "cudnn_benchmark": lambda torch: torch.backends.cudnn.benchmark,
    "cudnn_deterministic": lambda torch: torch.backends.cudnn.deterministic,
    "default_dtype": lambda torch: str(torch.get_default_dtype()),
    "mkldnn_enabled": lambda torch: torch.backends.mkldnn.enabled,
    "attention_backends": _attention_backends,
}


def is_first_rank() -> bool:
    """Return whether this process is rank 0 of its process group or, with none, by its variables."""
    distributed = imported("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return variables.is_first_rank(os.environ)


def read(own_seed: int | None, *, is_settled: bool) -> dict[str, object] | None:
    """Return torch's seed and switches; None without torch, or in a loader's worker, which is given its own.

    Args:
        own_seed: The seed that torch chose for itself, if its import was seen.
        is_settled: Whether to ask for the threads too, which fixes their number.
    """
    torch = imported("torch")
    data = imported("torch.utils.data")
    if not hasattr(torch, "default_generator") or (data and data.get_worker_info()):
        return None
    seed = torch.default_generator.initial_seed()
    is_seeded = seed < _LARGEST_CHOSEN_SEED if own_seed is None else seed != own_seed
    switches = {name: read_switch(torch) for name, read_switch in SWITCHES.items()}
    if is_settled:
        switches["num_threads"] = torch.get_num_threads()
    return {"seed": seed if is_seeded else None, "switches": switches}

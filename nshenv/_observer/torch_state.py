"""Following torch without importing it: its seed and switches, and audit hooks that get along with it."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from types import CodeType
    from typing import Any

_ATTENTION_BACK_ENDS = ("flash", "mem_efficient", "math", "cudnn")


def _imported(name: str) -> Any:
    """Return a module if its import has finished; else None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _hide_from_compiler(code: CodeType) -> bool:
    """Tell torch.compile, once it is imported, to leave a function and its callees alone. Return whether it is."""
    frames = _imported("torch._dynamo.eval_frame")
    if frames is None:
        return False
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames.FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames.FrameExecStrategy(skip, skip))
    elif hasattr(frames, "skip_code"):
        frames.skip_code(code)
    return True


def _audit_saves() -> bool:
    """Have `torch.save`, which writes from C++, raise the audit event for its file. Return whether it does."""
    serialization = _imported("torch.serialization")
    open_writer: Any = getattr(serialization, "_open_zipfile_writer", None)

    def auditing(target: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(target, (str, os.PathLike)):
            sys.audit("open", target, "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return open_writer(target, *arguments, **options)

    if open_writer:
        serialization._open_zipfile_writer = auditing
    return serialization is not None


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether an exception came out of a function that was given the frame which it interrupted."""
    step = error.__traceback__
    while step and step.tb_next:
        given = list(step.tb_next.tb_frame.f_locals.values())
        given += [item for value in given if type(value) is tuple for item in value]
        if any(value is step.tb_frame for value in given):
            return True
        step = step.tb_next
    return False


_awaiting_torch: list[Callable[[], bool]] = [_audit_saves]


def _meet_torch() -> None:
    try:
        _awaiting_torch[:] = [step for step in _awaiting_torch if not step()]
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        _awaiting_torch.clear()  # A torch with other internals is no reason to end the job.


def add_audit_hook(listener: Callable[[str, Any], None], events: Container[str] | None = None) -> None:
    """Add a hook for some audit events, or all. It also hears of `torch.save`, and torch.compile leaves it alone."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        # Python calls this for every audit event, even `id`, so it does no more than it must.
        if event == "import" and _awaiting_torch and "torch" in sys.modules:
            _meet_torch()
        if events is None or event in events:
            listener(event, arguments)

    _awaiting_torch.append(lambda: _hide_from_compiler(hook.__code__))
    _meet_torch()
    sys.addaudithook(hook)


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


class TorchState:
    """torch's seed and switches in this process."""

    def __init__(self) -> None:
        self._own_seed: int | None = None
        """The seed that torch chose for itself as it was imported."""
        self._came_late = _imported("torch") is not None

    def notice_import(self) -> None:
        if self._own_seed is None and not self._came_late:
            generator = getattr(sys.modules.get("torch._C"), "default_generator", None)
            self._own_seed = None if generator is None else generator.initial_seed()

    def read(self, *, is_settled: bool) -> dict[str, object] | None:
        """Return the state; None without torch, or in a loader's worker, which is given its own.

        Asking for the threads fixes their number, so that waits until the process `is_settled`.
        """
        torch = _imported("torch")
        data = _imported("torch.utils.data")
        if not hasattr(torch, "default_generator") or (data and data.get_worker_info()):
            return None
        seed = torch.default_generator.initial_seed()
        # torch's own choice has 64 random bits. People's have 32 at most.
        is_seeded = seed < 1 << 32 if self._own_seed is None else seed != self._own_seed
        switches = {name: read(torch) for name, read in SWITCHES.items()}
        if is_settled:
            switches["num_threads"] = torch.get_num_threads()
        return {"seed": seed if is_seeded else None, "switches": switches}

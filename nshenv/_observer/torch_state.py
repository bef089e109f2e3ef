"""Following torch in a watched process, without importing it."""

from __future__ import annotations

import os
import sys

from .torch_switches import SWITCHES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any


def _imported(name: str) -> Any:
    """Return a module if its import has finished; else None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def hide_from_compiler(code: CodeType) -> bool:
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


def report_saves(on_write: Callable[[Any], None]) -> bool:
    """Have `torch.save`, which writes from C++ and so raises no audit event, name its file. Return whether it does."""
    serialization = _imported("torch.serialization")
    if serialization is None:
        return False
    open_writer = getattr(serialization, "_open_zipfile_writer", None)

    def reporting(target: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(target, (str, os.PathLike)):
            on_write(target)
        return open_writer(target, *arguments, **options)  # type: ignore[misc]

    if open_writer:
        serialization._open_zipfile_writer = reporting
    return True


def add_audit_hook(listener: Callable[[str, tuple[Any, ...]], None]) -> None:
    """Add an audit hook that also hears of `torch.save`, and that torch.compile leaves alone."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "import" and awaiting_torch and "torch" in sys.modules:
            meet_torch()
        listener(event, arguments)

    def meet_torch() -> None:
        try:
            awaiting_torch[:] = [step for step in awaiting_torch if not step()]
        except Exception:
            awaiting_torch.clear()  # A torch with other internals is no reason to end the job.

    awaiting_torch: list[Callable[[], bool]] = [
        lambda: report_saves(lambda path: listener("open", (path, "wb", 0))),
        lambda: hide_from_compiler(hook.__code__),
    ]
    meet_torch()
    sys.addaudithook(hook)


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

    def _is_seeded(self, seed: int) -> bool:
        # torch's own choice has 64 random bits. People's have 32 at most.
        return seed < 1 << 32 if self._own_seed is None else seed != self._own_seed

    def read(self, *, is_settled: bool) -> dict[str, object] | None:
        """Return the state; None without torch, or in a loader's worker, which is given its own.

        Asking for the threads fixes their number, so that waits until the process `is_settled`.
        """
        torch, data = _imported("torch"), _imported("torch.utils.data")
        if not hasattr(torch, "default_generator") or (data and data.get_worker_info()):
            return None
        seed = torch.default_generator.initial_seed()
        switches = {name: read(torch) for name, read in SWITCHES.items()}
        if is_settled:
            switches["num_threads"] = torch.get_num_threads()
        return {"seed": seed if self._is_seeded(seed) else None, "switches": switches}

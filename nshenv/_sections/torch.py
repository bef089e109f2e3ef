"""torch's build, read from its files, and its switches, read only if it is already imported."""

import os
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any

from typing_extensions import Self

from .._model import capture
from .._model.capture import current, not_looked_at, shared
from .._model.markers import Kind
from .._model.section import Section
from .._probes.distributions import installed
from .._probes.interpreter import interpreter
from .._system.files import read_text


class EnvironmentTorchConfig(Section):
    """torch's build and run-time switches. The switches are recorded only once torch is imported."""

    version: Annotated[str | None, Kind.PACKAGES] = None
    """`torch.__version__`, which names the build (`2.4.0+cu121`) where the package's version may not."""

    git_version: Annotated[str | None, Kind.PACKAGES] = None
    """The commit that torch was built from."""

    matmul_allow_tf32: Annotated[bool | None, Kind.NUMERICS] = None
    """Whether float32 matrix products may use TF32."""

    cudnn_allow_tf32: Annotated[bool | None, Kind.NUMERICS] = None
    """Whether cuDNN's convolutions may use TF32."""

    float32_matmul_precision: Annotated[str | None, Kind.NUMERICS] = None
    """`highest`, `high` or `medium`."""

    deterministic_algorithms: Annotated[bool | None, Kind.NUMERICS] = None
    """Whether `torch.use_deterministic_algorithms` is on."""

    cudnn_benchmark: Annotated[bool | None, Kind.NUMERICS] = None
    """Whether cuDNN picks its algorithms by timing them."""

    cudnn_deterministic: Annotated[bool | None, Kind.NUMERICS] = None
    """Whether cuDNN is held to deterministic algorithms."""

    default_dtype: Annotated[str | None, Kind.NUMERICS] = None
    """The default floating-point type, such as `torch.float32`."""

    num_threads: Annotated[int | None, Kind.CONTEXT] = None
    """Number of threads for work within an operator."""

    @classmethod
    def from_current_environment(cls) -> Self | None:
        """None if torch is not installed."""
        with capture.join() as state:
            if state.read("", lambda: shared(build_facts)) is None:
                return None
            torch: Any = imported_torch()
            switches: dict[str, Callable[[], Any]] = {
                "matmul_allow_tf32": lambda: _allows_tf32(torch.backends.cuda.matmul),
                "cudnn_allow_tf32": lambda: _allows_tf32(torch.backends.cudnn, "conv"),
                "float32_matmul_precision": lambda: torch.get_float32_matmul_precision(),
                "deterministic_algorithms": lambda: torch.are_deterministic_algorithms_enabled(),
                "cudnn_benchmark": lambda: torch.backends.cudnn.benchmark,
                "cudnn_deterministic": lambda: torch.backends.cudnn.deterministic,
                "default_dtype": lambda: str(torch.get_default_dtype()),
                "num_threads": lambda: torch.get_num_threads(),
            }
            return cls._collect(
                version=lambda: build_fact("__version__"),
                git_version=lambda: build_fact("git_version"),
                **(switches if torch else dict.fromkeys(switches, not_looked_at)),
            )


def imported_torch() -> Any:
    """The module, if this process has imported it and is the one being described."""
    return None if current().python else sys.modules.get("torch")


def _allows_tf32(backend: Any, operator: str | None = None) -> Any:
    try:
        return backend.allow_tf32
    except RuntimeError:
        # torch refuses to read the old switch once the new one disagrees, and the new one decides.
        return (getattr(backend, operator) if operator else backend).fp32_precision == "tf32"


def build_facts() -> dict[str, str] | None:
    """The strings assigned in `torch/version.py`; None if torch is not installed."""
    folders = [os.path.join(entry, "torch") for entry in interpreter().installed_path]
    if file := getattr(imported_torch(), "__file__", None):
        folders.insert(0, os.path.dirname(file))
    if (copies := shared(installed).copies.get("torch")) and (source := copies[0].editable_folder()):
        folders.append(os.path.join(source, "torch"))
    for folder in folders:
        if (text := read_text(os.path.join(folder, "version.py"))) is not None:
            return dict(re.findall(r"""(?m)^(\w+)(?::[^=\n]*)? *= *["']([^"'\n]*)["']""", text))
    return None


def build_fact(name: str) -> str | None:
    return (shared(build_facts) or {}).get(name)

"""torch's build and its run-time switches."""

from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, ReadBy, Since
from .._observer.torch_state import SWITCHES
from .._probes.torch import build_fact, build_if_installed, noting_callers_threads, switch, thread_count
from .base import Count, Section


class EnvironmentTorchConfig(Section):
    """torch's build and run-time switches. The switches are recorded only once torch is imported."""

    version: Annotated[str | None, Kind.PACKAGES, ReadBy(lambda: build_fact("__version__"))] = None
    """`torch.__version__`, which names the build (`2.4.0+cu121`) where the package's version may not."""

    git_version: Annotated[str | None, Kind.PACKAGES, ReadBy(lambda: build_fact("git_version"))] = None
    """The commit that torch was built from."""

    matmul_allow_tf32: Annotated[
        bool | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["matmul_allow_tf32"]))
    ] = None
    """Whether float32 matrix products may use TF32."""

    cudnn_allow_tf32: Annotated[bool | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["cudnn_allow_tf32"]))] = (
        None
    )
    """Whether cuDNN's convolutions may use TF32."""

    float32_matmul_precision: Annotated[
        str | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["float32_matmul_precision"]))
    ] = None
    """`highest`, `high` or `medium`."""

    deterministic_algorithms: Annotated[
        bool | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["deterministic_algorithms"]))
    ] = None
    """Whether `torch.use_deterministic_algorithms` is on."""

    cudnn_benchmark: Annotated[bool | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["cudnn_benchmark"]))] = None
    """Whether cuDNN picks its algorithms by timing them."""

    cudnn_deterministic: Annotated[
        bool | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["cudnn_deterministic"]))
    ] = None
    """Whether cuDNN is held to deterministic algorithms."""

    default_dtype: Annotated[str | None, Kind.NUMERICS, ReadBy(switch(SWITCHES["default_dtype"]))] = None
    """The default floating-point type, such as `torch.float32`."""

    num_threads: Annotated[Count | None, Kind.ROUNDING, ReadBy(switch(thread_count))] = None
    """Number of threads for work within an operator."""

    mkldnn_enabled: Annotated[
        bool | None, Kind.ROUNDING, Since(2), ReadBy(switch(SWITCHES["mkldnn_enabled"]))
    ] = None
    """Whether operators on the CPU may use oneDNN."""

    attention_backends: Annotated[
        list[str] | None, Kind.ROUNDING, Since(2), ReadBy(switch(SWITCHES["attention_backends"]))
    ] = None
    """The back ends that scaled dot-product attention may choose from."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None if torch is not installed."""
        with noting_callers_threads():
            return cls._read(build_if_installed)

"""The program that started this process as one of several."""

from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, Personal, ReadBy, ReadFrom
from .._probes import launcher
from . import checks
from .base import Section


class EnvironmentLauncherConfig(Section):
    """The processes that really run, as their launcher numbers them."""

    name: Annotated[str | None, Kind.CONTEXT, ReadFrom(lambda found: found.name)] = None
    """Such as `torchrun`, `srun` or `openmpi`; `env` for ranks set by hand, `unknown` if it cannot be read."""

    rank: Annotated[
        int | None, Kind.CONTEXT, checks.rank_among("world_size"), ReadFrom(lambda found: found.rank())
    ] = None
    """Index of this process, from 0."""

    world_size: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadFrom(lambda found: found.world_size())
    ] = None
    """Number of processes; null if the launcher does not say."""

    local_rank: Annotated[
        int | None,
        Kind.CONTEXT,
        checks.rank_among("local_world_size"),
        ReadFrom(lambda found: found.local_rank()),
    ] = None
    """Index of this process on its node, from 0."""

    local_world_size: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadFrom(lambda found: found.local_world_size())
    ] = None
    """Number of processes on this node."""

    master_addr: Annotated[str | None, Kind.CONTEXT, Personal(), ReadBy(launcher.redacted_master_addr)] = None
    """`MASTER_ADDR` if it is set, else the first host of the step or job."""

    restart_count: Annotated[
        int | None, Kind.CONTEXT, checks.NOT_NEGATIVE, ReadFrom(launcher.restart_count)
    ] = None
    """Number of times that torchrun has restarted the workers."""

    @classmethod
    def from_current_environment(cls) -> Self | None:  # type: ignore[override]
        """None for a lone process."""
        return cls._read(launcher.detect)

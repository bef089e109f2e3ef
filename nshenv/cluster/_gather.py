"""One record from each node of a process group."""

import math
import zlib
from collections.abc import Callable
from typing import Any

from typing_extensions import TypeVar, Unpack

from .._model.document import Document, to_json
from .._probes import slurm
from .._probes.launcher import process_group
from .._probes.request import CaptureOptions, require_known_options
from .._probes.torch import noting_callers_threads
from .._sections.boundary import to_document
from .._sections.linux import EnvironmentLinuxEnvironmentConfig
from .._sections.root import EnvironmentConfig, EnvironmentProblemConfig
from .._storage.load import from_text
from .._storage.run import require_record_class
from .._system.environ import text
from .._system.errors import NshenvError, describe
from .._system.time_limit import within

_Record = TypeVar("_Record", bound=EnvironmentConfig, default=EnvironmentConfig)


def _packed(capture: Callable[[], Document]) -> bytes:
    try:
        record = to_json(capture())
    except Exception as error:
        # The other ranks are waiting, so this one must answer.
        linux = EnvironmentLinuxEnvironmentConfig(hostname=slurm.node_name())
        problem = EnvironmentProblemConfig(field="*", message=describe(error))
        record = to_json(to_document(EnvironmentConfig(linux=linux, problems=[problem])))
    # Every rank's share is padded to the longest, so size matters.
    return zlib.compress(record.encode())


def gather_as_json(capture: Callable[[], Document]) -> dict[int, str]:
    """Return the record that `capture` gives on the first rank of each node, by rank. It is a collective."""
    distributed = process_group()
    if not distributed:
        raise NshenvError(
            "gather() needs an initialised torch.distributed process group; without one, run "
            "`srun nshenv capture -o 'nodes/{node}.json'` and `nshenv diff nodes/`"
        )

    def from_every_rank(mine: object) -> list[Any]:
        everyone = [None] * distributed.get_world_size()
        distributed.all_gather_object(everyone, mine)
        return everyone

    node = (slurm.node_name(), text("GROUP_RANK", "NODE_RANK"))
    is_first_on_node = from_every_rank(node).index(node) == distributed.get_rank()
    with noting_callers_threads():
        # In a thread, so that what a signal handler raises is not taken for a failure of the capture.
        mine = within(math.inf, lambda: _packed(capture)) if is_first_on_node else None
    packed = from_every_rank(mine)
    return {rank: zlib.decompress(item).decode() for rank, item in enumerate(packed) if item}


def gather(
    *,
    cls: type[_Record] = EnvironmentConfig,  # type: ignore[assignment]
    **options: Unpack[CaptureOptions],
) -> list[_Record]:
    """Return one record per node, in rank order, on every rank: `nshenv.diff(*gather())`.

    Every rank must call it; one per node captures. `options` go to `cls.from_current_environment`.

    Example:
        if odd_nodes := nshenv.diff(*nshenv.cluster.gather(), ignore="context"):
            print(odd_nodes)
    """
    require_record_class(cls)
    require_known_options(cls, options)
    texts = gather_as_json(lambda: to_document(cls.from_current_environment(**options), is_for_file=True))
    return [from_text(text, f"rank {rank}", cls) for rank, text in texts.items()]

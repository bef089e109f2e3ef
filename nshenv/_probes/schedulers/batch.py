"""LSF's and PBS's variables and lists of hosts, behind one set of questions."""

import abc
import re
import socket
from collections.abc import Iterable

from ..._model.capture import shared
from ..._secrets.redaction import redact
from ..._system.environ import integer, text
from ..._system.errors import NshenvError
from ..._system.files import MIB, read_text
from ..._system.time_limit import deadline_in, or_warning
from . import slurm
from .slurm import MAX_HOSTS

_MAX_HOST_FILE_SIZE = 64 * MIB
_PATIENCE = 2.0


def _same_host_key(name: str) -> str:
    """Return a key that `node7` and `node7.example.org` share, being one host. An address stays whole."""
    return name if re.fullmatch(r"[0-9.]+", name) else name.partition(".")[0].lower()


def _distinct_hosts(names: Iterable[str]) -> list[str]:
    """Return each host once, in order, under the first name that it was given."""
    hosts: dict[str, str] = {}
    for name in dict.fromkeys(names):
        hosts.setdefault(_same_host_key(name), name)
    if len(hosts) > MAX_HOSTS:
        raise NshenvError(f"the job lists more than {MAX_HOSTS:,} hosts")
    return list(hosts.values())


def _slots_in_host_file(variable: str) -> list[str]:
    """Return the names in the file that a variable points to; none if the variable or the file is missing."""
    path = text(variable)
    if not path:
        return []
    content = read_text(path, _MAX_HOST_FILE_SIZE) or ""
    return content.split()


def _lsf_host_names() -> list[str]:
    """Return the names, perhaps with repeats, from the first of LSF's lists that has any."""
    # This one alternates between a host's name and its number of slots.
    names_and_counts = (text("LSB_MCPU_HOSTS") or "").split()
    return (
        _slots_in_host_file("LSB_DJOB_RANKFILE")
        or names_and_counts[::2]
        or _slots_in_host_file("LSB_DJOB_HOSTFILE")
        or (text("LSB_HOSTS") or "").split()
    )


def _lsf_ranks_here() -> list[int]:
    """Return the lines of LSF's rank file, from 0, that name this host."""
    if not text("LSB_DJOB_RANKFILE"):
        return []
    own_key = _same_host_key(socket.gethostname())
    # A rank is also asked for outside a capture and its time limit.
    slots = or_warning(
        "LSF's rank file cannot be read",
        deadline_in(_PATIENCE),
        lambda: _slots_in_host_file("LSB_DJOB_RANKFILE"),
    )
    return [rank for rank, host in enumerate(slots or ()) if _same_host_key(host) == own_key]


def is_beyond_first_lsf_host() -> bool:
    """Return whether some launcher must have started this process: a job's script runs on the first host."""
    ranks = _lsf_ranks_here()
    return bool(ranks) and 0 not in ranks and not text("CSM_ALLOCATION_ID")


def lsf_rank_of_this_host() -> int | None:
    """Return the rank that the rank file gives this host, if it gives it just one."""
    ranks = _lsf_ranks_here()
    return ranks[0] if len(ranks) == 1 else None


def lsf_local_rank(rank: int) -> int | None:
    """Return a task's index on this host, if the rank file puts it here."""
    ranks = _lsf_ranks_here()
    return ranks.index(rank) if rank in ranks else None


def lsf_hosts() -> list[str] | None:
    """Return the hosts that do an LSF job's work, each once; None if LSF lists none."""
    hosts = _distinct_hosts(_lsf_host_names())
    # On IBM's CSM systems the first host only launches the work.
    is_csm = text("CSM_ALLOCATION_ID", "JSM_NAMESPACE_RANK") is not None
    if is_csm and len(hosts) > 1:
        return hosts[1:]
    return hosts or None


def pbs_slots() -> list[str]:
    """Return the host of each slot of a PBS job."""
    return _slots_in_host_file("PBS_NODEFILE")


def pbs_hosts() -> list[str] | None:
    """Return the hosts of a PBS job, each once; None if PBS lists none."""
    return _distinct_hosts(pbs_slots()) or None


def index_of_this_host(hosts: list[str] | None) -> str | None:
    """Return this host's place in `hosts`, from "0"; None if it is not among them."""
    keys = [_same_host_key(host) for host in hosts or ()]
    own_key = _same_host_key(socket.gethostname())
    return str(keys.index(own_key)) if own_key in keys else None


class BatchJob(abc.ABC):
    """A job of either scheduler."""

    def __init__(self, job_id: str, *, index: str | None, name: str | None, queue: str | None) -> None:
        self.job_id = job_id
        self.array_task_id = index
        self.queue = queue
        self._name = name

    @abc.abstractmethod
    def hosts(self) -> list[str] | None:
        """Return the worker hosts in order, each once."""

    @abc.abstractmethod
    def array_job_id(self) -> str | None:
        """Return the id of the array that the job belongs to, if any."""

    @abc.abstractmethod
    def slot_count(self) -> int | None:
        """Return the number of slots, which need not be the number of processes."""

    @abc.abstractmethod
    def was_restarted(self) -> bool | None:
        """Return True if the scheduler says so. Neither ever says that a job was not."""

    def name(self) -> str | None:
        """Return the job's name without credentials. LSF names a job after its command."""
        return None if self._name is None else redact(self._name)

    def node_count(self) -> int | None:
        """Return the number of worker hosts. Torque tells it even where the node file is missing."""
        return len(self.hosts() or ()) or integer("PBS_NUM_NODES")

    def node_index(self) -> str | None:
        """Return this host's place among the workers."""
        return index_of_this_host(self.hosts())


class _LSFJob(BatchJob):
    def hosts(self) -> list[str] | None:
        return shared(lsf_hosts)

    def array_job_id(self) -> str | None:
        return self.job_id if self.array_task_id else None

    def slot_count(self) -> int | None:
        return integer("LSB_DJOB_NUMPROC")

    def was_restarted(self) -> bool | None:
        return True if text("LSB_RESTART") == "Y" else None


class _PBSJob(BatchJob):
    def hosts(self) -> list[str] | None:
        return shared(pbs_hosts)

    def array_job_id(self) -> str | None:
        if not self.array_task_id:
            return None
        return text("PBS_ARRAY_ID") or re.sub(r"\[[0-9]+\]", "[]", self.job_id)

    def slot_count(self) -> int | None:
        return integer("PBS_NP") or len(pbs_slots()) or None

    def was_restarted(self) -> bool | None:
        return None


def lsf_job() -> BatchJob | None:
    """Return the LSF job, or None outside one."""
    job_id = text("LSB_JOBID")
    if not job_id:
        return None
    index = None if text("LSB_JOBINDEX") == "0" else text("LSB_JOBINDEX")
    return _LSFJob(job_id, index=index, name=text("LSB_JOBNAME"), queue=text("LSB_QUEUE"))


def pbs_job() -> BatchJob | None:
    """Return the PBS job; None outside one, and under SLURM, which can set PBS's variables."""
    job_id = text("PBS_JOBID")
    if not job_id or slurm.raw_job_id():
        return None
    index = text("PBS_ARRAY_INDEX", "PBS_ARRAYID")
    return _PBSJob(job_id, index=index, name=text("PBS_JOBNAME"), queue=text("PBS_QUEUE"))

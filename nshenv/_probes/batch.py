"""LSF's and PBS's variables and lists of hosts, behind one set of questions."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._secrets.redaction import redact
from .._system.environ import hostname, integer, text
from .._system.files import MIB, read_text
from .._system.time_limit import deadline_in, or_warning
from . import once, slurm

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
    slurm.refuse_beyond_limit(len(hosts))
    return list(hosts.values())


def _slots_in_host_file(variable: str) -> list[str]:
    """Return the names in the file that a variable points to; none if the variable or the file is missing."""
    path = text(variable)
    content = read_text(path, _MAX_HOST_FILE_SIZE) if path else None
    return (content or "").split()


def lsf_ranks_here() -> list[int]:
    """Return the lines of LSF's rank file, from 0, that name this host."""
    if not text("LSB_DJOB_RANKFILE"):
        return []
    own_key = _same_host_key(hostname())
    # A rank is also asked for outside a capture and its time limit.
    failure = "LSF's rank file cannot be read"
    slots = or_warning(failure, deadline_in(_PATIENCE), lambda: _slots_in_host_file("LSB_DJOB_RANKFILE"))
    return [rank for rank, host in enumerate(slots or ()) if _same_host_key(host) == own_key]


def lsf_hosts() -> list[str] | None:
    """Return the hosts that do an LSF job's work, each once, from the first of LSF's lists that has any."""
    hosts = _distinct_hosts(
        _slots_in_host_file("LSB_DJOB_RANKFILE")
        or (text("LSB_MCPU_HOSTS") or "").split()[::2]  # Each name is followed by its number of slots.
        or _slots_in_host_file("LSB_DJOB_HOSTFILE")
        or (text("LSB_HOSTS") or "").split()
    )
    # On IBM's CSM systems the first host only launches the work.
    if text("CSM_ALLOCATION_ID", "JSM_NAMESPACE_RANK") and len(hosts) > 1:
        return hosts[1:]
    return hosts or None


def pbs_hosts() -> list[str] | None:
    """Return the hosts of a PBS job, each once; None if PBS lists none."""
    return _distinct_hosts(_slots_in_host_file("PBS_NODEFILE")) or None


class BatchJob(NamedTuple):
    """A job of either scheduler, with a reader for each field that needs one."""

    job_id: str
    array_task_id: str | None
    queue: str | None
    raw_name: str | None
    hosts: Callable[[], list[str] | None]
    array_job_id: Callable[[], str | None]
    slot_count: Callable[[], int | None]
    was_restarted: Callable[[], bool | None] = lambda: None
    """True if the scheduler says so. Neither ever says that a job was not."""

    def name(self) -> str | None:
        """Return the job's name without credentials. LSF names a job after its command."""
        return self.raw_name and redact(self.raw_name)

    def node_count(self) -> int | None:
        """Return the number of worker hosts. Torque tells it even where the node file is missing."""
        return len(self.hosts() or ()) or integer("PBS_NUM_NODES")

    def node_index(self) -> str | None:
        keys = [_same_host_key(host) for host in self.hosts() or ()]
        own_key = _same_host_key(hostname())
        return str(keys.index(own_key)) if own_key in keys else None


def lsf_job() -> BatchJob | None:
    job_id = text("LSB_JOBID")
    if not job_id:
        return None
    index = None if text("LSB_JOBINDEX") == "0" else text("LSB_JOBINDEX")
    return BatchJob(
        job_id,
        array_task_id=index,
        queue=text("LSB_QUEUE"),
        raw_name=text("LSB_JOBNAME"),
        hosts=once(lsf_hosts),
        array_job_id=lambda: job_id if index else None,
        slot_count=lambda: integer("LSB_DJOB_NUMPROC"),
        was_restarted=lambda: text("LSB_RESTART") == "Y" or None,
    )


def pbs_job() -> BatchJob | None:
    """Return the PBS job; None outside one, and under SLURM, which can set PBS's variables."""
    job_id = text("PBS_JOBID")
    if not job_id or slurm.raw_job_id():
        return None
    index = text("PBS_ARRAY_INDEX", "PBS_ARRAYID")
    array_id = text("PBS_ARRAY_ID") or re.sub(r"\[[0-9]+\]", "[]", job_id)
    return BatchJob(
        job_id,
        array_task_id=index,
        queue=text("PBS_QUEUE"),
        raw_name=text("PBS_JOBNAME"),
        hosts=once(pbs_hosts),
        array_job_id=lambda: array_id if index else None,
        slot_count=lambda: integer("PBS_NP") or len(_slots_in_host_file("PBS_NODEFILE")) or None,
    )

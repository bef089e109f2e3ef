"""SLURM's variables as plain values, and its compressed lists of hosts (`n[01-04]`) and counts (`2(x3),1`)."""

import itertools
import math
import re

from .._regex import regex
from .._secrets.redaction import redact
from .._system.environ import hostname, integer, text
from .._system.errors import NshenvError

MAX_HOSTS = 262_144

_ENTRY = regex(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = regex(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_COUNT = regex(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")
_MAX_NAME = 255

# Ids from here up, which newer versions print as negative, name the batch, extern and interactive steps.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def refuse_beyond_limit(count: int) -> None:
    if count > MAX_HOSTS:
        raise NshenvError(f"the list names more than {MAX_HOSTS:,} hosts")


def _numbers(bracket: str) -> list[str]:
    numbers: list[str] = []
    for item in bracket.split(","):
        match = _RANGE.fullmatch(item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise NshenvError(f"{item[:40]!r} in a host list is not an ascending range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        refuse_beyond_limit(len(numbers) + len(span))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _expand_entry(entry: str, hosts_so_far: int) -> list[str]:
    parts = re.split(r"\[(.*?)\]", entry, flags=re.DOTALL)
    texts = parts[::2]
    if sum(map(len, texts)) + len(texts) > _MAX_NAME:
        raise NshenvError(f"a name in the host list is longer than {_MAX_NAME} characters")
    brackets: list[list[str]] = []
    for bracket in parts[1::2]:
        brackets.append(_numbers(bracket))
        refuse_beyond_limit(hosts_so_far + math.prod(map(len, brackets)))
    # SLURM varies the last bracket fastest, then the first, the second, and so on.
    order = [*reversed(brackets[:-1]), *brackets[-1:]]
    template = "%s".join(text.replace("%", "%%") for text in texts)
    return [template % (choice[-2::-1] + choice[-1:]) for choice in itertools.product(*order)]


def expand_hosts(text: str) -> list[str]:
    """The hosts as `scontrol show hostnames` lists them: in order, repeats kept."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise NshenvError(f"the host list {text[:80]!r} has an unmatched bracket")
    hosts: list[str] = []
    for entry in _ENTRY.finditer(text):
        hosts += _expand_entry(entry[0], len(hosts))
        refuse_beyond_limit(len(hosts))
    return hosts


def expand_counts(text: str) -> list[int]:
    """One count per node: `2(x3),1` is `[2, 2, 2, 1]`."""
    counts: list[int] = []
    for item in text.split(","):
        if not (match := _COUNT.fullmatch(item.strip())):
            raise NshenvError(f"{item[:40]!r} is not a task count such as 2 or 2(x3)")
        repeats = int(match[2] or 1)
        refuse_beyond_limit(len(counts) + repeats)
        counts += [int(match[1])] * repeats
    return counts


def raw_job_id() -> str | None:
    """Return `SLURM_JOB_ID`, which is what shows that this is a job; None outside one."""
    return text("SLURM_JOB_ID", "SLURM_JOBID")


def job_id() -> str | None:
    array, index = text("SLURM_ARRAY_JOB_ID"), text("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else raw_job_id()


def job_name() -> str | None:
    """Return the job's name without credentials. `sbatch --wrap` may name a job after its command."""
    name = text("SLURM_JOB_NAME")
    return None if name is None else redact(name)


def node_name() -> str:
    """Return this node's name as the scheduler knows it, which tells apart several nodes on one host."""
    return text("SLURMD_NODENAME") or hostname()


def job_hosts() -> list[str] | None:
    hosts = text("SLURM_JOB_NODELIST", "SLURM_NODELIST")
    return expand_hosts(hosts) if hosts else None


def recorded_hosts() -> list[str] | None:
    """Return the job's nodes. With no list, a job that does not claim several has just this one."""
    hosts = job_hosts()
    if hosts or (integer("SLURM_JOB_NUM_NODES", "SLURM_NNODES") or 1) > 1:
        return hosts or None
    return [node_name()]


def node_count() -> int | None:
    return integer("SLURM_JOB_NUM_NODES") or len(recorded_hosts() or ()) or integer("SLURM_NNODES")


def step_id() -> int | None:
    """Return the number of the `srun` step, or None outside one.

    A batch script has a rank and perhaps a task count, yet is one process and no step.
    """
    number = text("SLURM_STEP_ID", "SLURM_STEPID") or ""
    if not text("SLURM_STEP_NUM_TASKS") or not re.fullmatch(r"[0-9]{1,10}", number):
        return None
    return int(number) if int(number) < _FIRST_SPECIAL_STEP else None


def step_hosts() -> list[str] | None:
    """Return the nodes of the step, which may be fewer than the job's; outside a step, the job's."""
    hosts = step_id() is not None and text("SLURM_STEP_NODELIST")
    return expand_hosts(hosts) if hosts else job_hosts()


def tasks_per_node() -> list[int] | None:
    """Return the number of tasks on each node of the step, or outside one of the job."""
    of_step = step_id() is not None and text("SLURM_STEP_TASKS_PER_NODE")
    counts = of_step or text("SLURM_TASKS_PER_NODE")
    if counts:
        return expand_counts(counts)
    asked_for = integer("SLURM_NTASKS_PER_NODE")
    if asked_for is None:
        return None
    nodes = node_count() or 1
    # The option is only a ceiling when a number of tasks was asked for too.
    is_exact = integer("SLURM_NTASKS") in (None, asked_for * nodes)
    return expand_counts(f"{asked_for}(x{nodes})") if is_exact else None


def tasks_on_this_node() -> int | None:
    hosts, counts = step_hosts() or [], tasks_per_node() or []
    index = hosts.index(node_name()) if node_name() in hosts else integer("SLURM_NODEID")
    return counts[index] if index is not None and 0 <= index < len(counts) else None


def memory_per_node() -> int | None:
    """Return the memory allotted on this node in bytes, whether it was asked for by node or by processor."""
    by_processor = (integer("SLURM_MEM_PER_CPU") or 0) * (integer("SLURM_CPUS_ON_NODE") or 0)
    mebibytes = integer("SLURM_MEM_PER_NODE") or by_processor
    return mebibytes << 20 if mebibytes else None


def gpus_per_node() -> int | None:
    """Return the number of GPUs allotted on this node, or failing that the number asked for."""
    allotted = integer("SLURM_GPUS_ON_NODE")
    if allotted is not None:
        return allotted
    # A request may name types: `a100:2,v100:1`.
    counts = re.findall(r"(?:^|[:,])([0-9]+)(?=,|$)", text("SLURM_GPUS_PER_NODE") or "")
    return sum(map(int, counts)) if counts else None

"""The hosts of an LSF or PBS job, which these schedulers list once per slot."""

import re
import socket
from collections.abc import Iterable

from .._system.environ import text
from .._system.errors import NshenvError
from .._system.files import MIB, read_text
from .._system.hostlist import MAX_HOSTS


def _same_host_key(name: str) -> str:
    """`node7` and `node7.example.org` are one host; addresses are compared whole."""
    return name if re.fullmatch(r"[0-9.]+", name) else name.partition(".")[0].lower()


def _distinct(names: Iterable[str]) -> list[str]:
    hosts: dict[str, str] = {}
    for name in dict.fromkeys(names):
        hosts.setdefault(_same_host_key(name), name)
    if len(hosts) > MAX_HOSTS:
        raise NshenvError(f"the job lists more than {MAX_HOSTS:,} hosts")
    return list(hosts.values())


def _slots_in(variable: str) -> list[str]:
    path = text(variable)
    return ((path and read_text(path, 64 * MIB)) or "").split()


def lsf_hosts() -> list[str] | None:
    hosts = _distinct(
        (text("LSB_MCPU_HOSTS") or "").split()[::2]
        or _slots_in("LSB_DJOB_HOSTFILE")
        or (text("LSB_HOSTS") or "").split()
    )
    # On IBM's CSM systems the first host only launches the work.
    has_launch_node = text("CSM_ALLOCATION_ID", "JSM_NAMESPACE_RANK") and len(hosts) > 1
    return (hosts[1:] if has_launch_node else hosts) or None


def pbs_slots() -> list[str]:
    return _slots_in("PBS_NODEFILE")


def pbs_hosts() -> list[str] | None:
    return _distinct(pbs_slots()) or None


def index_of_this_host(hosts: list[str] | None) -> str | None:
    keys, mine = list(map(_same_host_key, hosts or ())), _same_host_key(socket.gethostname())
    return str(keys.index(mine)) if mine in keys else None

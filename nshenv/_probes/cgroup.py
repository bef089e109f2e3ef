"""The limits that control groups, version 1 or 2, put on this process."""

import os
import re
from pathlib import Path

from .._model.capture import shared
from .._system.errors import NshenvError
from .._system.files import MIB, read_text

PROC = Path("/proc/self")
# Version 1 spells "no limit" as the largest multiple of the page size.
_UNLIMITED = 1 << 60


def folders(memberships: str, mounts: str, controller: str) -> list[str]:
    """This process's group and each parent that is visible, from /proc/self/cgroup and mountinfo."""
    groups: dict[str, str] = {}
    for line in memberships.splitlines():
        if len(parts := line.split(":", 2)) == 3:
            groups |= dict.fromkeys(parts[1].split(","), parts[2])
    found = []
    for root, point, version, options in re.findall(
        r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .*? - cgroup(2?) \S+ (\S+)$", mounts
    ):
        group = groups.get("" if version else controller)
        if group is None or not (version or controller in options.split(",")):
            continue
        root, point = (re.sub(r"\\([0-3][0-7]{2})", lambda m: chr(int(m[1], 8)), s) for s in (root, point))
        # In a container, the mount shows only the part of the tree below `root`.
        inside = f"{group}/".startswith(f"{root.rstrip('/')}/") and ".." not in group.split("/")
        names = [name for name in group[len(root) :].split("/") if name] if inside else []
        found += [os.path.join(point, *names[:depth]) for depth in range(len(names) + 1)]
    return found


def parse_limit(text: str | None) -> int | None:
    """A number from a cgroup file; None for no limit."""
    if not text or text in ("max", "-1"):
        return None
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise NshenvError(f"a cgroup file holds {text[:40]!r}, which is not a limit")
    return int(text) if int(text) < _UNLIMITED else None


def _tables() -> tuple[str, str]:
    return read_text(PROC / "cgroup") or "", read_text(PROC / "mountinfo", 16 * MIB) or ""


def ram_limit() -> int | None:
    limits = [
        parse_limit(read_text(os.path.join(folder, name)))
        for folder in folders(*shared(_tables), "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((limit for limit in limits if limit is not None), default=None)


def _quota(folder: str) -> float | None:
    if both := read_text(os.path.join(folder, "cpu.max")):
        quota, _, period = both.partition(" ")
    else:
        quota = read_text(os.path.join(folder, "cpu.cfs_quota_us")) or ""
        period = read_text(os.path.join(folder, "cpu.cfs_period_us")) or ""
    allowed, every = parse_limit(quota), parse_limit(period)
    return allowed / every if allowed and every else None


def cpu_quota() -> float | None:
    return min(filter(None, map(_quota, folders(*shared(_tables), "cpu"))), default=None)

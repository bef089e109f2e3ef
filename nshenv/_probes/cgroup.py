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
_MAX_MOUNTINFO_SIZE = 16 * MIB
_MAX_QUOTED_CHARACTERS = 40
# From a line of mountinfo: the mount's root, its mount point, "2" for version 2, and its options.
_CGROUP_MOUNT = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .*? - cgroup(2?) \S+ (\S+)$"


def _groups_by_controller(memberships: str) -> dict[str, str]:
    """Return this process's group for each controller. Version 2 has one group for all, under ""."""
    groups: dict[str, str] = {}
    for line in memberships.splitlines():
        parts = line.split(":", 2)
        if len(parts) == 3:
            _hierarchy, controllers, group = parts
            groups |= dict.fromkeys(controllers.split(","), group)
    return groups


def _unescape(path: str) -> str:
    """Return a path from mountinfo with its octal escapes, such as the one for a space, decoded."""
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)


def _names_below(root: str, group: str) -> list[str]:
    """Return the folder names that lead from a mount's root to a group; none if the group is outside it.

    In a container, the mount shows only the part of the tree below `root`.
    """
    root = root.rstrip("/")
    if not f"{group}/".startswith(f"{root}/") or ".." in group.split("/"):
        return []
    return [name for name in group.removeprefix(root).split("/") if name]


def folders(memberships: str, mounts: str, controller: str) -> list[str]:
    """Return the folders of this process's group for `controller` and of each parent that is visible.

    `memberships` is the text of /proc/self/cgroup, and `mounts` that of /proc/self/mountinfo.
    """
    groups = _groups_by_controller(memberships)
    found = []
    for root, mount_point, version, options in re.findall(_CGROUP_MOUNT, mounts):
        is_version_2 = version == "2"
        has_controller = is_version_2 or controller in options.split(",")
        group = groups.get("" if is_version_2 else controller)
        if group is None or not has_controller:
            continue
        top = _unescape(mount_point)
        names = _names_below(_unescape(root), group)
        found += [os.path.join(top, *names[:depth]) for depth in range(len(names) + 1)]
    return found


def parse_limit(text: str | None) -> int | None:
    """Return the number in a cgroup file's text; None for no limit."""
    if not text or text in ("max", "-1"):
        return None
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise NshenvError(f"a cgroup file holds {text[:_MAX_QUOTED_CHARACTERS]!r}, which is not a limit")
    limit = int(text)
    return limit if limit < _UNLIMITED else None


def _read_proc_tables() -> tuple[str, str]:
    """Return the `memberships` and `mounts` that `folders` takes; each is empty if its file is missing."""
    memberships = read_text(PROC / "cgroup") or ""
    mounts = read_text(PROC / "mountinfo", _MAX_MOUNTINFO_SIZE) or ""
    return memberships, mounts


def ram_limit() -> int | None:
    """Return the tightest memory limit on this process's group and its parents, in bytes; None if none."""
    limits = [
        parse_limit(read_text(os.path.join(folder, name)))
        for folder in folders(*shared(_read_proc_tables), "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((limit for limit in limits if limit is not None), default=None)


def _cpu_quota_of(folder: str) -> float | None:
    """Return how many CPUs' worth of time one group may use; None for no limit."""
    # Version 2 keeps both numbers in one file, and version 1 has a file for each.
    quota_and_period = read_text(os.path.join(folder, "cpu.max"))
    if quota_and_period:
        quota, _, period = quota_and_period.partition(" ")
    else:
        quota = read_text(os.path.join(folder, "cpu.cfs_quota_us")) or ""
        period = read_text(os.path.join(folder, "cpu.cfs_period_us")) or ""
    quota_us, period_us = parse_limit(quota), parse_limit(period)
    if not quota_us or not period_us:
        return None
    return quota_us / period_us


def cpu_quota() -> float | None:
    """Return the tightest CPU quota on this process's group and its parents, in CPUs; None if none."""
    quotas = [_cpu_quota_of(folder) for folder in folders(*shared(_read_proc_tables), "cpu")]
    return min((quota for quota in quotas if quota is not None), default=None)

"""The host's processors, memory and disk, and the limits that control groups put on this process.

psutil is imported on use, since loading a record needs none of it.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from .._model.capture import current, not_looked_at, shared
from .._system.errors import NshenvError
from .._system.files import MIB, read_text

# Not x86's `smep` and `sme`, which are no such thing, and so not Arm's own `sme` without a suffix either.
_VECTOR_EXTENSION = re.compile(r"(s?sse|avx|fma|f16c|amx|asimd|sve|sme[2fbi]|bf16|i8mm)\w*")

PROC = Path("/proc/self")
# Version 1 spells "no limit" as the largest multiple of the page size.
_UNLIMITED = 1 << 60
_MAX_MOUNTINFO_SIZE = 16 * MIB
_MAX_QUOTED_CHARACTERS = 40
# From a line of mountinfo: the mount's root, its mount point, "2" for version 2, and its options.
_CGROUP_MOUNT = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .*? - cgroup(2?) \S+ (\S+)$"


def _read_cpu_model() -> str | None:
    # Not `platform.processor()`, which runs `uname` with no time limit.
    match = re.search(r"(?m)^(?:model name|cpu|Model)\s*: *(.+)$", read_text("/proc/cpuinfo", 1024) or "")
    return match[1] if match else None


def cpu_model() -> str | None:
    """Return the processor's model name."""
    return shared(_read_cpu_model)


def cpu_instruction_sets() -> list[str] | None:
    """Return the processor's vector and matrix extensions, sorted. Only Linux on x86 and Arm lists them."""
    match = re.search(r"(?m)^(?:flags|Features)\s*:(.*)$", read_text("/proc/cpuinfo", 8192) or "")
    if match is None:
        not_looked_at()
        return None
    return sorted(flag for flag in match[1].split() if _VECTOR_EXTENSION.fullmatch(flag))


def physical_cores() -> int | None:
    """Return the number of the host's physical cores."""
    import psutil

    return psutil.cpu_count(logical=False)


def logical_processors() -> int | None:
    """Return the number of the host's logical processors."""
    return os.cpu_count()


def available_processors() -> int | None:
    """Return the number of processors that this process may run on; None where there is no affinity."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def _read_frequencies() -> Any:
    import psutil

    return psutil.cpu_freq() if hasattr(psutil, "cpu_freq") else None


def frequency(which: str) -> float | None:
    """Return the `current`, `min` or `max` clock frequency in MHz; None where psutil gives 0 for unknown."""
    frequencies = shared(_read_frequencies)
    if frequencies is None:
        return None
    return getattr(frequencies, which) or None


def _read_memory() -> Any:
    import psutil

    return psutil.virtual_memory()


def total_memory() -> int:
    """Return the host's memory in bytes."""
    return int(shared(_read_memory).total)


def available_memory() -> int:
    """Return the host's memory that is free for use, in bytes."""
    return int(shared(_read_memory).available)


def _find_disk_path() -> Path:
    wanted = Path(os.path.realpath(current().run_dirs.get("base_dir") or Path.cwd()))
    return next(folder for folder in (wanted, *wanted.parents) if os.path.ismount(folder))


def disk_path() -> Path:
    """Return the mount point above the run's directory, which may not exist yet, or the working directory."""
    return shared(_find_disk_path)


def disk_usage() -> Any:
    """Return the `total`, `used` and `free` bytes of the file system that holds `disk_path`."""
    return shared(shutil.disk_usage, disk_path())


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

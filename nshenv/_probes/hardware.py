"""The host's processors, memory and disk, and the limits that control groups put on this process.

psutil is imported on use, since loading a record needs none of it.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from .._model.capture import current, not_looked_at, shared
from .._regex import regex
from .._system.errors import NshenvError
from .._system.files import MIB, read_text
from . import once

# Not x86's `smep` and `sme`, which are no such thing, and so not Arm's own `sme` without a suffix either.
_VECTOR_EXTENSION = regex(r"(s?sse|avx|fma|f16c|amx|asimd|sve|sme[2fbi]|bf16|i8mm)\w*")

PROC = Path("/proc/self")
# Version 1 spells "no limit" as the largest multiple of the page size.
_UNLIMITED = 1 << 60
_MAX_MOUNTINFO_SIZE = 16 * MIB
# From a line of mountinfo: the mount's root, its mount point, "2" for version 2, and its options.
_CGROUP_MOUNT = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .*? - cgroup(2?) \S+ (\S+)$"


@once
def cpu_model() -> str | None:
    # Not `platform.processor()`, which runs `uname` with no time limit.
    match = re.search(r"(?m)^(?:model name|cpu|Model)\s*: *(.+)$", read_text("/proc/cpuinfo", 1024) or "")
    return match[1] if match else None


def cpu_instruction_sets() -> list[str] | None:
    """Return the processor's vector and matrix extensions, sorted. Only Linux on x86 and Arm lists them."""
    match = re.search(r"(?m)^(?:flags|Features)\s*:(.*)$", read_text("/proc/cpuinfo", 8192) or "")
    if match is None:
        not_looked_at()
        return None
    return sorted(flag for flag in match[1].split() if _VECTOR_EXTENSION.fullmatch(flag))


def physical_cores() -> int | None:
    import psutil

    return psutil.cpu_count(logical=False)


def logical_processors() -> int | None:
    return os.cpu_count()


def available_processors() -> int | None:
    """Return the number of processors that this process may run on; None where there is no affinity."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


def frequency(which: str) -> float | None:
    """Return the `current`, `min` or `max` clock frequency in MHz; None where psutil gives 0 for unknown."""
    import psutil

    frequencies = shared(psutil.cpu_freq) if hasattr(psutil, "cpu_freq") else None
    return getattr(frequencies, which, None) or None


@once
def _memory() -> Any:
    import psutil

    return psutil.virtual_memory()


def total_memory() -> int:
    return int(_memory().total)


def available_memory() -> int:
    return int(_memory().available)


@once
def disk_path() -> Path:
    """Return the mount point above the run's directory, which may not exist yet, or the working directory."""
    wanted = Path(os.path.realpath(current().run_dirs.get("base_dir") or Path.cwd()))
    return next(folder for folder in (wanted, *wanted.parents) if os.path.ismount(folder))


def disk_usage() -> Any:
    return shared(shutil.disk_usage, disk_path())


def _unescape(path: str) -> str:
    """Return a path from mountinfo with its octal escapes, such as the one for a space, decoded."""
    return re.sub(r"\\([0-3][0-7]{2})", lambda match: chr(int(match[1], 8)), path)


def folders(memberships: str, mounts: str, controller: str) -> list[str]:
    """Return the folders of this process's group for `controller` and of each parent that is visible.

    `memberships` is the text of /proc/self/cgroup, and `mounts` that of /proc/self/mountinfo.
    """
    groups: dict[str, str] = {}
    for controllers, group in re.findall(r"(?m)^[^:\n]*:([^:\n]*):(.*)$", memberships):
        groups |= dict.fromkeys(controllers.split(","), group)
    found = []
    for root, mount_point, is_version_2, options in re.findall(_CGROUP_MOUNT, mounts):
        key = "" if is_version_2 else controller  # Version 2 has one group for all controllers.
        if key not in groups or not (is_version_2 or controller in options.split(",")):
            continue
        top = Path(_unescape(mount_point))
        found.append(str(top))
        # In a container, the mount shows only the part of the tree below its root.
        own = Path(groups[key])
        if own.is_relative_to(_unescape(root)) and ".." not in own.parts:
            names = own.relative_to(_unescape(root)).parts
            found += [str(top.joinpath(*names[: depth + 1])) for depth in range(len(names))]
    return found


def parse_limit(text: str | None) -> int | None:
    """Return the number in a cgroup file's text; None for no limit."""
    if not text or text in ("max", "-1"):
        return None
    if not re.fullmatch(r"[0-9]{1,20}", text):
        raise NshenvError(f"a cgroup file holds {text[:40]!r}, which is not a limit")
    limit = int(text)
    return limit if limit < _UNLIMITED else None


@once
def _proc_tables() -> tuple[str, str]:
    return read_text(PROC / "cgroup") or "", read_text(PROC / "mountinfo", _MAX_MOUNTINFO_SIZE) or ""


def ram_limit() -> int | None:
    limits = [
        parse_limit(read_text(f"{folder}/{name}"))
        for folder in folders(*_proc_tables(), "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((limit for limit in limits if limit is not None), default=None)


def cpu_quota() -> float | None:
    quotas = []
    for folder in folders(*_proc_tables(), "cpu"):
        # Version 2 keeps both numbers in one file, and version 1 has a file for each.
        first, _, second = (read_text(f"{folder}/cpu.max") or "").partition(" ")
        quota = parse_limit(first or read_text(f"{folder}/cpu.cfs_quota_us"))
        period = parse_limit(second or read_text(f"{folder}/cpu.cfs_period_us"))
        if quota and period:
            quotas.append(quota / period)
    return min(quotas, default=None)

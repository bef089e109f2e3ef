"""The host's processors, memory and disk. psutil is imported on use, since loading a record needs none of it."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from .._model.capture import current, not_looked_at, shared
from .._system import environ
from .._system.files import read_text

# Not x86's `smep` and `sme`, which are no such thing, and so not Arm's own `sme` without a suffix either.
_VECTOR_EXTENSION = re.compile(r"(s?sse|avx|fma|f16c|amx|asimd|sve|sme[2fbi]|bf16|i8mm)\w*")


def _read_cpu_model() -> str | None:
    # Not `platform.processor()`, which runs `uname` with no time limit.
    match = re.search(r"(?m)^(?:model name|cpu|Model)\s*: *(.+)$", read_text("/proc/cpuinfo", 1024) or "")
    return match[1] if match else environ.text("PROCESSOR_IDENTIFIER")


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

"""Readers of the host's processor and memory, which two sections share."""

import re
from typing import Any

from .._system import environ
from .._system.files import read_text


def cpu_model() -> str | None:
    # Not `platform.processor()`, which runs `uname` with no time limit.
    match = re.search(r"(?m)^(?:model name|cpu|Model)\s*: *(.+)$", read_text("/proc/cpuinfo", 1024) or "")
    return match[1] if match else environ.text("PROCESSOR_IDENTIFIER")


def memory() -> Any:
    import psutil

    return psutil.virtual_memory()

"""What this process was started with, so that a command can be started with the same.

Python changes some of it as it starts, and nshenv changes more for its own work.
"""

import contextlib
import os
import resource
import shutil
import signal
import sys
from dataclasses import dataclass, field

from .errors import NshenvError

CATCHABLE = frozenset(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_PLAIN_SHELLS = ("sh", "bash", "dash", "zsh")
"""These ignore neither of the two unless their children are to as well."""
_LIMITS = (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_DATA, resource.RLIMIT_AS)
_MEMORY_TO_RECORD_MIB = 192
"""Twice what a watch of a small project takes."""
_M_ARENA_MAX = -8  # From glibc's malloc.h.


def _proc_file(path: str) -> bytes | None:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return None


def _ignored_by_parent_shell() -> set[int]:
    """Return the signals that the parent ignores, if it is a shell.

    A shell hands these on. Other programs, such as Python and uv, ignore SIGPIPE for themselves alone.
    """
    status = {}
    for line in os.fsdecode(_proc_file(f"{os.getppid()}/status") or b"").splitlines():
        name, _, value = line.partition(":")
        status[name] = value.strip()
    program = os.path.basename(os.path.realpath(f"/proc/{os.getppid()}/exe"))
    if program not in _PLAIN_SHELLS:
        return set()
    bits = int(status.get("SigIgn", "0"), 16)
    return {number for number in CATCHABLE if bits >> (number - 1) & 1}


def _ignored_signals() -> set[int]:
    ignored: set[int] = {number for number in CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
    # Python ignores two signals before any of our code runs, and keeps no note of what they were.
    return ignored - (set(_IGNORED_BY_PYTHON) - _ignored_by_parent_shell())


def _inherited_descriptors() -> list[int]:
    """Return the open descriptors that came from the launcher. Those that Python opens are not inheritable."""
    found = []
    with contextlib.suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # One of them was the listing's own.
                if os.get_inheritable(number):
                    found.append(number)
    return found


def variables_for(program: str) -> dict[str, str]:
    """Return the variables that a program would have had if it had been started in place of this process."""
    variables = dict(os.environ)
    at_start = _proc_file("self/environ")
    if at_start is not None:
        # In the C locale, Python sets this variable for itself and its children (PEP 538).
        variables.pop("LC_CTYPE", None)
        for entry in at_start.split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                variables["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    if variables.get("_") == sys.argv[0]:
        # bash sets it to the path of the program that it starts.
        variables["_"] = shutil.which(program) or program
    return variables


def _memory_limit() -> int | None:
    """Return the bytes that `ulimit -v` and `ulimit -d` leave to this process; None if there is no limit."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=None)


def require_memory_to_record() -> None:
    """Raise if a limit leaves too little memory for a capture, since pydantic aborts when it runs out."""
    limit = _memory_limit()
    if limit is not None and limit < _MEMORY_TO_RECORD_MIB << 20:
        raise NshenvError(
            f"ulimit allows {limit >> 20} MiB of memory, and nshenv needs {_MEMORY_TO_RECORD_MIB} MiB"
        )


def _use_less_address_space() -> None:
    """By default each thread reserves 64 MiB for malloc, and as much for its stack as `ulimit -s` allows."""
    import ctypes
    import threading

    threading.stack_size(4 << 20)
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@dataclass
class Inherited:
    """The state that passes from a process to the programs that it starts."""

    ignored: set[int] = field(default_factory=_ignored_signals)
    blocked: set[int] = field(default_factory=lambda: set(signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    limits: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The resource limits that this process has since lifted for itself."""
    descriptors: list[int] = field(default_factory=list)
    """Those that this process holds only for the command's sake."""

    @classmethod
    def set_aside(cls) -> "Inherited":
        """Note the state, and change it to what nshenv needs. This is for a process that ends with its command."""
        inherited = cls(descriptors=_inherited_descriptors())
        # While this is ignored, the kernel discards the exit status of every child.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The limits are meant for the job. Our own SIGXCPU, say, would be passed on to it.
        for kind in _LIMITS:
            soft, hard = resource.getrlimit(kind)
            if soft != hard:
                inherited.limits[kind] = (soft, hard)
                resource.setrlimit(kind, (hard, hard))
        if _memory_limit() is not None:
            _use_less_address_space()
        return inherited

    def restore(self) -> None:
        """Put the state back. It is called in the child, between `fork` and `exec`."""
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_IGN if number in self.ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.blocked)
        for kind, limit in self.limits.items():
            resource.setrlimit(kind, limit)

    def release_descriptors(self) -> None:
        """Drop our copies, so that a pipe ends when the command closes it. Standard error is still needed."""
        with contextlib.suppress(OSError), open(os.devnull, "r+b", buffering=0) as nothing:
            for number in self.descriptors:
                if number != 2:
                    os.dup2(nothing.fileno(), number, inheritable=False)

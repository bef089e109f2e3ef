"""Running a user's command as if nshenv were not there: same streams, terminal and signals."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from .time_limit import POLL

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGURG")
_TIME_FOR_A_BROADCAST = 0.1


class _Witness:
    """An idle process beside the command, which dies of any signal that was sent to the whole job.

    The terminal, SLURM and torchrun signal every process at once. The command has then had the signal already,
    and a second Ctrl-C or SIGTERM would cut short its saving of a checkpoint.
    """

    def __init__(self) -> None:
        self._process = self._start()

    @staticmethod
    def _start() -> "subprocess.Popen[bytes] | None":
        try:
            return subprocess.Popen(
                ["/bin/sh", "-c", "ulimit -c 0; read line"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        except OSError:
            return None

    def saw(self, number: int) -> bool:
        """Return whether this signal reached the witness too. One that has died is replaced."""
        if self._process is None:
            return False
        try:
            status = self._process.wait(_TIME_FOR_A_BROADCAST)
        except subprocess.TimeoutExpired:
            return False
        self.dismiss()
        self._process = self._start()
        return status == -number

    def dismiss(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


@contextlib.contextmanager
def collecting_signals() -> Iterator[list[int]]:
    """Give a list to which the signals that would end this process are added instead."""
    received: list[int] = []
    may_handle = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in _PASSED_ON if may_handle and hasattr(signal, name)]
    # What `nohup` had us ignore, the command must ignore too.
    before = {number: signal.getsignal(number) for number in numbers}
    before = {number: handler for number, handler in before.items() if handler != signal.SIG_IGN}
    for number in before:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _shares_our_group(process: "subprocess.Popen[bytes]") -> bool:
    return sys.platform == "win32" or os.getpgid(process.pid) == os.getpgrp()


@contextlib.contextmanager
def _waiting_for(process: "subprocess.Popen[bytes]") -> Iterator[Callable[[], object]]:
    """Give a function that pauses briefly and, where the system can tell, no longer than the process lives."""
    try:
        handle = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        yield lambda: time.sleep(POLL / 2)
        return
    with open(handle, "rb", buffering=0):
        ending = select.poll()
        ending.register(handle, select.POLLIN)
        yield lambda: ending.poll(1000 * POLL)


def run_in_foreground(
    command: Sequence[str],
    received: list[int],
    env: Mapping[str, str] | None = None,
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
    cwd: os.PathLike[str] | None = None,
) -> int:
    """Run a command, pass on what `collecting_signals` receives, and return its status: -N for signal N."""
    witness = _Witness()
    try:
        # Open descriptors are inherited too: MPI's launchers hand one to each rank.
        process = subprocess.Popen(command, env=env, cwd=cwd, close_fds=False)
        on_start(process)
        with _waiting_for(process) as wait_a_moment:
            while process.poll() is None:
                while received:
                    number = received.pop(0)
                    if not (witness.saw(number) and _shares_our_group(process)):
                        process.send_signal(number)
                wait_a_moment()
        return process.returncode
    finally:
        witness.dismiss()


def exit_as(status: int) -> NoReturn:
    """End this process as a command ended: with its exit status, or by its signal."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's core is the one of interest.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.stderr.flush()
    # All is written, and taking the interpreter down would only add to the command's time.
    os._exit(status if status >= 0 else 128 - status)

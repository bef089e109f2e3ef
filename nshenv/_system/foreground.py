"""Running a user's command as if nshenv were not there: same streams, terminal, signals and status."""

import bisect
import collections
import contextlib
import io
import os
import re
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NoReturn

from .._observer.variables import unwatched
from .._secrets.redaction import redact_arguments
from .errors import NshenvError, describe, logger, signals_blocked
from .files import read_start
from .text import encodable
from .time_limit import POLL

NOT_FOUND = 127
NOT_EXECUTABLE = 126

_CATCHABLE = frozenset(signal.valid_signals()) - {signal.SIGKILL, signal.SIGSTOP}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_PLAIN_SHELLS = ("sh", "bash", "dash", "zsh")
"""These ignore neither of the two unless their children are to as well."""
_LIMITS = (resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_DATA, resource.RLIMIT_AS)
_MIB_TO_RECORD = 192
"""Twice what a watch of a small project takes."""
_M_ARENA_MAX = -8  # From glibc's malloc.h.

# These tell a process of its own crashes, writes, children and use of the terminal.
_OWN_SIGNALS = {
    signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS,
    signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU,
}  # fmt: skip
_PASSED_ON = _CATCHABLE - _OWN_SIGNALS
_TIME_FOR_A_BROADCAST = 0.3
"""Seconds within which a signal to us and the same one to the command count as one that was sent to both."""

# It starts with all signals blocked, and prints the number and the sender of each. A byte on its input tells it to
# leave our process group, and the end of its input that we are gone.
_SIGNAL_LISTENER = """
import _signal, _thread, os

def obey():
    while os.read(0, 1):
        os.setpgid(0, 0)
    os._exit(0)

_thread.start_new_thread(obey, ())
while True:
    if hasattr(_signal, "sigwaitinfo"):
        info = _signal.sigwaitinfo(_signal.valid_signals())
        os.write(1, b"%d %d\\n" % (info.si_signo, info.si_pid))
    else:
        os.write(1, b"%d 0\\n" % _signal.sigwait(_signal.valid_signals()))
"""


def _proc_file(path: str) -> bytes | None:
    try:
        with open(f"/proc/{path}", "rb") as file:
            return file.read()
    except OSError:
        return None


def variables_for(program: str) -> dict[str, str]:
    """Return the variables that a program would have had if it had been started in place of this process."""
    variables = dict(os.environ)
    at_start = _proc_file("self/environ")
    if at_start is not None:
        # In the C locale, Python sets this variable for itself and its children (PEP 538).
        variables.pop("LC_CTYPE", None)
        for value in re.findall(rb"\0LC_CTYPE=([^\0]*)", b"\0" + at_start):
            variables["LC_CTYPE"] = os.fsdecode(value)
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
    if limit is not None and limit < _MIB_TO_RECORD << 20:
        raise NshenvError(f"ulimit allows {limit >> 20} MiB of memory, and nshenv needs {_MIB_TO_RECORD} MiB")


class Inherited:
    """The state that passes from a process to the programs that it starts.

    Python changes some of it as it starts, and nshenv changes more for its own work. The command gets it as it was.
    """

    def __init__(self) -> None:
        # Python ignores two signals before any of our code runs, and keeps no note of what they were. A shell hands on
        # what it ignores. Other parents, such as Python and uv, ignore SIGPIPE for themselves alone.
        mask = re.search(rb"\nSigIgn:\s*(\w+)", _proc_file(f"{os.getppid()}/status") or b"")
        parent = ""
        with contextlib.suppress(OSError):  # It may be another user's, as under `srun` and `sudo`.
            parent = os.path.basename(os.readlink(f"/proc/{os.getppid()}/exe"))
        by_shell = int(mask[1], 16) if mask and parent in _PLAIN_SHELLS else 0
        self.ignored = {number for number in _CATCHABLE if signal.getsignal(number) == signal.SIG_IGN}
        self.ignored -= {number for number in _IGNORED_BY_PYTHON if not by_shell >> (number - 1) & 1}
        self.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self.limits: dict[int, tuple[int, int]] = {}
        """The resource limits that this process has since lifted for itself."""
        self.descriptors: list[int] = []
        """Those that this process holds only for the command's sake."""

    @classmethod
    def set_aside(cls) -> "Inherited":
        """Note the state, and change it to what nshenv needs. This is for a process that ends with its command."""
        inherited = cls()
        with contextlib.suppress(OSError):
            for number in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):  # One of them was the listing's own.
                    if os.get_inheritable(number):  # Those that Python opens are not.
                        inherited.descriptors.append(number)
        # While this is ignored, the kernel discards the exit status of every child.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The limits are meant for the job. Our own SIGXCPU, say, would be passed on to it.
        for kind in _LIMITS:
            soft, hard = resource.getrlimit(kind)
            if soft != hard:
                inherited.limits[kind] = (soft, hard)
                resource.setrlimit(kind, (hard, hard))
        if _memory_limit() is not None:
            import ctypes

            # By default each thread reserves 64 MiB for malloc, and as much for its stack as `ulimit -s` allows.
            threading.stack_size(4 << 20)
            with contextlib.suppress(AttributeError):  # Only glibc has it.
                ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        return inherited

    def restore(self) -> None:
        """Put the state back. It is called in the child, between `fork` and `exec`."""
        for number in _CATCHABLE:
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


class Listener:
    """An idle process beside the command, which reports each signal that it gets.

    The terminal, SLURM and torchrun signal every process of a job, and so this one too. A watched Python also
    repeats to it each signal that it handles.
    """

    def __init__(self, undo: contextlib.ExitStack) -> None:
        """Start the process, which ends with `undo`."""
        self.id: int | None = None
        self._reports: IO[bytes] | None = None
        self._orders: IO[bytes] | None = None
        # Without it, a signal to the whole job reaches the command twice, which is better than no command.
        with contextlib.suppress(OSError), signals_blocked(_CATCHABLE):
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SIGNAL_LISTENER],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=unwatched(os.environ),
            )
            undo.callback(undo.enter_context(process).kill)
            assert process.stdout is not None
            os.set_blocking(process.stdout.fileno(), False)
            self.id = process.pid
            self._reports = process.stdout
            self._orders = process.stdin

    def new_reports(self) -> Iterator[tuple[int, int]]:
        """Yield the number and the sender of each signal since the last call."""
        if self._reports:
            for line in (self._reports.read() or b"").splitlines():
                number, sender = line.split()
                yield int(number), int(sender)

    def follow(self, command: int) -> None:
        """Leave our process group if the command has, as `timeout` does. A signal to the group then misses both."""
        with contextlib.suppress(OSError):
            if self._orders and os.getpgid(command) != os.getpgrp():
                self._orders.write(b"x")
                self._orders = None


def _take_report(times: list[float], since: float) -> bool:
    """Return whether a signal was reported since a moment. Each report answers for one signal only."""
    first = bisect.bisect_left(times, since)
    is_reported = first < len(times)
    del times[: first + 1]
    return is_reported


class SignalRelay:
    """Passes the signals that this process gets on to a command, unless the command got them too.

    A second Ctrl-C or SIGTERM would cut short its saving of a checkpoint.
    """

    def __init__(self, inherited: Inherited, listener: Listener) -> None:
        self.inherited = inherited
        self.listener = listener
        self.is_asked_to_stop = False
        """Whether a SIGTSTP has come, as from Ctrl-Z, and no SIGCONT since."""
        self._received: collections.deque[tuple[int, float]] = collections.deque()
        # By signal: when it was sent to the whole job, and when the command said that it had handled it.
        self._broadcast: dict[int, list[float]] = collections.defaultdict(list)
        self._handled: dict[int, list[float]] = collections.defaultdict(list)
        self._unanswered: collections.Counter[int] = collections.Counter()
        """How many of each signal we have passed on that the command has not yet said it has handled."""

    @property
    def ids(self) -> str:
        """The process ids of nshenv and of the listener, as `Setting.signal_listener` has them."""
        return f"{os.getpid()} {self.listener.id}"

    def receive(self, number: int, _frame: object) -> None:
        self._received.append((number, time.monotonic()))
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self.is_asked_to_stop = number == signal.SIGTSTP

    def take_early_signals(self) -> list[int]:
        """Return the signals that came while there was no command that could have got them too."""
        return [self._received.popleft()[0] for _ in range(len(self._received))]

    def pass_on(self, command: int) -> None:
        """Send the command each signal that has waited long enough to be sure that it came to us alone."""
        self.listener.follow(command)
        now = time.monotonic()
        for number, sender in self.listener.new_reports():
            if sender != command:
                self._broadcast[number].append(now)
            elif self._unanswered[number]:
                self._unanswered[number] -= 1
            else:
                self._handled[number].append(now)
        while self._received and self._received[0][1] + _TIME_FOR_A_BROADCAST <= now:
            number, received_at = self._received.popleft()
            was_broadcast = _take_report(self._broadcast[number], received_at - _TIME_FOR_A_BROADCAST)
            was_handled = _take_report(self._handled[number], received_at - _TIME_FOR_A_BROADCAST)
            if not was_broadcast and not was_handled:
                self._unanswered[number] += 1
                with contextlib.suppress(OSError):  # It may have become another user's.
                    os.kill(command, number)
        if not self._received:
            for times in (*self._broadcast.values(), *self._handled.values()):
                del times[: bisect.bisect_left(times, now - _TIME_FOR_A_BROADCAST)]

    def stop_with(self, command: int) -> None:
        """Once the command has stopped, do so until SIGCONT: a shell prompts again only when its own child stops."""
        import psutil

        with contextlib.suppress(psutil.Error):
            if psutil.Process(command).status() == psutil.STATUS_STOPPED:
                self.is_asked_to_stop = False
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, self.receive)


@contextlib.contextmanager
def collecting_signals(
    inherited: Inherited | None = None, listener: Listener | None = None
) -> Iterator[SignalRelay]:
    """Within the block, signals do not act on this process. They are kept for `run_in_foreground`."""
    with contextlib.ExitStack() as undo:
        relay = SignalRelay(inherited or Inherited(), listener or Listener(undo))
        if threading.current_thread() is threading.main_thread():
            # Also those that were ignored or blocked: the command starts so too, but may change that.
            for number in _PASSED_ON:
                if signal.getsignal(number) is not None:  # A handler from C could not be put back.
                    undo.callback(signal.signal, number, signal.signal(number, relay.receive))
            if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:
                undo.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield relay


def run_in_foreground(
    command: Sequence[str],
    relay: SignalRelay,
    env: Mapping[str, str] | None = None,
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
    cwd: os.PathLike[str] | None = None,
) -> int:
    """Run a command, pass signals on to it, and return its status: -N for signal N."""
    with signals_blocked(_CATCHABLE):  # So that a child loses none before it is ready for them.
        early_signals = relay.take_early_signals()
        # Open descriptors are inherited too: MPI's launchers hand one to each rank.
        process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            close_fds=False,
            restore_signals=False,
            preexec_fn=relay.inherited.restore,
        )
    relay.inherited.release_descriptors()
    for number in early_signals:
        process.send_signal(number)
    on_start(process)
    with contextlib.ExitStack() as handles:
        # Where the system can tell, a pause lasts no longer than the command lives.
        ending = select.poll()
        with contextlib.suppress(AttributeError, OSError):
            ending.register(handles.enter_context(io.FileIO(os.pidfd_open(process.pid))), select.POLLIN)
        while process.poll() is None:
            relay.pass_on(process.pid)
            if relay.is_asked_to_stop:
                relay.stop_with(process.pid)
            ending.poll(1000 * POLL / 2)
    return process.returncode


def status_if_not_runnable(program: str) -> int | None:
    """If a program cannot be run, say why and return the status that a shell gives."""
    if shutil.which(program) is not None:
        return None
    name = encodable(redact_arguments([program])[0])
    if "/" in program and os.path.exists(program):
        logger().error("%s: it is not executable", name)
        return NOT_EXECUTABLE
    logger().error("%s: no such command", name)
    return NOT_FOUND


def run_as_a_shell_would(
    command: Sequence[str],
    relay: SignalRelay,
    env: Mapping[str, str],
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
) -> int:
    """As `run_in_foreground`, but a script needs no `#!` line, and a failure to start is a status."""
    program = shutil.which(command[0]) or command[0]
    start = read_start(program, 128) if os.access(program, os.R_OK) else None
    if start is not None and not start.startswith(b"#!") and b"\0" not in start:
        command = ["/bin/sh", program, *command[1:]]
    try:
        return run_in_foreground(command, relay, env, on_start)
    except OSError as error:
        logger().error("%s", describe(error))
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def exit_as(status: int) -> NoReturn:
    """End this process as a command ended: with its exit status, or by its signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's core is the one of interest.
        if -status in _CATCHABLE:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # All is written, and taking the interpreter down would only add to the command's time.
    os._exit(status if status >= 0 else 128 - status)

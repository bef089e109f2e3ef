"""Running a user's command as if nshenv were not there: same streams, terminal, signals and status."""

import collections
import contextlib
import logging
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from .._observer.variables import unwatched
from .._secrets.redaction import redact_arguments
from .errors import describe
from .files import read_start
from .inherited import CATCHABLE, Inherited
from .text import encodable
from .time_limit import POLL

NOT_FOUND = 127
NOT_EXECUTABLE = 126

# These tell a process of its own crashes, writes, children and use of the terminal.
_OWN_SIGNALS = {
    signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS,
    signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU,
}  # fmt: skip
_PASSED_ON = CATCHABLE - _OWN_SIGNALS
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

_log = logging.getLogger("nshenv")


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block all signals, so that a child loses none before it is ready for them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Listener:
    """An idle process beside the command, which reports each signal that it gets.

    The terminal, SLURM and torchrun signal every process of a job, and so this one too. A watched Python also
    repeats to it each signal that it handles.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._has_left_group = False
        # Without it, a signal to the whole job reaches the command twice, which is better than no command.
        with contextlib.suppress(OSError), _signals_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SIGNAL_LISTENER],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=unwatched(os.environ),
            )
        if self._process and self._process.stdout:
            os.set_blocking(self._process.stdout.fileno(), False)

    @property
    def id(self) -> int | None:
        return self._process.pid if self._process else None

    def new_reports(self) -> Iterator[tuple[int, int]]:
        """Yield the number and the sender of each signal since the last call."""
        if self._process and self._process.stdout:
            for line in (self._process.stdout.read() or b"").splitlines():
                number, sender = line.split()
                yield int(number), int(sender)

    def follow(self, command: int) -> None:
        """Leave our process group if the command has, as `timeout` does. A signal to the group then misses both."""
        if self._has_left_group or not (self._process and self._process.stdin):
            return
        with contextlib.suppress(OSError):
            if os.getpgid(command) != os.getpgrp():
                self._has_left_group = True
                self._process.stdin.write(b"x")

    def stop(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()


class SignalRelay:
    """Passes the signals that this process gets on to a command, unless the command got them too.

    A second Ctrl-C or SIGTERM would cut short its saving of a checkpoint.
    """

    def __init__(self, inherited: Inherited) -> None:
        self.inherited = inherited
        self.listener = _Listener()
        self.is_asked_to_stop = False
        """Whether a SIGTSTP has come, as from Ctrl-Z, and no SIGCONT since."""
        self._received: collections.deque[tuple[int, float]] = collections.deque()
        # By signal: when it was sent to the whole job, and when the command said that it had handled it.
        self._broadcast: dict[int, list[float]] = collections.defaultdict(list)
        self._handled: dict[int, list[float]] = collections.defaultdict(list)
        self._unanswered: collections.Counter[int] = collections.Counter()
        """How many of each signal we have passed on that the command has not yet said it has handled."""

    def receive(self, number: int, _frame: object) -> None:
        self._received.append((number, time.monotonic()))
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self.is_asked_to_stop = number == signal.SIGTSTP

    def take_early_signals(self) -> list[int]:
        """Return the signals that came while there was no command that could have got them too."""
        return [self._received.popleft()[0] for _ in range(len(self._received))]

    def _read_reports(self, command: int) -> None:
        now = time.monotonic()
        for number, sender in self.listener.new_reports():
            if sender != command:
                self._broadcast[number].append(now)
            elif self._unanswered[number]:
                self._unanswered[number] -= 1
            else:
                self._handled[number].append(now)

    def _forget_reports_before(self, moment: float) -> None:
        for times in (*self._broadcast.values(), *self._handled.values()):
            while times and times[0] < moment:
                del times[0]

    def _take_report(self, number: int) -> bool:
        """Return whether the command is known to have got a signal. Each report answers for one signal only."""
        is_known = False
        for times in (self._broadcast[number], self._handled[number]):
            if times:
                del times[0]
                is_known = True
        return is_known

    def pass_on(self, command: int) -> None:
        """Send the command each signal that has waited long enough to be sure that it came to us alone."""
        self.listener.follow(command)
        now = time.monotonic()
        self._read_reports(command)
        while self._received and self._received[0][1] + _TIME_FOR_A_BROADCAST <= now:
            number, received_at = self._received.popleft()
            self._forget_reports_before(received_at - _TIME_FOR_A_BROADCAST)
            if not self._take_report(number):
                self._unanswered[number] += 1
                with contextlib.suppress(OSError):  # It may have become another user's.
                    os.kill(command, number)
        if not self._received:
            self._forget_reports_before(now - _TIME_FOR_A_BROADCAST)

    def stop_with_command(self) -> None:
        """Stop this process until SIGCONT, since a shell gives its prompt back only when its own child stops."""
        self.is_asked_to_stop = False
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self.receive)


@contextlib.contextmanager
def collecting_signals(inherited: Inherited | None = None) -> Iterator[SignalRelay]:
    """Within the block, signals do not act on this process. They are kept for `run_in_foreground`."""
    relay = SignalRelay(inherited or Inherited())
    with contextlib.ExitStack() as undo:
        undo.callback(relay.listener.stop)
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


def _is_stopped(process: "subprocess.Popen[bytes]") -> bool:
    import psutil

    try:
        return bool(psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


def run_in_foreground(
    command: Sequence[str],
    relay: SignalRelay,
    env: Mapping[str, str] | None = None,
    on_start: Callable[["subprocess.Popen[bytes]"], None] = lambda _: None,
    cwd: os.PathLike[str] | None = None,
) -> int:
    """Run a command, pass signals on to it, and return its status: -N for signal N."""
    with _signals_blocked():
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
    with _waiting_for(process) as wait_a_moment:
        while process.poll() is None:
            relay.pass_on(process.pid)
            if relay.is_asked_to_stop and _is_stopped(process):
                relay.stop_with_command()
            wait_a_moment()
    return process.returncode


def status_if_not_runnable(program: str) -> int | None:
    """If a program cannot be run, say why and return the status that a shell gives."""
    if shutil.which(program) is not None:
        return None
    name = encodable(redact_arguments([program])[0])
    if "/" in program and os.path.exists(program):
        _log.error("%s: it is not executable", name)
        return NOT_EXECUTABLE
    _log.error("%s: no such command", name)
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
        _log.error("%s", describe(error))
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_EXECUTABLE


def exit_as(status: int) -> NoReturn:
    """End this process as a command ended: with its exit status, or by its signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's core is the one of interest.
        if -status in CATCHABLE:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    # All is written, and taking the interpreter down would only add to the command's time.
    os._exit(status if status >= 0 else 128 - status)

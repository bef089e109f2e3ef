"""Child processes that end by a deadline, use bounded memory, and do not mind a fork elsewhere."""

import contextlib
import fcntl
import io
import json
import math
import os
import re
import selectors
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from typing import IO, Any, NamedTuple

from .._observer.variables import unwatched
from .._regex import regex
from .._secrets.redaction import redact
from .errors import NshenvError
from .files import MIB, PathLike
from .time_limit import POLL, deadline_in, keep_alive, require_time_left

MAX_OUTPUT = 64 * MIB
_GRACE = 0.2
"""Seconds that a child is waited for although the deadline has passed, and again after it was killed."""
_FIRST_PAUSE = 0.0002
_PIPE_SIZE = 65536

_SHELL = "/bin/sh"
_PRINT_STATUS = '"$@"; echo "nshenv-exit-status=$?" >&2'
_PRINTED_STATUS = regex(rb"nshenv-exit-status=([0-9]+)\n")
_STATUS_LOST = 256
"""Stands for the status of a child that was reaped by someone else. No real one is so high."""


class TooMuchOutputError(NshenvError):
    """A child printed more than its caller can use."""


class Finished(NamedTuple):
    """What a child left behind."""

    label: str
    code: int
    out: bytes
    err: bytes

    def complaint(self, lines: int = 4) -> str:
        """Return the end of standard error, on one line and without credentials."""
        tail = [line.strip() for line in self.err[-8192:].decode(errors="replace").splitlines()]
        return redact(" ".join([line for line in tail if line][-lines:])) or f"exit status {self.code}"

    def output(self) -> bytes:
        """Return standard output, or raise if the child failed."""
        if self.code:
            raise NshenvError(f"{self.label} failed: {self.complaint()}")
        return self.out

    def answer(self, tag: str) -> Any:
        """Return the JSON after a tag, which sets its line apart from whatever else was printed; None if none."""
        lines = re.findall(f"(?m)^{tag}(.*)\n", self.out.decode(errors="replace"))
        return json.loads(lines[-1]) if lines else None


def _file_holding(data: bytes) -> IO[bytes]:
    """Return a child's input as a file. A pipe would never end while a forked process held its other side."""
    if not data:
        return open(os.devnull, "rb")
    if hasattr(os, "memfd_create"):
        file = open(os.memfd_create("input"), "w+b")  # noqa: SIM115
    else:
        import tempfile

        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def _reporting_its_status(command: Sequence[str]) -> Sequence[str]:
    """Return the command to start. Where its exit status may never reach us, a shell runs it and prints that.

    The kernel discards the status in a job that ignores SIGCHLD, and a job's own handler may collect it first.
    """
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL or not os.path.exists(_SHELL):
        return command
    program = shutil.which(command[0])
    return [_SHELL, "-c", _PRINT_STATUS, "sh", program, *command[1:]] if program else command


class Child:
    """A running process whose output is collected. It comes from `posix_spawn`, and has ended when it exits.

    `subprocess` waits for pipes to close, as it starts a child and as it reads from one. A data loader that
    forks at that moment holds them open for as long as its workers live.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        label: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: PathLike | None = None,
        stdin: bytes = b"",
    ) -> None:
        """Start a command, without waiting for it."""
        keep_alive()
        self._label = label or command[0]
        self._code: int | None = None
        self._is_being_read = False
        self._reaping = threading.Lock()
        self._pipes: list[io.FileIO] = []
        self._opened: subprocess.Popen[bytes] | None = None
        # What nshenv runs for itself is no part of a watched run.
        env = unwatched(os.environ if env is None else env)
        try:
            with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
                streams = [theirs.enter_context(_file_holding(stdin)).fileno()]
                for _ in ("output", "errors"):
                    reading, writing = os.pipe()
                    theirs.callback(os.close, writing)
                    self._pipes.append(ours.enter_context(io.FileIO(reading)))
                    os.set_blocking(reading, False)
                    streams.append(writing)
                for number, stream in enumerate(streams):
                    # If the job has closed a standard stream, a pipe may have its number and be overwritten.
                    streams[number] = fcntl.fcntl(stream, fcntl.F_DUPFD_CLOEXEC, len(streams))
                    theirs.callback(os.close, streams[number])
                self._id = self._spawn(_reporting_its_status(command), env, streams, cwd)
                ours.pop_all()
        except OSError as error:
            raise NshenvError(f"cannot run {command[0]}: {error.strerror}") from error

    def _spawn(
        self, command: Sequence[str], env: Mapping[str, str], streams: list[int], cwd: PathLike | None
    ) -> int:
        if cwd is not None:
            # `posix_spawn` cannot change the folder. No capture asks for that.
            stdin, stdout, stderr = streams
            self._opened = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, cwd=cwd, start_new_session=True
            )
            return self._opened.pid
        return os.posix_spawnp(
            command[0],
            list(command),
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
            setpgroup=0,
            # Python ignores the first two, and a job may ignore the third.
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD),
        )

    def _has_ended(self) -> bool:
        with self._reaping:
            if self._code is None:
                try:
                    found, status = os.waitpid(self._id, os.WNOHANG)
                    self._code = os.waitstatus_to_exitcode(status) if found else None
                except ChildProcessError:
                    self._code = _STATUS_LOST
                if self._opened:
                    self._opened.returncode = self._code
            return self._code is not None

    def _read_to_end(self, deadline: float, limit: int) -> list[bytearray]:
        outputs = [bytearray(), bytearray()]
        pause = _FIRST_PAUSE
        with selectors.PollSelector() as selector:
            for pipe, output in zip(self._pipes, outputs, strict=True):
                selector.register(pipe, selectors.EVENT_READ, output)
            while True:
                has_ended = self._has_ended()
                require_time_left(math.inf if has_ended else deadline, self._label)
                ready = selector.select(0 if has_ended else POLL) if selector.get_map() else []
                if has_ended and not ready:
                    return outputs
                for key, _ in ready:
                    chunk = os.read(key.fd, _PIPE_SIZE)
                    key.data.extend(chunk)
                    if not chunk:
                        selector.unregister(key.fileobj)
                if len(outputs[0]) > limit or len(outputs[1]) > MAX_OUTPUT:
                    raise TooMuchOutputError(f"{self._label} printed more than {limit // MIB} MiB")
                if not ready and not selector.get_map():
                    time.sleep(pause)
                    pause = min(2 * pause, POLL)

    def finish(self, deadline: float, limit: int = MAX_OUTPUT) -> Finished:
        """Wait for the child. One that has already ended is read even if the deadline has passed."""
        self._is_being_read = True
        try:
            out, err = self._read_to_end(max(deadline, deadline_in(_GRACE)), limit)
        finally:
            self._is_being_read = False
            self.stop()
        if printed := _PRINTED_STATUS.search(err):
            return Finished(self._label, int(printed[1]), bytes(out), bytes(err[: printed.start()]))
        if self._code == _STATUS_LOST:
            raise NshenvError(f"the exit status of {self._label} is unknown, as other code has collected it")
        return Finished(self._label, self._code or 0, bytes(out), bytes(err))

    def stop(self) -> None:
        """End the child and those that it started. One stuck in a driver is not waited for."""
        # Once the child is reaped, its id may belong to a stranger.
        with self._reaping, contextlib.suppress(ProcessLookupError, PermissionError):
            if self._code is None:
                os.killpg(self._id, signal.SIGKILL)
        given_up = deadline_in(_GRACE)
        while not self._has_ended() and time.monotonic() < given_up:
            time.sleep(5 * _FIRST_PAUSE)
        if not self._is_being_read:
            for pipe in self._pipes:
                pipe.close()


def run(command: Sequence[str], deadline: float, **options: Any) -> Finished:
    """Run a command to its end. The options are those of `Child`."""
    return Child(command, **options).finish(deadline)

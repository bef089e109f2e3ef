"""Child processes that end by a deadline and use bounded memory."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from .errors import NshenvError
from .files import MIB
from .redaction import redact

MAX_OUTPUT = 64 * MIB
_GRACE = 0.2


def deadline_in(seconds: float) -> float:
    return time.monotonic() + seconds


def remaining(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0.0), threading.TIMEOUT_MAX)


class TooMuchOutputError(NshenvError):
    """A child printed more than its caller can use."""


@dataclass(frozen=True)
class Finished:
    """What a child left behind."""

    label: str
    code: int
    out: bytes
    err: bytes

    def complaint(self, lines: int = 4) -> str:
        """The end of standard error, on one line and without credentials."""
        tail = [line.strip() for line in self.err[-8192:].decode(errors="replace").splitlines()]
        return redact(" ".join([line for line in tail if line][-lines:])) or f"exit status {self.code}"

    def output(self) -> bytes:
        """Standard output, if the child succeeded."""
        if self.code:
            raise NshenvError(f"{self.label} failed: {self.complaint()}")
        return self.out


class Child:
    """A running process with piped output, which leads its own process group unless it shares a terminal."""

    def __init__(self, process: "subprocess.Popen[bytes]", label: str) -> None:
        self._process = process
        self._label = label
        self._overflowed = False
        self._is_read = False

    def _drain(self, pipe: IO[bytes], into: bytearray, limit: int) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 65536):
                into += chunk
                if len(into) > limit:
                    self._overflowed = True
                    self._kill()
                    return

    @staticmethod
    def _feed(pipe: IO[bytes], data: bytes) -> None:
        with contextlib.suppress(OSError), pipe:
            pipe.write(data)

    def _kill(self) -> None:
        # Once the child is reaped, its id may belong to a stranger.
        if self._process.returncode is None:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(OSError):
                self._process.kill()

    def stop(self) -> None:
        """End the child. One stuck in a driver cannot be killed, so it is not waited for."""
        if self._process.returncode is None:
            self._kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE / 4)
        if not self._is_read:
            for pipe in filter(None, (self._process.stdout, self._process.stderr)):
                pipe.close()

    def finish(self, deadline: float, stdin: bytes = b"", limit: int = MAX_OUTPUT) -> Finished:
        """Wait for the child. One that has already ended is read even if the deadline has passed."""
        process, out, err = self._process, bytearray(), bytearray()
        # Threads, since Windows cannot select on pipes. They end when the child does.
        threads = [
            threading.Thread(target=self._drain, args=arguments, daemon=True)
            for arguments in ((process.stdout, out, limit), (process.stderr, err, MAX_OUTPUT))
        ]
        if process.stdin:
            threads.append(threading.Thread(target=self._feed, args=(process.stdin, stdin), daemon=True))
        self._is_read = True
        deadline = max(deadline, deadline_in(_GRACE))
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(remaining(deadline))
            if self._overflowed:
                raise TooMuchOutputError(f"{self._label} printed more than {limit // MIB} MiB")
            if not any(thread.is_alive() for thread in threads):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return Finished(self._label, process.wait(remaining(deadline)), bytes(out), bytes(err))
            raise NshenvError(f"{self._label} did not finish within the time limit")
        finally:
            self.stop()


def run(
    command: Sequence[str],
    deadline: float,
    *,
    label: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
) -> Finished:
    """Run a command to its end, with no input."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
    except OSError as error:
        raise NshenvError(f"cannot run {command[0]}: {error.strerror}") from error
    return Child(process, label or command[0]).finish(deadline)

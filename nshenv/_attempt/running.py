"""`nshenv run` from start to end. If nothing can refuse the command, it starts first and is described meanwhile."""

import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .._code.worktree import Limits
from .._system.errors import NshenvError, harmless_writes
from .._system.foreground import (
    Inherited,
    Listener,
    SignalRelay,
    collecting_signals,
    run_as_a_shell_would,
    status_if_not_runnable,
    variables_for,
)
from .._system.text import printable
from .._system.time_limit import deadline_in, in_background, or_warning
from .._watch import preload
from .._watch.logs import LogFolder
from .start import Start

if TYPE_CHECKING:
    from .command import CommandAttempt
    from .options import Options

_UNWATCHED = "The command runs unwatched"
_MISMATCH = 1
_WAIT_FOR_FOLDER = 60.0


def _fail(mismatch: NshenvError, status: int = 0) -> int:
    """Say why a command fails, and return the status for that, unless it has failed with its own."""
    with harmless_writes():
        print("nshenv:", "\n".join(map(printable, str(mismatch).splitlines())), file=sys.stderr)
    return status or _MISMATCH


class WatchedRun:
    """One command under a watch."""

    def __init__(self, argv: list[str], options: "Callable[[], Options]", timeout: float, steps: str) -> None:
        """`options` is called as late as can be, since it needs most of nshenv. For `steps`, see `Setting.steps`."""
        self._argv = argv
        self._options = options
        self._timeout = timeout
        self._steps = steps
        self._attempt: CommandAttempt | None = None
        self._describing: threading.Thread | None = None
        self._has_ended = threading.Event()

    def _describe(self, start: Start) -> None:
        """Capture, judge and write the attempt, and make its watch."""

        def capture() -> "CommandAttempt":
            from .command import CommandAttempt

            return CommandAttempt(start, self._options())

        attempt = or_warning(_UNWATCHED, deadline_in(self._timeout), capture)
        if start.file and not start.file.exists():
            # The command has cleared the run's folder, and may be about to make it anew.
            self._has_ended.wait(_WAIT_FOR_FOLDER)
        if attempt:
            self._attempt = or_warning(_UNWATCHED, deadline_in(self._timeout), attempt.begin)

    def _follow(self, start: Start, child: "subprocess.Popen[bytes]") -> None:
        if start.logs:
            self._describe(start)
        if self._attempt:
            self._attempt.on_start(child)
        elif start.logs:
            start.logs.close()

    def _run(self, start: Start, logs: LogFolder, relay: SignalRelay) -> int:
        logs.setting.steps = self._steps
        if "@" in self._steps:
            from .._watch.steps import adopt_orphans

            adopt_orphans()
        if relay.listener.id:
            logs.setting.signal_listener = relay.ids

        def on_start(child: "subprocess.Popen[bytes]") -> None:
            self._describing = in_background(lambda: self._follow(start, child))

        variables = variables_for(self._argv[0]) | logs.setting.as_variables(preload.library())
        status = run_as_a_shell_would(self._argv, relay, variables, on_start)
        self._has_ended.set()
        if self._describing:
            self._describing.join()
        elif start.logs and not self._attempt:
            self._describe(start)  # The command could not be started.
        return status

    def _finish(self, attempt: "CommandAttempt", status: int) -> int:
        attempt.end(_MISMATCH if attempt.refusal else status)
        if attempt.refusal:
            return _fail(attempt.refusal)
        failure = "The completed record could not be compared"
        found = or_warning(failure, deadline_in(self._timeout), lambda: [attempt.late_mismatch()])
        mismatch = found[0] if found else attempt.options.unchecked_lock()
        return _fail(mismatch, status) if mismatch else status

    def run(
        self,
        run_dir: Path | None,
        limits: Limits | None,
        inherited: Inherited,
        listener: Listener,
        *,
        may_hurry: bool,
    ) -> int:
        """Run the command, and return the status to exit with, which is -N for signal N.

        Args:
            may_hurry: Whether the options allow the command to start before the run is described.
        """
        status = status_if_not_runnable(self._argv[0])
        if status is not None:
            return status

        def begin() -> Start:
            start = Start(self._argv, run_dir, inherited.descriptors)
            if may_hurry:
                start.read_ahead(limits, self._timeout)
            return start

        start = or_warning(_UNWATCHED, deadline_in(self._timeout), begin)
        logs = start.logs if start else None
        if start and not logs:
            self._describe(start)
        if self._attempt and self._attempt.refusal:
            return _fail(self._attempt.refusal)
        if self._attempt:
            logs = self._attempt.watch.logs
        elif not may_hurry and (refusal := self._options().unchecked_lock()):
            return _fail(refusal)

        with collecting_signals(inherited, listener) as relay:
            if start is None or logs is None:
                return run_as_a_shell_would(self._argv, relay, variables_for(self._argv[0]))
            status = self._run(start, logs, relay)
            return self._finish(self._attempt, status) if self._attempt else status

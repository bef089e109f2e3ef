"""Running a command as an attempt of a run, as `nshenv run` does."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from .._observer.variables import for_watch
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError, harmless_writes
from .._system.foreground import collecting_signals, run_as_a_shell_would, status_if_not_runnable
from .._system.inherited import Inherited, variables_for
from .._system.text import printable
from .._system.time_limit import deadline_in, or_warning
from .._watch import report
from .._watch.logs import Ranks
from .._watch.processes import Process, checkout_of, expected_process, files_named_by
from .._watch.report import Ending
from .._watch.watch import Subject, project_of
from .attempt import Attempt
from .history import History, UnsharedCode
from .of_command import UNKNOWN_WITHOUT_PYTHON, Job, WatchOfCommand, with_command_of, without_later_seed
from .ranks import own_rank, world_size

_DEFAULT_FOLDER = "runs"
_MISMATCH = 1


def _new_run_dir() -> Path:
    """Make `runs/<time>`, with a number after it if another run began within the same second."""
    stem, number = time.strftime("%Y%m%d-%H%M%S"), 1
    while True:
        folder = Path(_DEFAULT_FOLDER, stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
            if folder.parent.is_dir():
                continue
        except OSError:
            pass  # Writing the record will say why.
        return folder


def _capture_options(job: Job, run_dir: Path, expected: Process | None) -> dict[str, Any]:
    """Return the options of the first capture, which describes an interpreter only if the command names one."""
    options = {**job.options, "base_dir": run_dir, "git_root": checkout_of(job.command)}
    if job.policy.gate and not options.get("inputs"):
        options |= job.policy.gate.capture_options()
    if expected:
        return options | {"python": expected.python, "skip": ["argv"]}
    return options | {"skip": ["argv", *UNKNOWN_WITHOUT_PYTHON]}


def _begin(job: Job) -> WatchOfCommand | NshenvError:
    """Write the attempt's first record and return its watch, or return why the command may not run."""
    ranks = Ranks(own_rank(), world_size())
    writes = ranks.own == 0
    needs_record = writes or job.policy.can_refuse
    expected = expected_process(job.command)
    history = History(job.run_dir or (_new_run_dir() if writes else _DEFAULT_FOLDER))
    attempt = Attempt(job.policy, job.limits if writes else None, deadline_in(job.timeout))

    options = _capture_options(job, history.folder, expected)
    record = attempt.capture(EnvironmentConfig, options) if needs_record else EnvironmentConfig()
    project = project_of(record)
    if expected:
        record = with_command_of(record, expected)
    record = report.started(
        record, job.command, os.getcwd(), expected, project, ranks.count if expected else None
    )

    is_judged = expected is not None and needs_record
    refusal = attempt.verdict(without_later_seed(record), history, writes=writes) if is_judged else None
    if writes:
        attempt.write(history, record, UnsharedCode(attempt.patch(record)), refusal)
    if refusal:
        return refusal

    subject = Subject(
        command=job.command,
        cwd=os.getcwd(),
        record=record if writes else None,
        history=history,
        file=history.own_file if writes else None,
        project=project,
        outputs=job.outputs,
        limits=job.limits,
    )
    watch = WatchOfCommand(job, subject, job.run_dir or Path(_DEFAULT_FOLDER), ranks, record, is_judged)
    if writes and not expected:
        for path in files_named_by(job.command):
            watch.collector.usage.add_named(path, "argument")
    return watch


def _say(mismatch: NshenvError) -> None:
    with harmless_writes():
        print("nshenv:", "\n".join(map(printable, str(mismatch).splitlines())), file=sys.stderr)


def run_command(job: Job, inherited: Inherited) -> int:
    """Run a command under a watch, and return the status to exit with, which is -N for signal N."""
    status = status_if_not_runnable(job.command[0])
    if status is not None:
        return status
    watch = (
        or_warning("The command runs unwatched", deadline_in(job.timeout), lambda: _begin(job))
        or job.policy.unchecked_lock()
    )
    if isinstance(watch, NshenvError):
        _say(watch)
        return _MISMATCH

    variables = variables_for(job.command[0])
    with collecting_signals(inherited) as relay:
        if watch is None:
            return run_as_a_shell_would(job.command, relay, variables)

        def on_start(process: "subprocess.Popen[bytes]") -> None:
            watch.command_process = process
            watch.start(process.pid)

        if relay.listener.id:
            watch.setting.signal_listener = f"{os.getpid()} {relay.listener.id}"
        status = run_as_a_shell_would(job.command, relay, variables | for_watch(watch.setting), on_start)
        watch.finish(Ending(_MISMATCH if watch.refusal else status))
    if watch.refusal:
        _say(watch.refusal)
        return _MISMATCH
    late_mismatch = watch.late_mismatch or watch.unchecked_lock()
    if late_mismatch:
        _say(late_mismatch)
        return status or _MISMATCH
    return status

"""Running a command as an attempt of a run, as `nshenv run` does."""

import logging
import os
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from .._compare.gate import MismatchError
from .._observer.variables import for_watch
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError, describe
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.redaction import redact_arguments
from .._system.text import encodable
from .._system.time_limit import deadline_in, or_warning
from .attempt import Attempt
from .history import History, UnsharedCode
from .ranks import own_rank, world_size
from .watching import report
from .watching.command_line import as_a_shell_runs, checkout_of, expected_process, files_named_by
from .watching.logs import Ranks
from .watching.of_command import (
    UNKNOWN_WITHOUT_PYTHON,
    Job,
    WatchOfCommand,
    with_command_of,
    without_later_seed,
)
from .watching.processes import Process
from .watching.report import Ending
from .watching.watch import Subject, project_of

_DEFAULT_FOLDER = "runs"
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126

_log = logging.getLogger("nshenv")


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


def run_command(job: Job) -> int:
    """Run a command under a watch and return its status, which is -N for signal N. Raise if it is refused."""
    program = job.command[0]
    if shutil.which(program) is None:
        exists = "/" in program and os.path.exists(program)
        _log.error(
            "%s: %s",
            encodable(redact_arguments([program])[0]),
            "it is not executable" if exists else "no such command",
        )
        return _NOT_EXECUTABLE if exists else _NOT_FOUND
    watch = (
        or_warning("The command runs unwatched", deadline_in(job.timeout), lambda: _begin(job))
        or job.policy.unchecked_lock()
    )
    if isinstance(watch, NshenvError):
        raise MismatchError(str(watch), watch.diff)

    def on_start(process: "subprocess.Popen[bytes]") -> None:
        if watch:
            watch.command_process = process
            watch.start(process.pid)

    variables = {**os.environ, **for_watch(watch.setting)} if watch else None
    with collecting_signals() as received:
        try:
            status = run_in_foreground(as_a_shell_runs(job.command), received, variables, on_start)
        except OSError as error:
            _log.error("%s", describe(error))
            status = _NOT_EXECUTABLE
        if watch:
            watch.finish(Ending(1 if watch.refusal else status))
    if watch and watch.refusal:
        raise MismatchError(str(watch.refusal), watch.refusal.diff)
    if watch and job.policy.gate and not watch.is_judged:
        _log.warning(
            "%s was not checked, since no Python process of the command was observed", job.policy.gate.name
        )
    return status

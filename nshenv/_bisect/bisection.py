"""`bisect`, and its result."""

import logging
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._compare import report
from .._compare.change import Change
from .._compare.changes import Diff, as_dict
from .._compare.sources import Source
from .._system import unfinished
from .._system.errors import NshenvError, Progress, describe, log_progress
from .._system.files import PathLike
from .inquiry import Inquiry, NoCauseError, not_applied
from .task import SCRATCH, Task, make_task
from .trials import Journal, Trials
from .workshop import Workshop

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Bisection:
    """What turns a good run bad. It is false if no cause was found, and then `verdict` says why."""

    verdict: str
    cause: list[Change] = field(default_factory=list)
    """As in a diff of the good run and the bad one."""
    trials: int = 0
    is_confirmed: bool = False
    """Whether the bad run was good with the cause undone."""
    notes: list[str] = field(default_factory=list)
    logs: Path | None = None
    """The folder with each trial's output."""

    def __bool__(self) -> bool:
        return bool(self.cause)

    def _as_diff(self) -> Diff:
        return Diff(["good", "bad"], self.cause)

    def __str__(self) -> str:
        return "\n".join([self.verdict, *report.as_lines(self._as_diff()), *self.notes])

    def to_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        return {
            "cause": list(map(as_dict, self.cause)),
            "trials": self.trials,
            "confirmed": self.is_confirmed,
            "verdict": self.verdict,
            "notes": self.notes,
            "logs": self.logs and str(self.logs),
        }


def _remove_scratch(task: Task) -> None:
    for folder in task.folder.glob(f"{SCRATCH}*"):
        if folder.name.removeprefix(SCRATCH).isdigit():
            shutil.rmtree(folder, ignore_errors=True)


def _inquire(task: Task, journal: Journal, on_progress: Progress) -> Bisection:
    workshop = Workshop(task, on_progress)
    trials = Trials(task, workshop, journal, on_progress)
    caveats = list(dict.fromkeys(filter(None, [*workshop.notes, not_applied(task, workshop)])))
    try:
        found = Inquiry(task, workshop, trials).carry_out()
    except NoCauseError as error:
        return Bisection(str(error), trials=trials.count, notes=caveats, logs=journal.logs)
    confirmation = (
        "BAD is good with it undone" if found.is_confirmed else "but BAD cannot be judged with it undone"
    )
    verdict = f"Found the cause in {trials.count} trials; {confirmation}."
    return Bisection(
        verdict, found.cause, trials.count, found.is_confirmed, found.notes + caveats, journal.logs
    )


def carry_out_bisect(task: Task, on_progress: Progress) -> Bisection:
    """Do what a task says, going on from the trials of one that was interrupted."""
    if not task.differences:
        rest = (
            f"only in {', '.join(task.unapplied[:8])}"
            if task.unapplied
            else "in nothing that their records hold"
        )
        return Bisection(f"There is no difference that nshenv can apply: the runs differ {rest}.")
    goes_on = unfinished.is_abandoned(task.folder)
    try:
        with unfinished.filling(task.folder):
            _remove_scratch(task)
            try:
                return _inquire(task, Journal(task, goes_on), on_progress)
            finally:
                _remove_scratch(task)
    except OSError as error:
        raise NshenvError(f"cannot bisect in {task.folder}: {describe(error)}") from error


def bisect(
    good: Source,
    bad: Source,
    test: str | Sequence[str] = (),
    *,
    folder: PathLike | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    installer: str | None = None,
) -> Bisection:
    """Find the smallest set of packages, code, variables and arguments that turns a good run bad. It does not ask.

    The result has `cause`, `trials`, `is_confirmed`, `verdict`, `notes` and `logs`. It is false if there is no
    cause to trust, as when the test is flaky.

    Args:
        test: A command that exits with 0 for good and 125 if it cannot tell. By default the run's own command is
            run, and its exit code and declared outputs are compared with the good run's.
        folder: For the scratch restore and the logs; by default one in the user's cache. The rest is as for `restore`.
    """
    command = shlex.split(test) if isinstance(test, str) else list(map(str, test))
    task = make_task(good, bad, command, folder=folder, repo=repo, python=python, installer=installer)
    result = carry_out_bisect(task, log_progress)
    if not result:
        _log.warning("%s", result)
    return result

"""Restoring a run, running it again, and comparing the two."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from .._sections.root import EnvironmentConfig
from .._system import unfinished
from .._system.errors import NshenvError, Progress, log_progress
from .._system.files import PathLike
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.text import listing, printable
from .command import Command, outside_outputs
from .launch import (
    guard_against,
    holds_files,
    output_places,
    prepare_folders,
    runnable_command,
    under_watch,
    watched_record,
)
from .needs import needs_of
from .originals import require_originals_out_of_reach
from .plan import Plan, make_plan
from .repetition import basis_of, differences
from .restore import Restored, carry_out

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Rerun:
    """Whether a run repeated."""

    matches: bool
    """Whether the environment, the sources, the inputs, the exit code and the declared outputs are all as recorded."""
    restored: Restored
    record: EnvironmentConfig | None
    """Of the new run; None if it was not started."""
    differences: list[str]
    basis: list[str]
    """What was compared, and what was not."""

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        failure = "The run was not started." if self.record is None else "The run did not repeat."
        verdict = "The run repeated." if self.matches else failure
        return "\n  ".join(map(printable, [verdict, *self.differences, *self.basis]))


def command_to_rerun(plan: Plan) -> Command:
    """Return the command that a rerun will run, or raise if it cannot or must not be run."""
    command = runnable_command(plan)
    outputs, needs = outside_outputs(plan.record, plan.layout), needs_of(plan.record, plan.layout)
    known = [*outputs, *(plan.layout.original(need.name) for need in needs)]
    for old in plan.given:
        if not any(path.is_relative_to(old) for path in known):
            names = listing(need.name for need in needs if not need.is_source)
            raise NshenvError(f"--input names {old}, which is not among the run's inputs: {names or 'none'}")
    sent_elsewhere = [
        old for old, new in plan.given.items() if any(str(new) in text for text in command.argv)
    ]
    in_the_way = [
        path for path in outputs if holds_files(path) and not any(map(path.is_relative_to, sent_elsewhere))
    ]
    if in_the_way:
        raise NshenvError(
            f"the run wrote outside its checkout, and a rerun could write over {listing(map(str, in_the_way))}. "
            "To go on, move that aside; or if an argument names its folder, send it elsewhere with --input OLD=NEW"
        )
    require_originals_out_of_reach(plan, command, is_restored=False)
    return command


def carry_out_rerun(plan: Plan, on_progress: Progress) -> Rerun:
    """Restore a run and run it again. It is not started if a source or an input is not as recorded."""
    command_to_rerun(plan)
    outcome = carry_out(plan, on_progress)
    restored, command = outcome.restored, plan.command(outcome.python)
    if outcome.missing or outcome.python is None or command is None:
        advice = f"To try again, remove {plan.dest} or name another destination."
        return Rerun(False, restored, None, outcome.missing or ["The environment was not built"], [advice])
    # A refusal leaves the restore marked as unfinished, so that the same command can start afresh.
    with unfinished.filling(plan.dest):
        require_originals_out_of_reach(plan, command, is_restored=True)
    outputs = output_places(plan, outcome.python)
    prepare_folders(plan, command, outputs)
    on_progress(f"Running {command.as_text()}")
    argv, variables = under_watch(plan, command, outputs, guard_against([plan], plan.dest))
    with collecting_signals() as received:
        status = run_in_foreground(argv, received, variables, cwd=command.cwd)
    again = watched_record(plan)
    if again is None:
        return Rerun(
            False, restored, None, [f"The command could not be run or watched (status {status})"], []
        )
    found = [] if outcome.is_same_environment else ["The code or the packages are not as recorded; see above"]
    found += differences(plan.record, again, outputs, plan.dest)
    return Rerun(not found, restored, again, found, basis_of(plan.record, again))


def rerun(
    record: EnvironmentConfig | PathLike,
    dest: PathLike,
    *,
    inputs: Mapping[str, PathLike] | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    installer: str | None = None,
) -> Rerun:
    """Restore a run into `dest`, run its command there under a watch, and compare the two. It does not ask.

    The result is true, as is its `matches`, only if all that the record knows is the same. It also has
    `differences`, `basis`, the new `record` and what was `restored`.

    Args:
        inputs: New places of the run's inputs, by their recorded names. The rest is as for `restore`.
    """
    plan = make_plan(record, dest, repo=repo, python=python, installer=installer, inputs=inputs)
    result = carry_out_rerun(plan, log_progress)
    if not result.matches:
        _log.warning("%s", "\n".join([str(result), *result.restored.notes]))
    return result

"""What `show` says of a run: its command, its outcome, what it used, and what would keep it from repeating."""

import shlex
import signal
from collections.abc import Iterator
from datetime import timedelta

from .._compare.commands import command_of
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._system.text import listing
from .output import Line, size_text

_MAX_COMMAND = 400


def _outcome(run: EnvironmentRunConfig) -> str:
    if run.exit_code is None:
        return "did not end before this was written: it ran on, or was killed together with nshenv"
    names = {-number.value: number.name for number in signal.Signals}
    text = f"killed by {names[run.exit_code]}" if run.exit_code in names else f"exit {run.exit_code}"
    if run.started_at and run.ended_at:
        text += f" after {timedelta(seconds=round(run.ended_at.timestamp() - run.started_at.timestamp()))}"
    return text + (f", {size_text(run.peak_memory)} at most" if run.peak_memory else "")


def _obstacles(record: EnvironmentConfig, run: EnvironmentRunConfig | None) -> Iterator[str]:
    """Yield what would keep the run from repeating."""
    inputs = record.inputs or {}
    inexact = listing((name for name, item in inputs.items() if not item.is_exact), 3)
    if inexact:
        yield f"these inputs are inexact: {inexact}"
    if run is None:
        return
    if run.is_torch_seeded is False:
        yield "torch was never seeded"
    variables = record.environment_variables
    if variables is not None and variables.get("PYTHONHASHSEED", "random") == "random":
        yield "PYTHONHASHSEED was unset, so the order of sets varies"
    if record.git is not None and record.git.is_pushed is False:
        yield "the commit was not pushed"
    if run.edited_files:
        yield f"installed files were edited: {listing(run.edited_files, 3)}"
    if run.exit_code is not None:
        yield from (f"the watch missed some of the run: {reason}" for reason in run.unseen or ())


def run_lines(record: EnvironmentConfig) -> tuple[list[Line], list[Line]]:
    """Return the lines that go before those on the environment, and those that go after."""
    run: EnvironmentRunConfig | None = record.run
    command = shlex.join((run.command if run is not None else command_of(record)) or ())
    params, inputs = record.params or {}, record.inputs or {}
    before = {
        "Command": command if len(command) <= _MAX_COMMAND else f"{command[:_MAX_COMMAND]}...",
        "Outcome": _outcome(run) if run is not None else "",
        "Error": run.error if run is not None else "",
        "Params": listing((f"{key}={value}"[:60] for key, value in params.items()), 6),
        "Inputs": listing(
            name + (f"@{item.revision[:12]}" if item.revision else "") for name, item in inputs.items()
        ),
        "Sources": listing(run.sources or ()) if run is not None else "",
        "Outputs": listing(run.outputs or ()) if run is not None else "",
    }
    after = [Line(["May not repeat", text], "yellow") for text in _obstacles(record, run)]
    return [Line([name, text]) for name, text in before.items() if text], after

"""Restoring a run, running it again, and comparing the two."""

import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._model.annotations import our_value
from .._observer import guard
from .._observer.log import GUARD_VARIABLE
from .._probes.variables import VARIABLE_KINDS
from .._sections.root import EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.folders import DEFAULT_FILENAME
from .._storage.load import load
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.own_secrets import MASK
from .._system.text import listing, printable
from .command import Command, Mover, outside_outputs
from .environment import Progress
from .installer import clean_variables
from .needs import clear_way_to, needs_of
from .plan import Plan, make_plan
from .repetition import basis_of, differences
from .restore import Restored, carry_out, log_progress

# The recorded PYTHONPATH is the command's. nshenv itself must import what it does here.
_OWN_COMMAND_LINE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from nshenv._cli import main; main()"
)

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
        verdict = (
            "The run repeated."
            if self.matches
            else "The run did not repeat."
            if self.record is not None
            else "The run was not started."
        )
        return "\n  ".join(map(printable, [verdict, *self.differences, *self.basis]))


def _holds_files(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(file.is_file() for file in path.rglob("*")))


def command_to_rerun(plan: Plan) -> Command:
    """Return the command that a rerun will run, or raise if it cannot or must not be run."""
    command = plan.command(str(plan.dest / "venv/bin/python"))
    if command is None:
        raise NshenvError(
            "the record has no command, as `nshenv capture` wrote it; record a run with `nshenv run`"
        )
    if any(MASK in text for text in (*command.argv, *command.variables.values())):
        raise NshenvError(
            "a credential or a name in the command was masked, so it cannot be run as it is; "
            "use `nshenv restore`, and run the command that it prints with that filled in"
        )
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
        path for path in outputs if _holds_files(path) and not any(map(path.is_relative_to, sent_elsewhere))
    ]
    if in_the_way:
        raise NshenvError(
            f"the run wrote outside its checkout, and a rerun could write over {listing(map(str, in_the_way))}. "
            "To go on, move that aside; or if an argument names its folder, send it elsewhere with --input OLD=NEW"
        )
    return command


def _output_places(plan: Plan, python: str | None) -> dict[str, list[Path]]:
    """Return where each declared output may turn up: where it is sent now, or where the code has it written."""
    run, mover = our_value(plan.record, "run"), Mover(plan.record, plan.layout, plan.given, python)
    places = {}
    for name in (run.outputs or ()) if run is not None else ():
        old = plan.layout.original(name)
        places[name] = [mover.path(old), *([] if plan.layout.within_project(old) else [old])]
    return places


def _prepare_folders(plan: Plan, command: Command, outputs: Mapping[str, list[Path]]) -> None:
    """Make the folders that the run expects, and remove outputs that came with the code."""
    run, mover = our_value(plan.record, "run"), Mover(plan.record, plan.layout, plan.given, None)
    expected = [
        mover.path(plan.layout.original(name))
        for name in (run.expected_folders or () if run is not None else ())
    ]
    for folder in (command.cwd, *expected):
        if folder.is_relative_to(plan.dest) and not folder.is_dir():
            clear_way_to(folder, plan.dest)
        if folder.is_relative_to(plan.dest) or any(map(folder.is_relative_to, plan.given.values())):
            folder.mkdir(parents=True, exist_ok=True)
    needed = {need.name for need in needs_of(plan.record, plan.layout)}
    for name, (place, *_) in outputs.items():
        if name not in needed and place.is_file() and place.resolve().is_relative_to(plan.dest.resolve()):
            place.unlink()


def _protected(plan: Plan) -> Iterator[str]:
    """Yield the original run's folders and files, as far as they are still there."""
    record, layout = plan.record, plan.layout
    folders = (layout.root, record.base_dir, record.log_dir, record.checkpoint_dir, *layout.moves)
    needs = (layout.original(need.name) for need in needs_of(record, layout))
    paths = [*filter(None, folders), *(path for path in needs if not layout.within_project(path))]
    paths += (path for old, path in plan.given.items() if _holds_files(path))
    broad = (Path("/"), Path.home(), Path("/tmp"))
    return (str(path) for path in paths if path.exists() and path not in broad)


def _run_watched(plan: Plan, command: Command, outputs: Mapping[str, list[Path]]) -> int:
    """Run the command under `nshenv run`, whose record goes into the destination."""
    venv = plan.dest / "venv"
    variables = {name: value for name, value in clean_variables().items() if name not in VARIABLE_KINDS.kinds}
    variables |= command.variables
    variables |= {
        "PATH": os.pathsep.join([str(venv / "bin"), *os.get_exec_path()]),
        "PWD": str(command.cwd),
        "CONDA_PREFIX" if plan.record.conda is not None else "VIRTUAL_ENV": str(venv),
        # For a script that calls `uv run`.
        "UV_PROJECT_ENVIRONMENT": str(venv),
        "UV_NO_SYNC": "1",
        GUARD_VARIABLE: guard.as_variable(str(plan.dest), list(_protected(plan))[:500]),
    }
    options = ["-o", str(plan.dest / "run"), "--no-patch", "--on-drift=ignore"]
    options += (f"--output={place}" for places in outputs.values() for place in places)
    own_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    with collecting_signals() as received:
        watcher = [sys.executable, "-I", "-c", _OWN_COMMAND_LINE, own_path, "run", *options, "--"]
        return run_in_foreground([*watcher, *command.argv], received, variables, cwd=command.cwd)


def carry_out_rerun(plan: Plan, on_progress: Progress) -> Rerun:
    """Restore a run and run it again. It is not started if a source or an input is not as recorded."""
    command_to_rerun(plan)
    outcome = carry_out(plan, on_progress)
    restored, command = outcome.restored, plan.command(outcome.python)
    if outcome.missing or outcome.python is None or command is None:
        advice = f"To try again, remove {plan.dest} or name another destination."
        return Rerun(False, restored, None, outcome.missing or ["The environment was not built"], [advice])
    outputs = _output_places(plan, outcome.python)
    _prepare_folders(plan, command, outputs)
    on_progress(f"Running {command.as_text()}")
    status = _run_watched(plan, command, outputs)
    file = plan.dest / "run" / DEFAULT_FILENAME
    if not file.is_file():
        return Rerun(
            False, restored, None, [f"The command could not be run or watched (status {status})"], []
        )
    again = load(file, cls=AnyRecord)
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

"""Running a command in a restore: under a watch, and without changing the original run's files."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .._compare.run_fields import run_field
from .._observer import guard
from .._observer.log import GUARD_VARIABLE
from .._probes.variables import VARIABLE_KINDS
from .._sections.root import EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.folders import DEFAULT_FILENAME
from .._storage.load import load
from .._system.errors import NshenvError
from .._system.own_secrets import MASK
from .command import Command, Mover, outside_outputs
from .installer import clean_variables
from .needs import clear_way_to, needs_of
from .plan import Plan

# The recorded PYTHONPATH is the command's. nshenv itself must import what it does here.
_OWN_COMMAND_LINE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from nshenv._cli import main; main()"
)
_MOST_PROTECTED = 500


def holds_files(path: Path) -> bool:
    """Return whether a path is a file, or a folder with one beneath it."""
    return path.is_file() or (path.is_dir() and any(file.is_file() for file in path.rglob("*")))


def runnable_command(plan: Plan) -> Command:
    """Return the run's command for the restored folders, or raise if the record does not hold it whole."""
    command = plan.command(plan.layout.python)
    if command is None:
        raise NshenvError(
            "the record has no command, as `nshenv capture` wrote it; record a run with `nshenv run`"
        )
    if any(MASK in text for text in (*command.argv, *command.variables.values())):
        raise NshenvError(
            "a credential or a name in the command was masked, so it cannot be run as it is; "
            "use `nshenv restore`, and run the command that it prints with that filled in"
        )
    return command


def output_places(plan: Plan, python: str | None) -> dict[str, list[Path]]:
    """Return where each declared output may turn up: where it is sent now, or where the code has it written."""
    mover = Mover(plan.record, plan.layout, plan.given, python)
    places = {}
    for name in run_field(plan.record, "outputs") or ():
        old = plan.layout.original(name)
        places[name] = [mover.path(old), *([] if plan.layout.within_project(old) else [old])]
    return places


def prepare_folders(plan: Plan, command: Command, outputs: Mapping[str, list[Path]]) -> None:
    """Make the folders that the run expects, and remove outputs that came with the code."""
    mover = Mover(plan.record, plan.layout, plan.given, None)
    expected = [
        mover.path(plan.layout.original(name)) for name in run_field(plan.record, "expected_folders") or ()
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


def protected_paths(plan: Plan) -> Iterator[str]:
    """Yield the original run's folders and files, as far as they are still there."""
    record, layout = plan.record, plan.layout
    folders = (layout.root, record.base_dir, record.log_dir, record.checkpoint_dir, *layout.moves)
    needs = (layout.original(need.name) for need in needs_of(record, layout))
    paths = [*filter(None, folders), *(path for path in needs if not layout.within_project(path))]
    paths += filter(holds_files, plan.given.values())
    paths += filter(holds_files, outside_outputs(record, layout))
    broad = (Path("/"), Path.home(), Path("/tmp"))
    return (str(path) for path in paths if path.exists() and path not in broad)


def under_watch(
    plan: Plan, command: Command, outputs: Mapping[str, list[Path]], protected: Iterable[str]
) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the variables of a `nshenv run` of the command, which records into the destination."""
    venv = plan.layout.venv
    variables = {name: value for name, value in clean_variables().items() if name not in VARIABLE_KINDS.kinds}
    variables |= command.variables
    variables |= {
        "PATH": os.pathsep.join([str(venv / "bin"), *os.get_exec_path()]),
        "PWD": str(command.cwd),
        "CONDA_PREFIX" if plan.record.conda is not None else "VIRTUAL_ENV": str(venv),
        # For a script that calls `uv run`.
        "UV_PROJECT_ENVIRONMENT": str(venv),
        "UV_NO_SYNC": "1",
        GUARD_VARIABLE: guard.as_variable(str(plan.dest), list(protected)[:_MOST_PROTECTED]),
    }
    options = ["-o", str(plan.dest / "run"), "--no-patch", "--on-drift=ignore"]
    options += (f"--output={place}" for places in outputs.values() for place in places)
    own_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    return [
        sys.executable,
        "-I",
        "-c",
        _OWN_COMMAND_LINE,
        own_path,
        "run",
        *options,
        "--",
        *command.argv,
    ], variables


def watched_record(plan: Plan) -> EnvironmentConfig | None:
    """Return the record that the command of `under_watch` wrote; None if it wrote none."""
    file = plan.dest / "run" / DEFAULT_FILENAME
    return load(file, cls=AnyRecord) if file.is_file() else None

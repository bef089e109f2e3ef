"""Running a command in a restore: under a watch, and without changing the original run's files."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._compare.run_fields import run_field
from .._observer import guard
from .._observer.log import GUARD_VARIABLE
from .._probes.variables import VARIABLE_KINDS
from .._secrets.redaction import MASK
from .._sections.root import EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.finding import DEFAULT_FILENAME
from .._storage.load import load
from .._system.errors import NshenvError
from .command import Command, Mover, outside_outputs
from .installer import clean_variables
from .needs import clear_way_to, needs_of
from .plan import Plan

# The recorded PYTHONPATH is the command's. nshenv itself must import what it does here.
_OWN_COMMAND_LINE = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from nshenv._cli import main; main()"
)
_MOST_PROTECTED = 500
_CLOCK_TICK_NS = 20_000_000
"""Files are stamped by a coarse clock, which may be this far behind."""
# Python runs a `.pth` file even if a script has replaced PYTHONPATH or passes -I. It may run it twice.
_PTH_LINE = (
    "import os, sys; os.environ.get({variable!a}) and '_nshenv_guard' not in sys.modules and exec({code!a})\n"
)
_START_GUARD = """
package = sys.modules["_nshenv_guard"] = type(sys)("_nshenv_guard")
package.__path__ = [{folder!a}]
from _nshenv_guard.guard import start_without_observer
start_without_observer()
"""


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


def _protected_paths(plan: Plan) -> Iterator[str]:
    """Yield the original run's folders and files, as far as they are still there."""
    record, layout = plan.record, plan.layout
    folders = (layout.root, record.base_dir, record.log_dir, record.checkpoint_dir, *layout.moves)
    needs = (layout.original(need.name) for need in needs_of(record, layout))
    paths = [*filter(None, folders), *(path for path in needs if not layout.within_project(path))]
    paths += filter(holds_files, plan.given.values())
    paths += filter(holds_files, outside_outputs(record, layout))
    broad = (Path("/"), Path.home(), Path("/tmp"))
    return (str(path) for path in paths if path.exists() and path not in broad)


def original_start_ns(record: EnvironmentConfig) -> int:
    """Return a time before which the run wrote nothing; 0 if the record does not say."""
    moments = [moment for moment in (record.captured_at, run_field(record, "started_at")) if moment]
    if not moments:
        return 0
    return int(min(moments).timestamp() * 1e9) - _CLOCK_TICK_NS


def guard_against(plans: Sequence[Plan], dest: Path) -> str:
    """Return the value of `GUARD_VARIABLE` that keeps Python from changing the files of these plans' runs.

    The environment that is restored in `dest` then starts the guard too, for a Python that the watch cannot reach.
    """
    code = _START_GUARD.format(folder=os.path.dirname(guard.__file__))
    line = _PTH_LINE.format(variable=GUARD_VARIABLE, code=code)
    for site in dest.glob("venv/lib/python*/site-packages"):
        (site / "nshenv-guard.pth").write_text(line)
    protected = [path for plan in plans for path in _protected_paths(plan)]
    now_ns = guard.file_clock_ns()
    start_ns = min((original_start_ns(plan.record) for plan in plans), default=now_ns)
    return guard.as_variable(str(dest), protected[:_MOST_PROTECTED], start_ns, now_ns)


def variables_for(plan: Plan, command: Command) -> dict[str, str]:
    """Return the variables with which a command runs in a restore."""
    venv = plan.layout.venv
    variables = {name: value for name, value in clean_variables().items() if name not in VARIABLE_KINDS.kinds}
    variables |= command.variables
    return variables | {
        "PATH": os.pathsep.join([str(venv / "bin"), *os.get_exec_path()]),
        "PWD": str(command.cwd),
        "CONDA_PREFIX" if plan.record.conda is not None else "VIRTUAL_ENV": str(venv),
        # For a script that calls `uv run`.
        "UV_PROJECT_ENVIRONMENT": str(venv),
        "UV_NO_SYNC": "1",
    }


def under_watch(
    plan: Plan, command: Command, outputs: Mapping[str, list[Path]], guard_setting: str
) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and the variables of a `nshenv run` of the command, which records into the destination."""
    variables = variables_for(plan, command) | {GUARD_VARIABLE: guard_setting}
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

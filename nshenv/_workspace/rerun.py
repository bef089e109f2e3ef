"""`rerun`: syncing a workspace for each step, and running the recorded command in it."""

import json
import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._probes.inputs import split_files_of_suffix
from .._sections.root import EnvironmentConfig
from .._storage.numbering import DEFAULT_FILENAME
from .._storage.run import Run
from .._system.errors import NshenvError, log_progress
from .._system.files import PathLike, require_empty_folder
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.text import listing
from .inputs import Copy, watched
from .layout import Command
from .originals import guarded, now_ns, require_guard_holds
from .pipeline import Step, steps_to
from .plan import Plan
from .verdict import NOT_REPEATED, How, Rerun, verdict
from .workspace import Workspace

# The recorded PYTHONPATH is the command's. nshenv itself must import what it does here.
_START_NSHENV = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from nshenv._cli import main; main()"
)


def prepare_for(plan: Plan, command: Command) -> None:
    """Make the folders that a run expects, and remove its outputs where they came with the code."""
    expected = map(plan.original, plan.watched.expected_folders or ())
    for folder in (command.cwd, *map(plan.redirected, expected)):
        if folder.is_relative_to(plan.dest) and not folder.is_dir():
            plan.make_way_to(folder)
        if any(map(folder.is_relative_to, (plan.dest, *plan.given.values()))):
            folder.mkdir(parents=True, exist_ok=True)
    read = {file.name for file in plan.files}
    for name, (place, *_) in plan.output_places().items():
        if name not in read and place.is_file() and plan.holds(place):
            place.unlink()


def under_watch(plan: Plan, command: Command, *options: str, has_outputs: bool = True) -> list[str]:
    """Return the arguments that run a command in a workspace, under `nshenv run` with the run's declared outputs."""
    own_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    argv = [sys.executable, "-I", "-c", _START_NSHENV, own_path]
    argv += ["run", "-o", str(plan.dest / "run"), "--no-patch", "--on-drift=ignore", *options]
    if has_outputs and plan.watched.are_outputs_declared is not False:
        argv += (f"--output={place}" for places in plan.output_places().values() for place in places)
    if plan.watched.standard_input:
        argv = ["sh", "-c", 'exec "$@" < "$0"', str(plan.place_of(plan.watched.standard_input)), *argv]
    return [*argv, "--", *command.argv]


def new_run(plan: Plan) -> Run | None:
    """Return the record of the command that was run in a workspace, if it wrote one."""
    file = plan.dest / "run" / DEFAULT_FILENAME
    return Run.open(file) if file.is_file() else None


def _input_options(plan: Plan) -> Iterator[str]:
    """Yield the options that declare the inputs which no watch would come upon by itself."""
    for name, item in (plan.record.inputs or {}).items():
        # The argument that named a file may be gone, as are those of a leading `uv run`.
        is_named_file = item.found_by == "argument" and item.type == "file" and item.sha256
        if (is_named_file or item.found_by == "declaration") and "://" not in name:
            yield f"--input={plan.place_of(name)}"


def _rerun_step(
    plan: Workspace, made: Mapping[Path, Path], originals: Sequence[Plan], how: How, is_fed_rounding: bool
) -> Rerun:
    """Restore a run and run it again. It is not started if a source or an input is not as recorded.

    Args:
        made: What earlier steps have written, by the place where this one reads it.
        originals: The runs whose files it must not change.
    """
    plan.sync()
    for target, source in made.items():
        for file, place in Copy(source).files_as(target):
            plan.copy_in(file, place)
    restored = plan.result()
    if plan.missing or plan.lacks_environment():
        reasons = list(plan.missing.values()) or ["The environment was not built"]
        advice = f"To try again, remove {plan.dest} or name another destination."
        return Rerun(False, restored, None, reasons, [advice])
    # Only now can it be seen which programs the environment has.
    command = plan.runnable_command()
    prepare_for(plan, command)
    stop = [f"--stop-after={how.steps}@0"] if how.steps else []
    argv = under_watch(plan, command, *_input_options(plan), *stop)
    variables = guarded(plan.variables_for(command), plan, originals, now_ns())
    log_progress(f"Running {command.as_text()}")
    with collecting_signals() as relay:
        status = run_in_foreground(argv, relay, variables, cwd=command.cwd)
    if again := new_run(plan):
        return verdict(plan, restored, again, how, is_fed_rounding)
    return Rerun(False, restored, None, [f"The command could not be run or watched (status {status})"], [])


class Reruns:
    """The steps of a rerun, each with a workspace. Making this checks them all, and changes nothing."""

    def __init__(
        self, steps: Sequence[Step], dest: PathLike, inputs: Mapping[str, PathLike], *options: Any
    ) -> None:
        """`options` are a workspace's `repo`, `python` and `installer`."""
        self._steps = steps
        if len(steps) > 1:
            require_empty_folder(Path(dest))
        self.plans: list[Workspace] = []
        for number, step in enumerate(steps, 1):
            folder = Path(dest, f"step-{number}") if len(steps) > 1 else dest
            self.plans.append(Workspace(step.run, folder, *options, inputs=inputs, provided=step.provided))
            self.plans[-1].runnable_command()
            require_guard_holds(self.plans[-1])
        for old, new in inputs.items():
            if not any(plan.uses(plan.original(os.path.expanduser(old))) for plan in self.plans):
                names = listing(file.name for plan in self.plans for file in plan.files if not file.is_source)
                raise NshenvError(
                    f"--input {old}={new} names none of the run's inputs: {names or 'it has none'}"
                )

    def _made_for(self, index: int) -> dict[Path, Path]:
        """Return what the earlier steps have written for one, by the place where that reads it."""
        made = {}
        for name, handovers in self._steps[index].provided.items():
            target = Path(split_files_of_suffix(str(self.plans[index].place_of(name)))[0])
            for step, output, within in handovers:
                earlier = self.plans[step]
                places = [earlier.redirected(earlier.original(output)), earlier.original(output)]
                made[target / within] = next(filter(Path.exists, places), places[0])
        return made

    def require_valid(self, steps: int | None, tolerance: float | None) -> None:
        if steps is not None and steps < 1:
            raise NshenvError(f"the number of steps is {steps}; it must be 1 or more")
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise NshenvError(f"the tolerance is {tolerance}; it must be 0 or more, such as 1e-3")
        if steps and not any(plan.watched.steps for plan in self.plans):
            raise NshenvError(
                "the record has no marks to compare after some steps: the run took no step of a torch optimizer "
                "outside compiled code, or was recorded with --no-steps"
            )

    def run(self, steps: int | None = None, tolerance: float | None = None) -> Rerun:
        """Run each step on what the earlier ones have written. The verdict is that of the worst."""
        self.require_valid(steps, tolerance)
        results: list[Rerun] = []
        for index, plan in enumerate(self.plans):
            made = self._made_for(index)
            if not all(map(Path.exists, made.values())):
                break
            is_fed_rounding = any(result._is_within_rounding for result in results)
            results.append(_rerun_step(plan, made, self.plans, How(steps, tolerance), is_fed_rounding))
            if results[-1].record is None or watched(results[-1].record).exit_code:
                break
        if len(self.plans) == 1:
            return results[0]
        differences: list[str] = []
        basis = []
        for number, (result, plan) in enumerate(zip(results, self.plans, strict=False), 1):
            differences += (f"Step {number}: {text}" for text in result.differences)
            command = " ".join(plan.watched.command or ())
            basis.append(f"Step {number}, {command}: {result._headline} {' '.join(result.basis)}")
        rounded = [result for result in results if result._is_within_rounding]
        is_stopped = bool(steps and results[-1].record and watched(results[-1].record).steps)
        worst = next(
            (result for result in results if not result.matches),
            results[-1] if is_stopped else [*rounded, results[-1]][0],
        )
        if len(results) < len(self.plans) and not is_stopped:
            differences.append(f"The steps after step {len(results)} were not run")
            worst = replace(worst, matches=False, _headline=NOT_REPEATED) if worst.matches else worst
        return replace(
            results[-1],
            matches=worst.matches,
            differences=differences,
            basis=basis,
            _headline=worst._headline,
        )


def rerun(
    record: EnvironmentConfig | PathLike,
    dest: PathLike,
    *,
    inputs: Mapping[str, PathLike] | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    installer: str | None = None,
    steps: int | None = None,
    tolerance: float | None = None,
) -> Rerun:
    """Restore a run into `dest`, run its command there under a watch, and compare the two. It does not ask.

    The result is true, as is its `matches`, only if the run repeated, exactly or within rounding. It also has
    `differences`, `basis`, the new `record` and what was `restored`.

    Args:
        record: As for `pack`. The steps that led to an output are run in `dest/step-1` and so on.
        inputs: New places of the run's inputs, by their recorded names.
        steps: Stop after this many optimizer steps, and compare the marks up to there.
        tolerance: The greatest relative difference that counts as rounding. The rest is as for `restore`.

    Example:
        assert nshenv.rerun("monday.zip", "../again", steps=8).matches
    """
    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        result = Reruns(steps_to(record, Path(scratch)), dest, inputs or {}, repo, python, installer).run(
            steps, tolerance
        )
    if not result.matches:
        logging.getLogger("nshenv").warning("%s", "\n".join([str(result), *result.restored.notes]))
    return result

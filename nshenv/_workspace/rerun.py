"""`rerun`: syncing a workspace, running the recorded command in it, and comparing the two records."""

import json
import logging
import math
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from .._compare.alignment import marks_of
from .._compare.change import Change
from .._compare.compare import compare
from .._compare.divergence import last_common_step
from .._compare.report import Diff
from .._compare.results import suspects
from .._compare.rule import Rule
from .._probes.inputs import split_files_of_suffix
from .._regex import regex
from .._sections.root import EnvironmentConfig
from .._storage.facts import Cause, Facts, unlisted
from .._storage.numbering import DEFAULT_FILENAME
from .._storage.run import Run
from .._system.errors import NshenvError, log_progress
from .._system.files import PathLike, require_empty_folder
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.text import listing, printable, with_raw_bytes
from .inputs import Copy, project_root, watched
from .layout import Command
from .originals import guarded, held_back, now_ns, require_guard_holds
from .pipeline import Step, steps_to
from .plan import Plan
from .repeats import Judge
from .workspace import Restored, Workspace

# The recorded PYTHONPATH is the command's. nshenv itself must import what it does here.
_START_NSHENV = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from nshenv._cli import main; main()"
)
# The code and the packages were compared as they were restored, and the arguments are those that were given.
_COMPARED = (
    "results", "inputs", "run.sources", "run.edited_files", "run.libraries", "run.variables", "run.uncaught_errors",
    "run.seeds", "run.torch_seed", "run.torch_switches", "run.world_size", "run.interpreter_flags",
)  # fmt: skip
_KNOWN_AT_THE_END = (
    "run.exit_code", "run.outputs", "run.metrics", "run.uncaught_errors", "run.seeds", "run.torch_seed",
    "run.torch_switches", "run.caches",
)  # fmt: skip
_MEASURED = ("run.outputs.", "run.metrics.", "run.steps")
_NOT_REPEATED = "The run did not repeat."
_WITHIN_ROUNDING = "The run repeated within rounding"
_DIGEST_OF_FILE = regex(r"inputs\.(?P<input>.+)\.(sample_)?sha256|run\.sources\.(?P<source>.+)")
_LABELS = ["recorded", "rerun"]


@dataclass(frozen=True)
class Rerun:
    """Whether a run repeated."""

    matches: bool
    """Whether the environment, the sources, the inputs, the exit code and the outputs are all as recorded."""
    restored: Restored
    record: EnvironmentConfig | None
    """Of the new run; None if it was not started."""
    differences: list[str]
    basis: list[str]
    """What was compared, and what was not."""
    _headline: str = "The run was not started."

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        return "\n  ".join(map(printable, [self._headline, *self.differences, *self.basis]))


class _How(NamedTuple):
    steps: int | None
    tolerance: float | None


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


def at_original_paths(plan: Plan, again: Run) -> dict[str, Any]:
    """Return the record of a run in a workspace, with its files and variables spelled as the original run had them."""
    names = {}
    for name in (*(plan.watched.sources or ()), *(plan.record.inputs or ())):
        for place in (plan.original(name), plan.place_of(name)):
            names[os.path.realpath(place)] = name
    for name, places in plan.output_places().items():
        names |= {os.path.realpath(place): name for place in places}
    root = project_root(again.record)

    def renamed(table: dict[str, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, value in table.items():
            path = os.path.realpath(root / with_raw_bytes(name))
            if Path(path).is_relative_to(plan.venv.resolve()):
                continue  # A script reached it through the link that stands for the old environment.
            old_name = names.get(path, name)
            # An output is looked for in two places, if the code may name the old one.
            if result.get(old_name, "missing") == "missing":
                result[old_name] = value
        return result

    run = dict(again.document.get("run") or {})
    document = {**again.document, "run": run}
    for section, key in ((run, "sources"), (run, "outputs"), (document, "inputs")):
        section[key] = section.get(key) and renamed(section[key])
    moved = plan.variables()
    for name, value in (plan.watched.variables or {}).items():
        if name in moved and (run.get("variables") or {}).get(name) == moved[name]:
            run["variables"] = {**run["variables"], name: value}
    return document


def _compare(plan: Plan, again: Run, is_cut_short: bool) -> Diff:
    found = Facts(at_original_paths(plan, again))
    if not plan.run.facts.is_watched:
        assumed = Facts({**plan.run.document, "run": {"exit_code": 0}})
        return compare([assumed, found], Rule(("run.exit_code",)), _LABELS)
    recorded = plan.run.facts
    if plan.record.loaded_sources is not None:
        # A watch that began within the program missed what was read before, and the rerun's watch did not.
        missed = unlisted("inputs", Cause.IRRELEVANT)
        recorded = recorded.but(partial=recorded.partial | {("inputs",): missed})
    # Two builds of one source differ. And the basis tells of the other two.
    compiled = (f"run.sources.{file.name}" for file in plan.files if file.is_compiled)
    # An earlier step's verdict has told of what it made.
    provided = (f"inputs.{name}" for name in plan.provided)
    too_early = _KNOWN_AT_THE_END if is_cut_short else ()
    rule = Rule(
        _COMPARED, (*compiled, *provided, *too_early, "rounding", "run.unseen"), ("run.uncaught_errors",)
    )
    return compare([recorded, found], rule, _LABELS)


def describe_change(change: Change, error: str | None = None) -> str:
    """Return a difference between a run and its rerun as a sentence. `error` is what ended the rerun."""
    old, new = change.values
    if change.path == "run.exit_code":
        return f"It exited with {new}{f' ({error})' if error else ''}, and not with {old}"
    if change.path == "run.uncaught_errors":
        then, now = (listing(errors or ()) or "no exception" for errors in change.values)
        return f"Its Python processes ended with {now}, and the original's with {then}"
    if change.path.startswith("run.outputs."):
        name = change.path.removeprefix("run.outputs.")
        return f"The output {name} {'was not written' if new in (None, 'missing') else 'differs'}"
    if change.path.startswith("run.caches."):
        name = change.path.removeprefix("run.caches.")
        return f"It read other rows from the cache {name} than the original run, so one of the two was stale"
    if file := _DIGEST_OF_FILE.fullmatch(change.path):
        name = file["input"] or file["source"]
        if new is None:
            return f"It did not read {name}, as the original run did"
        if old is None:
            return f"It read {name}, and the original run did not"
        return f"It read another {name} than the original run"
    if change.path.startswith("run.variables.") and old is None:
        name = change.path.removeprefix("run.variables.")
        return f"The variable {name} is set here, and was not in the original run; unset it"
    return f"{change.path} was {'absent' if old is None else old} and is {'absent' if new is None else new}"


def ran_under_other_python(again: Run, dest: Path) -> Path | None:
    """Return the interpreter of a run in a workspace, if that was not the workspace's."""
    python = None if watched(again.record).packages is None else again.record.python_executable
    return python if python and not python.is_relative_to(dest) else None


def _basis(plan: Plan, again: Run, outputs: dict[str, str], is_cut_short: bool) -> list[str]:
    """Return what the verdict rests on, and what it does not cover, given the outputs that the run made."""
    declared = plan.watched.outputs or {}
    sources = sum(file.is_source for file in plan.files)
    inputs = len(plan.files) - sources + len(plan.hub_revisions())
    compared = ["the code", "the packages", "the exit code"]
    for noun, count in (("source", sources), ("input", inputs), ("output", len(outputs))):
        if count:
            compared.append(f"1 {noun}" if count == 1 else f"{count} {noun}s")
    if is_cut_short:
        return ["Compared: the code, the packages, what it had read, and the marks. It was stopped there."]
    basis = [f"Compared: {', '.join(compared)}."]
    if not plan.run.facts.is_watched:
        basis.append("The original run was not watched: exit code 0 is assumed, and what it read is unknown.")
    absent = [name for name in declared if name not in outputs]
    absent += (name for name, item in (plan.record.inputs or {}).items() if item.type == "missing")
    if absent:
        basis.append(f"Declared, but not there in the original run: {listing(absent)}.")
    if not outputs:
        basis.append("The original's record has no output other than logs, so the results were not compared.")
    inexact = [file.name for file in plan.files if not file.sha256]
    inexact += (name for name, digest in outputs.items() if digest.startswith("inexact"))
    if inexact:
        basis.append(f"Known only by samples or a listing: {listing(inexact)}.")
    unseen = {*(plan.watched.unseen or ()), *(watched(again.record).unseen or ())}
    basis += (f"A watch missed some of its run: {reason}." for reason in sorted(unseen))
    rounding = compare([plan.run.facts, again.facts], Rule(("rounding",)), _LABELS).changes
    if rounding:
        basis.append(f"These differ, and may move the last bits: {listing(item.path for item in rounding)}.")
    return basis


def _verdict(plan: Workspace, restored: Restored, again: Run, how: _How, is_fed_rounding: bool) -> Rerun:
    ending = watched(again.record)
    is_cut_short = bool(how.steps) and ending.exit_code == -signal.SIGKILL and bool(ending.steps)
    diff = _compare(plan, again, is_cut_short)
    found = []
    if not plan.has_recorded_environment():
        found.append("The code or the packages are not as recorded; see above")
    if python := ran_under_other_python(again, plan.dest):
        found.append(f"It ran under {python}, and not under the restored Python")
    if kept := held_back(plan):
        advice = "Move that aside, or take the absolute path out of the code that writes there"
        reason = f"It was kept from changing {listing(kept)}, which may be the original's. {advice}"
        return Rerun(
            False, restored, again.record, [reason], [], "The run was held back, and so could not repeat."
        )
    others = [change for change in diff.significant if not change.path.startswith(_MEASURED)]
    found += dict.fromkeys(describe_change(change, ending.error) for change in others)
    # Of the outputs that only one run has, a comparison says nothing.
    unmatched = diff._unmatched_outputs[0] if diff._unmatched_outputs and ending.exit_code == 0 else ()
    found += (f"The output {name} was not written" for name in unmatched)
    if plan.run.facts.is_watched and plan.watched.exit_code is None and not is_cut_short:
        found.append(f"The original run never ended, and this one exited with {ending.exit_code}")
    findings = Judge(plan, again, diff, how.tolerance, is_fed_rounding).judge(diff.significant)
    if findings.different and not found:
        findings.different.append(f"Suspects: {'; '.join(suspects([plan.run.facts, again.facts]))}")
    found += findings.different

    outputs = {name: digest for name, digest in (plan.watched.outputs or {}).items() if digest != "missing"}
    basis = [
        *(f"{text}." for text in findings.rounded),
        *_basis(plan, again, {} if is_cut_short else outputs, is_cut_short),
    ]
    reach = last_common_step(*map(marks_of, (plan.run.facts, again.facts)))
    extent = f", as far as step {reach}" if is_cut_short or not outputs else ""
    if found:
        headline = _NOT_REPEATED
    elif findings.unknown or (diff._obstacles and not findings.rounded) or (is_cut_short and not reach):
        headline = "Cannot tell whether the run repeated."
        found += findings.unknown or [
            f"These could not be compared: {listing(diff.not_compared) or 'the steps'}"
        ]
    elif findings.rounded:
        headline = f"{_WITHIN_ROUNDING}{extent * bool(reach)}."
    elif is_cut_short:
        headline = f"The run repeated exactly{extent}, in the samples of its weights and gradients."
    elif outputs:
        headline = "The run repeated exactly."
    else:
        headline = "The run ended as before, but its results were not compared."
    return Rerun(not found, restored, again.record, found, basis, headline)


def _rerun_step(
    plan: Workspace, made: Mapping[Path, Path], originals: Sequence[Plan], how: _How, is_fed_rounding: bool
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
    if plan.missing or (plan.packages and not plan.has_environment):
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
        return _verdict(plan, restored, again, how, is_fed_rounding)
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
            is_fed_rounding = any(result._headline.startswith(_WITHIN_ROUNDING) for result in results)
            results.append(_rerun_step(plan, made, self.plans, _How(steps, tolerance), is_fed_rounding))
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
        rounded = [result for result in results if result._headline.startswith(_WITHIN_ROUNDING)]
        is_stopped = bool(steps and results[-1].record and watched(results[-1].record).steps)
        worst = next(
            (result for result in results if not result.matches),
            results[-1] if is_stopped else [*rounded, results[-1]][0],
        )
        if len(results) < len(self.plans) and not is_stopped:
            differences.append(f"The steps after step {len(results)} were not run")
            worst = replace(worst, matches=False, _headline=_NOT_REPEATED) if worst.matches else worst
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

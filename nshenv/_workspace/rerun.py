"""`rerun`: syncing a workspace, running the recorded command in it, and comparing the two records."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._compare.change import Change
from .._compare.compare import compare
from .._compare.report import Diff
from .._compare.rule import Rule
from .._sections.root import EnvironmentConfig
from .._storage.facts import Cause, Facts, unlisted
from .._storage.run import Run
from .._system import unfinished
from .._system.errors import NshenvError, Progress, log_progress
from .._system.files import PathLike
from .._system.text import listing, printable
from .command import Command
from .inputs import hub_revisions
from .layout import project_root, watched
from .originals import require_originals_out_of_reach, require_outside_outputs_gone
from .plan import Plan, make_plan
from .restore import Restored, has_recorded_environment, restore_into
from .workspace import Workspace

_log = logging.getLogger("nshenv")
# The code and the packages were compared as they were restored, and the arguments are those that were given.
_COMPARED = (
    "results", "inputs", "run.sources", "run.edited_files", "run.variables", "run.uncaught_errors",
    "run.torch_seed", "run.torch_switches", "run.world_size", "run.interpreter_flags",
)  # fmt: skip
_DIGEST_OF_FILE = re.compile(r"inputs\.(?P<input>.+)\.(sample_)?sha256|run\.sources\.(?P<source>.+)")
_LABELS = ["recorded", "rerun"]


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
    _headline: str = "The run was not started."

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        return "\n  ".join(map(printable, [self._headline, *self.differences, *self.basis]))


def output_options(plan: Plan) -> list[str]:
    """Return the options of `nshenv run` that declare the original run's outputs, in their new places."""
    return [f"--output={place}" for places in plan.paths.output_places().values() for place in places]


def _input_options(plan: Plan) -> Iterator[str]:
    """Yield the options that declare the inputs which no watch would come upon by itself."""
    for name, item in (plan.record.inputs or {}).items():
        # The argument that named a file may be gone, as are those of a leading `uv run`.
        is_named_file = item.found_by == "argument" and item.type == "file" and item.sha256
        if (is_named_file or item.found_by == "declaration") and "://" not in name:
            yield f"--input={plan.layout.place_of(name)}"


def facts_at_original_paths(plan: Plan, again: Run) -> Facts:
    """Return the facts of a run in a workspace, with its files and variables spelled as the original run had them."""
    original = watched(plan.record)
    names = {}
    for name in (*(original.sources or ()), *(plan.record.inputs or ())):
        for place in (plan.layout.original(name), plan.layout.place_of(name)):
            names[os.path.realpath(place)] = name
    for name, places in plan.paths.output_places().items():
        names |= {os.path.realpath(place): name for place in places}
    root = project_root(again.record)

    def renamed(table: dict[str, Any] | None) -> dict[str, Any] | None:
        if table is None:
            return None
        result: dict[str, Any] = {}
        for name, value in table.items():
            path = os.path.realpath(root / name)
            if Path(path).is_relative_to(plan.layout.venv.resolve()):
                continue  # A script reached it through the link that stands for the old environment.
            old_name = names.get(path, name)
            # An output is looked for in two places, if the code may name the old one.
            if result.get(old_name, "missing") == "missing":
                result[old_name] = value
        return result

    run = dict(again.document.get("run") or {})
    run["sources"] = renamed(run.get("sources"))
    run["outputs"] = renamed(run.get("outputs"))
    moved = plan.paths.variables(plan.record.cwd or plan.layout.root)
    for name, value in (original.variables or {}).items():
        if name in moved and (run.get("variables") or {}).get(name) == moved[name]:
            run["variables"] = {**run["variables"], name: value}
    return Facts({**again.document, "run": run, "inputs": renamed(again.document.get("inputs"))})


def _compare(plan: Plan, again: Run) -> Diff:
    found = facts_at_original_paths(plan, again)
    if plan.record.run is None:
        assumed = Facts({**plan.run.document, "run": {"exit_code": 0}})
        return compare([assumed, found], Rule(("run.exit_code",)), _LABELS)
    # The basis tells of the first two. And two builds of one source differ.
    ignore = (
        "rounding",
        "run.unseen",
        *(f"run.sources.{file.name}" for file in plan.files if file.is_compiled),
    )
    recorded = plan.run.facts
    if plan.record.loaded_sources is not None:
        # A watch that began within the program missed what was read before, and the rerun's watch did not.
        recorded = recorded.but(
            partial=recorded.partial | {("inputs",): unlisted("inputs", Cause.IRRELEVANT)}
        )
    return compare([recorded, found], Rule(_COMPARED, ignore, ("run.uncaught_errors",)), _LABELS)


def describe_change(change: Change, again: Run) -> str:
    """Return a difference between a run and its rerun as a sentence."""
    old, new = change.values
    if change.path == "run.exit_code":
        error = watched(again.record).error
        return f"It exited with {new}{f' ({error})' if error else ''}, and not with {old}"
    if change.path == "run.uncaught_errors":
        then, now = (listing(errors or ()) or "no exception" for errors in change.values)
        return f"Its Python processes ended with {now}, and the original's with {then}"
    if change.path.startswith("run.outputs."):
        name = change.path.removeprefix("run.outputs.")
        return f"The output {name} {'was not written' if new in (None, 'missing') else 'differs'}"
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
    python = again.record.python_executable
    if python is None or python.is_relative_to(dest) or watched(again.record).packages is None:
        return None
    return python


def _differences(workspace: Workspace, again: Run, diff: Diff) -> list[str]:
    plan = workspace.plan
    found = []
    if not has_recorded_environment(workspace):
        found.append("The code or the packages are not as recorded; see above")
    if python := ran_under_other_python(again, plan.dest):
        found.append(f"It ran under {python}, and not under the restored Python")
    found += (describe_change(change, again) for change in diff.significant)
    if plan.record.run is not None and plan.record.run.exit_code is None:
        status = watched(again.record).exit_code
        found.append(
            f"The original run never ended, so there is nothing to compare; this one exited with {status}"
        )
    return list(dict.fromkeys(found))


def _outputs_made(plan: Plan) -> dict[str, str]:
    declared = watched(plan.record).outputs or {}
    return {name: digest for name, digest in declared.items() if digest != "missing"}


def _basis(plan: Plan, again: Run) -> list[str]:
    """Return what the verdict rests on, and what it does not cover."""
    record = plan.record
    declared = watched(record).outputs or {}
    outputs = _outputs_made(plan)
    sources = sum(file.is_source for file in plan.files)
    inputs = len(plan.files) - sources + len(hub_revisions(record))
    compared = ["the code", "the packages", "the exit code"]
    for noun, count in (("source", sources), ("input", inputs), ("output", len(outputs))):
        if count:
            compared.append(f"1 {noun}" if count == 1 else f"{count} {noun}s")
    basis = [f"Compared: {', '.join(compared)}."]
    if record.run is None:
        basis.append(
            "The original run was not watched: exit code 0 is assumed, and what it read is not known."
        )
    absent = [name for name in declared if name not in outputs]
    absent += (name for name, item in (record.inputs or {}).items() if item.type == "missing")
    if absent:
        basis.append(f"Declared, but not there in the original run: {listing(absent)}.")
    if not outputs:
        cause = "No declared output was there" if declared else "No output was declared"
        basis.append(f"{cause}, so the results were not compared; `nshenv run --output PATH` declares one.")
    inexact = [file.name for file in plan.files if not file.sha256]
    inexact += (name for name, digest in outputs.items() if digest.startswith("inexact"))
    if inexact:
        basis.append(f"Known only by samples or a listing: {listing(inexact)}.")
    unseen = {*(watched(record).unseen or ()), *(watched(again.record).unseen or ())}
    basis += (f"A watch missed some of its run: {reason}." for reason in sorted(unseen))
    rounding = compare([plan.run.facts, again.facts], Rule(("rounding",)), _LABELS).changes
    if rounding:
        basis.append(f"These differ, and may move the last bits: {listing(item.path for item in rounding)}.")
    return basis


def command_to_rerun(plan: Plan) -> Command:
    """Return the command that a rerun will run, or raise if it cannot or must not be run."""
    command = plan.runnable_command()
    for old in plan.given:
        if not any(path.is_relative_to(old) for path in (*plan.paths.written_outside, *plan.paths.read)):
            names = listing(file.name for file in plan.files if not file.is_source)
            raise NshenvError(f"--input names {old}, which is not among the run's inputs: {names or 'none'}")
    sent_elsewhere = [
        old for old, new in plan.given.items() if any(str(new) in text for text in command.argv)
    ]
    require_outside_outputs_gone(
        [path for path in plan.paths.written_outside if not any(map(path.is_relative_to, sent_elsewhere))],
        "; or if an argument names its folder, send it elsewhere with --input OLD=NEW",
    )
    require_originals_out_of_reach(plan, command, is_restored=False)
    return command


def rerun_plan(plan: Plan, say: Progress) -> Rerun:
    """Restore a run and run it again. It is not started if a source or an input is not as recorded."""
    command_to_rerun(plan)
    workspace = Workspace(plan, say)
    restored = restore_into(workspace)
    if workspace.missing or not workspace.has_environment:
        advice = f"To try again, remove {plan.dest} or name another destination."
        return Rerun(False, restored, None, workspace.missing or ["The environment was not built"], [advice])
    # Only now can it be seen which programs the environment has.
    command = plan.runnable_command()
    # A refusal leaves the restore marked as unfinished, so that the same command can start afresh.
    with unfinished.filling(plan.dest):
        require_originals_out_of_reach(plan, command, is_restored=True)
    workspace.prepare_for(plan, command)
    workspace.guard([plan])
    say(f"Running {command.as_text()}")
    status, again = workspace.run(command, [*_input_options(plan), *output_options(plan)])
    if again is None:
        return Rerun(
            False, restored, None, [f"The command could not be run or watched (status {status})"], []
        )
    diff = _compare(plan, again)
    differences = _differences(workspace, again, diff)
    if differences:
        headline = "The run did not repeat."
    elif diff.verdict == "unknown":
        headline = "Cannot tell whether the run repeated."
        differences.append(f"These could not be compared: {listing(diff.not_compared)}")
    elif _outputs_made(plan):
        headline = "The run repeated."
    else:
        headline = "The run ended as before, but its results were not compared."
    return Rerun(not differences, restored, again.record, differences, _basis(plan, again), headline)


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
    plan = make_plan(Run.open(record), dest, repo=repo, python=python, installer=installer, inputs=inputs)
    result = rerun_plan(plan, log_progress)
    if not result.matches:
        _log.warning("%s", "\n".join([str(result), *result.restored.notes]))
    return result

"""Comparing the record of a rerun with the original's, and saying whether the run repeated."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._compare.alignment import marks_of
from .._compare.change import Change
from .._compare.compare import compare
from .._compare.divergence import last_common_step
from .._compare.report import Diff
from .._compare.results import suspects
from .._compare.rule import Rule
from .._regex import regex
from .._sections.root import EnvironmentConfig
from .._storage.facts import Cause, Facts, unlisted
from .._storage.run import Run
from .._system.text import listing, printable, with_raw_bytes
from .inputs import project_root, watched
from .originals import held_back
from .plan import Plan
from .repeats import Judge
from .workspace import Restored, Workspace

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
NOT_REPEATED = "The run did not repeat."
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
    _is_within_rounding: bool = False

    def __bool__(self) -> bool:
        return self.matches

    def __str__(self) -> str:
        return "\n  ".join(map(printable, [self._headline, *self.differences, *self.basis]))


class How(NamedTuple):
    """How far a rerun goes, and the user's bound on a relative difference."""

    steps: int | None
    tolerance: float | None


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
    ours = (f"run.variables.{name}" for name in plan.activating_variables())
    too_early = _KNOWN_AT_THE_END if is_cut_short else ()
    rule = Rule(
        _COMPARED,
        (*compiled, *provided, *ours, *too_early, "rounding", "run.unseen"),
        ("run.uncaught_errors",),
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


def verdict(plan: Workspace, restored: Restored, again: Run, how: How, is_fed_rounding: bool) -> Rerun:
    """Return whether `again`, which ran in a workspace, repeated the run of that workspace."""
    ending = watched(again.record)
    is_cut_short = bool(how.steps) and ending.exit_code == -signal.SIGKILL and bool(ending.steps)
    diff = _compare(plan, again, is_cut_short)
    found = []
    if not plan.has_recorded_environment():
        found.append("The code or the packages are not as recorded; see above")
    if python := ran_under_other_python(again, plan.dest):
        found.append(f"It ran under {python}, and not under the restored Python")
    refusal, read_only = held_back(plan)
    if refusal:
        headline = "The run was held back, and so could not repeat."
        return Rerun(False, restored, again.record, [f"It was {refusal}"], [], headline)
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
        *([f"It was {read_only}."] if read_only else []),
    ]
    reach = last_common_step(*map(marks_of, (plan.run.facts, again.facts)))
    extent = f", as far as step {reach}" if is_cut_short or not outputs else ""
    if found:
        headline = NOT_REPEATED
    elif findings.unknown or (diff._obstacles and not findings.rounded) or (is_cut_short and not reach):
        headline = "Cannot tell whether the run repeated."
        found += findings.unknown or [
            f"These could not be compared: {listing(diff.not_compared) or 'the steps'}"
        ]
    elif findings.rounded:
        headline = f"The run repeated within rounding{extent * bool(reach)}."
    elif is_cut_short:
        headline = f"The run repeated exactly{extent}, in the samples of its weights and gradients."
    elif outputs:
        headline = "The run repeated exactly."
    else:
        headline = "The run ended as before, but its results were not compared."
    return Rerun(
        not found, restored, again.record, found, basis, headline, bool(findings.rounded and not found)
    )

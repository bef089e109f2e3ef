"""Whether a second run did what the first did, as far as their records tell."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from .._compare.diff import compare
from .._compare.run_fields import run_field
from .._model.markers import Kind
from .._model.selection import Selection
from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig
from .._system.text import listing
from .layout import Layout, project_root
from .needs import Need, hub_revisions, needs_of

# The arguments are not among them, since their paths were moved.
_SETTINGS = Selection(("run.torch_seed", "run.torch_switches", "run.world_size", "run.interpreter_flags"))


def _needs(record: EnvironmentConfig) -> list[Need]:
    return needs_of(record, Layout(project_root(record), Path()))


def output_differences(
    first: EnvironmentRunConfig, again: EnvironmentConfig, places: Mapping[str, list[Path]]
) -> Iterator[str]:
    """Yield a message for each declared output that the second run did not make as the first did."""
    root, digests = project_root(again), again.run.outputs or {}
    by_path = {os.path.realpath(root / name): digest for name, digest in digests.items()}
    for name, expected in (first.outputs or {}).items():
        found = [by_path.get(os.path.realpath(place)) for place in places[name]]
        made = next((digest for digest in found if digest != "missing"), "missing")
        if made != expected:
            yield f"The output {name} {'was not written' if made == 'missing' else 'differs'}"


def _unlike_files(first: EnvironmentConfig, again: EnvironmentConfig) -> Iterator[str]:
    """Yield a message for each source or input of which the second run read another version than the first."""
    recorded = _needs(first)
    digests = {digest for need in recorded for digest in (need.sha256, need.sample_sha256) if digest}
    names = {os.path.basename(need.name) for need in recorded}
    for need in _needs(again):
        is_other = (
            need.is_known
            and (need.sha256 or need.sample_sha256) not in digests
            and need.sample_sha256 not in digests
        )
        if is_other and os.path.basename(need.name) in names and not need.is_compiled:
            yield f"It read another {need.name} than the original run"
    for name, revision in hub_revisions(first).items():
        if revision not in hub_revisions(again).values():
            yield f"It did not load revision {revision} of {name}"


def _unlike_variables(first: EnvironmentRunConfig, second: EnvironmentRunConfig) -> Iterator[str]:
    extra = listing(sorted({*(second.variables or ())} - {*(first.variables or ())}))
    if extra and first.variables is not None:
        yield f"These variables are set here, and were not in the original run; unset them: {extra}"


def differences(
    first: EnvironmentConfig, again: EnvironmentConfig, outputs: Mapping[str, list[Path]], dest: Path
) -> list[str]:
    """Return a message for each way in which the second run is not the first."""
    run, second = first.run, again.run
    expected = 0 if run is None else run.exit_code
    found = []
    if expected is None:
        found.append(
            f"The original run never ended, so there is nothing to compare; this one exited with {second.exit_code}"
        )
    elif second.exit_code != expected:
        cause = f" ({second.error})" if second.error else ""
        found.append(f"It exited with {second.exit_code}{cause}, and not with {expected}")
    elif (
        run is not None and run.uncaught_errors is not None and run.uncaught_errors != second.uncaught_errors
    ):
        then, now = (listing(item.uncaught_errors or ()) or "no exception" for item in (run, second))
        found.append(f"Its Python processes ended with {now}, and the original's with {then}")
    if again.python_executable and not again.python_executable.is_relative_to(dest):
        found.append(f"It ran under {again.python_executable}, and not under the restored Python")
    found += _unlike_files(first, again)
    if run is not None:
        found += output_differences(run, again, outputs)
        found += _unlike_variables(run, second)
        found += (
            f"The digest of {path} is not in the record"
            for path in (item.field for item in first.problems or ())
            if str(path).startswith("run.outputs.")
        )
        settings = compare([first, again], ["recorded", "rerun"], _SETTINGS).significant
        found += (
            f"{change.path} was {change.values[0]} and is {change.values[1]}"
            for change in settings
            if None not in change.values or change.path not in ("run.interpreter_flags", "run.world_size")
        )
    return found


def basis_of(first: EnvironmentConfig, again: EnvironmentConfig) -> list[str]:
    """Return what the verdict rests on, and what it does not cover."""
    run, needs = first.run, _needs(first)
    sources, declared = sum(need.is_source for need in needs), (run.outputs or {}) if run is not None else {}
    outputs = {name: digest for name, digest in declared.items() if digest != "missing"}
    absent = [name for name in declared if name not in outputs]
    absent += (name for name, item in (first.inputs or {}).items() if item.type == "missing")
    counts = {
        "source": sources,
        "input": len(needs) - sources + len(hub_revisions(first)),
        "output": len(outputs),
    }
    parts = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    basis = [f"Compared: {', '.join(['the code', 'the packages', 'the exit code', *parts])}."]
    if run is None:
        basis.append(
            "The original run was not watched: exit code 0 is assumed, and what it read is not known."
        )
    if absent:
        basis.append(f"Declared, but not there in the original run: {listing(absent)}.")
    if not outputs:
        cause = "No declared output was there" if declared else "No output was declared"
        basis.append(f"{cause}, so the results were not compared; `nshenv run --output PATH` declares one.")
    inexact = [need.name for need in needs if not need.sha256]
    inexact += (name for name, digest in outputs.items() if digest.startswith("inexact"))
    if inexact:
        basis.append(f"Known only by samples or a listing: {listing(inexact)}.")
    unseen = {reason for record in (first, again) for reason in run_field(record, "unseen") or ()}
    basis += (f"A watch missed some of its run: {reason}." for reason in sorted(unseen))
    rounding = compare([first, again], ["recorded", "rerun"], Selection((Kind.ROUNDING.value,))).changes
    if rounding:
        basis.append(
            f"These differ, and may move the last bits: {listing(change.path for change in rounding)}."
        )
    return basis

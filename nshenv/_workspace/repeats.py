"""Measuring how far a rerun's differing results lie from the original's: within rounding, or beyond."""

import filecmp
import math
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from .._compare.change import Change
from .._compare.distance import distance_between
from .._compare.divergence import distances_by_step
from .._compare.report import Diff
from .._probes.inputs import Budget, digest_input, files_below
from .._storage.contents import UnknownFormatError
from .._storage.run import Run
from .._storage.values import APPENDED
from .._system.text import with_raw_bytes
from .inputs import project_root
from .plan import Plan

USUAL_TOLERANCE = 1e-4
_LEAST_AFTER_ROUNDING = 1e-2
_GROWTH_AFTER_LAST_MARK = 30


def member_of_output(name: str, digest: str) -> str:
    """Return where a pack holds an output. Its suffix tells how to read it."""
    return f"outputs/{digest.rpartition(':')[2]}{os.path.splitext(name)[1]}"


def output_in_place(plan: Plan, name: str) -> Path | None:
    """Return where the original run's output lies, if it is still as that run left it."""
    digest = (plan.watched.outputs or {})[name]
    path = plan.original(name)
    if not path.is_file() and not path.is_dir():
        return None
    found = digest_input(str(path), Budget.unhurried(is_exact=not digest.startswith("inexact")))
    return path if digest in (found.sha256, f"inexact:{found.sample_sha256}") else None


@dataclass
class Findings:
    """What a rerun's differing results come to, as sentences."""

    different: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)


class Judge:
    """Weighs each result whose digest differs. `tolerance` is the user's bound on a relative difference, if any."""

    def __init__(
        self, plan: Plan, again: Run, diff: Diff, tolerance: float | None, is_fed_rounding: bool
    ) -> None:
        """`is_fed_rounding` says that an earlier step of the pipeline has repeated only within rounding."""
        self._plan = plan
        self._again = again
        self._divergence = diff.divergence
        self._tolerance = tolerance
        self._is_rounding = is_fed_rounding or bool(diff.divergence and diff.divergence.is_rounding)
        self.findings = Findings()
        self._bound = USUAL_TOLERANCE
        if tolerance is not None:
            self._bound = tolerance
        elif self._is_rounding:
            # Training magnifies rounding. The marks show by how much, up to half of the run at least.
            distances = distances_by_step(*(run.facts.value("run", "steps") for run in (plan.run, again)))
            self._bound = max(
                _LEAST_AFTER_ROUNDING, _GROWTH_AFTER_LAST_MARK * max(distances.values(), default=0)
            )

    def _weigh(self, size: float, text: str, last_place: float = 0.0) -> None:
        is_within = size <= (max(self._bound, 2 * last_place) if self._tolerance is None else self._bound)
        (self.findings.rounded if is_within and size < math.inf else self.findings.different).append(text)

    def _add_metric(self, change: Change) -> None:
        old, new = change.values
        are_numbers = not isinstance(old, str) and not isinstance(new, str)
        size = abs(old - new) / max(abs(old), abs(new)) if are_numbers and old != new else math.inf
        if old != new:
            self._weigh(size, f"The metric {change.path.removeprefix('run.metrics.')} was {old} and is {new}")

    def _original(self, name: str, digest: str, scratch: str) -> Path | None:
        pack = self._plan.run.pack
        member = member_of_output(name, digest)
        if pack and member in pack.paths:
            pack.extract_one(member, Path(scratch, os.path.basename(member)))
            return Path(scratch, os.path.basename(member))
        return output_in_place(self._plan, name)

    def _compare_files(self, name: str, old: Path, new: Path) -> None:
        try:
            size, part, last_place = distance_between(str(old), str(new))
        except UnknownFormatError:
            verdicts = self.findings.unknown if self._is_rounding else self.findings.different
            verdicts.append(
                f"The output {name} differs" + ", and is of no sort that can be measured" * self._is_rounding
            )
            return
        where = f" in {part}" if part else ""
        if size:
            self._weigh(
                size, f"The output {name} differs{f' by {size:.1g}' * (size < math.inf)}{where}", last_place
            )

    def _compare_folders(self, name: str, old: Path, new: Path) -> None:
        first, second = (
            {os.path.relpath(file, top) for file, _ in files_below(str(top), Budget(math.inf))}
            for top in (old, new)
        )
        if first != second:
            self.findings.different.append(f"The output {name} holds other files")
        for part in sorted(first) if first == second else ():
            if not filecmp.cmp(old / part, new / part, shallow=False):
                self._compare_files(f"{name}/{part}", old / part, new / part)

    def _add_output(self, change: Change) -> None:
        old_name, new_name = (
            self._name_with(run, digest, change)
            for run, digest in zip((self._plan.run, self._again), change.values, strict=True)
        )
        shown = change.path.removeprefix("run.outputs.")
        if new_name is None or old_name is None:
            self.findings.different.append(
                f"The output {shown} {'is new' if new_name else 'was not written'}"
            )
            return
        new = project_root(self._again.record) / with_raw_bytes(new_name)
        with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
            old = self._original(old_name, self._plan.run.facts.value("run", "outputs", old_name), scratch)
            if old is None:
                is_in_doubt = self._is_rounding or self._tolerance is not None or bool(self.findings.rounded)
                verdicts = self.findings.unknown if is_in_doubt else self.findings.different
                verdicts.append(
                    f"The output {shown} differs, and the original is not here to say by how much"
                )
            elif old.is_dir() and new.is_dir():
                self._compare_folders(shown, old, new)
            else:
                self._compare_files(shown, old, new)

    @staticmethod
    def _name_with(run: Run, digest: str | None, change: Change) -> str | None:
        """Return what a run calls an output of a diff, which may have paired it with another under a shorter name."""
        tables = [run.facts.values_under("run", field) for field in ("outputs", "output_values")]
        names = [
            path[2]
            for table in tables
            for path, own in table.items()
            if own.removeprefix(APPENDED) == digest != "missing"
        ]
        role = change.path.removeprefix("run.outputs.")
        return next((name for name in names if name.endswith(role)), next(iter(names), None))

    def judge(self, changes: list[Change]) -> Findings:
        """Return what the changes of metrics, outputs and marks come to."""
        for change in changes:
            if change.path.startswith("run.metrics."):
                self._add_metric(change)
        for change in changes:
            if change.path.startswith("run.outputs."):
                self._add_output(change)
        divergence = self._divergence
        if divergence:
            has_other_results = bool(self.findings.rounded or self.findings.different)
            is_allowed = self._tolerance is not None and (
                has_other_results or divergence.size <= self._tolerance
            )
            is_within = is_allowed or (self._is_rounding and (self._tolerance is None or has_other_results))
            (self.findings.rounded if is_within else self.findings.different).insert(
                0, str(divergence).removesuffix(".")
            )
        return self.findings

"""The course of a bisect: check both runs, search, confirm, and see that the verdicts repeat."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._compare.change import Change
from .._compare.run_fields import run_field
from .._system.errors import NshenvError
from .._system.text import listing
from .code_cause import CodeCause, CodeSearch
from .differences import Difference, Sort
from .search import Verdict, smallest_bad, to_blame, without
from .task import Task
from .trees import Tree
from .trials import Observation, Trials
from .workshop import COMMAND_VARIABLE, Workshop

# A cause is tried again at the end, the more often the cheaper it came or the odder it is.
_LEAST_TRIALS, _LEAST_REPEATS, _REPEATS_OF_SEVERAL = 12, 2, 8
_REPEATS_OF_A_SURPRISE = 3


class NoCauseError(NshenvError):
    """The trials show no cause that can be trusted."""


@dataclass(frozen=True)
class _Claim:
    """A mix, and the verdict on it that the answer rests on."""

    applied: Sequence[Difference]
    label: str
    verdict: Verdict
    code: Tree | None = None


@dataclass
class Findings:
    """The cause so far."""

    cause: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_confirmed: bool = False


def not_applied(task: Task, workshop: Workshop) -> str:
    """Return a sentence on the differences that no trial can have; nothing if there are none."""
    paths = [path for path in task.unapplied if not workshop.is_input_among_code(path)]
    return f"These differ too, and nshenv cannot apply them: {listing(paths, 8)}." if paths else ""


class Inquiry:
    """One bisect, from its first trial to its last."""

    def __init__(self, task: Task, workshop: Workshop, trials: Trials) -> None:
        self._task, self._workshop, self._trials = task, workshop, trials
        self._all = list(task.differences)
        self._claims: list[_Claim] = []
        self._findings = Findings()

    def _label(self, applied: Sequence[Difference]) -> str:
        undone = without(self._all, applied)
        if not applied or not undone:
            return "BAD" if applied else "GOOD"
        if len(undone) < len(applied):
            return f"BAD without {listing(map(str, undone), 3)}"
        return f"GOOD with {listing(map(str, applied), 3)}"

    def _judge(self, applied: list[Difference]) -> Verdict:
        return self._trials.judge(applied, self._label(applied))

    def _require_repeat(self, claim: _Claim) -> None:
        verdict = self._trials.judge(claim.applied, f"{claim.label}, again", claim.code, again=True)
        if verdict is not claim.verdict:
            subject = "test" if self._task.test else "run"
            raise NoCauseError(
                f"The {subject} is flaky: {claim.label} was {claim.verdict.value}, and then {verdict.value}. "
                "Make it repeat, as by seeding it, or give a test with a wider margin."
            )

    def _check_end(self, applied: list[Difference], expected: Verdict) -> tuple[Observation, bool]:
        """Return what GOOD or BAD does here, and whether that is as expected. A surprise must repeat."""
        seen = self._trials.observe(applied, self._label(applied))
        verdict = self._trials.verdict_on(seen)[0]
        for _ in range(0 if verdict in (expected, Verdict.UNKNOWN) else _REPEATS_OF_A_SURPRISE):
            self._require_repeat(_Claim(applied, self._label(applied), verdict))
        return seen, verdict is expected

    def _runs_recorded_command(self) -> bool:
        return not self._task.test or any(COMMAND_VARIABLE in text for text in self._task.test)

    def _why_good_fails(self, seen: Observation) -> str:
        if seen.obstacle or self._workshop.notes:
            return ""
        if not self._task.test:
            return " If the run cannot repeat bit for bit, give a test after --."
        if self._task.has_code and not self._runs_recorded_command():
            return (
                f' A test runs in place of the command; it gets its outputs by `eval "${COMMAND_VARIABLE}"`.'
            )
        return ""

    def _why_bad_passes(self) -> str:
        if not self._runs_recorded_command() and any(item.sort is Sort.ARGUMENT for item in self._all):
            return f" The runs' arguments reach a test only through ${COMMAND_VARIABLE}."
        has_outputs = run_field(self._task.good.record, "outputs")
        if not self._task.test and not has_outputs:
            return " No output was declared, so only exit codes are compared; give a test after --."
        switched = {item.name for item in self._all if item.sort is Sort.PACKAGE}
        packages = (self._task.bad.record.python_packages or {}).items()
        unknown = listing(name for name, item in packages if not item.version and name not in switched)
        return f" These were not switched, since BAD gives no version of them: {unknown}." if unknown else ""

    def _require_outputs_of_bad(self, seen: Observation) -> None:
        """Raise if BAD is bad only by its outputs, and these are not the bad run's either."""
        good, bad = (run_field(plan.record, "outputs") or {} for plan in (self._task.good, self._task.bad))
        ends_like_good = self._trials.of_good is not None and self._trials.of_good.ending == seen.ending
        if (
            self._task.test
            or not ends_like_good
            or len(good) != len(bad)
            or {*bad.values()} <= {*seen.digests}
        ):
            return
        raise NoCauseError(
            "BAD does not repeat its record: with all that nshenv can apply, its outputs are those of neither run. "
            "Something else differs too; a test after -- can say which outputs are good enough."
        )

    def _check_both_runs(self) -> None:
        seen, is_good = self._check_end([], Verdict.GOOD)
        if not is_good:
            failure = "fails the test" if self._task.test else "does not repeat its record"
            advice = self._why_good_fails(seen)
            raise NoCauseError(f"GOOD is not good here: it {failure} ({seen}); see {seen.log}.{advice}")
        self._trials.of_good = seen
        seen, is_bad = self._check_end(self._all, Verdict.BAD)
        if self._trials.verdict_on(seen)[0] is Verdict.UNKNOWN:
            raise NoCauseError(f"BAD cannot be judged here ({seen}); see {seen.log}.")
        if not is_bad:
            raise NoCauseError(
                f"BAD is not bad here: it passes with all that nshenv can apply.{self._why_bad_passes()}"
            )
        run = self._task.bad.record.run
        has_ended = run is not None and run.exit_code is not None and run.uncaught_errors is not None
        if has_ended and not self._task.test and seen.ending != (run.exit_code, run.uncaught_errors):
            raise NoCauseError(f"BAD fails in another way here ({seen}) than in its record; see {seen.log}.")
        self._require_outputs_of_bad(seen)
        self._trials.of_bad = seen

    def _narrow_code(self, code: Difference, others: list[Difference]) -> CodeCause:
        also = f" with {listing(map(str, others), 3)}" if others else ""
        search = CodeSearch(
            self._workshop, code.change, lambda tree, label: self._trials.judge(others, label + also, tree)
        )
        found = search.find()
        self._findings.notes.append(found.note)
        for tree, label in (
            (found.with_it, "the code with the cause"),
            (found.without, "the code before it"),
        ):
            self._claims.append(
                _Claim(others, label + also, self._trials.judge(others, label + also, tree), tree)
            )
        return found

    def _find_one(
        self, among: list[Difference]
    ) -> tuple[list[Difference], list[Difference], CodeCause | None]:
        """Add one cause to the findings. Return what it takes to run, what of that is to blame, and which code."""
        used = [item for item in among if item.sort is not Sort.PACKAGE or item.name in self._trials.used]
        needed = smallest_bad([*used, *without(among, used)], self._judge, len(used))
        blamed = to_blame(needed, self._judge)
        code = next((item for item in blamed if item.sort is Sort.CODE), None)
        in_code = self._narrow_code(code, without(needed, [code])) if code else None
        self._findings.cause += (
            in_code.change if in_code and item is code else item.change for item in blamed
        )
        if not in_code:
            self._claims.append(_Claim(needed, self._label(needed), Verdict.BAD))
        names = listing(map(str, blamed))
        if needed != blamed:
            self._findings.notes.append(
                f"{names} can be judged only with {listing(map(str, without(needed, blamed)))}."
            )
        elif len(blamed) > 1 and self._judge(blamed[1:]) is Verdict.GOOD:
            self._findings.notes.append(f"These fail only together: {names}.")
        elif len(blamed) > 1:
            self._findings.notes.append(f"These cannot be judged apart: {names}.")
        return needed, blamed, in_code

    def _search(self) -> None:
        """Find causes until the bad run is good without them, or can no longer be judged."""
        rest = self._all
        while True:
            needed, blamed, in_code = self._find_one(rest)
            before, rest = rest, without(rest, blamed)
            if self._judge(rest) is Verdict.UNKNOWN:
                rest = without(rest, needed)
            verdict = self._judge(rest)
            if verdict is not Verdict.BAD:
                break
            self._findings.notes.append(
                f"BAD is still bad without {listing(map(str, blamed))}, so it has another cause."
            )
        self._findings.is_confirmed = verdict is Verdict.GOOD
        if self._findings.is_confirmed:
            self._claims.append(_Claim(rest, self._label(rest), Verdict.GOOD))
        if self._findings.is_confirmed and in_code:
            self._undo_in_code(in_code, without(before, blamed))

    def _undo_in_code(self, found: CodeCause, others: list[Difference]) -> None:
        """See whether undoing just that commit or those files, and not all the code, makes the bad run good."""
        label = "BAD with that part of the code undone"
        if found.undone is None or self._trials.judge(others, label, found.undone) is not Verdict.GOOD:
            reason = "later changes build on it" if found.undone is None else "it is not enough"
            self._findings.notes.append(
                f"All of GOOD's code was put back, and not this part alone: {reason}."
            )

    def carry_out(self) -> Findings:
        """Return the cause, or raise `NoCauseError`."""
        self._check_both_runs()
        self._search()
        is_simple = len(self._findings.cause) == 1 and self._findings.is_confirmed
        count = max(_LEAST_TRIALS - self._trials.count, _LEAST_REPEATS) if is_simple else _REPEATS_OF_SEVERAL
        claims = [
            claim
            for claim in (*self._claims, _Claim([], "GOOD", Verdict.GOOD))
            if claim.verdict is not Verdict.UNKNOWN
        ]
        # The first comes twice in a row, for a test that passes every other time.
        for claim in [claims[0], *claims * count][: max(count, len(self._claims) + 1)]:
            self._require_repeat(claim)
        return self._findings

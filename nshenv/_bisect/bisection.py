"""`bisect`: check both runs, search for the cause, confirm it, and see that the verdicts repeat."""

import logging
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._compare import report
from .._compare.change import Change
from .._compare.report import Diff
from .._sections.root import EnvironmentConfig
from .._system import unfinished
from .._system.errors import NshenvError, Progress, describe, log_progress
from .._system.files import PathLike
from .._system.text import listing
from .._workspace.layout import watched
from .._workspace.trees import Tree
from .differences import LABELS, Difference, Part, names_of
from .search import CodeCause, CodeSearch, smallest_bad, to_blame, without
from .task import COMMAND_VARIABLE, SCRATCH, Mixer, Task, make_task
from .trials import Journal, Trial, Trials, Verdict

_log = logging.getLogger("nshenv")
# A cause is tried again at the end, the more often the cheaper it came or the odder it is.
_LEAST_TRIALS = 12
_LEAST_REPEATS = 2
_REPEATS_OF_SEVERAL = 8
_REPEATS_OF_A_SURPRISE = 3


@dataclass(frozen=True)
class Bisection:
    """What turns a good run bad. It is false if no cause was found, and then `verdict` says why."""

    verdict: str
    cause: list[Change] = field(default_factory=list)
    """As in a diff of the good run and the bad one."""
    trials: int = 0
    is_confirmed: bool = False
    """Whether the bad run was good with the cause undone."""
    notes: list[str] = field(default_factory=list)
    logs: Path | None = None
    """The folder with each trial's output."""

    def __bool__(self) -> bool:
        return bool(self.cause)

    def _as_diff(self) -> Diff:
        return Diff(LABELS, self.cause)

    def __str__(self) -> str:
        return "\n".join([self.verdict, *report.as_lines(self._as_diff()), *self.notes])

    def to_dict(self) -> dict[str, Any]:
        """Return what `--format json` prints."""
        return {
            "cause": self._as_diff().to_dict()["changes"],
            "trials": self.trials,
            "confirmed": self.is_confirmed,
            "verdict": self.verdict,
            "notes": self.notes,
            "logs": self.logs and str(self.logs),
        }


class _NoCauseError(NshenvError):
    """The trials show no cause that can be trusted."""


@dataclass(frozen=True)
class _Claim:
    """A mix, and the verdict on it that the answer rests on."""

    applied: Sequence[Difference]
    label: str
    verdict: Verdict
    code: Tree | None = None


def _names(differences: Sequence[Difference], most: int = 5) -> str:
    return listing(map(str, differences), most)


class _Bisector:
    """One bisect, from its first trial to its last."""

    def __init__(self, task: Task, mixer: Mixer, trials: Trials) -> None:
        self._task = task
        self._mixer = mixer
        self._trials = trials
        self._claims: list[_Claim] = []
        self.cause: list[Change] = []
        self.notes: list[str] = []
        self.is_confirmed = False

    def _label(self, applied: Sequence[Difference]) -> str:
        undone = without(self._task.differences, applied)
        if not applied:
            return "GOOD"
        if not undone:
            return "BAD"
        if len(undone) < len(applied):
            return f"BAD without {_names(undone, 3)}"
        return f"GOOD with {_names(applied, 3)}"

    def _judge(self, applied: list[Difference]) -> Verdict:
        return self._trials.judge(applied, self._label(applied))

    def _require_repeat(self, claim: _Claim) -> None:
        verdict = self._trials.judge(claim.applied, f"{claim.label}, again", claim.code, again=True)
        if verdict is not claim.verdict:
            subject = "test" if self._task.test else "run"
            raise _NoCauseError(
                f"The {subject} is flaky: {claim.label} was {claim.verdict.value}, and then {verdict.value}. "
                "Make it repeat, as by seeding it, or give a test with a wider margin."
            )

    # Checking both runs

    def _try_end(self, applied: list[Difference], expected: Verdict) -> tuple[Trial, Verdict]:
        """Return what GOOD or BAD does here. A surprise must repeat."""
        trial = self._trials.trial_of(applied, self._label(applied))
        verdict, _ = self._trials.verdict_on(trial)
        if verdict not in (expected, Verdict.UNKNOWN):
            for _ in range(_REPEATS_OF_A_SURPRISE):
                self._require_repeat(_Claim(applied, self._label(applied), verdict))
        return trial, verdict

    def _runs_recorded_command(self) -> bool:
        return not self._task.test or any(COMMAND_VARIABLE in text for text in self._task.test)

    def _why_good_fails(self, trial: Trial) -> str:
        if trial.obstacle or self._mixer.notes:
            return ""
        if not self._task.test:
            return " If the run cannot repeat bit for bit, give a test after --."
        if self._task.has_code and not self._runs_recorded_command():
            return (
                f' A test runs in place of the command; it gets its outputs by `eval "${COMMAND_VARIABLE}"`.'
            )
        return ""

    def _why_bad_passes(self) -> str:
        task = self._task
        if not self._runs_recorded_command() and names_of(task.differences, Part.ARGUMENT):
            return f" The runs' arguments reach a test only through ${COMMAND_VARIABLE}."
        if not task.test and not watched(task.good.record).outputs:
            return " No output was declared, so only exit codes are compared; give a test after --."
        switched = names_of(task.differences, Part.PACKAGE)
        packages = (task.bad.record.python_packages or {}).items()
        unknown = listing(name for name, item in packages if not item.version and name not in switched)
        return f" These were not switched, since BAD gives no version of them: {unknown}." if unknown else ""

    def _check_good(self) -> Trial:
        trial, verdict = self._try_end([], Verdict.GOOD)
        if verdict is not Verdict.GOOD:
            failure = "fails the test" if self._task.test else "does not repeat its record"
            advice = self._why_good_fails(trial)
            raise _NoCauseError(f"GOOD is not good here: it {failure} ({trial}); see {trial.log}.{advice}")
        return trial

    def _check_bad(self, of_good: Trial) -> Trial:
        task = self._task
        trial, verdict = self._try_end(task.differences, Verdict.BAD)
        if verdict is Verdict.UNKNOWN:
            raise _NoCauseError(f"BAD cannot be judged here ({trial}); see {trial.log}.")
        if verdict is Verdict.GOOD:
            advice = self._why_bad_passes()
            raise _NoCauseError(f"BAD is not bad here: it passes with all that nshenv can apply.{advice}")
        if task.test:
            return trial
        run = watched(task.bad.record)
        has_ended = run.exit_code is not None and run.uncaught_errors is not None
        if has_ended and trial.ending != (run.exit_code, run.uncaught_errors):
            raise _NoCauseError(
                f"BAD fails in another way here ({trial}) than in its record; see {trial.log}."
            )
        outputs = run.outputs or {}
        is_bad_by_outputs = trial.ending == of_good.ending
        declares_the_same = len(outputs) == len(watched(task.good.record).outputs or {})
        if is_bad_by_outputs and declares_the_same and not set(outputs.values()) <= set(trial.digests):
            raise _NoCauseError(
                "BAD does not repeat its record: with all that nshenv can apply, its outputs are those of neither run. "
                "Something else differs too; a test after -- can say which outputs are good enough."
            )
        return trial

    # Searching

    def _narrow_code(self, code: Difference, others: list[Difference]) -> CodeCause:
        also = f" with {_names(others, 3)}" if others else ""

        def judge(tree: Tree, label: str) -> Verdict:
            return self._trials.judge(others, label + also, tree)

        found = CodeSearch(self._mixer, code.change, judge).find()
        self.notes.append(found.note)
        for tree, label in ((found.after, "the code with the cause"), (found.before, "the code before it")):
            self._claims.append(_Claim(others, label + also, judge(tree, label), tree))
        return found

    def _find_one(
        self, among: list[Difference]
    ) -> tuple[list[Difference], list[Difference], CodeCause | None]:
        """Find one cause. Return what it takes to run, what of that is to blame, and which code."""
        used = [item for item in among if item.part is not Part.PACKAGE or item.name in self._trials.used]
        needed = smallest_bad([*used, *without(among, used)], self._judge, len(used))
        blamed = to_blame(needed, self._judge)
        in_code = None
        for item in blamed:
            if item.part is Part.CODE:
                in_code = self._narrow_code(item, without(needed, [item]))
                self.cause.append(in_code.change)
            else:
                self.cause.append(item.change)
        if not in_code:
            self._claims.append(_Claim(needed, self._label(needed), Verdict.BAD))
        if needed != blamed:
            self.notes.append(f"{_names(blamed)} can be judged only with {_names(without(needed, blamed))}.")
        elif len(blamed) > 1 and self._judge(blamed[1:]) is Verdict.GOOD:
            self.notes.append(f"These fail only together: {_names(blamed)}.")
        elif len(blamed) > 1:
            self.notes.append(f"These cannot be judged apart: {_names(blamed)}.")
        return needed, blamed, in_code

    def _search(self) -> None:
        """Find causes until the bad run is good without them, or can no longer be judged."""
        rest = self._task.differences
        while True:
            needed, blamed, in_code = self._find_one(rest)
            rest = unblamed = without(rest, blamed)
            if self._judge(rest) is Verdict.UNKNOWN:
                rest = without(rest, needed)
            verdict = self._judge(rest)
            if verdict is not Verdict.BAD:
                break
            self.notes.append(f"BAD is still bad without {_names(blamed)}, so it has another cause.")
        self.is_confirmed = verdict is Verdict.GOOD
        if self.is_confirmed:
            self._claims.append(_Claim(rest, self._label(rest), Verdict.GOOD))
            if in_code:
                self._undo_in_code(in_code, unblamed)

    def _undo_in_code(self, found: CodeCause, others: list[Difference]) -> None:
        """See whether undoing just that commit or those files, and not all the code, makes the bad run good."""
        if found.undone is None:
            reason = "later changes build on it"
        elif (
            self._trials.judge(others, "BAD with that part of the code undone", found.undone) is Verdict.GOOD
        ):
            return
        else:
            reason = "it is not enough"
        self.notes.append(f"All of GOOD's code was put back, and not this part alone: {reason}.")

    def _repeat_claims(self) -> None:
        count = _REPEATS_OF_SEVERAL
        if len(self.cause) == 1 and self.is_confirmed:
            count = max(_LEAST_TRIALS - self._trials.count, _LEAST_REPEATS)
        count = max(count, len(self._claims) + 1)
        claims = [claim for claim in self._claims if claim.verdict is not Verdict.UNKNOWN]
        claims.append(_Claim([], "GOOD", Verdict.GOOD))
        # The first comes twice in a row, for a test that passes every other time.
        for claim in [claims[0], *claims * count][:count]:
            self._require_repeat(claim)

    def find_cause(self) -> None:
        """Fill in the cause, or raise `_NoCauseError`."""
        self._trials.of_good = self._check_good()
        self._trials.of_bad = self._check_bad(self._trials.of_good)
        self._search()
        self._repeat_claims()


def _remove_scratch(task: Task) -> None:
    for folder in task.folder.glob(f"{SCRATCH}*"):
        if folder.name.removeprefix(SCRATCH).isdigit():
            shutil.rmtree(folder, ignore_errors=True)


def _bisect(task: Task, journal: Journal, say: Progress) -> Bisection:
    mixer = Mixer(task, say)
    trials = Trials(task, mixer, journal, say)
    caveats = list(dict.fromkeys(mixer.notes))
    if paths := mixer.unapplied():
        caveats.append(f"These differ too, and nshenv cannot apply them: {listing(paths, 8)}.")
    found = _Bisector(task, mixer, trials)
    try:
        found.find_cause()
    except _NoCauseError as error:
        return Bisection(str(error), trials=trials.count, notes=caveats, logs=journal.logs)
    undone = "BAD is good with it undone" if found.is_confirmed else "but BAD cannot be judged with it undone"
    verdict = f"Found the cause in {trials.count} trials; {undone}."
    return Bisection(
        verdict, found.cause, trials.count, found.is_confirmed, found.notes + caveats, journal.logs
    )


def run_task(task: Task, say: Progress) -> Bisection:
    """Do what a task says, going on from the trials of one that was interrupted."""
    if not task.differences:
        rest = (
            f"only in {', '.join(task.unapplied[:8])}"
            if task.unapplied
            else "in nothing that their records hold"
        )
        return Bisection(f"There is no difference that nshenv can apply: the runs differ {rest}.")
    goes_on = unfinished.is_abandoned(task.folder)
    try:
        with unfinished.filling(task.folder):
            _remove_scratch(task)
            try:
                return _bisect(task, Journal(task, goes_on), say)
            finally:
                _remove_scratch(task)
    except OSError as error:
        raise NshenvError(f"cannot bisect in {task.folder}: {describe(error)}") from error


def bisect(
    good: EnvironmentConfig | PathLike,
    bad: EnvironmentConfig | PathLike,
    test: str | Sequence[str] = (),
    *,
    folder: PathLike | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    installer: str | None = None,
) -> Bisection:
    """Find the smallest set of packages, code, variables and arguments that turns a good run bad. It does not ask.

    The result has `cause`, `trials`, `is_confirmed`, `verdict`, `notes` and `logs`. It is false if there is no
    cause to trust, as when the test is flaky.

    Args:
        test: A command that exits with 0 for good and 125 if it cannot tell. By default the run's own command is
            run, and its exit code and declared outputs are compared with the good run's.
        folder: For the scratch restore and the logs; by default one in the user's cache. The rest is as for `restore`.
    """
    command = shlex.split(test) if isinstance(test, str) else list(map(str, test))
    task = make_task(good, bad, command, folder=folder, repo=repo, python=python, installer=installer)
    result = run_task(task, log_progress)
    if not result:
        _log.warning("%s", result)
    return result

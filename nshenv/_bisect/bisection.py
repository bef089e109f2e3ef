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
from .._storage.writers import open_run
from .._system import unfinished
from .._system.errors import NshenvError, describe
from .._system.files import PathLike
from .._system.text import listing
from .mixer import COMMAND_VARIABLE, Tree
from .search import CodeCause, CodeSearch, smallest_bad, to_blame, without
from .task import LABELS, SCRATCH, Difference, Part, Task, names_of
from .trials import ENDING, OUTPUTS, Mix, Trial, Trials, Verdict, changes_between, outcome_of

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


def _names(differences: Sequence[Difference], most: int = 5) -> str:
    return listing(map(str, differences), most)


class _Bisector:
    """One bisect, from its first trial to its last."""

    def __init__(self, task: Task, trials: Trials) -> None:
        self._task = task
        self._trials = trials
        self._claims: list[Mix] = []
        """The mixes on whose verdicts the answer rests."""
        self._cause: list[Change] = []
        self._notes: list[str] = []

    def _mix(self, applied: Sequence[Difference]) -> Mix:
        undone = without(self._task.differences, applied)
        if not applied or not undone:
            return Mix(applied, "BAD" if applied else "GOOD")
        if len(undone) < len(applied):
            return Mix(applied, f"BAD without {_names(undone, 3)}")
        return Mix(applied, f"GOOD with {_names(applied, 3)}")

    def _judge(self, applied: list[Difference]) -> Verdict:
        return self._trials.judge(self._mix(applied))

    def _require_repeat(self, mix: Mix) -> None:
        first = self._trials.judge(mix)
        verdict = self._trials.judge(mix._replace(label=f"{mix.label}, again"), again=True)
        if verdict is not first:
            subject = "test" if self._task.test else "run"
            raise _NoCauseError(
                f"The {subject} is flaky: {mix.label} was {first.value}, and then {verdict.value}. "
                "Make it repeat, as by seeding it, or give a test with a wider margin."
            )

    # Checking both runs

    def _try_end(self, applied: list[Difference], expected: Verdict) -> tuple[Trial, Verdict]:
        """Return what GOOD or BAD does here. A surprise must repeat."""
        mix = self._mix(applied)
        verdict = self._trials.judge(mix)
        if verdict not in (expected, Verdict.UNKNOWN):
            for _ in range(_REPEATS_OF_A_SURPRISE):
                self._require_repeat(mix)
        return self._trials.trial_of(mix), verdict

    def _runs_recorded_command(self) -> bool:
        return not self._task.test or any(COMMAND_VARIABLE in text for text in self._task.test)

    def _why_good_fails(self, trial: Trial) -> str:
        if not trial.outcome or self._trials.mixer.notes:
            return ""
        if not self._task.test:
            return " If the run cannot repeat bit for bit, give a test after --."
        if self._task.has_code and not self._runs_recorded_command():
            return f' A test runs in place of the command, which it can run by `eval "${COMMAND_VARIABLE}"`.'
        return ""

    def _why_bad_passes(self) -> str:
        task = self._task
        if not self._runs_recorded_command() and names_of(task.differences, Part.ARGUMENT):
            return f" The runs' arguments reach a test only through ${COMMAND_VARIABLE}."
        if not task.test and not task.good.watched.outputs:
            return " GOOD left no output, so only exit codes are compared; give a test after --."
        switched = names_of(task.differences, Part.PACKAGE)
        packages = (task.bad.record.python_packages or {}).items()
        unknown = listing(name for name, item in packages if not item.version and name not in switched)
        return f" These were not switched, since BAD gives no version of them: {unknown}." if unknown else ""

    def _check_good(self) -> Trial:
        trial, verdict = self._try_end([], Verdict.GOOD)
        if verdict is not Verdict.GOOD:
            failure = "fails the test" if self._task.test else "does not repeat its record"
            raise _NoCauseError(f"GOOD is not good here: it {failure} {trial}.{self._why_good_fails(trial)}")
        return trial

    def _check_bad(self, of_good: Trial) -> Trial:
        task = self._task
        trial, verdict = self._try_end(task.differences, Verdict.BAD)
        if verdict is Verdict.UNKNOWN:
            raise _NoCauseError(f"BAD cannot be judged here {trial}.")
        if verdict is Verdict.GOOD:
            advice = self._why_bad_passes()
            raise _NoCauseError(f"BAD is not bad here: it passes with all that nshenv can apply.{advice}")
        if task.test or self._trials.divergence:
            return trial
        recorded = outcome_of(task.bad.run.document)
        if changes_between(recorded, trial.outcome, ENDING):
            raise _NoCauseError(f"BAD fails in another way here than in its record {trial}.")
        is_bad_by_outputs = not changes_between(of_good.outcome, trial.outcome, ENDING)
        if is_bad_by_outputs and changes_between(recorded, trial.outcome, OUTPUTS):
            raise _NoCauseError(
                "BAD does not repeat its record: with all that nshenv can apply, its outputs are those of neither run. "
                "Something else differs too; a test after -- can say which outputs are good enough."
            )
        return trial

    # Searching

    def _narrow_code(self, code: Difference, others: list[Difference]) -> CodeCause:
        also = f" with {_names(others, 3)}" if others else ""

        def judge(tree: Tree, label: str) -> Verdict:
            return self._trials.judge(Mix(others, label + also, tree))

        found = CodeSearch(self._trials.mixer, judge).find(code.change)
        self._notes.append(found.note)
        for tree, label in ((found.after, "the code with the cause"), (found.before, "the code before it")):
            if judge(tree, label) is not Verdict.UNKNOWN:
                self._claims.append(Mix(others, label + also, tree))
        return found

    def _add_cause(self, needed: list[Difference], blamed: list[Difference]) -> CodeCause | None:
        """Add a cause, given what it takes to run and what of that is to blame. Return its part of the code."""
        in_code = None
        for item in blamed:
            if item.part is Part.CODE:
                in_code = self._narrow_code(item, without(needed, [item]))
                self._cause.append(in_code.change)
            else:
                self._cause.append(item.change)
        if not in_code:
            self._claims.append(self._mix(needed))
        if needed != blamed:
            self._notes.append(f"{_names(blamed)} can be judged only with {_names(without(needed, blamed))}.")
        elif len(blamed) > 1 and self._judge(blamed[1:]) is Verdict.GOOD:
            self._notes.append(f"These fail only together: {_names(blamed)}.")
        elif len(blamed) > 1:
            self._notes.append(f"These cannot be judged apart: {_names(blamed)}.")
        return in_code

    def _search(self) -> bool:
        """Find causes until the bad run is good without them, or can no longer be judged. Return whether it is good."""
        rest = self._task.differences
        while True:
            used = [item for item in rest if item.part is not Part.PACKAGE or item.name in self._trials.used]
            needed = smallest_bad([*used, *without(rest, used)], self._judge, len(used))
            blamed = to_blame(needed, self._judge)
            in_code = self._add_cause(needed, blamed)
            rest = unblamed = without(rest, blamed)
            if self._judge(rest) is Verdict.UNKNOWN:
                rest = without(rest, needed)
            verdict = self._judge(rest)
            if verdict is not Verdict.BAD:
                break
            self._notes.append(f"BAD is still bad without {_names(blamed)}, so it has another cause.")
        if verdict is Verdict.GOOD:
            self._claims.append(self._mix(rest))
            if in_code:
                self._undo_in_code(in_code, unblamed)
        return verdict is Verdict.GOOD

    def _undo_in_code(self, found: CodeCause, others: list[Difference]) -> None:
        """See whether undoing just that commit or those files, and not all the code, makes the bad run good."""
        mixer = self._trials.mixer
        undone, is_clean = mixer.trees.with_change(mixer.bad_code, found.after, found.before)
        mix = Mix(others, "BAD with that part of the code undone", undone)
        if not is_clean or self._trials.judge(mix) is not Verdict.GOOD:
            reason = "it is not enough" if is_clean else "later changes build on it"
            self._notes.append(f"All of GOOD's code was put back, and not this part alone: {reason}.")

    def _repeat_claims(self, is_confirmed: bool) -> None:
        count = _REPEATS_OF_SEVERAL
        if len(self._cause) == 1 and is_confirmed:
            count = max(_LEAST_TRIALS - self._trials.count, _LEAST_REPEATS)
        claims = [*self._claims, self._mix([])]
        count = max(count, len(claims))
        # The first comes twice in a row, for a test that passes every other time.
        for claim in [claims[0], *claims * count][:count]:
            self._require_repeat(claim)

    def run(self) -> Bisection:
        trials = self._trials
        caveats = list(dict.fromkeys(trials.mixer.notes))
        if paths := trials.mixer.unapplied():
            caveats.append(f"These differ too, and nshenv cannot apply them: {listing(paths, 8)}.")
        if trials.divergence:
            caveats.append(
                f"Each trial was stopped after step {trials.divergence.step}, where the two runs part."
            )
        try:
            trials.of_good = self._check_good()
            trials.of_bad = self._check_bad(trials.of_good)
            is_confirmed = self._search()
            self._repeat_claims(is_confirmed)
        except _NoCauseError as error:
            return Bisection(str(error), trials=trials.count, notes=caveats, logs=trials.logs)
        undone = "BAD is good with it undone" if is_confirmed else "but BAD cannot be judged with it undone"
        verdict = f"Found the cause in {trials.count} trials; {undone}."
        return Bisection(verdict, self._cause, trials.count, is_confirmed, self._notes + caveats, trials.logs)


def _remove_scratch(task: Task) -> None:
    for folder in task.folder.glob(f"{SCRATCH}*"):
        if folder.name.removeprefix(SCRATCH).isdigit():
            shutil.rmtree(folder, ignore_errors=True)


def run_task(task: Task) -> Bisection:
    """Do what a task says, going on from the trials of one that was interrupted."""
    if not task.differences:
        paths = listing(task.unapplied, 8)
        rest = f"only in {paths}" if paths else "in nothing that their records hold"
        return Bisection(f"There is no difference that nshenv can apply: the runs differ {rest}.")
    goes_on = unfinished.is_abandoned(task.folder)
    try:
        with unfinished.filling(task.folder):
            _remove_scratch(task)
            try:
                return _Bisector(task, Trials(task, goes_on)).run()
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
            run, and its exit code and outputs are compared with the good run's.
        folder: For the scratch restore and the logs; by default one in the user's cache. The rest is as for `restore`.

    Example:
        if found := nshenv.bisect("runs/monday", "runs/friday"):
            print(found.cause)
    """
    command = shlex.split(test) if isinstance(test, str) else list(map(str, test))
    result = run_task(Task([open_run(good), open_run(bad)], command, folder, repo, python, installer))
    if not result:
        logging.getLogger("nshenv").warning("%s", result)
    return result

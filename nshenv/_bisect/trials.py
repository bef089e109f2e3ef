"""Running mixes, keeping what each did, and saying whether that is good or bad."""

import enum
import hashlib
import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from .._compare.alignment import marks_of
from .._compare.change import Change
from .._compare.compare import compare
from .._compare.divergence import Divergence, divergence_of
from .._compare.rule import Rule
from .._model.document import Document
from .._regex import regex
from .._storage.facts import Facts
from .._system import process
from .._system.errors import NshenvError, log_progress
from .._system.files import MIB
from .._system.text import listing, printable
from .._system.time_limit import deadline_in
from .._workspace import rerun
from .._workspace.layout import Command
from .._workspace.originals import held_back
from .._workspace.verdict import at_original_paths, describe_change, ran_under_other_python
from .mixer import Mixer, Tree
from .task import JOURNAL, LABELS, Difference, Part, Task, names_of

ENDING = ("run.exit_code", "run.uncaught_errors")
OUTPUTS = ("run.outputs",)

_TIME_TO_END = 20
_CANNOT_TELL = 125
_TIME_TO_IMPORT = 600
# A test runner catches these and only prints them. The path at the end differs from one scratch folder to the next.
_IMPORT_ERROR = regex(rb"\b(?:ImportError|ModuleNotFoundError): [^(\r\n]*")
# For a trial's interpreter, which has no nshenv. Its last line lists the named packages that do not import.
_TRY_IMPORTS = """
import importlib, importlib.metadata, sys
NOT_LIBRARIES = ("benchmarks", "docs", "examples", "scripts", "setup", "test", "tests")
failed = []
for name in sys.argv[1:]:
    files = [file for found in importlib.metadata.distributions(name=name) for file in found.files or ()]
    try:
        for top in sorted({file.parts[0].removesuffix(".py") for file in files if file.suffix == ".py"}):
            if top.isidentifier() and top[0] != "_" and top not in NOT_LIBRARIES:
                importlib.import_module(top)
    except (Exception, SystemExit):
        failed.append(name)
print("\\nnshenv-failed", *failed, flush=True)
"""


class Verdict(enum.Enum):
    GOOD = "good"
    BAD = "bad"
    UNKNOWN = "cannot be judged"


class Mix(NamedTuple):
    """The good run with some differences applied, and with other code if any is given."""

    applied: Sequence[Difference]
    label: str
    code: Tree | None = None


class Trial(NamedTuple):
    """What one mix did."""

    log: str
    summary: str
    outcome: Document = {}  # noqa: RUF012
    """As `outcome_of` gives it; empty if it could not be run."""
    import_failures: Sequence[str] = ()
    packages: Sequence[str] = ()
    """Those of the differing packages that it loaded."""

    def __str__(self) -> str:
        return f"({self.summary}); see {self.log}"


def outcome_of(document: Document) -> Document:
    """Return the exit code, the exceptions and the outputs of a record's run, as far as they are known."""
    run = document.get("run") or {}
    known = ("exit_code", "uncaught_errors", "outputs") if run.get("exit_code") is not None else ("outputs",)
    return {name: run[name] for name in known if run.get(name) is not None}


def changes_between(first: Document, second: Document, paths: tuple[str, ...]) -> list[Change]:
    """Return how two outcomes differ at some paths. What one of them does not know is no difference."""
    changes = compare([Facts({"run": first}), Facts({"run": second})], Rule(paths), LABELS).changes
    return [change for change in changes if None not in change.values]


def _run_to_log(argv: list[str], variables: dict[str, str], cwd: Path, log: IO[bytes]) -> None:
    """Run a watched command to its end, or end it if this process is interrupted."""
    child = subprocess.Popen(argv, env=variables, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        child.wait()
    finally:
        child.terminate()  # The watch passes it on.
        try:
            child.wait(_TIME_TO_END)
        except subprocess.TimeoutExpired:
            child.kill()


class Trials:
    """Runs each mix once, unless it is asked to run one again.

    A journal keeps them, so that a bisect which `goes_on` after an interruption need not run them again.
    """

    def __init__(self, task: Task, goes_on: bool) -> None:
        self._task = task
        self._journal = task.folder / JOURNAL
        self.logs = task.folder / "logs"
        lines = self._journal.read_text().split("\n")[:-1] if goes_on and self._journal.is_file() else []
        if lines[:1] != [json.dumps(task.identity)]:
            lines = [json.dumps(task.identity)]
            # Only the numbered logs of another bisect go, and nothing that the user has put beside them.
            for log in self.logs.glob("*.log"):
                if log.stem.isdigit():
                    log.unlink()
        # The journal marks the folder as a bisect's, so it comes first.
        self._journal.write_text("".join(f"{line}\n" for line in lines))
        self.logs.mkdir(exist_ok=True)
        self._earlier: dict[str, list[Trial]] = {}
        for key, fields in map(json.loads, lines[1:]):
            self._earlier.setdefault(key, []).append(Trial(*fields))
        self.mixer = Mixer(task)
        self._done: dict[str, Trial] = {}
        self._packages = set(names_of(task.differences, Part.PACKAGE))
        self.count = 0
        self.used = {name for plan in (task.good, task.bad) for name in plan.watched.packages or ()}
        """The packages that a run or a trial has loaded."""
        self.of_good: Trial | None = None
        self.of_bad: Trial | None = None
        """How the bad run fails here. A mix that fails in another way cannot be judged."""
        # A run that was not watched is taken to have exited with 0.
        self._expected = {"exit_code": 0} | outcome_of(task.good.run.document)
        recorded_bad = {"exit_code": 0} | outcome_of(task.bad.run.document)
        # If the bad run ended in another way, then that is what is wrong, and outputs are beside the point.
        self._compared = ENDING if changes_between(self._expected, recorded_bad, ENDING) else ENDING + OUTPUTS
        if task.test:
            self._expected = {"exit_code": 0}
        self.divergence = None
        """Where the two runs part, if the trials need go no further than that."""
        if not task.test and self._compared != ENDING:
            self.divergence = divergence_of(*(marks_of(plan.run.facts) for plan in (task.good, task.bad)))

    def _verdict_on_marks(self, trial: Trial, parted: Divergence) -> tuple[Verdict, str]:
        """Return what a trial shows that was stopped where the two runs part."""
        marks = trial.outcome.get("steps") or []
        if len(marks) <= parted.optimizer or str(parted.step) not in marks[parted.optimizer]["marks"]:
            return Verdict.UNKNOWN, f"it did not come to step {parted.step}: {trial.summary}"
        own = divergence_of(marks_of(self._task.good.run.facts), marks)
        # Rounding is what is being looked for only if that is all that tells the two runs apart.
        if own is None or (own.is_rounding and not parted.is_rounding):
            return Verdict.GOOD, ""
        return Verdict.BAD, f"it parts from GOOD at step {own.start + own.step}, in the {own.part}"

    def _verdict_on(self, trial: Trial) -> tuple[Verdict, str]:
        """Return what a trial shows, and why."""
        if not trial.outcome or (self._task.test and trial.outcome["exit_code"] == _CANNOT_TELL):
            return Verdict.UNKNOWN, trial.summary
        if self.divergence:
            return self._verdict_on_marks(trial, self.divergence)
        if not changes_between(self._expected, trial.outcome, self._compared):
            return Verdict.GOOD, ""
        if self.of_good and self.of_bad:
            usual = {*self.of_good.import_failures, *self.of_bad.import_failures}
            if new_failures := [failure for failure in trial.import_failures if failure not in usual]:
                return Verdict.UNKNOWN, listing(new_failures, 2)
            if changes_between(self.of_bad.outcome, trial.outcome, ENDING):
                return Verdict.UNKNOWN, f"it fails in another way: {trial.summary}"
        return Verdict.BAD, trial.summary

    def _import_failures(self, command: Command) -> list[str]:
        good = self._task.good
        argv = [good.python, "-I", "-c", _TRY_IMPORTS, *sorted(self._packages & self.used)]
        deadline = deadline_in(_TIME_TO_IMPORT)
        try:
            printed = process.run(argv, deadline, env=good.variables_for(command), cwd=good.dest).output()
        except NshenvError:
            return ["its packages crash as they are imported"]
        names = printed.decode(errors="replace").rpartition("\nnshenv-failed")[2].partition("\n")[0]
        return [f"{name} does not import" for name in names.split()]

    def _run(self, mix: Mix, code: Tree) -> Trial:
        good = self._task.good
        log = self.logs / f"{self.count:02}.log"
        obstacle = self.mixer.sync(mix.applied, code)
        with open(log, "w+b", buffering=0) as file:
            file.write(f"# {mix.label}\n{obstacle or ''}".encode())
            if obstacle:
                return Trial(str(log), printable(obstacle))
            command = self.mixer.prepare_command(mix.applied)
            stop = (
                [f"--stop-after={self.divergence.step}@{self.divergence.optimizer}"]
                if self.divergence
                else []
            )
            argv = rerun.under_watch(good, command, *stop, has_outputs=not self._task.test)
            _run_to_log(argv, self.mixer.variables_for(command), command.cwd, file)
            tail = os.pread(file.fileno(), MIB, max(log.stat().st_size - MIB, 0))
        refusal, read_only = held_back(good)
        if refusal:
            raise NshenvError(f"a trial was {refusal}")
        again = rerun.new_run(good)
        run = again.record.run if again else None
        if again is None or run is None or run.exit_code is None:
            return Trial(str(log), "it could not be started")
        if python := ran_under_other_python(again, good.dest):
            advice = "write plain `python`, and activate no virtualenv"
            return Trial(str(log), printable(f"it ran under {python}, and not the scratch Python; {advice}"))
        loaded = self._packages
        if run.packages is not None and not run.unseen:
            loaded = loaded.intersection(run.packages)
        self.used.update(loaded)
        failures = sorted({line.decode(errors="replace").strip() for line in _IMPORT_ERROR.findall(tail)})
        has_failed = run.exit_code and not (self.divergence and run.steps)
        if self._packages & self.used and (has_failed or self.of_good is None):
            failures += self._import_failures(command)
        outcome: Document = {"uncaught_errors": []} | outcome_of(at_original_paths(good, again))
        if self.divergence:
            outcome = {"exit_code": run.exit_code, "steps": marks_of(again.facts)}
        outputs = map(describe_change, changes_between(self._expected, outcome, OUTPUTS)[:2])
        parts = [f"exit {run.exit_code}", run.error, *(text[0].lower() + text[1:] for text in outputs)]
        parts.append(read_only if has_failed else None)
        return Trial(str(log), printable(", ".join(filter(None, parts))), outcome, failures, sorted(loaded))

    def trial_of(self, mix: Mix, *, again: bool = False) -> Trial:
        """Return what a mix does."""
        code = mix.code
        if code is None:
            code = self.mixer.bad_code if names_of(mix.applied, Part.CODE) else self.mixer.good_code
        others = sorted((item.part.name, str(item)) for item in mix.applied if item.part is not Part.CODE)
        key = hashlib.sha256(json.dumps([others, sorted(code.items())]).encode()).hexdigest()
        if key in self._done and not again:
            return self._done[key]
        self.count += 1
        title = f"Trial {self.count}"
        if self._earlier.get(key):
            trial = self._earlier[key].pop(0)
            title += ", kept from before"
        else:
            trial = self._run(mix, code)
            # An install may have failed for want of the network.
            if trial.outcome:
                with open(self._journal, "a") as journal:
                    journal.write(json.dumps([key, trial]) + "\n")
        self.used.update(trial.packages)
        verdict, reason = self._verdict_on(trial)
        remark = f" ({reason[:200]})" if reason else ""
        log_progress(f"{title}: {mix.label}: {verdict.value}{remark}")
        self._done.setdefault(key, trial)
        return trial

    def judge(self, mix: Mix, *, again: bool = False) -> Verdict:
        """As `trial_of`, but return the verdict."""
        return self._verdict_on(self.trial_of(mix, again=again))[0]

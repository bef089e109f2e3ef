"""Running mixes, keeping what each did, and saying whether that is good or bad."""

import enum
import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._compare.compare import compare
from .._compare.rule import Rule
from .._storage.run import Run
from .._system import process
from .._system.errors import NshenvError, Progress
from .._system.files import MIB
from .._system.text import listing, printable
from .._system.time_limit import deadline_in
from .._workspace.command import Command
from .._workspace.layout import watched
from .._workspace.plan import Plan
from .._workspace.rerun import (
    describe_change,
    facts_at_original_paths,
    output_options,
    ran_under_other_python,
)
from .._workspace.trees import Tree
from .differences import LABELS, Difference, Part, names_of
from .task import JOURNAL, Mixer, Task

_CANNOT_TELL = 125
_TIME_TO_IMPORT = 600
# A test runner catches these and only prints them. The path at the end differs from one scratch folder to the next.
_IMPORT_ERROR = re.compile(rb"\b(?:ImportError|ModuleNotFoundError): [^(\r\n]*")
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


@dataclass(frozen=True)
class Trial:
    """What one mix did."""

    log: str
    obstacle: str | None = None
    """Why it could not be run, if it could not."""
    exit_code: int | None = None
    exceptions: list[str] = field(default_factory=list)
    error: str | None = None
    other_outputs: list[str] = field(default_factory=list)
    """How its outputs differ from the good run's."""
    import_failures: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)
    """Those of the differing packages that it loaded."""
    digests: list[str] = field(default_factory=list)
    """Those of its outputs."""

    @property
    def ending(self) -> tuple[int | None, list[str]]:
        return self.exit_code, self.exceptions

    def __str__(self) -> str:
        outputs = [f"{text[0].lower()}{text[1:]}" for text in self.other_outputs[:2]]
        parts = filter(None, [f"exit {self.exit_code}", self.error, *outputs])
        return printable(self.obstacle or ", ".join(parts))


def _recorded_ending(plan: Plan) -> tuple[int, list[str] | None]:
    """Return a run's exit code and exceptions. One that was not watched is taken to have exited with 0."""
    run = watched(plan.record)
    if run.exit_code is None:
        return 0, None
    return run.exit_code, run.uncaught_errors


def _import_errors_in(log: Path) -> list[str]:
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - MIB, 0))
        return sorted({line.decode(errors="replace").strip() for line in _IMPORT_ERROR.findall(file.read())})


class Journal:
    """The trials of a bisect, on disk, so that one which was interrupted need not run them again."""

    def __init__(self, task: Task, goes_on: bool) -> None:
        self._file = task.folder / JOURNAL
        self.logs = task.folder / "logs"
        lines = self._file.read_text().split("\n")[:-1] if goes_on and self._file.is_file() else []
        if lines[:1] != [json.dumps(task.identity)]:
            lines = [json.dumps(task.identity)]
            # Only the numbered logs of another bisect go, and nothing that the user has put beside them.
            for log in self.logs.glob("*.log"):
                if log.stem.isdigit():
                    log.unlink()
        # The journal marks the folder as a bisect's, so it comes first.
        self._file.write_text("".join(f"{line}\n" for line in lines))
        self.logs.mkdir(exist_ok=True)
        self._earlier: dict[str, list[Trial]] = {}
        for key, fields in map(json.loads, lines[1:]):
            self._earlier.setdefault(key, []).append(Trial(**fields))

    def take(self, key: str) -> Trial | None:
        """Return a trial of a mix from before the interruption, once."""
        trials = self._earlier.get(key)
        return trials.pop(0) if trials else None

    def add(self, key: str, trial: Trial) -> None:
        with open(self._file, "a") as file:
            file.write(json.dumps([key, asdict(trial)]) + "\n")


class Trials:
    """Runs each mix once, unless it is asked to run one again."""

    def __init__(self, task: Task, mixer: Mixer, journal: Journal, say: Progress) -> None:
        self._task = task
        self._mixer = mixer
        self._journal = journal
        self._say = say
        self._done: dict[str, Trial] = {}
        self._packages = set(names_of(task.differences, Part.PACKAGE))
        self.count = 0
        self.used = {name for plan in (task.good, task.bad) for name in watched(plan.record).packages or ()}
        """The packages that a run or a trial has loaded."""
        self.of_good: Trial | None = None
        self.of_bad: Trial | None = None
        """How the bad run fails here. A mix that fails in another way cannot be judged."""

    def _is_good(self, trial: Trial) -> bool:
        if self._task.test:
            return trial.exit_code == 0
        exit_code, exceptions = _recorded_ending(self._task.good)
        if trial.exit_code != exit_code or exceptions not in (None, trial.exceptions):
            return False
        # If the bad run ended in another way, then that is what is wrong, and outputs are beside the point.
        return not trial.other_outputs or (exit_code, exceptions) != _recorded_ending(self._task.bad)

    def verdict_on(self, trial: Trial) -> tuple[Verdict, str]:
        """Return what a trial shows, and why."""
        if trial.obstacle or (self._task.test and trial.exit_code == _CANNOT_TELL):
            return Verdict.UNKNOWN, str(trial)
        if self._is_good(trial):
            return Verdict.GOOD, ""
        if self.of_good is None or self.of_bad is None:
            return Verdict.BAD, str(trial)
        usual = {*self.of_good.import_failures, *self.of_bad.import_failures}
        new_failures = [failure for failure in trial.import_failures if failure not in usual]
        if new_failures:
            return Verdict.UNKNOWN, listing(new_failures, 2)
        if trial.ending != self.of_bad.ending:
            return Verdict.UNKNOWN, f"it fails in another way: {trial}"
        return Verdict.BAD, str(trial)

    def _import_failures(self, command: Command) -> list[str]:
        good = self._task.good
        argv = [good.layout.python, "-I", "-c", _TRY_IMPORTS, *sorted(self._packages & self.used)]
        try:
            finished = process.run(
                argv, deadline_in(_TIME_TO_IMPORT), env=good.variables_for(command), cwd=good.dest
            )
            printed = finished.output().decode(errors="replace")
        except NshenvError:
            return ["its packages crash as they are imported"]
        names = printed.rpartition("\nnshenv-failed")[2].partition("\n")[0].split()
        return [f"{name} does not import" for name in names]

    def _other_outputs(self, again: Run) -> list[str]:
        good = self._task.good
        if self._task.test:
            return []
        diff = compare([good.run.facts, facts_at_original_paths(good, again)], Rule(("run.outputs",)), LABELS)
        return [describe_change(change, again) for change in diff.significant]

    def _run(self, applied: Collection[Difference], code: Tree, label: str) -> Trial:
        good = self._task.good
        log = self._journal.logs / f"{self.count:02}.log"
        obstacle = self._mixer.sync(applied, code)
        with open(log, "wb", buffering=0) as file:
            file.write(f"# {label}\n{obstacle or ''}".encode())
            if obstacle:
                return Trial(str(log), obstacle)
            command = self._mixer.prepare_command(applied)
            _, again = self._mixer.workspace.run(
                command, [] if self._task.test else output_options(good), file
            )
        if again is None or again.record.run is None:
            return Trial(str(log), "it could not be started")
        if python := ran_under_other_python(again, good.dest):
            advice = "write plain `python`, and activate no virtualenv"
            return Trial(str(log), f"it ran under {python}, and not the scratch Python; {advice}")
        run = again.record.run
        loaded = self._packages
        if run.packages is not None and not run.unseen:
            loaded = loaded.intersection(run.packages)
        self.used.update(loaded)
        failures = _import_errors_in(log)
        if self._packages & self.used and (run.exit_code or self.of_good is None):
            failures += self._import_failures(command)
        return Trial(
            str(log),
            exit_code=run.exit_code,
            exceptions=run.uncaught_errors or [],
            error=run.error,
            other_outputs=self._other_outputs(again),
            import_failures=failures,
            packages=sorted(loaded),
            digests=list((run.outputs or {}).values()),
        )

    def trial_of(
        self, applied: Collection[Difference], label: str, code: Tree | None = None, *, again: bool = False
    ) -> Trial:
        """Return what the good run does with these differences applied, and with this code if any is given."""
        if code is None:
            code = self._mixer.bad_code if names_of(applied, Part.CODE) else self._mixer.good_code
        others = sorted((item.part.name, str(item)) for item in applied if item.part is not Part.CODE)
        key = hashlib.sha256(json.dumps([others, sorted(code.items())]).encode()).hexdigest()
        if key in self._done and not again:
            return self._done[key]
        self.count += 1
        title = f"Trial {self.count}"
        trial = self._journal.take(key)
        if trial:
            title += ", kept from before"
        else:
            trial = self._run(applied, code, label)
            # An install may have failed for want of the network.
            if not trial.obstacle:
                self._journal.add(key, trial)
        self.used.update(trial.packages)
        verdict, reason = self.verdict_on(trial)
        remark = f" ({reason[:200]})" if reason else ""
        self._say(f"{title}: {label}: {verdict.value}{remark}")
        self._done.setdefault(key, trial)
        return trial

    def judge(
        self, applied: Collection[Difference], label: str, code: Tree | None = None, *, again: bool = False
    ) -> Verdict:
        """As `trial_of`, but return the verdict."""
        return self.verdict_on(self.trial_of(applied, label, code, again=again))[0]

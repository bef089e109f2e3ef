"""Running mixes, keeping what each did, and judging that."""

import hashlib
import json
import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .._compare.run_fields import run_field
from .._system import process
from .._system.errors import NshenvError, Progress
from .._system.files import MIB
from .._system.text import listing, printable
from .._system.time_limit import deadline_in
from .._workspace.launch import output_places
from .._workspace.repetition import output_differences
from . import import_check
from .differences import Difference, Sort
from .search import Verdict
from .task import JOURNAL, Task
from .trees import Tree
from .workshop import Workshop

_CANNOT_TELL = 125
_TIME_TO_IMPORT = 600
# A test runner catches these and only prints them. The path at the end differs from one scratch folder to the next.
_IMPORT_ERROR = re.compile(rb"\b(?:ImportError|ModuleNotFoundError): [^(\r\n]*")


@dataclass(frozen=True)
class Observation:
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
        return printable(
            self.obstacle or ", ".join(filter(None, [f"exit {self.exit_code}", self.error, *outputs]))
        )


def _recorded_ending(task: Task, index: int) -> tuple[int | None, list[str] | None]:
    """Return a run's exit code and exceptions. One that was not watched is taken to have exited with 0."""
    run = task.origins[index].record.run
    return (0, None) if run is None or run.exit_code is None else (run.exit_code, run.uncaught_errors)


def _import_errors_in(log: Path) -> list[str]:
    with open(log, "rb") as file:
        file.seek(max(log.stat().st_size - MIB, 0))
        return sorted({line.decode(errors="replace").strip() for line in _IMPORT_ERROR.findall(file.read())})


class Journal:
    """The observations of a bisect, on disk, so that one which was interrupted need not make them again."""

    def __init__(self, task: Task, goes_on: bool) -> None:
        self._file, self.logs = task.folder / JOURNAL, task.folder / "logs"
        lines = self._file.read_text().split("\n")[:-1] if goes_on and self._file.is_file() else []
        if lines[:1] != [json.dumps(task.identity)]:
            lines = [json.dumps(task.identity)]
            self._remove_earlier_logs()
        # The journal marks the folder as a bisect's, so it comes first.
        self._file.write_text("".join(f"{line}\n" for line in lines))
        self.logs.mkdir(exist_ok=True)
        self._earlier = [(key, Observation(**fields)) for key, fields in map(json.loads, lines[1:])]

    def _remove_earlier_logs(self) -> None:
        """Remove the numbered logs of another bisect, and nothing that the user has put beside them."""
        for log in self.logs.glob("*.log"):
            if log.stem.isdigit():
                log.unlink()

    def take(self, key: str) -> Observation | None:
        """Return an observation of a mix from before the interruption, once."""
        index = next((index for index, item in enumerate(self._earlier) if item[0] == key), None)
        return None if index is None else self._earlier.pop(index)[1]

    def add(self, key: str, observation: Observation) -> None:
        with open(self._file, "a") as file:
            file.write(json.dumps([key, asdict(observation)]) + "\n")


class Trials:
    """Runs each mix once, unless it is asked to run one again."""

    def __init__(self, task: Task, workshop: Workshop, journal: Journal, on_progress: Progress) -> None:
        self._task, self._workshop, self._journal, self._say = task, workshop, journal, on_progress
        self._seen: dict[str, Observation] = {}
        self._packages = {item.name for item in task.differences if item.sort is Sort.PACKAGE}
        self.count = 0
        self.used = {
            name for plan in (task.good, task.bad) for name in run_field(plan.record, "packages") or ()
        }
        """The packages that a run or a trial has loaded."""
        self.of_good: Observation | None = None
        self.of_bad: Observation | None = None
        """How the bad run fails here. A mix that fails in another way cannot be judged."""

    def _is_good(self, seen: Observation) -> bool:
        if self._task.test:
            return seen.exit_code == 0
        exit_code, exceptions = _recorded_ending(self._task, 0)
        # If the bad run ended in another way, then that is the fault, and other outputs are beside the point.
        has_fault_in_outputs = (exit_code, exceptions) == _recorded_ending(self._task, 1)
        ends_alike = seen.exit_code == exit_code and exceptions in (None, seen.exceptions)
        return ends_alike and not (has_fault_in_outputs and seen.other_outputs)

    def verdict_on(self, seen: Observation) -> tuple[Verdict, str]:
        """Return what an observation shows, and why."""
        if seen.obstacle or (self._task.test and seen.exit_code == _CANNOT_TELL):
            return Verdict.UNKNOWN, str(seen)
        if self._is_good(seen):
            return Verdict.GOOD, ""
        if self.of_good is None or self.of_bad is None:
            return Verdict.BAD, str(seen)
        usual = {*self.of_good.import_failures, *self.of_bad.import_failures}
        new_failures = [failure for failure in seen.import_failures if failure not in usual]
        if new_failures:
            return Verdict.UNKNOWN, listing(new_failures, 2)
        if seen.ending != self.of_bad.ending:
            return Verdict.UNKNOWN, f"it fails in another way: {seen}"
        return Verdict.BAD, str(seen)

    def _unimportable(self, variables: dict[str, str]) -> list[str]:
        names = sorted(self._packages & self.used)
        command = [self._task.good.layout.python, "-I", import_check.__file__, *names]
        try:
            finished = process.run(
                command, deadline_in(_TIME_TO_IMPORT), env=variables, cwd=self._task.good.dest
            )
            lines = finished.output().decode(errors="replace").splitlines()
        except NshenvError:
            return ["its packages crash as they are imported"]
        return [
            f"{line.removeprefix(import_check.TAG)} does not import"
            for line in lines
            if line.startswith(import_check.TAG)
        ]

    def _run(self, applied: Collection[Difference], code: Tree, label: str) -> Observation:
        log, good = self._journal.logs / f"{self.count:02}.log", self._task.good
        obstacle = self._workshop.set_up(applied, code)
        with open(log, "wb", buffering=0) as file:
            file.write(f"# {label}\n{obstacle or ''}".encode())
            record, variables = (None, {}) if obstacle else self._workshop.run(applied, file)
        if record is None:
            return Observation(str(log), obstacle or "it could not be started")
        run, recorded = record.run, good.record.run
        if (
            record.python_executable
            and run.packages is not None
            and not record.python_executable.is_relative_to(good.dest)
        ):
            return Observation(
                str(log),
                f"it ran under {record.python_executable}, and not the scratch Python; "
                "write plain `python`, and activate no virtualenv",
            )
        loaded = sorted(
            self._packages if run.packages is None or run.unseen else self._packages & {*run.packages}
        )
        self.used.update(loaded)
        places = output_places(good, good.layout.python)
        outputs = (
            [] if self._task.test or recorded is None else list(output_differences(recorded, record, places))
        )
        failures = _import_errors_in(log)
        if self._packages & self.used and (run.exit_code or self.of_good is None):
            failures += self._unimportable(variables)
        digests = list((run.outputs or {}).values())
        return Observation(
            str(log),
            None,
            run.exit_code,
            run.uncaught_errors or [],
            run.error,
            outputs,
            failures,
            loaded,
            digests,
        )

    def observe(
        self, applied: Collection[Difference], label: str, code: Tree | None = None, *, again: bool = False
    ) -> Observation:
        """Return what the good run does with these differences applied, and with this code if any is given."""
        if code is None:
            has_bad_code = any(item.sort is Sort.CODE for item in applied)
            code = self._workshop.bad_code if has_bad_code else self._workshop.good_code
        others = sorted((item.sort.name, str(item)) for item in applied if item.sort is not Sort.CODE)
        key = hashlib.sha256(json.dumps([others, sorted(code.items())]).encode()).hexdigest()
        if key in self._seen and not again:
            return self._seen[key]
        self.count += 1
        earlier = self._journal.take(key)
        seen = earlier or self._run(applied, code, label)
        self.used.update(seen.packages)
        # An install may have failed for want of the network.
        if earlier is None and not seen.obstacle:
            self._journal.add(key, seen)
        verdict, reason = self.verdict_on(seen)
        remark = f" ({reason[:200]})" if reason else ""
        self._say(
            f"Trial {self.count}{', kept from before' if earlier else ''}: {label}: {verdict.value}{remark}"
        )
        self._seen.setdefault(key, seen)
        return seen

    def judge(
        self, applied: Collection[Difference], label: str, code: Tree | None = None, *, again: bool = False
    ) -> Verdict:
        """As `observe`, but return the verdict."""
        return self.verdict_on(self.observe(applied, label, code, again=again))[0]

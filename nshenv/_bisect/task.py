"""What a bisect will do: the differences between two runs that can be applied to a workspace, one at a time."""

import enum
import hashlib
import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .._compare.change import Change
from .._compare.compare import compare
from .._compare.rule import Rule
from .._model.arguments import OUTPUT, RUN_FOLDER
from .._model.markers import Kind
from .._regex import regex
from .._secrets.redaction import MASK
from .._storage.facts import Facts
from .._storage.requirements import OWN_NAME, requirement_of
from .._storage.run import Run
from .._system import environ, unfinished
from .._system.arguments import grouped, split_option, values_of
from .._system.errors import NshenvError
from .._system.files import PathLike, read_start, require_empty_folder
from .._system.text import listing, printable
from .._watch.arguments import CONTEXT_VARIABLE
from .._workspace.installers import Install
from .._workspace.layout import VARIABLE_NAME, Command
from .._workspace.originals import require_guard_holds
from .._workspace.plan import Plan, names_code
from .._workspace.workspace import Workspace

COMMIT = "git.commit_hash"
EDITS = "git.changes_sha256"
LABELS = ["good", "bad"]
JOURNAL = "trials.jsonl"
SCRATCH = "scratch-"
"""Starts the name of the folder that holds the workspaces. A process id ends it."""

_JOURNAL_START = regex(rb'"[0-9a-f]{64}"\n')
"""A journal's first line is its task's identity."""

_ArgumentKey = tuple[str, int]
"""A flag, and how often it came before."""

# What a run saw of itself follows from its code, packages and arguments.
_EFFECTS = (
    "run.", "params.", "seed", "torch.", "config.", "model.", "datamodule.", "environment_variables.",
    "loaded_sources.",
)  # fmt: skip


class Part(enum.Enum):
    CODE = enum.auto()
    VARIABLE = enum.auto()
    ARGUMENT = enum.auto()
    PACKAGE = enum.auto()


@dataclass(frozen=True)
class Difference:
    """One thing that can be as in the good run or as in the bad one."""

    part: Part
    name: str
    change: Change = field(compare=False)
    repeat: int = 0
    """For an argument, how often its flag came before."""

    def __str__(self) -> str:
        # A position counts from the program in a record, and from the interpreter here.
        name = self.change.path.removeprefix("run.arguments.") if self.name.startswith("#") else self.name
        return printable(name + "'" * self.repeat)


def names_of(differences: Collection[Difference], part: Part) -> list[str]:
    return [item.name for item in differences if item.part is part]


def install_in(plan: Plan, name: str) -> Install | None:
    """Return how a trial installs a run's copy of a package; None if it has none, or that cannot be switched."""
    assert plan.packages is not None
    install = plan.packages.installs.get(name)
    if install is None or name == OWN_NAME:
        return None
    if not install.is_project:
        return install
    # A project in another repository is had from its commit.
    git = install.recorded.git
    if git is None or git.changes_sha256 or Path(install.line).is_relative_to(plan.code):
        return None
    item = requirement_of(name, plan.run.document["python_packages"][name])
    return plan.packages.install_of(item) if item.line else None


def _packages(good: Plan, bad: Plan, changes: list[Change]) -> Iterator[Difference]:
    first_changes: dict[str, Change] = {}
    for change in changes:
        if change.path.startswith("python_packages."):
            first_changes.setdefault(change.path.split(".")[1], change)
    for name, change in first_changes.items():
        owners = [plan for plan in (good, bad) if name in (plan.record.python_packages or ())]
        installs = [install_in(plan, name) for plan in owners]
        if None not in installs and installs[:1] != installs[1:]:
            yield Difference(Part.PACKAGE, name, change)


def _variables_of(plan: Plan) -> dict[str, str]:
    """Return the variables to set for a run: those of `rerun`, and the other recorded ones that name no place."""
    variables = {}
    for name, value in (plan.record.environment_variables or {}).items():
        if VARIABLE_NAME.fullmatch(name) and not (CONTEXT_VARIABLE.fullmatch(name) or os.path.isabs(value)):
            variables[name] = value
    variables |= plan.variables()
    return {name: value for name, value in variables.items() if MASK not in value}


def _variables(good: Plan, bad: Plan) -> Iterator[Difference]:
    """Yield the variables that differ, as the trials would have them. Any may be the cause, whatever its kind."""
    section = "environment_variables"
    facts = [Facts({**plan.run.document, section: _variables_of(plan)}) for plan in (good, bad)]
    rule = Rule((section,), include=(section,))
    for change in sorted(compare(facts, rule, LABELS).significant, key=lambda change: change.path):
        name = change.path.removeprefix(f"{section}.")
        values = [(plan.watched.variables or {}).get(name) for plan in (good, bad)]
        if OUTPUT in values:
            continue
        if values != [None, None]:
            change = Change(f"run.variables.{name}", Kind.PARAMS, values)
        else:
            values = [(plan.record.environment_variables or {}).get(name) for plan in (good, bad)]
            change = replace(change, values=values)
        yield Difference(Part.VARIABLE, name, change)


def _by_key(command: Command) -> dict[_ArgumentKey, list[str]]:
    """Return a command's arguments by flag. Those of the interpreter or launcher are among them."""
    seen = Counter[str]()
    groups = {("#0", 0): command.argv[:1]}
    for flag, arguments in grouped(command.argv[1:]):
        groups[flag, seen[flag]] = arguments
        seen[flag] += 1
    return groups


def _recorded_name(flag: str, command: Command, plan: Plan) -> str:
    """Return what a record calls an argument of a command. It numbers only the program's own arguments."""
    if not flag.startswith("#"):
        return flag
    position = int(flag[1:])
    if command.argv[0] == plan.python:
        position -= 1
    if position <= 0:
        return "program"
    of_script = f"{os.path.basename(command.argv[0])} #{position}"
    return of_script if of_script in (plan.watched.arguments or ()) else f"#{position}"


def _facts_of_arguments(plan: Plan, command: Command, keys: list[_ArgumentKey]) -> Facts:
    """Return a run's facts with the arguments that a trial would have, each under its index in `keys`."""
    recorded = plan.watched.arguments or {}
    arguments: dict[str, Any] = {}
    for (flag, repeat), group in _by_key(command).items():
        values = values_of(flag, [text.replace(f"{plan.code}/", "") for text in group])
        value: Any = values[0] if len(values) == 1 else values
        # Only the watch could tell that an argument names the run's output.
        as_recorded = recorded.get(_recorded_name(flag, command, plan))
        if as_recorded == OUTPUT or str(as_recorded).startswith(RUN_FOLDER):
            value = as_recorded
        arguments[str(keys.index((flag, repeat)))] = value
    return Facts({**plan.run.document, "run": {"exit_code": 0, "arguments": arguments}, "not_recorded": []})


def _arguments(good: Plan, bad: Plan) -> Iterator[Difference]:
    first = good.command()
    second = bad.command()
    if first is None or second is None:
        return
    if first.cwd != second.cwd:
        # Relative paths mean something else in each, so the commands are not mixed.
        texts = [command.as_text().replace(f"{good.dest}/", "") for command in (first, second)]
        yield Difference(Part.ARGUMENT, "the command", Change("run.command", Kind.PARAMS, texts))
        return
    keys = list(_by_key(first) | _by_key(second))
    facts = [_facts_of_arguments(good, first, keys), _facts_of_arguments(bad, second, keys)]
    for change in compare(facts, Rule(("run.arguments",)), LABELS).significant:
        if OUTPUT not in change.values:
            flag, repeat = keys[int(change.path.rpartition(".")[2])]
            path = f"run.arguments.{_recorded_name(flag, first, good)}"
            yield Difference(Part.ARGUMENT, flag, replace(change, path=path), repeat)


def _is_of_code(change: Change) -> bool:
    is_source = change.path.startswith(("run.sources.", "loaded_sources.")) and None not in change.values
    return is_source or change.path in (COMMIT, EDITS)


def _differences_between(good: Plan, bad: Plan) -> tuple[list[Difference], list[str]]:
    """Return the differences that can be applied, and the paths of those that cannot and may matter."""
    # A test may use what neither run did.
    rule = Rule(ignore=("results",), include=("unused",))
    changes = compare([good.run.facts, bad.run.facts], rule, LABELS).significant
    of_code = list(filter(_is_of_code, changes)) if good.has_code else []
    found = [Difference(Part.CODE, "the code", of_code[0])] if of_code else []
    found += [*_variables(good, bad), *_arguments(good, bad), *_packages(good, bad, changes)]
    switched = names_of(found, Part.PACKAGE)
    installs = good.packages.installs if good.packages else {}

    def is_covered(change: Change) -> bool:
        if change.path.startswith("python_packages."):
            name = change.path.split(".")[1]
            is_of_checkout = name in installs and Path(installs[name].line).is_relative_to(good.code)
            return name in switched or (bool(of_code) and is_of_checkout)
        if change.path.startswith("inputs.") and None in change.values:
            return bool(found)  # Both runs' inputs are put in place, and the mix decides which is read.
        if change.path.startswith(("run.edited_files.", "run.libraries.")):
            return False
        # With nothing to apply, what a run saw of itself is all that there is to go by.
        return change in of_code or (bool(found) and change.path.startswith(_EFFECTS))

    return found, [change.path for change in changes if not is_covered(change)]


def files_named_by(test: Sequence[str]) -> Iterator[Path]:
    """Yield each file here that an argument of a test names, or a word of one that is a shell line."""
    for argument in test:
        for word in dict.fromkeys([argument, split_option(argument)[1], *argument.split()]):
            if os.path.isfile(word) and not os.path.islink(word):
                yield Path(os.path.abspath(word))


def _is_made_by_bisect(folder: Path) -> bool:
    """Return whether a folder is an earlier bisect's. Names prove nothing: a user may have a `trials.jsonl` too."""
    if folder.is_dir() and os.listdir(folder) == [unfinished.MARKER]:
        return True  # It was killed before it wrote its journal.
    journal = folder / JOURNAL
    return journal.is_file() and _JOURNAL_START.match(read_start(journal) or b"") is not None


class Task:
    """All that a bisect needs to know, given its arguments. Making it checks both records and changes nothing."""

    def __init__(
        self,
        runs: list[Run],
        test: list[str],
        folder: PathLike | None,
        repo: PathLike | None,
        python: PathLike | None,
        installer: str | None,
    ) -> None:
        self.repo = repo
        self.test = test
        """Empty if the recorded command is the test."""
        self.has_code = all(map(names_code, runs))
        """Without code, as for two lists of packages, the test runs in the working directory."""
        if not self.has_code and not test:
            raise NshenvError("a record without code has no command to run again; give a test after --")
        files = [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in files_named_by(test)]
        parts = [[run.document for run in runs], test, test and os.getcwd(), files, repo, python, installer]
        self.identity = hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()
        """Equal for two calls if the trials of one hold for the other."""
        folder = folder or Path(environ.cache_home(), "nshenv", f"bisect-{self.identity[:12]}")
        self.folder = Path(os.path.realpath(folder))
        if not _is_made_by_bisect(self.folder):
            require_empty_folder(self.folder)
        dest = self.folder / f"{SCRATCH}{os.getpid()}" / "trial"
        if not python and not runs[0].record.python_version:
            python = sys.executable
        self.good = Workspace(runs[0], dest, repo, python, installer, has_code=self.has_code)
        # The good run's Python serves both, so the bad run's need not be here.
        python = (self.good.packages and self.good.packages.python) or sys.executable
        self.bad = Workspace(runs[1], dest, repo, python, installer, has_code=self.has_code)
        """It has the same destination, and is never synced as a whole."""
        self.differences, self.unapplied = _differences_between(self.good, self.bad)
        if self.differences and self.has_code:
            self._require_results_safe(self.good)
            self._require_results_safe(self.bad)

    def _require_results_safe(self, plan: Plan) -> None:
        if not self.test:
            plan.runnable_command()
        require_guard_holds(plan)

    def steps(self) -> list[str]:
        """Return what will be done, for the user to approve."""
        steps = [f"Switch between the two runs in: {listing(map(str, self.differences), 10)}"]
        switched = [install_in(self.bad, name) for name in names_of(self.differences, Part.PACKAGE)]
        sources = [f"Install {install.line}" for install in switched if install and "://" in install.line]
        if self.bad.packages:
            sources += (step for step in self.bad.packages.index_steps() if step not in self.good.steps())
        steps += (f"{step}, for the bad run" for step in sources)
        if self.test:
            texts = [shlex.join(self.test)]
        else:
            texts = [plan.runnable_command().as_text() for plan in (self.good, self.bad)]
        steps.append(f"For each mix, run {texts[0]}")
        if texts[-1] != texts[0]:
            steps.append(f"Or, with the bad run's settings, {texts[-1]}")
        return list(map(printable, steps))

    def mixed_command(self, applied: Collection[Difference]) -> Command | None:
        """Return the good run's command with these of the bad run's arguments; None if it has no command."""
        first = self.good.command()
        second = self.bad.command()
        keys = {(item.name, item.repeat) for item in applied if item.part is Part.ARGUMENT}
        if first is None or second is None or not keys:
            return first
        if first.cwd != second.cwd:
            return second
        ours = _by_key(first)
        theirs = _by_key(second)
        order = list(ours)
        place = 0
        for key in theirs:
            # What only the bad run has comes after what it followed there.
            if key not in order:
                order.insert(place, key)
            place = order.index(key) + 1
        argv: list[str] = []
        for key in order:
            argv += (theirs if key in keys else ours).get(key, ())
        return replace(first, argv=argv)

    def with_mixed_variables(self, command: Command, applied: Collection[Difference]) -> Command:
        """Return a command that has the good run's variables, with these of the bad run's."""
        ours = _variables_of(self.good)
        theirs = _variables_of(self.bad)
        names = names_of(applied, Part.VARIABLE)
        variables = {name: value for name, value in ours.items() if name not in names}
        variables |= {name: value for name, value in theirs.items() if name in names}
        unset = tuple(name for name in ours | theirs if name not in variables)
        return replace(command, variables=variables, unset=unset)

"""Turning the differences between two runs into ones that can be applied to a workspace, one at a time."""

import enum
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .._compare.change import Change
from .._compare.compare import compare
from .._compare.rule import Rule
from .._model.arguments import OUTPUT, RUN_FOLDER
from .._model.markers import Kind
from .._secrets.redaction import MASK
from .._storage.facts import Facts
from .._system.arguments import grouped, values_of
from .._system.text import printable
from .._watch.arguments import CONTEXT_VARIABLE
from .._workspace.command import VARIABLE_NAME, Command
from .._workspace.layout import watched
from .._workspace.package_plan import Install
from .._workspace.plan import Plan

COMMIT = "git.commit_hash"
EDITS = "git.changes_sha256"
LABELS = ["good", "bad"]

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
    """Return how a run's copy of a package is installed; None if it has none, or that cannot be installed."""
    assert plan.packages is not None
    return plan.packages.install_of(name) if name in plan.packages.recorded else None


def _packages(good: Plan, bad: Plan, changes: list[Change]) -> Iterator[Difference]:
    first_changes: dict[str, Change] = {}
    for change in changes:
        if change.path.startswith("python_packages.") and change.is_significant:
            first_changes.setdefault(change.path.split(".")[1], change)
    for name, change in first_changes.items():
        owners = [plan for plan in (good, bad) if name in (plan.record.python_packages or ())]
        installs = [install_in(plan, name) for plan in owners]
        if None not in installs and installs[:1] != installs[1:]:
            yield Difference(Part.PACKAGE, name, change)


def variables_of(plan: Plan) -> dict[str, str]:
    """Return the variables to set for a run: those of `rerun`, and the other recorded ones that name no place."""
    variables = {}
    for name, value in (plan.record.environment_variables or {}).items():
        if (
            VARIABLE_NAME.fullmatch(name)
            and not CONTEXT_VARIABLE.fullmatch(name)
            and not os.path.isabs(value)
        ):
            variables[name] = value
    variables |= plan.paths.variables(plan.record.cwd or plan.layout.root)
    return {name: value for name, value in variables.items() if MASK not in value}


def _variables(good: Plan, bad: Plan) -> Iterator[Difference]:
    """Yield the variables that differ, as the trials would have them. Any may be the cause, whatever its kind."""
    facts = [
        Facts({**plan.run.document, "environment_variables": variables_of(plan)}) for plan in (good, bad)
    ]
    rule = Rule(("environment_variables",), include=("environment_variables",))
    asked_for = [watched(plan.record).variables or {} for plan in (good, bad)]
    for change in sorted(compare(facts, rule, LABELS).significant, key=lambda change: change.path):
        name = change.path.removeprefix("environment_variables.")
        values = [table.get(name) for table in asked_for]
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
    if command.argv[0] == plan.layout.python:
        position -= 1
    if position <= 0:
        return "program"
    of_script = f"{os.path.basename(command.argv[0])} #{position}"
    return of_script if of_script in (watched(plan.record).arguments or ()) else f"#{position}"


def _facts_of_arguments(plan: Plan, command: Command, keys: list[_ArgumentKey]) -> Facts:
    """Return a run's facts with the arguments that a trial would have, each under its index in `keys`."""
    recorded = watched(plan.record).arguments or {}
    arguments: dict[str, Any] = {}
    for (flag, repeat), group in _by_key(command).items():
        values = values_of(flag, [text.replace(f"{plan.layout.code}/", "") for text in group])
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


def mixed_command(good: Plan, bad: Plan, applied: Collection[Difference]) -> Command | None:
    """Return the good run's command with these of the bad run's arguments; None if it has no command."""
    first = good.command()
    second = bad.command()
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


def with_mixed_variables(command: Command, good: Plan, bad: Plan, applied: Collection[Difference]) -> Command:
    """Return a command that has the good run's variables, with these of the bad run's."""
    ours = variables_of(good)
    theirs = variables_of(bad)
    names = names_of(applied, Part.VARIABLE)
    variables = {name: value for name, value in ours.items() if name not in names}
    variables |= {name: value for name, value in theirs.items() if name in names}
    unset = tuple(name for name in ours | theirs if name not in variables)
    return replace(command, variables=variables, unset=unset)


def _is_of_code(change: Change) -> bool:
    is_source = change.path.startswith(("run.sources.", "loaded_sources.")) and None not in change.values
    return is_source or change.path in (COMMIT, EDITS)


def differences_between(good: Plan, bad: Plan) -> tuple[list[Difference], list[str]]:
    """Return the differences that can be applied, and the paths of those that cannot and may matter."""
    # A test may use what neither run did.
    rule = Rule(ignore=("results",), include=("unused",))
    changes = compare([good.run.facts, bad.run.facts], rule, LABELS).significant
    of_code = list(filter(_is_of_code, changes)) if good.has_code else []
    found = [Difference(Part.CODE, "the code", of_code[0])] if of_code else []
    found += [*_variables(good, bad), *_arguments(good, bad), *_packages(good, bad, changes)]
    switched = names_of(found, Part.PACKAGE)
    projects = good.packages.projects if good.packages else {}

    def is_covered(change: Change) -> bool:
        if change.path.startswith("python_packages."):
            name = change.path.split(".")[1]
            is_of_checkout = name in projects and projects[name].folder.is_relative_to(good.layout.code)
            return name in switched or (bool(of_code) and is_of_checkout)
        if change.path.startswith("inputs.") and None in change.values:
            return bool(found)  # Both runs' inputs are put in place, and the mix decides which is read.
        if change.path.startswith(("run.edited_files.", "run.libraries.")):
            return False
        # With nothing to apply, what a run saw of itself is all that there is to go by.
        return change in of_code or (bool(found) and change.path.startswith(_EFFECTS))

    return found, [change.path for change in changes if not is_covered(change)]

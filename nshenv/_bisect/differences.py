"""The differences between two runs that can be applied to a restore, and those that cannot."""

import enum
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._compare.causes import COMMIT, EDITS
from .._compare.change import Change
from .._compare.diff import compare
from .._compare.run_fields import run_field
from .._model.flags import grouped, values_of
from .._model.knowledge import is_unknown
from .._model.markers import Kind
from .._model.paths import dotted
from .._probes.variables import VARIABLE_KINDS
from .._secrets.redaction import MASK
from .._storage.requirements import Requirement, requirement_of
from .._system.text import printable
from .._watch.arguments import CONTEXT_VARIABLE, RUN_FOLDER
from .._workspace.command import OUTPUT, VARIABLE_NAME, Command, Mover
from .._workspace.plan import Plan

ArgumentKey = tuple[str, int]
"""A flag, and how often it came before."""

# What a run saw of itself follows from its code, packages and arguments.
_EFFECTS = ("run.", "params.", "seed", "torch.", "config.", "model.", "datamodule.", "environment_variables.")


class Sort(enum.Enum):
    CODE = enum.auto()
    VARIABLE = enum.auto()
    ARGUMENT = enum.auto()
    PACKAGE = enum.auto()


@dataclass(frozen=True)
class Difference:
    """One thing that can be as in the good run or as in the bad one."""

    sort: Sort
    name: str
    change: Change = field(compare=False)
    repeat: int = 0
    """For an argument, how often its flag came before."""

    def __str__(self) -> str:
        # A position counts from the program in a record, and from the interpreter here.
        name = self.change.path.removeprefix("run.arguments.") if self.name.startswith("#") else self.name
        return printable(name + "'" * self.repeat)


def requirement_in(plan: Plan, name: str) -> Requirement | None:
    """Return how a run's copy of a package is installed into the restore; None if it cannot be."""
    assert plan.packages is not None
    packages, package = plan.packages, (plan.record.python_packages or {})[name]
    if name in packages.packed_wheels:
        return Requirement(name, str(plan.dest.parent / "wheels" / packages.packed_wheels[name]))
    is_other_checkout = name in packages.projects and packages.projects[name][0].is_relative_to(
        plan.dest / "editable"
    )
    if is_other_checkout and package.git is not None and not package.git.changes_sha256:
        requirement = requirement_of(name, package.model_dump(mode="json"))
        return requirement if requirement.line else None
    return next((item for item in packages.requirements if item.name == name), None)


def _packages(good: Plan, bad: Plan, changes: list[Change]) -> Iterator[Difference]:
    first_changes: dict[str, Change] = {}
    for change in changes:
        if change.path.startswith("python_packages.") and change.is_significant:
            first_changes.setdefault(change.path.split(".")[1], change)
    for name, change in first_changes.items():
        sides = [plan for plan in (good, bad) if name in (plan.record.python_packages or ())]
        lines = [requirement_in(plan, name) for plan in sides]
        if None not in lines and lines[:1] != lines[1:]:
            yield Difference(Sort.PACKAGE, name, change)


def variables_of(plan: Plan) -> dict[str, str]:
    """Return the variables to set for a run: those of `rerun`, and the other recorded ones that name no place."""
    record = plan.record
    others = {
        name: value
        for name, value in (record.environment_variables or {}).items()
        if VARIABLE_NAME.fullmatch(name) and not CONTEXT_VARIABLE.fullmatch(name) and not os.path.isabs(value)
    }
    moved = Mover(record, plan.layout, plan.given, plan.layout.python).variables(
        record.cwd or plan.layout.root
    )
    return {name: value for name, value in (others | moved).items() if MASK not in value}


def _variables(good: Plan, bad: Plan) -> Iterator[Difference]:
    tables = [variables_of(plan) for plan in (good, bad)]
    watched = [run_field(plan.record, "variables") or {} for plan in (good, bad)]
    for name in sorted(tables[0] | tables[1]):
        values = [table.get(name) for table in tables]
        is_known = not any(is_unknown(plan.record, "environment_variables", name) for plan in (good, bad))
        if values[0] == values[1] or not is_known or any(table.get(name) == OUTPUT for table in watched):
            continue
        if any(name in table for table in watched):
            change = Change(f"run.variables.{name}", Kind.PARAMS, [table.get(name) for table in watched])
        else:
            recorded = [(plan.record.environment_variables or {}).get(name) for plan in (good, bad)]
            kind = VARIABLE_KINDS.kinds.get(name, Kind.CONTEXT)
            change = Change(f"environment_variables.{name}", kind, recorded, is_included=True)
        yield Difference(Sort.VARIABLE, name, change)


def _by_key(command: Command) -> dict[ArgumentKey, list[str]]:
    """Return a command's arguments by flag. Those of the interpreter or launcher are among them."""
    seen, groups = Counter[str](), {("#0", 0): command.argv[:1]}
    for flag, arguments in grouped(command.argv[1:]):
        groups[flag, seen[flag]] = arguments
        seen[flag] += 1
    return groups


def _shown(flag: str, arguments: list[str] | None, code: Path) -> object:
    """Return an argument's value as a diff has it."""
    if arguments is None:
        return None
    values = values_of(flag, [argument.replace(f"{code}/", "") for argument in arguments])
    return values[0] if len(values) == 1 else values


def _recorded_name(flag: str, command: Command, python: str, recorded: Collection[str]) -> str:
    """Return what a record calls an argument of a command. It numbers only the program's own arguments."""
    if not flag.startswith("#"):
        return flag
    position = int(flag[1:]) - (command.argv[0] == python)
    if position <= 0:
        return "program"
    of_script = f"{os.path.basename(command.argv[0])} #{position}"
    return of_script if of_script in recorded else f"#{position}"


def _arguments(good: Plan, bad: Plan) -> Iterator[Difference]:
    commands = [plan.command(plan.layout.python) for plan in (good, bad)]
    if commands[0] is None or commands[1] is None:
        return
    if commands[0].cwd != commands[1].cwd:
        # Relative paths mean something else in each, so the commands are not mixed.
        texts = [command.as_text().replace(f"{good.dest}/", "") for command in filter(None, commands)]
        yield Difference(Sort.ARGUMENT, "the command", Change("run.command", Kind.PARAMS, texts))
        return
    tables = [_by_key(command) for command in filter(None, commands)]
    recorded = [run_field(plan.record, "arguments") or {} for plan in (good, bad)]
    for flag, repeat in tables[0] | tables[1]:
        values = [_shown(flag, table.get((flag, repeat)), good.layout.code) for table in tables]
        name = _recorded_name(flag, commands[0], good.layout.python, recorded[0])
        as_recorded = [table.get(name) for table in recorded]
        names_output = OUTPUT in as_recorded or (
            str(as_recorded[0]).startswith(RUN_FOLDER) and as_recorded[0] == as_recorded[1]
        )
        if values[0] != values[1] and not names_output:
            yield Difference(
                Sort.ARGUMENT, flag, Change(f"run.arguments.{name}", Kind.PARAMS, values), repeat
            )


def mixed_command(good: Plan, bad: Plan, applied: Collection[Difference]) -> Command | None:
    """Return the good run's command with these of the bad run's arguments; None if it has no command."""
    first, second = (plan.command(plan.layout.python) for plan in (good, bad))
    keys = {(item.name, item.repeat) for item in applied if item.sort is Sort.ARGUMENT}
    if first is None or second is None or not keys:
        return first
    if first.cwd != second.cwd:
        return second
    ours, theirs = _by_key(first), _by_key(second)
    order, place = list(ours), 0
    for key in theirs:
        # What only the bad run has comes after what it followed there.
        if key not in order:
            order.insert(place, key)
        place = order.index(key) + 1
    argv = [argument for key in order for argument in (theirs if key in keys else ours).get(key, ())]
    return Command(argv, first.cwd, first.variables, first.programs)


def mixed_variables(good: Plan, bad: Plan, applied: Collection[Difference]) -> dict[str, str | None]:
    """Return the good run's variables with these of the bad run's. None stands for one that must be unset."""
    ours, theirs = variables_of(good), variables_of(bad)
    names = {item.name for item in applied if item.sort is Sort.VARIABLE}
    return {name: (theirs if name in names else ours).get(name) for name in ours | theirs}


def _is_of_code(change: Change) -> bool:
    is_source = change.path.startswith("run.sources.") and None not in change.values
    return is_source or change.path in (dotted(COMMIT), dotted(EDITS))


def differences_between(good: Plan, bad: Plan, has_code: bool) -> tuple[list[Difference], list[str]]:
    """Return the differences that can be applied, and the paths of those that cannot and may matter."""
    records = [good.record, bad.record]
    changes = [item for item in compare(records, ["good", "bad"]).changes if item.kind is not Kind.CONTEXT]
    of_code = list(filter(_is_of_code, changes)) if has_code else []
    found = [Difference(Sort.CODE, "the code", of_code[0])] if of_code else []
    found += [*_variables(good, bad), *_arguments(good, bad), *_packages(good, bad, changes)]
    applied = {item.name for item in found if item.sort is Sort.PACKAGE}
    projects = good.packages.projects if good.packages else {}

    def is_covered(change: Change) -> bool:
        if change.path.startswith("python_packages."):
            name = change.path.split(".")[1]
            is_of_checkout = name in projects and projects[name][0].is_relative_to(good.layout.code)
            return name in applied or (bool(of_code) and is_of_checkout)
        if change.path.startswith("inputs.") and None in change.values:
            return bool(found)  # Both runs' inputs are put in place, and the mix decides which is read.
        if change.path.startswith(("run.edited_files.", "run.libraries.")):
            return False
        # With nothing to apply, what a run saw of itself is all that there is to go by.
        return change in of_code or (bool(found) and change.path.startswith(_EFFECTS))

    return found, [change.path for change in changes if not is_covered(change)]

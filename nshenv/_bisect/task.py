"""What a bisect will do. Making the task checks both records and changes nothing."""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._compare.sources import Source
from .._storage.save import to_json
from .._system import environ, unfinished
from .._system.errors import NshenvError
from .._system.files import PathLike, read_start, require_empty_folder
from .._system.text import listing, printable
from .._workspace.command import Mover, outside_outputs
from .._workspace.launch import holds_files, runnable_command
from .._workspace.layout import split_option
from .._workspace.origin import Origin
from .._workspace.originals import require_originals_out_of_reach
from .._workspace.plan import Plan, make_plan, names_code
from .differences import Difference, Sort, differences_between, requirement_in

JOURNAL = "trials.jsonl"
SCRATCH = "scratch-"
"""Starts the name of the folder that holds the restores. A process id ends it."""
_JOURNAL_START = re.compile(rb'"[0-9a-f]{64}"\n')
"""A journal's first line is its task's identity."""


@dataclass(frozen=True)
class Task:
    """All that a bisect needs to know, as data."""

    origins: tuple[Origin, Origin]
    good: Plan
    bad: Plan
    """It has the same destination, and is never carried out."""
    repo: PathLike | None
    test: list[str]
    """Empty if the recorded command is the test."""
    has_code: bool
    """Without code, as for two lists of packages, the test runs in the working directory."""
    differences: list[Difference]
    unapplied: list[str]
    """The paths of the differences that no trial can have."""
    folder: Path
    identity: str
    """Equal for two calls if the trials of one hold for the other."""

    def steps(self) -> list[str]:
        """Return what will be done, for the user to approve."""
        steps = [f"Switch between the two runs in: {listing(map(str, self.differences), 10)}"]
        names = (item.name for item in self.differences if item.sort is Sort.PACKAGE)
        wanted = (
            requirement_in(self.bad, name)
            for name in names
            if name in (self.bad.record.python_packages or ())
        )
        steps += (f"Install {item.line}" for item in wanted if item and "://" in str(item.line))
        indexes = self.bad.packages.indexes if self.bad.packages else None
        if indexes and self.good.packages and indexes != self.good.packages.indexes:
            steps += (
                f"Ask the bad run's index {item}" for item in {*indexes.pinned.values(), *indexes.others}
            )
        commands = (plan.command(plan.layout.python) for plan in (self.good, self.bad))
        texts = (
            [shlex.join(self.test)] if self.test else [command.as_text() for command in commands if command]
        )
        first, *others = dict.fromkeys(texts)
        steps += [
            f"For each mix, run {first}",
            *(f"Or, with the bad run's settings, {text}" for text in others),
        ]
        return list(map(printable, steps))


def files_named_by(test: Sequence[str]) -> Iterator[Path]:
    """Yield each file here that an argument of a test names, or a word of one that is a shell line."""
    for argument in test:
        for word in dict.fromkeys([argument, split_option(argument)[1], *argument.split()]):
            if os.path.isfile(word) and not os.path.islink(word):
                yield Path(os.path.abspath(word))


def _identity(origins: Sequence[Origin], test: list[str], options: object) -> str:
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files_named_by(test)]
    facts = [[to_json(origin.record) for origin in origins], test, files, test and os.getcwd(), repr(options)]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _is_made_by_bisect(folder: Path) -> bool:
    """Return whether a folder is an earlier bisect's. Names prove nothing: a user may have a `trials.jsonl` too."""
    if not folder.is_dir():
        return False
    if os.listdir(folder) == [unfinished.MARKER]:
        return True  # It was killed before it wrote its journal.
    journal = folder / JOURNAL
    return journal.is_file() and _JOURNAL_START.match(read_start(journal) or b"") is not None


def _folder_for(identity: str, given: PathLike | None) -> Path:
    folder = Path(os.path.realpath(given or Path(environ.cache_home(), "nshenv", f"bisect-{identity[:12]}")))
    if not _is_made_by_bisect(folder):
        require_empty_folder(folder)
    return folder


def _require_outputs_out_of_reach(plan: Plan) -> None:
    """Raise if the run's command could write over what it left outside its checkout."""
    command, mover = runnable_command(plan), Mover(plan.record, plan.layout, plan.given, None)
    values = (split_option(text)[1] for text in (*command.argv[1:], *command.variables.values()))
    named = [Path(os.path.normpath(command.cwd / value)) for value in values if "\0" not in value]
    moved = [
        path for path in named if not plan.layout.code.is_relative_to(path) and path.is_relative_to(plan.dest)
    ]
    outputs = filter(holds_files, outside_outputs(plan.record, plan.layout))
    in_the_way = listing(
        str(path) for path in outputs if not any(map(mover.path(path).is_relative_to, moved))
    )
    if in_the_way:
        raise NshenvError(
            f"a run wrote outside its checkout, and a trial could write over {in_the_way}; move that aside"
        )


def make_task(
    good: Source,
    bad: Source,
    test: Sequence[str],
    *,
    folder: PathLike | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    installer: str | None = None,
) -> Task:
    """Return the task for the arguments of `bisect`, or raise if it cannot be carried out."""
    origins, test = (Origin.open(good), Origin.open(bad)), list(test)
    has_code = all(map(names_code, origins))
    if not has_code and not test:
        raise NshenvError("a record without code has no command to run again; give a test after --")
    identity = _identity(origins, test, (repo, python, installer))
    place = _folder_for(identity, folder)
    # The good run's Python serves both, so the bad run's need not be here.
    base = python or (None if origins[0].record.python_version else sys.executable)
    plans: list[Plan] = []
    for origin in origins:
        dest = place / f"{SCRATCH}{os.getpid()}" / "trial"
        plans.append(
            make_plan(origin, dest, repo=repo, python=base, installer=installer, packages_only=not has_code)
        )
        found = plans[0].packages.python if plans[0].packages else None
        base = found.executable if found else sys.executable
    differences, unapplied = differences_between(plans[0], plans[1], has_code)
    if differences and has_code:
        for plan in plans:
            if not test:
                _require_outputs_out_of_reach(plan)
            # A test may run the recorded command too.
            if command := plan.command(plan.layout.python):
                require_originals_out_of_reach(plan, command, is_restored=False)
    return Task(origins, plans[0], plans[1], repo, test, has_code, differences, unapplied, place, identity)

"""What a bisect will do, and the workspace in which it sets up each mix of the two runs."""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .._sections.root import EnvironmentConfig
from .._storage.run import Run
from .._system import environ, unfinished
from .._system.arguments import split_option
from .._system.errors import NshenvError, Progress
from .._system.files import PathLike, read_start, require_empty_folder
from .._system.text import listing, printable
from .._workspace.command import Command
from .._workspace.git import git
from .._workspace.layout import OWN_PARTS, normalized
from .._workspace.originals import require_originals_out_of_reach, require_outside_outputs_gone
from .._workspace.plan import Plan, make_plan, names_code
from .._workspace.restore import has_recorded_environment, result_of
from .._workspace.trees import Tree, Trees
from .._workspace.workspace import Workspace
from .differences import (
    Difference,
    Part,
    differences_between,
    install_in,
    mixed_command,
    names_of,
    with_mixed_variables,
)

JOURNAL = "trials.jsonl"
SCRATCH = "scratch-"
"""Starts the name of the folder that holds the workspaces. A process id ends it."""
COMMAND_VARIABLE = "NSHENV_COMMAND"
"""Tells a test the run's command, with this mix's arguments, as a line for a shell."""

_JOURNAL_START = re.compile(rb'"[0-9a-f]{64}"\n')
"""A journal's first line is its task's identity."""


@dataclass(frozen=True)
class Task:
    """All that a bisect needs to know. Making it checks both records and changes nothing."""

    good: Plan
    bad: Plan
    """It has the same destination, and is never synced as a whole."""
    repo: PathLike | None
    test: list[str]
    """Empty if the recorded command is the test."""
    differences: list[Difference]
    unapplied: list[str]
    """The paths of the differences that no trial can have."""
    folder: Path
    identity: str
    """Equal for two calls if the trials of one hold for the other."""

    @property
    def has_code(self) -> bool:
        """Without code, as for two lists of packages, the test runs in the working directory."""
        return self.good.has_code

    def steps(self) -> list[str]:
        """Return what will be done, for the user to approve."""
        assert self.good.packages is not None and self.bad.packages is not None
        steps = [f"Switch between the two runs in: {listing(map(str, self.differences), 10)}"]
        for name in names_of(self.differences, Part.PACKAGE):
            install = install_in(self.bad, name)
            if install and "://" in install.line:
                steps.append(f"Install {install.line}")
        indexes = self.bad.packages.indexes
        if indexes != self.good.packages.indexes:
            steps += (
                f"Ask the bad run's index {item}" for item in {*indexes.pinned.values(), *indexes.others}
            )
        if self.test:
            texts = [shlex.join(self.test)]
        else:
            texts = [plan.runnable_command().as_text() for plan in (self.good, self.bad)]
        steps.append(f"For each mix, run {texts[0]}")
        if texts[-1] != texts[0]:
            steps.append(f"Or, with the bad run's settings, {texts[-1]}")
        return list(map(printable, steps))


def _files_named_by(test: Sequence[str]) -> Iterator[Path]:
    """Yield each file here that an argument of a test names, or a word of one that is a shell line."""
    for argument in test:
        for word in dict.fromkeys([argument, split_option(argument)[1], *argument.split()]):
            if os.path.isfile(word) and not os.path.islink(word):
                yield Path(os.path.abspath(word))


def _identity(runs: Sequence[Run], test: list[str], options: object) -> str:
    files = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in _files_named_by(test)]
    parts = [[run.document for run in runs], test, files, test and os.getcwd(), repr(options)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _is_made_by_bisect(folder: Path) -> bool:
    """Return whether a folder is an earlier bisect's. Names prove nothing: a user may have a `trials.jsonl` too."""
    if not folder.is_dir():
        return False
    if os.listdir(folder) == [unfinished.MARKER]:
        return True  # It was killed before it wrote its journal.
    journal = folder / JOURNAL
    return journal.is_file() and _JOURNAL_START.match(read_start(journal) or b"") is not None


def _require_results_safe(plan: Plan, test: list[str]) -> None:
    if not test:
        plan.runnable_command()
        outputs = plan.paths.written_outside
        require_outside_outputs_gone([path for path in outputs if not plan.paths.is_redirected(path)])
    # A test may run the recorded command too.
    if command := plan.command():
        require_originals_out_of_reach(plan, command, is_restored=False)


def make_task(
    good: EnvironmentConfig | PathLike,
    bad: EnvironmentConfig | PathLike,
    test: list[str],
    *,
    folder: PathLike | None = None,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    installer: str | None = None,
) -> Task:
    """Return the task for the arguments of `bisect`, or raise if it cannot be carried out."""
    runs = [Run.open(good), Run.open(bad)]
    has_code = all(map(names_code, runs))
    if not has_code and not test:
        raise NshenvError("a record without code has no command to run again; give a test after --")
    identity = _identity(runs, test, (repo, python, installer))
    place = Path(os.path.realpath(folder or Path(environ.cache_home(), "nshenv", f"bisect-{identity[:12]}")))
    if not _is_made_by_bisect(place):
        require_empty_folder(place)
    dest = place / f"{SCRATCH}{os.getpid()}" / "trial"
    if not python and not runs[0].record.python_version:
        python = sys.executable
    plans = []
    for run in runs:
        plan = make_plan(run, dest, repo=repo, python=python, installer=installer, packages_only=not has_code)
        plans.append(plan)
        # The good run's Python serves both, so the bad run's need not be here.
        python = plan.packages.python.executable if plan.packages and plan.packages.python else sys.executable
    differences, unapplied = differences_between(*plans)
    if differences and has_code:
        for plan in plans:
            _require_results_safe(plan, test)
    return Task(plans[0], plans[1], repo, test, differences, unapplied, place, identity)


class Mixer:
    """A workspace of the good run, which takes on parts of the bad one. Each run's own code lies beside it."""

    def __init__(self, task: Task, say: Progress) -> None:
        self._task = task
        self._scratch = task.good.dest.parent
        self.trees = Trees(self._scratch / "contents")
        self.notes: list[str] = []
        """What did not come back as recorded."""
        self.checkouts: list[Workspace] = []
        self.good_code: Tree = {}
        self.bad_code: Tree = {}
        if task.has_code:
            self.checkouts = [self._check_out("good", task.good), self._check_out("bad", task.bad)]
            self._read_code()
        self.workspace = Workspace(task.good, say, self.trees)
        self._sync_good_run()
        self._add_inputs_of_bad()
        code = self.good_code | self.bad_code
        self._others = {
            path: file for path, file in self.trees.read(task.good.dest).items() if path not in code
        }
        """The inputs, what the install built, and the test's own files."""
        self._test = self._moved_test()
        self.workspace.sync_tree(self.good_code, self._others)
        self.workspace.guard([task.good, task.bad] if task.has_code else [])

    def _check_out(self, name: str, plan: Plan) -> Workspace:
        plan = make_plan(plan.run, self._scratch / name, repo=self._task.repo, code_only=True)
        workspace = Workspace(plan, lambda _: None)
        workspace.sync()
        notes = [*plan.notes(workspace.found_elsewhere()), *workspace.missing]
        self.notes += (f"Of the {name} run: {note}" for note in notes)
        # A test may run this code as well.
        if command := plan.command():
            require_originals_out_of_reach(plan, command, is_restored=True)
        return workspace

    def _read_code(self) -> None:
        """Read each run's code. A source that git does not hold and only one run came to load is in both."""
        outside_git: Tree = {}
        trees = []
        for workspace in self.checkouts:
            tree = self.trees.read(workspace.plan.dest)
            listed = b""
            if workspace.plan.checkout:
                listed = git(workspace.layout.code, "ls-files", "-z", "--recurse-submodules")
            in_git = {f"code/{name}" for name in os.fsdecode(listed).split("\0")}
            outside_git |= {path: file for path, file in tree.items() if path not in in_git}
            trees.append(tree)
        self.good_code = outside_git | trees[0]
        self.bad_code = outside_git | trees[1]

    def _sync_good_run(self) -> None:
        self.workspace.sync()
        if has_recorded_environment(self.workspace):
            self.notes += self.workspace.missing
            return
        notes = result_of(self.workspace).notes
        if not self.workspace.has_environment:
            raise NshenvError(f"the good run's environment could not be built. {listing(notes)}")
        self.notes += notes

    def _add_inputs_of_bad(self) -> None:
        """Add the bad run's inputs where there is nothing of that name, since its arguments may name them."""
        bad = self._task.bad
        self.workspace.unpack(bad)
        for file in bad.files:
            target = bad.layout.place_of(file.name)
            if file.is_source or target.exists() or os.path.relpath(target, bad.dest) in self.bad_code:
                continue
            if problem := self.workspace.sync_file(file, bad):
                self.notes.append(f"The bad run's input {file.name} {problem}")

    def _is_in_both(self, path: str) -> bool:
        return path in self.good_code and path in self.bad_code

    def unapplied(self) -> list[str]:
        """Return the paths of the differences that no trial can have. An input in git is switched with the code."""
        paths = []
        for path in self._task.unapplied:
            name = path.removeprefix("inputs.").rpartition(".")[0]
            if not (path.startswith("inputs.") and self._is_in_both(f"code/{name}")):
                paths.append(path)
        return paths

    def _within_project(self, path: Path) -> Path | None:
        return self._task.good.layout.within_project(path) or self._task.bad.layout.within_project(path)

    def _add_file_of_test(self, file: Path, cwd: Path) -> None:
        """Have each mix hold a file that the test names, unless both runs have their own."""
        dest = self._task.good.dest
        place = self._within_project(file)
        if place is None:
            # A file from outside the checkout comes along, so that the same relative path still leads to it.
            place = normalized(cwd / os.path.relpath(file))
            is_beside_code = place.is_relative_to(dest) and place.relative_to(dest).parts[0] not in OWN_PARTS
            if not is_beside_code and not place.is_relative_to(cwd):
                return
        name = os.path.relpath(place, dest)
        is_installed = (file.parent.parent / "pyvenv.cfg").exists()
        if not is_installed and not self._is_in_both(name):
            self._others[name] = self.trees.save(file)

    def _moved_test(self) -> Command | None:
        task = self._task
        here = Path.cwd()
        if not task.test:
            return None
        if not task.has_code:
            return Command(task.test, here, {"PYTHONDONTWRITEBYTECODE": "1"})
        cwd = self._within_project(here) or task.good.layout.code
        for file in _files_named_by(task.test):
            self._add_file_of_test(file, cwd)
        argv = task.test
        for plan in (task.good, task.bad):
            argv = [text if str(plan.dest) in text else plan.paths.argument(text, here) for text in argv]
        return Command(argv, cwd, {})

    def sync(self, applied: Collection[Difference], code: Tree) -> str | None:
        """Put a mix in place. Return why it cannot be, if it cannot."""
        task = self._task
        of_bad = names_of(applied, Part.PACKAGE)
        wanted = {}
        for name in names_of(task.differences, Part.PACKAGE):
            wanted[name] = install_in(task.bad if name in of_bad else task.good, name)
        return self.workspace.sync_packages(wanted) or self.workspace.sync_tree(code, self._others)

    def prepare_command(self, applied: Collection[Difference]) -> Command:
        """Return the test or the command of the mix that is in place, and make the folders that it expects."""
        task = self._task
        own = mixed_command(task.good, task.bad, applied)
        command = self._test or own
        assert command is not None
        command = with_mixed_variables(command, task.good, task.bad, applied)
        if self._test:
            variables = command.variables | self._test.variables
            if own:
                variables[COMMAND_VARIABLE] = shlex.join(own.argv)
            command = replace(command, variables=variables)
        if task.has_code:
            self.workspace.prepare_for(task.good, command)
            self.workspace.prepare_for(task.bad, command)
        return command

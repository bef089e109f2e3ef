"""The scratch restore in which a mix of two runs is set up and run."""

import os
import shlex
import subprocess
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import IO

from .._code.archive import SITE_PREFIX
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError, Progress
from .._system.text import listing
from .._workspace import launch
from .._workspace.command import Command, Mover
from .._workspace.commits import git_in
from .._workspace.layout import OWN_PARTS
from .._workspace.needs import needs_of
from .._workspace.originals import require_originals_out_of_reach
from .._workspace.plan import Plan, make_plan
from .._workspace.restore import carry_out
from .._workspace.supply import Supply
from .differences import Difference, Sort, mixed_command, mixed_variables
from .packages import Packages
from .task import Task, files_named_by
from .trees import Store, Tree

COMMAND_VARIABLE = "NSHENV_COMMAND"
"""Tells a test the run's command, with this mix's arguments, as a line for a shell."""
_TIME_TO_END = 20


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


class Workshop:
    """A restore of the good run, and each run's code beside it."""

    def __init__(self, task: Task, on_progress: Progress) -> None:
        self._task, self._say, self._scratch = task, on_progress, task.good.dest.parent
        self._scratch.mkdir()
        self.store = Store(self._scratch / "contents")
        self.notes: list[str] = []
        """What did not come back as recorded."""
        self.checkouts = [self._restore_code(index) for index in (0, 1)] if task.has_code else []
        self._require_originals_out_of_reach()
        self.good_code, self.bad_code = self._trees()
        outcome = carry_out(task.good, on_progress)
        if outcome.python is None:
            raise NshenvError(
                f"the good run's environment could not be built. {listing(outcome.restored.notes)}"
            )
        self.notes += outcome.missing if outcome.is_same_environment else outcome.restored.notes
        self._bring_inputs_of_bad()
        found = self.store.scan(task.good.dest)
        code = self.good_code | self.bad_code
        self._fixed = {path: file for path, file in found.items() if path not in code}
        """The inputs, and what the install built."""
        self._test = self._moved_test()
        names = [item.name for item in task.differences if item.sort is Sort.PACKAGE]
        self._packages = Packages(task.good, task.bad, names, self.good_code)
        self._guard = launch.guard_against([task.good, task.bad] if task.has_code else [], task.good.dest)

    def _require_originals_out_of_reach(self) -> None:
        """Raise if either run's restored code names its results. A test may run that code as well."""
        for plan in self.checkouts:
            command = plan.command(plan.layout.python)
            if command is not None:
                require_originals_out_of_reach(plan, command, is_restored=True)

    def _restore_code(self, index: int) -> Plan:
        name = ("good", "bad")[index]
        plan = make_plan(
            self._task.origins[index], self._scratch / name, repo=self._task.repo, code_only=True
        )
        outcome = carry_out(plan, lambda _: None)
        self.notes += (f"Of the {name} run: {note}" for note in (*plan.notes, *outcome.missing))
        return plan

    def _trees(self) -> tuple[Tree, Tree]:
        """Return each run's code. A source that git does not hold and only one run came to load is in both."""
        trees, outside_git = [self.store.scan(plan.dest) for plan in self.checkouts], Tree()
        for plan, tree in zip(self.checkouts, trees, strict=True):
            listed = git_in(plan.layout.code, "ls-files", "-z", "--recurse-submodules") if plan.code else b""
            in_git = {f"code/{name}" for name in os.fsdecode(listed).split("\0")}
            outside_git |= {path: file for path, file in tree.items() if path not in in_git}
        return (outside_git | trees[0], outside_git | trees[1]) if trees else ({}, {})

    def _bring_inputs_of_bad(self) -> None:
        """Add the bad run's inputs where there is nothing of that name, since its arguments may name them."""
        bad = self._task.bad
        unpacked = self._scratch / "bad-pack" if bad.archive else None
        if bad.archive and unpacked:
            bad.archive.extract(unpacked)
        supply = Supply(bad.record, bad.layout, unpacked, None, {})
        for need in needs_of(bad.record, bad.layout):
            target = bad.layout.place_of(need.name)
            is_code = os.path.relpath(target, bad.dest) in self.bad_code or need.name.startswith(SITE_PREFIX)
            fault = None if is_code or need.is_source or target.exists() else supply.bring(need, target)
            self.notes += [f"The bad run's input {need.name} {fault}"] if fault else []

    def is_input_among_code(self, path: str) -> bool:
        """Return whether a path of the record is of an input that git holds, and so is switched with the code."""
        name = path.removeprefix("inputs.").rpartition(".")[0]
        return (
            path.startswith("inputs.")
            and f"code/{name}" in self.good_code
            and f"code/{name}" in self.bad_code
        )

    def _moved_test(self) -> Command | None:
        """Return the test as it is to run, and pin those of its files that not both runs have."""
        task, here = self._task, Path.cwd()
        if not task.test:
            return None
        if not task.has_code:
            return Command(task.test, here, {"PYTHONDONTWRITEBYTECODE": "1"})
        inside = next(
            filter(None, (plan.layout.within_project(here) for plan in (task.good, task.bad))), None
        )
        cwd, argv = inside or task.good.layout.code, task.test
        for file in files_named_by(task.test):
            places = (plan.layout.within_project(file) for plan in (task.good, task.bad))
            # The test's own files come along from outside the checkout, so that relative paths still lead to them.
            beside = Path(os.path.normpath(cwd / os.path.relpath(file, here)))
            is_free = beside.is_relative_to(cwd) or (
                beside.is_relative_to(task.good.dest)
                and beside.relative_to(task.good.dest).parts[0] not in OWN_PARTS
            )
            place = next(filter(None, places), beside if is_free else None)
            name = os.path.relpath(place, task.good.dest) if place else None
            is_installed = (file.parent.parent / "pyvenv.cfg").exists()
            if name and not is_installed and not (name in self.good_code and name in self.bad_code):
                self._fixed[name] = self.store.add(file)
        for plan in (task.good, task.bad):
            mover = Mover(plan.record, plan.layout, {}, plan.layout.python)
            argv = [text if str(plan.dest) in text else mover.argument(text, here) for text in argv]
        return Command(argv, cwd, {})

    def set_up(self, applied: Collection[Difference], code: Tree) -> str | None:
        """Put a mix in place. Return why it cannot be, if it cannot."""
        self.store.put_in_place(code | self._fixed, self._task.good.dest)
        self._task.good.layout.code.mkdir(exist_ok=True)
        names = [item.name for item in applied if item.sort is Sort.PACKAGE]
        return self._packages.switch(names) or self._packages.rebuild_project(code)

    def run(
        self, applied: Collection[Difference], log: IO[bytes]
    ) -> tuple[EnvironmentConfig | None, dict[str, str]]:
        """Run the test or the command of the mix that is in place. Return its record, and its variables."""
        good, bad = self._task.good, self._task.bad
        own, settings = mixed_command(good, bad, applied), mixed_variables(good, bad, applied)
        command = self._test or own
        assert command is not None
        variables = {name: value for name, value in settings.items() if value is not None}
        if self._test:
            variables |= self._test.variables | ({COMMAND_VARIABLE: shlex.join(own.argv)} if own else {})
        command = replace(command, variables=variables)
        outputs = launch.output_places(good, good.layout.python)
        for plan in (good, bad) if self._task.has_code else ():
            launch.prepare_folders(plan, command, outputs)
        argv, environment = launch.under_watch(good, command, {} if self._test else outputs, self._guard)
        environment = {
            name: value for name, value in environment.items() if settings.get(name, "") is not None
        }
        _run_to_log(argv, environment, command.cwd, log)
        record = launch.watched_record(good)
        return (record if record is not None and record.run else None), environment

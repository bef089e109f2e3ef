"""A folder whose code, packages and inputs are made those of a recorded run, and in which commands are run.

`restore` syncs one. `rerun` also runs the recorded command. `bisect` syncs one many times, and `diff --code` two.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO

from .._code.archive import SITE_PREFIX, member_of
from .._observer.log import GUARD_VARIABLE
from .._storage.finding import DEFAULT_FILENAME
from .._storage.run import Run
from .._system import unfinished
from .._system.errors import NshenvError, Progress, describe
from .._system.files import read_bytes, require_empty_folder
from .._system.foreground import collecting_signals, run_in_foreground
from .._system.untrusted import require_safe_value
from . import inputs, originals
from .checkout import CommitNotFoundError, FrozenCommit, SavedCommits, apply_patch, check_out
from .command import Command
from .git import git_text
from .inputs import RecordedFile, find_copy
from .layout import OWN_PARTS, UNPACKED, watched
from .package_plan import Install
from .packages import Packages, capture_of
from .plan import Plan
from .trees import Tree, Trees, differing

# The recorded PYTHONPATH is the command's. nshenv itself must import what it does here.
_START_NSHENV = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); from nshenv._cli import main; main()"
)
_BUILD_FILE = re.compile(
    r".*(\.(c|cc|cpp|cxx|h|hpp|cu|cuh|pyx|pxd|rs|f90)|/setup\.(py|cfg)|/pyproject\.toml)"
)
_TIME_TO_END = 20


def _run_to_log(argv: list[str], variables: dict[str, str], cwd: Path, log: IO[bytes]) -> int:
    """Run a watched command to its end, or end it if this process is interrupted."""
    child = subprocess.Popen(argv, env=variables, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        return child.wait()
    finally:
        child.terminate()  # The watch passes it on.
        try:
            child.wait(_TIME_TO_END)
        except subprocess.TimeoutExpired:
            child.kill()


class Workspace:
    """The destination of a plan."""

    def __init__(self, plan: Plan, say: Progress, trees: Trees | None = None) -> None:
        self.plan = plan
        self.layout = plan.layout
        self._say = say
        self.trees = trees or Trees(plan.dest / UNPACKED / "trees")
        self.patched: list[str] = []
        """The paths that the patch changed."""
        self.stand_ins: dict[str, list[str]] = {}
        """The files that each commit lacks which could not be made whole, by its submodule's path or ""."""
        self.packages: Packages | None = None
        self.has_environment = False
        self.captured: Run
        """The record of the code and the environment as they were built."""
        self.missing: list[str] = []
        """A message for each source and input that is not as recorded."""
        self._copied: dict[Path, Path] = {}
        """The source of each file that was copied from elsewhere than the archive."""
        self._first_code: Tree | None = None
        self._installed_code: Tree | None = None
        """The code that the project was last installed from; None if that install failed."""
        self._guard: str | None = None

    def sync(self) -> None:
        """Build all that the plan says. A destination that a killed process left is started afresh."""
        dest = self.plan.dest
        is_new = not dest.exists()
        if not unfinished.is_abandoned(dest):
            require_empty_folder(dest)
        try:
            with unfinished.filling(dest):
                self._remove_own_parts()
                try:
                    self.sync_code()
                except BaseException:
                    # Leave the destination as it was, so that the command can be tried again.
                    with contextlib.suppress(OSError):
                        self._remove_own_parts()
                        (dest / unfinished.MARKER).unlink()
                        if is_new:
                            dest.rmdir()
                    raise
                self._add_code_that_git_lacks()
                self._build_environment()
                self._sync_recorded_files()
                if self.has_environment:
                    self._link_old_virtualenv()
        except OSError as error:
            raise NshenvError(f"cannot restore into {dest}: {describe(error)}") from error

    def _remove_own_parts(self) -> None:
        for name in OWN_PARTS:
            part = self.plan.dest / name
            if part.is_dir() and not part.is_symlink():
                shutil.rmtree(part)
            else:
                part.unlink(missing_ok=True)

    def unpack(self, plan: Plan) -> None:
        """Unpack the archive of a plan that has this destination."""
        if plan.archive and not plan.unpacked.exists():
            self._say(f"Unpacking {plan.archive.path}")
            plan.unpacked.parent.mkdir(exist_ok=True)
            plan.archive.extract(plan.unpacked)

    def remove_unpacked(self) -> None:
        shutil.rmtree(self.plan.dest / UNPACKED, ignore_errors=True)

    # The code

    def _saved_commits(self) -> SavedCommits:
        plan = self.plan
        try:
            # A pack has its commits under one key, and the code that was saved with an attempt under another.
            entries = plan.manifest.get("repositories") or plan.manifest.get("commits", {})
            bundles = {
                path: plan.unpacked / require_safe_value(name, "subdirectory", "a bundle")
                for path, name in plan.manifest.get("bundles", {}).items()
            }
            return SavedCommits(FrozenCommit.all_in(plan.unpacked, entries), bundles, plan.has_packed_commit)
        except (KeyError, TypeError, AttributeError, ValueError):
            raise NshenvError("refusing the pack: its manifest is damaged") from None

    def sync_code(self) -> None:
        """Check out the recorded commit and apply the patch."""
        plan = self.plan
        self.layout.code.mkdir(parents=True)
        self.unpack(plan)
        if plan.checkout is None:
            return
        saved = self._saved_commits()
        try:
            names = check_out(self.layout.code, plan.checkout, self._say, saved)
        except CommitNotFoundError as error:
            raise NshenvError(f"{error}, or name that clone with --repo") from None
        self.stand_ins = {name: saved.frozen[name].missing for name in names}
        if plan.patch:
            self.patched = apply_patch(self.layout.code, plan.checkout, plan.patch)

    def head(self) -> str | None:
        """Return the commit that is checked out, which may be a stand-in; None if there is none."""
        if self.plan.checkout is None or not self.plan.checkout.commit:
            return None
        return git_text(self.layout.code, "rev-parse", "HEAD")

    def _add_from_pack(self, names: Iterable[str]) -> None:
        for name in names:
            inputs.copy_file(self.plan.unpacked / member_of(name), self.layout.place_of(name), self.layout)

    def _add_code_that_git_lacks(self) -> None:
        """Add what the patch left out. Other files come after the packages, or they could count as changes."""
        plan = self.plan
        left_out = plan.patch.left_out if plan.patch else {}
        self._add_from_pack(left_out.keys() & plan.names_in_manifest("added"))
        for file in plan.files:
            if file.name in left_out:
                self.sync_file(file)
        if plan.checkout is None and not any(file.is_source for file in plan.files):
            # A run with no repository and no watch has no digests of its sources.
            for name, source in inputs.saved_sources(plan.unpacked).items():
                inputs.copy_file(source, self.layout.place_of(name), self.layout)

    def sync_tree(self, code: Tree, others: Tree) -> str | None:
        """Make the files exactly `code` and `others`. Return why the project would not install, if it would not.

        The first call must give the code that `sync` built.
        """
        self.trees.write(code | others, self.plan.dest)
        self.layout.code.mkdir(exist_ok=True)
        assert self.packages is not None and self.plan.packages is not None
        if self._first_code is None:
            self._first_code = self._installed_code = code
        first = self._first_code
        last = self._installed_code
        changed = [*differing(first, code), *differing(first, last or {})]
        # What an editable install built in place is among `others`, and was just put back.
        has_other_build = last is None or any(map(_BUILD_FILE.fullmatch, changed))
        self._installed_code = None
        for name, (folder, is_editable) in self.plan.packages.projects.items():
            is_stale = has_other_build if is_editable else code != last
            if is_stale and folder.is_relative_to(self.layout.code):
                self._remove_build_folder(folder / "build", code)
                if complaint := self.packages.reinstall_project(name):
                    return f"{name} would not install: {complaint}"
        self._installed_code = code
        return None

    def _remove_build_folder(self, folder: Path, code: Tree) -> None:
        """Remove what an earlier build left. setuptools would take it for newer than the sources, and install it."""
        if folder.is_symlink():
            return
        for file in folder.rglob("*"):
            if file.is_file() and str(file.relative_to(self.plan.dest)) not in code:
                file.unlink()

    # The packages

    def _project_file(self, name: str) -> bytes | None:
        file = self.layout.code / name
        return read_bytes(file) if file.is_file() else None

    def _build_environment(self) -> None:
        built = None
        if self.plan.packages:
            # Only now are the project's files sure to be at hand, and patched.
            self.plan.packages.read_project(self._project_file, [self.layout.code, self.layout.root])
            self.packages = Packages(self.plan.packages, self._say)
            built = self.packages.build()
        self.captured = built or capture_of(None, self.layout.code)
        self.has_environment = built is not None

    def _link_old_virtualenv(self) -> None:
        """Link the new environment to where the old one lay in or beside the checkout, for scripts that name that."""
        old = self.plan.record.python_executable
        if old is None or old.parent.name != "bin" or not old.is_relative_to(self.layout.root.parent):
            return
        dest = self.plan.dest
        place = self.layout.moved(old.parent.parent)
        is_free = not os.path.lexists(place) and not place.is_relative_to(dest / "outside")
        if is_free and place.parent.resolve().is_relative_to(dest.resolve()):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(self.layout.venv)

    def sync_packages(self, wanted: Mapping[str, Install | None]) -> str | None:
        """Make the named packages as wanted, where None is absent. Return why that failed, if it did."""
        assert self.packages is not None
        self.packages.sync(wanted)
        for name, complaint in self.packages.failures.items():
            return f"{name} would not install: {complaint}"
        return None

    # The sources and inputs

    def sync_file(self, file: RecordedFile, plan: Plan | None = None) -> str | None:
        """Put a source or an input in place, by default one of this plan's. Return why that cannot be done."""
        plan = plan or self.plan
        record = plan.record
        target = plan.layout.place_of(file.name)
        if file.is_in_package:
            site = next(self.layout.venv.glob("lib/python*/site-packages"), None)
            if site is None:
                return None
            target = site / file.name.removeprefix(SITE_PREFIX)
        if not file.has_digest:
            return "has no digest in the record, as when the run changed it, so it cannot be recognised"
        old = plan.layout.original(file.name)
        given = [new / old.relative_to(path) for path, new in plan.given.items() if old.is_relative_to(path)]
        if not given and find_copy(file, [target], record):
            return None
        packed = plan.unpacked / member_of(file.name)
        elsewhere = given or inputs.original_places(file, record, plan.layout)
        # What the user named is not passed over for another copy.
        copy = find_copy(file, given or [packed, *elsewhere], record)
        if copy is None:
            if file.is_compiled and target.exists():
                return None  # The install built it anew, and two builds of one source differ.
            if given and not any(place.exists() for place in given):
                return f"is not at {given[0]}"
            if not given and packed.exists():
                return "is not in the pack as it was recorded"
            altered = next(filter(Path.exists, [*elsewhere, target]), None)
            return f"differs from the recorded one at {altered}" if altered else "is missing"
        written = map(plan.layout.original, watched(record).written_folders or ())
        may_link = copy.path != packed and not any(folder.is_relative_to(old) for folder in written)
        copied = inputs.put(file, copy, target, plan.layout, may_link=may_link)
        if copy.path != packed:
            self._copied |= copied
        return None if find_copy(file, [target], record) else f"is not as recorded once it is in {target}"

    def _sync_recorded_files(self) -> None:
        plan = self.plan
        left_out = plan.patch.left_out if plan.patch else {}
        self._add_from_pack(name for name in plan.names_in_manifest("added") if name not in left_out)
        for file in plan.files:
            if not file.is_source and plan.packages is None:
                continue
            if not file.is_source and file.is_slow_to_check:
                self._say(f"Checking the input {file.name}")
            problem = self.sync_file(file)
            if problem and file.is_source:
                self.missing.append(f"The source {file.name} {problem}")
            elif problem:
                advice = f"; put it back, or give rerun --input {file.name}=PATH" if file.has_digest else ""
                self.missing.append(f"The input {file.name} {problem}{advice}")
        # Another tool's patch holds tracked files only.
        command = plan.command() if plan.patch and plan.patch.is_plain else None
        if command and len(command.argv) > 1:
            script = command.argv[1]
            if script.endswith(".py") and not (command.cwd / script).exists():
                self.missing.append(
                    f"The script {script} was not tracked by git; wandb keeps a copy in the run's files/code"
                )

    def found_elsewhere(self) -> dict[str, Path]:
        """Return the files that the archive and the patch left out and that were found on this machine, and where."""
        plan = self.plan
        names = [*plan.names_in_manifest("held_back"), *plan.names_in_manifest("incomplete")]
        names += plan.patch.left_out if plan.patch else ()
        found = {}
        for name in sorted(names):
            place = self.layout.place_of(name)
            for target in (place, *place.parents):
                if target in self._copied:
                    found[name] = self._copied[target] / place.relative_to(target)
        return found

    # Running a command

    def guard(self, plans: Sequence[Plan]) -> None:
        """Keep the commands that are run from now on from changing the files of these plans' runs."""
        self._guard = originals.install_guard(plans, self.layout)

    def prepare_for(self, plan: Plan, command: Command) -> None:
        """Make the folders that a run expects, and remove its outputs where they came with the code."""
        dest = self.plan.dest
        expected = map(plan.layout.original, watched(plan.record).expected_folders or ())
        for folder in (command.cwd, *map(plan.paths.path, expected)):
            if folder.is_relative_to(dest) and not folder.is_dir():
                self.layout.make_way_to(folder)
            if any(map(folder.is_relative_to, (dest, *plan.given.values()))):
                folder.mkdir(parents=True, exist_ok=True)
        read = {file.name for file in plan.files}
        for name, (place, *_) in plan.paths.output_places().items():
            if name not in read and place.is_file() and place.resolve().is_relative_to(dest.resolve()):
                place.unlink()

    def run(
        self, command: Command, options: Iterable[str], log: IO[bytes] | None = None
    ) -> tuple[int, Run | None]:
        """Run a command under `nshenv run` with these options. Return its status, and its record if it wrote one.

        Without a `log`, the command has this process's streams and signals.
        """
        assert self._guard is not None
        folder = self.plan.dest / "run"
        own_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        argv = [sys.executable, "-I", "-c", _START_NSHENV, own_path]
        argv += ["run", "-o", str(folder), "--no-patch", "--on-drift=ignore", *options, "--", *command.argv]
        variables = self.plan.variables_for(command) | {GUARD_VARIABLE: self._guard}
        if log:
            status = _run_to_log(argv, variables, command.cwd, log)
        else:
            with collecting_signals() as relay:
                status = run_in_foreground(argv, relay, variables, cwd=command.cwd)
        file = folder / DEFAULT_FILENAME
        return status, Run.open(file) if file.is_file() else None

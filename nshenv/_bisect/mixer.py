"""The workspace in which a bisect sets up each mix of two runs, and the states of its files."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from .._regex import regex
from .._system import unfinished
from .._system.errors import NshenvError, log_progress
from .._system.files import sha256_of
from .._system.text import listing
from .._workspace.checkout import git, try_git
from .._workspace.inputs import normalized
from .._workspace.installers import Install
from .._workspace.layout import OWN_PARTS, UNPACKED, Command
from .._workspace.originals import guarded, now_ns
from .._workspace.rerun import prepare_for
from .._workspace.workspace import Workspace
from .task import Difference, Part, Task, files_named_by, install_in, names_of

COMMAND_VARIABLE = "NSHENV_COMMAND"
"""Tells a test the run's command, with this mix's arguments, as a line for a shell."""

_BUILD_FILE = regex(r".*(\.(c|cc|cpp|cxx|h|hpp|cuh?|pyx|pxd|rs|f90)|/setup\.(py|cfg)|/pyproject\.toml)")
_NOT_FILES_OF_A_RUN = ("venv", "wheels", UNPACKED, unfinished.MARKER)


class SavedFile(NamedTuple):
    """A file by the name of its saved copy, which is its digest, or a link by its target."""

    content: str
    mode: int | None = None
    """None for a link."""


Tree = dict[str, SavedFile]
"""By path from the top of a workspace, such as `code/train.py`."""


def differing(first: Tree, second: Tree) -> list[str]:
    """Return the paths at which two trees differ."""
    return sorted(path for path in first | second if first.get(path) != second.get(path))


def with_files_of(tree: Tree, other: Tree, paths: Iterable[str]) -> Tree:
    """Return a tree in which these paths are as in another."""
    chosen = set(paths)
    kept = {path: file for path, file in tree.items() if path not in chosen}
    return kept | {path: other[path] for path in chosen & other.keys()}


def _entries(top: Path, below: str = "") -> Iterator[os.DirEntry[str]]:
    """Yield the files, links and folders of a workspace, each folder after what it holds."""
    for entry in list(os.scandir(top / below)):
        if entry.name == ".git" or (not below and entry.name in _NOT_FILES_OF_A_RUN):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _entries(top, os.path.join(below, entry.name))
        yield entry


def _signature(path: str | Path) -> tuple[str | int, ...]:
    info = os.lstat(path)
    return str(path), info.st_ino, info.st_mode, info.st_size, info.st_mtime_ns, info.st_ctime_ns


class Trees:
    """Keeps one copy of each content that a tree names, in `folder`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        self._known: dict[tuple[str | int, ...], SavedFile] = {}

    def save(self, path: str | Path) -> SavedFile:
        """Return the state of a file or link, and keep its content."""
        signature = _signature(path)
        if os.path.islink(path):
            self._known[signature] = SavedFile(os.readlink(path))
        elif signature not in self._known:
            digest = sha256_of(path)
            if not (self._folder / digest).exists():
                shutil.copyfile(path, self._folder / digest)
            self._known[signature] = SavedFile(digest, 0o755 if os.access(path, os.X_OK) else 0o644)
        return self._known[signature]

    def read(self, top: Path) -> Tree:
        """Return the state of a workspace's files."""
        files = (entry for entry in _entries(top) if entry.is_symlink() or entry.is_file())
        return {os.path.relpath(entry.path, top): self.save(entry.path) for entry in files}

    def write(self, tree: Tree, top: Path) -> None:
        """Make a workspace's files those of a tree. What a command left there goes, compiled bytecode too."""
        for entry in _entries(top):
            if entry.is_dir(follow_symlinks=False):
                if not os.listdir(entry.path):
                    os.rmdir(entry.path)
                continue
            wanted = tree.get(os.path.relpath(entry.path, top))
            if wanted is None or self._known.get(_signature(entry.path)) != wanted:
                os.unlink(entry.path)
        for name, file in tree.items():
            path = top / name
            # In a mix, one run's link may stand where the other has a folder. Nothing is written through it.
            if os.path.lexists(path) or any(str(folder) in tree for folder in Path(name).parents):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if file.mode is None:
                path.symlink_to(file.content)
            else:
                shutil.copyfile(self._folder / file.content, path)
                path.chmod(file.mode)
            self._known[_signature(path)] = file

    def with_change(self, tree: Tree, old: Tree, new: Tree) -> tuple[Tree, bool]:
        """Return a tree with the change from `old` to `new` made in it, and whether none of that conflicts."""
        changed = set(differing(old, new))
        edited = {path for path in changed if tree.get(path) not in (old.get(path), new.get(path))}
        result = with_files_of(tree, new, changed - edited)
        conflicts = set(edited)
        for path in edited:
            versions = [side[path].content for side in (tree, old, new) if path in side and side[path].mode]
            merge = try_git(self._folder, "merge-file", "--stdout", *versions) if len(versions) == 3 else None
            if merge and not merge.code:
                result[path] = tree[path]._replace(content=hashlib.sha256(merge.out).hexdigest())
                (self._folder / result[path].content).write_bytes(merge.out)
                conflicts.remove(path)
        return result, not conflicts


class Mixer:
    """A workspace of the good run, which takes on parts of the bad one. Each run's own code lies beside it."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._dest = task.good.dest
        self.trees = Trees(self._dest.with_name("contents"))
        self.notes: list[str] = []
        """What did not come back as recorded."""
        self.checkouts: list[Workspace] = []
        self.good_code: Tree = {}
        self.bad_code: Tree = {}
        if task.has_code:
            self._read_code()
        self._in_both = self.good_code.keys() & self.bad_code.keys()
        task.good.sync()
        if task.good.lacks_environment():
            raise NshenvError(f"the good run's environment could not be built. {listing(task.good.notes())}")
        is_as_recorded = task.good.has_recorded_environment()
        self.notes += task.good.missing.values() if is_as_recorded else task.good.result().notes
        self._add_inputs_of_bad()
        code = self.good_code | self.bad_code
        self._others = {path: file for path, file in self.trees.read(self._dest).items() if path not in code}
        """The inputs, what the install built, and the test's own files."""
        self._test = self._moved_test() if task.test else None
        self._installed_code: Tree | None = self.good_code
        """The code that the project was last installed from; None if that install failed."""
        self._began_ns = now_ns()

    def variables_for(self, command: Command) -> dict[str, str]:
        """Return all the variables with which a trial runs, and which keep it from both runs' files."""
        task = self._task
        originals = [task.good, task.bad] if task.has_code else []
        return guarded(task.good.variables_for(command), task.good, originals, self._began_ns)

    def _read_code(self) -> None:
        """Read each run's code. A source that git does not hold and only one run came to load is in both."""
        outside_git: Tree = {}
        trees = []
        for side, run in (("good", self._task.good.run), ("bad", self._task.bad.run)):
            plan = Workspace(run, self._dest.with_name(side), self._task.repo, code_only=True)
            plan.sync(lambda _: None)
            self.checkouts.append(plan)
            self.notes += (f"Of the {side} run: {note}" for note in plan.notes())
            trees.append(self.trees.read(plan.dest))
            listed = git(plan.code, "ls-files", "-z", "--recurse-submodules") if plan.checkout else ""
            in_git = {f"code/{name}" for name in listed.split("\0")}
            outside_git |= {path: file for path, file in trees[-1].items() if path not in in_git}
        self.good_code = outside_git | trees[0]
        self.bad_code = outside_git | trees[1]

    def _add_inputs_of_bad(self) -> None:
        """Add the bad run's inputs where there is nothing of that name, since its arguments may name them."""
        bad = self._task.bad
        bad.unpack(log_progress)
        for file in bad.files:
            target = bad.place_of(file.name)
            if file.is_source or target.exists() or os.path.relpath(target, bad.dest) in self.bad_code:
                continue
            if problem := bad.sync_file(file):
                self.notes.append(f"The bad run's input {file.name} {problem}")

    def unapplied(self) -> list[str]:
        """Return the paths of the differences that no trial can have. An input in git is switched with the code."""
        in_git = {f"inputs.{path.removeprefix('code/')}" for path in self._in_both}
        return [path for path in self._task.unapplied if path.rpartition(".")[0] not in in_git]

    def _within_project(self, path: Path) -> Path | None:
        return self._task.good.within_project(path) or self._task.bad.within_project(path)

    def _add_file_of_test(self, file: Path, cwd: Path) -> None:
        """Have each mix hold a file that the test names, unless both runs have their own."""
        dest = self._dest
        place = self._within_project(file)
        if place is None:
            # A file from outside the checkout comes along, so that the same relative path still leads to it.
            place = normalized(cwd / os.path.relpath(file))
            is_beside_code = place.is_relative_to(dest) and place.relative_to(dest).parts[0] not in OWN_PARTS
            if not is_beside_code and not place.is_relative_to(cwd):
                return
        name = os.path.relpath(place, dest)
        is_installed = (file.parent.parent / "pyvenv.cfg").exists()
        if not is_installed and name not in self._in_both:
            self._others[name] = self.trees.save(file)

    def _moved_test(self) -> Command:
        task = self._task
        here = Path.cwd()
        if not task.has_code:
            return Command(task.test, here, {})
        cwd = self._within_project(here) or task.good.code
        for file in files_named_by(task.test):
            self._add_file_of_test(file, cwd)
        argv = task.test
        for plan in (task.good, task.bad):
            argv = [text if str(plan.dest) in text else plan.argument(text, here) for text in argv]
        return Command(argv, cwd, {})

    def _stale_projects(self, installs: Iterable[Install], code: Tree) -> Iterator[Install]:
        """Yield the packages of the checkout whose install is not that of this code, without their old builds."""
        last = self._installed_code
        changed = [*differing(self.good_code, code), *differing(self.good_code, last or {})]
        # What an editable install built in place is among the other files, and was just put back.
        has_other_build = last is None or any(map(_BUILD_FILE.fullmatch, changed))
        for install in installs:
            is_stale = has_other_build if install.is_editable else code != last
            build = Path(install.line, "build")
            if is_stale and build.is_relative_to(self._task.good.code):
                # setuptools would take what an earlier build left for newer than the sources, and install it.
                for file in () if build.is_symlink() else build.rglob("*"):
                    if file.is_file() and os.path.relpath(file, self._dest) not in code:
                        file.unlink()
                yield install

    def sync(self, applied: Collection[Difference], code: Tree) -> str | None:
        """Put a mix in place. Return why it cannot be, if it cannot."""
        task = self._task
        self.trees.write(code | self._others, self._dest)
        task.good.code.mkdir(exist_ok=True)
        packages = task.good.packages
        if packages is None:
            return None  # No Python took part in the run.
        assert packages.installer
        stale = {item.name: item for item in self._stale_projects(packages.installs.values(), code)}
        wanted = {name: install_in(task.good, name) for name in names_of(task.differences, Part.PACKAGE)}
        wanted |= {name: install_in(task.bad, name) for name in names_of(applied, Part.PACKAGE)}
        packages.installer.is_switching = True
        packages.installer.sync(wanted | stale, stale)
        failures = packages.installer.failures
        self._installed_code = None if failures.keys() & stale.keys() else code
        return next((f"{name} would not install: {failures[name]}" for name in failures), None)

    def prepare_command(self, applied: Collection[Difference]) -> Command:
        """Return the test or the command of the mix that is in place, and make the folders that it expects."""
        task = self._task
        own = task.mixed_command(applied)
        command = self._test or own
        assert command is not None
        command = task.with_mixed_variables(command, applied)
        if self._test and own:
            command.variables[COMMAND_VARIABLE] = shlex.join(own.argv)
        if task.has_code:
            prepare_for(task.good, command)
            prepare_for(task.bad, command)
        else:
            command.variables["PYTHONDONTWRITEBYTECODE"] = "1"  # It runs in the user's own folder.
        return command

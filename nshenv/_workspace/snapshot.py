"""Freezing the code of a job that will run later, and holding the job to it."""

import contextlib
import itertools
import json
import logging
import os
import posixpath
import re
import shutil
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import translate
from pathlib import Path

from typing_extensions import Self

from .._code import commands, frozen, output, patch_builder, worktree
from .._code.code_rule import CodeRule, looks_secret
from .._code.patch import bulk_data_note, left_out_notes, untracked_notes
from .._code.worktree import KeptCode, Limits, keeping_code, read_changes, require_all_read
from .._model import capture
from .._model.capture import Capture, shared
from .._observer import submitted
from .._probes.git import Repository, locate
from .._probes.metadata import installed, is_project
from .._regex import regex
from .._sections.git import GitRepositoryConfig
from .._system import environ, files, unfinished
from .._system.errors import NshenvError, Progress, describe
from .._system.files import PathLike
from .._system.text import as_list, listing
from .._system.time_limit import deadline_in
from . import import_hook

_log = logging.getLogger("nshenv")
_TIME_FOR_GIT = 600
_TRIES = 3
_AGE_OF_LEFTOVER = 24 * 3600
_TEXT_SUFFIXES = ("", ".txt", ".csv", ".tsv", ".jsonl", ".xml", ".env")
_FOLDER_OF_CONFIGS = regex(r"(?i)(conf|config|cfg|setting)s?")
_LONGEST_PATH = 4096


class CodeSnapshot:
    """A copy of the working tree, taken when this object is made. It appears whole or not at all.

    Within `with`, child processes import the copy in place of the live checkout.

    Args:
        dest: A folder that is empty or does not exist.
        root: A path in the repository; by default the main script's, else the working directory's.
        include: Patterns of more files to copy, such as ignored build outputs.
        exclude: Patterns of files not to copy.
        chdir: Whether `with` also moves to the snapshot's copy of the working directory.

    Example:
        with nshenv.CodeSnapshot("../frozen"):
            subprocess.run(["sbatch", "job.sh"], check=True)
    """

    path: Path
    """The snapshot's folder."""

    def __init__(
        self,
        dest: PathLike,
        root: PathLike | None = None,
        with_submodules: bool = True,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        *,
        chdir: bool = True,
    ) -> None:
        self.path = Path(os.path.realpath(dest))
        self._chdir = chdir
        self._entered: list[contextlib.ExitStack] = []
        take(self.path, root, with_submodules, as_list(include), as_list(exclude))

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"CodeSnapshot({str(self.path)!r})"

    def __enter__(self) -> Self:
        self._entered.append(enter(self.path, chdir=self._chdir))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()


def enter(snapshot: Path, *, chdir: bool) -> contextlib.ExitStack:
    """Have child processes import a snapshot. Closing the result restores PYTHONPATH and the working directory."""
    manifest = frozen.read_manifest(snapshot)
    folders = [str(snapshot / name) for name in (*manifest.import_roots, frozen.OWN_FOLDER)]
    python_path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    with contextlib.ExitStack() as stack:
        changed = {"PYTHONPATH": python_path}
        if chdir:
            cwd = Path.cwd()
            twin = snapshot
            if cwd.is_relative_to(manifest.source):
                twin /= cwd.relative_to(manifest.source)
            os.chdir(twin if twin.is_dir() else snapshot)
            stack.callback(os.chdir, cwd)
            changed["PWD"] = os.getcwd()
        stack.enter_context(environ.replaced(changed))
        return stack.pop_all()


def _import_roots(root: Path, copy: Path) -> list[str]:
    """Return a snapshot's folders for PYTHONPATH: the project's own, and those of editable installs within it."""
    editables = (copies[0].editable_folder() for copies in installed().copies.values())
    inside = (folder.resolve() for folder in editables if folder and folder.resolve().is_relative_to(root))
    roots = []
    for project in (copy, *sorted(copy / folder.relative_to(root) for folder in inside)):
        # A `src` that is itself a package, or is in no installable project, is imported as `src.x`.
        if is_project(project) and not (project / "src" / "__init__.py").exists():
            roots.append(project / "src")
        roots.append(project)
    return list(dict.fromkeys(folder.relative_to(copy).as_posix() for folder in roots if folder.is_dir()))


def _matcher(*patterns: str) -> Callable[[str], re.Match[str] | None]:
    """Return a test for any of some shell patterns, which name a file or a folder above it. `*` also matches `/`."""
    plain = [posixpath.normpath(pattern).lstrip("/").replace("**/", "*") for pattern in patterns]
    return re.compile("|".join(translate(item + end) for item in plain for end in ("", "/*")) or "(?!)").match


def _write(target: str, chunks: Iterable[bytes], mode: int, modified_ns: int) -> tuple[int, int, int]:
    """Write a new file, and return its entry in the manifest."""
    size = checksum = 0
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        for chunk in chunks:
            size += file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    os.chmod(target, stat.S_IMODE(mode))
    os.utime(target, ns=(modified_ns, modified_ns))
    return size, modified_ns, checksum


class _Copier:
    """One try at a snapshot, within a capture."""

    def __init__(
        self, root: PathLike | None, with_submodules: bool, include: list[str], exclude: list[str]
    ) -> None:
        checkout = locate(root)
        if checkout and checkout.within is not None:
            raise NshenvError(f"this process already runs from the snapshot {checkout.folder}; use that one")
        repository = shared(Repository, checkout.folder) if checkout else None
        if repository is None or not shared(repository.root):
            raise NshenvError(f"{root or Path.cwd()} is not in a git repository; a snapshot needs one")
        self._changes = shared(repository.changes)
        require_all_read(self._changes)
        self._rule = self._changes.rule
        self._root = self._rule.root
        self._deadline = capture.current().deadline
        self._is_excluded = _matcher(*exclude)
        submodules = list((with_submodules and shared(repository.submodules)) or ())
        self._sections = {}
        for name, path in {".": root, **{name: self._root / name for name in submodules}}.items():
            self._sections[name] = GitRepositoryConfig.from_current_environment(path).model_dump(mode="json")
        self._choose(["", *(f"{path}/" for path in submodules)], include, exclude)

    def _matches_of(self, patterns: list[str], prefixes: list[str]) -> Iterator[str]:
        others = []
        for prefix in prefixes if patterns else ():
            listed = commands.run(self._root / prefix, "ls-files", "-z", "--others", deadline=self._deadline)
            others += [prefix + path for path in os.fsdecode(listed).split("\0") if path]
        for pattern in patterns:
            matches = list(filter(_matcher(pattern), others))
            if not matches and not os.path.lexists(self._root / pattern):
                raise NshenvError(f"include {pattern!r} matches no untracked file under {self._root}")
            allowed = [path for path in matches if not self._rule.in_output_folder(path)]
            if matches and not allowed:
                _log.warning("include %r matches only run outputs, which only `git add` lets in", pattern)
            yield from allowed

    def _choose(self, prefixes: list[str], include: list[str], exclude: list[str]) -> None:
        """Choose the tracked files, the new code and what `include` adds, in the repositories with these prefixes."""
        changes = self._changes
        modes: dict[str, str] = {}
        for prefix in prefixes:
            index = commands.run(self._root / prefix, *output.INDEX, deadline=self._deadline)
            modes |= {prefix + path: entry.mode for path, entry in output.parse_index(index).items()}
        modes |= {path: new.mode for path, new in changes.found.items() if new.repository in prefixes}
        paths = {path for path, mode in modes.items() if mode not in (output.GITLINK, output.ABSENT)}
        included = set(self._matches_of(include, prefixes)) - paths
        paths |= included
        for pattern in exclude:
            if not (excluded := set(filter(_matcher(pattern), paths))):
                _log.warning("exclude %r matches no file; patterns start at %s", pattern, self._root)
            paths -= excluded
        absent = tuple(prefix for prefix in changes.tree.statuses if prefix not in prefixes)
        untracked = {*filter(self._rule.has_code_name, changes.other_untracked), *included}
        self._linked = []
        """The untracked files such as `credentials.py`, which the job needs and which are not to be copied."""
        for path in sorted(filter(looks_secret, untracked)):
            if not (path.startswith(absent) or self._rule.in_output_folder(path) or self._is_excluded(path)):
                self._linked.append(path)
        paths.difference_update(self._linked)
        self._paths = sorted(path for path in paths if not path.startswith(f"{frozen.OWN_FOLDER}/"))
        self._included = sorted(included.intersection(self._paths))

    def _make_folders(self, into: Path) -> None:
        """Make the folders of the copy, each open to no more people than the original."""
        leaves = {path.rpartition("/")[0] for path in self._paths + self._linked}
        folders = {above for leaf in leaves for above in (Path(leaf), *Path(leaf).parents)}
        for folder in sorted({Path(), *folders}):
            (into / folder).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                closed = ~os.stat(self._root / folder).st_mode & (stat.S_IRWXG | stat.S_IRWXO)
                os.chmod(into / folder, stat.S_IMODE(os.stat(into / folder).st_mode) & ~closed)

    def _copy(self, into: Path, on_progress: Progress) -> dict[str, tuple[int, int, int]]:
        """Copy files and links with their modes and times. Return the manifest's `files`."""
        self._make_folders(into)
        for path in self._linked:
            (into / path).symlink_to(self._root / path)
        copied = {}
        for number, path in enumerate(self._paths):
            if number % 500 == 0:
                on_progress(f"Copying file {number + 1} of {len(self._paths)}")
            source = f"{self._root}/{path}"
            target = f"{into}/{path}"
            content = self._changes.contents.get(path)
            if content is not None and (change := self._changes.found[path]).mode in output.FILE_MODES:
                # These are the bytes that its digest is of, whatever has become of it since.
                copied[path] = _write(target, [content], change.permissions, change.modified_ns)
                continue
            try:
                info = os.lstat(source)
            except (FileNotFoundError, NotADirectoryError):
                continue  # Outside a sparse checkout.
            if stat.S_ISLNK(info.st_mode):
                os.symlink(os.readlink(source), target)
            elif stat.S_ISREG(info.st_mode):
                with files.open_regular(source) as file:
                    copied[path] = _write(target, files.chunks_of(file), info.st_mode, info.st_mtime_ns)
        return copied

    def _is_still(self) -> bool:
        """Return whether the files that were copied from the disk, and not as they were read, are unchanged."""
        before = self._changes
        tree = worktree.read_worktree(self._root, self._deadline)
        after = read_changes(tree, self._rule, self._deadline).found
        changed = {*before.found, *(path for path, change in after.items() if change.is_tracked)}
        is_same = all(before.found.get(path) == after.get(path) for path in changed - before.contents.keys())
        return is_same and tree.statuses[""].commit == before.tree.statuses[""].commit

    def _warn_of_what_is_lacking(self, import_roots: list[str]) -> None:
        present = {*self._paths, *self._linked}
        absent = sorted(set(self._changes.other_untracked) - present)
        for note in untracked_notes(filter(self._rule.may_be_missed, absent)):
            _log.info("%s", note)
        if self._linked:
            _log.info("Linked and not copied, as they look like secrets: %s", listing(self._linked, 50))
        if self._changes.bulk_data:
            _log.warning("%s", bulk_data_note(self._changes.bulk_data))
        # The checkout may be able to import more, such as an ignored `_version.py`.
        packages = (path.rpartition("/")[0] for path in present if path.endswith("/__init__.py"))
        modules: set[str] = set()
        for folder in {*import_roots, *packages}:
            found = (file for file in (self._root / folder).glob("*") if file.suffix in (".py", ".so"))
            modules.update(posixpath.normpath(f"{folder}/{file.name}") for file in found)
        if missing := listing(sorted(itertools.filterfalse(self._is_excluded, modules - present)), 10):
            _log.warning("The frozen code cannot import %s; `include` or `git add` what it needs", missing)

    def fill(self, copy: Path, limits: Limits, on_progress: Progress) -> bool:
        """Make the snapshot. Return False if the code was edited meanwhile, and so is not what a manifest names."""
        patch = patch_builder.build(self._changes, limits, self._deadline) if self._changes.found else None
        copied = self._copy(copy, on_progress)
        # The job needs the code that the patch may not hold. Its copy is for the owner's eyes alone.
        for path in copied.keys() & (patch.secrets if patch else ()):
            os.chmod(copy / path, os.stat(copy / path).st_mode & stat.S_IRWXU)
        if not self._is_still():
            return False
        (copy / frozen.OWN_FOLDER).mkdir(parents=True)
        roots = _import_roots(self._root, copy)
        entries = (entry for name in roots for entry in (copy / name).iterdir())
        names = {item.stem for item in entries if item.suffix == ".py" or (item / "__init__.py").is_file()}
        modules = sorted(filter(str.isidentifier, names))
        manifest = frozen.Manifest(str(self._root), roots, modules, self._sections, copied, self._included)
        shutil.copyfile(import_hook.__file__, copy / frozen.OWN_FOLDER / "sitecustomize.py")
        (copy / frozen.OWN_FOLDER / "imports.json").write_text(json.dumps([str(self._root), roots]))
        if patch:
            files.write_together([patch.as_file(copy / frozen.PATCH)])
        (copy / frozen.MANIFEST).write_bytes(manifest.to_bytes())
        self._warn_of_what_is_lacking(roots)
        for note in left_out_notes(patch) if patch else ():
            _log.warning("The snapshot has all the code, but its patch does not. %s", note)
        return True


def _remove_abandoned_copies(dest: Path) -> None:
    """Remove what snapshots that were killed have left beside `dest`."""
    own_start = files.temporary_sibling(dest).name.rsplit(".", 2)[0] + "."
    for copy in dest.parent.glob(f".*{files.TEMPORARY_SUFFIX}"):
        # Where locks do not reach across hosts, another snapshot's copy may be in use although it looks abandoned.
        with contextlib.suppress(OSError):
            is_due = copy.name.startswith(own_start) or time.time() - copy.stat().st_mtime > _AGE_OF_LEFTOVER
            if is_due and unfinished.is_abandoned(copy):
                shutil.rmtree(copy)


def take(
    dest: Path,
    root: PathLike | None,
    with_submodules: bool = True,
    include: Iterable[str] = (),
    exclude: Iterable[str] = (),
    *,
    outputs: PathLike | None = None,
    limits: Limits = Limits(),
    on_progress: Progress = lambda _: None,
) -> None:
    """Build a snapshot beside `dest`, then rename it. `outputs` is a folder that holds no code."""
    files.require_empty_folder(dest)
    _remove_abandoned_copies(dest)
    run_dirs = {"base_dir": Path(outputs)} if outputs else {}
    for _ in range(_TRIES):
        copy = files.temporary_sibling(dest)
        try:
            state = Capture(deadline_in(_TIME_FOR_GIT), strict=True, run_dirs=run_dirs)
            with keeping_code(KeptCode(limits)), capture.begin(state):
                # Read first, so that git does not list the copy if that lies in the checkout.
                copier = _Copier(root, with_submodules, list(include), list(exclude))
                with unfinished.filling(copy):
                    is_filled = copier.fill(copy, limits, on_progress)
            if is_filled:
                os.replace(copy, dest)
                return
        except OSError as error:
            raise NshenvError(f"cannot take the snapshot {dest}: {describe(error)}") from error
        finally:
            shutil.rmtree(copy, ignore_errors=True)
    raise NshenvError("the code kept changing while it was copied; try again when it is at rest")


# A submitted job's configs and scripts


def _named_in(argument: object, depth: int = 0) -> Iterator[str]:
    """Yield the texts in a job's arguments that may be paths."""
    if isinstance(argument, (str, Path)) and len(str(argument)) < _LONGEST_PATH:
        yield str(argument).rpartition("=")[2]
    elif isinstance(argument, (list, tuple, dict)) and depth < 3:
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from _named_in(item, depth + 1)


def _files_near(folders: Iterable[Path]) -> Iterator[Path]:
    """Yield the files in some folders, and all beneath their folders such as `configs`."""
    for folder in folders:
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                if _FOLDER_OF_CONFIGS.fullmatch(path.name):
                    yield from path.rglob("*")
                yield path


def write_list(file: Path, snapshot: Path, arguments: object, exclude: list[str]) -> None:
    """List a snapshot's text files by their live paths, and the configs that it lacks, such as ignored ones.

    Binary files are left out: native code may write them unseen, and then they would pass for edited.
    """
    manifest = frozen.read_manifest(snapshot)
    source = Path(manifest.source)
    listed: dict[str, tuple[int, int, int | None]] = {}
    for name, state in manifest.files.items():
        if CodeRule.has_code_name(name) or Path(name).suffix in _TEXT_SUFFIXES:
            listed[str(source / name)] = state

    folders = {Path.cwd(), *(Path(path).parent for path in listed)}
    is_unwanted = _matcher(*exclude)
    for path in (*_files_near(folders), *map(Path, set(_named_in(arguments)))):
        if not (CodeRule.has_code_name(path.name) or path.name == ".env") or not os.path.isfile(path):
            continue
        entry = submitted.entry_of(str(path))
        if entry in listed or is_unwanted(os.path.relpath(entry, source)):
            continue
        with contextlib.suppress(FileNotFoundError):
            info = path.stat()
            # It may have been left out for a credential, so nothing is kept of its content.
            listed[entry] = (info.st_size, info.st_mtime_ns, None)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"snapshot": str(snapshot), "files": listed}))


@contextlib.contextmanager
def checking_reads(file: Path) -> Iterator[None]:
    """Within a block, make this process and its Python children fail to read a listed file that has changed."""
    check = submitted.start(str(file))
    setting = json.dumps([os.path.dirname(submitted.__file__), str(file)])
    try:
        with environ.replaced({submitted.VARIABLE: setting}):
            yield
    finally:
        # An audit hook cannot be removed, and the debug executor runs jobs in this process.
        check.is_active = False

"""A folder whose code, packages and inputs are made those of a recorded run, and how close it came to that.

`restore` syncs one. `rerun` also runs the recorded command. `bisect` mixes two runs in one. `diff --code` syncs two.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._code import frozen
from .._code.archive import SITE_PREFIX, member_of
from .._code.code_rule import CodeRule
from .._code.patch import untracked_notes
from .._compare.compare import compare
from .._compare.report import Diff
from .._compare.rule import Rule
from .._model.document import value_at
from .._sections.root import EnvironmentConfig
from .._storage.writers import open_run
from .._system import environ, unfinished
from .._system.errors import NshenvError, Progress, describe, log_progress
from .._system.files import MIB, PathLike, require_empty_folder
from .._system.text import encodable, printable
from .checkout import apply_patch, check_out, git, saved_commits
from .inputs import SLOW_TO_CHECK, Copy, RecordedFile
from .installers import capture_of
from .layout import OWN_PARTS, UNPACKED
from .plan import Plan

_LARGEST_COPIED = 256 * MIB
_CODE = ("git.commit_hash", "git.changes_sha256")
_BUILT = ("code", "python", "packages", "builds")
_MACHINE = ("platform", "accelerator")
"""A restore cannot change these. They are shown, and do not decide whether it matches."""


@dataclass(frozen=True)
class Restored:
    """What a restore built, and how close that is to the record.

    Example:
        restored = nshenv.restore("runs/monday", "../restored")
        if not restored.matches:
            print(restored.diff, *restored.notes)
    """

    code: Path
    venv: Path | None
    matches: bool
    """Whether code, Python, packages and the run's sources and inputs are as recorded; with `code_only`, the code."""
    diff: Diff
    """What still differs, the platform and the GPUs included."""
    notes: list[str]
    """What did not come back, and what to do about it."""
    command: str | None
    """The recorded command line, for the restored folders."""
    argv: list[str] | None = None
    """That command's arguments."""
    cwd: Path | None = None
    """The folder in which to run it."""
    variables: dict[str, str] = field(default_factory=dict)
    """The variables to set for it."""


class Workspace(Plan):
    """A plan that can be carried out. Until it is synced, nothing is changed."""

    head: str | None = None
    """The commit that a sync checked out, which may be a stand-in."""
    _patched: Sequence[str] = ()

    def sync(self, say: Progress = log_progress) -> None:
        """Build all that the plan says. A destination that a killed process left is started afresh."""
        is_new = not self.dest.exists()
        if not unfinished.is_abandoned(self.dest):
            require_empty_folder(self.dest)
        try:
            with unfinished.filling(self.dest):
                self._remove_own_parts()
                try:
                    self.sync_code(say)
                except BaseException:
                    # Leave the destination as it was, so that the command can be tried again.
                    with contextlib.suppress(OSError):
                        self._remove_own_parts()
                        (self.dest / unfinished.MARKER).unlink()
                        if is_new:
                            self.dest.rmdir()
                    raise
                self._add_code_that_git_lacks()
                self._captured = self.packages.build() if self.packages else capture_of(self)
                self._add_included_files()
                self._sync_recorded_files(say)
                self._link_old_virtualenv()
        except OSError as error:
            raise NshenvError(f"cannot restore into {self.dest}: {describe(error)}") from error
        shutil.rmtree(self.dest / UNPACKED, ignore_errors=True)

    def _remove_own_parts(self) -> None:
        for name in OWN_PARTS:
            part = self.dest / name
            if part.is_dir() and not part.is_symlink():
                shutil.rmtree(part)
            else:
                part.unlink(missing_ok=True)

    def unpack(self, say: Progress) -> None:
        if self.archive:
            say(f"Unpacking {self.archive.path}")
            self.unpacked.parent.mkdir(exist_ok=True)
            self.archive.extract(self.unpacked)
            if self.packages and (self.unpacked / "wheels").is_dir():
                shutil.copytree(self.unpacked / "wheels", self.wheels)

    # The code

    def sync_code(self, say: Progress) -> None:
        """Check out the recorded commit and apply the patch."""
        self.code.mkdir(parents=True)
        self.unpack(say)
        if self.checkout is None:
            return
        saved = saved_commits(self.unpacked, self.manifest)
        self.stand_ins = check_out(self.code, self.checkout, say, saved)
        self.head = self.checkout.commit and git(self.code, "rev-parse", "HEAD")
        if self.patch:
            self._patched = apply_patch(self.code, self.checkout, self.patch)

    def _add_from_pack(self, names: Iterable[str]) -> None:
        for name in names:
            self.copy_in(self.unpacked / member_of(name), self.place_of(name))

    def _add_code_that_git_lacks(self) -> None:
        """Add what the patch left out. Other files come after the packages, or they could count as changes."""
        self._add_from_pack(self.left_out.keys() & self.added)
        for file in self.files:
            if file.name in self.left_out:
                self.sync_file(file)
        if self.checkout is None and not any(file.is_source for file in self.files):
            # A run with no repository and no watch has no digests of its sources.
            self._add_from_pack(self.saved_sources())

    def _add_included_files(self) -> None:
        """Add what the run's snapshot has by `include` alone, such as an ignored build, if that is still here."""
        if self.run.pack or not self.snapshot or not frozen.is_snapshot(self.snapshot):
            return
        for name in frozen.read_manifest(self.snapshot).included:
            if (self.snapshot / name).is_file() and not os.path.lexists(self.code / name):
                self.copy_in(self.snapshot / name, self.code / name)

    def _link_old_virtualenv(self) -> None:
        """Link the new environment to where the old one lay in or beside the checkout, for scripts that name that."""
        old = self.record.python_executable
        if old is None or old.parent.name != "bin" or not old.is_relative_to(self.root.parent):
            return
        place = self.moved(old.parent.parent)
        is_free = not os.path.lexists(place) and not place.is_relative_to(self.dest / "outside")
        if self.has_environment and is_free and self.holds(place.parent):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(self.venv)

    # The sources and inputs

    def _put(self, file: RecordedFile, copy: Copy, target: Path) -> None:
        """Copy a recorded file or folder to its place. A large one is linked, unless the run wrote into it."""
        self.make_way_to(target)
        is_packed = copy.path.is_relative_to(self.unpacked)
        written = map(self.original, self.watched.written_folders or ())
        is_written = any(folder.is_relative_to(self.original(file.name)) for folder in written)
        may_link = copy == Copy(copy.path) and copy.path.exists() and not is_packed and not is_written
        if may_link and file.size > _LARGEST_COPIED and not os.path.lexists(target):
            target.symlink_to(copy.path.resolve())
            self._copied[target] = copy.path
            return
        for source, place in copy.files_as(target):
            self.copy_in(source, place)
            if not is_packed:
                self._copied[place] = source

    def sync_file(self, file: RecordedFile) -> str | None:
        """Put in place a source or an input. Return why that cannot be done."""
        target = self.place_of(file.name)
        if file.is_in_package:
            if not self.site_folders:
                return None
            target = self.site_folders[0] / file.name.removeprefix(SITE_PREFIX)
        if not file.count and not os.path.lexists(target):
            self.make_way_to(target)
            target.mkdir()
            return None
        if not file.has_digest:
            if self.checkout and target.is_file():
                return None  # The run edited it at once. The commit and the patch have it as it was.
            return "has no digest in the record, as when the run changed it, so it cannot be recognised"
        old = self.original(file.name)
        given = [new / old.relative_to(path) for path, new in self.given.items() if old.is_relative_to(path)]
        if not given and self.find_copy(file, target):
            return None
        packed = self.unpacked / member_of(file.name)
        elsewhere = given or self.original_places(file)
        # What the user named is not passed over for another copy.
        copy = self.find_copy(file, *(given or [packed, *elsewhere]))
        if copy is None:
            if file.is_compiled and target.exists():
                return None  # The install built it anew, and two builds of one source differ.
            if given and not any(place.exists() for place in given):
                return f"is not at {given[0]}"
            if not given and packed.exists():
                return "is not in the pack as it was recorded"
            altered = next(filter(Path.exists, [*elsewhere, target]), None)
            return f"differs from the recorded one at {altered}" if altered else "is missing"
        self._put(file, copy, target)
        return None if self.find_copy(file, target) else f"is not as recorded once it is in {target}"

    def _sync_recorded_files(self, say: Progress) -> None:
        self._add_from_pack(name for name in self.added if name not in self.left_out)
        for file in self.files:
            if not file.is_source and (self.is_code_only or file.name in self.provided):
                continue
            if file.size >= SLOW_TO_CHECK:
                say(f"Checking the input {file.name}")
            problem = self.sync_file(file)
            if problem and file.is_source:
                self.missing[file] = f"The source {file.name} {problem}"
            elif problem:
                advice = f"; put it back, or give rerun --input {file.name}=PATH" if file.has_digest else ""
                self.missing[file] = f"The input {file.name} {problem}{advice}"
        # Another tool's patch holds tracked files only.
        command = self.command() if self.patch and self.patch.is_plain else None
        if command and len(command.argv) > 1:
            script = command.argv[1]
            if script.endswith(".py") and not (command.cwd / script).exists():
                note = f"The script {script} was not tracked by git; wandb keeps a copy in its files/code"
                self.missing[RecordedFile(script, is_source=False)] = note

    # How close it is to its record, once it is synced

    def _compare(self, *more_kinds: str) -> Diff:
        ignored = ["run", "loaded_sources"]
        if self.checkout is None:
            ignored.append("git")
        rule = Rule(_CODE, tuple(ignored))
        if self.packages and self.has_environment:
            rule = Rule((*_BUILT, *more_kinds), (*ignored, *self.packages.unrestorable))
        return compare([self.run.facts, self._captured.facts], rule, ["recorded", "restored"])

    def has_recorded_environment(self) -> bool:
        """Return whether it has the run's code and, if they were to be restored, its packages."""
        if any(self.lost_code()) or self.lacks_environment():
            return False
        return self._compare().verdict == "same"

    def _untracked_not_restored(self) -> Iterator[str]:
        """Yield the run's untracked files, less those that came back and those already named."""
        accounted_for = set(encodable([*self._patched, *self.left_out]))
        rule = CodeRule(self.code)
        for path in value_at(self.run.document, "git", "untracked_files") or ():
            is_there = path in accounted_for or os.path.lexists(self.code / path)
            if not is_there and not rule.in_output_folder(path):
                yield path

    def _uncached_revisions(self) -> Iterator[str]:
        """Yield a message for each Hugging Face repository whose recorded revision is not in the cache here."""
        home = os.environ.get("HF_HOME") or f"{environ.cache_home()}/huggingface"
        cache = Path(os.environ.get("HF_HUB_CACHE") or f"{home}/hub")
        for name, revision in self.hub_revisions().items():
            if not any(cache.glob(f"*/snapshots/{os.path.basename(revision)}")):
                yield f"The Hugging Face cache here lacks revision {revision} of {name}; a download may give another"

    def result(self) -> Restored:
        uncached = list(self._uncached_revisions()) if not self.is_code_only else []
        notes = [*self.notes(), *uncached, *untracked_notes(self._untracked_not_restored())]
        command = self.command()
        return Restored(
            code=self.code,
            venv=self.venv if self.has_environment else None,
            matches=self.has_recorded_environment() and not self.missing and not uncached,
            diff=self._compare(*_MACHINE),
            notes=list(map(printable, notes)),
            command=command.as_text() if command else None,
            argv=command.argv if command else None,
            cwd=command.cwd if command else None,
            variables=command.variables if command else {},
        )


def restore(
    path: EnvironmentConfig | PathLike,
    dest: PathLike,
    *,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    patch: PathLike | bool = True,
    code_only: bool = False,
    installer: str | None = None,
) -> Restored:
    """Rebuild a run's code in `dest/code` and its packages in `dest/venv`, without asking.

    Installing runs the code of the packages that the record names. Raises `NshenvError` if the code
    cannot be restored; anything else that falls short is in the result, whose `matches` is then false.

    Args:
        path: A record, its file, a pack, a checkpoint, or a run's folder.
        repo: A clone or URL to fetch from, in place of the recorded checkout and remote.
        python: The interpreter to build on, in place of one of the recorded version.
        patch: The patch, if it is not beside the record; False restores the commit alone.
        installer: `"uv"` or `"pip"`, in place of the one that installed each package.

    Example:
        restored = nshenv.restore("runs/monday", "../restored")
        print(restored.command)
    """
    workspace = Workspace(open_run(path), dest, repo, python, installer, patch=patch, code_only=code_only)
    workspace.sync()
    restored = workspace.result()
    if not restored.matches:
        lines = [f"{workspace.dest} is not quite the recorded run.", restored.diff, *restored.notes]
        logging.getLogger("nshenv").warning("%s", "\n".join(str(line) for line in lines if line))
    return restored

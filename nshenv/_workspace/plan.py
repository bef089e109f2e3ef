"""What a workspace is to hold. Making the plan checks the whole record and changes nothing."""

import functools
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .._code import frozen
from .._code.archive import Archive
from .._code.patch import Patch, digest_in, left_out_notes, patch_path_for
from .._code.record_patch import patch_digest
from .._code.saved_code import SAVED_SUFFIX, has_no_repository, owner_of, saved_path_for
from .._code.secret_check import held_back_note
from .._probes.snapshot import live_code_warnings
from .._probes.variables import VARIABLE_KINDS
from .._secrets.redaction import MASK, redact
from .._sections.root import EnvironmentConfig
from .._storage.formats import wandb
from .._storage.requirements import requirements_of
from .._storage.run import Run
from .._system import unfinished
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike, require_empty_folder
from .._system.text import listing, printable
from .._system.untrusted import require_safe_value
from .checkout import Checkout
from .command import Command, PathMap
from .git import try_git
from .inputs import RecordedFile, recorded_files, secrets_read_by
from .installers import clean_variables
from .layout import UNPACKED, Layout, project_root, snapshot_of
from .package_plan import PackagePlan

PATCH = "record.patch"
"""The patch's name in a pack."""

_MAX_PATCH = 512 * MIB
_MAX_PROJECT_FILE = 64 * MIB
_FOLDERS_UP = 4


@dataclass
class Plan:
    """All that a workspace needs to know of a run."""

    run: Run
    layout: Layout
    files: list[RecordedFile]
    archive: Archive | None
    """The pack, or the code that was saved with the attempt."""
    given: Mapping[Path, Path]
    """The places that the user gave in place of the original run's."""
    checkout: Checkout | None = None
    """None for a run with no repository."""
    patch: Patch | None = None
    packages: PackagePlan | None = None
    """None if only the code is restored."""
    has_code: bool = True
    """False if only the packages are restored."""

    @property
    def record(self) -> EnvironmentConfig:
        return self.run.record

    @property
    def dest(self) -> Path:
        return self.layout.dest

    @property
    def manifest(self) -> dict[str, Any]:
        return self.archive.facts if self.archive else {}

    @property
    def has_packed_commit(self) -> bool:
        return bool(self.manifest.get("repositories"))

    @property
    def unpacked(self) -> Path:
        """Where the archive is unpacked. A bisect has two in one workspace."""
        name = os.fsencode(self.archive.path) if self.archive else b""
        return self.dest / UNPACKED / hashlib.sha256(name).hexdigest()[:8]

    @functools.cached_property
    def paths(self) -> PathMap:
        return PathMap(self.record, self.layout, self.given, self.layout.python)

    def command(self, *, has_python: bool = True) -> Command | None:
        """Return the run's command for the workspace; None if the record has none."""
        paths = self.paths if has_python else PathMap(self.record, self.layout, self.given, None)
        return paths.command()

    def runnable_command(self) -> Command:
        """Return the run's command for the workspace, or raise if the record does not hold it whole."""
        command = self.command()
        if command is None:
            raise NshenvError(
                "the record has no command, as `nshenv capture` wrote it; record a run with `nshenv run`"
            )
        if any(MASK in text for text in (*command.argv, *command.variables.values())):
            raise NshenvError(
                "a credential or a name in the command was masked, so it cannot be run as it is; "
                "use `nshenv restore`, and run the command that it prints with that filled in"
            )
        return command

    def variables_for(self, command: Command) -> dict[str, str]:
        """Return all the variables with which a command runs in the workspace."""
        venv = self.layout.venv
        dropped = {*VARIABLE_KINDS.kinds, *command.unset}
        inherited = {name: value for name, value in clean_variables().items() if name not in dropped}
        return {
            **inherited,
            **command.variables,
            "PATH": os.pathsep.join([str(venv / "bin"), *os.get_exec_path()]),
            "PWD": str(command.cwd),
            "VIRTUAL_ENV" if self.record.conda is None else "CONDA_PREFIX": str(venv),
            # For a script that calls `uv run`.
            "UV_PROJECT_ENVIRONMENT": str(venv),
            "UV_NO_SYNC": "1",
        }

    def names_in_manifest(self, key: str) -> list[str]:
        """Return one of the archive's lists of files; an empty one if it has no such list."""
        names = self.manifest.get(key, [])
        if not isinstance(names, list):
            raise NshenvError("refusing the pack: its manifest is damaged")
        return list(map(str, names))

    def project_file(self, name: str) -> bytes | None:
        """Return a file of the commit, if that can be had without fetching."""
        if self.archive and self.has_packed_commit:
            return self.archive.read(f"code/{name}", _MAX_PROJECT_FILE)
        code = self.checkout
        if not (code and code.commit and code.sources and os.path.isdir(code.sources[0])):
            return None
        shown = try_git(code.sources[0], "cat-file", "blob", f"{code.commit}:{name}")
        return None if shown.code else shown.out

    def lost_code(self, found: Collection[str] = ()) -> list[str]:
        """Return a message on each part of the code that cannot come back, other than the files in `found`."""
        if not self.has_code:
            return []
        lost = [f"In the run, {warning}" for warning in live_code_warnings(self.run.document)]
        if has_unknown_changes(self.run) and not (self.patch and self.patch.is_plain):
            lost.append("The run's checkout may have had uncommitted changes, which the record does not hold")
        present = {*found, *self.names_in_manifest("added")}
        unsaved = [name for name in self.names_in_manifest("incomplete") if name not in present]
        if unsaved:
            lost.append(f"This code was not saved: {listing(unsaved, 50)}")
        return lost

    def notes(self, found: Collection[str] = ()) -> list[str]:
        """Return what is known not to come back. `found` has the files that were found elsewhere after all."""
        notes = []
        present = {*found, *self.names_in_manifest("added")}
        if self.patch and self.patch.is_plain:
            notes.append("The run's patch holds tracked files only, so any untracked code is not restored")
        if self.patch:
            left_out = {path: state for path, state in self.patch.left_out.items() if path not in present}
            secrets = tuple(path for path in self.patch.secrets if path not in present)
            notes += left_out_notes(replace(self.patch, left_out=left_out, secrets=secrets))
        held = {*self.names_in_manifest("held_back"), *secrets_read_by(self.record)} - present
        if held and self.has_code:
            notes.append(held_back_note(sorted(held)))
        notes += self.lost_code(found)
        if self.packages:
            notes += self.packages.notes
        return list(dict.fromkeys(notes))

    def _fetch_step(self, folder: Path, code: Checkout | None) -> str:
        if code is None or not code.commit:
            return f"Create {folder}"
        sources = list(map(redact, code.sources))
        if code is self.checkout and self.archive:
            if self.has_packed_commit:
                sources.clear()
            sources.append(str(self.archive.path))
        where = " or ".join(sources) or "nowhere (no checkout and no remote is known)"
        return f"Fetch commit {code.commit[:12]} from {where} into {folder}"

    def steps(self) -> list[str]:
        """Return what will be done, for the user to approve."""
        steps = []
        if unfinished.is_abandoned(self.dest):
            steps.append(f"Remove what an unfinished restore left in {self.dest}")
        steps.append(self._fetch_step(self.layout.code, self.checkout))
        if self.packages:
            steps += (self._fetch_step(*item) for item in self.packages.checkouts.items())
        if self.checkout and self.checkout.submodules:
            steps.append(f"Fetch the submodules {listing(self.checkout.submodules)}")
        if self.patch:
            steps.append(f"Apply the uncommitted changes ({len(self.patch.body):,} bytes)")
        if self.packages:
            steps += self.packages.steps()
        names = listing(file.name for file in self.files if file.is_source or self.packages)
        if names:
            steps.append(f"Check the sources and inputs, and copy in those that are not there: {names}")
        return list(map(printable, steps))


def _files_near(run: Run, pattern: str) -> Iterator[Path]:
    """Yield the files that may belong to a record. A checkpoint has none right beside it."""
    folders = list(run.file.absolute().parents[:_FOLDERS_UP]) if run.file else []
    if run.record.base_dir:
        folders.append(run.record.base_dir)
    for folder in filter(os.path.isdir, folders):
        yield from sorted(folder.glob(pattern))


def _find_archive(run: Run) -> Archive | None:
    """Return the pack, or else the code that was saved with the attempt, if there is any."""
    if run.pack:
        return run.pack
    own = [saved_path_for(run.file)] if run.file else []
    for file in filter(Path.is_file, [*own, *_files_near(run, f"*{SAVED_SUFFIX}")]):
        try:
            saved = Archive(file)
        except NshenvError:
            continue  # The checkout or the remote may still serve.
        if saved.facts.get("owner") == owner_of(run.document):
            return saved
    return None


def _find_patch(run: Run, digest: str, given: PathLike | None) -> Patch:
    """Return the patch with this digest, or raise an error that says how to go on without it."""
    data = None
    file = patch_path_for(run.file) if run.file else Path(PATCH)
    if given:
        file = Path(given)
    else:
        plain = wandb.patch_of(run.file) if run.file else None
        if plain is not None and hashlib.sha256(plain).hexdigest() == digest:
            return Patch(digest, {}, plain, is_plain=True)
        if run.pack:
            data = run.pack.read(PATCH, _MAX_PATCH)
        candidates = [file, *_files_near(run, "*.patch")]
        if snapshot := snapshot_of(run.record):
            candidates.append(snapshot / frozen.PATCH)
        file = next((item for item in candidates if digest_in(item) == digest), file)
    if data is None and not file.is_file():
        raise NshenvError(
            f"the run had uncommitted changes, but their patch {file} is missing; "
            "give it with --patch, or restore the commit alone with --no-patch"
        )
    patch = Patch.read(file) if data is None else Patch.parse(data, file)
    if patch.changes_sha256 != digest:
        raise NshenvError(
            f"{file} is the patch of another record; give the right one with --patch, or use --no-patch"
        )
    return patch


def has_unknown_changes(run: Run) -> bool:
    """Return whether the run's checkout may have had changes that its record does not hold."""
    git = run.record.git
    if git is not None and (git.is_dirty is False or git.is_git_repo is False):
        return False
    return not run.facts.knows("git", "changes_sha256")


def names_code(run: Run) -> bool:
    """Return whether a record has code to restore: a commit or a patch, or sources that were in no repository."""
    if has_no_repository(run.document):
        return bool(_find_archive(run) or recorded_files(run.record))
    git = run.document.get("git") or {}
    return bool(git.get("commit_hash") or patch_digest(git))


def make_plan(
    run: Run,
    dest: PathLike,
    *,
    repo: PathLike | None = None,
    python: PathLike | None = None,
    patch: PathLike | bool = True,
    code_only: bool = False,
    packages_only: bool = False,
    installer: str | None = None,
    inputs: Mapping[str, PathLike] | None = None,
) -> Plan:
    """Return the plan for the arguments of `restore` or `rerun`, or raise if it cannot be carried out."""
    record = run.record
    folder = Path(os.path.abspath(dest))
    snapshot = snapshot_of(record)
    layout = Layout(project_root(record), folder, {snapshot: folder / "code"} if snapshot else {})
    given = {}
    for old, new in (inputs or {}).items():
        given[layout.original(os.path.expanduser(old))] = Path(os.path.abspath(new))
    plan = Plan(run, layout, recorded_files(record), _find_archive(run), given, has_code=not packages_only)
    if plan.has_code and not names_code(run):
        raise NshenvError(
            f"{run.name} names no commit, so there is no code to restore; `nshenv export` gives its packages"
        )
    if plan.has_code and record.git is not None and not has_no_repository(run.document):
        plan.checkout = Checkout.of(record.git, "git", repo)
    if record.python_packages:
        requirements_of(run.document)  # An unsafe record is refused as a whole, even for its code alone.
    if not unfinished.is_abandoned(folder):
        require_empty_folder(folder)
    digest = patch_digest(run.document.get("git"))
    if plan.checkout and digest and patch is not False:
        require_safe_value(digest, "commit", "git.changes_sha256")
        plan.patch = _find_patch(run, digest, None if patch is True else patch)
    if not code_only:
        submodules = plan.checkout.submodules if plan.checkout else {}
        plan.packages = PackagePlan(run, layout, submodules, plan.unpacked, python, installer)
        plan.packages.read_project(plan.project_file, [layout.root])
        plan.layout = replace(layout, moves={**layout.moves, **plan.packages.moves})
    return plan

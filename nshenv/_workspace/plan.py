"""What a workspace is to hold. Making the plan checks the whole record and changes nothing."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from .._code import frozen
from .._code.archive import Archive
from .._code.code_rule import is_named_like_secret
from .._code.patch import Patch, digest_in, left_out_notes, patch_path_for
from .._code.patch_builder import patch_digest
from .._code.saved_code import SAVED_SUFFIX, has_no_repository, owner_of, saved_path_for
from .._code.secret_check import held_back_note
from .._probes.invocation import VARIABLE_KINDS
from .._probes.snapshot import live_code_warnings
from .._secrets.redaction import MASK, redact
from .._storage.formats import wandb
from .._storage.requirements import requirements_of
from .._storage.run import Run
from .._system import unfinished
from .._system.arguments import require_safe_value
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike, require_empty_folder
from .._system.text import listing, printable
from .checkout import Checkout, try_git
from .inputs import RecordedFile, files_in, recorded_files
from .installers import clean_variables
from .layout import Command, Layout
from .packages import MAX_PROJECT_FILE, Packages

PATCH = "record.patch"
"""The patch's name in a pack."""

_MAX_PATCH = 512 * MIB
_FOLDERS_UP = 4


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


class Plan(Layout):
    """All that a workspace needs to know of a run, given the arguments of `restore` or `rerun`.

    Raises `NshenvError` if it cannot be carried out. Without `has_code`, only the packages are restored.
    """

    def __init__(
        self,
        run: Run,
        dest: PathLike,
        repo: PathLike | None = None,
        python: PathLike | None = None,
        installer: str | None = None,
        *,
        patch: PathLike | bool = True,
        code_only: bool = False,
        has_code: bool = True,
        inputs: Mapping[str, PathLike] | None = None,
        provided: Collection[str] = (),
    ) -> None:
        super().__init__(run, dest, inputs or {})
        self.has_code = has_code
        self.provided = provided
        """The inputs that earlier steps of a pipeline make."""
        self.archive = _find_archive(run)
        """The pack, or the code that was saved with the attempt."""
        self.manifest = self.archive.facts if self.archive else {}
        self.has_packed_commit = bool(self.manifest.get("repositories"))
        self.added = self._names_in_manifest("added")
        """The files in it that are put in place although the record has no digest of each."""
        self.held_back = self._names_in_manifest("held_back")
        self.incomplete = self._names_in_manifest("incomplete")
        if has_code and not names_code(run):
            raise NshenvError(
                f"{run.name} names no commit, so there is no code to restore; `nshenv export` gives its packages"
            )
        self.checkout: Checkout | None = None
        """None for a run with no repository."""
        if has_code and run.record.git is not None and not has_no_repository(run.document):
            advice = f"{Checkout.advice}, or name that clone with --repo"
            self.checkout = replace(Checkout.of(run.record.git, "git", repo), advice=advice)
        if run.record.python_packages:
            requirements_of(run.document)  # An unsafe record is refused as a whole, even for its code alone.
        if not unfinished.is_abandoned(self.dest):
            require_empty_folder(self.dest)
        self.patch = self._find_patch(patch)
        if self.checkout and self.patch and re.search(rb"(?m)^index 0{64}\.\.", self.patch.body):
            self.checkout = replace(self.checkout, patch_ids_are_sha256=True)
        self.left_out = self.patch.left_out if self.patch else {}
        """The changed files that the patch lacks."""
        self.stand_ins: dict[str, list[str]] = {}
        """After a sync, the files that each commit lacks which is not whole, by its submodule's path or ""."""
        self.missing: dict[RecordedFile, str] = {}
        """After a sync, a message for each source and input that is not as recorded."""
        self._copied: dict[Path, Path] = {}
        """The source of each file that a sync copied from elsewhere than the archive."""
        self.is_code_only = code_only
        self.packages: Packages | None = None
        """None also for a run in which no Python took part."""
        has_no_python = self.watched.watched_by == "library" and run.record.python_executable is None
        if not code_only and not has_no_python:
            self.has_environment = True
            submodules = self.checkout.submodules if self.checkout else {}
            self.packages = Packages(self, submodules, python, installer)
            self.packages.read_project(self._committed_file)

    def _find_patch(self, choice: PathLike | bool) -> Patch | None:
        """Return the run's patch, if it has one. If that is missing, the error says how to go on without it."""
        run = self.run
        digest = patch_digest(run.document.get("git"))
        if not self.checkout or not digest or choice is False:
            return None
        require_safe_value(digest, "commit", "git.changes_sha256")
        data = None
        if choice is True:
            plain = wandb.patch_of(run.file) if run.file else None
            if plain is not None and hashlib.sha256(plain).hexdigest() == digest:
                return Patch(digest, {}, plain, is_plain=True)
            if run.pack:
                data = run.pack.read(PATCH, _MAX_PATCH)
            candidates = [patch_path_for(run.file) if run.file else Path(PATCH), *_files_near(run, "*.patch")]
            if self.snapshot:
                candidates.append(self.snapshot / frozen.PATCH)
            file = next((item for item in candidates if digest_in(item) == digest), candidates[0])
        else:
            file = Path(choice)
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
        dropped = {*VARIABLE_KINDS.kinds, *command.unset}
        inherited = {name: value for name, value in clean_variables().items() if name not in dropped}
        return {**inherited, **command.variables, "PWD": str(command.cwd), **self.activating_variables()}

    def lacks_environment(self) -> bool:
        """Return whether the run's packages were to be installed, and no environment could be built for them."""
        return self.packages is not None and not self.has_environment

    def activating_variables(self) -> dict[str, str]:
        """Return the variables that make a command use the workspace's environment."""
        return {
            "PATH": os.pathsep.join([str(self.venv / "bin"), *os.get_exec_path()]),
            "VIRTUAL_ENV" if self.record.conda is None else "CONDA_PREFIX": str(self.venv),
            # For a script that calls `uv run`.
            "UV_PROJECT_ENVIRONMENT": str(self.venv),
            "UV_NO_SYNC": "1",
        }

    def _names_in_manifest(self, key: str) -> list[str]:
        """Return one of the archive's lists of files; an empty one if it has no such list."""
        names = self.manifest.get(key, [])
        if not isinstance(names, list):
            raise NshenvError("refusing the pack: its manifest is damaged")
        return list(map(str, names))

    def _committed_file(self, name: str) -> bytes | None:
        """Return a file of the commit, if that can be had without fetching."""
        if self.archive and self.has_packed_commit:
            return self.archive.read(f"code/{name}", MAX_PROJECT_FILE)
        code = self.checkout
        if not (code and code.commit and code.sources and os.path.isdir(code.sources[0])):
            return None
        shown = try_git(code.sources[0], "cat-file", "blob", f"{code.commit}:{name}")
        return None if shown.code else shown.out

    def secrets_read(self) -> list[str]:
        """Return the files, such as `.env`, that the run read and that its record names without a digest."""
        paths = (path for path in self.record.not_recorded or () if path.startswith("inputs."))
        names = (path.removeprefix("inputs.") for path in paths if not path.endswith(".sha256"))
        return [name for name in names if is_named_like_secret(name)]

    def hub_revisions(self) -> dict[str, str]:
        """Return the revision of each repository that the run took from the Hugging Face cache."""
        return {name: item.revision for name, item in (self.record.inputs or {}).items() if item.revision}

    def saved_sources(self) -> dict[str, Path]:
        """Return the unpacked files by their recorded names, for a run whose record lists no sources."""
        outside = {f"/{name}": file for name, file in files_in(self.unpacked / "outside").items()}
        return files_in(self.unpacked / "files") | outside

    def _found_elsewhere(self) -> dict[str, Path]:
        """Return the files that the archive and the patch left out and that were found on this machine, and where."""
        found = {}
        for name in sorted([*self.held_back, *self.incomplete, *self.left_out]):
            place = self.place_of(name)
            for target in self._copied.keys() & {place, *place.parents}:
                found[name] = self._copied[target] / place.relative_to(target)
        return found

    def lost_code(self) -> Iterator[str]:
        """Yield a message on each part of the code that cannot come back."""
        if not self.has_code:
            return
        yield from (f"In the run, {warning}" for warning in live_code_warnings(self.run.document))
        if has_unknown_changes(self.run) and not (self.patch and self.patch.is_plain):
            yield "The run's checkout may have had uncommitted changes, which the record does not hold"
        if unsaved := sorted(set(self.incomplete).difference(self._found_elsewhere(), self.added)):
            yield f"This code was not saved: {listing(unsaved, 50)}"
        if lacking := listing((name for names in self.stand_ins.values() for name in names), 50):
            yield f"The saved commit lacks {lacking}, so a new commit of the rest stands in for it"

    def notes(self) -> list[str]:
        """Return what is known so far not to come back, or not from the run's own files."""
        found = self._found_elsewhere()
        notes = [f"{name} was not saved with the run, so it was copied from {found[name]}" for name in found]
        present = {*found, *self.added}
        if self.patch and self.patch.is_plain:
            notes.append("The run's patch holds tracked files only, so any untracked code is not restored")
        if self.patch:
            left_out = {path: state for path, state in self.left_out.items() if path not in present}
            secrets = tuple(path for path in self.patch.secrets if path not in present)
            notes += left_out_notes(replace(self.patch, left_out=left_out, secrets=secrets))
        held = {*self.held_back, *self.secrets_read()} - present
        if held and self.has_code:
            notes.append(held_back_note(sorted(held)))
        notes += self.lost_code()
        if self.packages:
            notes += self.packages.notes
        return list(dict.fromkeys([*notes, *self.missing.values()]))

    def _fetch_step(self, folder: Path, code: Checkout | None) -> str:
        if code is None or not code.commit:
            return f"Create {folder}"
        sources = [] if code is self.checkout and self.has_packed_commit else list(map(redact, code.sources))
        if code is self.checkout and self.archive:
            sources.append(str(self.archive.path))
        where = " or ".join(sources) or "nowhere (no checkout and no remote is known)"
        return f"Fetch commit {code.commit[:12]} from {where} into {folder}"

    def steps(self) -> list[str]:
        """Return what will be done, for the user to approve."""
        steps = []
        if unfinished.is_abandoned(self.dest):
            steps.append(f"Remove what an unfinished restore left in {self.dest}")
        steps.append(self._fetch_step(self.code, self.checkout))
        if self.checkout and self.checkout.submodules:
            steps.append(f"Fetch the submodules {listing(self.checkout.submodules)}")
        if self.patch:
            steps.append(f"Apply the uncommitted changes ({len(self.patch.body):,} bytes)")
        if self.packages:
            steps += (self._fetch_step(*item) for item in self.packages.checkouts.items())
            steps += self.packages.steps()
        needed = (file for file in self.files if file.name not in self.provided)
        names = listing(file.name for file in needed if file.is_source or not self.is_code_only)
        if names:
            steps.append(f"Check the sources and inputs, and copy in those that are not there: {names}")
        return list(map(printable, steps))

"""What a restore will do. Making the plan checks the whole record and changes nothing."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._code import commands
from .._code.archive import Archive
from .._code.patch import Patch, left_out_notes
from .._code.record_patch import patch_digest
from .._code.saved_code import has_no_repository
from .._code.secret_check import held_back_note
from .._model.knowledge import is_unknown
from .._probes.snapshot import live_code_warnings
from .._secrets.redaction import redact
from .._sections.root import EnvironmentConfig
from .._storage.requirements import (
    requirements_of,
)
from .._storage.save import to_document
from .._system import unfinished
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike, require_empty_folder
from .._system.text import listing, printable
from .._system.time_limit import deadline_in
from .._system.untrusted import require_safe_value
from .command import Command, Mover
from .fetch import Code
from .indexes import indexes_of, project_name
from .layout import Layout, project_root
from .needs import needs_of, secrets_read_by
from .origin import Origin
from .package_plan import PackagePlan, has_lost_origins, plan_packages

_MAX_PROJECT_FILE = 64 * MIB


@dataclass
class Plan:
    """All that a restore needs to know, as data."""

    record: EnvironmentConfig
    layout: Layout
    code: Code | None
    """None for a run with no repository."""
    patch: Patch | None = None
    archive: Archive | None = None
    """The pack, or the code that was saved with the attempt."""
    packages: PackagePlan | None = None
    """None if only the code is restored."""
    given: Mapping[Path, Path] = field(default_factory=dict)
    """The places that the user gave in place of the original run's."""
    notes: list[str] = field(default_factory=list)
    """What is known beforehand not to come back."""
    is_incomplete: bool = False
    """Whether some of that is code, so that the result cannot match."""
    stand_ins: dict[str, list[str]] = field(default_factory=dict)
    """Once the code is fetched: what each commit lacks that could not be made whole, by its submodule's path."""

    @property
    def dest(self) -> Path:
        return self.layout.dest

    @property
    def has_packed_commit(self) -> bool:
        return self.archive is not None and bool(self.archive.facts.get("repositories"))

    def names_in_manifest(self, key: str) -> list[str]:
        """Return one of the archive's lists of files; an empty one if it has no such list."""
        names = self.archive.facts.get(key, []) if self.archive else []
        if not isinstance(names, list):
            raise NshenvError("refusing the pack: its manifest is damaged")
        return list(map(str, names))

    def command(self, python: str | None) -> Command | None:
        """Return the run's command for the restored folders and this interpreter; None if the record has none."""
        return Mover(self.record, self.layout, self.given, python).command()

    def _code_steps(self) -> Iterator[str]:
        dependencies = self.packages.dependencies if self.packages else {}
        for folder, code in {self.layout.code: self.code, **dependencies}.items():
            sources = list(map(redact, code.sources)) if code else []
            if code is self.code and self.archive:
                sources = (
                    [str(self.archive.path)] if self.has_packed_commit else [*sources, str(self.archive.path)]
                )
            where = " or ".join(sources) or "nowhere (no checkout and no remote is known)"
            yield (
                f"Fetch commit {code.commit[:12]} from {where} into {folder}"
                if code and code.commit
                else f"Create {folder}"
            )
        if self.code and self.code.submodules:
            yield f"Fetch the submodules {listing(self.code.submodules)}"
        if self.patch:
            yield f"Apply the uncommitted changes ({len(self.patch.body):,} bytes)"

    def steps(self) -> list[str]:
        """Return what will be done, for the user to approve."""
        steps = (
            [f"Remove what an unfinished restore left in {self.dest}"]
            if unfinished.is_abandoned(self.dest)
            else []
        )
        steps += self._code_steps()
        steps += self.packages.steps(self.record, self.dest) if self.packages else ()
        needs = [need.name for need in needs_of(self.record, self.layout) if need.is_source or self.packages]
        if needs:
            steps.append(
                f"Check the sources and inputs, and copy in those that are not there: {listing(needs)}"
            )
        return list(map(printable, steps))

    def learn_from_project(self, read: Callable[[str], bytes | None], roots: list[Path]) -> None:
        """Take the project's indexes from its files, and its own name if the record has lost where that came from."""
        assert self.packages is not None
        self.packages.indexes = indexes_of(read, roots)
        name = project_name(read) if has_lost_origins(self.record) else None
        # An index may well have a stranger's package of that name.
        if name and any(item.name == name for item in self.packages.requirements):
            self.packages.requirements = [item for item in self.packages.requirements if item.name != name]
            self.packages.projects[name] = self.layout.code, True

    def project_file(self, name: str) -> bytes | None:
        """Return a file of the commit, if that can be had without fetching."""
        if self.archive and self.has_packed_commit:
            return self.archive.read(f"code/{name}", _MAX_PROJECT_FILE)
        if (
            self.code is None
            or not self.code.commit
            or not self.code.sources
            or not os.path.isdir(self.code.sources[0])
        ):
            return None
        shown = commands.start(self.code.sources[0], "cat-file", "blob", f"{self.code.commit}:{name}").finish(
            deadline_in(60)
        )
        return None if shown.code else shown.out


def has_unknown_changes(record: EnvironmentConfig) -> bool:
    """Return whether the run's checkout may have had changes that its record does not hold."""
    is_clean = record.git is not None and (record.git.is_dirty is False or record.git.is_git_repo is False)
    return not is_clean and is_unknown(record, "git", "changes_sha256")


def names_code(origin: Origin) -> bool:
    """Return whether a record has code to restore: a commit or a patch, or sources that were in no repository."""
    record, section = origin.record, origin.record.git
    if has_no_repository(to_document(record)):
        return bool(origin.archive() or needs_of(record, Layout(project_root(record), Path())))
    return section is not None and bool(section.commit_hash or patch_digest(to_document(record)["git"]))


def _code_of(origin: Origin, repo: PathLike | None) -> Code | None:
    if not names_code(origin):
        raise NshenvError(
            f"{origin.name} names no commit, so there is no code to restore; `nshenv export` gives its packages"
        )
    section = origin.record.git
    if section is None or has_no_repository(to_document(origin.record)):
        return None
    return Code.of(section, "git", os.fspath(repo) if repo else None)


def _note_what_is_lost(plan: Plan) -> None:
    record = plan.record
    lost = [f"In the run, {warning}" for warning in live_code_warnings(record)]
    if plan.patch and plan.patch.is_plain:
        plan.notes.append("The run's patch holds tracked files only, so any untracked code is not restored")
    elif has_unknown_changes(record):
        lost.append("The run's checkout may have had uncommitted changes, which the record does not hold")
    added = set(plan.names_in_manifest("added"))
    incomplete = [name for name in plan.names_in_manifest("incomplete") if name not in added]
    if incomplete:
        lost.append(f"This code was not saved: {listing(incomplete, 50)}")
    plan.is_incomplete = bool(lost)
    if plan.patch:
        left_out = {path: state for path, state in plan.patch.left_out.items() if path not in added}
        secrets = tuple(path for path in plan.patch.secrets if path not in added)
        plan.notes += left_out_notes(replace(plan.patch, left_out=left_out, secrets=secrets))
    held = {*plan.names_in_manifest("held_back"), *secrets_read_by(record)} - added
    if held:
        plan.notes.append(held_back_note(sorted(held)))
    plan.notes += lost


def make_plan(
    source: EnvironmentConfig | PathLike | Origin,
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
    origin = source if isinstance(source, Origin) else Origin.open(source)
    record, folder, archive = origin.record, Path(os.path.abspath(dest)), origin.archive()
    snapshot = record.snapshot.snapshot_dir if record.snapshot is not None else None
    layout = Layout(project_root(record), folder, {snapshot: folder / "code"} if snapshot else {})
    plan = Plan(record, layout, None if packages_only else _code_of(origin, repo), archive=archive)
    # An unsafe record is refused as a whole.
    needs_of(record, layout)
    if record.python_packages:
        requirements_of(to_document(record))
    if not unfinished.is_abandoned(folder):
        require_empty_folder(folder)
    plan.given = {
        layout.original(os.path.expanduser(old)): Path(os.path.abspath(new))
        for old, new in (inputs or {}).items()
    }
    if plan.code and patch_digest(to_document(record)["git"]) and patch is not False:
        digest = require_safe_value(patch_digest(to_document(record)["git"]), "commit", "git.changes_sha256")
        plan.patch = origin.patch(digest, None if patch is True else patch)
    if not packages_only:
        _note_what_is_lost(plan)
    if not code_only:
        packed = origin.pack.facts if origin.pack else {}
        code = plan.code or Code(None, [], None)
        plan.packages = plan_packages(record, layout.root, folder, code, packed, python, installer)
        plan.learn_from_project(plan.project_file, [layout.root])
        plan.layout = Layout(layout.root, folder, {**layout.moves, **plan.packages.moves})
        plan.notes += plan.packages.notes
    return plan

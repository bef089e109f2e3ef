"""`pack`: the one zip that holds all that a run needs. Each file is checked for credentials on its way in."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

from .._code import commands, patch_builder
from .._code.archive import MAX_SIZE, RECORD, ArchiveWriter, member_of
from .._code.code_rule import CodeRule
from .._code.patch import Patch
from .._code.saved_code import Freezer
from .._code.secret_check import Candidate, held_back
from .._code.worktree import Limits
from .._model.document import Document, to_json
from .._probes.inputs import Project, as_paths
from .._probes.metadata import local_path
from .._secrets.redaction import own_secrets
from .._sections.git import GitRepositoryConfig
from .._sections.root import EnvironmentConfig
from .._sections.subclass_reading import masked
from .._sections.table import FIELDS
from .._storage.requirements import OWN_NAME, folder_within
from .._storage.run import Source
from .._system.errors import NshenvError, Progress, log_progress
from .._system.files import MIB, PathLike, read_bytes, writing
from .._system.text import encodable, listing, printable
from .._system.time_limit import deadline_in
from . import wheels
from .anonymous import Author
from .checkout import Checkout, changes_in, check_out, git, nobodys_commit, try_git
from .inputs import SLOW_TO_CHECK, files_in, project_root, recorded_files
from .packages import editable_folder, folder_in_checkout
from .pipeline import Step, member_of_step, steps_to
from .plan import PATCH, Plan
from .repeats import member_of_output, output_in_place
from .workspace import Workspace

_MAX_PROJECT_FILE = 10 * MIB
_ROOM_FOR_OUTPUTS = 16 * MIB
_FORMAT_WITH_PRESENT_MASKS = 3
_GIVEN_TO_RUN = ("command", "arguments", "variables")
_NOT_SAVED = "it was not saved with the run"
_HELD_BACK = "it holds a credential, or is encrypted in git; --input takes it"

_log = logging.getLogger("nshenv")


class LeftOut(NamedTuple):
    """What a pack lacks."""

    with_reasons: list[str]
    needed: list[str]
    """The names of those without which it cannot be rerun."""


def _masked_again(document: Document) -> Document:
    """Return a record without the credentials that earlier releases let through, such as that of `--token_hf`."""
    if (document.get("schema_version") or 0) >= _FORMAT_WITH_PRESENT_MASKS:
        return document
    secrets = own_secrets()
    users_fields = document.keys() - set(FIELDS.top)
    result = dict(document)
    for name in document.keys() & {"argv", "params", "environment_variables", *users_fields}:
        result[name] = masked(name, document[name], secrets)
    if run := document.get("run"):
        result["run"] = run | {name: masked(name, run[name], secrets) for name in run.keys() & _GIVEN_TO_RUN}
    return result


def _project_as_recorded(name: str, folder: Path, plan: Plan) -> Path | None:
    """Return a folder with an editable install's code as it was: the live one, or a checkout of its commit."""
    if (plan.unpacked / "projects" / name).is_dir():
        return plan.unpacked / "projects" / name
    then = (plan.record.python_packages or {})[name].git
    if then is None:
        return folder if folder.is_dir() else None
    if folder.is_dir():
        now = GitRepositoryConfig.from_current_environment(folder)
        if now.commit_hash == then.commit_hash and now.changes_sha256 == then.changes_sha256:
            return folder
    inner = folder_within(plan.run.document["python_packages"][name], then.root, name)
    if then.changes_sha256 or inner is None:
        return None
    new = plan.dest / "editable" / name
    with contextlib.suppress(NshenvError):
        check_out(new, Checkout.of(then, f"python_packages.{name}.git"), lambda _: None, {})
        return new / inner
    return None


class _Packer:
    """Fills one pack. Every file passes `_hold_back`, or the same check within `Freezer` or the patch's builder."""

    def __init__(self, zip: ArchiveWriter, plan: Plan, given: list[Path], anonymous: bool) -> None:
        self._zip = zip
        self._plan = plan
        self._given = given
        self._author = Author(plan.run) if anonymous else None
        self._name_of = Project((str(plan.root),)).name_of
        self._on_purpose = {self._name_of(str(path)): path for path in given if path.is_file()}
        """The files that the user named themselves, which go in unchecked. Those in a named folder do not."""
        self._unchecked = {*map(member_of, self._on_purpose), *(f"code/{name}" for name in self._on_purpose)}
        self._held_back = list(plan.held_back)
        self._left_out: defaultdict[str, list[str]] = defaultdict(list, {_HELD_BACK: self._held_back})
        """All that the pack lacks, by the reason."""
        self._incomplete = set(plan.incomplete)
        """The code that it lacks, other than what its patch and its commits name."""
        self._outputs: set[str] = set()
        self._added: set[str] = set()
        """The files that a restore is to put in place although the record has no digest of each."""

    def _add(self, member: str, content: bytes | Path, is_executable: bool = False) -> None:
        is_on_purpose = member in self._unchecked
        if self._author and member.startswith("outside/"):
            member = "outside" + self._author.path(member.removeprefix("outside"))
        if self._author and not is_on_purpose and member not in self._zip:
            self._author.look_at_file(member, content)
        self._zip.add(member, content, is_executable)

    def _hold_back(self, candidates: Iterable[Candidate], package: str = "") -> set[str]:
        """Return the names of the files that must stay out, and note them. They may be those of a `package`."""
        unasked = (item for item in candidates if package or item.name not in self._on_purpose)
        names = held_back(unasked, deadline_in(commands.TIME_OUTSIDE_A_JOB))
        self._held_back += (f"{name} of {package}" if package else name for name in names)
        return set(names)

    def _add_checked(self, files: dict[str, Path]) -> list[str]:
        """Add files, given by their recorded names, unless they are held back. Return those that went in."""
        # Whether git encrypts a file shows in the original checkout or, if that is gone, in the restored one.
        places = {name: [self._plan.original(name), self._plan.place_of(name)] for name in files}
        held = self._hold_back(Candidate(name, files[name], places[name]) for name in files)
        kept = [name for name in files if name not in held]
        for name in kept:
            self._add(member_of(name), files[name], os.access(files[name], os.X_OK))
        return kept

    # The record and the code

    def _squash(self) -> str:
        """Replace the workspace's repositories by one with a single commit of nobody's. Return its id."""
        code = self._plan.code
        for name in self._plan.left_out.keys() & self._on_purpose.keys():
            self._plan.copy_in(self._on_purpose[name], code / name)
        files = {name: file for name, file in files_in(code).items() if not file.is_symlink()}
        held = self._hold_back(Candidate(name, file, [file]) for name, file in files.items())
        for name in held:
            files[name].unlink()
        unsaved = self._plan.left_out.keys() - self._on_purpose.keys()
        self._incomplete.update(held, unsaved, *self._plan.stand_ins.values())
        for repository in list(code.rglob(".git")):
            shutil.rmtree(repository, ignore_errors=True)
        git(code, "init", "--quiet")
        git(code, "add", "--all", "--force", settings=["core.autocrlf=false"])
        commit = nobodys_commit(code)
        git(code, "update-ref", "HEAD", commit)
        return commit

    def _checked_patch(self, patch: Patch) -> Patch:
        """Return the patch without what is held back. An older nshenv, or another tool, may have made it."""
        limits = Limits(MAX_SIZE, MAX_SIZE)
        deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
        checked = patch_builder.build(changes_in(self._plan.code, limits), limits, deadline, self._on_purpose)
        if not checked.secrets:
            return patch
        if patch.is_plain:
            raise NshenvError(
                f"the run's patch holds credentials in {listing(checked.secrets)}, and another tool's patch "
                "can only be packed whole; to do that on purpose, name those files with --input"
            )
        secrets = tuple(sorted({*patch.secrets, *checked.secrets}))
        return replace(patch, body=checked.body, left_out=patch.left_out | checked.left_out, secrets=secrets)

    def _add_patch(self, patch: Patch) -> None:
        if not self._author:
            patch = self._checked_patch(patch)
            self._add(PATCH, patch.to_bytes())
        for name in sorted(patch.left_out.keys() - self._on_purpose.keys()):
            self._left_out[_HELD_BACK if name in patch.secrets else _NOT_SAVED].append(name)

    def add_record_and_code(self) -> dict[str, Any]:
        """Add the record, the patch, and the commit of the checkout and of each submodule. Return those commits."""
        plan = self._plan
        document = plan.run.document
        if self._author:
            document = self._author.without_author(plan.run, self._squash() if plan.checkout else None)
        self._zip.add(RECORD, to_json(_masked_again(document)).encode())
        if plan.checkout is None:
            sources = plan.saved_sources() if not plan.run.facts.is_watched else {}
            self._incomplete |= sources.keys() - self._add_checked(sources)
            return {}
        if plan.patch:
            self._add_patch(plan.patch)
        deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
        freezer = Freezer(plan.code, self._add, deadline, with_lfs_files=True, allowed=self._on_purpose)
        if self._author:
            return {"": freezer.freeze("", "HEAD")}
        repositories = {}
        for name in ["", *plan.checkout.submodules] if plan.checkout.commit else plan.checkout.submodules:
            entry = freezer.freeze(name, git(plan.code / name, "rev-parse", "HEAD"))
            for path in plan.stand_ins.get(name, ()):
                entry |= {"commit": None, "missing": [*entry["missing"], path]}
                self._left_out[_NOT_SAVED].append(path)
            repositories[name] = entry
        self._held_back += freezer.held_back
        return repositories

    # The packages that came from the author's own disk

    def _add_wheel(self, name: str) -> str | None:
        """Add a wheel of a package: made of its installed files, else the one that it came from. Return its name."""
        package = (self._plan.record.python_packages or {})[name]
        source = local_path(package.url)
        if earlier := self._plan.manifest.get("wheels", {}).get(name):
            source = self._plan.unpacked / "wheels" / os.path.basename(earlier)
        whole = None
        files = wheels.installed_files(name, package)
        if not files and source and source.suffix == ".whl" and source.is_file():
            whole = (source.name, read_bytes(source))
            files = wheels.files_in(source)
        if not files:
            return None
        held = self._hold_back((Candidate(path, content) for path, (content, _) in files.items()), name)
        for path in held:
            self._incomplete.add(f"{path} of {name}")
            del files[path]
        wheel, content = whole if whole and not held else wheels.wheel_of(files)
        self._add(f"wheels/{wheel}", content)
        return wheel

    def _add_project(self, name: str, folder: Path) -> None:
        """Add the files that git tracks or does not ignore; without git, all but generated ones."""
        listed = try_git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").out
        rule = CodeRule(folder)
        files = {}
        for path in sorted(os.fsdecode(listed).split("\0")[:-1]) or files_in(folder):
            if not (folder / path).is_file() or rule.in_output_folder(path):
                continue
            if (folder / path).stat().st_size > _MAX_PROJECT_FILE:
                self._left_out["too large"].append(f"{path} of {name}")
            else:
                files[path] = folder / path
        held = self._hold_back((Candidate(path, file, [file]) for path, file in files.items()), name)
        for path, file in files.items():
            if path not in held:
                self._add(f"projects/{name}/{path}", file, os.access(file, os.X_OK))

    def add_packages(self) -> dict[str, Any]:
        """Add each package from a local path; to an anonymous pack, from any URL. Return the manifest's entries."""
        added_wheels = {}
        projects = []
        for name, package in (self._plan.record.python_packages or {}).items():
            folder = editable_folder(package)
            is_in_checkout = folder_in_checkout(name, self._plan)
            is_wanted = local_path(package.url) or (self._author and package.url)
            if not is_wanted or name == OWN_NAME or (folder and is_in_checkout):
                continue
            if folder and (source := _project_as_recorded(name, folder, self._plan)):
                self._add_project(name, source)
                projects.append(name)
            elif not folder and (wheel := self._add_wheel(name)):
                added_wheels[name] = wheel
            elif not is_in_checkout:
                reason = f"it is gone from {package.url}, or has changed since the run"
                self._left_out[reason].append(f"the package {name}")
        return {"wheels": added_wheels, "projects": projects}

    # The sources and inputs

    def add_recorded_files(self, room: int, say: Progress) -> None:
        """Add the sources and inputs that the code does not hold, the smallest first."""
        plan = self._plan
        for file in sorted(plan.files, key=lambda file: file.size):
            is_in_checkout = plan.checkout and not file.is_in_package
            if (
                not file.count
                or file.name in plan.provided
                or (is_in_checkout and plan.find_copy(file, plan.place_of(file.name)))
            ):
                continue
            is_given = any(map(plan.original(file.name).is_relative_to, self._given))
            size = 0 if is_given else file.size
            if size > room or not self._zip.has_room(size, file.count):
                self._left_out["too large; see --max-input-size"].append(file.name)
                continue
            if file.size >= SLOW_TO_CHECK:
                say(f"Checking {file.name}")
            packed = plan.unpacked / member_of(file.name)
            if copy := plan.find_copy(file, packed, *plan.original_places(file), *self._on_purpose.values()):
                room -= size
                files = {name.as_posix(): source for source, name in copy.files_as(Path(file.name))}
                kept = self._add_checked(files)
                if len(kept) < len(files):
                    self._added.update(kept)  # The folder's digest no longer finds them.
            elif is_given and not file.has_digest:
                _log.warning("%s is packed as it is now, and may have changed", printable(file.name))
            elif file.name not in self._held_back:
                self._left_out["it is gone, or has changed since the run"].append(file.name)
        self._held_back += plan.secrets_read()
        for name, revision in plan.hub_revisions().items():
            self._left_out[f"revision {revision}, on the hub"].append(name)

    def add_outputs(self) -> None:
        """Add the small outputs, and those that the user named, so that a rerun can measure how far off it is."""
        plan = self._plan
        room = 0 if self._author else _ROOM_FOR_OUTPUTS
        found = {}
        for name, digest in (plan.watched.outputs or {}).items():
            member = member_of_output(name, digest)
            if plan.run.pack and member in plan.run.pack.paths and not (plan.unpacked / member).exists():
                (plan.unpacked / member).parent.mkdir(exist_ok=True)
                plan.run.pack.extract_one(member, plan.unpacked / member)
            places = [place for place in (plan.unpacked / member, plan.original(name)) if place.is_file()]
            if places:
                found[name] = (places[0].stat().st_size, places[0], member)
        for name, (size, file, member) in sorted(found.items(), key=lambda item: item[1]):
            is_given = any(map(plan.original(name).is_relative_to, self._given))
            if not (is_given or size <= room) or not self._zip.has_room(size, 1):
                continue
            is_as_left = file.is_relative_to(plan.unpacked) or output_in_place(plan, name)
            deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
            if not is_as_left:
                continue
            if not held_back([Candidate(name, file, [plan.original(name)])], deadline):
                room -= size * (not is_given)
                self._add(member, file)
                self._outputs.add(name)
            elif not is_given:
                self._left_out["it is an output that holds a credential"].append(name)

    def add_given_files(self) -> None:
        """Add what the user named, and what was added to the pack from which this one is made."""
        files = {name: self._plan.unpacked / member_of(name) for name in self._plan.added}
        for path in self._given:
            for file in [path] if path.is_file() else files_in(path).values():
                if self._name_of(str(file)) not in self._outputs:
                    files[self._name_of(str(file))] = file
        self._added.update(self._add_checked(files))

    def without_author(self, value: Any) -> Any:
        """Return data with its paths spelled as in the pack's record."""
        return self._author.scrubbed(json.loads(json.dumps(value))) if self._author else value

    def _is_needed(self, name: str) -> bool:
        """Return whether a rerun cannot do without something. It has the variables of a `.env` from the record."""
        plan = self._plan
        if name in plan.secrets_read():
            return ".env" not in os.path.basename(name)
        return name.startswith("the package ") or any(
            f"{name}/".startswith(f"{file.name}/") for file in plan.files
        )

    def finish(self, entries: dict[str, Any]) -> LeftOut:
        """Add the manifest, and return what is left out. Raise if the pack was to be anonymous and is not."""
        held = self._left_out[_HELD_BACK] = sorted(set(self._held_back) - self._added)
        self._left_out[_NOT_SAVED] += sorted(self._incomplete.difference(held, self._added))
        by_reason = {reason: dict.fromkeys(names) for reason, names in self._left_out.items() if names}
        left_out = [f"{name} ({reason})" for reason, names in by_reason.items() for name in names]
        lists = {"added": sorted(self._added), "held_back": held, "incomplete": sorted(self._incomplete)}
        lists["left_out"] = left_out
        if self._author:
            lists = {key: list(map(self._author.paths_in, names)) for key, names in lists.items()}
            self._author.look_at_json("the manifest's ", encodable(lists))
            self._author.require_unnamed()
        self._zip.finish(entries | lists)
        for reason, names in by_reason.items():
            each = "each: " if len(names) > 1 else ""
            _log.warning("The pack leaves out: %s (%s%s)", listing(names, 50), each, reason)
        return LeftOut(
            left_out, [name for names in by_reason.values() for name in names if self._is_needed(name)]
        )


def _reads(step: Step, path: Path) -> bool:
    """Return whether a step read a file or folder, or something within or above it."""
    root = project_root(step.run.record)
    read = (root / file.name for file in recorded_files(step.run.record))
    return any(item.is_relative_to(path) or path.is_relative_to(item) for item in read)


def write_pack(
    record: Source, path: Path, inputs: Any, room: int, anonymous: bool, overwrite: bool, say: Progress
) -> LeftOut:
    """Write a pack, and return what it leaves out. That of a pipeline is its last step's, with the others' in it."""
    if path.suffix == ".json":
        raise NshenvError(f"a pack is a zip, and {path} is named as a record is; name it {path.stem}.zip")
    given = [Path(item) for item in as_paths(inputs)]
    for item in given:
        if not (item.is_file() or item.is_dir()):
            raise NshenvError(f"cannot add {item} to the pack: there is no such file or folder")
        if Path(os.path.abspath(path)).is_relative_to(item):
            raise NshenvError(f"cannot add {item} to a pack that is written into it; write that elsewhere")
    left_out = LeftOut([], [])

    def fill(file: IO[bytes], step: Step, folder: Path, earlier: Sequence[Path]) -> None:
        # The code is that of a real workspace, so it is the record's.
        workspace = Workspace(step.run, folder, code_only=True, provided=step.provided)
        workspace.sync_code(say)
        # What the user names goes to the steps that read it, or else to the last.
        own = [
            item
            for item in given
            if _reads(step, item) or (step is steps[-1] and not any(_reads(other, item) for other in steps))
        ]
        with contextlib.closing(ArchiveWriter(file)) as archive:
            packer = _Packer(archive, workspace, own, anonymous)
            say(f"Packing the code of {step.run.name}")
            entries: dict[str, Any] = {"repositories": packer.add_record_and_code()}
            say("Packing the packages from local paths")
            entries |= packer.add_packages()
            say("Packing the sources and inputs")
            packer.add_recorded_files(room, say)
            packer.add_outputs()
            packer.add_given_files()
            for index, inner in enumerate(earlier):
                archive.add(member_of_step(index), inner)
            if earlier:
                entries["steps"] = packer.without_author([item.provided for item in steps])
            for whole, part in zip(left_out, packer.finish(entries), strict=True):
                whole += part

    with tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        steps = steps_to(record, Path(scratch))
        with writing(path, overwrite=overwrite) as file:
            packs = [Path(scratch, f"pack-{index}.zip") for index in range(len(steps) - 1)]
            for step, inner in zip(steps, packs, strict=False):
                with open(inner, "wb") as inner_file:
                    fill(inner_file, step, inner.with_suffix(""), ())
            fill(file, steps[-1], Path(scratch, "restored"), packs)
    return left_out


def pack(
    record: EnvironmentConfig | PathLike,
    path: PathLike,
    *,
    anonymous: bool = False,
    max_input_size: int = 100 * MIB,
    inputs: PathLike | Iterable[PathLike] = (),
    overwrite: bool = False,
) -> list[str]:
    """Write one zip with a run's record, code, local packages and inputs. Return what it leaves out, and why.

    Args:
        record: A record, its file, a checkpoint, or a run's folder; or an output, for every step that led to it.
        anonymous: Drop the user, host, author, remote, history and home paths. Raise if a name is left.
        max_input_size: The most bytes of inputs to include.
        inputs: More files and folders, of any size. A file that is named itself goes in even if it holds a credential.

    Example:
        left_out = nshenv.pack("runs/monday", "monday.zip")
    """
    return write_pack(
        record, Path(path), inputs, max_input_size, anonymous, overwrite, log_progress
    ).with_reasons

"""Putting all that a run needs into one zip."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._code import commands, patch_builder, worktree
from .._code.archive import MAX_SIZE, RECORD, SITE_PREFIX, ArchiveWriter, member_of
from .._code.changes import read_changes
from .._code.code_rule import CodeRule
from .._code.frozen_commit import Freezer, nobodys_commit
from .._code.patch import Limits, Patch
from .._code.secret_check import Candidate, held_back, parts_of
from .._probes.inputs import Project, as_paths
from .._sections.root import EnvironmentConfig
from .._storage.save import to_json
from .._system.errors import NshenvError, Progress, log_progress
from .._system.files import MIB, PathLike, writing
from .._system.text import encodable, listing
from .._system.time_limit import deadline_in
from . import packed_packages
from .anonymous import Identity, anonymous_fields
from .needs import Found, Need, clear_way_to, find, hub_revisions, needs_of, original_places, secrets_read_by
from .origin import PATCH, Origin
from .plan import Plan, make_plan
from .restore import restore_code_alone

MAX_INPUT_SIZE = 100 * MIB

_OVERLAP = 512
_HELD_BACK = "it holds a credential, or is encrypted in git; --input takes it"

_log = logging.getLogger("nshenv")


def _files_below(folder: Path) -> list[Path]:
    """Return the files in a folder at any depth, without git's own."""
    files = (file for file in folder.rglob("*") if ".git" not in file.relative_to(folder).parts)
    return sorted(filter(Path.is_file, files))


class _Packer:
    """Fills one pack. Every file passes `hold_back`, or the same check within `Freezer` or the patch's builder."""

    def __init__(
        self,
        plan: Plan,
        writer: ArchiveWriter,
        identity: Identity | None,
        inputs: Sequence[Path],
        on_progress: Progress,
    ) -> None:
        self._plan = plan
        self._writer = writer
        self._identity = identity
        self._inputs = inputs
        self._say = on_progress
        self._deadline = deadline_in(commands.TIME_OUTSIDE_A_JOB)
        self._project = Project((str(plan.layout.root),))
        # Only a file that the user names itself is taken on purpose, and not all in a folder that they name.
        self._on_purpose = {self._project.name_of(str(path)): path for path in inputs if path.is_file()}
        self._members_on_purpose = {
            self._anonymous_member(member)
            for name in self._on_purpose
            for member in (member_of(name), f"code/{name}")
        }
        self.left_out: list[str] = []
        """All that the pack lacks, with the reasons."""
        self.incomplete = plan.names_in_manifest("incomplete")
        """The code that it lacks, other than what its patch and its commits name."""
        self._held_back = plan.names_in_manifest("held_back")
        self._added: list[str] = []
        """The files that a restore is to put in place although the record has no digest of each."""
        self.naming_the_author: list[str] = []

    # Adding one file

    def _anonymous_member(self, member: str) -> str:
        if self._identity and member.startswith("outside/"):
            return "outside" + self._identity.path(member.removeprefix("outside"))
        return member

    def _look_for_author(self, member: str, content: bytes | Path) -> None:
        """For an anonymous pack, note whether a file or its name gives the author away."""
        if self._identity is None or member in self._members_on_purpose:
            return
        for name, chunks in parts_of(member, content):
            is_named = self._identity.is_in(os.fsencode(name))
            tail = b""
            for chunk in chunks:
                is_named = is_named or self._identity.is_in(tail + chunk)
                tail = chunk[-_OVERLAP:]
            if is_named:
                self.naming_the_author.append(name)

    def _look_for_author_in_fields(self, path: str, value: Any) -> None:
        """As `_look_for_author` for JSON, naming each field."""
        assert self._identity is not None
        if isinstance(value, dict):
            for key, item in value.items():
                if self._identity.is_in(os.fsencode(key)):
                    self.naming_the_author.append(f"{path}{key}")
                else:
                    self._look_for_author_in_fields(f"{path}{key}.", item)
        elif self._identity.is_in(os.fsencode(json.dumps(value, ensure_ascii=False))):
            self.naming_the_author.append(path.removesuffix("."))

    def add(self, member: str, content: bytes | Path, is_executable: bool = False) -> None:
        member = self._anonymous_member(member)
        if member not in self._writer:
            self._look_for_author(member, content)
            self._writer.add(member, content, is_executable)

    def add_file(self, member: str, file: Path) -> None:
        self.add(member, file, os.access(file, os.X_OK))

    def hold_back(self, candidates: Iterable[Candidate], owner: str = "") -> set[str]:
        """Return the names of the files that must stay out, and note them. `owner` is the package that has them."""
        unasked = (item for item in candidates if owner or item.name not in self._on_purpose)
        names = held_back(unasked, self._deadline)
        self._held_back += (f"{name} of {owner}" if owner else name for name in names)
        return set(names)

    def _add_checked(self, files: dict[str, Path]) -> list[str]:
        """Add files, given by their recorded names, unless they are held back. Return those that went in."""
        layout = self._plan.layout
        # Whether git encrypts a file shows in the original checkout or, if that is gone, in the restored one.
        held = self.hold_back(
            Candidate(name, file, [layout.original(name), layout.place_of(name)])
            for name, file in files.items()
        )
        kept = [name for name in files if name not in held]
        for name in kept:
            self.add_file(member_of(name), files[name])
        return kept

    # The record and the code

    def _git(self, folder: Path, *arguments: str) -> str:
        settings = ("core.autocrlf=false",)
        return commands.run(folder, *arguments, deadline=self._deadline, settings=settings).decode().strip()

    def _as_one_commit(self) -> str:
        """Replace the restored checkout's repositories by one with a single commit of nobody's. Return its id."""
        plan, code = self._plan, self._plan.layout.code
        for name in plan.patch.left_out if plan.patch else ():
            if name in self._on_purpose:
                clear_way_to(code / name, plan.dest)
                shutil.copy(self._on_purpose[name], code / name)
            else:
                self.incomplete.append(name)
        files = {
            file.relative_to(code).as_posix(): file for file in _files_below(code) if not file.is_symlink()
        }
        held = self.hold_back(Candidate(name, file, [file]) for name, file in files.items())
        for name in held:
            files[name].unlink()
        self.incomplete += [*sorted(held), *(name for names in plan.stand_ins.values() for name in names)]
        for own_folder in list(code.rglob(".git")):
            shutil.rmtree(own_folder, ignore_errors=True)
        self._git(code, "init", "--quiet")
        self._git(code, "add", "--all", "--force")
        commit = nobodys_commit(code)
        self._git(code, "update-ref", "HEAD", commit)
        return commit

    def add_record(self) -> None:
        """Add the record. For an anonymous pack, this also makes the one commit that the record then names."""
        text = to_json(self._plan.record)
        if self._identity:
            commit = self._as_one_commit() if self._plan.code else None
            fields = anonymous_fields(json.loads(text), self._identity, commit)
            self._look_for_author_in_fields("the record's ", fields)
            text = json.dumps(fields, indent=1)
        self._writer.add(RECORD, text.encode())

    def _checked_patch(self, patch: Patch) -> Patch:
        """Return the patch without what is held back. An older nshenv, or another tool, may have made it."""
        code, limits = self._plan.layout.code, Limits(MAX_SIZE, MAX_SIZE)
        changes = read_changes(
            worktree.read_worktree(code, self._deadline), CodeRule(code), self._deadline, limits
        )
        checked = patch_builder.build(changes, limits, self._deadline, self._on_purpose)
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
        if not self._identity:
            patch = self._checked_patch(patch)
            self.add(PATCH, patch.to_bytes())
        for name in sorted(patch.left_out.keys() - self._on_purpose.keys()):
            if name in patch.secrets:
                self._held_back.append(name)
            else:
                self.left_out.append(f"{name} (it was not saved with the run)")

    def add_code(self) -> dict[str, Any]:
        """Add the commit of the checkout and of each submodule, and the patch. Return the manifest's `repositories`."""
        plan = self._plan
        if plan.code is None:
            if plan.record.run is None:
                self._add_unlisted_sources()
            return {}
        if plan.patch:
            self._add_patch(plan.patch)
        freezer = Freezer(
            plan.layout.code, self.add, self._deadline, with_lfs_files=True, allowed=self._on_purpose
        )
        if self._identity:
            return {"": freezer.freeze("", "HEAD")}
        repositories = {}
        for name in [*([""] if plan.code.commit else []), *plan.code.submodules]:
            facts = freezer.freeze(name, self._git(plan.layout.code / name, "rev-parse", "HEAD"))
            if name in plan.stand_ins:
                facts |= {"commit": None, "missing": facts["missing"] + plan.stand_ins[name]}
                self.left_out += (f"{path} (it was not saved with the run)" for path in plan.stand_ins[name])
            repositories[name] = facts
        self._held_back += freezer.held_back
        return repositories

    def _add_unlisted_sources(self) -> None:
        """Add the saved sources of a run that had no repository and no watch."""
        files: dict[str, Path] = {}
        for part, start in (("files", ""), ("outside", "/")):
            folder = self._plan.layout.unpacked / part
            files |= {start + file.relative_to(folder).as_posix(): file for file in _files_below(folder)}
        self.incomplete += sorted(files.keys() - self._add_checked(files))

    # The sources and inputs

    def add_inputs_given(self) -> None:
        """Add what the user named, and what was added to the pack from which this one is made."""
        plan = self._plan
        files = {name: plan.layout.unpacked / member_of(name) for name in plan.names_in_manifest("added")}
        for path in self._inputs:
            for file in [path] if path.is_file() else _files_below(path):
                files[self._project.name_of(str(file))] = file
        self._added += self._add_checked(files)

    def _add_need(self, need: Need, found: Found) -> None:
        above = Path(need.name).parent
        files = {(above / relative).as_posix(): file for file, relative in found.files()}
        if need.name == ".":  # The project's own folder has no name in a record.
            files = {name.partition("/")[2]: file for name, file in files.items()}
        kept = self._add_checked(files)
        if len(kept) < len(files):
            self._added += kept  # The folder's digest no longer finds them.

    def add_needs(self, room: int) -> None:
        """Add the sources and inputs that the code does not hold, the smallest first."""
        plan, record = self._plan, self._plan.record
        for need in sorted(needs_of(record, plan.layout), key=lambda need: need.size or 0):
            restored = [] if need.name.startswith(SITE_PREFIX) else [plan.layout.place_of(need.name)]
            if plan.code and find(need, restored, record):
                continue
            is_given = any(map(plan.layout.original(need.name).is_relative_to, self._inputs))
            size = 0 if need.is_source or is_given else need.size or 0
            if size > room or not self._writer.has_room(size, need.count):
                self.left_out.append(f"{need.name} (too large; see --max-input-size)")
                continue
            if need.is_slow_to_check:
                self._say(f"Checking {need.name}")
            places = [
                plan.layout.unpacked / member_of(need.name),
                *original_places(need, record, plan.layout),
            ]
            found = find(need, places, record)
            if found:
                room -= size
                self._add_need(need, found)
            elif is_given:
                _log.warning(
                    "%s is packed as it is now, which may not be as the run read it", listing([need.name])
                )
            elif need.name not in self._held_back:
                self.left_out.append(f"{need.name} (it is gone, or has changed since the run)")
        self._held_back += secrets_read_by(record)
        self.left_out += (
            f"{name} (revision {revision}, on the hub)" for name, revision in hub_revisions(record).items()
        )

    def finish(self, facts: dict[str, Any]) -> None:
        """Add the manifest, or raise if the pack was to be anonymous and is not."""
        held = sorted(set(self._held_back).difference(self._added))
        unsaved = set(self.incomplete).difference(held, self._added)
        self.left_out += (f"{name} (it was not saved with the run)" for name in sorted(unsaved))
        self.left_out = list(dict.fromkeys([*(f"{name} ({_HELD_BACK})" for name in held), *self.left_out]))
        names = {
            "added": sorted(set(self._added)),
            "held_back": held,
            "incomplete": sorted(set(self.incomplete)),
            "left_out": self.left_out,
        }
        if self._identity:
            for key, paths in names.items():
                names[key] = [self._identity.paths_in(path) for path in paths]
            self._look_for_author_in_fields("the manifest's ", encodable(names))
        if self.naming_the_author:
            raise NshenvError(
                "the pack would not be anonymous, as these name the user, host or home: "
                f"{listing(dict.fromkeys(self.naming_the_author), 20)}. Take the name out and run again, "
                "or name a file with --input to pack it as it is"
            )
        self._writer.finish(facts | names)


def write_pack(
    record: EnvironmentConfig | PathLike,
    path: Path,
    anonymous: bool,
    max_input_size: int,
    inputs: PathLike | Iterable[PathLike],
    overwrite: bool,
    on_progress: Progress,
) -> list[str]:
    """Write a pack, and return what it leaves out. The code is that of a real restore, so it is the record's."""
    if path.suffix == ".json":
        raise NshenvError(f"a pack is a zip, and {path} is named as a record is; name it {path.stem}.zip")
    given = [Path(item) for item in as_paths(inputs)]
    for item in given:
        if not (item.is_file() or item.is_dir()):
            raise NshenvError(f"cannot add {item} to the pack: there is no such file or folder")
        if Path(os.path.abspath(path)).is_relative_to(item):
            raise NshenvError(
                f"cannot add {item} to a pack that is written into it; write the pack elsewhere"
            )
    origin = Origin.open(record)
    with writing(path, overwrite=overwrite) as file, tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        plan = make_plan(origin, Path(scratch, "restored"), code_only=True)
        restore_code_alone(plan, on_progress)
        with contextlib.closing(ArchiveWriter(file)) as writer:
            packer = _Packer(plan, writer, Identity(plan.record) if anonymous else None, given, on_progress)
            packer.add_record()
            on_progress("Packing the code")
            facts = {"repositories": packer.add_code()}
            on_progress("Packing the packages from local paths")
            facts |= packed_packages.add_all(plan, packer, with_remote=anonymous)
            on_progress("Packing the sources and inputs")
            packer.add_needs(max_input_size)
            packer.add_inputs_given()
            packer.finish(facts)
    if packer.left_out:
        _log.warning("The pack leaves out: %s", listing(packer.left_out, 50))
    return packer.left_out


def pack(
    record: EnvironmentConfig | PathLike,
    path: PathLike,
    *,
    anonymous: bool = False,
    max_input_size: int = MAX_INPUT_SIZE,
    inputs: PathLike | Iterable[PathLike] = (),
    overwrite: bool = False,
) -> list[str]:
    """Write one zip with a run's record, code, local packages and inputs. Return what it leaves out, and why.

    Args:
        record: A record, its file, a checkpoint, or a run's folder.
        anonymous: Drop the user, host, author, remote, history and home paths. Raise if a name is left.
        max_input_size: The most bytes of inputs to include.
        inputs: More files and folders, of any size. A file that is named itself goes in even if it holds a credential.
    """
    return write_pack(record, Path(path), anonymous, max_input_size, inputs, overwrite, log_progress)

"""Putting all that a run needs into one zip."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .._git import commands
from .._git.code_rule import looks_secret
from .._model.annotations import our_value
from .._sections.root import EnvironmentConfig
from .._storage.archive import RECORD, ArchiveWriter
from .._storage.save import to_json
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike, chunks_of, open_regular, writing
from .._system.own_secrets import own_secrets
from .._system.secret_forms import file_holds_credential
from .._system.text import listing
from .._system.time_limit import deadline_in
from . import frozen_commit, packed_packages
from .anonymous import NOBODY, Identity, anonymous_fields
from .layout import SITE_PREFIX, member_of
from .needs import Found, Need, find, hub_revisions, needs_of, original_places
from .origin import PATCH, Origin
from .plan import Plan, make_plan
from .progress import Progress, log_progress
from .restore import restore_code_alone

MAX_INPUT_SIZE = 100 * MIB

_OVERLAP = 512
_NOBODYS_COMMIT = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in (("NAME", NOBODY), ("EMAIL", ""), ("DATE", "2000-01-01T00:00:00Z"))
}

_log = logging.getLogger("nshenv")


def _as_one_commit(code: Path) -> str:
    """Replace a restored checkout's repositories by one with a single commit of nobody's. Return its id."""
    for own_folder in list(code.rglob(".git")):
        shutil.rmtree(own_folder, ignore_errors=True)

    def git(*arguments: str) -> str:
        settings = ("commit.gpgSign=false", "core.autocrlf=false")
        finished = commands.run(
            code,
            *arguments,
            deadline=deadline_in(commands.TIME_OUTSIDE_A_JOB),
            env=_NOBODYS_COMMIT,
            settings=settings,
        )
        return finished.decode().strip()

    git("init", "--quiet")
    git("add", "--all", "--force")
    git("commit", "--quiet", "--allow-empty", "--message=The run's code")
    return git("rev-parse", "HEAD")


class _Packer:
    """Fills one pack."""

    def __init__(
        self, plan: Plan, writer: ArchiveWriter, identity: Identity | None, on_progress: Progress
    ) -> None:
        self._plan, self._writer, self._identity, self._say = plan, writer, identity, on_progress
        self._secrets = own_secrets()
        self.left_out: list[str] = []
        self.naming_the_author: list[str] = []

    def look_for_author(self, name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Pass a file's content on, and for an anonymous pack note whether it, or its name, gives the author away."""
        tail = os.fsencode(f" {name} ")
        for chunk in chunks:
            if self._identity and name not in self.naming_the_author and self._identity.is_in(tail + chunk):
                self.naming_the_author.append(name)
            tail = chunk[-_OVERLAP:]
            yield chunk

    def add(self, member: str, chunks: Iterable[bytes], is_executable: bool = False) -> None:
        if self._identity and member.startswith("outside/"):
            member = "outside" + self._identity.path(member.removeprefix("outside"))
        self._writer.add(member, self.look_for_author(member, chunks), is_executable=is_executable)

    def add_file(self, member: str, file: Path) -> None:
        with open_regular(file) as stream:
            self.add(member, chunks_of(stream), os.access(file, os.X_OK))

    def is_secret(self, file: Path) -> bool:
        return looks_secret(file.name) or file_holds_credential(file, self._secrets)

    def _why_not(self, need: Need, found: Found, room: int) -> str | None:
        """Return why a file or folder that was found stays out; None if it goes in."""
        if not need.is_source and (
            (need.size or 0) > room or not self._writer.has_room(need.size or 0, need.count)
        ):
            return "too large; see --max-input-size"
        secret = next((file for file, _ in found.files() if self.is_secret(file)), None)
        return f"{secret.name} holds a credential" if secret else None

    def add_needs(self, room: int) -> None:
        """Add the sources and inputs that the code does not hold, the smallest first."""
        plan, record = self._plan, self._plan.record
        for need in sorted(needs_of(record, plan.layout), key=lambda need: need.size or 0):
            restored = [] if need.name.startswith(SITE_PREFIX) else [plan.layout.place_of(need.name)]
            if plan.code and find(need, restored, record):
                continue
            if need.is_slow_to_check:
                self._say(f"Checking {need.name}")
            places = [
                plan.layout.unpacked / member_of(need.name),
                *original_places(need, record, plan.layout),
            ]
            is_too_large = not need.is_source and (need.size or 0) > room
            found = Found(places[-1]) if is_too_large else find(need, places, record)
            reason = self._why_not(need, found, room) if found else "it is gone, or has changed since the run"
            if found is None or reason:
                self.left_out.append(f"{need.name} ({reason})")
                continue
            room -= 0 if need.is_source else need.size or 0
            for file, relative in found.files():
                self.add_file(str(Path(member_of(need.name)).parent / relative), file)
        self.left_out += (
            f"{name} (revision {revision}, on the hub)" for name, revision in hub_revisions(record).items()
        )

    def add_unlisted_sources(self) -> None:
        """Add the saved sources of a run that had no repository and no watch."""
        unpacked = self._plan.layout.unpacked
        for file in (
            file for part in ("files", "outside") for file in (unpacked / part).rglob("*") if file.is_file()
        ):
            self.add_file(file.relative_to(unpacked).as_posix(), file)

    def add_code(self) -> dict[str, Any]:
        """Add the commit of the checkout and of each submodule, and the patch. Return the manifest's `repositories`."""
        plan = self._plan
        if plan.code is None:
            return {}
        if self._identity:
            return {"": frozen_commit.freeze(plan.layout.code, "", self.add)}
        if plan.patch:
            self.add(PATCH, [plan.patch.to_bytes()])
        names = [*([""] if plan.code.commit else []), *plan.code.submodules]
        return {
            name: frozen_commit.freeze(plan.layout.code / name, f"{name}/" if name else "", self.add)
            for name in names
        }


def _fill(
    plan: Plan, writer: ArchiveWriter, anonymous: bool, max_input_size: int, on_progress: Progress
) -> _Packer:
    record, identity = plan.record, Identity(plan.record) if anonymous else None
    packer, text = _Packer(plan, writer, identity, on_progress), to_json(record)
    incomplete = list(plan.archive.facts.get("incomplete", ())) if plan.archive else []
    packer.left_out += (
        f"{name} (it was not saved with the run)"
        for name in (*incomplete, *(plan.patch.left_out if plan.patch else ()))
    )
    if identity:
        commit = _as_one_commit(plan.layout.code) if plan.code else None
        text = json.dumps(anonymous_fields(json.loads(text), identity, commit), indent=1)
        incomplete += plan.patch.left_out if plan.patch else ()
    packer.add(RECORD, [text.encode()])
    on_progress("Packing the code")
    facts: dict[str, Any] = {"repositories": packer.add_code(), "incomplete": incomplete}
    if plan.code is None and our_value(record, "run") is None:
        packer.add_unlisted_sources()
    on_progress("Packing the packages from local paths")
    facts |= packed_packages.add_all(plan, packer, with_remote=anonymous)
    on_progress("Packing the sources and inputs")
    packer.add_needs(max_input_size)
    facts["left_out"] = identity.scrubbed(packer.left_out) if identity else packer.left_out
    writer.close(facts)
    return packer


def write_pack(
    record: EnvironmentConfig | PathLike,
    path: Path,
    anonymous: bool,
    max_input_size: int,
    overwrite: bool,
    on_progress: Progress,
) -> list[str]:
    """Write a pack, and return what it leaves out. The code is that of a real restore, so it is the record's."""
    if path.suffix == ".json":
        raise NshenvError(f"a pack is a zip, and {path} is named as a record is; name it {path.stem}.zip")
    origin = Origin.open(record)
    with writing(path, overwrite=overwrite) as file, tempfile.TemporaryDirectory(prefix="nshenv-") as scratch:
        plan = make_plan(origin, Path(scratch, "restored"), code_only=True)
        restore_code_alone(plan, on_progress)
        writer = ArchiveWriter(file)
        try:
            packer = _fill(plan, writer, anonymous, max_input_size, on_progress)
        finally:
            writer.abandon()
    if packer.left_out:
        _log.warning("The pack leaves out: %s", listing(packer.left_out, 50))
    if packer.naming_the_author:
        _log.warning(
            "The pack is not fully anonymous: these name the user, host or home: %s",
            listing(packer.naming_the_author, 20),
        )
    return packer.left_out


def pack(
    record: EnvironmentConfig | PathLike,
    path: PathLike,
    *,
    anonymous: bool = False,
    max_input_size: int = MAX_INPUT_SIZE,
    overwrite: bool = False,
) -> list[str]:
    """Write one zip with a run's record, code, local packages and inputs. Return what it leaves out, and why.

    Args:
        record: A record, its file, a checkpoint, or a run's folder.
        anonymous: Drop the user, host, author, remote, history and home paths.
        max_input_size: The most bytes of inputs to include.
    """
    return write_pack(record, Path(path), anonymous, max_input_size, overwrite, log_progress)

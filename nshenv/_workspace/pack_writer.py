"""The way into a pack: each file is checked for credentials and, in an anonymous pack, for its author's name."""

import getpass
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .._code import commands
from .._code.archive import RECORD, ArchiveWriter, member_of
from .._code.secret_check import Candidate, held_back, parts_of
from .._model.document import Document, to_json
from .._probes.inputs import Project
from .._probes.variables import VARIABLE_KINDS
from .._secrets.redaction import MASK
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.text import encodable, listing
from .._system.time_limit import deadline_in
from .command import SEARCH_PATHS
from .plan import Plan

NOBODY = "anonymous"
NOT_SAVED = "it was not saved with the run"

_HELD_BACK = "it holds a credential, or is encrypted in git; --input takes it"
_OVERLAP = 512
# These say nothing of a person, and are ordinary words besides.
_COMMON_NAMES = ("root", "user", "admin", "ubuntu", "runner", "test", "localhost", NOBODY)
_HOME = re.compile(r"/(home[0-9]*|Users)/[^/\s:'\"]+")
_ABSOLUTE_PATH = re.compile(r"(?<![\w.~-])/[^\s:'\"]+")
_SHORTEST_NAME = 3
_LONG_NAME = 6


def _any_of(patterns: Iterable[str]) -> str:
    return "|".join(patterns) or "(?!)"


def _as_word(name: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])"


def _within_file(name: str) -> str:
    """Return a pattern for a name within a file, where a number may follow it. `max(` is a call and no name."""
    return rf"(?<![A-Za-z]){re.escape(name)}(?![A-Za-z(])"


def _names_of_author(record: EnvironmentConfig) -> list[str]:
    """Return the user, the hosts, the commit's author and the remote, the longest first."""
    names: list[str | None] = [getpass.getuser()]
    hosts: list[str | None] = []
    if record.linux is not None:
        names.append(record.linux.user)
        hosts.append(record.linux.hostname)
    for job in (record.slurm, record.lsf, record.pbs):
        if job is not None:
            hosts += job.hostnames or ()
    for host in filter(None, hosts):
        names += [host, host.partition(".")[0]]
    if record.git is not None:
        names.append(record.git.remote_url)
        if author := re.fullmatch(r"(.*) <(.*)>", record.git.author or ""):
            names += author.groups()
    return sorted(set(filter(None, names)), key=len, reverse=True)


class _Author:
    """The names and addresses by which a record's author is known."""

    def __init__(self, record: EnvironmentConfig) -> None:
        names = _names_of_author(record)
        telling = [
            name for name in names if name.lower() not in _COMMON_NAMES and len(name) >= _SHORTEST_NAME
        ]
        self._home = os.path.expanduser("~").rstrip("/")
        self._in_paths = re.compile(_any_of(map(_as_word, names)))
        self._anywhere = re.compile(_any_of(map(_as_word, telling)))
        # A long name is also known in another case. Chance spells any short one in enough binary data.
        long = [f"(?i:{_within_file(name)})" for name in telling if len(name) >= _LONG_NAME]
        short = [_within_file(name) for name in telling if len(name) < _LONG_NAME]
        if self._home:
            long.append(re.escape(f"{self._home}/"))
        self._in_binary = re.compile(os.fsencode(_any_of(long)))
        self._in_text = re.compile(os.fsencode(_any_of(long + short)))

    def path(self, path: str) -> str:
        """Return an absolute path without the home folder, the user or the host."""
        if self._home and (path + "/").startswith(f"{self._home}/"):
            path = f"/home/{NOBODY}{path.removeprefix(self._home)}"
        return self._in_paths.sub(NOBODY, _HOME.sub(f"/home/{NOBODY}", path))

    def paths_in(self, text: str) -> str:
        """Return text in which each absolute path is as `path` gives it."""
        return _ABSOLUTE_PATH.sub(lambda path: self.path(path[0]), text)

    def _text(self, text: str) -> str:
        text = self.paths_in(text)
        # A relative path names a file of the project, which keeps its name.
        is_relative_path = (
            "/" in text and "://" not in text and not _ABSOLUTE_PATH.search(text)
        ) or text.endswith(".py")
        # A mask, so that a rerun does not take the changed argument for the run's own.
        return text if is_relative_path else self._anywhere.sub(MASK, text)

    def scrubbed(self, value: Any) -> Any:
        """Return JSON in which no text names the author. Of keys, only absolute paths are changed."""
        if isinstance(value, dict):
            return {self.paths_in(key): self.scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.scrubbed, value))
        return self._text(value) if isinstance(value, str) else value

    def is_in(self, content: bytes) -> bool:
        """Return whether a file's content names the author."""
        signs = self._in_binary if b"\0" in content else self._in_text
        return bool(signs.search(content))


def _anonymous_document(plan: Plan, commit: str | None) -> Document:
    """Return a record without its personal fields, and with the one commit that now holds all its code."""
    document = plan.run.facts.table.without_personal(plan.run.document)
    variables = document.get("environment_variables") or {}
    document["environment_variables"] = {
        name: value
        for name, value in variables.items()
        if name in VARIABLE_KINDS.kinds or name in SEARCH_PATHS
    }
    if commit:
        root = document["git"]["root"]
        document["git"] = {"is_git_repo": True, "root": root, "commit_hash": commit, "is_dirty": False}
    for name, package in (document.get("python_packages") or {}).items():
        if package.get("git") is not None:
            # It must still show that git held the project's code.
            package = {**package, "git": {"is_git_repo": True}}
            document["python_packages"] = {**document["python_packages"], name: package}
            document["not_recorded"] = sorted({*document["not_recorded"], "python_packages.*.git"})
    return document


class PackWriter:
    """Fills one pack. Every file passes `hold_back`, or the same check within `Freezer` or the patch's builder."""

    def __init__(self, zip: ArchiveWriter, plan: Plan, given: Sequence[Path], *, anonymous: bool) -> None:
        self.zip = zip
        self._plan = plan
        self.is_anonymous = anonymous
        self._author = _Author(plan.record) if anonymous else None
        self._naming_the_author: list[str] = []
        project = Project((str(plan.layout.root),))
        self.on_purpose = {project.name_of(str(path)): path for path in given if path.is_file()}
        """The files that the user named themselves, which go in unchecked. Those in a named folder do not."""
        self._members_on_purpose = set()
        for name in self.on_purpose:
            self._members_on_purpose |= {self._anonymous_member(member_of(name)), f"code/{name}"}
        self.left_out: dict[str, list[str]] = {_HELD_BACK: []}
        """All that the pack lacks, by the reason."""
        self.incomplete = plan.names_in_manifest("incomplete")
        """The code that it lacks, other than what its patch and its commits name."""
        self.held_back = plan.names_in_manifest("held_back")
        self.added: list[str] = []
        """The files that a restore is to put in place although the record has no digest of each."""

    def _anonymous_member(self, member: str) -> str:
        if self._author and member.startswith("outside/"):
            return "outside" + self._author.path(member.removeprefix("outside"))
        return member

    def _look_for_author(self, author: _Author, member: str, content: bytes | Path) -> None:
        """Note whether a file or its name gives the author away."""
        for name, chunks in parts_of(member, content):
            is_named = author.is_in(os.fsencode(name))
            tail = b""
            for chunk in chunks:
                is_named = is_named or author.is_in(tail + chunk)
                tail = chunk[-_OVERLAP:]
            if is_named:
                self._naming_the_author.append(name)

    def _look_for_author_in_json(self, author: _Author, path: str, value: Any) -> None:
        """Note each field that gives the author away."""
        if isinstance(value, dict):
            for key, item in value.items():
                if author.is_in(os.fsencode(key)):
                    self._naming_the_author.append(f"{path}{key}")
                else:
                    self._look_for_author_in_json(author, f"{path}{key}.", item)
        elif author.is_in(os.fsencode(json.dumps(value, ensure_ascii=False))):
            self._naming_the_author.append(path.removesuffix("."))

    def add(self, member: str, content: bytes | Path, is_executable: bool = False) -> None:
        member = self._anonymous_member(member)
        if member in self.zip:
            return
        if self._author and member not in self._members_on_purpose:
            self._look_for_author(self._author, member, content)
        self.zip.add(member, content, is_executable)

    def add_file(self, member: str, file: Path) -> None:
        self.add(member, file, os.access(file, os.X_OK))

    def add_record(self, anonymous_commit: str | None) -> None:
        document = self._plan.run.document
        if self._author:
            document = self._author.scrubbed(_anonymous_document(self._plan, anonymous_commit))
            self._look_for_author_in_json(self._author, "the record's ", document)
        self.zip.add(RECORD, to_json(document).encode())

    def hold_back(self, candidates: Iterable[Candidate], package: str = "") -> set[str]:
        """Return the names of the files that must stay out, and note them. They may be those of a `package`."""
        unasked = (item for item in candidates if package or item.name not in self.on_purpose)
        names = held_back(unasked, deadline_in(commands.TIME_OUTSIDE_A_JOB))
        self.held_back += (f"{name} of {package}" if package else name for name in names)
        return set(names)

    def add_checked(self, files: dict[str, Path]) -> list[str]:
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

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)

    def finish(self, entries: dict[str, Any]) -> list[str]:
        """Add the manifest, and return what is left out. Raise if the pack was to be anonymous and is not."""
        held = sorted(set(self.held_back).difference(self.added))
        self.left_out[_HELD_BACK] = held
        for name in sorted(set(self.incomplete).difference(held, self.added)):
            self.leave_out(name, NOT_SAVED)
        self.left_out = {why: list(dict.fromkeys(names)) for why, names in self.left_out.items() if names}
        left_out = [f"{name} ({reason})" for reason, names in self.left_out.items() for name in names]
        lists = {
            "added": sorted(set(self.added)),
            "held_back": held,
            "incomplete": sorted(set(self.incomplete)),
            "left_out": left_out,
        }
        if self._author:
            for key, names in lists.items():
                lists[key] = list(map(self._author.paths_in, names))
            self._look_for_author_in_json(self._author, "the manifest's ", encodable(lists))
        if self._naming_the_author:
            raise NshenvError(
                "the pack would not be anonymous, as these name the user, host or home: "
                f"{listing(dict.fromkeys(self._naming_the_author), 20)}. Take the name out and run again, "
                "or name a file with --input to pack it as it is"
            )
        self.zip.finish(entries | lists)
        return left_out

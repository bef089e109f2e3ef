"""An anonymous pack: taking its author out of the record, and finding what still names them."""

import getpass
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .._code.nested import parts_of
from .._model.document import Document
from .._probes.invocation import VARIABLE_KINDS
from .._regex import regex
from .._secrets.redaction import MASK
from .._storage.run import Run
from .._system.errors import NshenvError
from .._system.text import listing
from .layout import SEARCH_PATHS

_NOBODY = "anonymous"
_OVERLAP = 512
# These say nothing of a person, and are ordinary words besides.
_COMMON_NAMES = ("root", "user", "admin", "ubuntu", "runner", "test", "localhost", _NOBODY)
_HOME = regex(r"/(home[0-9]*|Users)/[^/\s:'\"]+")
_ABSOLUTE_PATH = regex(r"(?<![\w.~-])/[^\s:'\"]+")
_AS_WORD = "(?<![A-Za-z0-9]){}(?![A-Za-z0-9])"
_WITHIN_FILE = "(?<![A-Za-z]){}(?![A-Za-z(])"
"""There a number may follow a name. `max(` is a call and no name."""
_SHORT_NAME = 3
_LONG_NAME = 6


def _any_of(names: Iterable[str], form: str) -> str:
    return "|".join(form.format(re.escape(name)) for name in names) or "(?!)"


def _names_of_author(run: Run) -> list[str]:
    """Return the user, the hosts, the commit's author and the remote, the longest first."""
    facts = run.facts
    names = [getpass.getuser(), facts.value("linux", "user"), facts.value("git", "remote_url")]
    hosts = [facts.value("linux", "hostname")]
    for scheduler in ("slurm", "lsf", "pbs"):
        hosts += facts.value(scheduler, "hostnames") or ()
    for host in filter(None, hosts):
        names += [host, host.partition(".")[0]]
    if author := re.fullmatch(r"(.*) <(.*)>", facts.value("git", "author") or ""):
        names += author.groups()
    return sorted(set(filter(None, names)), key=len, reverse=True)


class Author:
    """The names and addresses by which a record's author is known."""

    def __init__(self, run: Run) -> None:
        names = _names_of_author(run)
        telling = [name for name in names if name.lower() not in _COMMON_NAMES and len(name) >= _SHORT_NAME]
        self._named_by: list[str] = []
        """The files and fields that were found to give the author away."""
        self._home = os.path.expanduser("~").rstrip("/")
        self._in_paths = re.compile(_any_of(names, _AS_WORD))
        self._anywhere = re.compile(_any_of(telling, _AS_WORD))
        # A long name is also known in another case. Chance spells any short one in enough binary data.
        long = _any_of((name for name in telling if len(name) >= _LONG_NAME), f"(?i:{_WITHIN_FILE})")
        if self._home:
            long += "|" + re.escape(f"{self._home}/")
        self._in_binary = re.compile(os.fsencode(long))
        self._in_text = re.compile(os.fsencode(f"{long}|{_any_of(telling, _WITHIN_FILE)}"))

    def path(self, path: str) -> str:
        """Return an absolute path without the home folder, the user or the host."""
        if self._home and (path + "/").startswith(f"{self._home}/"):
            path = f"/home/{_NOBODY}{path.removeprefix(self._home)}"
        return self._in_paths.sub(_NOBODY, _HOME.sub(f"/home/{_NOBODY}", path))

    def paths_in(self, text: str) -> str:
        """Return text in which each absolute path is as `path` gives it."""
        return _ABSOLUTE_PATH.sub(lambda path: self.path(path[0]), text)

    def scrubbed(self, value: Any) -> Any:
        """Return JSON in which no text names the author. Of keys, only absolute paths are changed."""
        if isinstance(value, dict):
            return {self.paths_in(key): self.scrubbed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.scrubbed, value))
        if not isinstance(value, str):
            return value
        text = self.paths_in(value)
        # A relative path names a file of the project, which keeps its name.
        is_relative_path = "/" in text and "://" not in text and not _ABSOLUTE_PATH.search(text)
        # A mask, so that a rerun does not take the changed argument for the run's own.
        return text if is_relative_path or text.endswith(".py") else self._anywhere.sub(MASK, text)

    def _is_in(self, content: bytes) -> bool:
        """Return whether a file's content names the author."""
        signs = self._in_binary if b"\0" in content else self._in_text
        return bool(signs.search(content))

    def look_at_file(self, member: str, content: bytes | Path) -> None:
        """Note whether a file or its name gives the author away."""
        for name, chunks in parts_of(member, content):
            is_named = self._is_in(os.fsencode(name))
            tail = b""
            for chunk in chunks:
                is_named = is_named or self._is_in(tail + chunk)
                tail = chunk[-_OVERLAP:]
            if is_named:
                self._named_by.append(name)

    def look_at_json(self, path: str, value: Any) -> None:
        """Note each field that gives the author away."""
        if isinstance(value, dict):
            for key, item in value.items():
                if self._is_in(os.fsencode(key)):
                    self._named_by.append(f"{path}{key}")
                else:
                    self.look_at_json(f"{path}{key}.", item)
        elif self._is_in(os.fsencode(json.dumps(value, ensure_ascii=False))):
            self._named_by.append(path.removesuffix("."))

    def require_unnamed(self) -> None:
        if self._named_by:
            raise NshenvError(
                "the pack would not be anonymous, as these name the user, host or home: "
                f"{listing(dict.fromkeys(self._named_by), 20)}. Take the name out and run again, "
                "or name a file with --input to pack it as it is"
            )

    def without_author(self, run: Run, commit: str | None) -> Document:
        """Return a record without its personal fields, and with the one commit that now holds all its code."""
        document = run.facts.table.without_personal(run.document)
        variables = document.get("environment_variables") or {}
        kept = {*VARIABLE_KINDS.kinds, *SEARCH_PATHS}
        document["environment_variables"] = {name: variables[name] for name in variables if name in kept}
        if commit:
            root = document["git"]["root"]
            document["git"] = {"is_git_repo": True, "root": root, "commit_hash": commit, "is_dirty": False}
        for name, package in (document.get("python_packages") or {}).items():
            if package.get("git") is not None:
                # It must still show that git held the project's code.
                package = {**package, "git": {"is_git_repo": True}}
                document["python_packages"] = {**document["python_packages"], name: package}
                document["not_recorded"] = sorted({*document["not_recorded"], "python_packages.*.git"})
        scrubbed: Document = self.scrubbed(document)
        self.look_at_json("the record's ", scrubbed)
        return scrubbed

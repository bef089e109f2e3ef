"""Taking the author out of a record."""

import getpass
import os
import re
from typing import Any

from .._probes.variables import VARIABLE_KINDS
from .._secrets.redaction import MASK
from .._sections.git import GitRepositoryConfig
from .._sections.root import EnvironmentConfig

NOBODY = "anonymous"

_DROPPED = (
    "slurm", "lsf", "pbs", "launcher.master_addr", "linux.user", "linux.uid", "linux.hostname", "linux.container",
    "linux.version", "git.author", "git.remote_url", "git.branch", "git.commit_message", "git.commit_date",
    "git.is_pushed", "hardware.disk_path", "run.error",
)  # fmt: skip
# A message may end with `Signed-off-by` and an address.
_OF_COMMITS_AUTHOR = ("author", "commit_message")
_KEPT_VARIABLES = (*VARIABLE_KINDS.kinds, "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
# These say nothing of a person, and are ordinary words besides.
_COMMON_NAMES = ("root", "user", "admin", "ubuntu", "runner", "test", "localhost", NOBODY)
_HOME = re.compile(r"/(home[0-9]*|Users)/[^/\s:'\"]+")
_ABSOLUTE_PATH = re.compile(r"(?<![\w.~-])/[^\s:'\"]+")
_SHORTEST_NAME = 3
_LONG_NAME = 6


def _word(text: str) -> str:
    return rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"


def _sign(name: str) -> str:
    """Return a pattern for a name within a file, where a number may follow it. `max(` is a call and no name."""
    return rf"(?<![A-Za-z]){re.escape(name)}(?![A-Za-z(])"


class Identity:
    """The names and addresses by which a record's author is known."""

    def __init__(self, record: EnvironmentConfig) -> None:
        linux, git = record.linux, record.git
        jobs = [job for job in (record.slurm, record.lsf, record.pbs) if job is not None]
        users = {getpass.getuser(), linux.user if linux is not None else None}
        hosts = {
            linux.hostname if linux is not None else None,
            *(host for job in jobs for host in job.hostnames or ()),
        }
        author = re.fullmatch(r"(.*) <(.*)>", git.author or "") if git is not None else None
        others = {*(author.groups() if author else ()), git.remote_url if git is not None else None}
        names = {
            name
            for name in (*users, *hosts, *(str(host).partition(".")[0] for host in hosts if host), *others)
            if name
        }
        longest_first = sorted(names, key=len, reverse=True)
        telling = [
            name
            for name in longest_first
            if name.lower() not in _COMMON_NAMES and len(name) >= _SHORTEST_NAME
        ]
        self._home = os.path.expanduser("~").rstrip("/")
        self._in_paths = re.compile("|".join(map(_word, longest_first)))
        self._anywhere = re.compile("|".join(map(_word, telling)) or "(?!)")
        # A long name is also known in another case. Chance spells any short one in enough binary data.
        long_signs = [f"(?i:{_sign(name)})" for name in telling if len(name) >= _LONG_NAME]
        short_signs = [_sign(name) for name in telling if len(name) < _LONG_NAME]
        if self._home:
            long_signs.append(re.escape(f"{self._home}/"))
        self._signs_in_binary = re.compile(os.fsencode("|".join(long_signs) or "(?!)"))
        self._signs_in_text = re.compile(os.fsencode("|".join(long_signs + short_signs) or "(?!)"))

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
        signs = self._signs_in_binary if b"\0" in content else self._signs_in_text
        return bool(signs.search(content))


def anonymous_fields(fields: dict[str, Any], identity: Identity, commit: str | None) -> dict[str, Any]:
    """Return a record's JSON without its author, and with the one commit that now holds all its code."""
    fields["not_recorded"] = sorted({*(fields.get("not_recorded") or ()), *_DROPPED})
    for path in _DROPPED:
        section, _, name = path.rpartition(".")
        holder = fields.get(section) if section else fields
        if isinstance(holder, dict) and name in holder:
            holder[name] = None
    variables = fields.get("environment_variables") or {}
    fields["environment_variables"] = {
        name: value for name, value in variables.items() if name in _KEPT_VARIABLES
    }
    if commit:
        fields["git"] = {
            "is_git_repo": True,
            "root": fields["git"]["root"],
            "commit_hash": commit,
            "is_dirty": False,
        }
    for package in (fields.get("python_packages") or {}).values():
        package.pop("author", None)
        if package.pop("git", None) is not None:
            fields["not_recorded"] = sorted({*fields["not_recorded"], "python_packages.*.git"})
            # It must still show that git held the project's code.
            package["git"] = {"is_git_repo": True}
    for gpu in (fields.get("hardware") or {}).get("gpus") or ():
        gpu["uuid"] = None
    return dict(identity.scrubbed(fields))


def _without_author(git: GitRepositoryConfig | None) -> GitRepositoryConfig | None:
    return None if git is None else git.model_copy(update=dict.fromkeys(_OF_COMMITS_AUTHOR))


def without_authors(record: EnvironmentConfig) -> EnvironmentConfig:
    """Return a record without the names and addresses of those who wrote its commits and its packages."""
    dropped = {"python_packages.*.author"}
    for field in _OF_COMMITS_AUTHOR:
        dropped |= {f"git.{field}", f"python_packages.*.git.{field}"}
    update: dict[str, Any] = {
        "git": _without_author(record.git),
        "not_recorded": sorted(dropped.union(record.not_recorded or ())),
    }
    if record.python_packages:
        update["python_packages"] = {
            name: package.model_copy(update={"author": None, "git": _without_author(package.git)})
            for name, package in record.python_packages.items()
        }
    return record.model_copy(update=update)

"""The package indexes that a project names for itself, in uv's, Poetry's and pip's files."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .._secrets.redaction import redact
from .._system.errors import NshenvError
from .._system.toml import loads
from .._system.untrusted import require_safe_value

ReadFile = Callable[[str], bytes | None]
"""Gives one of the project's files by its name."""

_NAME_IN_SETUP = re.compile(r"""\bname *= *["']?([\w.-]+)""")
_PUBLIC = re.compile(r"https://pypi\.(python\.)?org/simple/?")
_REQUIREMENTS_OPTION = re.compile(r"(?m)^\s*(--index-url|-i|--extra-index-url|--find-links|-f)[ =]+(\S+)")


@dataclass(frozen=True)
class Index:
    """Somewhere to get packages from."""

    location: str
    is_flat: bool = False
    """Whether it is a page or folder of files, as against a folder for each package."""

    def options(self) -> list[str]:
        """Return the options by which pip and uv ask this index."""
        return (
            ["--no-index", "--find-links", self.location] if self.is_flat else ["--index-url", self.location]
        )

    def __str__(self) -> str:
        return redact(self.location)


@dataclass
class ProjectIndexes:
    pinned: dict[str, Index] = field(default_factory=dict)
    """The index that a package must come from."""
    others: list[Index] = field(default_factory=list)
    """Those to try for a package that the user's own indexes lack, or have another build of."""


def _tables(value: Any) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _below(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _text(read: ReadFile, name: str) -> str:
    return (read(name) or b"").decode("utf-8-sig", errors="replace")


def _toml(read: ReadFile, name: str) -> dict[str, Any]:
    try:
        return loads(_text(read, name))
    except ValueError:
        return {}  # Its own tool could not have used it either.


def project_name(read: ReadFile) -> str | None:
    """Return the normalised name under which a project installs, if one of its files spells that out."""
    table = _toml(read, "pyproject.toml")
    in_setup = _NAME_IN_SETUP.search(_text(read, "setup.cfg") + _text(read, "setup.py"))
    name = (
        _below(table, "project", "name")
        or _below(table, "tool", "poetry", "name")
        or (in_setup and in_setup[1])
    )
    return canonicalize_name(str(name)) if name else None


def indexes_of(read: ReadFile, roots: list[Path]) -> ProjectIndexes:
    """Return a project's indexes, given a reader of its files. A relative one lies in the first root that has it."""

    def index_at(location: Any, is_flat: bool = False) -> Index | None:
        if not isinstance(location, str) or _PUBLIC.fullmatch(location):
            return None
        if "://" in location:
            try:
                return Index(require_safe_value(location, "url", "an index"), is_flat)
            except NshenvError:
                return None  # Such as one with a variable for its password, which the user's own settings may have.
        folders = [Path(os.path.normpath(root / location)) for root in roots]
        folder = next(filter(os.path.isdir, folders), folders[0])
        return Index(folder.as_uri(), is_flat or any(folder.glob("*.whl")) or any(folder.glob("*.tar.gz")))

    tools = _toml(read, "pyproject.toml").get("tool")
    declared = [*_tables(_below(tools, "uv", "index")), *_tables(_toml(read, "uv.toml").get("index"))]
    declared += _tables(_below(tools, "poetry", "source"))
    by_name = {item.get("name"): index_at(item.get("url"), item.get("format") == "flat") for item in declared}
    flat = {index.location for index in by_name.values() if index and index.is_flat}
    pinned: dict[Any, Index | None] = {}
    for table, key in (
        (_below(tools, "uv", "sources"), "index"),
        (_below(tools, "poetry", "dependencies"), "source"),
    ):
        for name, sources in table.items() if isinstance(table, dict) else ():
            named = [source[key] for source in _tables(sources) if key in source]
            pinned[name] = by_name.get(str(named[0])) if named else None
    for package in _tables(_toml(read, "uv.lock").get("package")):
        location = _below(package, "source", "registry")
        pinned[package.get("name")] = index_at(location, location in flat) or pinned.get(package.get("name"))
    for package in _tables(_toml(read, "poetry.lock").get("package")):
        if _below(package, "source", "type") == "legacy":
            pinned[package.get("name")] = index_at(_below(package, "source", "url"))
    others = [
        index_at(item.get("url"), item.get("format") == "flat")
        for item in declared
        if not item.get("explicit")
    ]
    others += (
        index_at(url, option in ("--find-links", "-f"))
        for option, url in _REQUIREMENTS_OPTION.findall(_text(read, "requirements.txt"))
    )
    return ProjectIndexes(
        {canonicalize_name(str(name)): index for name, index in pinned.items() if index},
        [index for index in dict.fromkeys(others) if index],
    )

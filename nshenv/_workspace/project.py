"""What a project says in uv's, Poetry's and pip's files: its name, and the indexes of its packages."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from .._model.document import value_at
from .._regex import regex
from .._system.arguments import require_safe_value
from .._system.errors import NshenvError
from .._system.toml import loads
from .inputs import normalized

Index = tuple[str, ...]
"""The options by which pip and uv ask an index, of which the last is its URL. With none, they ask the user's own."""

_NAME_IN_SETUP = regex(r"""\bname *= *["']?([\w.-]+)""")
_PUBLIC_INDEX = regex(r"https://pypi\.(python\.)?org/simple/?")
_REQUIREMENTS_OPTION = regex(r"(?m)^\s*(--index-url|-i|--extra-index-url|--find-links|-f)[ =]+(\S+)")


def _tables(value: Any) -> list[dict[str, Any]]:
    """Return a TOML table, or an array of them, as a list."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, dict)]


class Project:
    """Is given a reader of the project's files. A relative index lies in the first root that has it."""

    def __init__(self, read: Callable[[str], bytes | None], roots: list[Path]) -> None:
        self._read = read
        self._roots = roots
        self._pyproject = self._toml("pyproject.toml")
        self.pinned: dict[str, Index] = {}
        """The index that a package must come from."""
        self.others: list[Index] = []
        """Those to try for a package that the user's own indexes lack, or have another build of."""
        self._read_indexes()

    def _text(self, name: str) -> str:
        return (self._read(name) or b"").decode("utf-8-sig", errors="replace")

    def _toml(self, name: str) -> dict[str, Any]:
        try:
            return loads(self._text(name))
        except ValueError:
            return {}  # Its own tool could not have used it either.

    def _tool(self, *path: str) -> list[dict[str, Any]]:
        return _tables(value_at(self._pyproject, "tool", *path))

    def name(self) -> str:
        """Return the normalised name under which the project installs; empty if no file spells that out."""
        names = [value_at(self._pyproject, *table, "name") for table in (["project"], ["tool", "poetry"])]
        names += _NAME_IN_SETUP.findall(self._text("setup.cfg") + self._text("setup.py"))
        return canonicalize_name(str(next(filter(None, names), "")))

    def _add(self, location: Any, is_flat: bool, package: Any = None) -> None:
        """Add an index, for one package or for any. A flat one is a page or a folder of files."""
        if not isinstance(location, str) or _PUBLIC_INDEX.fullmatch(location):
            return
        if "://" not in location:
            folders = [normalized(root / location) for root in self._roots]
            folder = next(filter(os.path.isdir, folders), folders[-1])
            is_flat = is_flat or any(folder.glob("*.whl")) or any(folder.glob("*.tar.gz"))
            location = folder.as_uri()
        index = ("--no-index", "--find-links", location) if is_flat else ("--index-url", location)
        # One with a variable for its password is left to the user's own settings, which may have it.
        with contextlib.suppress(NshenvError):
            require_safe_value(location, "url", "an index")
            if package:
                self.pinned[canonicalize_name(str(package))] = index
            elif index not in self.others:
                self.others.append(index)

    def _read_indexes(self) -> None:
        declared = self._tool("uv", "index") + _tables(self._toml("uv.toml").get("index"))
        declared += self._tool("poetry", "source")
        urls = {str(item.get("name")): item.get("url") for item in declared}
        flat = [item.get("url") for item in declared if item.get("format") == "flat"]
        for item in declared:
            if not item.get("explicit"):
                self._add(item.get("url"), item.get("url") in flat)
        for option, url in _REQUIREMENTS_OPTION.findall(self._text("requirements.txt")):
            self._add(url, option in ("--find-links", "-f"))

        pins: list[tuple[Any, Any]] = []
        for tool, section, key in (("uv", "sources", "index"), ("poetry", "dependencies", "source")):
            for table in self._tool(tool, section):
                for name, sources in table.items():
                    pins += [(name, urls.get(str(item[key]))) for item in _tables(sources) if key in item][:1]
        for package in _tables(self._toml("uv.lock").get("package")):
            pins.append((package.get("name"), value_at(package, "source", "registry")))
        for package in _tables(self._toml("poetry.lock").get("package")):
            if value_at(package, "source", "type") == "legacy":
                pins.append((package.get("name"), value_at(package, "source", "url")))
        for name, url in pins:
            self._add(url, url in flat, name)

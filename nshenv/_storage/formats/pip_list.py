"""The output of `pip list` and `uv pip list`, as a table or as JSON."""

import re
from pathlib import PurePosixPath
from typing import Any

from ..._regex import regex
from ..._system.errors import NshenvError
from ..documents import Text
from .conversion import Fields, PackageList, with_gaps_named

NAME = "pip list"

_TABLE = regex(r"(?m)^(Package +Version\b.*)\n-+ -[- ]*\n((?:[\w.-]+ +[0-9].*\n?)+)")
_ONLY_CONDAS = {"channel", "build_string"}
"""`conda list --json` looks alike, and its packages are not Python's."""


def recognises(document: list[Any] | Text) -> bool:
    """Return whether text has pip's table, or a list has packages and nothing else."""
    if isinstance(document, Text):
        return bool(_TABLE.search(document.content))
    return bool(document) and all(
        isinstance(item, dict) and {"name", "version"} <= item.keys() and _ONLY_CONDAS.isdisjoint(item)
        for item in document
    )


def _in_table(text: str) -> PackageList:
    table, *others = _TABLE.finditer(text)
    if others:
        raise NshenvError(f"it holds several tables of {NAME}; put each in a file of its own")
    # `--outdated` adds a column. Rows after a break, such as `...`, show that some were cut out.
    is_cut = bool(re.match(r"\s*(\.\.\.|…|[\w.-]+ +[0-9])", text[table.end() :]))
    found = PackageList(is_partial="Latest" in table[1] or is_cut)
    for row in table[2].splitlines():
        name, version, *_ = row.split()
        found.add(name, version)
    return found


def _in_json(document: list[Fields]) -> PackageList:
    found = PackageList(is_partial="latest_version" in document[0])  # With `--outdated`.
    for item in document:
        folder = PurePosixPath(item.get("editable_project_location") or "")
        url = folder.as_uri() if folder.is_absolute() else None
        found.add(item["name"], item["version"], url, editable=bool(folder.name))
    return found


def convert(document: list[Fields] | Text) -> Fields:
    """Return the fields of a record."""
    found = _in_table(document.content) if isinstance(document, Text) else _in_json(document)
    return with_gaps_named({"python_packages": found.packages}, unusable=found.unusable())

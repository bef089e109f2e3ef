"""The output of `pip list --format json`, and of uv's."""

from pathlib import PurePosixPath
from typing import Any

from .conversion import Fields, with_gaps_named
from .package_list import PackageList

NAME = "pip list"

_ONLY_CONDAS = {"channel", "build_string"}
"""`conda list --json` looks alike, and its packages are not Python's."""


def recognises(document: list[Any]) -> bool:
    """Return whether a list has packages, and nothing else."""
    return bool(document) and all(
        isinstance(item, dict) and {"name", "version"} <= item.keys() and _ONLY_CONDAS.isdisjoint(item)
        for item in document
    )


def convert(document: list[Fields]) -> Fields:
    """Return the fields of a record."""
    found = PackageList(is_partial="latest_version" in document[0])  # With `--outdated`.
    for item in document:
        folder = PurePosixPath(item.get("editable_project_location") or "")
        url = folder.as_uri() if folder.is_absolute() else None
        found.add(item["name"], item["version"], url, editable=bool(folder.name))
    return with_gaps_named({"python_packages": found.packages}, unusable=found.unusable())

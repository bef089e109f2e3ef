"""A `pylock.toml`, the lock file of PEP 751."""

import re
from typing import Any

from ..._system.errors import NshenvError
from ..documents import Text, parse_toml
from .conversion import Fields, PackageList, with_gaps_named

NAME = "pylock"


def recognises(document: Fields | Text) -> bool:
    """Return whether a document, or text that was not read as TOML, has a lock's version."""
    if isinstance(document, Text):
        return bool(re.search(r"(?m)^lock-version *=", document.content))
    return "lock-version" in document and "created-by" in document


def parsed(document: Fields) -> Any:
    """Return packaging's model of a lock, or raise if it is not valid."""
    try:
        from packaging.pylock import Pylock, PylockValidationError
    except ImportError:
        raise NshenvError("a pylock needs packaging 26 or later; upgrade packaging") from None
    try:
        return Pylock.from_dict(document)
    except PylockValidationError as error:
        raise NshenvError(f"it is not a valid pylock: {error}") from None


def _without_times(value: Any) -> Any:
    """Return a lock without its files' upload times, which are text here, and dates to packaging."""
    if isinstance(value, dict):
        return {key: _without_times(item) for key, item in value.items() if key != "upload-time"}
    return list(map(_without_times, value)) if isinstance(value, list) else value


def convert(document: Fields | Text) -> Fields:
    """Return the fields of a record."""
    table = parse_toml(document.content.encode()) if isinstance(document, Text) else document
    found = PackageList()
    for item in parsed(_without_times(table)).packages:
        source = item.vcs or item.archive
        # A lock serves many environments, and a marker need not have held in the one that was meant.
        if item.marker:
            found.add_conditional(item.name, item.version and str(item.version))
        else:
            version, commit = item.version and str(item.version), item.vcs and item.vcs.commit_id
            found.add(item.name, version, source and source.url, commit=commit)
    found.may_omit_installers()
    fields = {"python_packages": found.packages}
    return with_gaps_named(fields, absent=["python_packages.*.commit"], unusable=found.unusable())

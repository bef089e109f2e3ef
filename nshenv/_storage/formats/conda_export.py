"""The output of `conda env export`, `conda list --export` and `conda list --explicit`, and of mamba's."""

import contextlib
import re
from pathlib import Path
from typing import Any

from ..._regex import regex
from ..._secrets.redaction import redact_address
from ..._system.errors import NshenvError
from ..documents import Text, parse_yaml, read
from .conversion import Fields, with_gaps_named
from .requirements import packages_in

NAME = "conda export"

_PINNED = regex(r"(?:(\S+)::)?([\w.+-]+)==?([\w.+!]+)(?:=(\S+))?")
_LIST_HEADER = regex(r"(?m)^(# \$ conda create --name <env> --file|@EXPLICIT\b)")
_PACKAGE_URL = regex(r"(\w+://\S+)/([^/]+)-([^-/]+)-([^-/]+)\.(?:conda|tar\.bz2)(?:#\S*)?")
_BY_PIP = regex(r"([\w.-]+)=([^=]+)=(?:pypi|dev)_0")
# Any environment with Python has one of these, and hardly any list that was written by hand.
_BENEATH_PYTHON = {"openssl", "ca-certificates", "tzdata"}


def recognises(document: Fields | Text) -> bool:
    """Return whether a document, or text that was not read as YAML, lists an environment's dependencies."""
    if isinstance(document, Text):
        text = document.content
        return bool(re.search(r"(?m)^dependencies:\s*\n\s*[-#]", text) or _LIST_HEADER.search(text))
    return isinstance(document.get("dependencies"), list) and not {"name", "channels"}.isdisjoint(document)


def _packages(specs: list[str]) -> dict[str, Fields]:
    matches = [_PINNED.fullmatch(spec) for spec in specs]
    packages = {
        match[2]: {"version": match[3], "build": match[4], "channel": match[1] and redact_address(match[1])}
        for match in filter(None, matches)
    }
    has_builds = all(package["build"] for package in packages.values())
    if not packages or not all(matches) or not (has_builds or _BENEATH_PYTHON & packages.keys()):
        raise NshenvError(
            "it says what to ask conda for, and not what was installed; "
            "give the output of `conda env export`, without --from-history"
        )
    return packages


def _listed(text: str) -> Fields:
    """Return the output of `conda list` as `conda env export` would give it."""
    specs = []
    by_pip = []
    for line in map(str.strip, text.splitlines()):
        if url := _PACKAGE_URL.fullmatch(line):
            specs.append(url.expand(r"\1::\2=\3=\4"))
        elif package := _BY_PIP.fullmatch(line):
            by_pip.append(f"{package[1]}=={package[2]}")
        elif line and not line.startswith(("#", "@")):
            specs.append(line)
    return {"dependencies": [*specs, {"pip": by_pip}]}


def _table(document: Fields | Text) -> Any:
    if not isinstance(document, Text):
        return document
    text = document.content
    return _listed(text) if _LIST_HEADER.search(text) else parse_yaml(text.encode())


def channels_in(file: Path) -> list[str]:
    """Return an export's channels, in order; none for any other file. A record has them only by package."""
    if not file.is_file():
        return []
    with contextlib.suppress(NshenvError, TypeError, AttributeError):
        document = read(file)
        if recognises(document):
            return [redact_address(str(channel)) for channel in _table(document).get("channels") or ()]
    return []


def convert(document: Fields | Text) -> Fields:
    """Return the fields of a record."""
    table = _table(document)
    packages = _packages([item for item in table["dependencies"] if isinstance(item, str)])
    by_pip = (line for item in table["dependencies"] if isinstance(item, dict) for line in item["pip"] or ())
    found = packages_in("\n".join(by_pip))
    found.is_partial = True  # conda's names for its Python packages are its own.
    python = packages.get("python", {})
    is_free_threaded = re.search(r"_cp3[0-9]+t$", python.get("build") or "")
    fields = {
        "python_version": f"{python['version']} free-threading"
        if is_free_threaded
        else python.get("version"),
        "conda": {
            "name": str(table.get("name") or "") or None,
            "prefix": table.get("prefix"),
            "packages": packages,
        },
        "python_packages": found.packages,
    }
    buildless = (f"conda.packages.{name}.build" for name, item in packages.items() if not item["build"])
    return with_gaps_named(fields, unusable=[*found.unusable(), *buildless])

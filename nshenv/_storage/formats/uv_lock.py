"""A `uv.lock`, which serves every platform, extra and group of a project."""

import re

from ..._system.errors import NshenvError
from ..documents import Text, parse_toml
from .conversion import Fields, PackageList, with_gaps_named

NAME = "uv.lock"


def recognises(document: Fields | Text) -> bool:
    """Return whether a document, or text that was not read as TOML, has uv's table of packages."""
    if isinstance(document, Text):
        lines = (r"requires-python *=", r"\[\[package\]\]", r"source *= *\{")
        return all(re.search(rf"(?m)^[ \t]*{line}", document.content) for line in lines)
    return "requires-python" in document and isinstance(document.get("package"), list)


def _always_installed(packages: list[Fields]) -> set[str]:
    """Return the names of the project and of what it needs on every platform, without its extras and groups."""
    by_name: dict[str, list[Fields]] = {}
    for package in packages:
        by_name.setdefault(package["name"], []).append(package)
    waiting = [(package["name"], "") for package in packages if "." in package["source"].values()]
    reached = set()
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in reached or len(by_name.get(name, ())) != 1:
            continue
        reached.add((name, extra))
        (package,) = by_name[name]
        needs = package.get("optional-dependencies", {}).get(extra) if extra else package.get("dependencies")
        for need in needs or ():
            if "marker" not in need:
                waiting += [(need["name"], wanted) for wanted in ("", *need.get("extra", ()))]
    return {name for name, _ in reached}


def convert(document: Fields | Text) -> Fields:
    """Return the fields of a record."""
    table = parse_toml(document.content.encode()) if isinstance(document, Text) else document
    if str(table["version"]) != "1":
        raise NshenvError(f"it is a {NAME} of another version than 1; give the output of `uv export`")
    certain = _always_installed(table["package"])
    found = PackageList()
    for package in table["package"]:
        name, source = package["name"], package["source"]
        if "virtual" in source:  # A project that is not itself installed.
            continue
        if name not in certain:
            found.add_conditional(name, package.get("version"))
            continue
        # Such as `https://host/project?tag=v1#commit`.
        repository, _, commit = source.get("git", "").partition("#")
        url = repository.partition("?")[0] or source.get("url")
        found.add(name, package.get("version"), url, commit=commit or None)
    found.may_omit_installers()
    fields = {"python_packages": found.packages}
    return with_gaps_named(fields, absent=["python_packages.*.commit"], unusable=found.unusable())

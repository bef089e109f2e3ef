"""What the converters of other tools' records share."""

import re
from collections.abc import Iterable
from typing import Any

from ..._model.fields import templates_of
from ..._model.paths import dotted
from ..._sections.root import SCHEMA_VERSION, EnvironmentConfig

Fields = dict[str, Any]


def _filled(value: Any, path: str) -> Iterable[str]:
    """Yield the paths that hold a value, with `*` for a package's name or an index."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _filled(item, f"{path}.{'*' if path == '.python_packages' else key}")
    elif path == ".hardware.gpus" and value:
        yield from (inner for item in value for inner in _filled(item, f"{path}.*"))
    elif value is not None:
        yield path[1:]


def with_gaps_named(fields: Fields, *, absent: Iterable[str] = (), unusable: Iterable[str] = ()) -> Fields:
    """Return a record's fields, with every path that they do not fill listed in `not_recorded`.

    `absent` names the nulls that do mean absent; `unusable`, values that cannot be compared with ours.
    """
    held = {*_filled(fields, ""), *absent}
    holds_something = {".".join(path.split(".")[:end]) for path in held for end in range(1, 6)}
    missing = set(unusable)
    for template in map(dotted, templates_of(EnvironmentConfig)):
        prefixes = (".".join(template.split(".")[:end]) for end in range(1, 6))
        missing.add(next((prefix for prefix in prefixes if prefix not in holds_something), ""))
    missing -= {"", "schema_version", "problems", "not_recorded", "subclass_fields"}
    return {**fields, "schema_version": SCHEMA_VERSION, "problems": [], "not_recorded": sorted(missing)}


def parse_platform(text: str) -> Fields:
    """Return fields of the `linux` section from `platform.platform()`, such as `Linux-6.1.0-x86_64-with-glibc2.36`."""
    match = re.fullmatch(r"Linux-(.+)-(\w+)-with(?:-glibc([0-9.]+)|-.*)?", text[:500])
    if match:
        libc = f"glibc {match[3]}" if match[3] else None
        return {"system": "Linux", "release": match[1], "machine": match[2], "libc": libc}
    return {"system": {"macOS": "Darwin", "Windows": "Windows", "Linux": "Linux"}.get(text.partition("-")[0])}

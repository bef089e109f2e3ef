"""The output folder of a Hydra job, whose `.hydra` has the composed config and Hydra's own settings."""

import functools
import re
from pathlib import Path
from typing import Any

from ..._probes.params import bounded
from ..._regex import regex
from .. import documents
from .conversion import Fields, PackageList, parameters, with_gaps_named

NAME = "Hydra job"
_FOLDER = ".hydra"
FILES = (_FOLDER, "hydra.yaml")

_REFERENCE = regex(r"(?<!\\)\$\{(\.*)([\w.-]+)\}")
_LONGEST_CHAIN = 10


def _files_of(folder: Path) -> Path:
    return folder if folder.absolute().name == _FOLDER else folder / _FOLDER


def is_run(folder: Path) -> bool:
    """Return whether a folder is a job's, or the `.hydra` within one."""
    return (_files_of(folder) / "config.yaml").is_file()


def _resolved(params: Fields) -> Fields:
    """Return parameters with the value of each other one that they name, as in `${model.width}` or `${.width}`."""

    @functools.cache
    def value_of(key: str, depth: int) -> Any:
        def target(reference: re.Match[str]) -> Any:
            dots, name = reference.groups()
            above = key.split(".")[: -len(dots)] if dots else []
            other = ".".join([*above, name])
            return value_of(other, depth + 1) if other in params else reference[0]

        value = params[key]
        if not isinstance(value, str) or depth > _LONGEST_CHAIN:
            return value
        if whole := _REFERENCE.fullmatch(value):
            return target(whole)
        replaced = _REFERENCE.sub(lambda reference: str(target(reference)), value)
        return value if replaced == value else bounded(replaced)

    return {key: value_of(key, 0) for key in params}


def convert_run(folder: Path) -> Fields:
    """Return the fields of a record. Hydra saves a config unresolved, and a capture resolves it."""
    files = _files_of(folder)
    params = _resolved(parameters(documents.read(files / "config.yaml")) or {})
    settings = documents.read(files / "hydra.yaml")["hydra"] if (files / "hydra.yaml").is_file() else {}
    runtime = settings.get("runtime") or {}
    found = PackageList(is_partial=True)
    if runtime.get("version"):
        found.add("hydra-core", str(runtime["version"]))
    fields = {"cwd": runtime.get("cwd"), "python_packages": found.packages or None, "params": params or None}
    return with_gaps_named(fields, unusable=found.unusable())

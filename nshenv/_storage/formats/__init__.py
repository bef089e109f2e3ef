"""Records that other tools wrote, one file per tool. What one never held goes into `not_recorded`."""

import fnmatch
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._system.errors import NshenvError, describe
from ..._system.files import PathLike
from .. import documents
from . import (
    collect_env,
    conda_export,
    mlflow,
    pip_list,
    pylock,
    requirements,
    sacred,
    stable_pretraining,
    training_lock,
    wandb,
)
from .conversion import Fields
from .nshtrainer import is_nshtrainers as is_nshtrainers
from .nshtrainer import upgraded as upgraded

# Each has a `NAME`, `recognises(document)` and `convert(document)`, and the first that recognises one reads it.
# nshtrainer's record is not among them: it needs no conversion to validate, and `upgraded` mends it afterwards.
_FORMATS: dict[type, tuple[Any, ...]] = {
    dict: (training_lock, stable_pretraining, wandb, sacred, pylock, conda_export),
    list: (pip_list,),
    documents.Text: (collect_env, pylock, conda_export, pip_list, requirements),
}
# These keep a run in a folder. Each also has `FILES`, the names that mark one,
# `is_run(folder)` and `convert_run(folder)`.
_TRACKERS: tuple[Any, ...] = (wandb, mlflow, sacred)


class _Converted(dict[str, Any]):
    """The fields of a record that was read from a tracker's folder."""


def _converted(name: str, convert: Callable[[Any], Fields], source: Any) -> Fields:
    try:
        return convert(source)
    except KeyError as error:
        raise NshenvError(f"a {name} that lacks the field {error}") from None
    except (TypeError, AttributeError, ValueError, IndexError, OverflowError) as error:
        raise NshenvError(f"a {name} with a value of the wrong type ({describe(error)})") from None
    except OSError as error:
        raise documents.UnreadableError(describe(error)) from None


def convert(document: Any) -> Fields | None:
    """Return the fields of a record, if the document is in one of the known formats. Text in none is refused."""
    if isinstance(document, _Converted):
        return dict(document)
    tool = next((tool for tool in _FORMATS.get(type(document), ()) if tool.recognises(document)), None)
    if tool is None and isinstance(document, documents.Text):
        others = "pip freeze, pip list, collect_env or conda env export"
        raise documents.MalformedError(f"{document.fault}; nor is it the output of {others}")
    return None if tool is None else _converted(tool.NAME, tool.convert, document)


def is_tracked_run(folder: Path) -> bool:
    """Return whether a folder is one in which wandb, mlflow or sacred keeps a run."""
    return any(tool.is_run(folder) for tool in _TRACKERS)


def _has_files_of(tool: Any, names: list[str]) -> bool:
    return any(fnmatch.filter(names, pattern) for pattern in tool.FILES)


def may_be_tracked_run(names: list[str]) -> bool:
    """Return whether a folder with entries of these names is worth a look by `is_tracked_run`."""
    return any(_has_files_of(tool, names) for tool in _TRACKERS)


def _tracked_run_at(path: Path) -> Fields | None:
    if path.is_dir():
        folder, tools = path, _TRACKERS
    else:
        folder, tools = path.parent, tuple(tool for tool in _TRACKERS if _has_files_of(tool, [path.name]))
    tool = next((tool for tool in tools if path.exists() and tool.is_run(folder)), None)
    return None if tool is None else _Converted(_converted(tool.NAME, tool.convert_run, folder))


def read(path: PathLike) -> Any:
    """As `documents.read`, but a tracker's run is read whole, from its folder or its main file."""
    return documents.in_time(lambda: _tracked_run_at(Path(path))) or documents.read(path)

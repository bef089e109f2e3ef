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
    hydra,
    mlflow,
    mlflow_database,
    pip_list,
    pylock,
    requirements,
    sacred,
    stable_pretraining,
    training_lock,
    uv_lock,
    wandb,
)
from .conversion import Fields
from .nshtrainer import is_nshtrainers as is_nshtrainers
from .nshtrainer import upgraded as upgraded

# Each has a `NAME`, `recognises(document)` and `convert(document)`, and the first that recognises one reads it.
# nshtrainer's record is not among them: it needs no conversion to validate, and `upgraded` mends it afterwards.
_FORMATS: dict[type, tuple[Any, ...]] = {
    dict: (training_lock, stable_pretraining, wandb, sacred, pylock, uv_lock, conda_export),
    list: (pip_list,),
    documents.Text: (collect_env, pylock, uv_lock, conda_export, pip_list, requirements),
}
# These keep a run in a folder. Each also has `FILES`, the names that mark one,
# `is_run(folder)` and `convert_run(folder)`.
_TRACKERS: tuple[Any, ...] = (wandb, mlflow, sacred, hydra)


def _converted(name: str, convert: Callable[[Any], Fields], source: Any) -> Fields:
    try:
        return convert(source)
    except KeyError as error:
        raise NshenvError(f"this {name} lacks the field {error}") from None
    except (TypeError, AttributeError, ValueError, IndexError, OverflowError) as error:
        raise NshenvError(f"this {name} has a value of the wrong type ({describe(error)})") from None
    except OSError as error:
        raise documents.UnreadableError(describe(error)) from None


def convert(document: Any) -> Fields | None:
    """Return the fields of a record, if the document is in one of the known formats. Text in none is refused."""
    for tool in _FORMATS.get(type(document), ()):
        if tool.recognises(document):
            return _converted(tool.NAME, tool.convert, document)
    if isinstance(document, documents.Text):
        if requirements.pins_nothing(document):
            raise documents.NoRecordError(
                "it says what to ask pip for, and not what was installed; give the output of `pip freeze`"
            )
        others = "pip freeze, pip list, collect_env or conda env export"
        raise documents.MalformedError(f"{document.error}; nor is it the output of {others}")
    return None


def tracker_of(folder: Path, names: list[str] | None) -> Any:
    """Return the module of the tool that keeps a run in a folder, if any. `names` of its entries spare most looks."""
    for tool in _TRACKERS:
        may_be_its_run = names is None or any(fnmatch.filter(names, pattern) for pattern in tool.FILES)
        if may_be_its_run and tool.is_run(folder):
            return tool
    return None


def read(path: PathLike) -> Any:
    """As `documents.read`, but a tracker's run is read whole, from its folder, its main file or its database."""

    def tracked_run(place: Path) -> Fields | None:
        if mlflow_database.is_database(place.parent):
            return _converted(mlflow_database.NAME, mlflow_database.convert_run, place)
        if mlflow_database.is_database(place):
            count = len(mlflow_database.run_ids(place))
            hint = f"; name one as {place.name}/RUN_ID" if count else ""
            raise documents.NoRecordError(f"mlflow's store holds {count or 'no'} runs{hint}")
        folder = place if place.is_dir() else place.parent
        tool = tracker_of(folder, None if folder == place else [place.name])
        return _converted(tool.NAME, tool.convert_run, folder) if tool and place.exists() else None

    return documents.in_time(lambda: tracked_run(Path(path))) or documents.read(path)

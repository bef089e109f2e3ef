"""The options of a capture, for the functions that pass them on."""

import inspect
from collections.abc import Iterable
from typing import Any

from typing_extensions import TypedDict

from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import listing


class CaptureOptions(TypedDict, total=False):
    """The arguments of `EnvironmentConfig.from_current_environment`, which describes them."""

    root_config: object
    model: object
    datamodule: object
    base_dir: PathLike | None
    log_dir: PathLike | None
    checkpoint_dir: PathLike | None
    stdio_dir: PathLike | None
    seed: int | None
    git_root: PathLike | None
    variables: str | Iterable[str]
    skip: str | Iterable[str]
    python: PathLike | None
    timeout: float
    strict: bool
    params: object
    inputs: PathLike | Iterable[PathLike] | None
    builds: bool


def require_known_options(cls: Any, names: Iterable[str]) -> None:
    """Refuse a misspelt option at once, so that it does not cost the record when the job has started."""
    parameters = inspect.signature(cls.from_current_environment).parameters.values()
    named = [item.name for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    known = dict.fromkeys([*CaptureOptions.__annotations__, *named])
    unknown = [name for name in names if name not in known]
    if unknown:
        raise NshenvError(f"unknown option {listing(unknown)}; those of a capture are {', '.join(known)}")

"""What the caller of a capture asked for, and what must be settled before any field is read."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from .._model.capture import current, not_looked_at
from .._model.fields import FieldTable
from .._model.paths import has_wildcard
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.text import as_list, listing
from . import classes
from .git import locate, start_reading

RUN_DIRECTORIES = ("base_dir", "log_dir", "checkpoint_dir", "stdio_dir")
SKIP_ADVICE = "Give a field such as hardware or git.changes_sha256."


def can_skip(table: FieldTable, path: str) -> bool:
    """Return whether a path names one field that has its own reader. A package's metadata is read whole."""
    is_metadata = re.match(r"python_packages\.[^.]+\.(?!git(\.|$))", path)
    return bool(table.beneath(path)) and not is_metadata and not has_wildcard(path)


def _find_directory(name: str, given: PathLike | None, root_config: object) -> Path | None:
    """Return one of the run's directories, such as `log_dir`: as given, else from nshtrainer's config."""
    if given is not None:
        return Path(os.path.abspath(given))
    config: Any
    for config in (root_config, getattr(root_config, "trainer", None)):
        if hasattr(config, "id") and hasattr(getattr(config, "directory", None), "resolve_subdirectory"):
            if name == "base_dir":
                folder = config.directory.resolve_run_root_directory(config.id)
            else:
                folder = config.directory.resolve_subdirectory(config.id, name.removesuffix("_dir"))
            return Path(os.path.abspath(folder))
    return None


def run_directory(name: str) -> Callable[[], Path | None]:
    """Return the reader of one of the run's directories, which `Request.prepare` has found by then."""
    return lambda: current().run_dirs.get(name)


def class_to_describe(obj: object) -> type | None:
    """Return the class of the config, model or datamodule. With none given, it is not recorded."""
    if obj is None:
        not_looked_at()
        return None
    return classes.class_of(obj)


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
    """Refuse a misspelt option at once, so that it does not cost the record when the job has started.

    A subclass may take more options than ours. None stands for no subclass.
    """
    known = list(CaptureOptions.__annotations__)
    if cls is not None:
        for name, parameter in inspect.signature(cls.from_current_environment).parameters.items():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name not in known:
                known.append(name)
    unknown = [name for name in names if name not in known]
    if unknown:
        raise NshenvError(f"unknown option {listing(unknown)}; those of a capture are {', '.join(known)}")


class Request:
    """The options of a capture that fill fields. It is the subject of the record's root."""

    def __init__(self, options: CaptureOptions) -> None:
        self.root_config = options.get("root_config")
        self.model = options.get("model")
        self.datamodule = options.get("datamodule")
        self.directories: dict[str, Any] = {name: options.get(name) for name in RUN_DIRECTORIES}
        self.seed = options.get("seed")
        self.git_root = options.get("git_root")
        self.variables = as_list(options.get("variables"))
        self.params = options.get("params")
        self.inputs = options.get("inputs")
        self.builds = options.get("builds", False)

    def prepare(self, table: FieldTable) -> None:
        """Tell the capture under way where the run's files and model lie, which decides what is code.

        Then start git, so that it works while other fields are read.
        """
        state = current()
        for path in state.skip:
            if not can_skip(table, path):
                state.fail(path, NshenvError(f"it cannot be skipped. {SKIP_ADVICE}"))
        readers: dict[str, Callable[[], Path | None]] = {
            name: functools.partial(_find_directory, name, given, self.root_config)
            for name, given in self.directories.items()
        }
        if self.model is not None:
            readers["model"] = lambda: classes.source_file(classes.class_of(self.model))
        found = {name: path for name, path in state.read_each(readers).items() if isinstance(path, Path)}
        state.model_source = found.pop("model", None)
        state.run_dirs.update(found)
        if "git" not in state.skip:
            start_reading(lambda: locate(self.git_root))

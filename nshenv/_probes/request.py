"""What the caller of a capture asked for, and what must be settled before any field is read."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._model.capture import current
from .._model.fields import FieldTable
from .._model.paths import has_wildcard
from .._model.section import Section
from .._system.errors import NshenvError
from .._system.files import PathLike
from . import classes
from .checkout import locate
from .repository import start_reading

RUN_DIRECTORIES = ("base_dir", "log_dir", "checkpoint_dir", "stdio_dir")


def can_skip(model: type[Section], path: str) -> bool:
    """Return whether a path names one field that has its own reader. A package's metadata is read whole."""
    is_metadata = re.match(r"python_packages\.[^.]+\.(?!git(\.|$))", path)
    return bool(FieldTable(model).beneath(path)) and not is_metadata and not has_wildcard(path)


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


@dataclass(frozen=True)
class Request:
    """The options of a capture that fill fields."""

    root_config: object
    model: object
    datamodule: object
    directories: dict[str, PathLike | None]
    seed: int | None
    git_root: PathLike | None
    variables: list[str]
    params: object
    inputs: PathLike | Iterable[PathLike] | None
    builds: bool

    def prepare(self, record_class: type[Section]) -> None:
        """Tell the capture under way where the run's files and model lie, which decides what is code.

        Then start git, so that it works while other fields are read.
        """
        state = current()
        for path in state.skip:
            if not can_skip(record_class, path):
                state.fail(
                    path, NshenvError("it was to be skipped, but no field that is read alone has this path")
                )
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
            start_reading(locate, self.git_root)

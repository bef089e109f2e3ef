"""How this process was started: its command line, its seed and its run's directories."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from .._system import environ
from .._system.files import PathLike
from .._system.redaction import redact_arguments


def arguments() -> list[str]:
    """Return `sys.argv` without credentials. For `python -m name`, it begins with `-m` and the name."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    start = sys.argv[:1] if module == "__main__" else ["-m", re.sub(r"\.__main__$", "", module)]
    return redact_arguments(map(str, [*start, *sys.argv[1:]]))


def seed(given: int | None) -> int | None:
    """Return the seed that the caller gave, else the one that Lightning's `seed_everything` set."""
    return environ.integer("PL_GLOBAL_SEED") if given is None else given


def seeds_workers() -> bool | None:
    """Return whether Lightning seeds the data loader's workers; None if it was not told."""
    setting = environ.integer("PL_SEED_WORKERS")
    return None if setting is None else bool(setting)


def run_directory(name: str, given: PathLike | None, root_config: object) -> Path | None:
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

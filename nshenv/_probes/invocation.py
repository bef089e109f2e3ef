"""How this process was started: its command line and its seed."""

import re
import sys

from .._system import environ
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

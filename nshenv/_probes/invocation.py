"""How this process was started: its command line and its seed."""

import os
import re
import sys

from .._secrets.redaction import redact_arguments
from .._system import environ
from .hydra_job import current_job


def arguments() -> list[str]:
    """Return `sys.argv` without credentials. For `python -m name`, it begins with `-m` and the name."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    program = sys.argv[:1] if module == "__main__" else ["-m", re.sub(r"\.__main__$", "", module)]
    job, given = current_job(), sys.argv[1:]
    if job and job.arguments is not None:
        program = [job.script] if job.script else program
        given = job.arguments
    return redact_arguments(map(str, [*program, *given]))


def _command_without(given: list[str]) -> list[str]:
    """Return this process's command without Hydra's arguments. A script may have taken its own out of `sys.argv`."""
    backwards = sys.orig_argv[::-1]
    for argument in given:
        if argument in backwards:
            backwards.remove(argument)
    return backwards[::-1]


def python_command() -> tuple[list[str], str]:
    """Return the whole command that would run this process's work again, and the folder for it."""
    job = current_job()
    if job is None:
        return list(sys.orig_argv), os.getcwd()
    given = sys.argv[1:]
    start = [sys.executable, job.script] if job.script else _command_without(given)
    return [*start, *job.to_same_folder(given if job.arguments is None else job.arguments)], job.cwd


def seed(given: int | None) -> int | None:
    """Return the seed that the caller gave, else the one that Lightning's `seed_everything` set."""
    return environ.integer("PL_GLOBAL_SEED") if given is None else int(given)


def seeds_workers() -> bool | None:
    """Return whether Lightning seeds the data loader's workers; None if it was not told."""
    setting = environ.integer("PL_SEED_WORKERS")
    return None if setting is None else bool(setting)

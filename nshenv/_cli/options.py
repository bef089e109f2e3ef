"""The options that several commands share, and the capture that they describe."""

import math
import os
import sys
from typing import TYPE_CHECKING, Any

from typer import BadParameter, Option

from .._model.capture import DEFAULT_TIMEOUT
from .output import progress, say

if TYPE_CHECKING:
    from .._code.patch import Limits
    from .._storage.run import Run


def one_of(*choices: str, help: str, has_default: bool = True) -> Any:
    """Return an option that takes one of some words, by default the first. typer's would refuse in pydantic's terms."""

    def checked(value: str | None) -> str | None:
        if value is not None and value not in choices:
            raise BadParameter(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return Option(choices[0] if has_default else None, metavar="|".join(choices), callback=checked, help=help)


def _above_zero(default: float, unit: str, help: str) -> Any:
    def checked(value: float) -> float:
        if not 0 < value < math.inf:
            raise BadParameter("it must be a number above 0")
        return value

    return Option(default, metavar=unit, callback=checked, help=help)


_TERM = "A kind (packages) or a path pattern (python_packages.ipython); repeat it, or use commas."

FORMAT = one_of("table", "json", "markdown", help="How to print the result.")
PYTHON = Option(None, metavar="PATH", help="Describe this interpreter or virtualenv; it needs no nshenv.")
TIMEOUT = _above_zero(DEFAULT_TIMEOUT, "SECONDS", "Time limit for reading the environment.")
ONLY = Option([], metavar="WHAT", help=f"Fields to take, and no others. {_TERM}")
IGNORE = Option([], metavar="WHAT", help=f"Fields to leave out. {_TERM}")
INCLUDE = Option([], metavar="WHAT", help="Fields to add to the default kinds, such as code or numerics.")
INPUTS = Option([], "--input", metavar="PATH", help="A file or folder that the run reads; repeat it.")
VARIABLES = Option([], "--variable", metavar="NAME", help="Record this variable too.")
FORCE = Option(False, "--force", help="Replace the file if it exists.")
MAX_FILE_SIZE = _above_zero(1, "MIB", "Largest untracked file in the patch, in MiB.")
MAX_PATCH_SIZE = _above_zero(10, "MIB", "Largest patch, in MiB.")


def limits(max_file_size: float, max_patch_size: float) -> "Limits":
    from .._code.patch import Limits

    return Limits(int(max_file_size * 2**20), int(max_patch_size * 2**20))


def here(python: str | None, timeout: float, **options: Any) -> "Run":
    """Capture this environment, or that of another interpreter."""
    from .._probes import interpreter
    from .._probes.request import SKIP_ADVICE, can_skip
    from .._sections.capture import capture_document
    from .._sections.table import FIELDS
    from .._storage.run import Run
    from .._system.time_limit import deadline_in

    for path in options.get("skip", ()):
        if not can_skip(FIELDS, path):
            raise BadParameter(f"cannot skip {path!r}. {SKIP_ADVICE}", param_hint="--skip")
    if python == "":
        raise BadParameter("it is empty; is the variable that you gave it set?", param_hint="--python")
    is_conda_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    active = os.environ.get("VIRTUAL_ENV") or (None if is_conda_base else os.environ.get("CONDA_PREFIX"))
    if python:
        # A capture would only list a wrong path among its problems.
        interpreter.ask(python, deadline_in(timeout))
    elif active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        # pipx and uvx run nshenv from an environment of its own, which is seldom the one meant.
        say(f"describing {sys.prefix}, not the active environment; for that one, add --python {active}")
    with progress() as step:
        step("Reading the environment")
        return Run(capture_document(python=python, timeout=timeout, **options))

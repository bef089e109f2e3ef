"""The options that several commands share, and the capture that they describe."""

import math
import os
import sys
from typing import TYPE_CHECKING, Any

from .._system.errors import NshenvError
from .._system.time_limit import DEFAULT_TIMEOUT
from .output import progress, say
from .parsing import Argument, argument, number, one_of, repeated, switch

if TYPE_CHECKING:
    from .._code.worktree import Limits
    from .._storage.run import Run


def _above_zero(name: str, default: float, unit: str, help: str) -> Argument:
    checked = number(float, lambda value: 0 < value < math.inf, "a number above 0")
    return argument(
        name, type=checked, default=default, metavar=unit, help=f"{help} The default is {default:g}."
    )


_TERM = "Give a kind (packages) or a path pattern (python_packages.ipython); repeat it, or use commas."

ONE_OR_MORE = number(int, lambda value: value >= 1, "a whole number, 1 or more")
FORMAT = one_of("--format", "table", "json", "markdown", help="How to print the result.")
PYTHON = argument(
    "--python", metavar="PATH", help="Describe this interpreter or virtualenv; it needs no nshenv."
)
TIMEOUT = _above_zero("--timeout", DEFAULT_TIMEOUT, "SECONDS", "Time limit for reading the environment.")
ONLY = repeated("--only", metavar="WHAT", help=f"Use only these fields. {_TERM}")
IGNORE = repeated("--ignore", metavar="WHAT", help=f"Leave these fields out. {_TERM}")
INPUTS = repeated(
    "--input", dest="inputs", metavar="PATH", help="A file or folder that the run reads; repeat it."
)
VARIABLES = repeated("--variable", dest="variables", metavar="NAME", help="Record this variable too.")
FORCE = switch("--force", help="Replace the file if it exists.")
MAX_FILE_SIZE = _above_zero("--max-file-size", 1, "MIB", "Largest untracked file in the patch, in MiB.")
MAX_PATCH_SIZE = _above_zero("--max-patch-size", 10, "MIB", "Largest patch, in MiB.")


def limits(max_file_size: float, max_patch_size: float) -> "Limits":
    from .._code.worktree import Limits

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
            raise NshenvError(f"cannot skip {path!r}. {SKIP_ADVICE}")
    if python == "":
        raise NshenvError("--python is empty; is the variable that you gave it set?")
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

"""The options that several commands share, and the capture that they describe."""

import enum
import math
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from .output import progress, say

if TYPE_CHECKING:
    from .._code.patch import Limits
    from .._storage.run import Run


class Format(str, enum.Enum):
    table = "table"
    json = "json"
    markdown = "markdown"


def _positive(value: float) -> float:
    if not (math.isfinite(value) and value > 0):
        raise BadParameter("it must be a number above 0")
    return value


_TERM = "A kind (packages) or a path pattern (python_packages.ipython); repeat it, or use commas."

OutputFormat = Annotated[Format, Option("--format", help="How to print the result.")]
Python = Annotated[
    str | None, Option(metavar="PATH", help="Describe this interpreter or virtualenv; it needs no nshenv.")
]
Timeout = Annotated[
    float, Option(metavar="SECONDS", callback=_positive, help="Time limit for reading the environment.")
]
Only = Annotated[list[str] | None, Option(metavar="WHAT", help=f"Fields to take, and no others. {_TERM}")]
Ignore = Annotated[list[str] | None, Option(metavar="WHAT", help=f"Fields to leave out. {_TERM}")]
Include = Annotated[
    list[str] | None,
    Option(metavar="WHAT", help="Fields to add to the default kinds, such as code or numerics."),
]
Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="PATH", help="A file or folder that the run reads; repeat it."),
]
Variables = Annotated[
    list[str] | None, Option("--variable", metavar="NAME", help="Record this variable too.")
]
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]
MaxFileSize = Annotated[
    float, Option(metavar="MIB", callback=_positive, help="Largest untracked file in the patch, in MiB.")
]
MaxPatchSize = Annotated[float, Option(metavar="MIB", callback=_positive, help="Largest patch, in MiB.")]


def limits(max_file_size: float, max_patch_size: float) -> "Limits":
    from .._code.patch import Limits

    return Limits(int(max_file_size * 2**20), int(max_patch_size * 2**20))


def _mention_other_environment() -> None:
    """pipx and uvx run nshenv from an environment of its own, which is seldom the one meant."""
    is_conda_base = os.environ.get("CONDA_DEFAULT_ENV") == "base"
    active = os.environ.get("VIRTUAL_ENV") or (None if is_conda_base else os.environ.get("CONDA_PREFIX"))
    if active and os.path.realpath(active) != os.path.realpath(sys.prefix):
        say(f"describing {sys.prefix}, not the active environment; for that one, add --python {active}")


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
    if python is None:
        _mention_other_environment()
    else:
        # A capture would only list a wrong path among its problems.
        interpreter.ask(python, deadline_in(timeout))
    with progress() as step:
        step("Reading the environment")
        return Run(capture_document(python=python, timeout=timeout, **options))

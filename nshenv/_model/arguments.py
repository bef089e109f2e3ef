"""How a record spells a command's arguments, so that two commands compare as `--lr 0.1 -> 0.3`."""

import os
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from typing import Any

from .._regex import regex
from .._system.arguments import absolute, by_flag

OUTPUT = "(output)"
"""In a record, the value of an argument that only names where output goes."""
RUN_FOLDER = "(run folder)"
"""In a recorded argument, stands for the folder of the run's own records."""

_NUMBER = regex(r"[-+]?(?=\.?[0-9])(0|[1-9][0-9]{0,39})?(\.[0-9]{0,40})?([eE][-+]?[0-9]{1,3})?")
_MAY_BE_A_VERSION = regex(r"[1-9][0-9]*\.[0-9]*[1-9]0+")
_EXACT = Context(prec=80)
_NAMES_OUTPUT = regex(r"(?i)(?<![a-z])(out(put|dir)?|save|(log|run|root)[-_]?dir)(?![a-z])|^-o$")
_RANK = regex(r"--(local|node)[-_]rank")


def number_by_value(value: Any) -> Any:
    """Return an argument with each number in one spelling, so that `1e-3` is `0.001`. `007` and `3.10` stay text."""
    if isinstance(value, list):
        return [number_by_value(item) for item in value]
    if isinstance(value, str) and _NUMBER.fullmatch(value) and not _MAY_BE_A_VERSION.fullmatch(value):
        return format(Decimal(value).normalize(_EXACT), "f")
    return value


def program_and_flags(
    argv: Sequence[str], cwd: str, name_of: Callable[[str], str]
) -> tuple[str, dict[str, Any]]:
    """Return the name of a Python program, and its arguments by flag. `name_of` shortens an absolute path."""
    program, *rest = argv
    if program == "-m" and rest:
        program = f"-m {rest.pop(0)}"
    elif not program.startswith("-"):
        program = name_of(absolute(program, cwd))
        # An installed script is the same in any virtualenv.
        if os.path.basename(os.path.dirname(program)) == "bin":
            program = os.path.basename(program)
    return program, by_flag(rest)


def _within(path: str, folder: str) -> str | None:
    """Return a path as seen from a folder; None if it lies outside."""
    start = folder.rstrip("/") + "/"
    return path.removeprefix(start) if path.startswith(start) else None


def unwatched_arguments(argv: Sequence[str], cwd: str, root: str, run_dirs: Sequence[str]) -> dict[str, Any]:
    """Return an unwatched run's arguments as a watch would have recorded them, as far as its record tells.

    Args:
        root: The checkout, or else the working directory.
        run_dirs: The run's own folders, with `base_dir` first.
    """
    own_folders = [folder for folder in run_dirs if not _within(root + "/", folder) and folder != root]

    def as_recorded(flag: str, value: Any) -> Any:
        if isinstance(value, list):
            return [as_recorded(flag, item) for item in value]
        if not isinstance(value, str) or not value:
            return value
        path = os.path.normpath(os.path.join(cwd, value))
        names_output = bool(_NAMES_OUTPUT.search(flag))
        for folder in own_folders:
            inside = _within(path, folder)
            if path == folder and (names_output or not _NUMBER.fullmatch(value)):
                return OUTPUT
            if names_output and (inside or _within(folder, path)):
                return OUTPUT
            if inside and "/" in value:
                return f"{RUN_FOLDER}/{inside}"
        return (_within(path, root) or value) if os.path.isabs(value) else value

    program, flags = program_and_flags(argv, cwd, lambda script: _within(script, root) or script)
    values = {flag: as_recorded(flag, value) for flag, value in flags.items() if not _RANK.fullmatch(flag)}
    return {"program": program} | values

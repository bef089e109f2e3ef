"""A command's arguments by flag, so that two commands compare as `--lr 0.1 -> 0.3`."""

import os
import re
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any

OUTPUT = "(output)"
"""In a record, the value of an argument that only names where output goes."""
RUN_FOLDER = "(run folder)"
"""In a recorded argument, stands for the folder of the run's own records."""

_FLAG = re.compile(r"--?[A-Za-z_][^\s=]*")
_OVERRIDE = re.compile(r"[+~]{0,2}[A-Za-z_][\w./@-]*")
_NUMBER = re.compile(r"[-+]?(?=\.?[0-9])(0|[1-9][0-9]{0,39})?(\.[0-9]{0,40})?([eE][-+]?[0-9]{1,3})?")
_EXACT = Context(prec=80)
_NAMES_OUTPUT = re.compile(r"(?i)(?<![a-z])(out(put|dir)?|save|(log|run|root)[-_]?dir)(?![a-z])|^-o$")
_RANK = re.compile(r"--(local|node)[-_]rank")
_NOT_A_RUN = re.compile(r"nshenv|(ipykernel|colab_kernel)_launcher(\.py)?|ipykernel|ipython[0-9]*")


def grouped(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Return each flag with its own and its values' arguments. Those before any flag are `#1`, `#2` and so on."""
    groups: list[tuple[str, list[str]]] = []
    takes_values, position = False, 0
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        awaits_value = takes_values and len(groups[-1][1]) == 1
        if equals and (_FLAG.fullmatch(name) or (_OVERRIDE.fullmatch(name) and not awaits_value)):
            groups.append((name, [argument]))
            takes_values = False
        elif _FLAG.fullmatch(argument):
            groups.append((argument, [argument]))
            takes_values = True
        elif takes_values:
            groups[-1][1].append(argument)
        else:
            position += 1
            groups.append((f"#{position}", [argument]))
    return groups


def values_of(flag: str, arguments: list[str]) -> list[str | bool]:
    """Return the values in one of the groups of `grouped`; true for a flag that has none."""
    if flag.startswith("#"):
        return [*arguments]
    if arguments[0] != flag:
        return [arguments[0].partition("=")[2]]
    return [*arguments[1:]] or [True]


def by_flag(arguments: Sequence[str]) -> dict[str, Any]:
    """Return each flag's value: text, a list of several, or true for none.

    `--lr=1` is `--lr 1`, and Hydra's `lr=1` has the flag `lr`.
    """
    values: dict[str, list[str | bool]] = {}
    for flag, group in grouped(arguments):
        values.setdefault(flag, []).extend(values_of(flag, group))
    for name in [name for name in values if re.match(r"--no[-_]", name) and f"--{name[5:]}" in values]:
        # Of a switch and its opposite, the last counts.
        last = [argument for argument in arguments if argument in (name, f"--{name[5:]}")][-1:]
        values[name] = [*values[name], *last]
    return {name: items[0] if len(items) == 1 else items for name, items in values.items()}


def number_by_value(value: Any) -> Any:
    """Return an argument with each number in one spelling, so that `1e-3` is `0.001`. `007` stays text."""
    if isinstance(value, list):
        return [number_by_value(item) for item in value]
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return format(Decimal(value).normalize(_EXACT), "f")
    return value


def is_users_command(argv: Sequence[str] | None) -> bool:
    """Return whether a record's `argv` says how a run was started. nshenv's own does not, nor a notebook's."""
    if not argv:
        return False
    program = argv[1] if argv[0] == "-m" and len(argv) > 1 else os.path.basename(argv[0])
    return not _NOT_A_RUN.fullmatch(program)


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

    program, *rest = argv
    if program == "-m" and rest:
        program = f"-m {rest.pop(0)}"
    elif not program.startswith("-"):
        script = os.path.normpath(os.path.join(cwd, program))
        # An installed script is the same in any virtualenv.
        is_installed = os.path.basename(os.path.dirname(script)) == "bin"
        program = os.path.basename(script) if is_installed else _within(script, root) or script
    flags = {flag: as_recorded(flag, value) for flag, value in by_flag(rest).items()}
    return {"program": program} | {flag: value for flag, value in flags.items() if not _RANK.fullmatch(flag)}

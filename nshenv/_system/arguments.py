"""Command lines: their program, their arguments by flag, the paths that they name, and what may go into one."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

from .._regex import regex
from .errors import NshenvError
from .text import printable

_PYTHON = regex(r"(python|pypy)[0-9.]*t?")
_OPTIONS_WITH_VALUES = ("-W", "-X", "--check-hash-based-pycs")
_NOT_A_RUN = regex(r"nshenv|(ipykernel|colab_kernel)_launcher(\.py)?|ipykernel|ipython[0-9]*")
_FLAG = regex(r"--?[A-Za-z_][^\s=]*")
_OVERRIDE = regex(r"[+~]{0,2}[A-Za-z_][\w./@-]*")
_PLAIN_FORMS = {
    "name": r"[A-Za-z0-9_][A-Za-z0-9._+-]*",
    "version": r"[A-Za-z0-9][A-Za-z0-9.+!_~*:-]*",
    "commit": r"[0-9a-f]{40}|[0-9a-f]{64}",
    "revision": r"[A-Za-z0-9][A-Za-z0-9._-]*",
    # pip would expand ${NAME}, and read what follows a space or a backslash as options.
    "url": r"((hg|svn|bzr)\+)?(https?|ssh|git|svn|file)://(?!-)[^\s\\$]*",
    "remote": r"(https?|ssh|git|file)://(?!-)[^\s]*|(?!.*::)([\w.-]+@)?\w[\w.-]*:(?!//|-)\S+|/.*|[A-Za-z]:[\\/].*",
    "subdirectory": r"[^-/\\:][^\\]*",
    "channel": r"[A-Za-z0-9/][^\s]*",
}


def is_python(program: str) -> bool:
    return bool(_PYTHON.fullmatch(os.path.basename(program)))


def program_in(command: Sequence[str]) -> list[str]:
    """Return a Python command line without the interpreter and its options: `[script, ...]` or `[-m, name, ...]`."""
    rest = list(command[1:])
    while rest and rest[0].startswith("-") and rest[0] != "-":
        option = rest.pop(0)
        code = re.fullmatch(r"-[bBdEiIOPqsSuvx]*([cm])(.*)", option, re.DOTALL)
        if code:
            return [f"-{code[1]}", *([code[2]] if code[2] else []), *rest]
        if option in _OPTIONS_WITH_VALUES:
            rest = rest[1:]
    return rest


def is_users_command(argv: Sequence[str] | None) -> bool:
    """Return whether a record's `argv` says how a run was started. nshenv's own does not, nor a notebook's."""
    if not argv:
        return False
    program = argv[1] if argv[0] == "-m" and len(argv) > 1 else os.path.basename(argv[0])
    return not _NOT_A_RUN.fullmatch(program)


def grouped(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Return each flag with its own and its values' arguments. Those before any flag are `#1`, `#2` and so on."""
    groups: list[tuple[str, list[str]]] = []
    takes_values = False
    position = 0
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


def absolute(text: str, cwd: str) -> str:
    """Return the path that an argument names for a command that runs in `cwd`."""
    return os.path.normpath(os.path.join(cwd, os.path.expanduser(text)))


def paths_named_by(arguments: Iterable[str], cwd: str) -> Iterator[str]:
    """Yield each path that an argument, its value after `=`, or an item of that may be."""
    for argument in arguments:
        texts = set()
        for value in (argument, argument.partition("=")[2]):
            texts.update([value, *value.strip("[]").split(",")])
        for text in texts:
            if text and "\0" not in text and "\n" not in text:
                yield absolute(text, cwd)


def split_option(argument: str) -> tuple[str, str]:
    """Return an argument's `--option=` or `key=`, which may be empty, and its value."""
    option, equals, value = argument.partition("=")
    return (option + equals, value) if equals and "/" not in option else ("", argument)


def require_safe_value(value: object, what: str, field: str) -> str:
    """Return a record's text for a command, a requirements file or a path, if it has the plain form of a `what`."""
    text = value if isinstance(value, str) else str(value)
    if what == "remote" and text.startswith("/"):
        text = os.path.normpath(text)  # `git clone ../repo` keeps the `..`.
    parts = PurePosixPath(re.sub(r"[\\:]", "/", re.sub("(?i)%2e", ".", text))).parts
    escapes = ".." in parts or (what == "subdirectory" and ".git" in map(str.lower, parts))
    if escapes or " -" in text or not text.isprintable() or not re.fullmatch(_PLAIN_FORMS[what], text):
        raise NshenvError(
            f"refusing the record: {printable(field)} is not a plain {what}, and could act as an option "
            f"or a path: {text[:100]!r}"
        )
    return text

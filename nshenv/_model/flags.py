"""A command's arguments by flag, so that two commands compare as `--lr 0.1 -> 0.3`."""

import re
from collections.abc import Sequence
from typing import Any

_FLAG = re.compile(r"--?[A-Za-z_][^\s=]*")
_OVERRIDE = re.compile(r"[+~]{0,2}[A-Za-z_][\w./@-]*")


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

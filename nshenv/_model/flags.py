"""A command's arguments by flag, so that two commands compare as `--lr 0.1 -> 0.3`."""

import re
from collections.abc import Sequence
from typing import Any

_FLAG = re.compile(r"--?[A-Za-z_][^\s=]*")
_OVERRIDE = re.compile(r"[+~]{0,2}[A-Za-z_][\w./@-]*")


def by_flag(arguments: Sequence[str]) -> dict[str, Any]:
    """Return each flag's value: text, a list of several, or true for none.

    `--lr=1` is `--lr 1`, and Hydra's `lr=1` has the flag `lr`. Arguments before any flag are `#1`, `#2` and so on.
    """
    values: dict[str, list[str | bool]] = {}
    flag, position = None, 0
    for argument in arguments:
        name, equals, value = argument.partition("=")
        awaits_value = flag is not None and values[flag][-1] is True
        if equals and (_FLAG.fullmatch(name) or (_OVERRIDE.fullmatch(name) and not awaits_value)):
            values.setdefault(name, []).append(value)
            flag = None
        elif _FLAG.fullmatch(argument):
            flag = argument
            values.setdefault(flag, []).append(True)
        elif flag:
            values[flag][-1:] = [argument] if awaits_value else [values[flag][-1], argument]
        else:
            position += 1
            values[f"#{position}"] = [argument]
    for name in [name for name in values if re.match(r"--no[-_]", name) and f"--{name[5:]}" in values]:
        # Of a switch and its opposite, the last counts.
        last = [argument for argument in arguments if argument in (name, f"--{name[5:]}")][-1:]
        values[name] = [*values[name], *last]
    return {name: items[0] if len(items) == 1 else items for name, items in values.items()}

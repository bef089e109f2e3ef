"""How the commands of some records differ, for the headline of their diff."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from .._model.flags import by_flag
from .._sections.root import EnvironmentConfig

_MAX_VALUE = 40


def command_of(record: EnvironmentConfig) -> list[str] | None:
    """Return a run's Python command line. A record that nshenv's own command line captured has none."""
    argv = record.argv
    if not argv or os.path.basename(argv[0]) == "nshenv" or argv[:2] == ["-m", "nshenv"]:
        return None
    return argv


def _flags_of(command: list[str]) -> dict[str, Any]:
    program, *arguments = command
    if program == "-m" and arguments:
        program = arguments.pop(0)
    return {"the program": os.path.basename(program), **by_flag(arguments)}


def _text(value: Any) -> str:
    if value is None or value is True:
        return "(given)" if value else "(none)"
    text = " ".join(map(_text, value)) if isinstance(value, list) else shlex.quote(value)
    return text if len(text) <= _MAX_VALUE else f"...{text[-_MAX_VALUE:]}"


def flag_changes(commands: Sequence[list[str] | None]) -> list[str]:
    """Return a phrase such as `--lr 0.1 -> 0.3` for each flag that differs. Among many commands, its name alone."""
    tables = [_flags_of(command) for command in commands if command]
    phrases = []
    for flag in dict.fromkeys(flag for table in tables for flag in table):
        values = [table.get(flag) for table in tables]
        if values.count(values[0]) != len(values):
            phrases.append(f"{flag} {' -> '.join(map(_text, values))}" if len(values) == 2 else flag)
    return phrases


def command_changes(records: Sequence[EnvironmentConfig]) -> list[str]:
    """Return how the records' commands differ: as they were given if all were watched, else as Python got them."""
    runs = [record.run for record in records]
    as_given = flag_changes([run.command for run in runs if run is not None]) if None not in runs else []
    return flag_changes([command_of(record) for record in records]) or as_given

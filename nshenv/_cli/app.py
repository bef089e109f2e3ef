"""The `nshenv` program. A command imports what it needs when it runs, since imports are most of its time."""

import importlib
import sys
from collections.abc import Sequence

from .._system.errors import NshenvError
from .parsing import Command

COMMANDS = {
    "run": "running",
    "show": "records",
    "capture": "records",
    "validate": "records",
    "schema": "records",
    "ls": "comparing",
    "diff": "comparing",
    "why": "comparing",
    "report": "comparing",
    "bisect": "reproducing",
    "lock": "comparing",
    "check": "comparing",
    "export": "reproducing",
    "snapshot": "reproducing",
    "pack": "reproducing",
    "restore": "reproducing",
    "rerun": "reproducing",
    "resume": "running",
}
"""The module of each command."""

_HELP = """usage: nshenv [--version] [--help] COMMAND ...

What a training run ran on, what changed since, and how to get it back.

Commands:
{}

`nshenv COMMAND --help` gives a command's options and an example.

Exit status: 0 for success; 1 for a difference, a rejected record or nothing to resume;
2 for wrong use or unusable input."""


def command_named(name: str) -> Command:
    command: Command = getattr(importlib.import_module(f".{COMMANDS[name]}", __package__), name)
    return command


def _help() -> str:
    lines = []
    for name in COMMANDS:
        first_line = (command_named(name).function.__doc__ or "").partition("\n")[0]
        lines.append(f"  {name:<10}{first_line}")
    return _HELP.format("\n".join(lines))


def run_program(words: Sequence[str]) -> int:
    """Do what a command line asks for, and return the exit status."""
    if not words:
        print(_help(), file=sys.stderr)
        return 2
    name = words[0]
    if name in COMMANDS:
        command = command_named(name)
        return command.function(**command.parse(words[1:])) or 0
    if name in ("-h", "--help"):
        print(_help())
    elif name == "--version":
        from importlib.metadata import version

        print(f"nshenv {version('nshenv')}")
    else:
        import difflib

        guesses = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {guesses[0]}?" if guesses else "See `nshenv --help`."
        raise NshenvError(f"{name!r} is not a command. {advice}")
    return 0

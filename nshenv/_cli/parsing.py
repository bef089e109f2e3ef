"""Declaring a command's arguments, and reading them with argparse."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from .._system.errors import NshenvError

COMMAND = "command"
"""The name of a last argument that is another program's command line."""


class Argument(NamedTuple):
    """What `add_argument` takes."""

    names: tuple[str, ...]
    settings: dict[str, Any]


def argument(*names: str, **settings: Any) -> Argument:
    return Argument(names, settings)


def switch(*names: str, **settings: Any) -> Argument:
    """Return an option that takes no value. One that is on by default also gets its `--no-` form."""
    is_off = settings.get("default", False) is False
    return argument(*names, action="store_true" if is_off else argparse.BooleanOptionalAction, **settings)


def repeated(*names: str, **settings: Any) -> Argument:
    """Return an option that may be given many times, and whose value is a list."""
    return argument(*names, action="append", default=[], **settings)


def one_of(name: str, *choices: str, **settings: Any) -> Argument:
    """Return an option that takes one of some words, by default the first."""

    def checked(value: str) -> str:
        if value not in choices:
            raise argparse.ArgumentTypeError(f"{value!r} is not one of {', '.join(choices)}")
        return value

    return argument(name, type=checked, metavar="|".join(choices), **{"default": choices[0], **settings})


def number(kind: type, is_allowed: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    """Return the `type` of an option that takes a number. `wanted` says which, as in "a number above 0"."""

    def checked(text: str) -> float:
        try:
            value: float | None = kind(text)
        except ValueError:
            value = None
        if value is None or not is_allowed(value):
            raise argparse.ArgumentTypeError(f"it must be {wanted}")
        return value

    return checked


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NshenvError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")


class Command(NamedTuple):
    """A function that returns an exit status, or None for 0. Its docstring is its help."""

    function: Callable[..., int | None]
    example: str
    arguments: Sequence[Argument]

    def _parser(self) -> _Parser:
        name = f"nshenv {self.function.__name__}"
        parser = _Parser(
            name,
            description=(self.function.__doc__ or "").replace("\n    ", "\n"),
            epilog=f"Example:\n  {name} {self.example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            add_help=False,
        )
        for names, settings in self.arguments:
            parser.add_argument(*names, **settings)
        parser.add_argument("-h", "--help", action="help", help="Show this help.")
        return parser

    def _sorted_out(self, words: Sequence[str]) -> tuple[list[str], list[str]]:
        """Return the options, each joined to its value, and the other words.

        argparse would take the value in `--sort -loss` for an option, and wants the other words side by side.
        """
        with_value: set[str] = set()
        for names, settings in self.arguments:
            if settings.get("action") in (None, "append"):
                with_value.update(names)
        # What follows the first word of the command that `run` is given is that command's, also without `--`.
        begins_with_command = self.arguments[0].names == (COMMAND,)
        options: list[str] = []
        others: list[str] = []
        rest = iter(words)
        for word in rest:
            if word == "--":
                others += rest
            elif word == "-" or not word.startswith("-"):
                others.append(word)
                if begins_with_command:
                    others += rest
            elif word in with_value and (value := next(rest, None)) is not None:
                options.append(f"{word}={value}")
            else:
                options.append(word)
        return options, others

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the function's arguments, given the words after the command's name."""
        options, others = self._sorted_out(words)
        values = vars(self._parser().parse_args([*options, "--", *others] if others else options))
        if COMMAND in values:
            # Before Python 3.13, argparse drops a `--` from within it.
            positional = [names for names, _ in self.arguments if not names[0].startswith("-")]
            values[COMMAND] = others[len(positional) - 1 :]
        return values


def command(example: str, *arguments: Argument) -> Callable[[Callable[..., int | None]], Command]:
    """Make a function a command, given the arguments of an example, and those that it takes."""
    return lambda function: Command(function, example, arguments)

"""The variables that a run asks for, going by its sources and configs, and those that it takes from a `.env`."""

import contextlib
import os
from collections.abc import Mapping

from .._regex import regex
from .._system.files import MIB, read_text

_ASKS_FOR_VARIABLES = regex(rb"environ|getenv|expandvars")
_NAMED_VARIABLE = regex(rb"""(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["'](\w+)["']|oc\.env:(\w+)""")
_CAPITALS = regex(rb"""["']([A-Z][A-Z0-9_]*)["']|\$\{?([A-Z][A-Z0-9_]*)""")
_READS_STANDARD_INPUT = regex(rb"sys\.stdin\b(?!\.isatty|\.fileno)|\bfileinput\b|(?<![\w.])input\(")
SHELL_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm")
_OF_SHELL = regex(rb"\$\{?([A-Z][A-Z0-9_]*)")
_DOTENV = regex(r"(/\.env([._-][^/]*)?|\.env)$")
_ASSIGNMENT = regex(
    r"""(?mx) ^ \ufeff? [ \t]* (?:export[ \t]+)? (\w+) [ \t]* = [ \t]*
    (?: "([^"]*)" | '([^']*)' | ([^\r\n]*?) ) (?:[ \t]+\#.*)? [ \t\r]* $"""
)
_NUMBER_OR_SWITCH = regex(r"(?i)-?[0-9.]{1,6}(e-?[0-9]+)?|true|false|yes|no|on|off")


class Variables:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.may_read_standard_input = False
        self._of_shell: set[str] = set()
        self._from_dotenv: dict[str, str] = {}

    def learn_from(self, path: str, content: bytes) -> None:
        """Note the variables that a source, a config or a shell script mentions."""
        if path.endswith(SHELL_SCRIPTS):
            self._of_shell.update(name.decode() for name in _OF_SHELL.findall(content))
            return
        names = _NAMED_VARIABLE.findall(content)
        is_config = path.endswith((".yaml", ".yml"))
        if not is_config and _ASKS_FOR_VARIABLES.search(content):
            names += _CAPITALS.findall(content)  # `os.environ` may go by another name.
        self.names.update((first or second).decode() for first, second in names)
        if not is_config and _READS_STANDARD_INPUT.search(content):
            self.may_read_standard_input = True

    def learn_from_dotenv(self, path: str) -> None:
        """Note the assignments in a file, if it is a `.env`."""
        with contextlib.suppress(OSError):
            text = read_text(path, MIB) if _DOTENV.search(path) else None
            for name, *values in _ASSIGNMENT.findall(text or ""):
                self._from_dotenv[name] = "".join(values)

    def of_process(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that matter to a process that was given these. Some may still be credentials."""
        values = {
            name: os.environ[name] for name in self._of_shell if name in os.environ
        }  # The command was given these.
        values |= {name: given[name] for name in self.names if name in given}
        for name, value in self._from_dotenv.items():
            # Any other text in such a file may be a secret. pydantic's settings, for one, name no variable.
            if name in self.names or _NUMBER_OR_SWITCH.fullmatch(value):
                values[name] = given.get(name, value)
                if values[name] != value:
                    values[f"{name} in .env"] = value  # Either may have won.
        return values

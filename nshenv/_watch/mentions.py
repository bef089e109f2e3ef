"""What the text of a script tells of a run that no audit event does."""

import re
from collections.abc import Iterator

TEXT_SUFFIXES = (".py", ".yaml", ".yml", ".sh", ".bash", ".sbatch", "Makefile", "makefile")
"""Of the files that are worth a look."""

_ASKS_FOR_VARIABLES = re.compile(rb"environ|getenv|expandvars")
_NAMED_VARIABLE = re.compile(rb"""(?:environ(?:\.get)?|getenv)\s*[\[(]\s*["'](\w+)["']|oc\.env:(\w+)""")
_CAPITALS = re.compile(rb"""["']([A-Z][A-Z0-9_]*)["']|\$\{?([A-Z][A-Z0-9_]*)""")
_SOURCED = re.compile(
    rb"""(?m)(?:^|[;&]\s*|^\s+)(?:source|\.|include|(?:ba)?sh) +["']?([\w./-]+)["']?\s*(?:$|[;&#\s])"""
)
_REPLACED_PATH = re.compile(rb"(?m)^[^#\n]*\bPYTHONPATH=(?!\S*PYTHONPATH)")
_READS_STANDARD_INPUT = re.compile(rb"sys\.stdin\b(?!\.isatty|\.fileno)|\bfileinput\b|(?<![\w.])input\(")


def variables_in(path: str, content: bytes) -> Iterator[str]:
    """Yield the names of the variables that a source or a config may ask for."""
    found = _NAMED_VARIABLE.findall(content)
    if path.endswith(".py") and _ASKS_FOR_VARIABLES.search(content):
        found += _CAPITALS.findall(content)  # `os.environ` may go by another name.
    return ((first or second).decode() for first, second in found)


def is_shell(path: str) -> bool:
    return not path.endswith((".py", ".yaml", ".yml"))


def files_run_by(script: bytes) -> list[str]:
    """Return the files that a shell script or a makefile takes in by a literal name."""
    return [name.decode() for name in _SOURCED.findall(script)]


def replaces_python_path(script: bytes) -> bool:
    """Return whether a shell script sets PYTHONPATH without keeping what it had, which shuts the observer out."""
    return bool(_REPLACED_PATH.search(script))


def reads_standard_input(source: bytes) -> bool:
    return bool(_READS_STANDARD_INPUT.search(source))

"""What a command line tells of its run before that starts."""

import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

from .._code.code_rule import is_site_folder
from .._probes.interpreter import KnownPython
from .arguments import absolute, paths_named_by
from .processes import Process, Role, as_python_command


def _described_if_ours(python: str) -> str:
    """Return an interpreter's path. If it is the one that runs nshenv, it need not be started to be asked."""
    is_beside_ours = os.path.dirname(python) == os.path.dirname(sys.executable)
    flags = sys.flags
    has_other_path = flags.ignore_environment or flags.no_user_site or getattr(flags, "safe_path", False)
    if has_other_path or not (is_beside_ours and os.path.samefile(python, sys.executable)):
        return python
    # The first entry is the folder of nshenv's own script.
    return KnownPython.of(python, sys.version, platform.python_implementation(), sys.prefix, sys.path[1:])


def expected_process(command: list[str]) -> Process | None:
    """Return the process that will run the user's code, if the command shows which that is."""
    as_python = as_python_command(command)
    if as_python is None:
        return None
    python = _described_if_ours(os.path.abspath(as_python[0]))
    process = Process(
        id=0, host="", started=0.0, command=as_python, cwd=os.getcwd(), variables={}, python=python
    )
    return process if process.role > Role.WORKER else None


def checkout_of(command: Sequence[str]) -> Path | None:
    """Return the folder of the command's first script, if a repository holds it."""
    for part in command:
        if not part.endswith((".py", ".sh")):
            continue
        path = Path(absolute(part, os.getcwd()))
        if os.path.isfile(path) and not any(map(is_site_folder, path.parts)):
            script = path.resolve()
            is_in_repository = any(os.path.lexists(folder / ".git") for folder in script.parents)
            return script.parent if is_in_repository else None
    return None


def files_named_by(command: Sequence[str]) -> list[str]:
    """Return the files that a command names, and for `make` its makefile."""
    makefiles = ["Makefile", "makefile"] if os.path.basename(command[0]) == "make" else []
    return list(filter(os.path.isfile, paths_named_by([*command, *makefiles], os.getcwd())))

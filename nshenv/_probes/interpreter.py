"""The Python being described: this one, or another that is asked in a child process."""

import itertools
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .._model.capture import current
from .._system import process
from .._system.errors import NshenvError
from .._system.folders import is_site_folder
from .._system.time_limit import half_of
from . import once

_ANSWER_TAG = "nshenv-interpreter:"
# Runs on any Python 3, with nothing installed.
_DESCRIBE_SCRIPT = f"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, platform
facts = [sys.executable, sys.version, platform.python_implementation(), sys.prefix, sys.path]
print("\\n{_ANSWER_TAG}" + json.dumps(facts))
"""
_MAX_COMPLAINT_LENGTH = 200


class Interpreter(NamedTuple):
    """A Python interpreter, and where it imports from."""

    executable: str
    version: str
    implementation: str
    prefix: str
    path: list[str]
    """`sys.path` as it is."""
    installed_path: list[str]
    """The entries that hold installed packages, which do not depend on how the process was started."""


class KnownPython(str):
    """The path of an interpreter that has described itself already, and may be gone or on another node."""

    description: Interpreter

    @classmethod
    def of(cls, executable: str, version: str, kind: str, prefix: str, path: list[str]) -> "KnownPython":
        python = cls(executable)
        python.description = Interpreter(executable, version, kind, prefix, path, _without_vendored(path))
        return python


def implementation_name(name: str) -> str:
    """Return `sys.implementation.name` as `platform.python_implementation` spells it."""
    return {"cpython": "CPython", "pypy": "PyPy"}.get(name, name)


def main_script() -> Path | None:
    """Return the real path of the file that runs as `__main__`; None if there is none, as in a notebook."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(os.path.realpath(file)) if isinstance(file, str) and os.path.isfile(file) else None


def _without_startup_folder(path: list[str]) -> list[str]:
    """Return `path` without empty entries and without the folder that Python added as it started.

    Python puts the script's folder first, or for `-m` the working directory.
    """
    path = [entry for entry in path if entry]
    script = main_script()
    # Under -P or -I, Python adds no folder.
    if script is None or getattr(sys.flags, "safe_path", bool(sys.flags.isolated)):
        return path
    is_run_as_module = bool(getattr(sys.modules["__main__"], "__spec__", None))
    try:
        startup = os.getcwd() if is_run_as_module else str(script.parent)
    except FileNotFoundError:
        return path
    if startup not in path or is_site_folder(startup):
        return path
    # A folder that PYTHONPATH asks for stays on the path once.
    requested = map(os.path.realpath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if path.count(startup) > 1 or startup not in requested:
        path.remove(startup)
    return path


def _without_vendored(path: list[str]) -> list[str]:
    """Return `path` without the folders inside packages, which setuptools and others add when they are imported."""
    vendored = set()
    for entry, outer in itertools.product(path, path):
        if entry.startswith(outer + os.sep) and not is_site_folder(entry):
            package = entry.removeprefix(outer + os.sep).partition(os.sep)[0]
            if os.path.isfile(os.path.join(outer, package, "__init__.py")):
                vendored.add(entry)
    return [entry for entry in path if entry not in vendored]


def ask(python: str, deadline: float, env: Mapping[str, str] | None = None) -> Interpreter:
    """Run another interpreter, or that in an environment's folder, to describe it. It needs no nshenv and no pip."""
    program = python
    if os.path.isdir(python):
        inside = [os.path.join(python, name) for name in ("bin/python", "bin/python3", "python")]
        program = next(filter(os.path.isfile, inside), "")
        if not program:
            raise NshenvError(f"the folder {python} holds no Python interpreter")
    finished = process.run([program, "-B", "-c", _DESCRIBE_SCRIPT], deadline, env=env)
    facts = finished.answer(_ANSWER_TAG)
    if facts is None:
        cause = f": {finished.complaint(lines=1)[:_MAX_COMPLAINT_LENGTH]}" if finished.code else ""
        raise NshenvError(f"{python} is not a working Python interpreter{cause}")
    return KnownPython.of(*facts).description


@once
def interpreter() -> Interpreter:
    other_python = current().python
    if isinstance(other_python, KnownPython):
        return other_python.description
    if other_python:
        return ask(other_python, half_of(current().deadline))
    path = [entry for entry in sys.path if isinstance(entry, str)]
    installed = _without_vendored(_without_startup_folder(path))
    return Interpreter(
        sys.executable, sys.version, implementation_name(sys.implementation.name), sys.prefix, path, installed
    )


def version_number(python_version: str) -> str:
    """Return `3.11.7` from `3.11.7 (main, ...) [GCC 12.2.0]`. A free-threaded build gets a `t`."""
    return python_version.strip().partition(" ")[0] + ("t" if "free-threading" in python_version else "")

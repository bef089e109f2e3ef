"""The Python being described: this one, or another that is asked in a child process."""

import json
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .._model.capture import current, shared
from .._system import process
from .._system.errors import NshenvError
from .._system.folders import is_site_folder
from .._system.time_limit import half_of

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


@dataclass(frozen=True)
class Interpreter:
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
    def of(
        cls, executable: str, version: str, implementation: str, prefix: str, path: list[str]
    ) -> "KnownPython":
        python = cls(executable)
        python.description = Interpreter(
            executable, version, implementation, prefix, path, _without_vendored(path)
        )
        return python


def main_script() -> Path | None:
    """Return the real path of the file that runs as `__main__`; None if there is none, as in a notebook."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(os.path.realpath(file)) if isinstance(file, str) and os.path.isfile(file) else None


def _without_startup_folder(path: list[str]) -> list[str]:
    """Return `path` without empty entries and without the folder that Python added as it started.

    Python puts the script's folder first, or for `-m` the working directory.
    """
    path = [entry for entry in path if entry]
    # Under -P or -I, Python adds no folder.
    if getattr(sys.flags, "safe_path", sys.flags.isolated):
        return path
    script = main_script()
    if script is None:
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


def _is_inside_package(entry: str, outer: str) -> bool:
    """Return whether the path entry `entry` lies in a package that the entry `outer` holds."""
    prefix = outer + os.sep
    if not entry.startswith(prefix):
        return False
    package = entry.removeprefix(prefix).partition(os.sep)[0]
    return os.path.isfile(os.path.join(outer, package, "__init__.py"))


def _without_vendored(path: list[str]) -> list[str]:
    """Return `path` without the entries that lie inside a package.

    setuptools and others add a folder inside themselves to the path when they are imported.
    """

    def is_vendored(entry: str) -> bool:
        return any(_is_inside_package(entry, outer) for outer in path)

    return [entry for entry in path if is_site_folder(entry) or not is_vendored(entry)]


def find_executable(python: str) -> str:
    """Return the interpreter in `python` if that is an environment's folder, else `python` itself."""
    if not os.path.isdir(python):
        return python
    for inside in ("bin/python", "bin/python3", "python"):
        candidate = os.path.join(python, inside)
        if os.path.isfile(candidate):
            return candidate
    raise NshenvError(f"the folder {python} holds no Python interpreter")


def ask(python: str, deadline: float, env: Mapping[str, str] | None = None) -> Interpreter:
    """Run another interpreter and return its description. It needs neither nshenv nor pip."""
    finished = process.run([find_executable(python), "-B", "-c", _DESCRIBE_SCRIPT], deadline, env=env)
    # The tag sets the answer's line apart from whatever else the interpreter prints.
    _, _, after_tag = finished.out.decode(errors="replace").rpartition(f"\n{_ANSWER_TAG}")
    answer, _, _ = after_tag.partition("\n")
    try:
        executable, version, implementation, prefix, path = json.loads(answer)
    except (TypeError, ValueError):
        cause = f": {finished.complaint(lines=1)[:_MAX_COMPLAINT_LENGTH]}" if finished.code else ""
        raise NshenvError(f"{python} is not a working Python interpreter{cause}") from None
    return Interpreter(executable, version, implementation, prefix, path, _without_vendored(path))


def _describe_interpreter() -> Interpreter:
    other_python = current().python
    if isinstance(other_python, KnownPython):
        return other_python.description
    if other_python:
        return ask(other_python, half_of(current().deadline))
    path = [entry for entry in sys.path if isinstance(entry, str)]
    installed = _without_vendored(_without_startup_folder(path))
    return Interpreter(
        sys.executable, sys.version, platform.python_implementation(), sys.prefix, path, installed
    )


def interpreter() -> Interpreter:
    """Return the interpreter that the capture under way describes."""
    return shared(_describe_interpreter)


def version_number(python_version: str) -> str:
    """Return `3.11.7` from `3.11.7 (main, ...) [GCC 12.2.0]`. A free-threaded build gets a `t`."""
    return python_version.strip().partition(" ")[0] + ("t" if "free-threading" in python_version else "")

"""The Python being described: this one, or another that is asked in a child process."""

import json
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

from .._model.capture import current, shared
from .._system import process
from .._system.errors import NshenvError

_TAG = "nshenv-interpreter:"
# Runs on any Python 3, with nothing installed.
_QUESTION = f"""
import sys
sys.path[:] = [entry for entry in sys.path if entry]
import json, platform
facts = [sys.executable, sys.version, platform.python_implementation(), sys.prefix, sys.path]
print("\\n{_TAG}" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Interpreter:
    executable: str
    version: str
    implementation: str
    prefix: str
    path: list[str]
    """`sys.path` as it is."""
    installed_path: list[str]
    """The entries that hold installed packages, which do not depend on how the process was started."""


def is_site_folder(path: str | Path) -> bool:
    return os.path.basename(path) in ("site-packages", "dist-packages")


def main_script() -> Path | None:
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return Path(os.path.realpath(file)) if isinstance(file, str) and os.path.isfile(file) else None


def _without_startup_folder(path: list[str]) -> list[str]:
    """Python puts the script's folder first, or for `-m` the working directory."""
    path = [entry for entry in path if entry]
    if getattr(sys.flags, "safe_path", sys.flags.isolated) or not (script := main_script()):
        return path
    try:
        startup = os.getcwd() if getattr(sys.modules["__main__"], "__spec__", None) else str(script.parent)
    except FileNotFoundError:
        return path
    requested = map(os.path.realpath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    if (
        startup in path
        and not is_site_folder(startup)
        and (path.count(startup) > 1 or startup not in requested)
    ):
        path.remove(startup)
    return path


def _without_vendored(path: list[str]) -> list[str]:
    """setuptools and others add a folder inside themselves to the path when they are imported."""

    def is_vendored(entry: str) -> bool:
        return any(
            entry.startswith(outer + os.sep)
            and os.path.isfile(os.path.join(outer, entry[len(outer) + 1 :].split(os.sep)[0], "__init__.py"))
            for outer in path
        )

    return [entry for entry in path if is_site_folder(entry) or not is_vendored(entry)]


def find_executable(python: str) -> str:
    """An environment's folder stands for its interpreter."""
    if os.path.isdir(python):
        for inside in ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python"):
            if os.path.isfile(found := os.path.join(python, inside)):
                return found
        raise NshenvError(f"the folder {python} holds no Python interpreter")
    return python


def ask(python: str, deadline: float) -> Interpreter:
    """Describe another interpreter, which needs neither nshenv nor pip."""
    finished = process.run([find_executable(python), "-B", "-c", _QUESTION], deadline)
    answer = finished.out.decode(errors="replace").rpartition(f"\n{_TAG}")[2].partition("\n")[0]
    try:
        executable, version, implementation, prefix, path = json.loads(answer)
    except (TypeError, ValueError):
        cause = f": {finished.complaint(lines=1)[:200]}" if finished.code else ""
        raise NshenvError(f"{python} is not a working Python interpreter{cause}") from None
    return Interpreter(executable, version, implementation, prefix, path, _without_vendored(path))


def _describe() -> Interpreter:
    if python := current().python:
        return ask(python, current().share_of_time(0.5))
    path = [entry for entry in sys.path if isinstance(entry, str)]
    installed = _without_vendored(_without_startup_folder(path))
    return Interpreter(
        sys.executable, sys.version, platform.python_implementation(), sys.prefix, path, installed
    )


def interpreter() -> Interpreter:
    """The interpreter that the capture under way describes."""
    return shared(_describe)

"""Starts the observer in each Python process of a watched command.

The native library puts this folder on Python's path. Without the library, it is in the variable PYTHONPATH.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_PACKAGE = "_nshenv_observer"
_OWN_FOLDER = os.path.join("_observer", "startup")


def _leave_the_path() -> list[str]:
    """Take this folder off `sys.path`, and return the entries that came after it."""
    first = next((index for index, entry in enumerate(sys.path) if entry.endswith(_OWN_FOLDER)), -1)
    later = [entry for entry in sys.path[first + 1 :] if not entry.endswith(_OWN_FOLDER)]
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(_OWN_FOLDER)]
    return later


def _start_observer() -> None:
    """Import the folder above as a package of its own, so that nshenv itself need not be installed."""
    package = type(sys)(_PACKAGE)
    package.__path__ = [os.path.dirname(os.path.dirname(os.path.abspath(__file__)))]
    package.__spec__ = ModuleSpec(_PACKAGE, None, is_package=True)
    sys.modules[_PACKAGE] = package
    has_library = _OWN_FOLDER not in os.environ.get("PYTHONPATH", "")
    __import__(f"{_PACKAGE}.observer", fromlist=["start"]).start_from_environment(has_library)


def _run_hidden_sitecustomize(entries: list[str]) -> None:
    """Python imports only the first module of this name, and the user, a snapshot or the site may have one."""
    spec = PathFinder.find_spec("sitecustomize", entries)
    if spec and spec.loader:
        # Importing `importlib.util` for this would take as long as all the rest.
        module = sys.modules["sitecustomize"] = type(sys)(spec.name)
        vars(module).update(
            __spec__=spec, __loader__=spec.loader, __file__=spec.origin, __package__=spec.parent
        )
        if spec.submodule_search_locations is not None:
            module.__path__ = spec.submodule_search_locations
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _later_entries = _leave_the_path()
    try:  # noqa: SIM105
        _start_observer()
    except Exception:
        pass  # The command runs on. With no log from this process, the record says that it was not seen.
    _run_hidden_sitecustomize(_later_entries)

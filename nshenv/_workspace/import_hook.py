"""Makes Python import a snapshot's code in place of the live checkout's.

Each snapshot holds a copy of this file as `.nshenv/sitecustomize.py`, which Python runs at start-up when
that folder is on PYTHONPATH. PYTHONPATH alone is not enough: the script's folder, or the working
directory, comes before it. The copy runs without nshenv, so it uses the standard library only.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import PathFinder
from typing import Any


def activate(own_folder: str) -> None:
    snapshot = os.path.dirname(own_folder)
    with open(os.path.join(own_folder, "imports.json"), "rb") as file:
        source, roots = json.load(file)
    other_hooks = list(sys.path_hooks)

    def frozen_finder(entry: str) -> Any:
        live = os.path.join(os.path.realpath(entry), "")
        twin = os.path.join(snapshot, live[len(source) + 1 :])
        if live.startswith(os.path.join(source, "")) and os.path.isdir(twin):
            for hook in other_hooks:
                try:
                    return hook(os.path.normpath(twin))
                except ImportError:
                    continue
        raise ImportError(entry)

    sys.path_hooks.insert(0, frozen_finder)
    sys.path_importer_cache.clear()
    folders = [own_folder, *(os.path.normpath(os.path.join(snapshot, root)) for root in roots)]
    sys.path[:] = folders + [entry for entry in sys.path if entry not in folders]


def _check_reads() -> None:
    """In a child of a submitit job, start the job's check of the files that it reads."""
    setting = os.environ.get("NSHENV_SUBMITTED")
    if not setting:
        return
    folder, list_file = json.loads(setting)
    if os.path.isdir(folder) and os.path.isfile(list_file):  # A container may lack them.
        package = sys.modules["_nshenv_submitted"] = type(sys)("_nshenv_submitted")
        package.__path__ = [folder]
        __import__("_nshenv_submitted.submitted", fromlist=["start"]).start(list_file)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the site may have its own."""
    others = [entry for entry in sys.path if os.path.basename(entry) != ".nshenv"]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    activate(os.path.dirname(os.path.realpath(__file__)))
    _run_hidden_sitecustomize()
    _check_reads()

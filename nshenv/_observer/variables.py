"""The variables by which a watch reaches a command's Python processes."""

from __future__ import annotations

import os

from .log import WATCH_VARIABLE, Setting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_STARTUP = os.path.join("_observer", "startup")


def for_watch(setting: Setting) -> dict[str, str]:
    """Return the variables to set so that child processes are observed, for any enclosing watch as well."""
    folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
    return {
        WATCH_VARIABLE: f"{os.environ.get(WATCH_VARIABLE, '')} {setting.as_text()}".strip(),
        "PYTHONPATH": os.pathsep.join(filter(None, [folder, unwatched(os.environ).get("PYTHONPATH")])),
    }


def unwatched(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they would be under no watch."""
    result = {name: value for name, value in variables.items() if name != WATCH_VARIABLE}
    if _STARTUP in result.get("PYTHONPATH", ""):
        entries = [
            entry for entry in result.pop("PYTHONPATH").split(os.pathsep) if not entry.endswith(_STARTUP)
        ]
        if entries:
            result["PYTHONPATH"] = os.pathsep.join(entries)
    return result


def is_first_rank(variables: Mapping[str, str]) -> bool:
    """Return whether no launcher's variable gives a process another rank than 0."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")
    return all(variables.get(name, "0") in ("0", "-1") for name in names)

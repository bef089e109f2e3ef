"""The variables by which a watch reaches a command's Python processes."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

WATCH_VARIABLE = "NSHENV_WATCH"
_STARTUP = os.path.join("_observer", "startup")


class Setting:
    """What a process must know of one watch. `WATCH_VARIABLE` holds one for each watch that encloses it."""

    def __init__(self, tag: str, key: str, folder: str, record: str, signal_listener: str = "") -> None:
        self.tag = tag
        """Starts the name of each log that `key` opens. The ranks of one launch share a folder."""
        self.key = key
        self.folder = folder
        self.record = record
        """The path of the attempt's record; empty if this watch writes none."""
        self.signal_listener = signal_listener
        """The process ids of `nshenv run` and of its signal listener; empty for a watch from within."""

    def as_variables(self) -> dict[str, str]:
        """Return the variables to set so that child processes are observed, for any enclosing watch as well."""
        text = ",".join(os.fsencode(value).hex() for value in vars(self).values())
        folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
        return {
            WATCH_VARIABLE: f"{os.environ.get(WATCH_VARIABLE, '')} {text}".strip(),
            "PYTHONPATH": os.pathsep.join(filter(None, [folder, unwatched(os.environ).get("PYTHONPATH")])),
        }


def settings() -> list[Setting]:
    """Return the settings in this process's variables."""
    items = os.environ.get(WATCH_VARIABLE, "").split()
    return [Setting(*(os.fsdecode(bytes.fromhex(part)) for part in item.split(","))) for item in items]


def unwatched(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they would be under no watch."""
    result = {name: value for name, value in variables.items() if name != WATCH_VARIABLE}
    if _STARTUP in result.get("PYTHONPATH", ""):
        given = result.pop("PYTHONPATH").split(os.pathsep)
        entries = [entry for entry in given if not entry.endswith(_STARTUP)]
        if entries:
            result["PYTHONPATH"] = os.pathsep.join(entries)
    return result


def is_first_rank(variables: Mapping[str, str]) -> bool:
    """Return whether no launcher's variable gives a process another rank than 0."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")
    return all(variables.get(name, "0") in ("0", "-1") for name in names)

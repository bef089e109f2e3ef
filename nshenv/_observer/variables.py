"""The variables by which a watch reaches a command's processes."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

WATCH_VARIABLE = "NSHENV_WATCH"
GUARD_VARIABLE = "NSHENV_GUARD"
LIBRARY = "libnshenv.so"
STARTUP = "startup"
NO_STEPS = "off"
# By variable, how the entry ends that a watch adds to it.
_OWN_ENTRIES = {"LD_PRELOAD": f"_observer/{LIBRARY}", "PYTHONPATH": f"_observer/{STARTUP}"}


class Setting:
    """What a process must know of one watch. `WATCH_VARIABLE` holds one for each watch that encloses it."""

    def __init__(
        self, folder: str, tag: str, key: str, record: str, signal_listener: str = "", steps: str = ""
    ) -> None:
        # The native library reads the first two.
        self.folder = folder
        self.tag = tag
        """Starts the name of each log that `key` opens. The ranks of one launch share a folder."""
        self.key = key
        self.record = record
        """The path of the attempt's record; empty if this watch writes none."""
        self.signal_listener = signal_listener
        """The process ids of `nshenv run` and of its signal listener; empty for a watch from within."""
        self.steps = steps
        """`NO_STEPS` for no marks, or `STEP@OPTIMIZER` for the step after which the run is to stop."""

    def as_variables(self, library: str | None) -> dict[str, str]:
        """Return the variables to set so that child processes are observed, for any enclosing watch as well."""
        text = ",".join(os.fsencode(value).hex() for value in vars(self).values())
        variables = {WATCH_VARIABLE: f"{_watch_variable()} {text}".strip()}
        if library:
            return {**variables, **preloading(library, os.environ)}
        folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), STARTUP)
        variables["PYTHONPATH"] = os.pathsep.join(
            filter(None, [folder, unwatched(os.environ).get("PYTHONPATH")])
        )
        return variables


def preloading(library: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Return LD_PRELOAD with the library last, since an allocator or a sanitizer may need to be first."""
    return {"LD_PRELOAD": ":".join(filter(None, [unwatched(variables).get("LD_PRELOAD"), library]))}


def _watch_variable() -> str:
    if WATCH_VARIABLE in os.environ or not os.access("/proc/self/environ", os.R_OK):
        return os.environ.get(WATCH_VARIABLE, "")
    # After `env -i`, the library hides it from the program.
    with open("/proc/self/environ", "rb") as file:
        added = os.fsdecode(b"\0" + file.read()).partition("\0NSHENV_HIDDEN=")[2]
    return added.partition(f"\0{WATCH_VARIABLE}=")[2].partition("\0")[0]


def settings() -> list[Setting]:
    """Return the settings in this process's variables."""
    items = _watch_variable().split()
    return [Setting(*(os.fsdecode(bytes.fromhex(part)) for part in item.split(","))) for item in items]


def unwatched(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as they would be under no watch."""
    result = {name: value for name, value in variables.items() if name != WATCH_VARIABLE}
    for name, ending in _OWN_ENTRIES.items():
        if ending in result.get(name, ""):
            # The loader also takes a space for a separator.
            given = result.pop(name).replace(f"{ending} ", f"{ending}:").split(":")
            entries = [entry for entry in given if not entry.endswith(ending)]
            if entries:
                result[name] = ":".join(entries)
    return result


def is_first_rank(variables: Mapping[str, str]) -> bool:
    """Return whether no launcher's variable gives a process another rank than 0."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK")
    return all(variables.get(name, "0") in ("0", "-1") for name in names)

"""How this process was started: its command line, its seed, and the Hydra job that it is running."""

import os
import re
import sys
import traceback
from dataclasses import dataclass
from typing import Any

from .._secrets.redaction import redact_arguments
from .._system import environ

_RUN_DIR = "hydra.run.dir="
_OF_THE_SWEEP = re.compile(r"[+~]*hydra[./](mode|sweep|sweeper|launcher|run\.dir)\b")
_NEEDS_NO_QUOTES = re.compile(r"[\w/.+@-]+")
_FLAG_BY_PROVIDER = {"main": "--config-path", "command-line": "--config-dir"}


@dataclass(frozen=True)
class HydraJob:
    """How to run one job alone."""

    script: str | None
    """The file with its function, if a launcher runs it in a process of the launcher's own."""
    arguments: list[str] | None
    """Those that stand for the sweep's; None if this is no sweep."""
    cwd: str
    """The folder in which the app was started."""
    output_dir: str

    def to_same_folder(self, arguments: list[str]) -> list[str]:
        """Return arguments under which the job writes where it did, and not into a folder named by the time."""
        if any(argument.lstrip("+").startswith(_RUN_DIR) for argument in arguments):
            return arguments
        is_within = self.output_dir.startswith(os.path.join(self.cwd, ""))
        folder = os.path.relpath(self.output_dir, self.cwd) if is_within else self.output_dir
        override = _RUN_DIR + (folder if _NEEDS_NO_QUOTES.fullmatch(folder) else repr(folder))
        # argparse takes a command's overrides only as one unbroken run.
        has_flag_before = [False, *(item.startswith("-") and "=" not in item for item in arguments)]
        overrides = [
            index
            for index, item in enumerate(arguments)
            if not item.startswith("-") and not has_flag_before[index]
        ]
        end = overrides[-1] + 1 if overrides else len(arguments)
        return [*arguments[:end], override, *arguments[end:]]


def _file_of_task() -> str | None:
    """Return the file of the function that Hydra's `run_job` has called."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            caller = frame.f_back
            if caller is None or caller.f_code.co_name != "run_job":
                continue
            if caller.f_globals.get("__name__") == "hydra.core.utils":
                return frame.f_globals.get("__file__")
    return None


def _flags_as_given() -> tuple[list[str], bool]:
    """Return the flags of this process that choose the config, and whether one asked for the sweep."""
    import argparse

    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--multirun", "-m", action="store_true")
    for name in ("name", "path", "dir"):
        parser.add_argument(f"--config-{name}", f"-c{name[0]}", dest=f"--config-{name}")
    given = vars(parser.parse_known_args(sys.argv[1:])[0])
    is_by_flag = given.pop("multirun")
    return [f"{flag}={value}" for flag, value in given.items() if value is not None], is_by_flag


def _flags_from_config(config: Any) -> list[str]:
    sources = (source for source in config.runtime.config_sources if source.schema == "file")
    flags = [
        f"{_FLAG_BY_PROVIDER[item.provider]}={item.path}"
        for item in sources
        if item.provider in _FLAG_BY_PROVIDER
    ]
    return flags + ([f"--config-name={config.job.config_name}"] if config.job.config_name else [])


def current_job() -> HydraJob | None:
    """Return the job whose function is running; None if there is none."""
    holder = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    script = _file_of_task() if holder is not None and holder.initialized() else None
    if holder is None or script is None:
        return None
    config = holder.get()
    cwd = config.runtime.cwd
    output_dir = os.path.normpath(os.path.join(cwd, config.runtime.output_dir))
    if getattr(config.mode, "name", None) != "MULTIRUN":
        return HydraJob(None, None, cwd, output_dir)
    is_in_app = config.launcher._target_.endswith(".BasicLauncher")
    flags, is_by_flag = _flags_as_given() if is_in_app else (_flags_from_config(config), False)
    overrides = [
        *config.overrides.task,
        *(item for item in config.overrides.hydra if not _OF_THE_SWEEP.match(item)),
    ]
    # The config itself may ask for a sweep.
    if not is_by_flag or config.sweeper.get("params"):
        overrides.append("hydra.mode=RUN")
    return HydraJob(None if is_in_app else script, [*flags, *overrides], cwd, output_dir)


def arguments() -> list[str]:
    """Return `sys.argv` without credentials. For `python -m name`, it begins with `-m` and the name."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", "__main__")
    program = sys.argv[:1] if module == "__main__" else ["-m", re.sub(r"\.__main__$", "", module)]
    job = current_job()
    given = sys.argv[1:]
    if job and job.arguments is not None:
        program = [job.script] if job.script else program
        given = job.arguments
    return redact_arguments(map(str, [*program, *given]))


def _command_without(given: list[str]) -> list[str]:
    """Return this process's command without Hydra's arguments. A script may have taken its own out of `sys.argv`."""
    backwards = sys.orig_argv[::-1]
    for argument in given:
        if argument in backwards:
            backwards.remove(argument)
    return backwards[::-1]


def python_command() -> tuple[list[str], str]:
    """Return the whole command that would run this process's work again, and the folder for it."""
    job = current_job()
    if job is None:
        return list(sys.orig_argv), os.getcwd()
    given = sys.argv[1:]
    start = [sys.executable, job.script] if job.script else _command_without(given)
    return [*start, *job.to_same_folder(given if job.arguments is None else job.arguments)], job.cwd


def seed(given: int | None) -> int | None:
    """Return the seed that the caller gave, else the one that Lightning's `seed_everything` set."""
    return environ.integer("PL_GLOBAL_SEED") if given is None else int(given)


def seeds_workers() -> bool | None:
    """Return whether Lightning seeds the data loader's workers; None if it was not told."""
    setting = environ.integer("PL_SEED_WORKERS")
    return None if setting is None else bool(setting)

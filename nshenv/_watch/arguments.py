"""A run's arguments and variables, as its record compares them."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._model.flags import by_flag
from .._probes.inputs import Project
from .._probes.params import THE_REST, bounded
from .._probes.variables import VARIABLE_KINDS
from .._secrets.names import holds_secret
from .._secrets.redaction import redact, redact_arguments
from .._workspace.command import OUTPUT
from .classify import is_within
from .processes import Process, Role, absolute, is_python

RUN_FOLDER = "(run folder)"
"""In a recorded argument, stands for the folder of the run's own records."""

_MOST_ARGUMENTS = 1000
# `--model resnet` is no output even if the run makes a folder of that name.
_MAY_NAME_OUTPUT = re.compile(
    r"(?i)out|dir|path|save|log|ckpt|checkpoint|result|dest|file|folder|root|name|^-o$"
)
# Nor is `--data_dir`, although a run may keep a cache there.
_NAMES_INPUT = re.compile(r"(?i)(?!.*(out|save|log)).*(data|input|corpus|pretrained|resume).*")
_LOOKS_LIKE_PATH = re.compile(r"/|\.[A-Za-z]\w*$")
CONTEXT_VARIABLE = re.compile(
    r"""(?x) (SLURM|PBS|LSB|OMPI|PMIX?|TORCHELASTIC|MASTER|WANDB|XDG|SSH|CONDA|NCCL|GLOO|NSHENV|PYTEST)_.*
    | (LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE) | .*_(HOME|CACHE|CACHE_DIR|PORT|JOB_?ID|VISIBLE_DEVICES)
    | HOME | USER | LOGNAME | HOSTNAME | (PYTHON|LD_LIBRARY_)?PATH | PWD | TMPDIR | TERM | COLUMNS | DISPLAY | SHELL
    | VIRTUAL_ENV"""
)
"""Matches the variables that tell where a run is, and not what it does."""


class Arguments:
    """Spells a run's arguments so that two runs differ only if they were told to do something else."""

    def __init__(self, project: Project, run_dir: object, is_output: Callable[[str], bool]) -> None:
        self._project, self._run_dir, self._is_output = project, str(run_dir), is_output

    def _value(self, flag: str, value: Any, cwd: str) -> Any:
        if isinstance(value, list):
            return [self._value(flag, item, cwd) for item in value]
        if not isinstance(value, str) or not value or "\0" in value:
            return value
        path, has_own_folder = absolute(value, cwd), self._run_dir not in self._project.folders
        may_be_output = _MAY_NAME_OUTPUT.search(flag) or _LOOKS_LIKE_PATH.search(value)
        is_run_dir = has_own_folder and path == self._run_dir
        if may_be_output and not _NAMES_INPUT.fullmatch(flag) and (is_run_dir or self._is_output(path)):
            return OUTPUT
        if "/" in value and has_own_folder and is_within(path, (self._run_dir,)):
            return f"{RUN_FOLDER}/{path[len(self._run_dir) + 1 :]}"
        return self._project.name_of(os.path.normpath(value)) if os.path.isabs(value) else value

    def _of_command(self, argv: Sequence[str], cwd: str) -> tuple[str, dict[str, Any]]:
        """Return a program's name, and its arguments by flag."""
        program, *rest = redact_arguments(argv) or ["-"]
        if program == "-m" and rest:
            program = f"-m {rest.pop(0)}"
        elif not program.startswith("-"):
            name = self._project.name_of(absolute(program, cwd))
            # An installed script is the same in any virtualenv.
            program = os.path.basename(name) if os.path.basename(os.path.dirname(name)) == "bin" else name
        return program, {
            flag: bounded(self._value(flag, value, cwd)) for flag, value in by_flag(rest).items()
        }

    def of_run(
        self, command: Sequence[str], cwd: str, main: Process | None, others: Iterable[Process]
    ) -> dict[str, Any]:
        """Return the main process's arguments, then each other step of a script, and how often that ran."""
        program, flags = self._of_command(main.argv if main else command, main.cwd if main else cwd)
        values = {"program": program, **flags}
        steps = [(item.argv, item.cwd) for item in others if item.role is Role.PROGRAM and item.is_first_rank]
        # What stands before a Python program is its launcher. A shell script has arguments of its own.
        script = next(
            (index for index, part in enumerate(command) if part.endswith((".sh", ".bash", ".sbatch"))), None
        )
        if main and script is not None and not any(map(is_python, command[:script])):
            steps.append((list(command[script:]), cwd))
        times = Counter(json.dumps(self._of_command(argv, folder)) for argv, folder in steps)
        times[json.dumps((program, flags))] -= 1
        for step, count in (+times).items():
            name, flags = json.loads(step)
            while name in values:
                name += "'"
            values |= {name: count} | {f"{name} {flag}": value for flag, value in flags.items()}
        items = list(values.items())
        rest = {THE_REST: bounded(items[_MOST_ARGUMENTS:], 0)} if items[_MOST_ARGUMENTS:] else {}
        return dict(items[:_MOST_ARGUMENTS]) | rest

    def variables(self, names: Iterable[str], main: Process) -> dict[str, str]:
        """Return those of the named variables that were set as the main process started, and may matter."""
        return {
            name: bounded(self._value(name, redact(main.variables[name]), main.cwd))
            for name in sorted(names)
            if name in main.variables
            and name not in VARIABLE_KINDS.kinds
            and not CONTEXT_VARIABLE.fullmatch(name)
            and not holds_secret(name, main.variables[name])
        }

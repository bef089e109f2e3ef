"""A run's arguments and variables, as its record compares them."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._model.arguments import OUTPUT, RUN_FOLDER, program_and_flags
from .._probes.inputs import Project
from .._probes.invocation import VARIABLE_KINDS
from .._probes.params import THE_REST, bounded
from .._regex import regex
from .._secrets.credentials import holds_secret
from .._secrets.redaction import redact, redact_arguments
from .._system.arguments import absolute, is_python
from .paths import is_within
from .processes import Process, Role

_MOST_ARGUMENTS = 1000
# `--model resnet` is no output even if the run makes a folder of that name.
_MAY_NAME_OUTPUT = regex(r"(?i)out|dir|path|save|log|ckpt|checkpoint|result|dest|file|folder|root|name|^-o$")
# Nor is `--data_dir`, although a run may keep a cache there.
_NAMES_INPUT = regex(r"(?i)(?!.*(out|save|log)).*(data|input|corpus|pretrained|resume).*")
_LOOKS_LIKE_PATH = regex(r"/|\.[A-Za-z]\w*$")
CONTEXT_VARIABLE = regex(
    r"""(?x) (SLURM|PBS|LSB|OMPI|PMIX?|TORCHELASTIC|MASTER|WANDB|XDG|SSH|CONDA|NCCL|GLOO|NSHENV|PYTEST)_.*
    | (LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE) | .*_(HOME|CACHE|CACHE_DIR|PORT|JOB_?ID|VISIBLE_DEVICES)
    | HOME | USER | LOGNAME | HOSTNAME | (PYTHON|LD_LIBRARY_)?PATH | PWD | TMPDIR | TERM | COLUMNS | DISPLAY | SHELL
    | VIRTUAL_ENV"""
)
"""Matches the variables that tell where a run is, and not what it does."""


def _shell_script_in(command: Sequence[str]) -> list[str]:
    """Return the shell script that a command runs, with its arguments; nothing if a Python comes first."""
    for index, part in enumerate(command):
        if is_python(part):
            break
        if part.endswith((".sh", ".bash", ".sbatch")):
            return list(command[index:])
    return []


class Arguments:
    """Spells a run's arguments so that two runs differ only if they were told to do something else."""

    def __init__(
        self, project: Project, run_dir: str | None, is_output: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._project = project
        self._run_dir = str(run_dir)
        self._is_output = is_output

    def _value(self, flag: str, value: Any, cwd: str) -> Any:
        if isinstance(value, list):
            return [self._value(flag, item, cwd) for item in value]
        if not isinstance(value, str) or not value or "\0" in value:
            return value
        path = absolute(value, cwd)
        has_own_folder = self._run_dir not in self._project.folders
        may_be_output = _MAY_NAME_OUTPUT.search(flag) or _LOOKS_LIKE_PATH.search(value)
        is_run_dir = has_own_folder and path == self._run_dir
        if may_be_output and not _NAMES_INPUT.fullmatch(flag) and (is_run_dir or self._is_output(path)):
            return OUTPUT
        if "/" in value and has_own_folder and is_within(path, self._run_dir):
            return f"{RUN_FOLDER}/{path[len(self._run_dir) + 1 :]}"
        return self._project.name_of(os.path.normpath(value)) if os.path.isabs(value) else value

    def _of_command(self, argv: Sequence[str], cwd: str) -> tuple[str, dict[str, Any]]:
        """Return a program's name, and its arguments by flag."""
        program, flags = program_and_flags(redact_arguments(argv) or ["-"], cwd, self._project.name_of)
        return program, {flag: bounded(self._value(flag, value, cwd)) for flag, value in flags.items()}

    def of_run(
        self, command: Sequence[str], cwd: str, main: Process | None, others: Iterable[Process]
    ) -> dict[str, Any]:
        """Return the main process's arguments, then each other step of a script, and how often that ran."""
        program, flags = self._of_command(main.argv if main else command, main.cwd if main else cwd)
        values = {"program": program, **flags}
        steps = [(item.argv, item.cwd) for item in others if item.role is Role.PROGRAM and item.is_first_rank]
        script = _shell_script_in(command)
        if main and script:
            steps.append((script, cwd))
        times = Counter(json.dumps(self._of_command(argv, folder)) for argv, folder in steps)
        times[json.dumps((program, flags))] -= 1
        for step, count in (+times).items():
            name, flags = json.loads(step)
            while name in values:
                name += "'"
            values[name] = count
            values.update((f"{name} {flag}", value) for flag, value in flags.items())
        items = list(values.items())
        if len(items) > _MOST_ARGUMENTS:
            items[_MOST_ARGUMENTS:] = [(THE_REST, bounded(items[_MOST_ARGUMENTS:], 0))]
        return dict(items)

    def variables(self, given: Mapping[str, str], cwd: str) -> dict[str, str]:
        """Return those of some variables that may matter, and are no credentials."""
        values = {}
        for key, value in sorted(given.items()):
            name = key.partition(" ")[0]
            if name in VARIABLE_KINDS.kinds or CONTEXT_VARIABLE.fullmatch(name):
                continue
            if not holds_secret(name, value):
                values[key] = bounded(self._value(name, redact(value), cwd))
        return values


def in_common(arguments: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Arguments.of_run` gave for one run, as far as it compares with a run that saw other steps.

    The other run's program takes the place of the main one, and of the other steps only those of both remain.
    """
    # Only a step's own entry, the number of times that it ran, is an integer.
    steps: dict[str, dict[str, Any]] = {name: {} for name, value in arguments.items() if type(value) is int}
    main = {}
    for key, value in arguments.items():
        step, _, flag = key.rpartition(" ")
        if step in steps:
            steps[step][flag] = value
        elif key not in steps:
            main[key] = value

    program = other["program"]
    if program in steps:
        # A script may run one program several times.
        candidates = [main, {"program": program, **steps.pop(program)}]
        fitting = [flags for flags in candidates if flags["program"] == program]
        main = min(fitting, key=lambda flags: sum(other.get(flag) != value for flag, value in flags.items()))
    for step, flags in steps.items():
        if step in other:
            main[step] = 1
            main.update((f"{step} {flag}", value) for flag, value in flags.items())
    return main

"""The Python processes of a run, and which of them runs the user's code."""

import contextlib
import enum
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._observer.log import WATCH_VARIABLE
from .._observer.variables import is_first_rank, unwatched
from .._probes.interpreter import KnownPython
from .._system.arguments import absolute, is_python, paths_named_by, program_in
from .._system.files import read_start
from .._system.folders import is_site_folder

_TOOL = re.compile(
    r"""(?x) torchrun | torch\.distributed\.(run|launch) | accelerate(-launch|\.commands\..*)?
    | deepspeed(\.launcher\..*)? | composer | nshenv | poetry | pdm | hatch | pipenv | conda | mamba | uv | tox | nox
    | pip[0-9.]* | venv | virtualenv | ensurepip | _in_process\.py | __pip-runner__\.py | wandb | lsb_release"""
)
# Programs other than Python that start a job's work, and do none of it.
_LAUNCHER = re.compile(
    r"""(?x) (a|ba|c|da|fi|k|tc|z)?sh
    | env | time | timeout | nohup | nice | setsid | stdbuf | flock | xargs | numactl | taskset | sudo
    | uvx? | pixi | (micro)?mamba | g?make | just | srun | mpi(run|exec)(\..*)? | prterun | orterun | [op]rted
    | hydra_pmi_proxy | singularity | apptainer | (Singularity|Apptainer)\ runtime\ parent.* | nsys"""
)
_WORKER_MODULE = re.compile(r"(joblib|loky|multiprocessing|torch\._inductor)\..*")
_UV_BUILD = re.compile(r"/builds-v[0-9]+/")
_IMPLEMENTATIONS = {"cpython": "CPython", "pypy": "PyPy"}


class Role(enum.IntEnum):
    """What a process is to the run. The highest is the likeliest to be the run itself."""

    TOOL = 0
    """A launcher or an installer. What it reads is not the run's."""
    WORKER = 1
    SNIPPET = 2
    """Code from `-c` or standard input."""
    PROGRAM = 3


def role_of(executable: str, argv: Sequence[str]) -> Role:
    """Return the role of a process, given its interpreter and `program_in` its command line."""
    program, name = [*argv, "", ""][:2]
    if _UV_BUILD.search(executable):
        return Role.TOOL
    if program in ("-c", "-", ""):
        return Role.WORKER if "multiprocessing" in name else Role.SNIPPET
    if _TOOL.fullmatch(name if program == "-m" else os.path.basename(program)):
        return Role.TOOL
    is_of_library = _WORKER_MODULE.fullmatch(name) if program == "-m" else "-packages/" in program
    return Role.WORKER if is_of_library else Role.PROGRAM


def _only_launches(command: Sequence[str]) -> bool:
    if not command:
        return True  # It has ended.
    if is_python(command[0]):
        return role_of(command[0], program_in(command)) is Role.TOOL
    return bool(_LAUNCHER.fullmatch(os.path.basename(command[0])))


def is_helper(process: "Process") -> bool:
    """Return whether a process was started by a working program of our command, and not just by launchers."""
    import psutil

    if process.host != os.uname().nodename:
        return False
    is_below_work = False
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process(process.id).parents():
            if parent.pid == os.getpid():
                return is_below_work
            is_below_work = is_below_work or not _only_launches(parent.cmdline())
    return False  # A daemon has started it, as for `srun`.


def reaches_observer(command: Sequence[str], variables: Mapping[str, str]) -> bool:
    """Return whether a Python that is started so looks where the observer lies."""
    options = command[1 : len(command) - len(program_in(command))]
    is_isolated = any(re.match(r"-[bBdiOPqsuvx]*[EIS]", option) for option in options)
    has_path = variables.get("PYTHONPATH") != unwatched(variables).get("PYTHONPATH")
    return WATCH_VARIABLE in variables and has_path and not is_isolated


def _as_python_command(command: Sequence[str]) -> list[str] | None:
    """Return the Python command line that a command comes to, if that shows before it is run."""
    program = shutil.which(command[0])
    if program is None or is_python(program):
        return [program, *command[1:]] if program else None
    shebang = re.match(rb"#! *(?:\S*/env +)?(\S+)\s", read_start(program, 1024) or b"")
    python = shutil.which(os.fsdecode(shebang[1])) if shebang else None
    return [python, program, *command[1:]] if python and is_python(python) else None


@dataclass
class Process:
    """One Python process of a run."""

    id: int
    host: str
    started: float
    command: list[str]
    cwd: str
    variables: dict[str, str]
    python: str
    """Its interpreter, which is a `KnownPython` if the process was observed."""
    flags: list[str] | None = None
    is_piped: bool = False
    """Whether its standard input is a pipe."""
    is_waiting: bool = False
    """Whether it began by waiting for the watch's verdict."""
    has_sources: bool = False
    package_files: int = 0
    torch: dict[str, Any] | None = None
    """Its last seed and switches."""
    error: tuple[float, str, str] | None = None
    """When an exception ended it, with that exception's class and message."""
    cells: list[str] = field(default_factory=list)
    has_ended: bool = False

    @classmethod
    def from_note(cls, note: dict[str, Any]) -> "Process":
        executable, version, implementation, prefix, path = note["interpreter"]
        python = KnownPython.of(
            executable, version, _IMPLEMENTATIONS.get(implementation, implementation), prefix, path
        )
        variables = unwatched(note["variables"])
        return cls(
            note["process"],
            note["host"],
            note["time"],
            note["command"],
            note["cwd"],
            variables,
            python,
            note["flags"],
            note["is_piped"],
            note["is_waiting"],
        )

    @classmethod
    def from_outside(cls, child: Any, command: list[str]) -> "Process":
        """Describe one of psutil's processes."""
        variables = child.environ()
        cwd = child.cwd()
        python: str | None = absolute(command[0], cwd)
        if "/" not in command[0]:
            folders = [absolute(folder, cwd) for folder in variables.get("PATH", "").split(os.pathsep)]
            python = shutil.which(command[0], path=os.pathsep.join(folders))
        host = os.uname().nodename
        return cls(child.pid, host, time.time(), command, cwd, unwatched(variables), python or child.exe())

    @property
    def argv(self) -> list[str]:
        return program_in(self.command)

    @property
    def role(self) -> Role:
        return role_of(self.python, self.argv)

    @property
    def is_first_rank(self) -> bool:
        return is_first_rank(self.variables)


def main_among(processes: Iterable[Process]) -> Process | None:
    """Return the process that stands for the run: of a script's steps, rank 0 of the one that does the most."""
    return max(
        processes,
        key=lambda item: (
            item.role > Role.WORKER,
            item.has_sources,
            item.role,
            item.torch is not None,
            item.is_first_rank,
            item.package_files,
            -item.started,
        ),
        default=None,
    )


def _described_if_ours(python: str) -> str:
    """Return an interpreter's path. If it is the one that runs nshenv, it need not be started to be asked."""
    is_beside_ours = os.path.dirname(python) == os.path.dirname(sys.executable)
    flags = sys.flags
    has_other_path = flags.ignore_environment or flags.no_user_site or getattr(flags, "safe_path", False)
    if has_other_path or not (is_beside_ours and os.path.samefile(python, sys.executable)):
        return python
    # The first entry is the folder of nshenv's own script.
    return KnownPython.of(python, sys.version, platform.python_implementation(), sys.prefix, sys.path[1:])


def expected_process(command: list[str]) -> Process | None:
    """Return the process that will run the user's code, if the command shows which that is."""
    as_python = _as_python_command(command)
    if as_python is None:
        return None
    python = _described_if_ours(os.path.abspath(as_python[0]))
    process = Process(
        id=0, host="", started=0.0, command=as_python, cwd=os.getcwd(), variables={}, python=python
    )
    return process if process.role > Role.WORKER else None


def checkout_of(command: Sequence[str]) -> Path | None:
    """Return the folder of the command's first script, if a repository holds it."""
    for part in command:
        if not part.endswith((".py", ".sh")):
            continue
        path = Path(absolute(part, os.getcwd()))
        if os.path.isfile(path) and not any(map(is_site_folder, path.parts)):
            script = path.resolve()
            is_in_repository = any(os.path.lexists(folder / ".git") for folder in script.parents)
            return script.parent if is_in_repository else None
    return None


def files_named_by(command: Sequence[str]) -> list[str]:
    """Return the files that a command names, and for `make` its makefile."""
    makefiles = ["Makefile", "makefile"] if os.path.basename(command[0]) == "make" else []
    return list(filter(os.path.isfile, paths_named_by([*command, *makefiles], os.getcwd())))

"""The processes of a run: which do its work, which Python runs the user's code, and which escaped the watch."""

import contextlib
import enum
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._observer.variables import is_first_rank
from .._probes.interpreter import KnownPython, implementation_name
from .._regex import regex
from .._system.arguments import is_python, program_in
from .._system.files import read_start
from .logs import Entry
from .preload import why_unwatchable

# Python programs that start a job's work. A config that one reads is the run's, but its code is not.
_PYTHON_LAUNCHER = regex(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\..*)?|deepspeed(\.launcher\..*)?|composer"
)
# Nothing that these programs do is the run's work, and nor is what their children do.
_HELPER = regex(
    r"""(?x) git(-.*)? | pip[0-9.]* | venv | virtualenv | ensurepip | _in_process\.py | __pip-runner__\.py
    | wandb(-core)? | gpu_stats | (nvidia|rocm|amd)-smi | lsb_release | ldconfig(\.real)?"""
)
# Their own files are not the run's, but they may start its work.
_MANAGER = regex(
    r"""(?x) nshenv | poetry | pdm | hatch | pipenv | conda | (micro)?mamba | uvx? | pixi | tox | nox
    | s(run|batch|control|queue|info|acct|cancel) | mpi(run|exec)(\..*)? | prte(run)? | orterun | [op]rted
    | hydra_pmi_proxy | ssh | singularity | apptainer | starter(-suid)? | nsys"""
)
_TOOL = regex(
    "(?x)" + "|".join(item.pattern.removeprefix("(?x)") for item in (_PYTHON_LAUNCHER, _HELPER, _MANAGER))
)
# These have a program started on another host or in a container, which may not get the watch's variables.
_STARTS_ELSEWHERE = regex(r"srun|ssh|docker|podman|enroot|kubectl")
_STARTS_CONTAINER = regex(r"singularity|apptainer")
# Programs other than Python that start a job's work, and do none of it.
_LAUNCHER = regex(
    r"""(?x) (a|ba|c|da|fi|k|tc|z)?sh
    | env | time | timeout | nohup | nice | setsid | stdbuf | flock | xargs | numactl | taskset | sudo
    | uvx? | pixi | (micro)?mamba | g?make | just | srun | mpi(run|exec)(\..*)? | prterun | orterun | [op]rted
    | hydra_pmi_proxy | singularity | apptainer | (Singularity|Apptainer)\ runtime\ parent.* | nsys"""
)
_WORKER_MODULE = regex(r"(joblib|loky|multiprocessing|torch\._inductor)\..*")
_UV_BUILD = regex(r"/builds-v[0-9]+/")


class Role(enum.IntEnum):
    """What a process is to the run. The highest is the likeliest to be the run itself."""

    TOOL = 0
    """A launcher or an installer. What it reads is not the run's."""
    WORKER = 1
    SNIPPET = 2
    """Code from `-c` or standard input."""
    PROGRAM = 3


class Ending(NamedTuple):
    """How a run ended."""

    exit_code: int
    error: tuple[str, str] | None = None
    """The class and message of its exception, if the watch itself saw that."""

    @classmethod
    def by(cls, error: BaseException | None) -> "Ending":
        """Return how a process would end if this exception reached its top."""
        if error is None:
            return cls(0)
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            return cls(error.code or 0)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return cls(status, (type(error).__name__, str(error)))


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


def _as_python_command(command: Sequence[str]) -> list[str] | None:
    """Return the Python command line that a command comes to, if that shows before it is run."""
    program = shutil.which(command[0])
    if program is None or is_python(program):
        return [program, *command[1:]] if program else None
    shebang = re.match(rb"#! *(?:\S*/env +)?(\S+)\s", read_start(program, 1024) or b"")
    python = shutil.which(os.fsdecode(shebang[1])) if shebang else None
    return [python, program, *command[1:]] if python and is_python(python) else None


def is_launcher(path: str) -> bool:
    """Return whether a file is an interpreter, a launcher or an installer, which is no input wherever it lies."""
    name = os.path.basename(path)
    has_such_a_name = is_python(name) or _LAUNCHER.fullmatch(name) or _TOOL.fullmatch(name)
    if not has_such_a_name or not os.access(path, os.R_OK | os.X_OK):
        return False
    # A shell script of such a name may be the user's own.
    return b"\0" in (read_start(path, 1024) or b"") or _as_python_command([path]) is not None


@dataclass
class Process:
    """One Python process of a run."""

    command: list[str]
    cwd: str
    python: str
    """Its interpreter, which is a `KnownPython` if the process was observed."""
    variables: dict[str, str] = field(default_factory=dict)
    id: int = 0
    host: str = ""
    started: float = 0.0
    flags: list[str] | None = None
    standard_input: int | None = None
    """Its inode."""
    has_library: bool = True
    """False if only the audit hook sees its files."""
    is_waiting: bool = False
    """Whether it began by waiting for the watch's verdict."""
    has_sources: bool = False
    package_files: int = 0
    torch: dict[str, Any] | None = None
    """Its last seed and switches."""
    seeds: dict[str, int | str] = field(default_factory=dict)
    """The last ones of `random` and numpy."""
    unseeded: list[str] = field(default_factory=list)
    forked_torch: dict[str, Any] | None = None
    """Those of a process that was forked from it."""
    error: tuple[float, str, str] | None = None
    """When an exception ended it, with that exception's class and message."""
    cells: list[str] = field(default_factory=list)
    has_ended: bool = False

    @classmethod
    def from_note(cls, note: dict[str, Any], variables: dict[str, str]) -> "Process":
        executable, version, implementation, prefix, path = note["interpreter"]
        implementation = implementation_name(implementation)
        python = KnownPython.of(executable, version, implementation, prefix, path)
        return cls(python=python, variables=variables, **note["process"])

    @property
    def argv(self) -> list[str]:
        return program_in(self.command)

    @property
    def role(self) -> Role:
        return role_of(self.python, self.argv)

    @property
    def is_first_rank(self) -> bool:
        return is_first_rank(self.variables)

    def weight(self) -> tuple[float, ...]:
        """Return what is highest for the one that stands for the run: rank 0 of the step that does the most."""
        of_its_step = (self.role > Role.WORKER, self.has_sources, self.role, self.torch is not None)
        return (*of_its_step, self.is_first_rank, self.package_files, -self.started)


def expected_process(command: list[str]) -> Process | None:
    """Return the process that will run the user's code, if the command shows which that is."""
    as_python = _as_python_command(command)
    if as_python is None:
        return None
    python = os.path.abspath(as_python[0])
    is_beside_ours = os.path.dirname(python) == os.path.dirname(sys.executable)
    flags = sys.flags
    has_other_path = flags.ignore_environment or flags.no_user_site or getattr(flags, "safe_path", False)
    if is_beside_ours and not has_other_path and os.path.samefile(python, sys.executable):
        # It runs nshenv too, so it need not be started to be asked. The first entry is the folder of nshenv's script.
        implementation = implementation_name(sys.implementation.name)
        python = KnownPython.of(python, sys.version, implementation, sys.prefix, sys.path[1:])
    process = Process(as_python, os.getcwd(), python)
    return process if process.role > Role.WORKER else None


class Programs:
    """Follows the programs that a command starts, to tell the tools among them, and those that escape the watch."""

    def __init__(self) -> None:
        self.count = 0
        self._tools: dict[tuple[str, int], str] = {}
        self._unwatchable: dict[str, str | None] = {}
        self._elsewhere: set[str] = set()
        """The programs that have started something of which nothing has been heard since."""
        self._sessions: set[tuple[str, int]] = set()

    def tool_of(self, process: tuple[str, int]) -> str | None:
        """Return the name of the installer or launcher that a process is, or works for; None for any other."""
        return self._tools.get(process)

    def add_process(self, entry: Entry) -> None:
        """Note that a program has started under the watch."""
        parent_id, session_id, is_python_program = entry.size, entry.modified_ns, entry.changed_ns
        log_name = entry.process[0]
        self.count += 1
        # What a daemon has started has a session of its own.
        if self._sessions and (log_name, session_id) not in self._sessions:
            self._elsewhere = set(filter(_STARTS_CONTAINER.fullmatch, self._elsewhere))
        self._sessions.add((log_name, session_id))
        if is_python_program:
            self._elsewhere = set(filter(_STARTS_ELSEWHERE.fullmatch, self._elsewhere))
        self._tools.pop(entry.process, None)
        parent = self._tools.get((log_name, parent_id), "")
        name = parent if _HELPER.fullmatch(parent) else os.path.basename(entry.text)
        if _TOOL.fullmatch(name):
            self._tools[entry.process] = name

    def add_python(self, key: tuple[str, int], process: Process) -> None:
        if process.role is Role.TOOL and key not in self._tools:
            program = process.argv[1] if process.argv[:1] == ["-m"] else "".join(process.argv[:1])
            self._tools[key] = os.path.basename(program)

    def add_start(self, path: str, by: str | None = None) -> None:
        """Note that a program is about to be started, perhaps by a tool."""
        name = os.path.basename(path)
        if by and (_HELPER.fullmatch(by) or name == "ssh"):
            return
        if _STARTS_ELSEWHERE.fullmatch(name) or _STARTS_CONTAINER.fullmatch(name):
            self._elsewhere.add(name)
        elif path not in self._unwatchable and not _TOOL.fullmatch(name):
            self._unwatchable[path] = why_unwatchable(path)

    def escaped(self) -> dict[str, str]:
        """Return why each program's files could not be seen, by its name."""
        reasons = {os.path.basename(path): reason for path, reason in self._unwatchable.items() if reason}
        return reasons | dict.fromkeys(self._elsewhere, "what it started did not report")


def reads_configs(tool: str) -> bool:
    """Return whether what a tool reads, other than code, says how the run is to go."""
    return bool(_PYTHON_LAUNCHER.fullmatch(tool))

"""What `nshenv run` does before its command starts. The command waits for all of this, the imports too."""

import contextlib
import fcntl
import glob
import itertools
import json
import os
import shutil
import stat
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._code.worktree import KeptCode, Limits, keeping_code
from .._model import capture
from .._probes.git import Repository, checkout_holding, locate, start_reading
from .._secrets.redaction import redact_arguments
from .._storage.numbering import DEFAULT_FILENAME, attempt_numbers, reserve
from .._system.arguments import absolute
from .._system.errors import NshenvError
from .._system.files import write_atomically
from .._system.folders import is_site_folder
from .._system.text import encodable
from .._system.time_limit import deadline_in, most_of
from .._watch import preload
from .._watch.logs import LogFolder, Ranks

_DEFAULT_FOLDER = Path("runs")
_FORMAT_OF_FIRST_RECORD = 3
_NOT_DESCRIBED = "nshenv was ended before it had described the run"


class Redirect(NamedTuple):
    """A file that the command is given to read, as by `< rows.csv`."""

    descriptor: int
    path: str
    info: os.stat_result


def _new_run_dir() -> Path:
    """Make `runs/<time>`, with a number after it if another run began within the same second."""
    stem = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = _DEFAULT_FOLDER / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except OSError:
            if os.path.lexists(folder):
                continue
        with contextlib.suppress(OSError):
            (folder / ".gitignore").write_text("*\n")  # A script may insist on a clean checkout.
        break  # If it could not be made, writing the record will say why.
    return folder


def _checkout_of(command: Sequence[str]) -> Path | None:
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


def _installs_in(site: str) -> set[tuple[str, int]]:
    """Return the name and the time of each package's metadata folder."""
    installs = set()
    with contextlib.suppress(OSError), os.scandir(site) as entries:
        for entry in entries:
            if entry.name.endswith("-info"):
                with contextlib.suppress(OSError):  # It is being removed.
                    installs.add((entry.name, entry.stat().st_mtime_ns))
    return installs


class Start:
    """A command's attempt, as far as it is settled before the command runs."""

    def __init__(self, argv: list[str], run_dir: Path | None, descriptors: Sequence[int]) -> None:
        self.argv = argv
        self.began = time.time()
        self.ranks = Ranks.find()
        self.folder = run_dir or (_new_run_dir() if self.ranks.own == 0 else _DEFAULT_FOLDER)
        self.logs_in = run_dir or _DEFAULT_FOLDER
        self.git_root = _checkout_of(argv)
        self.redirects: list[Redirect] = []
        self._partly_read: list[tuple[Redirect, int, int]] = []
        """Those that the caller has begun to read, as in `while read lr`; each with a copy and its position."""
        self.standard_input: os.stat_result | None = None
        """The command's, unless it is a file."""
        self.file: Path | None = None
        """The record, if `read_ahead` has left a first one."""
        self.logs: LogFolder | None = None
        """Where the command's processes log, if it is to start before the run is described."""
        self.kept: KeptCode | None = None
        self.read: capture.Results = {}
        """What the capture need not read again."""
        self._installs: dict[str, set[tuple[str, int]]] = {}
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                self._look_at(descriptor)

    def _look_at(self, descriptor: int) -> None:
        info = os.fstat(descriptor)
        is_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if is_read and stat.S_ISREG(info.st_mode) and info.st_nlink:
            redirect = Redirect(descriptor, os.readlink(f"/proc/self/fd/{descriptor}"), info)
            if position := os.lseek(descriptor, 0, os.SEEK_CUR):
                self._partly_read.append((redirect, os.dup(descriptor), position))
            else:
                self.redirects.append(redirect)
        if descriptor == 0 and not stat.S_ISREG(info.st_mode):
            self.standard_input = info

    def redirects_read_further(self) -> list[Redirect]:
        """Return the files that the caller had begun to read, and of which the command has read more."""
        return [
            item for item, copy, position in self._partly_read if os.lseek(copy, 0, os.SEEK_CUR) != position
        ]

    def read_ahead(self, limits: Limits | None, timeout: float) -> None:
        """Read what the command could spoil at once, and leave a first record, so that the rest can wait.

        In a folder that has an earlier attempt, do nothing: drift is measured before the command touches anything.
        """
        if self.ranks.own == 0:
            folder = Path(os.path.abspath(self.folder))
            if attempt_numbers(folder, DEFAULT_FILENAME):
                return
            # A failure is kept among the results, and so becomes a problem of the capture that takes them.
            state = capture.Capture(
                most_of(deadline_in(timeout)), run_dirs={"base_dir": folder}, results=self.read
            )
            self.kept = KeptCode(limits) if limits else None
            with keeping_code(self.kept), capture.begin(state):
                start_reading(lambda: locate(self.git_root))
                first_record = self._first_record()
                self._list_installs()
                preload.library()  # All this is done while git works.
                state.read("", self._read_code)
            try:
                self.file = reserve(folder, DEFAULT_FILENAME)
                write_atomically(self.file, first_record)
            except (NshenvError, OSError):
                self.file = None
                return  # Writing the whole record will say why.
        self.logs = LogFolder(self.logs_in, self.ranks, self.file)

    def _read_code(self) -> None:
        repository = checkout_holding(self.git_root)
        if isinstance(repository, Repository):
            repository.changes_sha256()

    def _list_installs(self) -> None:
        """Note the packages beside the command's program, and on our own path."""
        prefix = Path(os.path.abspath(shutil.which(self.argv[0]) or self.argv[0])).parent.parent
        beside = glob.glob(f"{glob.escape(str(prefix))}/lib/python*/site-packages")
        for site in {*beside, *filter(is_site_folder, sys.path)}:
            self._installs[site] = _installs_in(site)

    def changed_installs(self, python_path: Sequence[str]) -> set[str]:
        """Return the packages on a path that have been installed or removed since the start."""
        names = set()
        for site in self._installs.keys() & python_path:
            for folder, _ in self._installs[site] ^ _installs_in(site):
                names.add(folder.rpartition(".")[0].partition("-")[0].lstrip("~"))
        return names

    def _first_record(self) -> bytes:
        """Return the record that stays if everything is killed in the command's first moment."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.began))
        run = {"command": redact_arguments(self.argv), "cwd": os.getcwd(), "started_at": now}
        document = {
            "schema_version": _FORMAT_OF_FIRST_RECORD,
            "captured_at": now,
            "run": run,
            "problems": [{"field": "*", "message": _NOT_DESCRIBED}],
        }
        return json.dumps(encodable(document), indent=1).encode()

"""Stopping a queued job from reading a config or a script that was edited after it was submitted.

A job keeps its working directory, so that its outputs land where they always did. A relative path therefore leads
to the live checkout. This audit hook compares such a file with what was submitted, at the moment that it is opened.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import sys
import zlib

from .audit import add_hook, opens_for_writing
from .log import is_own_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "NSHENV_SUBMITTED"
"""For a job's child processes: this file's folder and the list of submitted files, in JSON."""
_EVENTS = frozenset(("open", "os.rename", "subprocess.Popen", "os.system"))
_ALWAYS_COMPARED = 1 << 20
"""Up to this size a file's time is not trusted, since some file systems keep only whole seconds."""
_PATH = (str, bytes, os.PathLike)
_SEPARATORS = str.maketrans("=@<;'\"", "      ")


class EditedFileError(RuntimeError):
    """It is no `OSError`, which readers of optional configs pass over."""


def entry_of(path: str) -> str:
    """Return the name under which a file is listed. A link stands for itself, since it may be pointed elsewhere."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _is_for_traceback() -> bool:
    """Return whether a source is being opened only to show its lines, as a warning or `inspect` does."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "tokenize"


class ReadCheck:
    """Checks what a process opens, and what it names in the commands that it starts."""

    def __init__(self, list_file: str) -> None:
        with open(list_file, "rb") as file:
            listed = json.load(file)
        self._files: dict[str, list[Any]] = listed["files"]
        """The size, time and CRC-32 of each, by absolute path. One that is not in the snapshot has no CRC."""
        self._names = {os.path.basename(path) for path in self._files}
        self._snapshot: str = listed["snapshot"]
        self._list_file = list_file
        self._busy_threads: set[int] = set()
        self.is_active = True

    def _mark_of(self, path: str) -> str:
        """Return the file that says when any job of this executor last wrote to a path."""
        name = f"{zlib.crc32(os.fsencode(path)):08x}.written"
        return os.path.join(os.path.dirname(self._list_file), name)

    def _note_write(self, path: str) -> None:
        try:
            with open(self._mark_of(path), "wb") as mark:
                mark.write(os.fsencode(path))
        except OSError:
            del self._files[path]  # At least this process knows.

    def _is_as_submitted(self, path: str) -> bool:
        size, modified_ns, checksum = self._files[path]
        info = os.stat(path)
        is_untouched = bool(info.st_size == size and info.st_mtime_ns == modified_ns)
        if checksum is None or info.st_size != size or (is_untouched and size > _ALWAYS_COMPARED):
            return is_untouched
        present = 0
        with open(path, "rb") as file:
            while chunk := file.read(_ALWAYS_COMPARED):
                present = zlib.crc32(chunk, present)
        return bool(present == checksum)

    def _check_read(self, path: str) -> None:
        with contextlib.suppress(OSError):
            if self._is_as_submitted(path):
                return
        with contextlib.suppress(OSError):
            if os.stat(self._mark_of(path)).st_mtime_ns >= os.stat(self._list_file).st_mtime_ns:
                return  # A job has written it since.
        raise EditedFileError(
            f"{path} has changed since this job was submitted. Undo the edit, or submit the job again. "
            f"To be free to edit it, have the job read it from its snapshot, {self._snapshot}; "
            "if the job is meant to see edits, name the file in `exclude`"
        )

    def _listed(self, name: object, folder: Any = None) -> str | None:
        """Return the listed path that a name leads to, if any. Most names are ruled out without a system call."""
        if not isinstance(name, _PATH) or os.path.basename(os.fsdecode(name)) not in self._names:
            return None
        try:
            path = entry_of(os.path.join(os.fsdecode(folder or ""), os.fsdecode(name)))
        except (OSError, ValueError):
            return None
        return path if path in self._files else None

    def _on_open(self, name: object, mode: str | None, flags: int) -> None:
        path = self._listed(name)
        if path and opens_for_writing(mode, flags):
            self._note_write(path)
        elif path and not _is_for_traceback():
            self._check_read(path)

    def _on_command(self, command: Any, folder: Any = None) -> None:
        parts = [command] if isinstance(command, _PATH) else command
        for part in map(os.fsdecode, parts):
            for word in {part, *part.translate(_SEPARATORS).split()}:
                path = self._listed(word, folder)
                if path:
                    self._check_read(path)

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Raise `EditedFileError`, which stops the call, if it would read a file that is not as submitted."""
        thread = _thread.get_ident()
        if not self.is_active or thread in self._busy_threads or is_own_thread():
            return
        self._busy_threads.add(thread)
        try:
            if event == "open":
                self._on_open(*arguments)
            elif event == "os.rename":
                self._on_open(arguments[1], "w", 0)
            elif event == "os.system":
                self._on_command(arguments[0])
            else:
                self._on_command(arguments[1], arguments[2])
        finally:
            self._busy_threads.discard(thread)


def start(list_file: str) -> ReadCheck:
    """Check this process from now on."""
    check = ReadCheck(list_file)
    add_hook(check.hear, _EVENTS)
    return check

"""Collecting a run's marks from its processes' notes, and ending a run that is to stop at some step."""

import base64
import contextlib
import hashlib
import os
import time
from typing import Any

from .._system.time_limit import POLL

_PR_SET_CHILD_SUBREAPER = 36
_MOST_PROCESSES = 100
_SECONDS_TO_END = 10.0


class Steps:
    """The marks of each process that has trained."""

    def __init__(self) -> None:
        self._tracks: dict[tuple[int, int], dict[int, dict[str, Any]]] = {}
        """By the ids of the observed process and of the one, perhaps forked from it, that took them."""

    def add(self, process_id: int, note: dict[str, Any]) -> None:
        key = (process_id, note["by"])
        if key not in self._tracks and len(self._tracks) >= _MOST_PROCESSES:
            return
        tracks = self._tracks.setdefault(key, {})
        marked = note["marked"]
        if "head" in marked:
            head = marked["head"]
            sizes = hashlib.sha256(repr(head["sizes"]).encode()).hexdigest()[:12]
            tracks[marked["optimizer"]] = {**head, "sizes": sizes, "precision": head["dtype"], "marks": {}}
        elif track := tracks.get(marked["optimizer"]):
            samples = {
                name: base64.b64encode(bytes.fromhex(text)).decode() for name, text in marked["mark"].items()
            }
            track["marks"][str(marked["step"])] = samples
            if marked["precision"] != "float64" and track["dtype"] in ("float32", "float64"):
                track["precision"] = marked["precision"]

    def of_run(self, main_id: int | None) -> list[dict[str, Any]] | None:
        """Return the marks that stand for the run: the main process's, or those of the only one that has any."""
        own = self._tracks.get((main_id or 0, main_id or 0))
        # Workers that train side by side begin in any order, so none of them can stand for the run.
        tracks = own or (next(iter(self._tracks.values())) if len(self._tracks) == 1 else {})
        return [
            {**tracks[number], "marks": dict(tracks[number]["marks"])} for number in sorted(tracks)
        ] or None


def adopt_orphans() -> None:
    """Have each descendant stay one, even if it leaves its session and its parent ends."""
    import ctypes

    with contextlib.suppress(AttributeError):  # Only Linux can.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    """Kill every process below this one, so that none saves a checkpoint or goes on to the script's next line."""
    import psutil

    given_up = time.monotonic() + _SECONDS_TO_END
    while time.monotonic() < given_up:
        alive = []
        for child in psutil.Process(os.getpid()).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    child.kill()
                    alive.append(child)
        if not alive:
            return
        time.sleep(POLL / 5)

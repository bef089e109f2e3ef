"""Taking the digests of large files and folders beside the run, within a budget."""

import math
import os
import queue
from collections.abc import Callable

from .._probes.digests import BUDGET_SECONDS, Budget, Digest
from .._probes.inputs import digest_input
from .._system.errors import NshenvError, describe
from .._system.time_limit import LEAST_TIME, deadline_in, in_background, remaining
from .logs import Sighting

CHANGED_TOO_SOON = "it changed before its digest could be taken"

Result = Digest | str
"""A digest, or why there is none."""

_MOST_SECONDS_FOR_ONE = 600.0


def digest_of_sighting(sighting: Sighting, budget: Budget) -> Result:
    """Return the digest of a file as it was when it was seen."""
    try:
        digest = digest_input(sighting.path, budget)
    except (OSError, NshenvError) as error:
        return describe(error)
    return digest if sighting.is_unchanged() else CHANGED_TOO_SOON


class Hasher:
    """A thread that works through large files and folders, so that small ones need not wait behind them."""

    def __init__(self, started_ns: int, is_produced: Callable[[Sighting], bool]) -> None:
        self.results: dict[str, Result] = {}
        self._started_ns, self._is_produced = started_ns, is_produced
        self._budget, self._end = Budget(math.inf), math.inf
        self._waiting: queue.SimpleQueue[Sighting | str | None] = queue.SimpleQueue()
        self._unwanted: set[str] = set()
        self._thread = in_background(self._work, or_now=False)

    def add(self, item: Sighting | str) -> None:
        """Queue a file as it was seen, or a folder."""
        path = item if isinstance(item, str) else item.path
        if path not in self.results:
            self.results[path] = "it could not be read within the time for hashing"
            self._waiting.put(item)

    def drop(self, path: str) -> None:
        """Pass over something queued that a larger data set now covers."""
        self._unwanted.add(path)

    def _digest_folder(self, folder: str) -> Result:
        has_changed = False

        def counts(path: str, info: os.stat_result) -> bool:
            nonlocal has_changed
            if info.st_mtime_ns < self._started_ns:
                return True
            is_produced = self._is_produced(Sighting(path, info.st_size, info.st_mtime_ns, info.st_ctime_ns))
            # A time in the future tells nothing; an archive may have brought it.
            has_changed = has_changed or (not is_produced and info.st_ctime_ns >= self._started_ns)
            return not is_produced

        try:
            digest = digest_input(folder, self._budget, counts)
        except (OSError, NshenvError) as error:
            return describe(error)
        return CHANGED_TOO_SOON if has_changed else digest

    def _work(self) -> None:
        for item in iter(self._waiting.get, None):
            self._budget.deadline = min(deadline_in(_MOST_SECONDS_FOR_ONE), self._end)
            if isinstance(item, Sighting) and item.path not in self._unwanted:
                self.results[item.path] = digest_of_sighting(item, self._budget)
            elif isinstance(item, str) and item not in self._unwanted:
                self.results[item] = self._digest_folder(item)

    def stop(self, seconds: float = 0) -> None:
        """Have the thread end within some seconds."""
        self._end = self._budget.deadline = deadline_in(seconds)
        self._waiting.put(None)

    def finish(self) -> float:
        """Give what is left the budget's time, and wait for it. Return when that time ends."""
        self.stop(BUDGET_SECONDS)
        if self._thread:
            self._thread.join(remaining(self._end) + LEAST_TIME)
        return self._end

"""The start of an attempt from within its process, as `record_run` and `watch` share it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._compare.sources import Source
from .._git.patch import Limits
from .._model.capture import DEFAULT_TIMEOUT
from .._model.options import require_known_options
from .._model.selection import Terms
from .._sections.root import EnvironmentConfig
from .._system.files import PathLike
from .._system.time_limit import deadline_in
from .attempt import Attempt
from .history import History
from .policy import OnDrift, Policy
from .ranks import own_rank
from .watching.declaring import declare


@dataclass(frozen=True)
class Start:
    """An attempt whose options have been checked."""

    attempt: Attempt
    history: History
    rank: int
    cls: type[EnvironmentConfig]
    options: dict[str, Any]

    @classmethod
    def of(
        cls,
        run_dir: PathLike,
        lock: Source | None,
        on_drift: OnDrift,
        ignore: Terms,
        filename: str,
        limits: Limits | None,
        rank: int | None,
        include: Terms,
        record_class: type[EnvironmentConfig],
        options: Mapping[str, Any],
    ) -> "Start":
        """Return the start that the arguments of `record_run` describe, or raise if one is wrong."""
        deadline = deadline_in(options.get("timeout", DEFAULT_TIMEOUT))
        policy = Policy.of(lock, on_drift, ignore, include, record_class, deadline)
        require_known_options(record_class, options)
        folder, rank = os.path.expanduser(run_dir), own_rank() if rank is None else int(rank)
        attempt = Attempt(policy, limits if rank == 0 else None, deadline)
        return cls(attempt, History(folder, filename), rank, record_class, {"base_dir": folder, **options})

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def capture(self) -> EnvironmentConfig | None:
        """Return this rank's record; None if it has nothing to write or to check."""
        policy = self.attempt.policy
        if not self.writes and not policy.can_refuse:
            return None
        record = self.attempt.capture(self.cls, self.options)
        if self.writes:
            policy.warn_of_empty_inclusions(record)
        if self.writes and not self.history.observer:
            # A watch that records into another folder is told too.
            declare(self.options.get("params"), self.options.get("inputs") or ())
        return record

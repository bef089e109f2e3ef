"""An attempt that records itself from within its process, as `record_run`, `watch` and the callbacks do."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._code.patch import Limits
from .._compare.sources import Source
from .._model.capture import DEFAULT_TIMEOUT
from .._model.selection import Terms
from .._probes.request import require_known_options
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.time_limit import deadline_in, in_background
from .._watch.declaring import declare
from .._watch.from_within import WatchFromWithin, as_started
from .._watch.logs import Ranks
from .._watch.report import Ending
from .attempt import Attempt
from .history import History
from .policy import OnDrift, Policy
from .ranks import own_rank, world_size


@dataclass(frozen=True)
class Settings:
    """What a user asked of an attempt, checked."""

    policy: Policy
    limits: Limits | None
    """Those of the patch; None if there is to be none."""
    cls: type[EnvironmentConfig]
    options: Mapping[str, Any]
    """Those of the capture."""

    @classmethod
    def of(
        cls,
        lock: Source | None,
        on_drift: OnDrift,
        ignore: Terms,
        include: Terms,
        limits: Limits | None,
        record_class: type[EnvironmentConfig],
        options: Mapping[str, Any],
    ) -> "Settings":
        """Return the settings that these arguments describe, or raise if one is wrong."""
        policy = Policy.of(lock, on_drift, ignore, include, record_class, deadline_for(options))
        require_known_options(record_class, options)
        return cls(policy, limits, record_class, options)


def deadline_for(options: Mapping[str, Any]) -> float:
    """Return the moment by which an attempt that begins now, with these options of a capture, is recorded."""
    return deadline_in(options.get("timeout", DEFAULT_TIMEOUT))


class Recording:
    """One attempt, from its capture to the end of its watch. Each rank acts alone."""

    def __init__(self, settings: Settings, history: History, ranks: Ranks, deadline: float) -> None:
        self.record: EnvironmentConfig | None = None
        """As it was at the start; None on other ranks than 0."""
        self.attempt = Attempt(settings.policy, settings.limits if ranks.own == 0 else None, deadline)
        self._settings, self._history, self._ranks = settings, history, ranks
        self._writes = ranks.own == 0
        self._options = {"base_dir": history.folder, **settings.options}
        self._writer: threading.Thread | None = None
        self._watching: WatchFromWithin | None = None

    @classmethod
    def in_folder(
        cls, run_dir: PathLike, filename: str, rank: int | None, settings: Settings, deadline: float
    ) -> "Recording":
        """Return the recording that the arguments of `record_run` describe."""
        own = own_rank() if rank is None else int(rank)
        history = History(os.path.expanduser(run_dir), filename)
        return cls(settings, history, Ranks(own, max(world_size(), own + 1)), deadline)

    # The steps that a trainer's ranks take together instead

    def capture(self) -> list[EnvironmentConfig]:
        """Return the records that this rank judges, its own first."""
        is_needed = self._writes or self.attempt.policy.can_refuse
        return [self.attempt.capture(self._settings.cls, self._options)] if is_needed else []

    def judge(self, nodes: list[EnvironmentConfig]) -> NshenvError | None:
        """Return the error that must stop the attempt, as far as this rank can tell."""
        return self.attempt.verdict(nodes[0], self._history, writes=self._writes) if nodes else None

    def agree_on(self, refusal: NshenvError | None) -> NshenvError | None:
        """Return the error that this rank raises, once the attempt is written."""
        return refusal

    def missed_by_watch(self) -> list[str]:
        """Return why a watch that begins now is known not to see all that the run uses."""
        return []

    # The attempt

    def _write(self, record: EnvironmentConfig, refusal: NshenvError | None, may_be_late: bool) -> None:
        self.attempt.policy.warn_of_empty_inclusions(record)
        if not self._history.observer:
            # A watch that records into another folder is told too.
            declare(self._options.get("params"), self._options.get("inputs") or ())
        write = functools.partial(
            self.attempt.write, self._history, record, self.attempt.code(record), refusal
        )
        if may_be_late and not refusal and not self._history.observer:
            self._writer = in_background(write)
        else:
            write()

    def begin(
        self, *, watch: bool = False, outputs: Sequence[str] = (), may_write_late: bool = False
    ) -> None:
        """Capture, judge and write the attempt, and raise if it may not run. An enclosing watch is joined."""
        history = self._history
        has_own_watch = watch and history.observer is None and not history.is_remote
        nodes = self.capture()
        if nodes and has_own_watch:
            nodes[0] = as_started(nodes[0], self._ranks.count)
        refusal = self.judge(nodes)
        if nodes and self._writes:
            self.record = nodes[0]
            self._write(self.record, refusal, may_write_late and not watch)
        refusal = self.agree_on(refusal)
        if refusal:
            raise refusal
        if has_own_watch:
            limits, unseen = self._settings.limits, self.missed_by_watch()
            self._watching = WatchFromWithin(self.record, history, self._ranks, outputs, limits, unseen)
        elif outputs:
            declare(outputs=outputs)

    def end(self, ending: Ending | None) -> None:
        """Wait for a late write, which gives up at the deadline, and complete a watch. None is an unknown end."""
        writer, watching, self._writer, self._watching = self._writer, self._watching, None, None
        if writer:
            writer.join()
        if watching:
            watching.finish(ending)

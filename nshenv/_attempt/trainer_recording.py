"""The attempt of a trainer, whose ranks stop together and whose checkpoints hold the record."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._compare.diff import diff
from .._probes.torch import noting_callers_threads, process_group
from .._sections.root import EnvironmentConfig
from .._storage.any_record import AnyRecord
from .._storage.checkpoints import CHECKPOINT_TAG
from .._storage.load import from_text
from .._storage.save import to_json
from .._system.errors import NshenvError, warn
from .._system.time_limit import or_warning
from .._watch.logs import Ranks
from .._workspace.anonymous import without_authors
from ..cluster._gather import gather_with
from .history import History
from .recording import Recording, Settings, deadline_for

Verdict = tuple[str | None, NshenvError | None]
"""The text for the checkpoints, and the error that stops every rank."""

_MERGED = ("params", "inputs")
"""Where a trainer finds these, what it found has the user's among them. Any other option of the user's wins."""
_PARTLY_RECORDED = "The environment was not fully recorded"
_PAUSE_BEFORE_STOPPING = 0.5

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Team:
    """A trainer's ranks, and its collectives."""

    ranks: Ranks
    may_span_nodes: bool
    broadcast: Callable[[Verdict], Verdict]
    """Gives every rank the value that rank 0 passed."""
    barrier: Callable[[], object]


@dataclass(frozen=True)
class Resumed:
    """The checkpoint from which a trainer goes on."""

    tagged_record: object
    """What it holds under nshenv's key; None if nothing."""


class TrainerRecording(Recording):
    """Rank 0 judges for all. Every rank takes part in the same collectives, whatever happens to one."""

    def __init__(
        self,
        settings: Settings,
        history: History,
        team: Team,
        resumed: Resumed | None,
        find_options: Callable[[], Mapping[str, Any]],
    ) -> None:
        """`find_options` gives the options of the capture that the trainer knows. It may run the user's code."""
        super().__init__(settings, history, team.ranks, math.inf)
        self.tagged_record: str | None = None
        """The text for the trainer's checkpoints, on every rank."""
        self._team, self._resumed, self._find_options = team, resumed, find_options

    def _capture_own(self) -> EnvironmentConfig:
        # The time starts here, since the wait for the other ranks is not nshenv's.
        self.attempt.deadline = deadline_for(self._options)
        found = self._find_options()
        self._options = {
            **found,
            **self._settings.options,
            **{key: found[key] for key in _MERGED if key in found},
        }
        record = self.attempt.capture(self._settings.cls, self._options)
        return without_authors(record) if self._history.may_be_uploaded else record

    def capture(self) -> list[EnvironmentConfig]:
        if self._team.may_span_nodes and process_group():
            nodes = gather_with(self._capture_own, self._settings.cls)
            return nodes if self._writes else []
        if not self._writes:
            return []
        with noting_callers_threads():
            record = or_warning("The environment was not recorded", math.inf, self._capture_own)
        return [] if record is None else [record]

    def _earlier(self) -> list[EnvironmentConfig]:
        """Return the record of the checkpoint being resumed, if there is one."""
        text = self._resumed.tagged_record if self._resumed else None
        if not isinstance(text, str):
            if self._resumed and self.attempt.policy.on_drift == "error":
                _log.warning(
                    "Drift cannot be measured: this callback did not write a record into the checkpoint"
                )
            return []
        try:
            return [from_text(text.removeprefix(CHECKPOINT_TAG), "the checkpoint's record", AnyRecord)]
        except NshenvError as error:
            warn("Drift cannot be measured", error)
            return []

    def _warn_if_nodes_differ(self, nodes: list[EnvironmentConfig]) -> None:
        ignore = (*self._settings.policy.ignore, "context", "seed")
        between = diff(*nodes, ignore=ignore) if len(nodes) > 1 else None
        if between:
            _log.warning("The nodes of this run differ. %s", between)

    def judge(self, nodes: list[EnvironmentConfig]) -> NshenvError | None:
        if not nodes:
            return self.attempt.policy.unchecked_lock() if self._writes else None
        self.attempt.adapt_to(self._history)
        refusal = self.attempt.judge(nodes, self._earlier)
        or_warning(_PARTLY_RECORDED, math.inf, lambda: self._warn_if_nodes_differ(nodes))
        return refusal

    def agree_on(self, refusal: NshenvError | None) -> NshenvError | None:
        record = self.record
        text = None if record is None else or_warning(_PARTLY_RECORDED, math.inf, lambda: to_json(record))
        self.tagged_record, agreed = self._team.broadcast((text and CHECKPOINT_TAG + text, refusal))
        if agreed:
            self._team.barrier()
            if self._team.ranks.count > 1:
                # A process aborts if it exits while gloo's thread still holds a collective's tensors.
                # That thread may need the GIL to let go of them, and torch offers no way to wait for it.
                time.sleep(_PAUSE_BEFORE_STOPPING)
        return agreed

    def missed_by_watch(self) -> list[str]:
        # A trainer is often given its data ready-made. Whoever names the inputs has seen to that.
        if self._settings.options.get("inputs") is not None:
            return []
        return ["data that it read before training began was neither watched nor named in inputs="]

"""One attempt of a run: capturing, judging and writing it, all by one deadline."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from .._git.patch import Limits, Patch
from .._probes.kept_code import KeptCode, keeping_code
from .._reproduce.record_patch import patch_or_warning
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.time_limit import or_warning, remaining, share_of
from .history import History
from .policy import EVERY_KIND, INSTALLED, SAME_ON_EVERY_RANK, Policy
from .ranks import is_this_attempt

_Record = TypeVar("_Record", bound=EnvironmentConfig)

# The share of the remaining time that each stage may take.
CAPTURE_SHARE = 0.75
_HISTORY_SHARE = 0.4
_PATCH_SHARE = 0.7


class Attempt:
    """The stages of recording an attempt. Nothing but a refusal and the job's own signals comes out of them."""

    def __init__(self, policy: Policy, limits: Limits | None, deadline: float) -> None:
        """Without `limits`, no patch is made."""
        self.policy, self.deadline = policy, deadline
        self._limits = limits
        self._kept: KeptCode | None = None

    def capture(self, cls: type[_Record], options: Mapping[str, Any]) -> _Record:
        """Return this process's record, and keep the changed code that it read for the patch."""
        timeout = remaining(self.deadline) * CAPTURE_SHARE
        with keeping_code(self._limits) as self._kept:
            return cls.from_current_environment(**{"builds": True, **options, "timeout": timeout})

    def judge(
        self,
        nodes: Sequence[EnvironmentConfig],
        earlier: Callable[[], Iterable[EnvironmentConfig]],
        kinds: Sequence[str] = EVERY_KIND,
    ) -> NshenvError | None:
        """Return the error that must stop this attempt, if any. See `Policy.judge`."""
        # Each read within has its own time limit.
        verdict = or_warning(
            "The environment could not be compared",
            math.inf,
            lambda: [self.policy.judge(nodes, earlier(), kinds)],
        )
        return verdict[0] if verdict else self.policy.unchecked_lock()

    def patch(self, record: EnvironmentConfig) -> Patch | None:
        """Return the patch of the record that `capture` gave, and let go of the code that was kept for it."""
        kept, self._kept = self._kept, None
        return patch_or_warning(record, kept, share_of(self.deadline, _PATCH_SHARE))

    def write(
        self, history: History, record: EnvironmentConfig, patch: Patch | None, refusal: Exception | None
    ) -> None:
        """Write the attempt's files. A failure is a warning, and a slow write goes on in the background."""
        failure = "The run goes on without its environment record"
        or_warning(failure, self.deadline, lambda: history.add(record, patch, refusal))

    def _judge_on_other_rank(self, record: EnvironmentConfig, history: History) -> NshenvError | None:
        accepted = history.accepted(self.deadline) if self.policy.on_drift == "error" else iter(())
        earlier = list(itertools.islice(accepted, 2))
        if earlier and is_this_attempt(earlier[0], record):
            # Rank 0 has accepted the code, and may since have written files that count as code.
            return self.judge([record], lambda: earlier[1:], INSTALLED)
        return self.judge([record], lambda: earlier, SAME_ON_EVERY_RANK)

    def conclude(self, record: EnvironmentConfig, history: History, *, writes: bool) -> None:
        """Judge a record against its history, save it if this rank `writes`, and raise if it may not run."""
        if writes:
            refusal = self.judge([record], lambda: history.accepted(share_of(self.deadline, _HISTORY_SHARE)))
            self.write(history, record, self.patch(record), refusal)
        else:
            refusal = self._judge_on_other_rank(record, history)
        if refusal:
            raise refusal

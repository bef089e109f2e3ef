"""One attempt of a run: capturing, judging and writing it, all by one deadline."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .._code.patch import Limits, Patch
from .._code.record_patch import KeptCode, keeping_code, patch_or_warning
from .._code.saved_code import SavedCode, saved_or_warning
from .._sections.root import EnvironmentConfig
from .._storage.save import to_document
from .._system.errors import NshenvError
from .._system.time_limit import in_background, or_warning, remaining, share_of
from .._watch.editing import edited
from .._workspace.command import OUTPUT
from .history import History, UnsharedCode
from .policy import EVERY_KIND, INSTALLED, SAME_ON_EVERY_RANK, Policy
from .ranks import is_this_attempt

_Record = TypeVar("_Record", bound=EnvironmentConfig)

# The share of the remaining time that each stage may take.
CAPTURE_SHARE = 0.75
_HISTORY_SHARE = 0.4
_PATCH_SHARE = 0.7


def as_at_its_start(earlier: EnvironmentConfig, now: EnvironmentConfig) -> EnvironmentConfig:
    """Return an earlier attempt without what its watch learnt later, which this attempt cannot know yet."""
    run, own_run = earlier.run, now.run
    if run is None:
        return earlier
    values: dict[str, Any] = {}
    if own_run is not None and not now.subclass_fields:
        values["subclass_fields"] = None  # They came from a `record_run` within the command.
    for name in ("params", "inputs"):
        known = getattr(now, name) or ()
        values[name] = {key: item for key, item in (getattr(earlier, name) or {}).items() if key in known}
    if own_run is None or own_run.command == run.command:
        return edited(earlier, values, now_known=["run"], not_recorded=["run"])
    outputs = [f"run.arguments.{flag}" for flag, value in (run.arguments or {}).items() if value == OUTPUT]
    return edited(
        earlier, values, now_known=["run.sources", "run.edited_files", "run.libraries"], not_recorded=outputs
    )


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
            lambda: [
                self.policy.judge(nodes, (as_at_its_start(item, nodes[0]) for item in earlier()), kinds)
            ],
        )
        return verdict[0] if verdict else self.policy.unchecked_lock()

    def patch(self, record: EnvironmentConfig) -> Patch | None:
        """Return the patch of the record that `capture` gave, and let go of what was kept for it."""
        kept, self._kept = self._kept, None
        return patch_or_warning(to_document(record), kept, share_of(self.deadline, _PATCH_SHARE))

    def code(self, record: EnvironmentConfig) -> UnsharedCode:
        """Return the patch and the code that no remote has. Both wait for git, so they are made side by side."""
        if self._kept is None:
            return UnsharedCode()
        limits, deadline = self._kept.limits, share_of(self.deadline, _PATCH_SHARE)
        saved: list[SavedCode | None] = []
        thread = in_background(lambda: saved.append(saved_or_warning(to_document(record), limits, deadline)))
        patch = self.patch(record)
        if thread:
            thread.join()
        return UnsharedCode(patch, *saved)

    def write(
        self, history: History, record: EnvironmentConfig, code: UnsharedCode, refusal: Exception | None
    ) -> None:
        """Write the attempt's files. A failure is a warning, and a slow write goes on in the background."""
        failure = "The run goes on without its environment record"
        or_warning(failure, self.deadline, lambda: history.add(record, code, refusal))

    def _judge_on_other_rank(self, record: EnvironmentConfig, history: History) -> NshenvError | None:
        accepted = history.accepted(self.deadline) if self.policy.on_drift == "error" else iter(())
        earlier = list(itertools.islice(accepted, 2))
        if earlier and is_this_attempt(earlier[0], record):
            # Rank 0 has accepted the code, and may since have written files that count as code.
            return self.judge([record], lambda: earlier[1:], INSTALLED)
        return self.judge([record], lambda: earlier, SAME_ON_EVERY_RANK)

    def verdict(self, record: EnvironmentConfig, history: History, *, writes: bool) -> NshenvError | None:
        """Judge a record against its history. The rank that `writes` judges all of it."""
        self.adapt_to(history)
        if not writes:
            return self._judge_on_other_rank(record, history)
        return self.judge([record], lambda: history.accepted(share_of(self.deadline, _HISTORY_SHARE)))

    def adapt_to(self, history: History) -> None:
        """Leave to an enclosing watch its share: the patch, and the variables as the process was given them."""
        if history.observer:
            given = history.observer.start_variables
            changed = [name for name in {*given, *os.environ} if given.get(name) != os.environ.get(name)]
            ignore = (*self.policy.ignore, *(f"environment_variables.{name}" for name in changed))
            self.policy, self._kept = replace(self.policy, ignore=ignore), None

"""What may stop an attempt: a broken lock, or drift from the attempts before."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from .._compare.diff import blind_spots, compare
from .._compare.gate import Gate, MismatchError
from .._compare.sources import Source
from .._model.markers import Kind
from .._model.selection import Selection, Terms
from .._reproduce.record_patch import code_rule_of
from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.text import listing

OnDrift = Literal["warn", "error", "ignore"]
INSTALLED = ("packages", "python")
SAME_ON_EVERY_RANK = ("code", *INSTALLED)
_SIGNIFICANT = tuple(kind.value for kind in Kind if kind.is_significant)
_MOST_ATTEMPTS_BACK = 10

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Policy:
    """What may stop an attempt."""

    on_drift: OnDrift = "warn"
    ignore: Terms = ()
    gate: Gate | None = None

    def __post_init__(self) -> None:
        if self.on_drift not in get_args(OnDrift):
            raise NshenvError(f'on_drift is {self.on_drift!r}; it must be "warn", "error" or "ignore"')
        object.__setattr__(self, "ignore", Selection.parse(EnvironmentConfig, (), self.ignore).ignore)

    @classmethod
    def of(cls, lock: Source | None, on_drift: OnDrift, ignore: Terms) -> "Policy":
        return cls(on_drift, ignore, None if lock is None else Gate.open(lock))

    def judge(
        self,
        nodes: Sequence[EnvironmentConfig],
        earlier: Iterable[EnvironmentConfig],
        kinds: Sequence[str] = _SIGNIFICANT,
    ) -> MismatchError | None:
        """The error that must stop this attempt, if any.

        The first node's record is the attempt's own. `earlier` has the accepted attempts, newest first.
        """
        try:
            if self.gate:
                for record in nodes:
                    self.gate.enforce(record)
            if self.on_drift != "ignore":
                self._refuse_drift(nodes, earlier, kinds)
        except MismatchError as error:
            return error
        return None

    def _refuse_drift(
        self, nodes: Sequence[EnvironmentConfig], earlier: Iterable[EnvironmentConfig], kinds: Sequence[str]
    ) -> None:
        now, selection = nodes[0], self._selection(kinds)
        for number, before in enumerate(itertools.islice(earlier, _MOST_ATTEMPTS_BACK)):
            gaps = blind_spots(before, selection)
            if lost := listing(path for path in blind_spots(now, selection) if path not in gaps):
                _log.warning("Drift cannot be measured for %s, which this attempt could not read", lost)
            self._hold(
                before, now, ["an earlier attempt" if number else "the attempt before", "this one"], selection
            )
            # Under "warn", that the nodes differ is warning enough.
            if self.on_drift == "error" and not number:
                for index, node in enumerate(nodes[1:], 1):
                    self._hold(
                        before, node, ["the attempt before", f"node {index}"], self._selection(INSTALLED)
                    )
            if not gaps:
                return
            # What that attempt could not read is compared with the last one that could.
            selection = Selection(tuple(gaps), selection.ignore)

    def _selection(self, kinds: Sequence[str]) -> Selection:
        return Selection((), (*self.ignore, *(kind.value for kind in Kind if kind.value not in kinds)))

    def _hold(
        self, before: EnvironmentConfig, now: EnvironmentConfig, labels: list[str], selection: Selection
    ) -> None:
        if not (drift := compare([before, now], labels, selection)):
            return
        message = f"The run's environment has drifted. {drift}"
        if any(change.path == "git.changes_sha256" for change in drift.changes):
            message += f"\n  Uncommitted now: {listing(_uncommitted(before, now), 8) or 'nothing'}"
        if self.on_drift == "error":
            raise MismatchError(f'{message}\nTo accept this, run once with on_drift="warn".', drift)
        _log.warning("%s", message)


def _uncommitted(before: EnvironmentConfig, now: EnvironmentConfig) -> list[str]:
    """The files behind a change of the digest, as far as the records tell: the newly listed ones first."""
    if now.git is None or now.git.root is None:
        return []
    new_code = filter(code_rule_of(now, now.git.root).is_code, now.git.untracked_files or ())
    git = before.git
    old = set() if git is None else {*(git.changed_files or ()), *(git.untracked_files or ())}
    return sorted([*(now.git.changed_files or ()), *new_code], key=old.__contains__)

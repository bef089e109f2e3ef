"""What may stop an attempt: a broken lock, or drift from the attempts before."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from .._code.code_rule import CodeRule
from .._compare.changes import Diff
from .._compare.diff import compare
from .._compare.expectation import Expectation
from .._compare.gaps import blind_spots
from .._compare.gate import MismatchError, enforce
from .._compare.sources import Source
from .._model.custom import table_of
from .._model.fields import FieldTable
from .._model.knowledge import warn_of_empty_kinds
from .._model.markers import NEVER_LOCKED, OPT_IN, Kind
from .._model.selection import Selection, Terms, require_lockable
from .._probes.checkout import source_files
from .._probes.request import RUN_DIRECTORIES
from .._sections.root import EnvironmentConfig
from .._storage import documents
from .._storage.load import require_record_class
from .._system import time_limit
from .._system.errors import NshenvError
from .._system.text import listing

OnDrift = Literal["warn", "error", "ignore"]
INSTALLED = ("packages", "python")
SAME_ON_EVERY_RANK = ("code", *INSTALLED)
EVERY_KIND = tuple(kind.value for kind in Kind if kind not in NEVER_LOCKED)
_MOST_ATTEMPTS_BACK = 10

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Policy:
    """What may stop an attempt."""

    on_drift: OnDrift = "warn"
    ignore: tuple[str, ...] = ()
    gate: Expectation | None = None
    """The lock that every attempt must pass."""
    include: tuple[str, ...] = ()
    """The opt-in kinds and fields whose drift is an error too, and not only a warning."""

    @classmethod
    def of(
        cls,
        lock: Source | None,
        on_drift: OnDrift,
        ignore: Terms,
        include: Terms = (),
        model: type[EnvironmentConfig] = EnvironmentConfig,
        deadline: float = math.inf,
    ) -> "Policy":
        """Return the policy that a user's options describe, or raise if one is wrong."""
        if on_drift not in get_args(OnDrift):
            raise NshenvError(f'on_drift is {on_drift!r}; it must be "warn", "error" or "ignore"')
        require_record_class(model)
        table = FieldTable(model)
        chosen = Selection.parse(table, (), ignore, include)
        require_lockable(table, chosen.include)
        with documents.reading_by(deadline):
            gate = None if lock is None else Expectation.open(lock, model=model)
        return cls(on_drift, chosen.ignore, gate, chosen.include)

    def judge(
        self,
        nodes: Sequence[EnvironmentConfig],
        earlier: Iterable[EnvironmentConfig],
        kinds: Sequence[str] = EVERY_KIND,
    ) -> MismatchError | None:
        """Return the error that must stop this attempt, if any.

        The first node's record is the attempt's own. `earlier` has the accepted attempts, newest first.
        """
        try:
            if self.gate:
                for record in nodes:
                    enforce(self.gate, record)
            if self.on_drift != "ignore":
                self._refuse_drift(nodes, earlier, kinds)
        except MismatchError as error:
            return error
        return None

    @property
    def can_refuse(self) -> bool:
        """Whether anything can stop an attempt."""
        return self.gate is not None or self.on_drift == "error"

    def warn_of_empty_inclusions(self, record: EnvironmentConfig) -> None:
        """Warn if `include` names a kind of which this attempt has recorded nothing."""
        if self.include:
            warn_of_empty_kinds(
                [record], table_of(EnvironmentConfig, [record]), self.include, "so none can stop the run"
            )

    def unchecked_lock(self) -> NshenvError | None:
        """Return the error for an attempt that could not be judged: a lock that was not checked stops it."""
        return (
            NshenvError(f"{self.gate.name} could not be checked; see the warning above")
            if self.gate
            else None
        )

    def _refuse_drift(
        self, nodes: Sequence[EnvironmentConfig], earlier: Iterable[EnvironmentConfig], kinds: Sequence[str]
    ) -> None:
        now, selection = nodes[0], self._selection(kinds)
        for number, before in enumerate(itertools.islice(earlier, _MOST_ATTEMPTS_BACK)):
            table = table_of(EnvironmentConfig, [before, now])
            gaps = blind_spots(before, table, selection, selection.counts)
            unread = blind_spots(now, table, selection, selection.counts)
            lost = listing(path for path in unread if path not in gaps)
            if lost:
                _log.warning(
                    "Drift cannot be measured for %s, which this attempt could not read or lacks", lost
                )
            labels = ["an earlier attempt" if number else "the attempt before", "this one"]
            self._react_to_drift(before, now, labels, selection)
            # Under "warn", that the nodes differ is warning enough.
            if self.on_drift == "error" and not number:
                for index, node in enumerate(nodes[1:], 1):
                    self._react_to_drift(
                        before, node, ["the attempt before", f"node {index}"], self._selection(INSTALLED)
                    )
            if not gaps:
                return
            # What that attempt could not read is compared with the last one that could.
            selection = Selection(tuple(gaps), selection.ignore)

    def _selection(self, kinds: Sequence[str]) -> Selection:
        return Selection((), (*self.ignore, *(kind.value for kind in Kind if kind.value not in kinds)))

    def _with_inclusions(self, drift: Diff, table: FieldTable) -> Diff:
        """Return a diff in which the changes that `include` names are marked."""
        chosen = Selection(include=self.include)
        changes = [
            replace(change, is_included=chosen.includes(table.locate(change.path)[0], change.kind))
            for change in drift.changes
        ]
        return replace(drift, changes=changes)

    def _react_to_drift(
        self, before: EnvironmentConfig, now: EnvironmentConfig, labels: list[str], selection: Selection
    ) -> None:
        """Warn of any drift between two records, or raise if it must stop the run."""
        drift = compare([before, now], labels, selection)
        if not drift.changes:
            return
        drift = self._with_inclusions(drift, table_of(EnvironmentConfig, [before, now]))
        message = f"The run's environment has drifted. {drift}"
        if any(change.path == "git.changes_sha256" for change in drift.changes):
            message += f"\n  Uncommitted now: {listing(_uncommitted(before, now), 8) or 'nothing'}"
        if self.on_drift == "error" and any(
            item.is_included or not (item.kind in OPT_IN or item.path.startswith("run."))
            for item in drift.changes
        ):
            raise MismatchError(f'{message}\nTo accept this, run once with on_drift="warn".', drift)
        if self.on_drift == "error":
            message += f"\nThe run goes on. To stop it for this, pass include={str(drift.changes[0].kind)!r}."
        _log.warning("%s", message)


def _untracked_code(record: Any) -> list[str]:
    """Return the untracked files of a record that was just captured which count as code."""
    outputs = filter(None, (getattr(record, name) for name in RUN_DIRECTORIES))
    model_source = None if record.model is None else record.model.source_file_path
    rule = CodeRule(record.git.root, outputs, source_files(model_source))
    return list(filter(rule.is_code, record.git.untracked_files or ()))


def _uncommitted(before: EnvironmentConfig, now: EnvironmentConfig) -> list[str]:
    """Return the files behind a change of the digest, as far as the records tell, newly listed ones first."""
    if now.git is None or now.git.root is None:
        return []
    new_code = time_limit.or_warning(
        "The uncommitted files cannot be named", time_limit.deadline_in(0), lambda: _untracked_code(now)
    )
    git = before.git
    old = set() if git is None else {*(git.changed_files or ()), *(git.untracked_files or ())}
    return sorted([*(now.git.changed_files or ()), *(new_code or ())], key=old.__contains__)

"""What a lock or a record expects of an environment, and where one falls short."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._model.custom import table_of
from .._model.dumped import spelling
from .._model.fields import FieldTable
from .._model.knowledge import (
    VERSION_SUFFIXES,
    empty_kinds,
    failures,
    known_leaves,
    lacked_paths,
    unknown_paths,
    unknown_test,
)
from .._model.markers import OPT_IN, Kind
from .._model.paths import FieldPath, dotted, matcher
from .._model.selection import Selection, Terms, named_by, require_lockable
from .._sections.root import EnvironmentConfig
from .._storage import documents, formats
from .._storage.any_record import AnyRecord
from .._storage.folders import last_attempt_in
from .._storage.load import Loader
from .._storage.search import is_lock
from .._system.errors import NshenvError
from .._system.text import printable
from .change import Change, in_order, is_package_version, release_only
from .changes import Diff
from .gaps import MAIN_SECTIONS, blind_spots, gaps_in_other_format
from .here import options_for
from .implied import implied_changes
from .lock import Lock, lock_selection
from .sources import Source


class _Expected(NamedTuple):
    path: FieldPath
    kind: Kind
    value: Any


def _require_known(record: EnvironmentConfig, table: FieldTable, asked: Selection) -> None:
    """Raise if the record does not hold what was asked for by name, since a check must not pass on that."""
    for term in empty_kinds([record], table, asked.include):
        raise NshenvError(f"the record has nothing of the kind {term}, so that cannot be checked")
    for path in blind_spots(record, table, asked, asked.enforces):
        # A whole section counts by its own kind: `hardware` is not needed for `packages`.
        kinds = asked.beneath(table, path, asked.enforces).values()
        if path not in MAIN_SECTIONS or MAIN_SECTIONS[path] in kinds or set(kinds) <= set(OPT_IN):
            raise NshenvError(
                f"the record does not hold {printable(path)}, so that cannot be checked; "
                f"leave it out with --ignore {printable(path)}"
            )


@dataclass(frozen=True)
class Expectation:
    """What is expected: a lock, or a record read as one."""

    name: str
    lock: Lock
    narrowed: Selection = Selection()
    """A further choice among what the lock enforces."""
    reference: EnvironmentConfig | None = None

    @classmethod
    def of_record(cls, name: str, record: EnvironmentConfig, selection: Selection) -> "Expectation":
        """Expect the selected values of a record."""
        return cls(name, Lock.of(record, selection), reference=record)

    @classmethod
    def open(
        cls,
        source: Source,
        only: Terms = (),
        ignore: Terms = (),
        include: Terms = (),
        model: type[EnvironmentConfig] = EnvironmentConfig,
    ) -> "Expectation":
        """Read a lock or a record, or raise if it cannot enforce what the options ask for.

        The options may name the fields of `model`, and those that the file declares.
        """
        if isinstance(source, EnvironmentConfig):
            return cls._from_record("the record", formats.upgraded(source), only, ignore, include, model)
        source = last_attempt_in(Path(source)) or source
        name = printable(str(source))
        with documents.naming(source):
            document = formats.read(source)
            if is_lock(document):
                return cls._from_lock(name, Lock.from_document(document), only, ignore, include, model)
            record = Loader().from_document(
                document, name, AnyRecord if model is EnvironmentConfig else model
            )
            return cls._from_record(name, record, only, ignore, include, model)

    @classmethod
    def _from_record(
        cls,
        name: str,
        record: EnvironmentConfig,
        only: Terms,
        ignore: Terms,
        include: Terms,
        model: type[EnvironmentConfig],
    ) -> "Expectation":
        table = table_of(model, [record])
        given = Selection.parse(table, only, ignore, include)
        selection = lock_selection(table, given.only, given.ignore, given.include)
        if given.only or given.include:
            _require_known(
                record, table, Selection((*given.only, *given.include), given.ignore, selection.include)
            )
        expectation = cls.of_record(name, record, selection)
        expectation._require_something_to_check(table)
        return expectation

    @classmethod
    def _from_lock(
        cls, name: str, lock: Lock, only: Terms, ignore: Terms, include: Terms, model: type[EnvironmentConfig]
    ) -> "Expectation":
        table = lock.table(model)
        given, scope = Selection.parse(table, only, ignore, include), lock.scope()
        require_lockable(table, (*given.only, *given.include))
        is_unheard_of = matcher(lock.unheard_of(table))
        for term in (*given.only, *given.include):
            named = named_by(table, term) | scope.beneath(table, term, scope.enforces)
            if not any(
                scope.enforces(path, kind) and not is_unheard_of(path) for path, kind in named.items()
            ):
                raise NshenvError(f"the lock does not enforce {term}; write one with `--include {term}`")
        expectation = cls(name, lock, given)
        expectation._require_something_to_check(table)
        return expectation

    def _require_something_to_check(self, table: FieldTable) -> None:
        # A field may be locked as absent; but a package that the lock does not list is more likely a typo.
        fields = (term for term in self.narrowed.only if not term.startswith("python_packages."))
        if not self._expected(table) and not any(self._enforced(table, term) for term in fields):
            raise NshenvError("nothing to check: no significant field with a value is selected")

    def _expected(self, table: FieldTable) -> dict[str, _Expected]:
        """Return the values that must be there, by dotted path."""
        located = {text: _Expected(*table.locate(text), value) for text, value in self.lock.values.items()}
        return {text: item for text, item in located.items() if self.narrowed.holds(item.path, item.kind)}

    def exemptions(self) -> Selection:
        """Return the selection of all that neither the lock nor the check ignores."""
        return Selection(ignore=(*self.lock.selection.ignore, *self.narrowed.ignore))

    def capture_options(self) -> dict[str, Any]:
        """Return the options with which a capture reads the inputs and builds that are expected."""
        expected = self._expected(self.lock.table(EnvironmentConfig)).values()
        inputs = (item.path[1] for item in expected if item.path[0] == "inputs" and len(item.path) == 3)
        return options_for(
            inputs, any(item.path[-1] == "build" and item.kind is Kind.BUILDS for item in expected)
        )

    def _enforcement_test(self, table: FieldTable) -> Callable[[FieldPath, Kind], bool]:
        """Return a test of whether a path is enforced, be it expected to be present or absent."""
        if self.reference is None:
            is_waived = matcher((*self.lock.not_recorded, *self.lock.unheard_of(table)))
        else:
            is_waived = unknown_test(self.reference, table)
        scope = self.lock.scope()
        return lambda path, kind: (
            scope.enforces(path, kind) and self.narrowed.holds(path, kind) and not is_waived(path)
        )

    def _enforced(self, table: FieldTable, pattern: str) -> dict[FieldPath, Kind]:
        """Return what is enforced at or under a pattern."""
        test = self._enforcement_test(table)
        return self.lock.scope().beneath(table, pattern, test) | self.narrowed.beneath(table, pattern, test)

    def _unverifiable(
        self, record: EnvironmentConfig, table: FieldTable, expected: dict[str, _Expected]
    ) -> Iterator[Change]:
        """Yield a change for each enforced path that the record says nothing about."""
        custom = set(map(dotted, table.custom))
        reasons: dict[str, str | None] = {
            path: "only its own class can read it; pass that as cls in Python"
            for path in lacked_paths(record, table)
            if path in custom
        }
        reasons |= failures(record)
        for unknown in unknown_paths(record, table):
            reason, is_within = reasons.get(unknown) or "not recorded here", matcher((unknown,))
            locked = {text: item for text, item in expected.items() if is_within(item.path)}
            for text, item in locked.items():
                yield Change(text, item.kind, [item.value, None], (1,), reason, not item.kind.is_significant)
            kinds = [] if locked else list(self._enforced(table, unknown).values())
            if kinds:
                yield Change(unknown, kinds[0], [None, None], (1,), reason, not kinds[0].is_significant)

    def violations(self, record: EnvironmentConfig) -> Diff:
        """Return each way in which a record is not as expected, or cannot be shown to be."""
        table = self.lock.table(
            EnvironmentConfig, [record] if self.reference is None else [self.reference, record]
        )
        expected, is_unknown = self._expected(table), unknown_test(record, table)
        found = {dotted(leaf.path): leaf for leaf in known_leaves(record, table)}
        changes = {change.path: change for change in self._unverifiable(record, table, expected)}
        is_cut = VERSION_SUFFIXES in self.lock.not_recorded
        for text, (path, kind, wanted) in expected.items():
            actual = found[text].values[0] if text in found else None
            is_same_release = is_cut and is_package_version(text) and wanted == release_only(actual)
            if spelling(wanted) != spelling(actual) and not is_same_release and not is_unknown(path):
                changes[text] = Change(text, kind, [wanted, actual], is_included=not kind.is_significant)
        is_enforced = self._enforcement_test(table)
        for text, leaf in found.items():
            # nshtrainer's record leaves out a package whose version it cannot parse.
            is_unlistable = is_cut and is_package_version(text) and release_only(leaf.values[0]) is None
            if text not in self.lock.values and is_enforced(leaf.path, leaf.kind) and not is_unlistable:
                changes[text] = Change(
                    text, leaf.kind, [None, *leaf.values], is_included=not leaf.kind.is_significant
                )
        if self.reference is None:
            return Diff(["expected", "found"], in_order(changes.values()))
        scope = self.lock.scope()
        for path, change in implied_changes([self.reference, record], table):
            if scope.enforces(path, change.kind):
                changes[change.path] = change
        gaps = [
            *gaps_in_other_format(self.reference, table, scope),
            *blind_spots(self.reference, table, scope, scope.enforces),
        ]
        return Diff(["expected", "found"], in_order(changes.values()), gaps)

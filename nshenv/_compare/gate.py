"""Holding an environment against a lock or a record."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._model import paths
from .._model.knowledge import VERSION_SUFFIXES, significant_values, unknown_paths, unknown_test
from .._model.markers import Kind
from .._model.selection import Selection, Terms, parse_terms
from .._sections.root import EnvironmentConfig
from .._storage import documents, formats
from .._storage.load import Loader, is_lock
from .._system.errors import NshenvError
from .._system.text import printable
from .changes import Change, Diff, in_order, is_package_version, release_only
from .diff import MAIN_SECTIONS, blind_spots, selected_beneath
from .lock import Lock, lock_selection
from .sources import Source


class MismatchError(NshenvError):
    """The environment is not the one expected. `diff` lists each change."""

    def __init__(self, message: str, diff: Diff | None = None) -> None:
        super().__init__(message)
        self.diff = diff


def _kind_of(path: str) -> Kind:
    # The name of a conda package may hold dots, and a later version may have moved a field.
    return paths.kind_at(EnvironmentConfig, path) or Kind.PACKAGES


def _require_known(record: EnvironmentConfig, asked: Selection) -> None:
    """A check must not pass on what was asked for by name, if the record failed to read it or left it out."""
    for path in blind_spots(record, asked):
        # A whole section counts by its own kind: `hardware` is not needed for `packages`.
        if path not in MAIN_SECTIONS or MAIN_SECTIONS[path] in selected_beneath(path, asked).values():
            raise NshenvError(
                f"the record does not hold {printable(path)}, so that cannot be checked; "
                f"leave it out with --ignore {printable(path)}"
            )


@dataclass(frozen=True)
class Gate:
    """What is expected: a lock, or a record read as one."""

    name: str
    lock: Lock
    narrowed: Selection = Selection()
    """A further choice among what the lock enforces."""
    reference: EnvironmentConfig | None = None

    @classmethod
    def of_record(cls, name: str, record: EnvironmentConfig, selection: Selection) -> "Gate":
        lock = Lock(selection, significant_values(record, selection), unknown_paths(record))
        return cls(name, lock, reference=record)

    @classmethod
    def open(cls, source: Source, only: Terms = (), ignore: Terms = (), include: Terms = ()) -> "Gate":
        selection = lock_selection(only, ignore, include)
        narrowed = Selection.parse(EnvironmentConfig, only, ignore)
        asked = (*parse_terms(EnvironmentConfig, include), *narrowed.only)

        def of_record(name: str, record: EnvironmentConfig) -> Gate:
            if asked:
                _require_known(record, Selection(asked, narrowed.ignore))
            return cls.of_record(name, record, selection)._if_it_can_fail()

        if isinstance(source, EnvironmentConfig):
            return of_record("the record", formats.upgraded(source))
        name = printable(str(source))
        with documents.naming(source):
            if not is_lock(document := documents.read(source)):
                return of_record(name, Loader().from_document(document, name, EnvironmentConfig))
            lock = Lock.from_document(document)
            for term in asked:
                if not lock.enforces(term):
                    raise NshenvError(f"the lock does not enforce {term}; write one with `--include {term}`")
            return cls(name, lock, narrowed)._if_it_can_fail()

    def _if_it_can_fail(self) -> "Gate":
        # A field may be locked as absent; but a package that the lock does not list is more likely a typo.
        fields = (term for term in self.narrowed.only if not term.startswith("python_packages."))
        if not self.expected() and not any(map(self._enforced, fields)):
            raise NshenvError("nothing to check: no significant field with a value is selected")
        return self

    def expected(self) -> dict[str, Any]:
        return {
            path: value
            for path, value in self.lock.values.items()
            if self.narrowed.holds(path, _kind_of(path))
        }

    def _is_waived(self) -> Callable[[str], bool]:
        return (
            paths.matcher(self.lock.not_recorded) if self.reference is None else unknown_test(self.reference)
        )

    def _enforced(self, path: str) -> dict[str, Kind]:
        """What is enforced at or under a path, whether it is expected to be present or absent."""
        selections, is_waived = (self.lock.selection, self.narrowed), self._is_waived()
        return {
            inner: kind
            for selection in selections
            for inner, kind in selected_beneath(path, selection).items()
            if all(each.holds(inner, kind) for each in selections) and not is_waived(inner)
        }

    def _unverifiable(self, record: EnvironmentConfig, expected: dict[str, Any]) -> Iterator[Change]:
        reasons = {problem.field: problem.message for problem in record.problems or ()}
        for unknown in unknown_paths(record):
            reason = reasons.get(unknown) or "not recorded here"
            is_within = paths.matcher((unknown,))
            if locked := [path for path in expected if is_within(path)]:
                yield from (
                    Change(path, _kind_of(path), [expected[path], None], (1,), reason) for path in locked
                )
            elif enforced := self._enforced(unknown):
                yield Change(unknown, next(iter(enforced.values())), [None, None], (1,), reason)

    def violations(self, record: EnvironmentConfig) -> Diff:
        expected, found = self.expected(), significant_values(record, self.lock.selection)
        is_unknown, is_waived = unknown_test(record), self._is_waived()
        is_cut = VERSION_SUFFIXES in self.lock.not_recorded
        changes = {change.path: change for change in self._unverifiable(record, expected)}
        for path in expected.keys() | found.keys():
            wanted, actual = expected.get(path), found.get(path)
            if wanted == actual or (is_cut and is_package_version(path) and wanted == release_only(actual)):
                continue
            if self.narrowed.holds(path, kind := _kind_of(path)) and not (
                is_unknown(path) or is_waived(path)
            ):
                changes[path] = Change(path, kind, [wanted, actual])
        gaps = [] if self.reference is None else blind_spots(self.reference, self.lock.selection)
        return Diff(["expected", "found"], in_order(changes.values()), gaps)

    def enforce(self, record: EnvironmentConfig) -> None:
        if violations := self.violations(record):
            raise MismatchError(f"the environment does not match {self.name}. {violations}", violations)


def check(
    path: Source,
    record: EnvironmentConfig | None = None,
    *,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
) -> None:
    """Hold this environment, or `record`, against a lock or a record.

    Raises `NshenvError` if it does not match, with every violation in the message and in `error.diff`;
    also if a locked field cannot be read, or the lock itself cannot.
    """
    gate = Gate.open(path, only, ignore, include)
    gate.enforce(EnvironmentConfig.from_current_environment() if record is None else formats.upgraded(record))

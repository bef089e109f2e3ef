"""Checking an environment against a lock or a record. What could not be checked has not passed."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .._model import capture
from .._model.capture import Capture, shared
from .._model.document import Document
from .._model.fields import FieldTable, union_of
from .._model.markers import Kind, Main
from .._model.paths import dotted, matcher
from .._probes.inputs import RecordedInputs
from .._probes.metadata import installed
from .._probes.packages import edited_files
from .._sections.table import FIELDS
from .._storage import documents, formats
from .._storage.facts import Cause, Facts, Unknown
from .._storage.finding import file_of
from .._storage.run import Opener, RecordClass, Run, Source, is_record, require_record_class
from .._storage.search import is_lock
from .._system.errors import NshenvError, Progress
from .._system.text import listing, printable
from .._system.time_limit import deadline_in
from .change import Change, in_order
from .compare import compare
from .lock import NEVER_LOCKED, Lock, lock_rule
from .report import Diff
from .rule import UNUSED, Rule, Terms, empty_kinds, named_by, require_lockable

if TYPE_CHECKING:
    from .._sections.root import EnvironmentConfig

_LABELS = ["expected", "found"]
_MOST_VALUES_NAMED = 5
_TIME_FOR_ALL_FILES = 3600


class MismatchError(NshenvError):
    """The environment is not the one expected, or cannot be shown to be.

    Example:
        try:
            nshenv.check("env.lock")
        except nshenv.MismatchError as error:
            print(error.diff)
    """

    diff: Diff
    """Each way in which it differs."""

    def __init__(self, message: str, diff: Diff | None = None) -> None:
        super().__init__(message)
        # `diff` may be left out because unpickling passes the message alone, and sets the rest afterwards.
        self.diff = Diff(_LABELS, []) if diff is None else diff


def class_to_capture_with(*sources: object) -> RecordClass:
    """Return the class of the first record among some sources, if this environment is to be captured with that."""
    for source in filter(is_record, sources):
        from .._sections.boundary import class_that_captures  # The record has imported pydantic.

        cls: RecordClass = class_that_captures(source)
        return cls
    return None


def table_of_class(cls: RecordClass) -> FieldTable:
    """Return the fields that a user's options may name, given their subclass."""
    if cls is None:
        return FIELDS
    from .._sections.subclass import custom_templates_of  # This needs pydantic, which the class has imported.

    return FIELDS.extended(custom_templates_of(cls))


def options_to_match(facts: Facts, rule: Rule = Rule()) -> dict[str, Any]:
    """Return the options with which a capture reads a record's inputs again, and the builds if it has them."""
    recorded = facts.values_under("inputs")
    inputs = {path[1]: recorded[path] for path in recorded if rule.selects(path, Kind.INPUTS)}
    options: dict[str, Any] = {"inputs": RecordedInputs(inputs)} if inputs else {}
    counted = rule.counted_beneath(facts.table, "python_packages")
    if any(kind is Kind.BUILDS and facts.knows(*path) for path, kind in counted.items()):
        options["builds"] = True
    return options


@dataclass(frozen=True)
class Expectation:
    """What is expected of an environment: a lock, or a record read as one."""

    name: str
    expected: Lock | Document
    rule: Rule

    @classmethod
    def open(
        cls,
        source: Source,
        only: Terms = (),
        ignore: Terms = (),
        include: Terms = (),
        model: RecordClass = None,
    ) -> "Expectation":
        """Read a lock or a record, or raise if it cannot enforce what the options ask for.

        The options may name the fields of `model`, and those that the file declares.
        """
        if is_record(source):
            return cls._of("the record", Run.of(source).document, model, (only, ignore, include))
        file = file_of(source)
        with documents.naming(file):
            data = formats.read(file)
            name = printable(file)
            expected = Lock.from_data(data) if is_lock(data) else Opener(model).from_data(data, name).document
            return cls._of(name, expected, model, (only, ignore, include))

    @classmethod
    def _of(
        cls, name: str, expected: Lock | Document, model: RecordClass, terms: Sequence[Terms]
    ) -> "Expectation":
        table = table_of_class(model)
        facts = expected.facts(table) if isinstance(expected, Lock) else Facts(expected)
        table = union_of([table, facts.table])
        given = Rule.parse(table, *terms)
        asked = (*given.only, *given.include)
        if isinstance(expected, Lock):
            require_lockable(table, asked)
            rule = Rule(asked if given.only else (), given.ignore, within=expected.rule)
            _require_locked(facts, table, expected.rule, asked)
        else:
            rule = lock_rule(table, given.only, given.ignore, given.include)
            _require_recorded(facts, table, Rule(asked, given.ignore).ignoring(*NEVER_LOCKED))
        enforced = rule.ignoring(*NEVER_LOCKED)
        has_values = any(enforced.counts(path, field.kind) for path, field, _ in facts.known())
        # A field may be locked as absent; but a package that the lock does not list is more likely a typo.
        names_field = any(not term.startswith("python_packages.") for term in given.only)
        if not has_values and not (isinstance(expected, Lock) and names_field):
            raise NshenvError("nothing to check: no significant field with a value is selected")
        return cls(name, expected, rule)

    def _facts(self, other: FieldTable = FIELDS) -> Facts:
        return self.expected.facts(other) if isinstance(self.expected, Lock) else Facts(self.expected)

    def capture_options(self) -> dict[str, Any]:
        """Return the options with which a capture reads the inputs and builds that are expected."""
        return options_to_match(self._facts(), self.rule)

    def kinds(self) -> list[str]:
        """Return the kinds in which something is expected."""
        rule = self.rule.ignoring(*NEVER_LOCKED)
        expected = self._facts().known()
        return sorted({field.kind.value for path, field, _ in expected if rule.counts(path, field.kind)})

    def violations(self, found: Facts) -> Diff:
        """Return each way in which a record is not as expected, or cannot be shown to be."""
        expected = self._facts(found.table)
        rule = replace(self.rule.ignoring(*NEVER_LOCKED), include=(UNUSED,))
        result = compare([expected, found], rule, _LABELS)
        unverifiable = {change.path: change for change in _unverifiable(expected, found, rule)}
        changes = {change.path: change for change in result.changes} | unverifiable
        # What a lock leaves out was said when it was written, and what the other record lacks is among the changes.
        is_record = not isinstance(self.expected, Lock)
        not_compared = [gap for gap in result.not_compared if is_record and gap.endswith("(expected)")]
        # A failure where nothing is expected costs the check nothing.
        obstacles = tuple((index, gap) for index, gap in result._obstacles if index == 0)
        return replace(
            result, changes=in_order(changes.values()), not_compared=not_compared, _obstacles=obstacles
        )

    def with_edited_files(self, violations: Diff, python: str | None, on_progress: Progress) -> Diff:
        """Return the violations, and one more for each package whose files are not what its RECORD says."""
        rule = Rule(ignore=(*self.rule.ignore, *(self.rule.within.ignore if self.rule.within else ())))

        def check_files(name: str) -> list[str] | None:
            on_progress(f"Checking the files of {name}")
            return edited_files(name)

        with capture.begin(Capture(deadline_in(_TIME_FOR_ALL_FILES), python=python)) as state:
            packages = state.read("", lambda: sorted(shared(installed).copies)) or []
            names = [
                name for name in packages if rule.selects(("python_packages", name, "files"), Kind.BUILDS)
            ]
            edited = state.read_each({name: functools.partial(check_files, name) for name in names})
        failed = {problem["field"] or "*": problem["message"] for problem in state.problems}
        changes = list(violations.changes)
        not_compared = list(violations.not_compared)
        for name in edited | failed:
            path = f"python_packages.{name}.files"
            if edited.get(name) or name in failed:
                values = ["as installed", edited.get(name)]
                changes.append(Change(path, Kind.BUILDS, values, reason=failed.get(name)))
            elif edited[name] is None:
                not_compared.append(f"{path} (no RECORD)")
        return replace(violations, changes=in_order(changes), not_compared=not_compared)

    def enforce(self, found: Facts, *, files: bool = False) -> None:
        """Raise `MismatchError` unless a record is as expected and, with `files`, no installed file was edited."""
        violations = self.violations(found)
        if files:
            violations = self.with_edited_files(violations, None, lambda _: None)
        if violations:
            raise MismatchError(f"the environment does not match {self.name}. {violations}", violations)
        if violations.not_compared:
            gaps = listing(violations.not_compared)
            logging.getLogger("nshenv").warning("Unknown to %s, so not checked: %s", self.name, gaps)


def _require_locked(facts: Facts, table: FieldTable, enforced: Rule, asked: tuple[str, ...]) -> None:
    """Raise if a lock does not enforce what was asked for by name, since a check must not pass on that."""
    for term in asked:
        named = named_by(table, term) | enforced.counted_beneath(table, term)
        counted = [path for path, kind in named.items() if enforced.counts(path, kind)]
        if not any(path[0] != "run" and facts.knows(*path) for path in counted):
            raise NshenvError(f"the lock does not enforce {term}; write one with `--include {term}`")


def _require_recorded(facts: Facts, table: FieldTable, asked: Rule) -> None:
    """Raise if a record does not hold what was asked for by name, since a check must not pass on that."""
    for term in empty_kinds([facts], asked.only):
        raise NshenvError(f"the record has nothing of the kind {term}, so that cannot be checked")
    for term in asked.only:
        rule = replace(asked, only=(term,))
        named = {path: kind for path, kind in named_by(table, term).items() if rule.counts(path, kind)}
        gaps = [gap for gap in map(facts.at, named) if isinstance(gap, Unknown)]
        has_value = any(rule.counts(path, field.kind) for path, field, _ in facts.known())
        for gap in gaps:
            # Most records lack some of a kind, such as the class of a model, and that is no reason to refuse.
            field = table.top.get(gap.name) or table.field_at(tuple(gap.name.split(".")))
            is_main = field is not None and Main in field.markers and term in (field.kind, gap.name)
            if is_main or gap.cause is Cause.FAILED or not has_value:
                name = printable(gap.name)
                raise NshenvError(
                    f"the record does not hold {name}, so that cannot be checked; leave it out with --ignore {name}"
                )


def _unverifiable(expected: Facts, found: Facts, rule: Rule) -> Iterator[Change]:
    """Yield a change for what is enforced and that the record says nothing about."""
    table = union_of([expected.table, found.table])
    locked: dict[Unknown, list[Change]] = {}
    for path, field, value in expected.known():
        gap = found.at(path)
        if isinstance(gap, Unknown) and rule.counts(path, field.kind):
            change = Change(dotted(path), field.kind, [value, None], (1,), gap.reason)
            locked.setdefault(gap, []).append(change)
    for gap, changes in locked.items():
        if len(changes) <= _MOST_VALUES_NAMED:
            yield from changes
        else:
            yield replace(changes[0], path=gap.name, values=[f"{len(changes)} values", None])
    # Where a value is expected to be absent, that must be known too.
    of_other_class = [found.at(path) for path in expected.table.custom if path not in found.table.templates]
    named = [tuple(change.path.split(".")) for changes in locked.values() for change in changes]
    for pattern, gap in (*found.gaps.items(), *((gap.name, gap) for gap in of_other_class)):
        if gap in locked or gap.cause is Cause.TOO_EARLY or any(map(matcher((pattern,)), named)):
            continue
        kinds = [kind for path, kind in rule.counted_beneath(table, pattern).items() if expected.knows(*path)]
        if kinds:
            yield Change(pattern, kinds[0], [None, None], (1,), gap.reason)


def check(
    path: Source,
    record: "EnvironmentConfig | None" = None,
    *,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    cls: RecordClass = None,
    files: bool = False,
) -> None:
    """Check this environment, or `record`, against a lock or a record.

    Raises `MismatchError` if it does not match or a locked field cannot be read, with every violation in the
    message and in `error.diff`. Raises a plain `NshenvError` if the lock itself cannot be used.

    Args:
        cls: The subclass that captures this environment; by default, that of a record which was given.
        files: Also check each installed file against its package's RECORD.

    Example:
        nshenv.check("env.lock", ignore="accelerator")
    """
    require_record_class(cls)
    cls = cls or class_to_capture_with(record, path)
    expectation = Expectation.open(path, only, ignore, include, cls)
    found = Run.here(cls, **expectation.capture_options()) if record is None else Run.of(record)
    expectation.enforce(found.facts, files=files)

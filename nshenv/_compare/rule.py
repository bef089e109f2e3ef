"""The Rule: which fields are shown, and which of them count. `--only`, `--ignore` and `--include` shape it."""

import difflib
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from .._model.fields import FieldTable
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted, has_wildcard, matcher
from .._storage.facts import Facts
from .._system.errors import NshenvError
from .._system.text import as_list

Terms = str | Iterable[str]
"""Kinds and dotted path patterns."""

UNUSED = "unused"
"""The term for the packages and commits that no watched run of a diff used."""

_KINDS = tuple(kind.value for kind in Kind)
_RECORDED_ON_REQUEST = (Kind.PARAMS, Kind.INPUTS, Kind.BUILDS, Kind.RESULTS)

_log = logging.getLogger("nshenv")


def _is_named(terms: tuple[str, ...], path: FieldPath, kind: Kind) -> bool:
    return kind.value in terms or bool(matcher(terms)(path))


def named_by(table: FieldTable, term: str) -> dict[FieldPath, Kind]:
    """Return the templates that a kind or a pattern names."""
    # A `*` may also span several steps.
    spanned = {
        path: field.kind for path, field in table.templates.items() if _is_named((term,), path, field.kind)
    }
    return spanned | table.beneath(term)


def _hint_for(table: FieldTable, term: str) -> str:
    """Return what the writer of a term that names nothing may have meant."""
    package, _, rest = term.removeprefix("python_packages.").partition(".")
    if term.startswith("python_packages."):
        package_fields = [dotted(path[2:]) for path in table.beneath("python_packages")]
        if not difflib.get_close_matches(rest, package_fields, cutoff=0.75):
            return f"did you mean python_packages.{canonicalize_name(f'{package}.{rest}')}?"
    known = [*_KINDS, *(path[0] for path in table.templates), *map(dotted, table.templates)]
    guesses = difflib.get_close_matches(term, known, n=1, cutoff=0.75)
    return f"did you mean {guesses[0]}?" if guesses else "a package's path is python_packages.<name>"


def split_terms(terms: Terms) -> list[str]:
    """Return each term. Commas separate them too."""
    return [part.strip() for item in as_list(terms) for part in item.split(",")]


def _parse_terms(table: FieldTable, terms: Terms, more: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return kinds and path patterns, checked and in one spelling."""
    parsed = set()
    for term in split_terms(terms):
        package = re.fullmatch(r"python_packages\.([^.]+)(.*)", term)
        if package:
            term = f"python_packages.{canonicalize_name(package[1])}{package[2]}"
        if term not in (*_KINDS, *more) and not named_by(table, term):
            raise NshenvError(
                f"{term!r} is neither a kind ({', '.join(_KINDS)}) nor a field's path; {_hint_for(table, term)}"
            )
        parsed.add(term)
        # A parameter's dots are nesting, and an input's slashes too.
        for prefix, separator in (("params.", "."), ("inputs.", "/")):
            if term.startswith(prefix) and not term.endswith("*"):
                parsed.add(f"{term.rstrip(separator)}{separator}*")
    return tuple(sorted(parsed))


def require_lockable(table: FieldTable, terms: Iterable[str]) -> None:
    """Refuse a term that names context or results alone, whose lock or fingerprint would suit every environment."""
    for term in terms:
        kinds = set(named_by(table, term).values())
        if kinds and not any(kind.is_significant for kind in kinds):
            raise NshenvError(
                f"{term} holds no significant field, and only those are locked or fingerprinted"
            )
        if kinds == {Kind.RESULTS} or term == UNUSED:
            raise NshenvError(f"{term} is known only after a run, so only a diff can ask for it")


@dataclass(frozen=True)
class Rule:
    """Selects what `only` names (everything, if it is empty) and what `include` does, less what `ignore` names.

    Of that, every kind counts but context and volatile, which count only if `include` names them.
    """

    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    within: "Rule | None" = None
    """A rule that this one only narrows, such as a lock's."""

    @classmethod
    def parse(cls, table: FieldTable, only: Terms = (), ignore: Terms = (), include: Terms = ()) -> "Rule":
        """Return the rule that a user's options describe, or raise if one names nothing."""
        return cls(
            _parse_terms(table, only),
            _parse_terms(table, ignore, (UNUSED,)),
            _parse_terms(table, include, (UNUSED,)),
        )

    def ignoring(self, *terms: str) -> "Rule":
        """Return this rule without some more kinds and paths."""
        return Rule(self.only, (*self.ignore, *terms), self.include, self.within)

    def includes(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether `include` names a field."""
        return _is_named(self.include, path, kind)

    def selects(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether a difference in a field is shown."""
        if _is_named(self.ignore, path, kind) or (self.within and not self.within.selects(path, kind)):
            return False
        return not self.only or _is_named(self.only, path, kind) or self.includes(path, kind)

    def counts(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether a difference in a field makes the verdict "different"."""
        return (kind.is_significant or self.includes(path, kind)) and self.selects(path, kind)

    def counted_beneath(self, table: FieldTable, pattern: str) -> dict[FieldPath, Kind]:
        """Return the paths at or under a pattern that count, with the keys that the rule gives by name."""
        candidates = table.beneath(pattern)
        is_within = matcher((pattern,))
        for term in (*self.only, *self.include, *(self.within.only if self.within else ())):
            if is_within(tuple(term.split("."))):
                candidates |= table.beneath(term)
        return {path: kind for path, kind in candidates.items() if self.counts(path, kind)}


def empty_kinds(records: Sequence[Facts], terms: Iterable[str]) -> list[str]:
    """Return the kinds among `terms` that are recorded only on request, and of which no record has a value."""
    asked = [term for term in terms if term in _RECORDED_ON_REQUEST]
    held = {field.kind for facts in records for _, field, _ in facts.known()} if asked else set()
    return [term for term in asked if term not in held]


def warn_of_empty_terms(records: Sequence[Facts], rule: Rule, effect: str) -> None:
    """Warn of a kind or a package that was asked for and that no record has. It may be a typo, or was forgotten."""
    for term in empty_kinds(records, (*rule.only, *rule.include)):
        _log.warning("The record has nothing of the kind %s, %s", term, effect)
    for term in rule.only:
        of_python = re.match(r"(python_packages)\.([^.]+)", term)
        package = of_python or re.fullmatch(r"(conda\.packages)\.(.+?)(\.version|\.build)?", term)
        if package is None or has_wildcard(package[2]):
            continue
        if not any(package[2] in facts.keys(*package[1].split(".")) for facts in records):
            _log.warning("No package is named %s, %s", package[2], effect)

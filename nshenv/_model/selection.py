"""Choosing fields by kind or by path, as `--only`, `--ignore` and `--include` do."""

import difflib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from packaging.utils import canonicalize_name

from .._system.errors import NshenvError
from .._system.text import as_list
from .fields import FieldTable
from .markers import NEVER_LOCKED, OPT_IN, Kind
from .paths import FieldPath, dotted, matcher

Terms = str | Iterable[str]
"""Kinds and dotted path patterns."""
FieldTest = Callable[[FieldPath, Kind], bool]

UNUSED = "unused"
"""The term for the packages and commits that no watched run of a diff used."""

_KINDS = tuple(kind.value for kind in Kind)


def _is_named(terms: tuple[str, ...], path: FieldPath, kind: Kind) -> bool:
    return kind.value in terms or matcher(terms)(path)


def named_by(table: FieldTable, term: str) -> dict[FieldPath, Kind]:
    """Return the templates that a kind or a pattern names."""
    # A `*` may also span several steps.
    spanned = {
        path: leaf.kind for path, leaf in table.templates.items() if _is_named((term,), path, leaf.kind)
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


def parse_terms(table: FieldTable, terms: Terms, more: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return kinds and path patterns, checked and in one spelling. Commas separate them too."""
    parsed = set()
    for term in (part.strip() for item in as_list(terms) for part in item.split(",")):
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
    """Refuse a term that names context alone, whose lock or fingerprint would suit every environment."""
    for term in terms:
        kinds = named_by(table, term).values()
        if kinds and all(kind in NEVER_LOCKED for kind in kinds):
            raise NshenvError(
                f"{term} holds no significant field, and only those are locked or fingerprinted"
            )


@dataclass(frozen=True)
class Selection:
    """What `only` names (everything, if it is empty) and what `include` does, less what `ignore` names."""

    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    """What the user asked to count, although it would not by default."""

    @classmethod
    def parse(
        cls, table: FieldTable, only: Terms = (), ignore: Terms = (), include: Terms = ()
    ) -> "Selection":
        """Return the selection that a user's options describe, or raise if one names nothing."""
        return cls(
            parse_terms(table, only), parse_terms(table, ignore, (UNUSED,)), parse_terms(table, include)
        )

    def includes(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether `include` names a field."""
        return _is_named(self.include, path, kind)

    def holds(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether a field is selected."""
        is_wanted = not self.only or _is_named(self.only, path, kind) or self.includes(path, kind)
        return is_wanted and not _is_named(self.ignore, path, kind)

    def counts(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether a difference in a field makes a diff true."""
        return (kind.is_significant or self.includes(path, kind)) and self.holds(path, kind)

    def enforces(self, path: FieldPath, kind: Kind) -> bool:
        """Return whether a difference in a field fails a lock or stops a job."""
        if path[0] == "run":
            return False  # A check comes before the run, when nothing of it is known.
        is_allowed = self.includes(path, kind) if kind in OPT_IN else kind not in NEVER_LOCKED
        return is_allowed and self.holds(path, kind)

    def beneath(self, table: FieldTable, pattern: str, test: FieldTest) -> dict[FieldPath, Kind]:
        """Return the paths at or under a pattern that pass `test`, with the keys that are selected by name."""
        candidates, is_within = table.beneath(pattern), matcher((pattern,))
        for term in (*self.only, *self.include):
            if is_within(tuple(term.split("."))):
                candidates |= table.beneath(term)
        return {path: kind for path, kind in candidates.items() if test(path, kind)}

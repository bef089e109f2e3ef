"""Choosing fields by kind or by path, as `--only` and `--ignore` do."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from packaging.utils import canonicalize_name
from pydantic import BaseModel

from .._system.errors import NshenvError
from .._system.text import as_list
from .markers import Kind
from .paths import beneath, matcher, templates

Terms = str | Iterable[str]
_KINDS = tuple(kind.value for kind in Kind)


def _names_a_field(model: type[BaseModel], term: str) -> bool:
    # A `*` may span dots, and the key of a conda package or a submodule may hold one.
    return bool(
        beneath(model, term)
        or any(map(matcher((term,)), templates(model)))
        or re.match(r"(conda\.packages|git\.submodules)\..", term)
    )


def _package_fields(model: type[BaseModel]) -> list[str]:
    return [path.removeprefix("python_packages.*.") for path in beneath(model, "python_packages")]


def parse_terms(model: type[BaseModel], terms: Terms) -> tuple[str, ...]:
    """Kinds and path patterns, checked and in one spelling. Commas separate them too."""
    parsed = set()
    for term in (part.strip() for item in as_list(terms) for part in item.split(",")):
        if package := re.fullmatch(r"python_packages\.([^.]+)(.*)", term):
            term = f"python_packages.{canonicalize_name(package[1])}{package[2]}"
        if term not in _KINDS and not _names_a_field(model, term):
            known = [*_KINDS, *model.model_fields, *templates(model)]
            guess = difflib.get_close_matches(term, known, n=1, cutoff=0.75)
            hint = f"did you mean {guess[0]}?" if guess else "a package's path is python_packages.<name>"
            if package and not difflib.get_close_matches(package[2][1:], _package_fields(model), cutoff=0.75):
                hint = f"did you mean python_packages.{canonicalize_name(package[1] + package[2])}?"
            raise NshenvError(f"{term!r} is neither a kind ({', '.join(_KINDS)}) nor a field's path; {hint}")
        parsed.add(str(term))
    return tuple(sorted(parsed))


def require_significant(model: type[BaseModel], terms: Iterable[str]) -> None:
    """A lock or a fingerprint of context alone would be the same for every environment."""
    for term in terms:
        kinds = [Kind(term)] if term in _KINDS else beneath(model, term).values()
        if kinds and not any(kind.is_significant for kind in kinds):
            raise NshenvError(
                f"{term} holds no significant field, and only those are locked or fingerprinted"
            )


@dataclass(frozen=True)
class Selection:
    """What `only` names (everything, if it is empty), less what `ignore` names."""

    only: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()

    @classmethod
    def parse(cls, model: type[BaseModel], only: Terms = (), ignore: Terms = ()) -> "Selection":
        return cls(parse_terms(model, only), parse_terms(model, ignore))

    def holds(self, path: str, kind: Kind) -> bool:
        def named_in(terms: tuple[str, ...]) -> bool:
            return kind.value in terms or matcher(terms)(path)

        return (not self.only or named_in(self.only)) and not named_in(self.ignore)

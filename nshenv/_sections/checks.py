"""The tests by which `nshenv validate` finds values that cannot be true."""

import re
from collections.abc import Mapping
from typing import Any

from .._model.markers import Kind, Plausible


def _form(pattern: str, description: str) -> Plausible:
    def test(value: str, section: Mapping[str, Any]) -> str | None:
        return None if re.fullmatch(pattern, value, re.DOTALL) else f"it is not {description}"

    return Plausible(test)


def _negative(value: int, section: Mapping[str, Any]) -> str | None:
    return "it is negative" if value < 0 else None


def rank_among(size_field: str) -> Plausible:
    """Return the marker of a rank, which is below the number in another field of its section."""

    def test(rank: int, section: Mapping[str, Any]) -> str | None:
        size = section.get(size_field)
        if size is not None and rank >= size:
            return f"it is {rank}, but {size_field} is only {size}"
        return _negative(rank, section)

    return Plausible(test)


def counts(list_field: str) -> Plausible:
    """Return the marker of a number that is the length of a list in its section."""

    def test(count: int, section: Mapping[str, Any]) -> str | None:
        items = section.get(list_field)
        if items is None or count == len(items):
            return None
        return f"it is {count}, but {list_field} lists {len(items)}"

    return Plausible(test)


NOT_NEGATIVE = Plausible(_negative)
COMMIT = _form(r"[0-9a-f]{40}|[0-9a-f]{64}", "a commit's full id")
SHA256 = _form(r"[0-9a-f]{64}", "a SHA-256 digest")
PYTHON_VERSION = _form(r"\s*[0-9]+\.[0-9]+.*", "a version number")
KIND = _form("|".join(Kind), "a kind that this nshenv knows")

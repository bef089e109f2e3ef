"""A user's values beside the JSON that pydantic made of them."""

import json
import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

_MISSING = object()


def spelling(value: Any) -> str:
    """Return a JSON value as text that is equal only for equal values, so that 1, 1.0 and true differ."""
    return json.dumps(value, sort_keys=True)


def _pairs(value: Any, dumped: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a value and each part of it with its JSON, as far as the two have the same outline."""
    yield value, dumped
    if isinstance(value, BaseModel) and isinstance(dumped, dict):
        for name, field in type(value).model_fields.items():
            if not field.exclude:
                yield from _pairs(
                    getattr(value, name), dumped.get(name, dumped.get(field.serialization_alias, _MISSING))
                )
    elif isinstance(value, dict) and isinstance(dumped, dict) and len(value) == len(dumped):
        for pair in zip(value.values(), dumped.values(), strict=True):
            yield from _pairs(*pair)
    elif isinstance(value, list | tuple) and isinstance(dumped, list) and len(value) == len(dumped):
        for pair in zip(value, dumped, strict=True):
            yield from _pairs(*pair)


def sort_sets(value: Any, dumped: Any) -> None:
    """Sort each list in the JSON that was a set, whose order differs from one process to the next."""
    for part, as_json in _pairs(value, dumped):
        if isinstance(part, set | frozenset) and isinstance(as_json, list):
            as_json.sort(key=spelling)


def loss_in(value: Any, dumped: Any) -> str | None:
    """Return what of a value its JSON does not hold, or None if it holds all."""
    for part, as_json in _pairs(value, dumped):
        if as_json is _MISSING:
            return "only the fields of the declared class are saved, and it holds a subclass with more"
        if isinstance(part, float) and not math.isfinite(part) and not isinstance(as_json, str):
            return f"it holds {part}, which JSON cannot; store that as text"
        if isinstance(part, Secret | SecretStr | SecretBytes):
            return "it holds a secret, which is saved as a mask"
    return None

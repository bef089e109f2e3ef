"""The readers of a record's fields. What each field means is said beside it, in `_sections`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._model.capture import shared

_Source = TypeVar("_Source", bound=Callable[..., Any])


def once(source: _Source) -> _Source:
    """Make a source that feeds several fields run once per capture, for the same arguments."""
    return cast(_Source, functools.wraps(source)(lambda *arguments: shared(source, *arguments)))

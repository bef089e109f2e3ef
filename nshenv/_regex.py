"""Regular expressions that are compiled on first use. Compiling them all would be a fifth of a command's start."""

import re
from typing import Any, AnyStr, cast


class _Uncompiled:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(self.pattern, self._flags), name)
        setattr(self, name, value)
        return value


def regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """As `re.compile`, for a module's constants."""
    return cast("re.Pattern[AnyStr]", _Uncompiled(pattern, flags))

"""The values of this process's own secret variables, which are masked wherever they turn up."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from .names import holds_secret, is_secret_name

MASK = "***"

_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
# Masking `postgres` or `1` wherever it appears would damage paths and arguments, and hide nothing.
_TOO_COMMON = re.compile(r".{0,5}|[A-Za-z][a-z]{0,11}|[0-9.]{0,7}|[/~](\.?[a-z0-9_.-]+/?)+")


def own_secrets() -> list[str]:
    """Return the credentials in this process's variables."""
    return secrets_in([dict(os.environ)])


def secrets_in(environments: Iterable[Mapping[str, str]]) -> list[str]:
    """Return the credentials in some processes' variables, also as a URL spells them, the longest first."""
    found = set()
    for name, value in (item for variables in environments for item in variables.items()):
        if is_secret_name(name) and holds_secret(name, value.strip()):
            found.add(value.strip())
        elif "@" in value:
            found.update(_URL_PASSWORD.findall(value))
    distinctive = {value for value in found if not _TOO_COMMON.fullmatch(value)}
    escaped = {quote(value, safe="", errors="surrogateescape") for value in distinctive}
    return sorted(distinctive | escaped, key=len, reverse=True)


def mask_within(value: Any, secrets: Sequence[str]) -> Any:
    """Return a string, a path, or lists and dicts of them, with each of `secrets` masked."""
    if not secrets:
        return value
    if isinstance(value, str):
        for secret in secrets:
            if secret in value:
                value = value.replace(secret, MASK)
    elif isinstance(value, PurePath) and any(secret in str(value) for secret in secrets):
        return type(value)(mask_within(str(value), secrets))
    elif isinstance(value, list):
        return [mask_within(item, secrets) for item in value]
    elif isinstance(value, dict):
        return {mask_within(key, secrets): mask_within(item, secrets) for key, item in value.items()}
    return value

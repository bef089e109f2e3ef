"""Paths into a record: tuples inside nshenv, and dotted text in files, messages and options.

A key may hold dots, as `ruamel.yaml` does, and is one step all the same.
"""

import functools
import itertools
import re
from collections.abc import Callable
from fnmatch import translate

FieldPath = tuple[str, ...]

ANY_KEY = "*"
"""In a template, the step that stands for any key of a dict or index of a list."""


def dotted(path: FieldPath) -> str:
    """Return a path as text."""
    return ".".join(path)


def has_wildcard(pattern: str) -> bool:
    """Return whether a shell-style pattern can match other text than itself."""
    return any(character in pattern for character in "*?[")


def starts_like(path: FieldPath, template: FieldPath) -> bool:
    """Return whether a path and a template agree for as many steps as both have."""
    return all(wanted in (step, ANY_KEY) for step, wanted in zip(path, template, strict=False))


@functools.lru_cache(maxsize=256)
def matcher(patterns: tuple[str, ...]) -> Callable[[FieldPath], str | None]:
    """Return a function that finds which of these dotted, shell-style patterns a path is at or under.

    A pattern must end where a step does, so `packages.ruamel.yaml` does not cover `ruamel.yaml.clib`.
    """
    exact = set(patterns)
    wild = {pattern: re.compile(translate(pattern)) for pattern in patterns if has_wildcard(pattern)}

    # The records of a sweep share their patterns, and are asked about the same paths.
    @functools.lru_cache(maxsize=4096)
    def first_match(path: FieldPath) -> str | None:
        for prefix in itertools.accumulate(path, lambda above, step: f"{above}.{step}"):
            if prefix in exact:
                return prefix
            for pattern, expression in wild.items():
                if expression.match(prefix):
                    return pattern
        return None

    return first_match

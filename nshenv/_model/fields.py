"""The table of every path that can hold a value, for nshenv's own fields and for a user's."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel

from .annotations import hidden_fields, holding_of, markers_of, our_base
from .markers import NEVER_LOCKED, ComparedAs, KeyKinds, Kind, Since
from .paths import ANY_KEY, FieldPath
from .section import Section

_FIRST_FORMAT_WITH_CUSTOM_FIELDS = 2
# The keys of these are normalised names or numbers, and never hold a dot.
_WITH_PLAIN_KEYS = (("python_packages",), ("hardware", "gpus"), ("problems",))


@dataclass(frozen=True)
class Field:
    """What comparisons need to know of a field."""

    kind: Kind
    since: int = _FIRST_FORMAT_WITH_CUSTOM_FIELDS
    """The first format in which it was compared."""
    inner: Mapping[str, "Field"] | None = None
    """The fields of the section that it holds, directly or as the items of a dict or list."""
    is_keyed: bool = False
    """Whether each item has a path of its own."""
    key_kinds: Mapping[str, Kind] = field(default_factory=dict)
    key_formats: Mapping[str, int] = field(default_factory=dict)
    convert: Callable[[Any], Any] | None = None
    is_set: bool = False
    alias: FieldPath = ()
    """Its path as a saved record spells it, from the model that was asked about."""


def _field_of(
    model: type[BaseModel], name: str, outer_kind: Kind | None, enclosing: tuple[type, ...]
) -> Field:
    info, markers = model.model_fields[name], markers_of(model)[name]
    holding, is_built_in = holding_of(info.annotation), name in our_base(model).model_fields
    kind = markers.get(Kind) or outer_kind or Kind.CONTEXT
    if is_built_in and outer_kind and kind not in NEVER_LOCKED:
        kind = outer_kind  # The commit of a data set's checkout is `inputs` if the user says so, not `code`.
    inner_kind = outer_kind if is_built_in else markers.get(Kind, outer_kind)
    inner = None
    # A section that holds itself has no end of paths, so there it is one value.
    if holding.model and issubclass(holding.model, Section) and holding.model not in enclosing:
        inner = fields_of(holding.model, inner_kind, enclosing)
    since = _FIRST_FORMAT_WITH_CUSTOM_FIELDS
    if is_built_in:
        since = markers[Since].format if Since in markers else 1
    elif inner is not None and Kind not in markers:
        since = 1  # The first release looked into any section, and found the kinds of our own.
    has_keys = holding.collection is dict and (inner is not None or Kind in markers)
    return Field(
        kind=kind,
        since=since,
        inner=inner,
        is_keyed=has_keys or (holding.collection is list and inner is not None),
        key_kinds=markers[KeyKinds].kinds if KeyKinds in markers else {},
        key_formats=markers[KeyKinds].since if KeyKinds in markers else {},
        convert=markers[ComparedAs].convert if ComparedAs in markers else None,
        is_set=holding.collection is set,
        alias=(info.serialization_alias or name,),
    )


@functools.cache
def fields_of(
    model: type[BaseModel], outer_kind: Kind | None = None, enclosing: tuple[type, ...] = ()
) -> dict[str, Field]:
    """Return a model's fields, without those that are never saved.

    `outer_kind` is the kind of the user's field that holds the model.
    """
    names = [name for name in markers_of(model) if not model.model_fields[name].exclude]
    names = [name for name in names if name not in hidden_fields(model)]
    return {name: _field_of(model, name, outer_kind, (*enclosing, model)) for name in names}


def _flattened(fields: Mapping[str, Field]) -> dict[FieldPath, Field]:
    found: dict[FieldPath, Field] = {}
    for name, outer in fields.items():
        for key, kind in outer.key_kinds.items():
            since = outer.key_formats.get(key, outer.since)
            found[name, key] = replace(outer, kind=kind, since=since, alias=(*outer.alias, key))
        keys = (ANY_KEY,) if outer.is_keyed else ()
        if outer.inner is None:
            found[(name, *keys)] = replace(outer, alias=(*outer.alias, *keys))
            continue
        for path, inner in _flattened(outer.inner).items():
            alias = (*outer.alias, *keys, *inner.alias)
            found[(name, *keys, *path)] = replace(inner, since=max(outer.since, inner.since), alias=alias)
    return found


@functools.cache
def templates_of(model: type[BaseModel]) -> dict[FieldPath, Field]:
    """Return every path of a model that can hold a value, with `ANY_KEY` for a key or an index."""
    return _flattened(fields_of(model))


@functools.cache
def custom_templates_of(model: type[BaseModel]) -> dict[FieldPath, Field]:
    """Return the paths that a user's subclass adds, or gives another kind."""
    ours = templates_of(our_base(model))
    return {
        template: leaf
        for template, leaf in templates_of(model).items()
        if template not in ours or ours[template].kind is not leaf.kind
    }


def _filled(pieces: list[str], template: FieldPath) -> FieldPath | None:
    """Return the template with its keys taken from the pieces of a dotted pattern; None if they do not fit."""
    if not pieces:
        return template
    if not template:
        return None
    if template[0] != ANY_KEY:
        rest = _filled(pieces[1:], template[1:]) if fnmatchcase(template[0], pieces[0]) else None
        return None if rest is None else (template[0], *rest)
    for length in range(1, len(pieces) + 1):
        rest = _filled(pieces[length:], template[1:])
        if rest is not None:
            return (".".join(pieces[:length]), *rest)
    return None


def _dots_in_keys(path: FieldPath) -> int:
    return sum(step.count(".") for step in path)


def _has_impossible_key(path: FieldPath) -> bool:
    return any(
        path[: len(above)] == above and "." in "".join(path[len(above) :][:1]) for above in _WITH_PLAIN_KEYS
    )


class FieldTable:
    """The fields that a set of records has between them."""

    def __init__(self, model: type[BaseModel], custom: Mapping[FieldPath, Field] | None = None) -> None:
        """Start from a model's own fields. `custom` adds those that records or locks declare."""
        self.model = our_base(model)
        self.ours = templates_of(self.model)
        self.custom = {**(custom or {}), **custom_templates_of(model)}
        self.templates = {**self.ours, **self.custom}
        self.newest_format = max(leaf.since for leaf in self.ours.values())

    def beneath(self, pattern: str) -> dict[FieldPath, Kind]:
        """Return the templates at or under a dotted path or pattern, with the keys that it gives filled in."""
        pieces, found = pattern.split("."), dict[FieldPath, Kind]()
        for template, leaf in self.templates.items():
            path = _filled(pieces, template)
            if path is not None and not _has_impossible_key(path):
                found.setdefault(path, leaf.kind)
        # `packages.six.version` names a field of `six`, not a package called `six.version`.
        fewest = min(map(_dots_in_keys, found), default=0)
        return {path: kind for path, kind in found.items() if _dots_in_keys(path) == fewest}

    def locate(self, text: str) -> tuple[FieldPath, Kind]:
        """Return the path and kind of a value that a lock names."""
        pieces = text.split(".")
        candidates = (
            (_filled(pieces, template), leaf.kind)
            for template, leaf in self.templates.items()
            if template[0] == pieces[0] and template[-1] in (pieces[-1], ANY_KEY)
        )
        # A lock from a later release may name a field that this one lacks.
        unknown = tuple(pieces), Kind.PACKAGES
        return next(((path, kind) for path, kind in candidates if path and ".".join(path) == text), unknown)

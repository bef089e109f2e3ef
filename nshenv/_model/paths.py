"""Dotted paths into a record, and the values found at them."""

import functools
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from .markers import ComparedAs, KeyKinds, Kind
from .section import Section


@dataclass(frozen=True)
class _Field:
    """What a field's annotation says."""

    kind: Kind
    section: type[BaseModel] | None
    """The model that it holds, directly or as the items of a dict or list."""
    is_keyed: bool
    """Whether each item has a path of its own."""
    key_kinds: Mapping[str, Kind]
    convert: Callable[[Any], Any] | None


def _types_in(annotation: Any) -> Iterator[Any]:
    yield typing.get_origin(annotation) or annotation
    for argument in typing.get_args(annotation):
        yield from _types_in(argument)


@functools.cache
def _fields(model: type[BaseModel]) -> dict[str, _Field]:
    fields = {}
    for name, info in model.model_fields.items():
        markers = {type(item): item for item in info.metadata}
        types = list(_types_in(info.annotation))
        section = next((item for item in types if isinstance(item, type) and issubclass(item, Section)), None)
        fields[name] = _Field(
            # A subclass's own field has no marker.
            kind=markers.get(Kind, Kind.CONTEXT),
            section=section,
            is_keyed=Kind in markers and (dict in types or (list in types and section is not None)),
            key_kinds=markers[KeyKinds].kinds if KeyKinds in markers else {},
            convert=markers[ComparedAs].convert if ComparedAs in markers else None,
        )
    return fields


@functools.cache
def templates(model: type[BaseModel]) -> dict[str, Kind]:
    """Every path that can hold a value, with `*` for a key or an index."""
    found: dict[str, Kind] = {}
    for name, field in _fields(model).items():
        found |= {f"{name}.{key}": kind for key, kind in field.key_kinds.items()}
        path = f"{name}.*" if field.is_keyed else name
        if field.section:
            found |= {f"{path}.{inner}": kind for inner, kind in templates(field.section).items()}
        else:
            found[path] = field.kind
    return found


def kind_at(model: type[BaseModel], path: str) -> Kind | None:
    """The kind of the value at a path, in which at most one name is a key."""
    known, parts = templates(model), path.split(".")
    spellings = (".".join([*parts[:index], "*", *parts[index + 1 :]]) for index in range(len(parts)))
    return next((known[spelling] for spelling in (path, *spellings) if spelling in known), None)


def beneath(model: type[BaseModel], path: str) -> dict[str, Kind]:
    """The templates at or under a path or pattern, with its keys filled in."""
    given, found = path.split("."), dict[str, Kind]()
    for template, kind in templates(model).items():
        parts = template.split(".")
        pairs = list(zip(given, parts, strict=False))
        if len(given) <= len(parts) and all(part == "*" or fnmatchcase(part, mine) for mine, part in pairs):
            filled = [mine if part == "*" else part for mine, part in pairs]
            found.setdefault(".".join([*filled, *parts[len(given) :]]), kind)
    return found


@functools.lru_cache(maxsize=256)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Tests whether a path is at or under one of the shell-style patterns."""
    plain = {pattern for pattern in patterns if not re.search(r"[*?\[]", pattern)}
    wild = [translate(pattern + tail) for pattern in patterns if pattern not in plain for tail in ("", ".*")]
    expression = re.compile("|".join(wild)) if wild else None

    def matches(path: str) -> bool:
        if expression and expression.match(path):
            return True
        while path and path not in plain:
            path = path.rpartition(".")[0]
        return bool(path)

    return matches


Leaf = tuple[str, Kind, list[Any]]


def _alike(values: Sequence[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _plain(value: Any, convert: Callable[[Any], Any] | None) -> Any:
    if value is None or convert:
        return convert(value) if convert and value is not None else None
    return value if type(value) in (str, int, bool) else to_jsonable_python(value, fallback=repr)


def _items(collections: Iterable[Any]) -> Iterator[tuple[str, list[Any]]]:
    tables = [dict(enumerate(items)) if isinstance(items, list) else items or {} for items in collections]
    for key in sorted(set[Any]().union(*tables)):
        yield str(key), [table.get(key) for table in tables]


def leaves(sections: Sequence[Section | None], *, differing: bool, prefix: str = "") -> Iterator[Leaf]:
    """Walk sections side by side, giving each path with its kind and its JSON value in each.

    With `differing`, what is alike on all sides is passed over.
    """
    fields: dict[str, _Field] = {}
    model: type[BaseModel]
    for model in dict.fromkeys(type(section) for section in sections if section is not None):
        fields |= _fields(model)
    tables = [{} if section is None else section.__dict__ for section in sections]
    for name, field in fields.items():
        column = [table.get(name) for table in tables]
        for key, values in _items(column) if field.is_keyed else [("", column)]:
            path = f"{prefix}{name}.{key}" if field.is_keyed else prefix + name
            if field.section:
                # Identity, since comparing models is as slow as walking them.
                if not differing or len(set(map(id, values))) > 1:
                    yield from leaves(values, differing=differing, prefix=f"{path}.")
            elif not (differing and _alike(values)):
                values = [_plain(value, field.convert) for value in values]
                if not (differing and _alike(values)):
                    yield path, field.key_kinds.get(key, field.kind), values

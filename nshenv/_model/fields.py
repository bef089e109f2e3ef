"""The field table: every path that can hold a value, with what its markers say."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from .document import Document, items_of, spelling
from .markers import (
    ComparedAs,
    Gathered,
    KeyKinds,
    Kind,
    Personal,
    Plausible,
    ReadBy,
    ReadFrom,
    Scope,
    Since,
    Trimmed,
)
from .paths import ANY_KEY, FieldPath, dotted, starts_like
from .types import ToJson, json_form, outline_of

FIRST_FORMAT_WITH_SUBCLASS_FIELDS = 2
_EMPTY_ITEM = "(null)"
"""The value of a subclass's key that is there with nothing in it, which is not the same as no such key."""
# The keys of these are normalised names or numbers, and never hold a dot.
_WITH_PLAIN_KEYS = (("python_packages",), ("hardware", "gpus"), ("problems",))


class PlainSection:
    """The base of a section that is loaded for its markers alone; see `_sections/table.py`."""


@dataclass(frozen=True)
class Field:
    """One field of a section."""

    kind: Kind
    since: int = FIRST_FORMAT_WITH_SUBCLASS_FIELDS
    markers: Mapping[type, Any] = dataclasses.field(default_factory=dict)
    """Each marker by its type."""
    inner: Mapping[str, "Field"] | None = None
    """The fields of the section that it holds, directly or as the items of a collection."""
    collection: type | None = None
    """`dict` or `list`, if each of its items has a path of its own."""
    to_json: ToJson | None = None
    """For one of our own fields that holds no section."""
    is_set: bool = False
    alias: FieldPath = ()
    """How a saved record spells it: its name, or in a table's templates its whole path."""

    @property
    def is_read(self) -> bool:
        """Whether a capture fills it: it has a reader, or holds one section, whose fields may have."""
        holds_one_section = self.inner is not None and self.collection is None
        return holds_one_section or ReadBy in self.markers or ReadFrom in self.markers

    def trimmed(self, value: Any) -> Any:
        """Return the part of a value that is compared."""
        return self.markers[Trimmed].trim(value) if Trimmed in self.markers else value

    def normalized(self, value: Any) -> Any:
        """Return a value in the spelling by which it is compared."""
        if value is None or ComparedAs not in self.markers:
            return value
        return self.markers[ComparedAs].normalize(value)


Fields = Mapping[str, Field]


@functools.cache
def fields_of(section: type) -> dict[str, Field]:
    """Return the fields of one of our own sections."""
    annotations: dict[str, Any] = {}
    for base in reversed(section.__mro__):
        annotations |= inspect.get_annotations(base)
    return {name: _field_of(name, annotation) for name, annotation in annotations.items()}


def _field_of(name: str, annotation: Any) -> Field:
    markers = {type(marker): marker for marker in annotation.__metadata__}
    since = markers[Since].format if Since in markers else 1
    item, collection = outline_of(annotation)
    if item is not None and PlainSection in item.__mro__:
        return Field(markers[Kind], since, markers, fields_of(item), collection, alias=(name,))
    keyed_by = dict if collection is dict else None
    return Field(
        markers[Kind], since, markers, None, keyed_by, json_form(annotation.__origin__), alias=(name,)
    )


def templates_of(fields: Fields) -> dict[FieldPath, Field]:
    """Return every path that can hold a value, with `ANY_KEY` for a key or an index."""
    found: dict[FieldPath, Field] = {}
    for name, outer in fields.items():
        special_keys = outer.markers.get(KeyKinds, KeyKinds({}))
        for key, kind in special_keys.kinds.items():
            since = special_keys.since.get(key, outer.since)
            found[name, key] = replace(outer, kind=kind, since=since, alias=(*outer.alias, key))
        keys = (ANY_KEY,) if outer.collection else ()
        if outer.inner is None:
            found[(name, *keys)] = replace(outer, alias=(*outer.alias, *keys))
            continue
        for path, inner in templates_of(outer.inner).items():
            alias = (*outer.alias, *keys, *inner.alias)
            found[(name, *keys, *path)] = replace(inner, since=max(outer.since, inner.since), alias=alias)
    return found


def _marked(fields: Fields, marker: type, above: FieldPath = ()) -> Iterator[tuple[FieldPath, Field]]:
    for name, field in fields.items():
        path = (*above, name)
        if marker in field.markers:
            yield path, field
        if field.inner:
            yield from _marked(field.inner, marker, (*path, ANY_KEY) if field.collection else path)


def _sections_at(value: Any, template: FieldPath, above: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each section of a document that fits a template, with its path."""
    if not template:
        if isinstance(value, dict):
            yield above, value
        return
    items = items_of(value)
    for key in items if template[0] == ANY_KEY else template[:1]:
        yield from _sections_at(items.get(key), template[1:], (*above, key))


def _without(value: Any, template: FieldPath) -> Any:
    """Return a copy of JSON with a null at each path that fits a template."""
    if value is None or not template:
        return None
    step, rest = template[0], template[1:]
    if isinstance(value, list):
        return [_without(item, rest) for item in value]
    if step == ANY_KEY:
        return {key: _without(item, rest) for key, item in value.items()}
    return {**value, step: _without(value[step], rest)} if step in value else value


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
    for above in _WITH_PLAIN_KEYS:
        if path[: len(above)] == above and len(path) > len(above) and "." in path[len(above)]:
            return True
    return False


def kind_named(name: object) -> Kind:
    """Return the kind that a file names. One that only a later release knows is taken as significant."""
    return next((kind for kind in Kind if kind.value == name), Kind.INPUTS)


def declared_in(document: Document) -> dict[FieldPath, Field]:
    """Return the fields of a subclass that a record declares in `subclass_fields`."""
    templates = {}
    for text, entry in (document.get("subclass_fields") or {}).items():
        template = tuple(text.split("."))
        alias = tuple(entry.get("alias") or template)
        templates[template] = Field(
            kind_named(entry.get("kind")), is_set=bool(entry.get("is_set")), alias=alias
        )
    return templates


def _found_at(value: Any, template: FieldPath, alias: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if not template:
        yield (), value
        return
    items = items_of(value)
    if template[0] != ANY_KEY:
        below = items.get(template[0] if template[0] in items or not alias else alias[0])
        for path, found in _found_at(below, template[1:], alias[1:]):
            yield (template[0], *path), found
        return
    for key, item in items.items():
        is_blank_section = len(template) > 1 and all(part is None for part in items_of(item).values())
        if (item is None or is_blank_section) and ANY_KEY not in template[1:]:
            yield (key, *template[1:]), _EMPTY_ITEM
            continue
        for path, found in _found_at(item, template[1:], alias[1:]):
            yield (key, *path), found


def values_at(document: Document, template: FieldPath, field: Field) -> dict[FieldPath, Any]:
    """Return what a record holds in one of a subclass's fields, by path and without nulls."""
    values = {}
    for path, value in _found_at(document, template, field.alias):
        if value is not None:
            values[path] = sorted(value, key=spelling) if field.is_set and isinstance(value, list) else value
    return values


def declaration_of(template: FieldPath, field: Field) -> dict[str, Any]:
    """Return a field's entry in `subclass_fields`."""
    alias = None if field.alias == template else list(field.alias)
    return {"kind": field.kind.value, "alias": alias, "is_set": field.is_set}


class FieldTable:
    """The record's own fields, and those that some subclasses add."""

    def __init__(
        self,
        top: Fields,
        custom: Mapping[FieldPath, Field] | None = None,
        ours: dict[FieldPath, Field] | None = None,
    ) -> None:
        self.top = top
        self.ours = ours or templates_of(top)
        self.custom = dict(custom or {})
        """The paths that a subclass adds, or gives another kind."""
        self.templates = {**self.ours, **self.custom}
        self.format = max(field.since for field in self.ours.values())
        """The present format of the record: the newest that a `Since` marker names."""
        self.field_at: Callable[[FieldPath], Field | None] = functools.lru_cache(maxsize=20_000)(
            self._field_at
        )

    def extended(self, *more: Mapping[FieldPath, Field]) -> "FieldTable":
        """Return this table with more custom fields. Of two kinds for one, the later wins unless it is context."""
        custom = dict(self.custom)
        for templates in more:
            for template, field in templates.items():
                if template not in custom or field.kind.is_significant:
                    custom[template] = field
        return self if custom == self.custom else FieldTable(self.top, custom, self.ours)

    @functools.cached_property
    def _by_first_step(self) -> dict[str, list[FieldPath]]:
        groups: dict[str, list[FieldPath]] = {}
        for template in self.templates:
            groups.setdefault(template[0], []).append(template)
        return groups

    def _field_at(self, path: FieldPath) -> Field | None:
        """Return the field of a path to a value; None if there is no such field."""
        if path in self.templates:
            return self.templates[path]
        for template in self._by_first_step.get(path[0], ()):
            if len(template) == len(path) and starts_like(path, template):
                return self.templates[template]
        return None

    def beneath(self, pattern: str) -> dict[FieldPath, Kind]:
        """Return the templates at or under a dotted path or pattern, with the keys that it gives filled in."""
        pieces = pattern.split(".")
        found: dict[FieldPath, Kind] = {}
        for template in self._by_first_step.get(pieces[0], self.templates):
            path = _filled(pieces, template)
            if path is not None and not _has_impossible_key(path):
                found.setdefault(path, self.templates[template].kind)
        # `packages.six.version` names a field of `six`, not a package called `six.version`.
        fewest = min(map(_dots_in_keys, found), default=0)
        return {path: kind for path, kind in found.items() if _dots_in_keys(path) == fewest}

    def locate(self, text: str) -> FieldPath | None:
        """Return the steps of a dotted path to a value; None if there is no such field."""
        pieces = text.split(".")
        for template in self._by_first_step.get(pieces[0], ()):
            path = _filled(pieces, template) if template[-1] in (pieces[-1], ANY_KEY) else None
            if path and dotted(path) == text:
                return path
        return None

    def top_names(self, *scopes: Scope) -> list[str]:
        """Return the top fields that have one of these scopes."""
        marked = {name: field.markers[Scope] for name, field in self.top.items() if Scope in field.markers}
        return [name for name, own in marked.items() if any(scope in own for scope in scopes)]

    @functools.cached_property
    def gathered(self) -> dict[FieldPath, Field]:
        """The fields that fill up while a run goes on."""
        return dict(_marked(self.top, Gathered))

    def without_personal(self, document: Document, *, authors_only: bool = False) -> Document:
        """Return a record without the fields that name a person, a host or a job, and that says so."""
        dropped = set(document.get("not_recorded") or ())
        for template, field in _marked(self.top, Personal):
            if field.markers[Personal].is_author or not authors_only:
                document = _without(document, template)
                dropped.add(dotted(template))
        return {**document, "not_recorded": sorted(dropped)}

    def implausible(self, document: Document) -> dict[str, str]:
        """Return each path whose value cannot be true, and why; but none that the record's problems name."""
        admitted = {problem.get("field") for problem in document.get("problems") or ()}
        found = {}
        for template, field in _marked(self.top, Plausible):
            for above, section in _sections_at(document, template[:-1]):
                value = section.get(template[-1])
                reason = None if value is None else field.markers[Plausible].test(value, section)
                found[dotted((*above, template[-1]))] = reason
        return {path: reason for path, reason in found.items() if reason and path not in admitted}


def union_of(tables: Iterable[FieldTable]) -> FieldTable:
    """Return the fields that some tables have between them."""
    first, *others = dict.fromkeys(tables)
    return first.extended(*(table.custom for table in others))

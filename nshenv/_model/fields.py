"""The field table: every path that can hold a value, with what its markers say."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from .document import Document, found_at, items_of, spelling, value_at
from .markers import (
    ComparedAs,
    Gathered,
    KeyKinds,
    Kind,
    Personal,
    PlainKeys,
    Plausible,
    ReadBy,
    ReadFrom,
    Scope,
    Since,
    Trimmed,
)
from .paths import ANY_KEY, FieldPath, dotted, starts_like
from .types import ToJson, classes_in, json_form, outline_of

FIRST_FORMAT_WITH_SUBCLASS_FIELDS = 2
_EMPTY_ITEM = "(null)"
"""The value of a subclass's key that is there with nothing in it, which is not the same as no such key."""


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
    is_untyped: bool = False
    """Whether its type lets a value be a number of more than one type."""
    is_set: bool = False
    alias: FieldPath = ()
    """How a saved record spells it: its name, or in a table its whole path."""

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
    fields = {}
    for base in reversed(section.__mro__):
        for name, annotation in inspect.get_annotations(base).items():
            markers = {type(marker): marker for marker in annotation.__metadata__}
            since = markers[Since].format if Since in markers else 1
            item, collection = outline_of(annotation)
            if item is not None and PlainSection in item.__mro__:
                field = Field(markers[Kind], since, markers, fields_of(item), collection, alias=(name,))
            else:
                keyed_by = dict if collection is dict else None
                to_json = json_form(annotation.__origin__)
                mentioned = set(classes_in(annotation.__origin__))
                is_untyped = "Any" in str(annotation.__origin__) or {int, float} <= mentioned
                field = Field(
                    markers[Kind], since, markers, None, keyed_by, to_json, is_untyped, alias=(name,)
                )
            fields[name] = field
    return fields


def _at_any_depth(fields: Fields) -> dict[FieldPath, Field]:
    """Return each field, followed by the keys and fields in it. `ANY_KEY` stands for a key or an index."""
    found: dict[FieldPath, Field] = {}
    for name, outer in fields.items():
        found[name,] = outer
        special = outer.markers.get(KeyKinds, KeyKinds({}))
        for key, kind in special.kinds.items():
            since = special.since.get(key, outer.since)
            found[name, key] = Field(kind, since, alias=(*outer.alias, key))
        keys = (ANY_KEY,) if outer.collection else ()
        for path, inner in _at_any_depth(outer.inner or {}).items():
            alias = (*outer.alias, *keys, *inner.alias)
            found[(name, *keys, *path)] = replace(inner, since=max(outer.since, inner.since), alias=alias)
    return found


def templates_of(fields: Fields) -> dict[FieldPath, Field]:
    """Return every path that can hold a value. A dict's special keys come before its other ones."""
    found = {}
    other_keys = {}
    for path, field in _at_any_depth(fields).items():
        if field.inner is None and field.collection:
            other_keys[(*path, ANY_KEY)] = replace(field, alias=(*field.alias, ANY_KEY))
        elif field.inner is None:
            found[path] = field
    return found | other_keys


def _holds_something(value: Any) -> bool:
    return any(map(_holds_something, value.values())) if isinstance(value, dict) else value is not None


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


def declared_in(document: Document) -> dict[FieldPath, Field]:
    """Return the fields of a subclass that a record declares in `subclass_fields`."""
    templates = {}
    for text, entry in (document.get("subclass_fields") or {}).items():
        template = tuple(text.split("."))
        alias = tuple(entry.get("alias") or template)
        # A kind that only a later release knows is taken as significant.
        kind = next((kind for kind in Kind if kind.value == entry.get("kind")), Kind.INPUTS)
        templates[template] = Field(kind, is_set=bool(entry.get("is_set")), alias=alias)
    return templates


def _custom_values(value: Any, template: FieldPath, alias: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if not template:
        yield (), value
        return
    items = items_of(value)
    if template[0] != ANY_KEY:
        below = items.get(template[0] if template[0] in items or not alias else alias[0])
        for path, found in _custom_values(below, template[1:], alias[1:]):
            yield (template[0], *path), found
        return
    for key, item in items.items():
        is_blank_section = len(template) > 1 and all(part is None for part in items_of(item).values())
        if (item is None or is_blank_section) and ANY_KEY not in template[1:]:
            yield (key, *template[1:]), _EMPTY_ITEM
            continue
        for path, found in _custom_values(item, template[1:], alias[1:]):
            yield (key, *path), found


def values_at(document: Document, template: FieldPath, field: Field) -> dict[FieldPath, Any]:
    """Return what a record holds in one of a subclass's fields, by path and without nulls."""
    values = {}
    for path, value in _custom_values(document, template, field.alias):
        if value is not None:
            values[path] = sorted(value, key=spelling) if field.is_set and isinstance(value, list) else value
    return values


def declaration_of(template: FieldPath, field: Field) -> dict[str, Any]:
    """Return a field's entry in `subclass_fields`."""
    alias = None if field.alias == template else list(field.alias)
    return {"kind": field.kind.value, "alias": alias, "is_set": field.is_set}


class FieldTable:
    """The record's own fields, and those that some subclasses add."""

    def __init__(self, top: Fields) -> None:
        self.top = top
        self.nested = _at_any_depth(top)
        """Each of our own fields at any depth, those that hold sections too."""
        self.ours = templates_of(top)
        self.format = max(field.since for field in self.ours.values())
        """The present format of the record: the newest that a `Since` marker names."""
        self.gathered = self._marked(Gathered)
        """The fields that fill up while a run goes on."""
        lists = [path for path, field in self.nested.items() if field.collection is list]
        self._with_plain_keys = {*lists, *self._marked(PlainKeys)}
        self._set_custom({})

    def _set_custom(self, custom: dict[FieldPath, Field]) -> None:
        self.custom = custom
        """The paths that a subclass adds, or gives another kind."""
        self.templates = self.ours | custom
        self.field_at = functools.lru_cache(maxsize=20_000)(self._field_at)
        self._by_first_step: dict[str, list[FieldPath]] = {}
        for template in self.templates:
            self._by_first_step.setdefault(template[0], []).append(template)

    def _marked(self, marker: type) -> dict[FieldPath, Field]:
        return {path: field for path, field in self.nested.items() if marker in field.markers}

    def extended(self, *more: Mapping[FieldPath, Field]) -> "FieldTable":
        """Return this table with more custom fields. Of two kinds for one, the later wins unless it is context."""
        custom = dict(self.custom)
        for templates in more:
            for template, field in templates.items():
                if template not in custom or field.kind.is_significant:
                    custom[template] = field
        if custom == self.custom:
            return self
        table = copy.copy(self)
        table._set_custom(custom)
        return table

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
        by_dots: dict[int, dict[FieldPath, Kind]] = {}
        for template in self._by_first_step.get(pieces[0], self.templates):
            path = _filled(pieces, template) or ()
            with_dots = [template[:index] for index, step in enumerate(path) if "." in step]
            if path and self._with_plain_keys.isdisjoint(with_dots):
                found = by_dots.setdefault("".join(path).count("."), {})
                found.setdefault(path, self.templates[template].kind)
        # `packages.six.version` names a field of `six`, not a package called `six.version`.
        return by_dots[min(by_dots)] if by_dots else {}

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

    def lacked_by(self, document: Document, is_asked: Callable[[FieldPath, Field], bool]) -> list[str]:
        """Return the outermost of some fields in which a record holds nothing."""
        lacked: list[FieldPath] = []
        for path, field in self.nested.items():
            if not is_asked(path, field) or (lacked and path[: len(lacked[-1])] == lacked[-1]):
                continue
            if not any(_holds_something(value) for _, value in found_at(document, path)):
                lacked.append(path)
        return [dotted(path) for path in lacked]

    def without_personal(self, document: Document, *, authors_only: bool = False) -> Document:
        """Return a record without the fields that name a person, a host or a job, and that says so."""
        document = copy.deepcopy(document)
        dropped = set(document.get("not_recorded") or ())
        for template, field in self._marked(Personal).items():
            if field.markers[Personal].is_author or not authors_only:
                dropped.add(dotted(template))
                for _, section in found_at(document, template[:-1]):
                    section[template[-1]] = None
        return document | {"not_recorded": sorted(dropped)}

    def implausible(self, document: Document) -> dict[str, str]:
        """Return each path whose value cannot be true, and why; but none that the record's problems name."""
        admitted = {problem.get("field") for problem in document.get("problems") or ()}
        found = {}
        for template, field in self._marked(Plausible).items():
            for path, value in found_at(document, template):
                found[dotted(path)] = field.markers[Plausible].test(value, value_at(document, *path[:-1]))
        return {path: reason for path, reason in found.items() if reason and path not in admitted}


def union_of(tables: Iterable[FieldTable]) -> FieldTable:
    """Return the fields that some tables have between them."""
    first, *others = dict.fromkeys(tables)
    return first.extended(*(table.custom for table in others))

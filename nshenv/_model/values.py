"""Walking records side by side, down to the values that are compared."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from . import custom
from .annotations import hidden_fields
from .dumped import spelling
from .fields import Field, FieldTable, fields_of
from .markers import Kind
from .paths import FieldPath, starts_like
from .record import Record


class Leaf(NamedTuple):
    """One path, and its JSON value in each record."""

    path: FieldPath
    kind: Kind
    since: int
    values: list[Any]


def _alike(values: Sequence[Any]) -> bool:
    return values.count(values[0]) == len(values)


def _are_alike_as_json(values: Sequence[Any]) -> bool:
    """Return whether values are equal and of one type. Python takes 1, 1.0 and True for equal; a trainer may not."""
    return _alike(values) and (type(values[0]) is str or len(set(map(repr, values))) == 1)


def _with_our_fields_alone(record: Any) -> Any:
    model: Any = type(record)
    hidden = hidden_fields(model)
    return SimpleNamespace(**(vars(record) | dict.fromkeys(hidden))) if hidden else record


def _as_compared(value: Any, field: Field) -> Any:
    if value is None:
        return None
    if field.convert:
        return field.convert(value)
    return value if type(value) in (str, int, bool) else to_jsonable_python(value, fallback=repr)


def _items(collections: Iterable[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each key or index that any of the collections has, with the item of each."""
    tables = [dict(enumerate(items)) if isinstance(items, list) else items or {} for items in collections]
    for key in sorted(set[Any]().union(*tables)):
        yield str(key), [table.get(key) for table in tables]


def _our_leaves(
    sections: Sequence[Any], fields: Mapping[str, Field], above: FieldPath, since: int, differing: bool
) -> Iterator[Leaf]:
    tables: list[dict[str, Any]] = [getattr(section, "__dict__", {}) for section in sections]
    for name, field in fields.items():
        column = [table.get(name) for table in tables]
        for key, values in _items(column) if field.is_keyed else [("", column)]:
            are_alike = _are_alike_as_json if field.kind is Kind.PARAMS else _alike
            if field.inner is None and differing and are_alike(values):
                continue
            path = (*above, name, key) if field.is_keyed else (*above, name)
            if field.inner is None:
                compared = [_as_compared(value, field) for value in values]
                yield Leaf(path, field.key_kinds.get(key, field.kind), max(since, field.since), compared)
            # By identity, since comparing models is as slow as walking them.
            elif not differing or len(set(map(id, values))) > 1:
                yield from _our_leaves(values, field.inner, path, max(since, field.since), differing)


def _custom_leaves(records: Sequence[Record], table: FieldTable) -> Iterator[Leaf]:
    columns = [custom.json_values(record, table.custom) for record in records]
    fields = {path: field for column in columns for path, (field, _) in column.items()}
    for path, field in fields.items():
        values = [column[path][1] if path in column else None for column in columns]
        yield Leaf(path, field.kind, field.since, values)


def leaves(records: Sequence[Record], table: FieldTable, *, differing: bool = False) -> Iterator[Leaf]:
    """Yield each path with its value in every record. With `differing`, pass over what is alike in all."""
    given_another_kind = [template for template in table.custom if template in table.ours]
    for leaf in _our_leaves(
        list(map(_with_our_fields_alone, records)), fields_of(table.model), (), 1, differing
    ):
        is_overridden = any(starts_like(leaf.path, template) for template in given_another_kind)
        if not is_overridden and not (differing and _are_alike_as_json(leaf.values)):
            yield leaf
    for leaf in _custom_leaves(records, table):
        if not (differing and _alike([spelling(value) for value in leaf.values])):
            yield leaf

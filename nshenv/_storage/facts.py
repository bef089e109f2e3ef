"""Facts: a record as a flat table from each path to a value, to "absent", or to "unknown, because ...".

A record, a lock, another tool's file and this environment all become Facts, and comparisons see nothing else.
"""

import collections
import enum
import functools
import itertools
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from .._model.arguments import OUTPUT, unwatched_arguments
from .._model.document import UNLISTED, VERSION_SUFFIXES, Document, items_of, problems_of, value_at
from .._model.fields import Field, FieldTable, declared_in, values_at
from .._model.markers import Kind, Main
from .._model.paths import FieldPath, dotted, matcher
from .._probes.request import RUN_DIRECTORIES
from .._regex import regex
from .._secrets.redaction import MASK
from .._sections.table import FIELDS
from .._system.arguments import is_users_command

Values = dict[FieldPath, Any]

INEXACT_INPUT = regex(r"inputs\.(.+)\.sha256", re.DOTALL)
_PACKAGES_VERSION = regex(r"python_packages\.([\w-]+)\.version")
_MOST_WHOLES_KEPT = 64
_MOST_PARTS_KEPT = 10_000
_SETTINGS = (("params",), ("run", "arguments"), ("run", "variables"))
_NOTHING: dict[Any, Any] = {}


class Cause(enum.Enum):
    """Why something is unknown. It decides what a comparison says of that."""

    FAILED = enum.auto()
    """It was to be recorded, and could not be seen. So nobody can say that the records are the same."""
    WITHHELD = enum.auto()
    """It is there, and the record leaves it out on purpose or has it in part. It is always named."""
    NOT_HELD = enum.auto()
    """It was not looked at, or the format has no place for it. It is named if another record has it."""
    TOO_EARLY = enum.auto()
    """The run had not come to it. It is named if another record has it."""
    IRRELEVANT = enum.auto()
    """Whatever it is, it is no difference."""


@dataclass(frozen=True)
class Unknown:
    """What a record says nothing about, and why."""

    name: str
    """What to call it: mostly a dotted path or pattern."""
    cause: Cause
    reason: str = "it was not recorded"
    is_present: bool = False
    """Whether some value is known to be there, as for a package that is listed without its version."""


class Recent:
    """Remembers what a function last gave for each top field, and for each key or field in it.

    The runs of a sweep and the nodes of a job are mostly equal, and what is equal is then worked on and kept once.
    """

    def __init__(self) -> None:
        self._wholes: dict[str, dict[int, tuple[Mapping[str, Any], dict[str, Any]]]] = (
            collections.defaultdict(dict)
        )
        """By top field, and by the id of its value; the last one under 0 too."""
        self._parts: dict[str, dict[str, tuple[Any, Any]]] = collections.defaultdict(dict)

    def results(self, name: str, parts: Mapping[str, Any], work: Callable[[str, Any], Any]) -> dict[str, Any]:
        """Return what `work` gives for each key and part of a top field, or what it gave for an equal part."""
        untyped = _UNTYPED.get(name, ())
        if "" in untyped:
            return {key: work(key, part) for key, part in parts.items()}
        wholes = self._wholes[name]
        whole = wholes.get(id(parts)) or wholes.get(0)
        if whole and not untyped and (whole[0] is parts or whole[0] == parts):
            return whole[1]
        known = self._parts[name]
        if len(known) > _MOST_PARTS_KEPT:
            known.clear()
        results = {}
        for key, part in parts.items():
            last = known.get(key)
            if last is None or (last[0] is not part and (key in untyped or last[0] != part)):
                last = known[key] = (part, work(key, part))
            results[key] = last[1]
        if len(wholes) > _MOST_WHOLES_KEPT:
            wholes.clear()
        wholes[0] = wholes[id(parts)] = (parts, results)
        return results


def _untyped_parts() -> dict[str, set[str]]:
    """Return the parts of each top field in which 1, 1.0 and true may stand, which Python takes for equal."""
    found: dict[str, set[str]] = {}
    for path, field in FIELDS.nested.items():
        if field.is_untyped:
            found.setdefault(path[0], set()).add(_part_of(path))
    return found


def _part_of(path: FieldPath) -> str:
    return path[1] if len(path) > 1 else ""


_UNTYPED = _untyped_parts()


def parts_of(value: Any, field: Field) -> Mapping[str, Any]:
    """Return a top field's value by its keys or fields. One that has neither is its only part, under ""."""
    return items_of(value) if field.collection or field.inner else {"": value}


# So that a thousand records hold each path once.
@functools.lru_cache(maxsize=100_000)
def _below(path: FieldPath, step: str) -> FieldPath:
    return (*path, step)


def _flatten(value: Any, field: Field, path: FieldPath, into: Values) -> Values:
    """Add the values at and under one of our own fields."""
    items = [(path, value)]
    if field.collection:
        items = [(_below(path, key), item) for key, item in items_of(value).items()]
    for place, item in items:
        if item is None:
            continue
        if field.inner is None:
            into[place] = field.trimmed(item)
            continue
        for name, part in items_of(item).items():
            if part is not None and name in field.inner:
                _flatten(part, field.inner[name], _below(place, name), into)
    return into


def _flatten_part(name: str, key: str, part: Any) -> Values:
    """Return the values in one of the parts of a top field."""
    field = FIELDS.top[name]
    if field.collection:
        return _flatten({key: part}, field, (name,), {})
    return _flatten({key: part} if field.inner else part, field, (name,), {})


@functools.lru_cache(maxsize=64)
def _table_declaring(declarations: str) -> FieldTable:
    return FIELDS.extended(declared_in({"subclass_fields": json.loads(declarations)}))


def _table_of(document: Document) -> FieldTable:
    """Return our fields and those of the record's class that the record holds."""
    held = {}
    for text, entry in (document.get("subclass_fields") or {}).items():
        # A config that types the record as the base class drops the values, and keeps the declaration.
        keys = [text.partition(".")[0], *(entry.get("alias") or ())[:1]]
        if keys[0] in FIELDS.top or any(key in document for key in keys):
            held[text] = entry
    return _table_declaring(json.dumps(held)) if held else FIELDS


class Facts:
    """What one record knows."""

    def __init__(self, document: Document, recent: Recent | None = None) -> None:
        self.table = _table_of(document)
        self.sections: dict[str, dict[str, Values]] = {}
        """The values that are present, by their paths' first two steps. Records share these, so none is changed."""
        self.gaps: dict[str, Unknown] = {}
        """What is unknown, by dotted pattern."""
        self.partial: dict[FieldPath, Unknown] = {}
        """The dicts that have only some of their keys."""
        self.masked: list[FieldPath] = []
        """The parameters and arguments that look equal in any record, since they are masked."""
        self.has_cut_versions = VERSION_SUFFIXES in (document.get("not_recorded") or ())
        self.is_watched = value_at(document, "run", "command") is not None
        self.unseen: list[str] = (value_at(document, "run", "unseen") or []) if self.is_watched else []
        """The reasons why its watch is known to have missed something."""

        self._add_values(document, recent or Recent())
        self._add_gaps(document)
        self._add_arguments(document)
        self._add_what_comes_later(document)
        self._look_at_arguments()
        self._first_gap = matcher(tuple(self.gaps))

    def _add_values(self, document: Document, recent: Recent) -> None:
        for name, field in FIELDS.top.items():
            value = document.get(name)
            if value is not None:
                flatten = functools.partial(_flatten_part, name)
                self.sections[name] = recent.results(name, parts_of(value, field), flatten)
        for template, field in self.table.custom.items():
            if template not in FIELDS.ours:
                self._put(values_at(document, template, field))

    def _put(self, values: Values) -> None:
        own: dict[FieldPath, Values] = {}
        for path, value in values.items():
            if path[:2] not in own:
                own[path[:2]] = dict(self.values_under(*path[:2]))
            own[path[:2]][path] = value
        self._replace_parts(own)

    def _replace_parts(self, parts: Mapping[FieldPath, Values]) -> None:
        self.sections = dict(self.sections)
        for name in {above[0] for above in parts}:
            self.sections[name] = dict(self.sections.get(name, _NOTHING))
        for above, values in parts.items():
            self.sections[above[0]][_part_of(above)] = values

    def _copy(self) -> "Facts":
        other = Facts.__new__(Facts)
        vars(other).update(vars(self))
        return other

    def _add_gaps(self, document: Document) -> None:
        version = document.get("schema_version") or 1
        if version < FIELDS.format:
            for pattern in FIELDS.lacked_by(document, lambda _, field: field.since > version):
                self.gaps[pattern] = Unknown(pattern, Cause.NOT_HELD, f"format {version} has no such field")
        if document.get("run") is None:
            self.gaps["run"] = Unknown("run", Cause.NOT_HELD, "the run was not watched")
        for pattern in document.get("not_recorded") or ():
            prefix, _, last = pattern.rpartition(".")
            if last == UNLISTED:
                self.partial[tuple(prefix.split("."))] = unlisted(prefix, Cause.NOT_HELD)
            elif pattern != VERSION_SUFFIXES:
                self.gaps[pattern] = _not_recorded(pattern, document)
        for pattern, reason in problems_of(document).items():
            self.gaps[pattern] = Unknown(pattern, Cause.FAILED, reason or "it could not be read")

    def _add_arguments(self, document: Document) -> None:
        unwatched = self.gaps.pop("run", None)
        if unwatched:
            self.gaps |= {f"run.{name}": unwatched for name in FIELDS.top["run"].inner or ()}
            self.gaps["run.arguments"] = replace(unwatched, name="run.arguments")
        # Without a watch, `argv` may tell them.
        argv = document.get("argv") or []
        if (
            value_at(document, "run", "arguments") is None
            and "argv" not in self.gaps
            and is_users_command(argv)
        ):
            cwd = document.get("cwd") or "."
            folders = [document[name] for name in RUN_DIRECTORIES if document.get(name)]
            arguments = unwatched_arguments(argv, cwd, self.value("git", "root") or cwd, folders)
            self._put({("run", "arguments", flag): value for flag, value in arguments.items()})
            self.gaps.pop("run.arguments", None)

    def _add_what_comes_later(self, document: Document) -> None:
        # More modules are loaded as a run goes on, and not the same ones in each.
        self.partial["loaded_sources",] = unlisted("loaded_sources", Cause.IRRELEVANT)
        run = document.get("run")
        if not run or run.get("exit_code") == 0:
            return
        for path, field in FIELDS.gathered.items():
            if field.collection:
                self.partial.setdefault(path, unlisted(dotted(path), Cause.TOO_EARLY))
            elif self.value(*path) is None:
                self.gaps[dotted(path)] = Unknown(dotted(path), Cause.TOO_EARLY, "the run had not come to it")

    def _look_at_arguments(self) -> None:
        for path, value in itertools.chain(*(self.values_under(*above).items() for above in _SETTINGS)):
            if value == OUTPUT:
                # In another run the same flag may name a folder that it also resumed from.
                self.gaps[dotted(path)] = Unknown(dotted(path), Cause.IRRELEVANT)
            elif value == MASK:
                self.masked.append(path)

    def value(self, *path: str) -> Any:
        """Return the value that the record holds at a path, whether or not it can be trusted; else None."""
        return self.sections.get(path[0], _NOTHING).get(_part_of(path), _NOTHING).get(path)

    def values_under(self, *above: str) -> Values:
        """Return the values at and under a top field, or a key or field of one. They must not be changed."""
        parts = self.sections.get(above[0], _NOTHING)
        if len(above) == 1:
            return {path: value for part in parts.values() for path, value in part.items()}
        part: Values = parts.get(above[1], _NOTHING)
        return part if len(above) == 2 else {path: part[path] for path in part if path[: len(above)] == above}

    def keys(self, *above: str) -> set[str]:
        """Return the keys of a dict, such as the names of the packages."""
        return {path[len(above)] for path in self.values_under(*above)}

    def at(self, path: FieldPath) -> Any:
        """Return the value at a path, None if it is known to be absent, or else an `Unknown`."""
        pattern = self._first_gap(path)
        if pattern:
            return self.gaps[pattern]
        value = self.value(*path)
        if value is not None:
            return value
        for above, gap in self.partial.items():
            is_within = path[: len(above)] == above and len(path) > len(above)
            if is_within and (len(path) == len(above) + 1 or path[len(above)] not in self.keys(*above)):
                return gap
        if self.table.field_at(path) is None:
            return Unknown(
                dotted(path), Cause.NOT_HELD, "only its own class can read it; pass that as cls in Python"
            )
        return None

    def knows(self, *path: str) -> bool:
        """Return whether the record says anything about a path to a value."""
        return not isinstance(self.at(path), Unknown)

    def known(self) -> Iterator[tuple[FieldPath, Field, Any]]:
        """Yield each value that is present and known, with its path and its field."""
        for name in self.sections:
            for path, value in self.values_under(name).items():
                field = self.table.field_at(path)
                if field and not self._first_gap(path):
                    yield path, field, value

    def but(
        self, *, gaps: Iterable[Unknown] = (), partial: Mapping[FieldPath, Unknown] | None = None
    ) -> "Facts":
        """Return these facts with more gaps, each under its name, or with other partial dicts."""
        other = self._copy()
        if gaps:
            other.gaps = self.gaps | {gap.name: gap for gap in gaps}
            other._first_gap = matcher(tuple(other.gaps))
        if partial is not None:
            other.partial = dict(partial)
        return other

    def changed(self, values: Values) -> "Facts":
        """Return these facts with other values at some paths."""
        other = self._copy()
        other._put(values)
        return other

    def _with_keys(self, above: FieldPath, new_key: Callable[[str], str | None]) -> "Facts":
        """Return these facts with each key of a dict under the name that a function gives, or for None left out."""
        depth = len(above)
        old = self.values_under(*above)
        parts: dict[FieldPath, Values] = {path[:2]: {} for path in old}
        for path, value in old.items():
            key = new_key(path[depth])
            if key is not None:
                path = (*above, key, *path[depth + 1 :])
                parts.setdefault(path[:2], {})[path] = value
        other = self._copy()
        other._replace_parts(parts)
        return other

    def without(self, above: FieldPath, keys: Container[str]) -> "Facts":
        """Return these facts without some keys of a dict."""
        return self._with_keys(above, lambda key: None if key in keys else key) if keys else self

    def renamed(self, above: FieldPath, new_keys: Mapping[str, str]) -> "Facts":
        """Return these facts with some keys of a dict under other names."""
        other = self._with_keys(above, lambda key: new_keys.get(key, key))
        other.gaps = dict(self.gaps)
        for old, new in new_keys.items():
            for ending in ("", ".sha256"):
                gap = other.gaps.pop(dotted((*above, old)) + ending, None)
                if gap:
                    name = dotted((*above, new)) + ending
                    other.gaps[name] = replace(gap, name=name)
        other._first_gap = matcher(tuple(other.gaps))
        return other


def unlisted(path: str, cause: Cause) -> Unknown:
    """Return the gap of a dict that has only some of its keys."""
    noun = path.rpartition(".")[2].removeprefix("python_").replace("_", " ")
    return Unknown(f"the {noun} that it does not list", cause, "the record lists only some")


@functools.lru_cache(maxsize=4096)
def _left_out(pattern: str) -> Unknown:
    is_of_builds = (
        pattern.startswith("python_packages.*.") and Kind.BUILDS in FIELDS.beneath(pattern).values()
    )
    if is_of_builds:
        return Unknown(pattern, Cause.NOT_HELD, "it was not recorded; capture with builds=True")
    is_main = pattern in FIELDS.top and Main in FIELDS.top[pattern].markers
    return Unknown(pattern, Cause.WITHHELD if is_main or pattern.startswith("inputs.") else Cause.NOT_HELD)


def _not_recorded(pattern: str, document: Document) -> Unknown:
    """Return the gap for an entry of `not_recorded`."""
    inexact = INEXACT_INPUT.fullmatch(pattern)
    if inexact and value_at(document, "inputs", inexact[1], "sample_sha256"):
        return Unknown(
            pattern, Cause.FAILED, "it was too large to hash, and its samples do not show every edit"
        )
    package = _PACKAGES_VERSION.fullmatch(pattern)
    if package and value_at(document, "python_packages", package[1]) is not None:
        is_present = f"python_packages.{package[1]}" not in document["not_recorded"]
        return Unknown(pattern, Cause.WITHHELD, "the list gives no version", is_present)
    return _left_out(pattern)

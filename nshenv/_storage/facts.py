"""Facts: a record as a flat table from each path to a value, to "absent", or to "unknown, because ...".

A record, a lock, another tool's file and this environment all become Facts, and comparisons see nothing else.
"""

import copy
import enum
import functools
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
from .._secrets.redaction import MASK
from .._sections.table import FIELDS
from .._system.arguments import is_users_command

Values = dict[FieldPath, Any]

INEXACT_INPUT = re.compile(r"inputs\.(.+)\.sha256", re.DOTALL)
_PACKAGES_VERSION = re.compile(r"python_packages\.([\w-]+)\.version")
_RECENT_KEPT = 8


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
    """Remembers what a function gave for the last few values of each top field.

    The runs of a sweep and the nodes of a job have mostly equal sections, which are then worked on and kept once.
    """

    def __init__(self) -> None:
        self._seen: dict[str, list[tuple[Any, Any]]] = {}

    def result(self, name: str, value: Any, work: Callable[[], Any]) -> Any:
        """Return what `work` gives, or what it gave for an equal value."""
        if _has_untyped_values(name):
            return work()  # To Python, 1 equals 1.0 and True.
        seen = self._seen.setdefault(name, [])
        for earlier, result in seen:
            if earlier is value or earlier == value:
                return result
        result = work()
        seen.insert(0, (value, result))
        del seen[_RECENT_KEPT:]
        return result


@functools.cache
def _has_untyped_values(name: str) -> bool:
    return any(field.kind is Kind.PARAMS for template, field in FIELDS.ours.items() if template[0] == name)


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
        self.sections: dict[str, Values] = {}
        """The values that are present, by their top field. Records may share these, so none is changed."""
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
                flatten = functools.partial(_flatten, value, field, (name,), {})
                self.sections[name] = recent.result(name, value, flatten)
        for template, field in self.table.custom.items():
            if template not in FIELDS.ours:
                self._put(template[0], values_at(document, template, field))

    def _put(self, name: str, values: Values) -> None:
        self.sections[name] = {**self.sections.get(name, {}), **values}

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
            self._put("run", {("run", "arguments", flag): value for flag, value in arguments.items()})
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
        for path, value in (self.values_under("params") | self.values_under("run")).items():
            if value == OUTPUT:
                # In another run the same flag may name a folder that it also resumed from.
                self.gaps[dotted(path)] = Unknown(dotted(path), Cause.IRRELEVANT)
            elif value == MASK:
                self.masked.append(path)

    def value(self, *path: str) -> Any:
        """Return the value that the record holds at a path, whether or not it can be trusted; else None."""
        return self.sections.get(path[0], {}).get(path)

    def values_under(self, *above: str) -> Values:
        """Return the values at and under a path."""
        section = self.sections.get(above[0], {})
        return {path: value for path, value in section.items() if path[: len(above)] == above}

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
        for section in self.sections.values():
            for path, value in section.items():
                field = self.table.field_at(path)
                if field and not self._first_gap(path):
                    yield path, field, value

    def but(
        self, *, gaps: Iterable[Unknown] = (), partial: Mapping[FieldPath, Unknown] | None = None
    ) -> "Facts":
        """Return these facts with more gaps, each under its name, or with other partial dicts."""
        other = copy.copy(self)
        other.gaps = self.gaps | {gap.name: gap for gap in gaps}
        other.partial = self.partial if partial is None else dict(partial)
        other._first_gap = matcher(tuple(other.gaps))
        return other

    def changed(self, values: Values) -> "Facts":
        """Return these facts with other values at some paths of `run`."""
        other = copy.copy(self)
        other.sections = {**self.sections, "run": self.sections.get("run", {}) | values}
        return other

    def without(self, above: FieldPath, keys: Container[str]) -> "Facts":
        """Return these facts without some keys of a dict."""
        gone = {path for path in self.values_under(*above) if path[len(above)] in keys}
        other = copy.copy(self)
        section = {path: value for path, value in self.sections.get(above[0], {}).items() if path not in gone}
        other.sections = {**self.sections, above[0]: section}
        return other

    def renamed(self, above: FieldPath, new_keys: Mapping[str, str]) -> "Facts":
        """Return these facts with some keys of a dict under other names."""
        depth = len(above)
        section = {}
        for path, value in self.sections.get(above[0], {}).items():
            if path[:depth] == above and path[depth] in new_keys:
                path = (*above, new_keys[path[depth]], *path[depth + 1 :])
            section[path] = value
        other = copy.copy(self)
        other.sections = {**self.sections, above[0]: section}
        other.gaps = dict(self.gaps)
        for old, new in new_keys.items():
            start = dotted((*above, old))
            for pattern in [pattern for pattern in other.gaps if pattern in (start, f"{start}.sha256")]:
                name = dotted((*above, new)) + pattern.removeprefix(start)
                other.gaps[name] = replace(other.gaps.pop(pattern), name=name)
        return other.but()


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

"""The lock file: the values that an environment must have, sealed with their digest."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from .._model.custom import kind_named, table_of
from .._model.fields import Field, FieldTable
from .._model.fingerprint import canonical_sha256
from .._model.knowledge import (
    UNLISTED_PACKAGES,
    VERSION_SUFFIXES,
    failures,
    known_leaves,
    lacked_paths,
    unknown_paths,
    warn_of_empty_kinds,
)
from .._model.markers import LOCKED_BY_DEFAULT, NEVER_LOCKED, OPT_IN, Kind
from .._model.paths import dotted
from .._model.selection import UNUSED, Selection, Terms, named_by, require_lockable
from .._sections.root import EnvironmentConfig
from .._storage import documents, formats
from .._storage.load import require_record_class
from .._storage.search import LOCK_KIND
from .._system.errors import NshenvError
from .._system.files import PathLike, write_atomically
from .._system.text import as_list, listing
from .diff import warn_of_absent_packages
from .here import options_for

LOCK_VERSION = 2

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Lock:
    """A lock in memory. The defaults are what a lock of version 1, in a file or a pickle, stands for."""

    selection: Selection
    """What is enforced. A selected path that is not in `values` must be absent."""
    values: dict[str, Any]
    not_recorded: tuple[str, ...]
    """Selected paths that were not looked at, and so are not enforced."""
    record_format: int = 1
    """Of the record that it was made from. A field that came later is not enforced."""
    subclass_fields: tuple[tuple[str, str], ...] = ()
    """The path and kind of each field that the record's class added. Another class's are not enforced."""
    version: int = 1

    @classmethod
    def of(cls, record: EnvironmentConfig, selection: Selection) -> "Lock":
        """Return the lock that holds a record's selected values."""
        table = table_of(EnvironmentConfig, [record])
        leaves = (leaf for leaf in known_leaves(record, table) if selection.enforces(leaf.path, leaf.kind))
        return cls(
            selection,
            values={dotted(leaf.path): leaf.values[0] for leaf in leaves},
            not_recorded=unknown_paths(record, table),
            record_format=record.schema_version or 1,
            subclass_fields=tuple(
                sorted((dotted(path), leaf.kind.value) for path, leaf in table.custom.items())
            ),
            version=LOCK_VERSION,
        )

    def scope(self) -> Selection:
        """Return the selection as the lock's writer read it.

        In version 1 a path also covered the keys that begin with it and a dot, and `values` was chosen so.
        """
        if self.version > 1:
            return self.selection
        return Selection(_with_longer_keys(self.selection.only), _with_longer_keys(self.selection.ignore))

    def table(self, model: type[EnvironmentConfig], records: Iterable[EnvironmentConfig] = ()) -> FieldTable:
        """Return the fields of a model and of some records, with the kinds that they had in this lock."""
        custom = table_of(model, records).custom
        for text, kind in self.subclass_fields:
            template = tuple(text.split("."))
            custom[template] = replace(custom.get(template, Field(Kind.CONTEXT)), kind=kind_named(kind))
        return FieldTable(EnvironmentConfig, custom)

    def unheard_of(self, table: FieldTable) -> tuple[str, ...]:
        """Return the fields of a table that the lock's record did not have."""
        own = {text for text, _ in self.subclass_fields}
        newer = [path for path, leaf in table.ours.items() if leaf.since > self.record_format]
        # Version 1 declared nothing, and enforced the sections of ours that a subclass held.
        unsure = [path for path, leaf in table.custom.items() if self.version > 1 or leaf.since > 1]
        added = [path for path in unsure if path not in table.ours and dotted(path) not in own]
        return tuple(map(dotted, [*newer, *added]))

    def to_bytes(self) -> bytes:
        """Return the lock's file."""
        body = {
            "kind": LOCK_KIND,
            "schema_version": LOCK_VERSION,
            "record_format": self.record_format,
            "only": self.selection.only,
            "ignore": self.selection.ignore,
            "include": self.selection.include,
            "not_recorded": self.not_recorded,
            "subclass_fields": dict(self.subclass_fields),
            "values": dict(sorted(self.values.items())),
        }
        return (json.dumps({**body, "sha256": canonical_sha256(body)}, indent=1) + "\n").encode()

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Lock":
        """Return the lock in a file's JSON, or raise if it is too new or was altered."""
        version = documents.format_version(document) or 1
        if version > LOCK_VERSION:
            raise NshenvError(
                f"the lock has format {version}, which is newer than this nshenv; upgrade nshenv"
            )
        sealed = {key: value for key, value in document.items() if key not in ("sha256", "$schema")}
        body = {"record_format": 1, "include": [], "subclass_fields": {}, **sealed}
        if not _is_well_formed(body) or canonical_sha256(sealed) != document.get("sha256"):
            raise NshenvError(
                "the lock does not match its digest, so it was edited or damaged; "
                "restore it, or write it again with `nshenv lock --force`"
            )
        return cls(
            Selection(tuple(body["only"]), tuple(body["ignore"]), tuple(body["include"])),
            body["values"],
            tuple(body["not_recorded"]),
            body["record_format"],
            tuple(body["subclass_fields"].items()),
            version,
        )


def _with_longer_keys(terms: tuple[str, ...]) -> tuple[str, ...]:
    return (*terms, *(f"{term}.*" for term in terms if "." in term))


def _is_well_formed(body: dict[str, Any]) -> bool:
    lists = [body.get(name) for name in ("only", "ignore", "include", "not_recorded")]
    return (
        all(isinstance(items, list) and all(isinstance(item, str) for item in items) for items in lists)
        and all(isinstance(body.get(name), dict) for name in ("values", "subclass_fields"))
        and isinstance(body["record_format"], int)
    )


def opt_in_terms(table: FieldTable, terms: Iterable[str]) -> tuple[str, ...]:
    """Return the terms that ask for an opt-in kind.

    One that also covers older kinds, such as `hardware`, does not: it must mean what it did when it was written.
    """
    asking = []
    for term in terms:
        kinds = set(named_by(table, term).values()).difference(NEVER_LOCKED)
        if kinds <= set(OPT_IN):
            asking.append(term)
    return tuple(asking)


def lock_selection(table: FieldTable, only: Terms = (), ignore: Terms = (), include: Terms = ()) -> Selection:
    """Return the kinds that are locked by default unless `only` says otherwise, and those in `include`."""
    given = Selection.parse(table, only, ignore, include)
    terms = tuple(sorted({*(given.only or map(str, LOCKED_BY_DEFAULT)), *given.include}))
    require_lockable(table, terms)
    if UNUSED in given.ignore:
        raise NshenvError(
            "only a diff of watched runs can ignore what is unused; a check comes before the run"
        )
    return Selection(terms, given.ignore, opt_in_terms(table, terms))


def _warn_of_what_escapes(record: EnvironmentConfig, table: FieldTable, selection: Selection) -> None:
    """Warn of what the writer may think the lock holds, and it does not."""
    warn_of_absent_packages(selection, [record], "so the lock holds it as absent")
    warn_of_empty_kinds([record], table, selection.include, "so the lock holds none")
    unseen = [
        name
        for name, package in (record.python_packages or {}).items()
        if package.editable
        and package.git is None
        and selection.holds(("python_packages", name, "git"), Kind.CODE)
    ]
    if unseen:
        _log.warning(
            "The lock cannot hold the code of these editable installs, which git does not see: %s",
            listing(unseen),
        )


def make_lock(record: EnvironmentConfig, table: FieldTable, selection: Selection) -> Lock:
    """Return a lock that is fit to be written, or raise if the record does not know all that is selected."""

    def is_enforced(path: str) -> bool:
        return bool(selection.beneath(table, path, selection.enforces))

    for path, reason in failures(record).items():
        if is_enforced(path):
            raise NshenvError(
                f"cannot lock {path}, which could not be read: {reason}; "
                f"mend that, or leave it out with --ignore {path}"
            )
    if {VERSION_SUFFIXES, UNLISTED_PACKAGES} & {*(record.not_recorded or ())}:
        raise NshenvError(
            "this record's package list is inexact, so it cannot be locked; check against it instead"
        )
    lock = Lock.of(record, selection)
    if not lock.values:
        raise NshenvError("nothing to lock: the selection holds no significant field that has a value")
    _warn_of_what_escapes(record, table, selection)
    inexact = [path for path in lock.not_recorded if path.startswith("inputs.")]
    lacked = listing(filter(is_enforced, [*lacked_paths(record, table), *inexact]))
    if lacked:
        _log.warning("The record has no %s, so the lock does not hold that", lacked)
    return replace(lock, not_recorded=tuple(filter(is_enforced, lock.not_recorded)))


def asks_for_builds(terms: Iterable[str]) -> bool:
    """Return whether a user's options name the kind `builds`, or one of its fields."""
    parts = (part.strip() for term in terms for part in term.split(","))
    return any(part == Kind.BUILDS.value or part.endswith((".build", ".overwritten_by")) for part in parts)


def write_lock(
    path: PathLike,
    record: EnvironmentConfig | None = None,
    *,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    overwrite: bool = False,
    cls: type[EnvironmentConfig] = EnvironmentConfig,
) -> None:
    """Lock this environment, or `record`. The same environment gives the same bytes.

    Python, packages, platform and accelerator are locked unless `only` names other kinds or paths.
    `include` adds to them (`"code"`, `"inputs"`), and `ignore` takes away. `cls` captures the environment.
    """
    require_record_class(cls)
    only, include = as_list(only), as_list(include)
    if record is None:
        record = cls.from_current_environment(**options_for((), asks_for_builds([*only, *include])))
    record = formats.upgraded(record)
    table = table_of(EnvironmentConfig, [record])
    lock = make_lock(record, table, lock_selection(table, only, ignore, include))
    write_atomically(path, lock.to_bytes(), overwrite=overwrite)

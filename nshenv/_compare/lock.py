"""The lock file: the values that an environment must have, sealed with their digest."""

import json
import logging
from dataclasses import dataclass
from typing import Any

from .._model.knowledge import canonical_sha256, significant_values, unknown_paths
from .._model.markers import LOCKED_BY_DEFAULT, Kind
from .._model.selection import Selection, Terms, parse_terms, require_significant
from .._sections.root import EnvironmentConfig
from .._storage import documents, formats
from .._storage.load import LOCK_KIND
from .._system.errors import NshenvError
from .._system.files import PathLike, write_atomically
from .._system.text import listing
from .diff import selected_beneath, warn_of_absent_packages

LOCK_VERSION = 1

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Lock:
    selection: Selection
    """What is enforced. A selected path that is not in `values` must be absent."""
    values: dict[str, Any]
    not_recorded: tuple[str, ...]
    """Selected paths that were not looked at, and so are not enforced."""

    def enforces(self, term: str) -> bool:
        """Whether anything that a kind or a path pattern names is locked."""
        is_kind = term in set(map(str, Kind))
        return any(
            not is_kind or kind == term
            for kind in selected_beneath("*" if is_kind else term, self.selection).values()
        )

    def to_bytes(self) -> bytes:
        body = {
            "kind": LOCK_KIND,
            "schema_version": LOCK_VERSION,
            "only": self.selection.only,
            "ignore": self.selection.ignore,
            "not_recorded": self.not_recorded,
            "values": dict(sorted(self.values.items())),
        }
        return (json.dumps({**body, "sha256": canonical_sha256(body)}, indent=1) + "\n").encode()

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Lock":
        version = documents.format_version(document)
        if version and version > LOCK_VERSION:
            raise NshenvError(
                f"the lock has format {version}, which is newer than this nshenv; upgrade nshenv"
            )
        body = {key: value for key, value in document.items() if key not in ("sha256", "$schema")}
        terms = [body.get(name) for name in ("only", "ignore", "not_recorded")]
        is_sound = isinstance(body.get("values"), dict) and all(
            isinstance(items, list) and all(isinstance(item, str) for item in items) for items in terms
        )
        if not is_sound or canonical_sha256(body) != document.get("sha256"):
            raise NshenvError(
                "the lock does not match its digest, so it was edited or damaged; "
                "restore it, or write it again with `nshenv lock --force`"
            )
        selection = Selection(tuple(body["only"]), tuple(body["ignore"]))
        return cls(selection, body["values"], tuple(body["not_recorded"]))


def lock_selection(only: Terms = (), ignore: Terms = (), include: Terms = ()) -> Selection:
    """The kinds that are locked by default unless `only` says otherwise, and those in `include`."""
    given = Selection.parse(EnvironmentConfig, only, ignore)
    terms = {*(given.only or map(str, LOCKED_BY_DEFAULT)), *parse_terms(EnvironmentConfig, include)}
    require_significant(EnvironmentConfig, terms)
    return Selection(tuple(sorted(terms)), given.ignore)


def make_lock(record: EnvironmentConfig, selection: Selection) -> Lock:
    for problem in record.problems or ():
        if problem.field and selected_beneath(problem.field, selection):
            raise NshenvError(
                f"cannot lock {problem.field}, which could not be read: {problem.message}; "
                f"mend that, or leave it out with --ignore {problem.field}"
            )
    if any("<" in path for path in record.not_recorded or ()):
        raise NshenvError(
            "this record's package list is inexact, so it cannot be locked; check against it instead"
        )
    if not (values := significant_values(record, selection)):
        raise NshenvError("nothing to lock: the selection holds no significant field that has a value")
    warn_of_absent_packages(selection, [record], "so the lock holds it as absent")
    unseen = [
        name
        for name, package in (record.python_packages or {}).items()
        if package.editable
        and package.git is None
        and selection.holds(f"python_packages.{name}.git", Kind.CODE)
    ]
    if unseen:
        _log.warning(
            "The lock cannot hold the code of these editable installs, which git does not see: %s",
            listing(unseen),
        )
    unknown = tuple(path for path in unknown_paths(record) if selected_beneath(path, selection))
    return Lock(selection, values, unknown)


def write_lock(
    path: PathLike,
    record: EnvironmentConfig | None = None,
    *,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    overwrite: bool = False,
) -> None:
    """Lock this environment, or `record`. The same environment gives the same bytes.

    Python, packages, platform and accelerator are locked unless `only` names other kinds or paths.
    `include` adds to them (`"code"`, `"numerics"`), and `ignore` takes away.
    """
    selection = lock_selection(only, ignore, include)
    record = EnvironmentConfig.from_current_environment() if record is None else formats.upgraded(record)
    write_atomically(path, make_lock(record, selection).to_bytes(), overwrite=overwrite)

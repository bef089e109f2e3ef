"""The lock file: the values that an environment must have, sealed with their digest."""

import json
import logging
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from .._model.document import Document
from .._model.fields import FieldTable, declared_in
from .._model.markers import Kind
from .._model.paths import FieldPath, dotted
from .._sections.table import FIELDS
from .._storage import documents
from .._storage.facts import INEXACT_INPUT, Cause, Facts
from .._storage.run import RecordClass, Run, require_record_class
from .._storage.search import LOCK_KIND
from .._system.errors import NshenvError
from .._system.files import PathLike, write_atomically
from .._system.text import listing
from .fingerprint import canonical_sha256
from .rule import UNUSED, Rule, Terms, named_by, require_lockable, split_terms, warn_of_empty_terms

if TYPE_CHECKING:
    from .._sections.root import EnvironmentConfig

LOCK_VERSION = 3
LOCKED_BY_DEFAULT = ("accelerator", "builds", "packages", "platform", "python")
NEVER_LOCKED = ("run", Kind.RESULTS.value, Kind.CONTEXT.value, Kind.VOLATILE.value)
"""A check comes before the run, when nothing of it is known."""

# Versions 1 and 2 enforced these kinds only where `include` named them.
_ONCE_OPT_IN = (Kind.PARAMS, Kind.INPUTS, Kind.BUILDS, Kind.ROUNDING)

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Lock:
    """A lock's content. The names are the keys of its file."""

    record_format: int
    """Of the record that it was made from. A field that came later is not enforced."""
    only: list[str]
    ignore: list[str]
    """With `only`, what is enforced. An enforced path that is not in `values` must be absent."""
    not_recorded: list[str]
    """Chosen paths that were not looked at, and so are not enforced."""
    subclass_fields: dict[str, str]
    """The kind of each field that the record's class added. Another class's are not enforced."""
    values: dict[str, Any]
    holds_any_section: bool = field(default=False, repr=False)
    """Whether it also enforces each of our sections that a subclass holds, as version 1 did without listing them."""

    @property
    def rule(self) -> Rule:
        return Rule(tuple(self.only), tuple(self.ignore))

    def facts(self, other: FieldTable = FIELDS) -> Facts:
        """Return the lock as the record that it expects, beside one that has the `other` fields."""
        kinds = dict(self.subclass_fields)
        if self.holds_any_section:
            ours = {
                (path[-1], item.kind) for path, item in FIELDS.ours.items() if path[1:] and item.since == 1
            }
            for template, item in other.custom.items():
                if template[1:] and (template[-1], item.kind) in ours:
                    kinds[dotted(template)] = item.kind.value
        document: Document = {text.partition(".")[0]: {} for text in kinds}
        document["subclass_fields"] = {text: {"kind": kind} for text, kind in kinds.items()}
        table = FIELDS.extended(declared_in(document))
        for text, value in self.values.items():
            path = table.locate(text)
            if path is None:
                # A later release, or a subclass under version 1, had this field.
                path = tuple(text.split("."))
                document["subclass_fields"][text] = {"kind": Kind.PACKAGES.value}
            _put(document, path, value)
        for text in kinds:
            if "." not in text and text not in self.values:
                document[text] = None
        return Facts(document | {"schema_version": self.record_format, "not_recorded": self.not_recorded})

    def to_bytes(self) -> bytes:
        """Return the lock's file."""
        body = {"kind": LOCK_KIND, "schema_version": LOCK_VERSION, **vars(self)}
        del body["holds_any_section"]
        return (json.dumps({**body, "sha256": canonical_sha256(body)}, indent=1) + "\n").encode()

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Lock":
        """Return the lock in a file's JSON, or raise if it is too new or was altered."""
        version = documents.format_version(data) or 1
        if version > LOCK_VERSION:
            raise NshenvError(
                f"the lock has format {version}, which is newer than this nshenv; upgrade nshenv"
            )
        sealed = {key: value for key, value in data.items() if key not in ("sha256", "$schema")}
        body = {"record_format": 1, "include": [], "subclass_fields": {}, **sealed}
        if not _is_well_formed(body) or canonical_sha256(sealed) != data.get("sha256"):
            raise NshenvError(
                "the lock does not match its digest, so it was edited or damaged; "
                "restore it, or write it again with `nshenv lock --force`"
            )
        lock = cls(**{item.name: body[item.name] for item in fields(cls) if item.repr})
        return lock if version == LOCK_VERSION else upgrade_lock(lock, version, body["include"])


def _put(document: Document, path: FieldPath, value: Any) -> None:
    for step in path[:-1]:
        if not isinstance(document.get(step), dict):
            document[step] = {}
        document = document[step]
    document[path[-1]] = value


def _is_well_formed(body: dict[str, Any]) -> bool:
    for name in ("only", "ignore", "include", "not_recorded"):
        if not isinstance(body.get(name), list) or not all(isinstance(item, str) for item in body[name]):
            return False
    has_dicts = isinstance(body.get("values"), dict) and isinstance(body["subclass_fields"], dict)
    return has_dicts and isinstance(body["record_format"], int)


def upgrade_lock(lock: Lock, version: int, include: list[str]) -> Lock:
    """Return a lock of version 1 or 2 in today's terms, so that it enforces just what it did."""
    only = list(lock.only)
    ignore = list(lock.ignore)
    if version == 1:
        # A path also covered the keys that begin with it and a dot.
        only += [f"{term}.*" for term in lock.only if "." in term]
        ignore += [f"{term}.*" for term in lock.ignore if "." in term]
    table = lock.facts().table
    narrowed = list(include)
    for term in only:
        named = named_by(table, term)
        if not any(kind in _ONCE_OPT_IN for kind in named.values()):
            narrowed.append(term)
        elif term not in include:
            # `hardware` held the GPUs, and not the instruction sets.
            held = [path for path, kind in named.items() if kind.is_significant and kind not in _ONCE_OPT_IN]
            narrowed += map(dotted, held)
    # An input that was too large to hash was held to its samples alone.
    inexact = [path for path in lock.not_recorded if path.startswith("inputs.")]
    only = sorted(set(narrowed)) or only
    return replace(lock, only=only, ignore=ignore + inexact, holds_any_section=version == 1)


def lock_rule(table: FieldTable, only: Terms = (), ignore: Terms = (), include: Terms = ()) -> Rule:
    """Return the rule of a new lock: the default kinds unless `only` names others, and those in `include`."""
    given = Rule.parse(table, only, ignore, include)
    terms = tuple(sorted({*(given.only or LOCKED_BY_DEFAULT), *given.include}))
    require_lockable(table, [*terms, *(term for term in given.ignore if term == UNUSED)])
    return Rule(terms, given.ignore)


def asks_for_builds(only: Terms, ignore: Terms, include: Terms) -> bool:
    """Return whether a lock with these options may hold a package's build, which a capture reads only on request."""
    terms = [*(split_terms(only) or LOCKED_BY_DEFAULT), *split_terms(include)]
    may_name_builds = any(term == Kind.BUILDS or term.startswith(("python_packages", "*")) for term in terms)
    return may_name_builds and Kind.BUILDS not in split_terms(ignore)


def make_lock(run: Run, only: Terms = (), ignore: Terms = (), include: Terms = ()) -> Lock:
    """Return the lock of a record, or raise if the record does not know all that is chosen."""
    facts = run.facts
    rule = lock_rule(facts.table, only, ignore, include)
    enforced = rule.ignoring(*NEVER_LOCKED)
    gaps = [gap for pattern, gap in facts.gaps.items() if enforced.counted_beneath(facts.table, pattern)]
    values = {dotted(path): value for path, item, value in facts.known() if enforced.counts(path, item.kind)}
    for gap in gaps:
        # An input that is too large to hash is held to its time of change.
        inexact = INEXACT_INPUT.fullmatch(gap.name)
        if inexact and facts.value("inputs", inexact[1], "modified"):
            values[f"inputs.{inexact[1]}.modified"] = facts.value("inputs", inexact[1], "modified")
        elif gap.cause is Cause.FAILED:
            raise NshenvError(
                f"cannot lock {gap.name}, which could not be read: {gap.reason}; "
                f"mend that, or leave it out with --ignore {gap.name}"
            )
    if facts.has_cut_versions or ("python_packages",) in facts.partial:
        raise NshenvError(
            "this record's package list is inexact, so it cannot be locked; check against it instead"
        )
    if not values:
        raise NshenvError("nothing to lock: the selection holds no significant field that has a value")
    asked = Rule.parse(facts.table, only, (), include)
    warn_of_empty_terms([facts], asked, "so the lock holds it as absent")
    asked = Rule((*asked.only, *asked.include))
    lacked = [gap.name for gap in gaps if asked.only and asked.counted_beneath(facts.table, gap.name)]
    version = run.document.get("schema_version") or 1
    not_recorded = run.document.get("not_recorded") or ()
    if any(name not in not_recorded for name in lacked):
        _log.warning("The record has no %s, so the lock does not hold that", listing(lacked))
    return Lock(
        version,
        list(rule.only),
        list(rule.ignore),
        sorted({gap.name for gap in gaps}),
        dict(sorted((dotted(path), item.kind.value) for path, item in facts.table.custom.items())),
        dict(sorted(values.items())),
    )


def write_lock(
    path: PathLike,
    record: "EnvironmentConfig | None" = None,
    *,
    only: Terms = (),
    ignore: Terms = (),
    include: Terms = (),
    overwrite: bool = False,
    cls: RecordClass = None,
) -> None:
    """Lock this environment, or `record`. The same environment gives the same bytes.

    Python, packages and their builds, platform and accelerator are locked unless `only` names other kinds or
    paths. `include` adds to them (`"code"`, `"inputs"`), and `ignore` takes away. `cls` captures the environment.

    Example:
        nshenv.write_lock("env.lock", ignore="accelerator")
    """
    require_record_class(cls)
    terms = [split_terms(given) for given in (only, ignore, include)]
    run = Run.here(cls, builds=asks_for_builds(*terms)) if record is None else Run.of(record)
    write_atomically(path, make_lock(run, *terms).to_bytes(), overwrite=overwrite)

"""The digest of what a record knows of the fields that count."""

import hashlib
import json

from .._model.document import Document
from .._model.markers import Kind
from .._model.paths import dotted
from .._storage.facts import Facts
from .._storage.formats import upgraded
from .rule import Rule, Terms, require_lockable


def canonical_sha256(value: object) -> str:
    """Return the SHA-256 of JSON with sorted keys, no white space, and everything outside ASCII escaped."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def fingerprint_of(document: Document, only: Terms = (), ignore: Terms = ()) -> str:
    """Return the digest of the values that count, each in the spelling by which it is compared."""
    facts = Facts(upgraded(document))
    rule = Rule.parse(facts.table, only, ignore).ignoring(Kind.RESULTS.value)
    require_lockable(facts.table, rule.only)
    values = {}
    for path, field, value in facts.known():
        if rule.counts(path, field.kind):
            values[dotted(path)] = field.normalized(value)
    return canonical_sha256(values)

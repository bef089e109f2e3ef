"""What the converters of other tools' records share."""

import itertools
import re
from collections.abc import Iterable
from datetime import datetime, timezone
from typing import Any

from ..._model.paths import dotted
from ..._probes.params import flatten
from ..._secrets.redaction import redact_address
from ..._sections.table import FIELDS

Fields = dict[str, Any]

_KEYED = (".python_packages", ".conda.packages", ".params")


def _filled(value: Any, path: str) -> Iterable[str]:
    """Yield the paths that hold a value, with `*` for a name that is a key, or an index."""
    if isinstance(value, dict) and not path.startswith(".params."):
        for key, item in value.items():
            yield from _filled(item, f"{path}.{'*' if path in _KEYED else key}")
    elif path == ".hardware.gpus" and value:
        yield from (inner for item in value for inner in _filled(item, f"{path}.*"))
    elif value is not None or path == ".params.*":
        yield path[1:]


def _prefixes(path: str) -> Iterable[str]:
    """Yield `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return itertools.accumulate(path.split("."), lambda above, step: f"{above}.{step}")


def with_gaps_named(fields: Fields, *, absent: Iterable[str] = (), unusable: Iterable[str] = ()) -> Fields:
    """Return a record's fields, with every path that they do not fill listed in `not_recorded`.

    `absent` names the nulls that do mean absent; `unusable`, values that cannot be compared with ours.
    """
    held = {*_filled(fields, ""), *absent}
    holds_something = {prefix for path in held for prefix in _prefixes(path)}
    missing = set(unusable)
    for template in map(dotted, FIELDS.ours):
        missing.add(next((prefix for prefix in _prefixes(template) if prefix not in holds_something), ""))
    bookkeeping = {
        "schema_version": FIELDS.format,
        "problems": [],
        "not_recorded": [],
        "subclass_fields": None,
    }
    return {**fields, **bookkeeping, "not_recorded": sorted(missing - {"", *bookkeeping})}


def parse_platform(text: str) -> Fields:
    """Return fields of the `linux` section from `platform.platform()`, such as `Linux-6.1.0-x86_64-with-glibc2.36`."""
    match = re.fullmatch(r"Linux-(.+)-(\w+)-with(?:-glibc([0-9.]+)|-.*)?", text[:500])
    if match:
        libc = f"glibc {match[3]}" if match[3] else None
        return {"system": "Linux", "release": match[1], "machine": match[2], "libc": libc}
    return {"system": {"macOS": "Darwin", "Windows": "Windows", "Linux": "Linux"}.get(text.partition("-")[0])}


def in_utc(text: str | None) -> datetime | None:
    """Return a time in ISO 8601. Trackers leave out the zone, and mean UTC."""
    if not text:
        return None
    moment = datetime.fromisoformat(text.removesuffix("Z"))
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def parameters(config: Fields | None) -> Fields | None:
    """Return a tracker's hyperparameters as a record has them, with credentials masked."""
    values, _failures = flatten(config or {})
    return values or None


def checkout(commit: str | None, remote: str | None, **more: Any) -> Fields | None:
    """Return the `git` section for a commit; None if a tool names none."""
    fields = {"is_git_repo": True, "commit_hash": commit, "remote_url": redact_address(remote or "") or None}
    return fields | more if commit else None


def outcome(tool: str, started: datetime | None, ended: datetime | None, failure: str | None) -> Fields:
    """Return the `run` section for a tracker's run. One that failed, in whichever way, gets exit code 1."""
    exit_code = 0 if ended else None
    unseen = [f"only {tool} recorded it"]
    return {
        "started_at": started,
        "ended_at": ended,
        "exit_code": 1 if failure else exit_code,
        "error": failure,
        "unseen": unseen,
    }


def host_gpus(gpus: list[Fields]) -> tuple[Fields, list[str]]:
    """Return `hardware` fields for all of a host's GPUs, and those of them that cannot be compared.

    The run may have seen only some. If all are of one model, the first one's name holds all the same.
    """
    is_one_model = len({gpu["name"] for gpu in gpus}) == 1
    unusable = ["hardware.gpu_count", "hardware.gpus.[1-9]*" if is_one_model else "hardware.gpus"]
    return ({"gpu_count": len(gpus), "gpus": gpus}, unusable) if gpus else ({}, [])

"""What the converters of other tools' records share."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from packaging.utils import canonicalize_name

from ..._model.document import UNLISTED_PACKAGES
from ..._model.paths import FieldPath, dotted
from ..._probes.params import flatten
from ..._regex import regex
from ..._secrets.redaction import redact_address
from ..._sections.table import FIELDS
from ..values import last_numbers

Fields = dict[str, Any]

CONDITIONAL_PIN = regex(r"python_packages\.([\w-]+)\.\(one of (.+)\)")
"""In `not_recorded`, the versions that a list allows a package which need not be installed."""


def with_gaps_named(fields: Fields, *, absent: Collection[str] = (), unusable: Iterable[str] = ()) -> Fields:
    """Return a record's fields, with every path that they do not fill listed in `not_recorded`.

    `absent` names the nulls that do mean absent; `unusable`, values that cannot be compared with ours.
    """
    bookkeeping = {
        "schema_version": FIELDS.format,
        "problems": [],
        "not_recorded": [],
        "subclass_fields": None,
    }

    def is_unknown_if_null(path: FieldPath, _: object) -> bool:
        return path[0] not in bookkeeping and not any(
            f"{text}.".startswith(f"{dotted(path)}.") for text in absent
        )

    missing = FIELDS.lacked_by(fields, is_unknown_if_null)
    return {**fields, **bookkeeping, "not_recorded": sorted({*missing, *unusable})}


@dataclass
class PackageList:
    """Collects a record's `python_packages`."""

    is_partial: bool = False
    packages: dict[str, Fields] = field(default_factory=dict)
    _unknown: set[str] = field(default_factory=set)
    _versions: dict[str, set[str | None]] = field(default_factory=dict)
    _conditional: set[str] = field(default_factory=set)

    def add(self, name: str, version: str | None = None, url: str | None = None, **more: object) -> None:
        """Add a package. One that is listed with two versions has no known one."""
        key = str(canonicalize_name(name))
        fields = {"version": version, "url": url and redact_address(url), **more}
        if self.packages.setdefault(key, fields) != fields:
            self.packages[key] = {}
        self._versions.setdefault(key, set()).add(version)

    def add_conditional(self, name: str, version: str | None) -> None:
        """Add a package that only some environments get, as under a marker. Others may get another version."""
        key = str(canonicalize_name(name))
        if self.packages.setdefault(key, {"version": None}).get("version"):
            self.packages[key] = {}
        self._conditional.add(key)
        self._unknown.add(key)
        self._versions.setdefault(key, set()).add(version)

    def leave_open(self, paths: Iterable[str]) -> None:
        """Note packages, or fields of them, of which the list says nothing."""
        self._unknown.update(paths)

    def may_omit_installers(self) -> None:
        """Note that pip and its tools may be installed though they are not listed, as in a freeze or a lock."""
        self.leave_open({"pip", "setuptools", "wheel"} - self.packages.keys())

    def unusable(self) -> list[str]:
        """Return the paths for `with_gaps_named`."""
        versionless = (f"{name}.version" for name, item in self.packages.items() if not item.get("version"))
        unread = (f"{name}.commit" for name, item in self.packages.items() if not item)
        paths = [f"python_packages.{path}" for path in (*self._unknown, *versionless, *unread)]
        for name in self._conditional:
            if None not in self._versions[name]:
                paths.append(
                    f"python_packages.{name}.(one of {' '.join(sorted(map(str, self._versions[name])))})"
                )
        # No tool spells a URL as a record does.
        return [*paths, "python_packages.*.url", *([UNLISTED_PACKAGES] if self.is_partial else [])]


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


def outcome(
    tool: str, started: datetime | None, ended: datetime | None, failure: str | None, metrics: Fields
) -> Fields:
    """Return the `run` section for a tracker's run. One that failed, in whichever way, gets exit code 1."""
    exit_code = 0 if ended else None
    unseen = [f"only {tool} recorded it"]
    return {
        "started_at": started,
        "ended_at": ended,
        "exit_code": 1 if failure else exit_code,
        "error": failure,
        "unseen": unseen,
        "metrics": last_numbers(metrics) or None,
    }


def host_gpus(gpus: list[Fields]) -> tuple[Fields, list[str]]:
    """Return `hardware` fields for all of a host's GPUs, and those of them that cannot be compared.

    The run may have seen only some. If all are of one model, the first one's name holds all the same.
    """
    is_one_model = len({gpu["name"] for gpu in gpus}) == 1
    unusable = ["hardware.gpu_count", "hardware.gpus.[1-9]*" if is_one_model else "hardware.gpus"]
    return ({"gpu_count": len(gpus), "gpus": gpus}, unusable) if gpus else ({}, [])

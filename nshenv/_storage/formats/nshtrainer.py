"""nshtrainer's record, which has our field names and so validates as it is."""

from typing import TypeVar

from packaging.utils import canonicalize_name

from ..._model.knowledge import VERSION_SUFFIXES
from ..._secrets.redaction import redact_address
from ..._sections.root import EnvironmentConfig
from .conversion import with_gaps_named

_Record = TypeVar("_Record", bound=EnvironmentConfig)


def upgraded(record: _Record) -> _Record:
    """Return a record of nshtrainer's with its quirks mended, and any other as it is."""
    has_our_fields = record.schema_version or record.captured_at or record.not_recorded is not None
    if has_our_fields or not (record.python_executable and record.python_path):
        return record
    fields = record.model_dump(mode="json")
    # The last three are read in another way here.
    unusable = [
        VERSION_SUFFIXES,
        *(f"python_packages.*.{name}" for name in ("author", "license", "requires")),
    ]
    packages = {}
    for name, package in (fields["python_packages"] or {}).items():
        if (package["path"] or "").endswith("_vendor"):
            # setuptools' private copy, which took the place of the installed one if there was one.
            unusable.append(f"python_packages.{canonicalize_name(name)}")
        else:
            packages[canonicalize_name(name)] = package
    fields["python_packages"] = packages or None
    linux, hardware, git = fields["linux"], fields["hardware"], fields["git"]
    if linux:
        linux |= {"uptime": None, "processor": None}
    if hardware:
        hardware |= {name: None for name, value in hardware.items() if "frequency" in name and not value}
    if git and git["remote_url"]:
        git["remote_url"] = redact_address(git["remote_url"])
    return type(record).model_validate(
        with_gaps_named(fields, absent=("seed", "seed_workers"), unusable=unusable)
    )

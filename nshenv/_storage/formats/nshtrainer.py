"""nshtrainer's record, which has our field names and so validates as it is."""

import copy

from packaging.utils import canonicalize_name

from ..._model.document import VERSION_SUFFIXES, Document
from ..._secrets.redaction import redact_address
from .conversion import with_gaps_named


def is_nshtrainers(document: Document) -> bool:
    """Return whether a record describes a Python, and has none of the fields by which nshenv marks its own."""
    is_marked = any(
        document.get(name) is not None for name in ("schema_version", "captured_at", "not_recorded")
    )
    return not is_marked and bool(document.get("python_executable") and document.get("python_path"))


def upgraded(document: Document) -> Document:
    """Return a record of nshtrainer's with its quirks mended, and any other as it is."""
    if not is_nshtrainers(document):
        return document
    fields = copy.deepcopy(document)
    # The last three are read in another way here.
    unusable = [
        VERSION_SUFFIXES,
        *(f"python_packages.*.{name}" for name in ("author", "license", "requires")),
    ]
    packages = {}
    for name, package in (fields.get("python_packages") or {}).items():
        if (package.get("path") or "").endswith("_vendor"):
            # setuptools' private copy, which took the place of the installed one if there was one.
            unusable.append(f"python_packages.{canonicalize_name(name)}")
        else:
            packages[canonicalize_name(name)] = package
    fields["python_packages"] = packages or None
    linux = fields.get("linux")
    hardware = fields.get("hardware")
    git = fields.get("git")
    if linux:
        linux |= {"uptime": None, "processor": None}
    if hardware:
        hardware |= {name: None for name, value in hardware.items() if "frequency" in name and not value}
    if git and git.get("remote_url"):
        git["remote_url"] = redact_address(git["remote_url"])
    return with_gaps_named(fields, absent=("seed", "seed_workers"), unusable=unusable)

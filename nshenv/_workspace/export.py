"""A record's packages as a conda environment."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from .._secrets.redaction import MASK
from .._sections.root import EnvironmentConfig, version_number
from .._storage.requirements import (
    Export,
    Requirement,
    exported_file,
    notes_of,
    pip_lines,
    requirements_of,
)
from .._storage.save import to_document
from .._system.untrusted import require_safe_value


def _channel(url: str) -> str:
    return re.sub(
        r"/(noarch|(linux|osx|win)-\w+)/?$", "", require_safe_value(url, "channel", "a conda channel")
    )


def is_from_conda(record: EnvironmentConfig, name: str) -> bool:
    """Return whether conda installed one of a record's Python packages. Some of its packages name no installer."""
    packages = (record.conda.packages if record.conda is not None else None) or {}
    installer = (record.python_packages or {})[name].installer or ("conda" if name in packages else None)
    return bool(packages) and installer == "conda"


def conda_specs(record: EnvironmentConfig) -> tuple[list[str], list[str]]:
    """Return the channels and the exact packages of a record's conda environment; with none, its Python."""
    packages = (record.conda.packages if record.conda is not None else None) or {}
    specs = [
        "=".join(
            require_safe_value(value, what, f"conda.packages.{name}")
            for value, what in ((name, "name"), (package.version, "version"), (package.build, "name"))
            if value
        )
        for name, package in sorted(packages.items())
    ]
    if not packages:
        version = require_safe_value(
            version_number(record.python_version or "3"), "version", "python_version"
        )
        specs = [f"python={version}"]
    channels = dict.fromkeys(_channel(package.channel) for package in packages.values() if package.channel)
    return list(channels or ["conda-forge"]), specs


def token_notes(record: EnvironmentConfig) -> list[str]:
    """Return a note on each of a record's conda channels whose token was masked."""
    channels, _ = conda_specs(record)
    return [f"the channel {url} needs its token" for url in channels if MASK in url]


def as_conda(record: EnvironmentConfig, restored: Mapping[str, str] | None = None) -> Export:
    """Return a file for `conda env create`. `restored` has the lines for packages that come from restored code."""
    by_pip = [
        Requirement(item.name, restored[item.name]) if restored and item.name in restored else item
        for item in requirements_of(to_document(record))
        if not is_from_conda(record, item.name)
    ]
    channels, specs = conda_specs(record)
    specs += ["pip"] if by_pip and not any(spec.startswith("pip=") for spec in specs) else []
    notes = notes_of(to_document(record), by_pip) + token_notes(record)
    name = Path((record.conda.name if record.conda is not None else None) or "restored").name
    # JSON strings are valid YAML, whatever they hold.
    lines = [
        f"name: {json.dumps(name)}",
        "channels:",
        *(f"  - {json.dumps(channel)}" for channel in channels),
    ]
    lines += ["dependencies:", *(f"  - {json.dumps(spec)}" for spec in specs)]
    lines += ["  - pip:", *(f"      - {json.dumps(line)}" for line in pip_lines(by_pip))] if by_pip else []
    return exported_file("Install with: conda env create -p PREFIX -f FILE", notes, lines)

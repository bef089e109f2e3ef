"""A record's packages as a conda environment, or as a `pylock.toml` (PEP 751) with files and hashes."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from .._probes.interpreter import version_number
from .._regex import regex
from .._secrets.redaction import MASK, redact_address
from .._sections.root import EnvironmentConfig
from .._storage.formats.conda_export import channels_in
from .._storage.formats.pylock import parsed
from .._storage.requirements import (
    OWN_NAME,
    Export,
    Requirement,
    exported_file,
    notes_of,
    pip_lines,
    requirements_of,
)
from .._storage.run import Run
from .._system.arguments import require_safe_value
from .._system.errors import NshenvError
from .._system.text import listing
from .._system.toml import loads
from .installers import run_tool

_PLATFORM_OF_CHANNEL = regex(r"/(noarch|(linux|osx|win)-\w+)/?$")


def python_version_of(record: EnvironmentConfig) -> str:
    """Return the recorded version of Python, checked; "3" if there is none."""
    return require_safe_value(version_number(record.python_version or "3"), "version", "python_version")


def is_from_conda(record: EnvironmentConfig, name: str) -> bool:
    """Return whether conda installed one of a record's Python packages. Some of its packages name no installer."""
    packages = {} if record.conda is None else record.conda.packages or {}
    installer = (record.python_packages or {})[name].installer
    if installer:
        return installer == "conda" and bool(packages)
    return name in packages


def conda_specs(run: Run) -> tuple[list[str], list[str]]:
    """Return the channels and the exact packages of a record's conda environment; with none, its Python."""
    record = run.record
    packages = {} if record.conda is None else record.conda.packages or {}
    specs = []
    channels = []
    if run.file and not all(package.channel for package in packages.values()):
        channels = [require_safe_value(name, "channel", "a conda channel") for name in channels_in(run.file)]
    for name, package in packages.items():
        parts = ((name, "name"), (package.version, "version"), (package.build, "name"))
        field = f"conda.packages.{name}"
        specs.append("=".join(require_safe_value(value, what, field) for value, what in parts if value))
        if package.channel:
            url = require_safe_value(package.channel, "channel", "a conda channel")
            channels.append(_PLATFORM_OF_CHANNEL.sub("", url))
    python = f"python={python_version_of(record)}"
    return list(dict.fromkeys(channels)) or ["conda-forge"], sorted(specs) or [python]


def token_notes(run: Run) -> list[str]:
    """Return a note on each of a record's conda channels whose token was masked."""
    channels, _ = conda_specs(run)
    return [f"the channel {url} needs its token" for url in channels if MASK in url]


def as_conda(run: Run, restored: Mapping[str, str] | None = None) -> Export:
    """Return a file for `conda env create`. `restored` has the lines for packages that come from restored code."""
    record = run.record
    by_pip = []
    for item in requirements_of(run.document):
        if restored and item.name in restored:
            by_pip.append(Requirement(item.name, restored[item.name]))
        elif not is_from_conda(record, item.name):
            by_pip.append(item)
    channels, specs = conda_specs(run)
    if by_pip and not any(spec.startswith("pip=") for spec in specs):
        specs.append("pip")
    name = None if record.conda is None else record.conda.name
    # JSON strings are valid YAML, whatever they hold.
    lines = [f"name: {json.dumps(Path(name or 'restored').name)}"]
    lines += ["channels:", *(f"  - {json.dumps(channel)}" for channel in channels)]
    lines += ["dependencies:", *(f"  - {json.dumps(spec)}" for spec in specs)]
    if by_pip:
        lines += ["  - pip:", *(f"      - {json.dumps(line)}" for line in pip_lines(by_pip))]
    notes = notes_of(run.document, by_pip) + token_notes(run)
    return exported_file("Install with: conda env create -p PREFIX -f FILE", notes, lines)


def _resolve(record: EnvironmentConfig, requirements: list[Requirement]) -> str:
    """Return the lock that uv or pip makes of exact requirements."""
    if uv := shutil.which("uv"):
        command = [uv, "pip", "compile", "--no-header", "--quiet", "--index-strategy=unsafe-first-match"]
        command += ["--python-version", python_version_of(record).removesuffix("t"), "requirements.in"]
    else:
        command = [sys.executable, "-m", "pip", "lock", "-r", "requirements.in"]
    with tempfile.TemporaryDirectory(prefix="nshenv-") as name:
        folder = Path(name)
        (folder / "requirements.in").write_text("\n".join(pip_lines(requirements)) + "\n")
        complaint = run_tool([*command, "--no-deps", "-o", "pylock.toml"], "uv" if uv else "pip lock", folder)
        if complaint:
            raise NshenvError(
                f"no pylock was written; it needs uv or pip 25.1, and every package on an index. {complaint}"
            )
        text = (folder / "pylock.toml").read_text()
    # A local path is spelled from where the lock lay.
    text = re.sub(r'(?<=\bpath = ")\.\.?/[^"]*', lambda path: os.path.normpath(folder / path[0]), text)
    return re.sub(r'(?<=")\w+://[^"]*@[^"]*', lambda url: redact_address(url[0]), text)


def as_pylock(run: Run) -> Export:
    """Return a valid lock of the recorded versions, or raise if a package cannot be given with files and hashes."""
    requirements = requirements_of(run.document)
    lacking = [item for item in requirements if not item.line and item.name != OWN_NAME]
    if lacking:
        reasons = "; ".join(notes_of(run.document, lacking))
        raise NshenvError(f"no pylock was written, as no installer can get these: {reasons}")
    text = _resolve(run.record, requirements)
    try:
        locked = {str(canonicalize_name(item.name)): item.version for item in parsed(loads(text)).packages}
    except (NshenvError, ValueError) as error:
        raise NshenvError(f"the installer's lock cannot be used: {error}") from None
    wrong = []
    for name in (item.name for item in requirements if item.line):
        version = Version((run.record.python_packages or {})[name].version or "0")
        if name not in locked or locked[name] not in (None, version):
            wrong.append(name)
    if wrong:
        raise NshenvError(f"the installer did not resolve the recorded version of {listing(wrong)}")
    return Export(text, notes_of(run.document, requirements))

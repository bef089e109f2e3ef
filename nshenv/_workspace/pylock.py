"""A record's packages as a `pylock.toml` (PEP 751), with the files and hashes that an installer resolves."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from packaging.utils import canonicalize_name

from .._secrets.redaction import redact_address
from .._sections.root import EnvironmentConfig, version_number
from .._storage.formats.pylock import parsed
from .._storage.requirements import (
    OWN_NAME,
    Export,
    notes_of,
    pip_lines,
    requirements_of,
)
from .._storage.save import to_document
from .._system.errors import NshenvError
from .._system.text import listing
from .._system.toml import loads
from .._system.untrusted import require_safe_value
from . import installer


def _command(record: EnvironmentConfig) -> list[str]:
    """Return the command that writes `pylock.toml` for the exact packages in `requirements.in`."""
    uv = shutil.which("uv")
    if uv is None:
        return [
            sys.executable,
            "-m",
            "pip",
            "lock",
            "--no-deps",
            "-r",
            "requirements.in",
            "-o",
            "pylock.toml",
        ]
    version = require_safe_value(version_number(record.python_version or "3"), "version", "python_version")
    options = ["--no-deps", "--no-header", "--quiet", "--python-version", version.removesuffix("t")]
    return [
        uv,
        "pip",
        "compile",
        *options,
        "--index-strategy=unsafe-first-match",
        "-o",
        "pylock.toml",
        "requirements.in",
    ]


def _require_valid(text: str, versions: dict[str, str | None]) -> None:
    """Raise unless a lock is valid, and has each package at its recorded version."""
    from packaging.version import Version

    try:
        locked = {str(canonicalize_name(item.name)): item.version for item in parsed(loads(text)).packages}
    except (NshenvError, ValueError) as error:
        raise NshenvError(f"the installer's lock cannot be used: {error}") from None
    wrong = [
        name
        for name, version in versions.items()
        if name not in locked or locked[name] not in (None, Version(version or "0"))
    ]
    if wrong:
        raise NshenvError(f"the installer did not resolve the recorded version of {listing(wrong)}")


def as_pylock(record: EnvironmentConfig) -> Export:
    """Return the lock, or raise if a package cannot be given with its files and hashes."""
    requirements = requirements_of(to_document(record))
    lacking = [item for item in requirements if not item.line and item.name != OWN_NAME]
    if lacking:
        raise NshenvError(
            f"no pylock was written, as no installer can get these: {'; '.join(notes_of(to_document(record), lacking))}"
        )
    with tempfile.TemporaryDirectory(prefix="nshenv-") as name:
        folder = Path(name)
        (folder / "requirements.in").write_text("\n".join(pip_lines(requirements)) + "\n")
        command = _command(record)
        complaint = installer.run_tool(command, "uv" if "compile" in command else "pip lock", folder)
        if complaint:
            raise NshenvError(
                f"no pylock was written; it needs uv or pip 25.1, and every package on an index. {complaint}"
            )
        text = (folder / "pylock.toml").read_text()
        # A local path is spelled from where the lock lay.
        text = re.sub(r'(?<=\bpath = ")\.\.?/[^"]*', lambda path: os.path.normpath(folder / path[0]), text)
    text = re.sub(r'(?<=")\w+://[^"]*@[^"]*', lambda url: redact_address(url[0]), text)
    packages = record.python_packages or {}
    _require_valid(text, {item.name: packages[item.name].version for item in requirements if item.line})
    return Export(text, notes_of(to_document(record), requirements))

"""A record's packages as lines that pip installs. The record is untrusted, so each value is checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .._code.code_rule import EXPORT_HEADER
from .._model.document import NOTES_ON_PACKAGES
from .._probes.metadata import local_path
from .._regex import regex
from .._secrets.redaction import MASK
from .._system.arguments import require_safe_value
from .._system.errors import NshenvError
from .._system.text import printable

OWN_NAME = "nshenv"

_TORCH_INDEX = "https://download.pytorch.org/whl"
_ON_TORCH_INDEX = regex(r"torch(vision|audio|text|data|ao|rec|codec|tune|-tensorrt)?|xformers|fbgemm-gpu.*")
_ONLY_ON_TORCH_INDEX = regex(r"pytorch-triton(-rocm|-xpu)?|triton-(rocm|xpu)")
_OF_THE_SYSTEM = "/usr/lib/python3/dist-packages"
_TORCH_BUILD = regex(r"\+(cpu|cu[0-9]+|rocm[0-9.]+|xpu)$")


@dataclass(frozen=True)
class Requirement:
    name: str
    line: str | None
    """None if the record gives nothing to install it from."""
    index: str | None = None
    """An index that it needs."""
    note: str | None = None
    """Why it may not install, or not as it was."""


@dataclass
class Export:
    text: str
    notes: list[str] = field(default_factory=list)


def _torch_index(torch_version: str) -> str | None:
    """Return the index of PyTorch's that has a build such as `2.4.0+cu121`; None for a version with no such ending."""
    build = _TORCH_BUILD.search(torch_version)
    return f"{_TORCH_INDEX}/{'nightly/' if '.dev' in torch_version else ''}{build[1]}" if build else None


def _vcs_line(name: str, url: str, commit: str, subdirectory: str | None) -> str:
    if not re.match(r"(hg|svn|bzr)\+", url):
        url = f"git+{url}"
    fragment = [f"subdirectory={quote(subdirectory)}"] if subdirectory else []
    if url.startswith("git+file:"):
        # Before version 24, pip refuses `name @ git+file:///...` for having no host.
        return f"{url}@{commit}#" + "&".join([f"egg={name}", *fragment])
    return "#".join([f"{name} @ {url}@{commit}", *fragment])


def _as_url(remote: str) -> str:
    """Return a git remote as a URL, since pip takes neither a bare path nor `user@host:path`."""
    if "://" in remote:
        return remote
    if Path(remote).is_absolute():
        return Path(remote).as_uri()
    return "ssh://" + re.sub(":/?", "/", remote, count=1)


def folder_within(package: Mapping[str, Any], root: Path | str | None, name: str) -> str | None:
    """Return a package's folder within the checkout at `root`; None if it was not installed from there."""
    folder = local_path(package.get("url"))
    if folder is None or root is None or package.get("commit"):
        return None
    folder /= package.get("subdirectory") or ""
    # The URL may reach the checkout through a link.
    for spelling in (folder, folder.resolve()):
        if spelling.is_relative_to(root):
            within = spelling.relative_to(root).as_posix()
            return require_safe_value(within, "subdirectory", f"python_packages.{name}.url")
    return None


def _from_checkout(name: str, package: Mapping[str, Any]) -> Requirement | None:
    git = package.get("git") or {}
    if not git.get("commit_hash"):
        return None
    within = folder_within(package, git.get("root"), name)
    if within is None:
        return None
    path = f"python_packages.{name}.git"
    notes = []
    if git.get("changes_sha256"):
        notes.append("its uncommitted changes are not included")
    if git.get("remote_url") and git.get("is_pushed"):
        source = require_safe_value(git["remote_url"], "remote", f"{path}.remote_url")
    else:
        source = require_safe_value(git["root"], "remote", f"{path}.root")
        notes.append(f"its commit was not pushed, so it installs only from {source}")
    url = require_safe_value(_as_url(source), "url", path)
    commit = require_safe_value(git["commit_hash"], "commit", f"{path}.commit_hash")
    line = _vcs_line(name, url, commit, None if within == "." else within)
    return Requirement(name, line, note="; ".join(notes) or None)


def _from_url(name: str, package: Mapping[str, Any]) -> Requirement:
    path = f"python_packages.{name}"
    url = require_safe_value(package["url"], "url", f"{path}.url")
    within = package.get("subdirectory")
    if within:
        require_safe_value(within, "subdirectory", f"{path}.subdirectory")
    if from_checkout := _from_checkout(name, package):
        return from_checkout
    if MASK in url:
        return Requirement(name, None, note=f"its URL needs a credential that was not recorded: {url}")
    local = local_path(url)
    if local and not local.exists():
        return Requirement(name, None, note=f"it was installed from {local}, which does not exist here")
    note = f"it installs only from {local}" if local else None
    if package.get("commit"):
        commit = require_safe_value(package["commit"], "revision", f"{path}.commit")
        return Requirement(name, _vcs_line(name, url, commit, within), note=note)
    if within:
        url += f"#subdirectory={quote(within)}"
    return Requirement(name, f"{name} @ {url}", note=note)


def requirement_of(name: str, package: Mapping[str, Any], torch_version: str = "") -> Requirement:
    """Return how a recorded package can be installed, or why it cannot."""
    from packaging.version import Version

    path = f"python_packages.{name}"
    require_safe_value(name, "name", path)
    require_safe_value(package.get("name") or name, "name", f"{path}.name")
    version = package.get("version")
    if version:
        require_safe_value(version, "version", f"{path}.version")
    if package.get("url"):
        return _from_url(name, package)
    if name == OWN_NAME:
        return Requirement(name, None, note="it is on no index; install it from a clone")
    if package.get("path") == _OF_THE_SYSTEM:
        note = "the system's package manager installed it, and an index may have another"
        return Requirement(name, None, note=note)
    if version is None:
        return Requirement(name, None, note="the record does not give its version")
    try:
        parsed = Version(version)
    except ValueError:
        return Requirement(name, None, note=f"no installer accepts its version, {version}")
    line = f"{name}=={version}"
    if _ONLY_ON_TORCH_INDEX.fullmatch(name):
        return Requirement(name, line, _torch_index(torch_version) or _TORCH_INDEX)
    if _ON_TORCH_INDEX.fullmatch(name) and _torch_index(version):
        return Requirement(name, line, _torch_index(version))
    if parsed.local:
        return Requirement(
            name, line, note="it is a special build, which only its makers' own index has, if any"
        )
    return Requirement(name, line)


def requirements_of(document: Mapping[str, Any]) -> list[Requirement]:
    """Return a requirement for each of a record's packages, by name."""
    packages = document.get("python_packages")
    if packages is None:
        raise NshenvError("the record holds no list of packages")
    imported_torch = document.get("torch") or {}
    torch_version = imported_torch.get("version") or packages.get("torch", {}).get("version") or ""
    return [requirement_of(name, packages[name], torch_version) for name in sorted(packages)]


def notes_of(document: Mapping[str, Any], requirements: list[Requirement]) -> list[str]:
    """Return the reasons why a list may not give the recorded packages."""
    notes = [f"{item.name}: {item.note}" for item in requirements if item.note]
    failed = [problem.get("field") or "" for problem in document.get("problems") or ()]
    for path in dict.fromkeys(failed):
        if path.startswith("python_packages"):
            notes.append(f"{path} could not be read")
    for mark, note in NOTES_ON_PACKAGES.items():
        if mark in (document.get("not_recorded") or ()):
            notes.append(note)
    return [printable(note) for note in notes]


def pip_lines(requirements: list[Requirement]) -> list[str]:
    """Return the lines of a requirements file: the extra indexes, then the packages."""
    indexes = sorted({item.index for item in requirements if item.index})
    lines = [f"--extra-index-url {index}" for index in indexes]
    return lines + [item.line for item in requirements if item.line]


def exported_file(header: str, notes: list[str], lines: list[str]) -> Export:
    """Return a file that begins with nshenv's mark, `header` and the notes as comments."""
    # A backslash would join the next line to the comment.
    comments = [f"# {note}".rstrip("\\") for note in notes]
    return Export("\n".join([f"{EXPORT_HEADER}. {header}", *comments, *lines, ""]), notes)


def _with_version_comment(item: Requirement, package: Mapping[str, Any]) -> Requirement:
    """Return a requirement by URL under a comment that gives its version, as `pip freeze` does for some."""
    if not (item.line and package.get("url") and package.get("version")):
        return item
    kind = "Editable install" if package.get("editable") else "Install"
    return replace(item, line=f"# {kind} ({item.name}=={package['version']})\n{item.line}")


def as_requirements(document: Mapping[str, Any]) -> Export:
    """Return a record's packages as a requirements file."""
    requirements = requirements_of(document)
    notes = notes_of(document, requirements)
    if document.get("conda") is not None:
        notes.append("this is a conda environment, some of whose packages no index has; see --format conda")
    described = [_with_version_comment(item, document["python_packages"][item.name]) for item in requirements]
    return exported_file("Install with: pip install --no-deps -r FILE", notes, pip_lines(described))

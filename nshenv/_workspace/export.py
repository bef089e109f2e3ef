"""A record's packages as a list that installs."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote

from .._code.code_rule import EXPORT_HEADER
from .._model.knowledge import NOTES_ON_PACKAGES, failed_paths
from .._probes.distributions import local_path
from .._secrets.own_secrets import MASK
from .._sections.packages import EnvironmentPackageConfig
from .._sections.root import EnvironmentConfig, version_number
from .._system.errors import NshenvError
from .._system.text import printable
from .untrusted import require_safe_value
from .wheels import OWN_NAME

_TORCH_INDEX = "https://download.pytorch.org/whl"
_ON_TORCH_INDEX = re.compile(
    r"torch(vision|audio|text|data|ao|rec|codec|tune|-tensorrt)?|xformers|fbgemm-gpu.*"
)
_ONLY_ON_TORCH_INDEX = re.compile(r"pytorch-triton(-rocm|-xpu)?|triton-(rocm|xpu)")
_OF_THE_SYSTEM = "/usr/lib/python3/dist-packages"
_TORCH_BUILD = re.compile(r"\+(cpu|cu[0-9]+|rocm[0-9.]+|xpu)$")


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


def _vcs_line(name: str, url: str, commit: str, subdirectory: str | None) -> str:
    system = "" if re.match(r"(hg|svn|bzr)\+", url) else "git+"
    within = [f"subdirectory={quote(subdirectory)}"] if subdirectory else []
    if url.startswith("file:"):
        # Before version 24, pip refuses `name @ git+file:///...` for having no host.
        return f"{system}{url}@{commit}#{'&'.join([f'egg={name}', *within])}"
    return "#".join([f"{name} @ {system}{url}@{commit}", *within])


def _as_url(remote: str) -> str:
    """pip takes neither a bare path nor `user@host:path`."""
    if "://" in remote:
        return remote
    return (
        Path(remote).as_uri()
        if Path(remote).is_absolute()
        else "ssh://" + re.sub(":/?", "/", remote, count=1)
    )


def folder_within(package: EnvironmentPackageConfig, root: Path | None, name: str) -> str | None:
    """The project's folder within a checkout, for a package that was installed from there."""
    folder = None if package.commit else local_path(package.url)
    if folder is None or root is None:
        return None
    folder /= package.subdirectory or ""
    # The URL may reach the checkout through a link.
    for spelling in (folder, folder.resolve()):
        if spelling.is_relative_to(root):
            return require_safe_value(
                spelling.relative_to(root).as_posix(), "subdirectory", f"python_packages.{name}.url"
            )
    return None


def _from_checkout(name: str, package: EnvironmentPackageConfig) -> Requirement | None:
    git, path = package.git, f"python_packages.{name}.git"
    if git is None or not git.commit_hash or (within := folder_within(package, git.root, name)) is None:
        return None
    notes = ["its uncommitted changes are not included"] if git.changes_sha256 else []
    if git.remote_url and git.is_pushed:
        source = require_safe_value(git.remote_url, "remote", f"{path}.remote_url")
    else:
        source = require_safe_value(git.root, "remote", f"{path}.root")
        notes.append(f"its commit was not pushed, so it installs only from {source}")
    url, commit = (
        require_safe_value(_as_url(source), "url", path),
        require_safe_value(git.commit_hash, "commit", f"{path}.commit_hash"),
    )
    line = _vcs_line(name, url, commit, None if within == "." else within)
    return Requirement(name, line, note="; ".join(notes) or None)


def _from_url(name: str, package: EnvironmentPackageConfig) -> Requirement:
    path = f"python_packages.{name}"
    url = require_safe_value(package.url, "url", f"{path}.url")
    within = package.subdirectory and require_safe_value(
        package.subdirectory, "subdirectory", f"{path}.subdirectory"
    )
    if from_checkout := _from_checkout(name, package):
        return from_checkout
    if MASK in url:
        return Requirement(name, None, note=f"its URL needs a credential that was not recorded: {url}")
    if (local := local_path(url)) and not local.exists():
        return Requirement(name, None, note=f"it was installed from {local}, which does not exist here")
    note = f"it installs only from {local}" if local else None
    if package.commit:
        commit = require_safe_value(package.commit, "revision", f"{path}.commit")
        return Requirement(name, _vcs_line(name, url, commit, within), note=note)
    return Requirement(
        name, f"{name} @ {url}" + (f"#subdirectory={quote(within)}" if within else ""), note=note
    )


def _torch_index(torch_version: str) -> str | None:
    """Return the index of PyTorch's that has a build such as `2.4.0+cu121`; None for a version with no such ending."""
    build = _TORCH_BUILD.search(torch_version)
    return f"{_TORCH_INDEX}/{'nightly/' if '.dev' in torch_version else ''}{build[1]}" if build else None


def requirement_of(name: str, package: EnvironmentPackageConfig, torch_version: str = "") -> Requirement:
    """Return how a recorded package can be installed, or why it cannot."""
    from packaging.version import Version

    path = f"python_packages.{name}"
    require_safe_value(name, "name", path)
    require_safe_value(package.name or name, "name", f"{path}.name")
    version = package.version and require_safe_value(package.version, "version", f"{path}.version")
    if package.url:
        return _from_url(name, package)
    if name == OWN_NAME:
        return Requirement(name, None, note="it is on no index; install it from a clone")
    if str(package.path) == _OF_THE_SYSTEM:
        return Requirement(
            name, None, note="the system's package manager installed it, and an index may have another"
        )
    if version is None:
        return Requirement(name, None, note="the record does not give its version")
    try:
        parsed = Version(version)
    except ValueError:
        return Requirement(name, None, note=f"no installer accepts its version, {version}")
    line = f"{name}=={version}"
    if _ONLY_ON_TORCH_INDEX.fullmatch(name):
        return Requirement(name, line, _torch_index(torch_version) or _TORCH_INDEX)
    if _ON_TORCH_INDEX.fullmatch(name) and _torch_index(line):
        return Requirement(name, line, _torch_index(str(version)))
    note = "it is a special build, which only its makers' own index has, if any" if parsed.local else None
    return Requirement(name, line, note=note)


def requirements_of(record: EnvironmentConfig) -> list[Requirement]:
    if record.python_packages is None:
        raise NshenvError("the record holds no list of packages")
    torch = record.python_packages.get("torch")
    torch_version = (record.torch.version if record.torch is not None else None) or (
        torch.version if torch is not None else None
    )
    return [
        requirement_of(name, package, torch_version or "")
        for name, package in sorted(record.python_packages.items())
    ]


def notes_of(record: EnvironmentConfig, requirements: list[Requirement]) -> list[str]:
    notes = [f"{item.name}: {item.note}" for item in requirements if item.note]
    notes += (
        f"{path} could not be read" for path in failed_paths(record) if path.startswith("python_packages")
    )
    notes += (note for mark, note in NOTES_ON_PACKAGES.items() if mark in (record.not_recorded or ()))
    return [printable(note) for note in notes]


def pip_lines(requirements: list[Requirement]) -> list[str]:
    indexes = sorted({item.index for item in requirements if item.index})
    return [*(f"--extra-index-url {index}" for index in indexes), *(r.line for r in requirements if r.line)]


def _file(header: str, notes: list[str], lines: list[str]) -> Export:
    # A backslash would join the next line to the comment.
    comments = [f"# {note}".rstrip("\\") for note in notes]
    return Export("\n".join([f"{EXPORT_HEADER}. {header}", *comments, *lines, ""]), notes)


def _with_version_comment(item: Requirement, record: EnvironmentConfig) -> Requirement:
    """Return a requirement by URL under a comment that gives its version, as `pip freeze` does for some."""
    package = (record.python_packages or {})[item.name]
    if not (item.line and package.url and package.version):
        return item
    kind = "Editable install" if package.editable else "Install"
    return replace(item, line=f"# {kind} ({item.name}=={package.version})\n{item.line}")


def as_requirements(record: EnvironmentConfig) -> Export:
    requirements = requirements_of(record)
    notes = notes_of(record, requirements)
    if record.conda is not None:
        notes.append("this is a conda environment, some of whose packages no index has; see --format conda")
    described = [_with_version_comment(item, record) for item in requirements]
    return _file("Install with: pip install --no-deps -r FILE", notes, pip_lines(described))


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
        for item in requirements_of(record)
        if not is_from_conda(record, item.name)
    ]
    channels, specs = conda_specs(record)
    specs += ["pip"] if by_pip and not any(spec.startswith("pip=") for spec in specs) else []
    notes = notes_of(record, by_pip) + token_notes(record)
    name = Path((record.conda.name if record.conda is not None else None) or "restored").name
    # JSON strings are valid YAML, whatever they hold.
    lines = [
        f"name: {json.dumps(name)}",
        "channels:",
        *(f"  - {json.dumps(channel)}" for channel in channels),
    ]
    lines += ["dependencies:", *(f"  - {json.dumps(spec)}" for spec in specs)]
    lines += ["  - pip:", *(f"      - {json.dumps(line)}" for line in pip_lines(by_pip))] if by_pip else []
    return _file("Install with: conda env create -p PREFIX -f FILE", notes, lines)

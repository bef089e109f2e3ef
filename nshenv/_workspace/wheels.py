"""Making a wheel again of what is installed: a package from a local path, and nshenv itself."""

import base64
import csv
import hashlib
import importlib.metadata
import io
import re
import zipfile
from pathlib import Path

from packaging.utils import canonicalize_name

from .._code.archive import is_plain_path
from .._probes import metadata
from .._regex import regex
from .._sections.packages import EnvironmentPackageConfig
from .._storage.requirements import OWN_NAME
from .._system.errors import NshenvError
from .._system.files import read_bytes, read_text

_OWN_PACKAGE = Path(__file__).parents[1]
_PURE_WHEEL = b"Wheel-Version: 1.0\nGenerator: nshenv\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_UPWARDS = regex(r"^(\.\./)+")
_HEADER = regex(r"include/(?:site/)?python[^/]+/[^/]+/(.+)")
# An installer puts its own Python in place of `#!python`, by way of sh if the path is long or has spaces.
_INSTALLED_SHEBANG = regex(
    rb"\A#!(/bin/sh\n'''exec' .*\n' '''|/(?!usr/bin/env )[^\n]*/(python|pypy)[0-9.t]*(?=\s))"
)

Files = dict[str, tuple[bytes, bool]]
"""The content of each file by its path in a wheel, and whether it is executable."""


def wheel_of(files: Files) -> tuple[str, bytes]:
    """Return the name and the content of a wheel with these files and a RECORD of them."""
    wheel_file = next(path for path in files if re.fullmatch(r"[^/]+\.dist-info/WHEEL", path))
    info = wheel_file.removesuffix("/WHEEL")
    tags = [tag.split("-") for tag in re.findall(r"(?m)^Tag: *(\S+)", files[wheel_file][0].decode())]
    tag = "-".join(".".join(sorted(set(parts))) for parts in zip(*tags, strict=False)) or "py3-none-any"
    buffer = io.BytesIO()
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(buffer, "w") as wheel:
        for path, (content, is_executable) in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = (0o100755 if is_executable else 0o100644) << 16
            wheel.writestr(member, content, zipfile.ZIP_DEFLATED, compresslevel=1)
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
            rows.writerow([path, f"sha256={digest}", len(content)])
        rows.writerow([f"{info}/RECORD", "", ""])
        wheel.writestr(zipfile.ZipInfo(f"{info}/RECORD"), record.getvalue())
    return f"{info.removesuffix('.dist-info')}-{tag}.whl", buffer.getvalue()


def files_in(wheel: Path) -> Files:
    """Return the files of a wheel, without its RECORD."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            return {
                entry.filename: (archive.read(entry), bool(entry.external_attr >> 16 & 0o100))
                for entry in archive.infolist()
                if not entry.is_dir() and not re.fullmatch(r"[^/]+\.dist-info/RECORD", entry.filename)
            }
    except zipfile.BadZipFile as error:
        raise NshenvError(f"the wheel {wheel} is damaged") from error


def own_wheel() -> tuple[str, bytes]:
    """Return a wheel of the nshenv that is running. The name is not ours on any index."""
    installed = importlib.metadata.distribution(OWN_NAME)
    info = f"{OWN_NAME}-{installed.version}.dist-info"
    sources = (path for path in sorted(_OWN_PACKAGE.rglob("*")) if path.suffix in (".py", ".typed", ".so"))
    files = {path.relative_to(_OWN_PACKAGE.parent).as_posix(): read_bytes(path) for path in sources}
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = _PURE_WHEEL
    return wheel_of({path: (content, False) for path, content in files.items()})


def _metadata_folder_of(name: str, package: EnvironmentPackageConfig) -> Path | None:
    """Return the `.dist-info` of a recorded package, if that version is still where it was."""
    folders = package.path.glob(f"*-{package.version}.dist-info") if package.path and package.version else ()
    named = (folder for folder in folders if canonicalize_name(folder.name.partition("-")[0]) == name)
    return next(named, None)


def is_published_binary(name: str, package: EnvironmentPackageConfig) -> bool:
    """Return whether an installed package is a compiled wheel as indexes have them, and so was not built here."""
    folder = _metadata_folder_of(name, package)
    return bool(folder and re.search(r"(?m)^Tag:.*(many|musl)linux", read_text(folder / "WHEEL") or ""))


def _content_of(file: Path) -> tuple[bytes, bool]:
    return read_bytes(file), bool(file.stat().st_mode & 0o100)


def _files_outside(folder: Path) -> Files | None:
    """Return the scripts, headers and data that a `.dist-info` lists beyond site-packages; None if one has changed."""
    entry_points = importlib.metadata.PathDistribution(folder).entry_points
    generated = {f"bin/{item.name}" for item in entry_points if item.group.endswith("_scripts")}
    files = {}
    for listed in metadata.parsed(read_bytes(folder / "RECORD").splitlines()):
        within_prefix = _UPWARDS.sub("", listed.path)
        if within_prefix == listed.path or within_prefix in generated or within_prefix.endswith(".pyc"):
            continue
        # `pip install --target` moves them into its folder after it has listed them.
        places = (listed._replace(path=path) for path in (listed.path, within_prefix))
        found = next((place for place in places if place.is_on_disk(folder.parent)), None)
        if found is None or not is_plain_path(within_prefix):
            return None
        content, is_executable = _content_of(folder.parent / found.path)
        if within_prefix.startswith("bin/"):
            member = "scripts/" + within_prefix.removeprefix("bin/")
            content = _INSTALLED_SHEBANG.sub(b"#!python", content)
        elif header := _HEADER.fullmatch(within_prefix):
            member = f"headers/{header[1]}"
        else:
            member = f"data/{within_prefix}"
        files[f"{folder.stem}.data/{member}"] = (content, is_executable)
    return files


def installed_files(name: str, package: EnvironmentPackageConfig) -> Files | None:
    """Return the files of a recorded package; None unless that very build is still installed, and unedited."""
    folder = _metadata_folder_of(name, package)
    lines = metadata.lines_of(str(folder)) if folder else None
    if folder is None or not lines or package.build not in (None, metadata.digest_of(lines)):
        return None
    listed = list(metadata.parsed(lines))
    if not (folder / "WHEEL").is_file() or not all(file.is_on_disk(folder.parent) for file in listed):
        return None
    paths = {file.path: folder.parent / file.path for file in listed if is_plain_path(file.path)}
    outside = _files_outside(folder)
    if outside is None:
        return None
    return {path: _content_of(file) for path, file in paths.items()} | outside

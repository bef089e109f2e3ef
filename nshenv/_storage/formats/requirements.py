"""The output of `pip freeze` or `uv pip freeze`, a requirements file, and nshenv's `requirements_frozen.txt`."""

import contextlib
import re
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlsplit

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from ..._code.code_rule import EXPORT_HEADER
from ..._model.document import NOTES_ON_PACKAGES
from ..._probes.metadata import local_path
from ..._regex import regex
from ..._secrets.redaction import redact
from ..._system.errors import NshenvError
from .. import documents
from .conversion import Fields, PackageList, with_gaps_named

NAME = "list of requirements"

_LONGEST_LINE = 2000
_SURELY_A_REQUIREMENT = regex(r"(?m)^[ \t]*([\w.-]+(\[[\w, .-]*\])? *(===? *[0-9]|@ *\w[\w+]*:)|-e )")
_CHATTER = regex(r"(WARNING|DEPRECATION|warning): |\[notice\]|Using Python |.*\bpip3? freeze\b")
_COMMENT = regex(r"(^|\s)#.*")
_VERSION_COMMENT = regex(r"# (Editable|Install\b).*\(([\w.-]+)==([^\s()]+)\)")
_OWN_NOTE = regex(r"# (?:([a-z0-9-]+): |python_packages\.([a-z0-9-]+)\S* could not be read)")
_EDITABLE = regex(r"(-e|--editable)[ =]+")
_BY_LOCATION = regex(r"[\w+]+:/|\.|/")
_FROM_VCS = regex(r"(?:git|hg|svn|bzr)\+(.+?)(?:@([0-9a-f]{40,64}))?")


def _project_name(folder: Path) -> str | None:
    """Return the name of a project that a list knows only by its folder, if that folder is here and tells."""
    with contextlib.suppress(NshenvError, LookupError, TypeError):
        settings = documents.read(folder / "pyproject.toml")
        return str((settings.get("project") or settings["tool"]["poetry"])["name"])
    with contextlib.suppress(OSError):
        # Installing a setup.py project leaves this folder in it.
        built = [*folder.glob("*.egg-info"), *folder.glob("src/*.egg-info")]
        return built[0].stem if len(built) == 1 else None
    return None


class _Reader:
    def __init__(self, is_ours: bool) -> None:
        self.found = PackageList()
        self._is_ours = is_ours
        self._comment: re.Match[str] | None = None
        """The one on the line before, if it gives a name and a version."""

    def _add_by_url(self, name: str | None, url: str, is_editable: bool) -> None:
        address, _, fragment = url.partition("#")
        options, comment = parse_qs(fragment), self._comment
        if comment:
            name, version = comment[2], comment[3]
        else:
            name, version = name or options.get("egg", [None])[0], None
        with contextlib.suppress(InvalidWheelFilename):
            wheel = parse_wheel_filename(PurePosixPath(urlsplit(address).path.replace("%2B", "+")).name)
            name, version = name or wheel[0], version or str(wheel[1])
        folder = local_path(address) if ":" in address else Path(address)
        if folder and folder.is_absolute():
            name, location = name or _project_name(folder), folder.as_uri()
        else:
            location = address
        if not name:
            self.found.is_partial = True
            return
        vcs, fields = _FROM_VCS.fullmatch(address), Fields()
        is_editable = is_editable or bool(comment and comment[1] == "Editable")
        if vcs and vcs[2] and is_editable:
            fields["git"] = {"commit_hash": vcs[2]}
        elif vcs and vcs[2]:
            fields["commit"] = vcs[2]
        # Without a comment, nshenv's own list does not tell an editable install from one by URL.
        if vcs and (not vcs[2] or (self._is_ours and not comment)):
            self.found.leave_open([f"{canonicalize_name(name)}.commit"])
        if "git" not in fields and (is_editable or not comment):
            self.found.leave_open([f"{canonicalize_name(name)}.git"])
        origin = vcs[1] if vcs else location
        subdirectory = options.get("subdirectory", [None])[0]
        self.found.add(
            name, version, origin, editable=is_editable or None, subdirectory=subdirectory, **fields
        )

    def _add_by_name(self, line: str) -> None:
        from packaging.requirements import Requirement  # It is slow to import, and seldom needed.

        item = Requirement(line)
        pins = [
            part.version for part in item.specifier if part.operator[:2] == "==" and "*" not in part.version
        ]
        if item.url:
            self._add_by_url(item.name, item.url, False)
            if item.marker:  # It may not have held.
                self.found.leave_open([canonicalize_name(item.name)])
            return
        self.found.is_partial |= not pins  # A range is written by hand, and so without the dependencies.
        add = self.found.add_conditional if item.marker else self.found.add
        add(item.name, pins[0] if pins else None)

    def read(self, whole: str) -> None:
        """Take one line. Raise `ValueError` if it is no requirement."""
        line = _COMMENT.sub("", whole).strip()
        editable = _EDITABLE.match(line)
        if editable or _BY_LOCATION.match(line):
            self._add_by_url(None, line[editable.end() if editable else 0 :], bool(editable))
        elif line.startswith("-"):
            self.found.is_partial |= line.startswith(("-r", "--requirement"))
        elif line:
            self._add_by_name(line)
        self._comment = _VERSION_COMMENT.fullmatch(whole) or (None if line else self._comment)


def packages_in(text: str) -> PackageList:
    """Return the packages in the lines of a requirements file, or raise an error that names a line that is none."""
    reader = _Reader(EXPORT_HEADER in text)
    for line in map(str.strip, re.sub(r"\\[ \t]*\r?\n", " ", text).splitlines()):
        try:
            if not _CHATTER.match(line):
                reader.read(re.sub(r"\s+--hash[= ]\S+", "", line)[:_LONGEST_LINE])
        except ValueError:
            raise NshenvError(f"this line is not a valid requirement: {redact(line[:200])!r}") from None
    return reader.found


def recognises(document: documents.Text) -> bool:
    """Return whether some line pins a package."""
    return EXPORT_HEADER in document.whole or bool(_SURELY_A_REQUIREMENT.search(document.content))


def pins_nothing(document: documents.Text) -> bool:
    """Return whether text that `recognises` passed over is a list of several names and ranges."""
    with contextlib.suppress(NshenvError):
        return len(packages_in(document.content).packages) > 1
    return False


def convert(document: documents.Text) -> Fields:
    """Return the fields of a record."""
    text = document.content
    found, marks = packages_in(text), [mark for mark, note in NOTES_ON_PACKAGES.items() if note in text]
    if EXPORT_HEADER in text:
        for name in filter(None, (name for names in _OWN_NOTE.findall(text) for name in names)):
            found.packages.setdefault(name, {})
    elif "pip" not in found.packages:
        found.may_omit_installers()
    if not found.packages:
        raise NshenvError(f"this {NAME} names no package")
    fields = {"python_packages": found.packages}
    return with_gaps_named(fields, absent=["python_packages.*.commit"], unusable=[*found.unusable(), *marks])

"""The one check of whether a file may be saved with a run or put into a pack.

A file is held back if its path is that of a store of credentials, if its content has a credential, or if git
keeps it encrypted. The content is read once, a piece at a time.
"""

import functools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._regex import regex
from .._secrets.credentials import is_secret_name
from .._secrets.file_contents import (
    has_credential,
    has_known_token,
    has_pickled_credential,
    has_possible_credential,
)
from .._secrets.redaction import own_secrets
from .._system.errors import NshenvError
from .._system.files import MIB, read_start
from .._system.text import listing
from .._system.time_limit import keep_alive
from . import commands
from .nested import parts_of

# These are held back whatever they hold, since a password can look like any word.
_CREDENTIAL_STORE = regex(
    r"""(?ix) (^|/) (
        \.(ssh|aws|kube|gnupg)/.* | \.?secrets/.* | \.secret/.* | \.docker/config\.json
        | [._]netrc | \.pypirc | \.pgpass | \.git-credentials | kaggle\.json | rclone\.conf | stored_tokens
        | id_(rsa|dsa|ecdsa|ed25519)[^/]* | [^/]*\.(key|p12|pfx|jks|keytab|ppk)
        | \.?(secrets?|credentials?|api_?keys?)(\.(ya?ml|json|toml|ini|cfg|conf|txt|sh|env))?
    )$"""
)
# These often hold a credential and as often none, so less is needed to hold one back.
_SETTINGS_FILE = regex(
    r"(?i)(^|/)(\.env([._-][^/]*)?|[^/]*\.env|\.envrc|\.npmrc|keys\.(?!np[yz]|pt|csv)\w+)$"
)
_TEMPLATE_OR_NOTE = regex(r"(?i)[._-](example|sample|template)(\.\w+)?$|\.(pub|md|rst|gitkeep|gitignore)$")
_SOURCE_SUFFIXES = (
    ".py", ".pyi", ".ipynb", ".js", ".ts", ".c", ".cc", ".cpp", ".h", ".cu", ".go", ".rs", ".java",
)  # fmt: skip
_FILTERS = ("check-attr", "-z", "--stdin", "filter")
# Matched against a git filter's name and its command.
_ENCRYPTION = regex(r"(?i)crypt|cipher|secret|vault|sops|strongbox|gpg|openssl|(?<![a-z])r?age(?![a-z])")

_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LARGEST_SETTINGS_FILE = 16 * 1024
_LONGEST_CREDENTIAL = 8192
_MOST_NAMES = 50


class Candidate(NamedTuple):
    """A file that is about to be saved or packed."""

    name: str
    """Its whole path: from the project's root, or absolute."""
    content: bytes | Path
    """Its bytes, or the file to read them from."""
    places: Sequence[Path] = ()
    """Where it lies, or lay, in a working tree. Git may keep the file at such a place encrypted."""


def held_back(candidates: Iterable[Candidate], deadline: float) -> list[str]:
    """Return the names of the files that must not be saved or packed, in order."""
    secrets = own_secrets()
    held = set()
    names_by_place: dict[Path, list[str]] = {}
    for name, content, places in candidates:
        keep_alive()
        if holds_credential(name, content, secrets):
            held.add(name)
        else:
            # A link may lead into another repository, or to a path with other attributes.
            for place in {*places, *map(Path, map(os.path.realpath, places))}:
                names_by_place.setdefault(place, []).append(name)
    for place in _encrypted(names_by_place, deadline):
        held.update(names_by_place[place])
    return sorted(held)


def held_back_note(names: Iterable[str]) -> str:
    shown = listing(names, _MOST_NAMES)
    return f"Left out, as they hold credentials or are encrypted in git (`pack --input` takes one): {shown}"


def _is_store(path: str) -> bool:
    # A package may have a module or a folder called `secrets`.
    if path.endswith(_SOURCE_SUFFIXES) or _TEMPLATE_OR_NOTE.search(path):
        return False
    return bool(_CREDENTIAL_STORE.search(path))


def _has_telling_name(path: str) -> bool:
    """Return whether a file is named as `.env` and `hf_token.txt` are."""
    stem = posixpath.splitext(posixpath.basename(path))[0]
    return bool(_SETTINGS_FILE.search(path) or is_secret_name(stem)) and not _TEMPLATE_OR_NOTE.search(path)


def holds_credential(name: str, content: bytes | Path, secrets: Sequence[str]) -> bool:
    """The part of the check that goes by path and content, which is all for a file that is in no working tree."""
    # The folders that a link and its target share, such as those above the project, say nothing.
    if isinstance(content, Path) and _is_store(os.path.relpath(os.path.realpath(content), content.parent)):
        return True
    return any(_is_store(part) or _search(part, chunks, secrets) for part, chunks in parts_of(name, content))


def _search(name: str, chunks: Iterable[bytes], secrets: Sequence[str]) -> bool:
    """Return whether the pieces of one file have a credential, also across the border of two."""
    is_source = name.endswith(_SOURCE_SUFFIXES)
    is_pickle = False
    tail = b""
    for chunk in chunks:
        piece = tail + chunk
        is_pickle |= not tail and piece.startswith(_PICKLE_STARTS)
        if is_pickle and has_pickled_credential(piece.decode("latin-1")):
            return True
        text = _as_text(piece)
        if text is None:
            # In arrays and libraries, chance spells anything that is shorter than a whole token.
            if has_known_token(piece.decode("latin-1"), secrets):
                return True
        elif has_credential(text, secrets, is_source):
            return True
        elif len(piece) <= _LARGEST_SETTINGS_FILE and not tail and _has_telling_name(name):
            return has_possible_credential(text, is_source)
        tail = piece[-_LONGEST_CREDENTIAL:]
    return False


def _as_text(piece: bytes) -> str | None:
    """Return a piece of a file as text; None if it is binary."""
    if b"\0" not in piece:
        return piece.decode(errors="replace")
    # UTF-16, as PowerShell writes it, has a zero in nearly every other byte and never three in a row.
    if b"\0\0\0" not in piece and 3 * piece.count(b"\0") > len(piece):
        return piece.replace(b"\0", b"").decode(errors="replace")
    return None


def _encrypted(places: Iterable[Path], deadline: float) -> Iterator[Path]:
    """Yield the places whose files git encrypts as it commits them, as it does under git-crypt."""

    @functools.cache
    def root_of(folder: Path) -> Path | None:
        if commands.is_repository(folder):
            return folder
        return None if folder == folder.parent else root_of(folder.parent)

    by_root: dict[Path, dict[str, Path]] = {}
    for place in places:
        root = root_of(place.parent)
        if root:
            by_root.setdefault(root, {})[place.relative_to(root).as_posix()] = place
    for root, paths in by_root.items():
        try:
            answer = commands.run(root, *_FILTERS, stdin=commands.as_input(paths), deadline=deadline)
        except NshenvError:
            # Git is missing, or the repository is broken or another user's.
            folders = {root / folder for path in paths for folder in Path(path).parents}
            suspect = set(filter(_has_encrypting_attributes, folders))
            yield from (place for place in paths.values() if not suspect.isdisjoint(place.parents))
            continue
        # Each path is followed by the attribute's name and its value.
        items = os.fsdecode(answer).split("\0")
        filters = dict(zip(items[::3], items[2::3], strict=False))
        encrypting = {name for name in set(filters.values()) if _encrypts(root, name, deadline)}
        yield from (paths[path] for path, name in filters.items() if name in encrypting)


def _has_encrypting_attributes(folder: Path) -> bool:
    """Return whether a folder's `.gitattributes` names an encrypting filter, for any file."""
    attributes = os.fsdecode(read_start(folder / ".gitattributes", MIB) or b"")
    return any(map(_ENCRYPTION.search, re.findall(r"filter=(\S+)", attributes)))


def _encrypts(root: Path, filter_name: str, deadline: float) -> bool:
    if filter_name in ("unspecified", "unset", "set", "", "lfs"):
        return False
    if _ENCRYPTION.search(filter_name):
        return True
    command = commands.start(root, "config", "--get", f"filter.{filter_name}.clean").finish(deadline).out
    # Only a program's own name counts, and not the folder in which it is installed.
    words = map(os.path.basename, os.fsdecode(command).split())
    return any(map(_ENCRYPTION.search, words))

"""What a record calls the files that a run reads, and how each is known."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .._model.capture import current, not_looked_at
from .._secrets.redaction import redact
from .._system.errors import NshenvError
from .._system.files import PathLike, read_text, relative_name
from .._system.text import printable
from .._system.time_limit import deadline_in, half_of
from .checkout import locate, manifest_of
from .digests import BUDGET_SECONDS, Budget, Digest, digest_folder, digest_path

HUB_PREFIX = "hf://"

_HUB_PATH = re.compile(
    r"(.*/(models|datasets|spaces)--([\w.-]+?))(?:/snapshots/([0-9a-f]{40})(?:/.*)?|/?)", re.DOTALL
)
_FILES_OF_SUFFIX = re.compile(r"(.*)/\((\.\w+|other) files\)", re.DOTALL)

_log = logging.getLogger("nshenv")


class RecordedInputs(tuple[str, ...]):
    """The names of another record's inputs, to be read again here. A relative one starts at the project."""


@dataclass(frozen=True)
class Project:
    """The folders from which paths are relative: the checkout and its snapshot, or else the working directory."""

    folders: tuple[str, ...]

    @classmethod
    def find(cls, git_root: PathLike | None) -> "Project":
        """Return the project of the capture under way."""
        checkout = locate(git_root)
        if checkout is None:
            return cls((os.getcwd(),))
        live = [] if checkout.within is None else [manifest_of(checkout.folder).source]
        return cls((str(checkout.folder), *live))

    def name_of(self, path: str) -> str:
        """Return what a record calls an absolute path. A link within the project keeps its own name."""
        return relative_name(path, self.folders)

    def path_of(self, name: str) -> str:
        """Return where a recorded name lies here."""
        return os.path.normpath(os.path.join(self.folders[-1], name))


def hub_entry(path: str) -> tuple[str, Digest] | None:
    """Return the name and revision of a repository in the Hugging Face cache, for a path in it; else None."""
    match = _HUB_PATH.fullmatch(path)
    if match is None:
        return None
    folder, kind, repository, revision = match.groups()
    revision = revision or read_text(f"{folder}/refs/main")
    name = HUB_PREFIX + ("" if kind == "models" else f"{kind}/") + repository.replace("--", "/")
    return (name, Digest("hub", revision=revision)) if revision else None


def suffix_of(path: str) -> str:
    """Return the suffix by which many files in one folder are grouped, or `other`."""
    suffix = os.path.splitext(path)[1]
    return suffix if re.fullmatch(r"\.[A-Za-z]\w*", suffix) else "other"


def files_of_suffix(folder: str, suffix: str) -> str:
    """Return a path that stands for a folder's own files of one suffix."""
    return f"{folder.rstrip('/')}/({suffix} files)"


def split_files_of_suffix(path: str) -> tuple[str, str | None]:
    """Return the folder and the suffix that `files_of_suffix` was given; for any other path, that and None."""
    group = _FILES_OF_SUFFIX.fullmatch(path)
    return (group[1] or "/", group[2]) if group else (path, None)


def digest_input(
    path: str, budget: Budget, counts: Callable[[str, os.stat_result], bool] = lambda *_: True
) -> Digest:
    """Return the digest of a file, a folder, or what `files_of_suffix` stands for."""
    folder, suffix = split_files_of_suffix(path)
    if suffix is None:
        return digest_path(path, budget, counts)
    return digest_folder(
        folder, budget, lambda file, info: suffix_of(file) == suffix and counts(file, info), is_deep=False
    )


def as_paths(inputs: PathLike | Iterable[PathLike]) -> Sequence[str]:
    """Return one path, or several, as absolute paths. A URL stays as it is."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    texts = [os.fsdecode(path) for path in given]
    return [text if "://" in text else os.path.abspath(os.path.expanduser(text)) for text in texts]


def require_local(path: str) -> None:
    """Refuse a URL, which has no digest here."""
    if path.startswith(HUB_PREFIX):
        raise NshenvError("which revision of it was loaded is not known")
    if "://" in path:
        raise NshenvError("it is a URL, and nshenv reads local files only")


def add_hub_entry(found: dict[str, Digest], name: str, digest: Digest) -> None:
    """Add a repository under its name. A second revision of it gets a name of its own."""
    found[name if found.get(name, digest) == digest else f"{name}@{digest.revision}"] = digest


def _size_or_most(path: str) -> float:
    return os.path.getsize(path) if os.path.isfile(path) else float("inf")


def read_inputs(inputs: PathLike | Iterable[PathLike], git_root: PathLike | None) -> dict[str, Digest]:
    """Return the digest of each input by its name. The smallest files get the budget first."""
    state, project = current(), Project.find(git_root)
    budget = Budget(min(deadline_in(BUDGET_SECONDS), max(half_of(state.deadline), deadline_in(1))))
    if isinstance(inputs, RecordedInputs):
        # Which revision a run would get here depends on its code.
        state.not_recorded += [f"inputs.{name}" for name in inputs if "://" in name]
        paths = {name: project.path_of(name) for name in inputs if "://" not in name}
    else:
        paths = {redact(path) if "://" in path else project.name_of(path): path for path in as_paths(inputs)}
    found: dict[str, Digest] = {}

    def read(name: str, path: str) -> Digest:
        require_local(path)
        digest = digest_input(path, budget)
        if digest.type == "missing" and not isinstance(inputs, RecordedInputs):
            _log.warning("%s", printable(f"The input {name} does not exist"))
        return digest

    readers = {}
    for name, path in sorted(paths.items(), key=lambda item: (_size_or_most(item[1]), item[0])):
        entry = hub_entry(path)
        if entry:
            add_hub_entry(found, *entry)
        else:
            readers[name] = functools.partial(read, name, path)
    return found | {name: digest for name, digest in state.read_each(readers).items() if digest}


def input_entry(digest: Digest, found_by: str | None) -> dict[str, Any]:
    """Return the values of one of a record's `inputs`."""
    return {**vars(digest), "is_exact": digest.is_exact, "found_by": found_by}


def declared_inputs(
    inputs: PathLike | Iterable[PathLike] | None, git_root: PathLike | None
) -> dict[str, dict[str, Any]] | None:
    """Return a record's `inputs`. With none given, they are not recorded."""
    if inputs is None:
        not_looked_at()
        return None
    digests = read_inputs(inputs, git_root)
    current().not_recorded += [
        f"inputs.{name}.sha256" for name, digest in digests.items() if not digest.is_exact
    ]
    return {name: input_entry(digests[name], "declaration") for name in sorted(digests)}

"""Which files a pretrained model or tokenizer of transformers was loaded from."""

import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any

from .._system.text import printable
from .inputs import HUB_PREFIX, hub_entry

_log = logging.getLogger("nshenv")
_resolved_folders: set[str] = set()


def note_what_is_resolved(hub: Any) -> None:
    """Wrap the function of `transformers.utils.hub` that finds a repository's files, to learn their revision.

    A model of transformers 4 keeps its revision, but one of later versions may not.
    """
    resolve: Any = getattr(hub, "cached_files", None)

    @functools.wraps(resolve)
    def noting(*arguments: Any, **options: Any) -> Any:
        files = resolve(*arguments, **options)
        _resolved_folders.update(os.path.dirname(file) for file in files or () if isinstance(file, str))
        return files

    if resolve is not None:
        hub.cached_files = noting


def _only_cached_snapshot(repository: str, folder: Path) -> list[str]:
    """Return the one snapshot in a repository's folder, or else the repository's name. Either is a warning."""
    snapshots = [str(path) for path in folder.glob("snapshots/*")]
    is_alone = len(snapshots) == 1
    outcome = "taken to be the only one in the default cache" if is_alone else "unknown"
    _log.warning(
        "The revision of %s is %s; to be sure of it, import nshenv.transformers before loading it",
        printable(repository),
        outcome,
    )
    return snapshots if is_alone else [HUB_PREFIX + repository]


def _sources_of(name: str, kept_revision: str | None) -> list[str]:
    if os.path.exists(name):
        return [name]
    cache = sys.modules["huggingface_hub.constants"].HF_HUB_CACHE
    folder = Path(cache, f"models--{name.replace('/', '--')}")
    if kept_revision:
        return [str(folder / "snapshots" / kept_revision)]
    entries = {path: hub_entry(path) for path in sorted(_resolved_folders)}
    resolved = [path for path, entry in entries.items() if entry and entry[0] == HUB_PREFIX + name]
    return resolved or _only_cached_snapshot(name, folder)


def pretrained_inputs(model: object, tokenizer: object) -> list[str]:
    """Return the folders, local or in the Hugging Face cache, of whichever of the two was pretrained."""
    config = getattr(model, "config", None)
    revisions = {
        getattr(tokenizer, "name_or_path", None): None,
        getattr(config, "name_or_path", None): getattr(config, "_commit_hash", None),
    }
    return [path for name, revision in revisions.items() if name for path in _sources_of(str(name), revision)]

"""A record to restore, with the pack that holds it or the files that lie beside it."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .._code import frozen
from .._code.archive import Archive, is_archive
from .._code.patch import Patch, digest_in, patch_path_for
from .._code.saved_code import SAVED_SUFFIX, owner_of, saved_path_for
from .._sections.root import EnvironmentConfig
from .._storage import documents, folders, formats
from .._storage.any_record import AnyRecord
from .._storage.formats import wandb
from .._storage.load import load
from .._storage.save import to_document
from .._system.errors import NshenvError
from .._system.files import MIB, PathLike

PATCH = "record.patch"
"""The patch's name in a pack."""

_MAX_PATCH = 512 * MIB
_FOLDERS_UP = 4


@dataclass(frozen=True)
class Origin:
    """Where a record came from."""

    record: EnvironmentConfig
    file: Path | None
    pack: Archive | None = None

    @classmethod
    def open(cls, source: EnvironmentConfig | PathLike) -> "Origin":
        """Return the origin of a record in memory, a file, a pack, or the last attempt in a run's folder."""
        if isinstance(source, EnvironmentConfig):
            return cls(formats.upgraded(source), None)
        file = folders.last_attempt_in(Path(source)) or Path(source)
        file = file if file.name else file.absolute()
        record = load(file, cls=AnyRecord)
        with documents.naming(file):
            pack = Archive(file) if is_archive(file) else None
            if pack:
                pack.verify()
        return cls(record, file, pack)

    @property
    def name(self) -> str:
        return str(self.file or "the record")

    def _neighbours(self, pattern: str) -> Iterator[Path]:
        """Yield the files that may belong to the record. A checkpoint has none right beside it."""
        above = self.file.absolute().parents[:_FOLDERS_UP] if self.file else ()
        for folder in (*above, self.record.base_dir):
            yield from sorted(folder.glob(pattern)) if folder and os.path.isdir(folder) else ()

    def patch(self, digest: str, given: PathLike | None) -> Patch:
        """Return the patch with this digest, or raise an error that says how to go on without."""
        plain = wandb.patch_of(self.file) if self.file and not given else None
        if plain is not None and hashlib.sha256(plain).hexdigest() == digest:
            return Patch(digest, {}, plain, is_plain=True)
        data = self.pack.read(PATCH, _MAX_PATCH) if self.pack and not given else None
        own = patch_path_for(self.file) if self.file else Path(PATCH)
        snapshot = self.record.snapshot.snapshot_dir if self.record.snapshot is not None else None
        candidates = (own, *self._neighbours("*.patch"), *([snapshot / frozen.PATCH] if snapshot else ()))
        file = Path(given) if given else next((item for item in candidates if digest_in(item) == digest), own)
        if data is None and not file.is_file():
            raise NshenvError(
                f"the run had uncommitted changes, but their patch {file} is missing; "
                "give it with --patch, or restore the commit alone with --no-patch"
            )
        patch = Patch.read(file) if data is None else Patch.parse(data, own)
        if patch.changes_sha256 != digest:
            raise NshenvError(
                f"{file} is the patch of another record; give the right one with --patch, or use --no-patch"
            )
        return patch

    def archive(self) -> Archive | None:
        """Return the pack, or else the code that was saved with the attempt, if there is any."""
        if self.pack:
            return self.pack
        own = [saved_path_for(self.file)] if self.file else []
        for file in (*own, *self._neighbours(f"*{SAVED_SUFFIX}")):
            try:
                saved = Archive(file) if file.is_file() else None
            except NshenvError:
                continue  # The checkout or the remote may still serve.
            if saved and saved.facts.get("owner") == owner_of(to_document(self.record)):
                return saved
        return None

"""Where the paths of the original run lie in a workspace."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._sections.root import EnvironmentConfig
from .._sections.run import EnvironmentRunConfig

UNPACKED = ".unpacked"
OWN_PARTS = ("code", "venv", "editable", "outside", "wheels", "run", "environment.yml", UNPACKED)
"""What nshenv builds in a destination."""


def watched(record: EnvironmentConfig) -> EnvironmentRunConfig:
    """Return what the watch recorded; all null if the run had no watch."""
    return EnvironmentRunConfig() if record.run is None else record.run


def project_root(record: EnvironmentConfig) -> Path:
    """Return the folder from which a record's names are relative: its checkout, or else where it was started."""
    checkout = None if record.git is None else record.git.root
    return checkout or watched(record).cwd or record.cwd or Path("/")


def snapshot_of(record: EnvironmentConfig) -> Path | None:
    """Return the snapshot from which the run took its code, if it had one."""
    return None if record.snapshot is None else record.snapshot.snapshot_dir


def normalized(path: Path) -> Path:
    """Return a path without `..`, and with its links unresolved."""
    return Path(os.path.normpath(path))


@dataclass(frozen=True)
class Layout:
    """Maps the original run's absolute paths into a destination."""

    root: Path
    dest: Path
    moves: Mapping[Path, Path] = field(default_factory=dict)
    """Folders that have a place of their own, such as a snapshot or an editable install."""

    @property
    def code(self) -> Path:
        return self.dest / "code"

    @property
    def venv(self) -> Path:
        return self.dest / "venv"

    @property
    def python(self) -> str:
        return str(self.venv / "bin" / "python")

    def original(self, name: str) -> Path:
        """Return where a recorded name lay."""
        return normalized(self.root / name)

    def within_project(self, path: Path) -> Path | None:
        """Return the new place of a path in the checkout, or in one of `moves`; None for any other."""
        places = {self.root: self.code, **self.moves}
        for old in sorted(places, key=lambda folder: -len(folder.parts)):
            if path.is_relative_to(old):
                return places[old] / path.relative_to(old)
        return None

    def moved(self, path: Path) -> Path:
        """Return the new place of any absolute path. A neighbour of the checkout stays one, for `../data`."""
        inside = self.within_project(path)
        if inside:
            return inside
        if path.is_relative_to(self.root.parent) and path != self.root.parent:
            rest = path.relative_to(self.root.parent)
            if rest.parts[0] not in OWN_PARTS:
                return self.dest / rest
        return self.dest / "outside" / path.relative_to("/")

    def place_of(self, name: str) -> Path:
        """Return the new place of a recorded name."""
        return self.moved(self.original(name))

    def make_way_to(self, target: Path) -> None:
        """Make the folders above a path in the destination. Remove any link on the way that leads out of it."""
        step = self.dest
        for part in target.relative_to(self.dest).parts:
            step /= part
            if step.is_symlink() and not step.resolve().is_relative_to(self.dest.resolve()):
                step.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)

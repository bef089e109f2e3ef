"""Where the paths of the original run lie in a pack and in a restore's destination."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._compare.run_fields import run_field
from .._sections.root import EnvironmentConfig

OWN_PARTS = ("code", "venv", "editable", "outside", "wheels", "run", "environment.yml", ".unpacked")
"""What nshenv builds in a destination."""

_OPTION_AND_VALUE = re.compile(r"([^/=]*=)?(.*)", re.DOTALL)


def project_root(record: EnvironmentConfig) -> Path:
    """Return the folder from which a record's names are relative: its checkout, or else where it was started."""
    roots = (record.git.root if record.git is not None else None, run_field(record, "cwd"), record.cwd)
    return next((root for root in roots if root), Path("/"))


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

    @property
    def unpacked(self) -> Path:
        """Where a pack, or the code that was saved with an attempt, lies while a restore is built."""
        return self.dest / ".unpacked"

    def original(self, name: str) -> Path:
        """Return where a recorded name lay."""
        return Path(os.path.normpath(self.root / name))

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


def split_option(argument: str) -> tuple[str, str]:
    """Return an argument's `--option=` or `key=`, which may be empty, and its value."""
    match = _OPTION_AND_VALUE.fullmatch(argument)
    assert match is not None
    return match[1] or "", match[2]

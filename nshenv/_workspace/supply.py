"""Bringing a run's sources and inputs into a restore, from the pack, the original place or one that the user names."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._code.archive import SITE_PREFIX, member_of
from .._compare.run_fields import run_field
from .._sections.root import EnvironmentConfig
from .._system import environ
from .._system.errors import Progress
from .layout import Layout
from .needs import Need, clear_way_to, find, hub_revisions, needs_of, original_places, put


@dataclass(frozen=True)
class Supply:
    """Where a restore may look for files, and where they go."""

    record: EnvironmentConfig
    layout: Layout
    unpacked: Path | None
    site: Path | None
    """The new environment's folder of packages."""
    given: Mapping[Path, Path]
    """What the user gave in place of the original paths."""

    def _target_of(self, need: Need) -> Path | None:
        if need.name.startswith(SITE_PREFIX):
            return self.site / need.name.removeprefix(SITE_PREFIX) if self.site else None
        return self.layout.place_of(need.name)

    def _given_for(self, need: Need) -> list[Path]:
        old = self.layout.original(need.name)
        return [new / old.relative_to(path) for path, new in self.given.items() if old.is_relative_to(path)]

    def _was_written_to(self, need: Need) -> bool:
        old = self.layout.original(need.name)
        folders = map(self.layout.original, run_field(self.record, "written_folders") or ())
        return any(folder.is_relative_to(old) for folder in folders)

    def bring(self, need: Need, target: Path) -> str | None:
        """Put a need in place. Return why that cannot be done, if it cannot."""
        if not need.is_known:
            return "has no digest in the record, as when the run changed it, so it cannot be recognised"
        given = self._given_for(need)
        if not given and find(need, [target], self.record):
            return None
        packed = [self.unpacked / member_of(need.name)] if self.unpacked else []
        # What the user named is not passed over for another copy.
        places = given or [*packed, *original_places(need, self.record, self.layout)]
        found = find(need, places, self.record)
        if found is None:
            if need.is_compiled and target.exists():
                return None  # The install built it anew, and two builds of one source differ.
            if given and not any(place.exists() for place in given):
                return f"is not at {given[0]}"
            altered = next((place for place in (*places, target) if place.exists()), None)
            return f"differs from the recorded one at {altered}" if altered else "is missing"
        may_link = found.path not in packed and not self._was_written_to(need)
        put(need, found, target, self.layout.dest, may_link=may_link)
        return None if find(need, [target], self.record) else f"is not as recorded once it is in {target}"

    def bring_all(self, with_inputs: bool, on_progress: Progress) -> Iterator[str]:
        """Put the sources, and perhaps the inputs, in place. Yield a message for each that is not as recorded."""
        for need in needs_of(self.record, self.layout):
            target = self._target_of(need)
            if target is None or not (need.is_source or with_inputs):
                continue
            if not need.is_source and need.is_slow_to_check:
                on_progress(f"Checking the input {need.name}")
            fault = self.bring(need, target)
            if fault and need.is_source:
                yield f"The source {need.name} {fault}"
            elif fault:
                advice = f"; put it back, or give rerun --input {need.name}=PATH" if need.is_known else ""
                yield f"The input {need.name} {fault}{advice}"

    def bring_unlisted_sources(self) -> None:
        """Copy the sources of a run that had no repository and no watch, and so no digests in its record."""
        for part, old_root in (("files", self.layout.root), ("outside", Path("/"))):
            folder = self.unpacked / part if self.unpacked else None
            for file in filter(Path.is_file, folder.rglob("*")) if folder else ():
                target = self.layout.moved(old_root / file.relative_to(folder))  # type: ignore[arg-type]
                if not os.path.lexists(target):
                    clear_way_to(target, self.layout.dest)
                    shutil.copy(file, target)


def uncached_revisions(record: EnvironmentConfig) -> Iterator[str]:
    """Yield a message for each Hugging Face repository whose recorded revision is not in the cache here."""
    cache = os.environ.get("HF_HUB_CACHE") or Path(
        os.environ.get("HF_HOME") or f"{environ.cache_home()}/huggingface", "hub"
    )
    for name, revision in hub_revisions(record).items():
        if not any(Path(cache).glob(f"*/snapshots/{os.path.basename(revision)}")):
            yield f"The Hugging Face cache here lacks revision {revision} of {name}; a download may give another"

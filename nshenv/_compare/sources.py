"""Turning the arguments of a diff (records, files, folders) into named records."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._sections.root import EnvironmentConfig
from .._storage import formats
from .._storage.any_record import AnyRecord
from .._storage.documents import PATIENCE, NoRecordError, UnreadableError
from .._storage.folders import is_folder_of_records, json_files_in, last_attempt_in, no_record_in, was_refused
from .._storage.load import Loader
from .._system.errors import NshenvError
from .._system.files import PathLike
from .._system.time_limit import TimeLimitError, deadline_in, each

Source = EnvironmentConfig | PathLike

_log = logging.getLogger("nshenv")


@dataclass(frozen=True)
class Named:
    """A record, and the file that it came from."""

    record: EnvironmentConfig
    file: Path | None = None
    label: str | None = None
    """What to call it, if not by its file."""

    @property
    def node(self) -> str | None:
        slurm, linux = self.record.slurm, self.record.linux
        return (None if slurm is None else slurm.hostname) or (None if linux is None else linux.hostname)


def _in_folder(
    folder: Path, loader: Loader, cls: type[EnvironmentConfig], on_progress: Callable[[str], None]
) -> list[Named]:
    files = json_files_in(folder)

    def read(number: int, file: Path) -> Named | None:
        on_progress(f"Reading record {number} of {len(files)}")
        try:
            return Named(loader.load(file, cls), file)
        except NoRecordError as error:
            _log.info("skipped %s", error)
            return None

    steps = [functools.partial(read, number, file) for number, file in enumerate(files, 1)]
    named = []
    for file, result in zip(files, each(deadline_in(2 * PATIENCE), steps, most_stalls=1), strict=True):
        if isinstance(result, TimeLimitError):
            raise UnreadableError(f"{file}: {result}")
        named += [result] if result else []
    if not named:
        raise no_record_in(folder)
    return named


def gather_sources(
    sources: Sequence[Source],
    on_progress: Callable[[str], None],
    cls: type[EnvironmentConfig] | None = None,
    *,
    latest: bool = False,
) -> list[Named]:
    """Return each record among the sources. Without `cls`, files keep whatever fields they declare."""
    named, loader = [], Loader()
    for source in sources:
        if isinstance(source, EnvironmentConfig):
            named.append(Named(formats.upgraded(source)))
        elif not isinstance(source, str | os.PathLike):
            raise NshenvError(
                f"diff takes records and paths, not a {type(source).__name__}; unpack a list with *"
            )
        elif latest and (file := last_attempt_in(Path(source))):
            named.append(Named(loader.load(file, cls or AnyRecord), file, str(Path(source))))
        elif is_folder_of_records(Path(source)):
            named += _in_folder(Path(source), loader, cls or AnyRecord, on_progress)
        else:
            on_progress(f"Reading {source}")
            named.append(Named(loader.load(source, cls or AnyRecord), Path(source)))
    return named


def _all_differ(values: Sequence[object]) -> bool:
    return None not in values and len(set(values)) == len(values)


def are_nodes(named: Sequence[Named]) -> bool:
    """Return whether each record is of another node."""
    return _all_differ([item.node for item in named])


def labels(named: Sequence[Named]) -> list[str]:
    """Return a name for each record. A file goes by its name, one in memory by its node; among many, by both."""
    by_node = are_nodes(named)
    by_stem = _all_differ([item.file.stem for item in named if item.file])
    result = []
    for number, item in enumerate(named, 1):
        if item.file is None:
            result.append(str(item.node) if by_node else f"record {number}")
            continue
        label = item.label or (item.file.stem if by_stem and item.file.name else str(item.file))
        if by_node and len(named) > 2 and str(item.node) not in label:
            label += f" ({item.node})"
        result.append(label + (" (refused)" if was_refused(item.file) else ""))
    return result

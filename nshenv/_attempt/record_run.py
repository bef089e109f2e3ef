"""Recording a run from a plain training loop."""

from typing import cast

from typing_extensions import TypeVar, Unpack

from .._code.patch import Limits
from .._compare.sources import Source
from .._model.selection import Terms
from .._probes.request import CaptureOptions
from .._sections.root import EnvironmentConfig
from .._storage.finding import DEFAULT_FILENAME
from .._system.files import PathLike
from .policy import OnDrift
from .recording import Recording, Settings, deadline_for

_Record = TypeVar("_Record", bound=EnvironmentConfig, default=EnvironmentConfig)


def record_run(
    run_dir: PathLike,
    *,
    lock: Source | None = None,
    on_drift: OnDrift = "warn",
    ignore: Terms = (),
    filename: str = DEFAULT_FILENAME,
    patch: bool = True,
    max_file_size: int = Limits.untracked_file,
    max_patch_size: int = Limits.patch,
    rank: int | None = None,
    include: Terms = (),
    cls: type[_Record] = EnvironmentConfig,  # type: ignore[assignment]
    **options: Unpack[CaptureOptions],
) -> _Record | None:
    """Record this attempt of a run, and check it against the attempt before and against `lock`.

    Call it on every rank or on rank 0 alone; it is no collective. Rank 0 writes and gets the record,
    and the others get None. It raises only for a broken lock, or for drift under `on_drift="error"`.

    Args:
        ignore: Kinds and path patterns that do not count as drift.
        max_file_size: The largest untracked file in the patch, in bytes.
        max_patch_size: The largest patch, in bytes.
        rank: This process's rank, if neither a process group nor a launcher tells it.
        include: Kinds and paths, such as `"inputs"`, whose drift is an error too and not only a warning.
        cls: The subclass that captures the record.
        options: Passed to `EnvironmentConfig.from_current_environment`, such as `model` or `seed`.
            Its `timeout` covers this whole call.
    """
    deadline, limits = deadline_for(options), Limits(max_file_size, max_patch_size) if patch else None
    settings = Settings.of(lock, on_drift, ignore, include, limits, cls, options)
    recording = Recording.in_folder(run_dir, filename, rank, settings, deadline)
    recording.begin()
    return cast("_Record | None", recording.record)

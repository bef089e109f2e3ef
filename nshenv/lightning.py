"""A Lightning callback that records each fit and guards it against drift."""

import dataclasses
import importlib.util
import logging
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from typing_extensions import Unpack

from ._attempt.history import History
from ._attempt.policy import OnDrift
from ._attempt.recording import Settings
from ._attempt.trainer_recording import Resumed, Team, TrainerRecording
from ._code.patch import Limits
from ._compare.sources import Source
from ._model.selection import Terms
from ._observer.observer import observers
from ._probes.request import CaptureOptions
from ._sections.root import EnvironmentConfig, version_number
from ._storage.checkpoints import CHECKPOINT_KEY
from ._storage.finding import DEFAULT_FILENAME
from ._system.errors import MissingExtraError
from ._system.time_limit import or_warning
from ._watch.declaring import declare
from ._watch.from_within import ending_by
from ._watch.logs import Ranks

__all__ = ["EnvironmentDumpCallback"]

try:
    # Lightning goes by two names, and a trainer takes callbacks only from its own.
    _uses_old_name = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
    if TYPE_CHECKING or not (_uses_old_name or importlib.util.find_spec("lightning") is None):
        import lightning.pytorch as pl
    else:
        import pytorch_lightning as pl
except ModuleNotFoundError as error:
    raise MissingExtraError("lightning") from error

_log = logging.getLogger("nshenv")


class EnvironmentDumpCallback(pl.Callback):
    """Writes the record of each `fit` into the trainer's root directory and into its checkpoints.

    Args:
        filename: Of the first record; later ones get `_v1`, `_v2` and so on.
        async_dump: Write the files in the background.
        lock: A lock or a record that every node must match, or all ranks stop.
        on_drift: What to do when the environment differs from that of the checkpoint being resumed.
        ignore: Kinds and path patterns that do not count as drift.
        patch: Whether to write the uncommitted changes beside the record.
        max_file_size: The largest untracked file in the patch, in bytes.
        max_patch_size: The largest patch, in bytes.
        include: Kinds and paths, such as `"inputs"`, whose drift is an error too and not only a warning.
        cls: The subclass that captures the record.
        watch: Also record what the fit reads and loads, and how it ends, as `nshenv.watch` does.
        options: Passed to `EnvironmentConfig.from_current_environment`, such as `root_config`.
    """

    _watches = False
    _resumed: Resumed | None = None
    _recording: TrainerRecording | None = None

    def __init__(
        self,
        filename: str = DEFAULT_FILENAME,
        async_dump: bool = True,
        lock: Source | None = None,
        on_drift: OnDrift = "warn",
        *,
        ignore: Terms = (),
        patch: bool = True,
        max_file_size: int = Limits.untracked_file,
        max_patch_size: int = Limits.patch,
        include: Terms = (),
        cls: type[EnvironmentConfig] = EnvironmentConfig,
        watch: bool = False,
        **options: Unpack[CaptureOptions],
    ) -> None:
        History(".", filename)  # A bad name is refused now, not when the job has been queued and started.
        limits = Limits(max_file_size, max_patch_size) if patch else None
        self._settings = Settings.of(lock, on_drift, ignore, include, limits, cls, options)
        self.filename, self.async_dump, self._watches = filename, async_dump, watch
        self._tagged_record: str | None = None
        self._is_due = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recording": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_settings" not in state:  # The first release pickled it.
            self.filename, self.async_dump = state["_filename"], state["_async_dump"]
            self._settings = Settings(
                state["_policy"], state["_limits"], EnvironmentConfig, state["_options"]
            )

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._resumed, self._is_due = None, True

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed = Resumed(checkpoint.get(CHECKPOINT_KEY))

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Sharded strategies load the checkpoint only after this hook.
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._begin(trainer, pl_module)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._tagged_record:
            checkpoint[CHECKPOINT_KEY] = self._tagged_record

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end(exception)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.end(ending_by(error))

    def _begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Record and judge a fit, once."""
        if not self._is_due:
            return
        self._is_due = False
        ranks, strategy = Ranks(trainer.global_rank, trainer.world_size), trainer.strategy
        team = Team(ranks, trainer.num_nodes > 1, strategy.broadcast, strategy.barrier)
        history = History(trainer.default_root_dir, self.filename)
        recording = TrainerRecording(
            self._settings, history, team, self._resumed, lambda: _run_of(trainer, pl_module)
        )
        self._recording = recording
        recording.begin(watch=self._watches, may_write_late=self.async_dump)
        self._tagged_record, record = recording.tagged_record, recording.record
        _stamp_weights_only_checkpoints(trainer, self._tagged_record)
        if record is not None:
            declare(_hyperparameters_of(trainer, pl_module))
            failure = "The loggers were not told of the environment"
            or_warning(failure, recording.attempt.deadline, lambda: _tell_loggers(trainer, record))


def _attribute(holder: object, name: str) -> Any:
    """Return an attribute, or None. A user's property may raise anything, and that must not cost the record."""
    try:
        return getattr(holder, name)
    except Exception:
        return None


def _run_of(trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
    """Return the options of a capture. `trainer.log_dir` is a collective call, so it is not among them."""
    datamodule = getattr(trainer, "datamodule", None)
    holders = (trainer, pl_module, datamodule)
    configs = (_attribute(holder, name) for holder in holders for name in ("config", "hparams"))
    config = next((c for c in configs if isinstance(c, BaseModel) or dataclasses.is_dataclass(c)), None)
    run = {"root_config": config, "model": pl_module, "datamodule": datamodule}
    if hasattr(getattr(config, "directory", None), "resolve_subdirectory"):
        return run  # nshtrainer's config names the directories itself.
    folders = {
        "base_dir": trainer.default_root_dir,
        "log_dir": _attribute(trainer.loggers[0], "log_dir") if trainer.loggers else None,
        "checkpoint_dir": getattr(trainer.checkpoint_callback, "dirpath", None),
    }
    return run | {name: folder for name, folder in folders.items() if "://" not in str(folder)}


def _hyperparameters_of(trainer: pl.Trainer, pl_module: pl.LightningModule) -> object:
    """Return the model's hyperparameters, with the datamodule's under `datamodule`; None under no watch."""
    if not observers():
        return None
    of_data = getattr(getattr(trainer, "datamodule", None), "hparams", None)
    of_model = pl_module.hparams
    return {**of_model, "datamodule": of_data} if of_data and isinstance(of_model, Mapping) else of_model


def _tell_loggers(trainer: pl.Trainer, record: EnvironmentConfig) -> None:
    git, hardware = record.git, record.hardware
    gpus = [] if hardware is None else hardware.gpus or []
    summary = [
        f"Python {version_number(record.python_version or '?')}",
        f"torch {None if record.torch is None else record.torch.version}",
        f"{len(gpus)} x {gpus[0].name}" if gpus else "no GPU",
        f"{len(record.python_packages or ())} packages",
        *(["uncommitted changes"] if git is not None and git.changes_sha256 else []),
    ]
    facts = {
        "nshenv/commit": (git is not None and git.commit_hash) or "none",
        "nshenv/fingerprint": record.fingerprint(),
        "nshenv/summary": ", ".join(summary),
    }
    for logger in trainer.loggers:
        if isinstance(logger, pl.loggers.TensorBoardLogger):
            # TensorBoard shows one set of hyperparameters per run, and that must stay the model's.
            logger.experiment.add_text(
                "nshenv", "  \n".join(f"{key}: {value}" for key, value in facts.items())
            )
        else:
            logger.log_hyperparams(facts)


class _StampingIO(pl.plugins.CheckpointIO):
    """Adds the record to weights-only checkpoints, for which Lightning calls no callback."""

    def __init__(self, inner: pl.plugins.CheckpointIO, tagged_record: str) -> None:
        self.inner, self._tagged_record = inner, tagged_record

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.inner.save_checkpoint({**checkpoint, CHECKPOINT_KEY: self._tagged_record}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.inner.remove_checkpoint(*args, **kwargs)

    def teardown(self) -> None:
        self.inner.teardown()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


def _stamp_weights_only_checkpoints(trainer: pl.Trainer, tagged_record: str | None) -> None:
    try:
        if tagged_record:
            io = trainer.strategy.checkpoint_io
            trainer.strategy.checkpoint_io = _StampingIO(
                io.inner if isinstance(io, _StampingIO) else io, tagged_record
            )
    except (TypeError, NotImplementedError):
        _log.debug("This strategy takes no checkpoint plugin; weights-only checkpoints get no record")

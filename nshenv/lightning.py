"""A Lightning callback that records each fit and guards it against drift."""

import dataclasses
import importlib.util
import logging
import sys
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from typing_extensions import Unpack

from ._attempt.attempt import Attempt
from ._attempt.options import OnDrift, Options
from ._attempt.ranks import Team
from ._attempt.trainer import Resumed, begin_training
from ._code.patch import Limits
from ._compare.rule import Terms
from ._probes.interpreter import version_number
from ._probes.request import CaptureOptions
from ._sections.git import GitRepositoryConfig
from ._sections.root import EnvironmentConfig
from ._storage.checkpoints import CHECKPOINT_KEY
from ._storage.finding import DEFAULT_FILENAME
from ._system.errors import MissingExtraError
from ._system.files import PathLike
from ._system.time_limit import or_warning
from ._watch.launch import ending_by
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
        include: Kinds and paths, such as `"rounding"`, whose drift is an error too.
        cls: The subclass that captures the record.
        watch: Also record what the fit reads and loads, and how it ends, as `nshenv.watch` does.
        options: Passed to `EnvironmentConfig.from_current_environment`, such as `root_config`.
    """

    def __init__(
        self,
        filename: str = DEFAULT_FILENAME,
        async_dump: bool = True,
        lock: EnvironmentConfig | PathLike | None = None,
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
        limits = Limits(max_file_size, max_patch_size) if patch else None
        self._options = Options.parse(options, lock, on_drift, ignore, include, filename, limits, cls)
        self.filename = filename
        self.async_dump = async_dump
        self._watches = watch
        self._is_due = False
        self._resumed: Resumed | None = None
        self._attempt: Attempt | None = None
        self._checkpoint_text: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker may get the callback, but not its threads.
        return {**vars(self), "_attempt": None}

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._resumed = None
            self._is_due = True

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
        if self._checkpoint_text:
            checkpoint[CHECKPOINT_KEY] = self._checkpoint_text

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end(exception)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self._attempt:
            self._attempt.end(ending_by(error))
        self._attempt = None

    def _begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Record and judge a fit, once."""
        if not self._is_due:
            return
        self._is_due = False
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        team = Team(trainer.num_nodes > 1, trainer.strategy.broadcast, trainer.strategy.barrier)
        attempt = self._attempt = Attempt(self._options, trainer.default_root_dir, ranks)

        def find_options() -> dict[str, Any]:
            params = _hyperparameters_of(trainer, pl_module, self._options.capture.get("params"))
            return _run_of(trainer, pl_module) | {"params": params}

        begin_training(
            attempt, team, self._resumed, find_options, watch=self._watches, is_async=self.async_dump
        )
        self._checkpoint_text = attempt.checkpoint_text
        _stamp_weights_only_checkpoints(trainer, self._checkpoint_text)
        if attempt.document and trainer.loggers:
            failure = "The loggers were not told of the environment"
            or_warning(failure, attempt.deadline, lambda: _tell_loggers(trainer, attempt.record()))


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


def _hyperparameters_of(trainer: pl.Trainer, pl_module: pl.LightningModule, own: object) -> dict[str, Any]:
    """Return the model's hyperparameters, the datamodule's under `datamodule`, and the user's `own`."""
    of_model = _attribute(pl_module, "hparams")
    of_data = _attribute(getattr(trainer, "datamodule", None), "hparams")
    # Under an empty name, parameters keep their keys as they are.
    params = dict(of_model) if isinstance(of_model, dict) else {"": of_model}
    if of_data:
        params["datamodule"] = of_data
    if isinstance(own, dict):
        params.update(own)
    elif own is not None:
        params["given" if "" in params else ""] = own
    return params


def _tell_loggers(trainer: pl.Trainer, record: EnvironmentConfig) -> None:
    git = record.git or GitRepositoryConfig()
    gpus = record.hardware.gpus if record.hardware else None
    summary = [
        f"Python {version_number(record.python_version or '?')}",
        f"torch {record.torch.version if record.torch else None}",
        f"{len(gpus)} x {gpus[0].name}" if gpus else "no GPU",
        f"{len(record.python_packages or ())} packages",
    ]
    if git.changes_sha256:
        summary.append("uncommitted changes")
    facts = {
        "nshenv/commit": git.commit_hash or "none",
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

    def __init__(self, inner: pl.plugins.CheckpointIO, checkpoint_text: str) -> None:
        self.inner = inner
        self._checkpoint_text = checkpoint_text

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self.inner.save_checkpoint({**checkpoint, CHECKPOINT_KEY: self._checkpoint_text}, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*args, **kwargs)

    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.inner.remove_checkpoint(*args, **kwargs)

    def teardown(self) -> None:
        self.inner.teardown()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


def _stamp_weights_only_checkpoints(trainer: pl.Trainer, checkpoint_text: str | None) -> None:
    try:
        if checkpoint_text:
            io = trainer.strategy.checkpoint_io
            trainer.strategy.checkpoint_io = _StampingIO(
                io.inner if isinstance(io, _StampingIO) else io, checkpoint_text
            )
    except (TypeError, NotImplementedError):
        _log.debug("This strategy takes no checkpoint plugin; weights-only checkpoints get no record")

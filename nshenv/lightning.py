"""A Lightning callback that records each fit and guards it against drift."""

import dataclasses
import functools
import importlib.util
import sys
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from typing_extensions import Unpack

from ._attempt.options import OnDrift, Options
from ._attempt.program import Keywords, Training
from ._probes.interpreter import version_number
from ._sections.git import GitRepositoryConfig
from ._sections.root import EnvironmentConfig
from ._storage.checkpoints import CHECKPOINT_KEY
from ._storage.numbering import DEFAULT_FILENAME
from ._system.errors import MissingExtraError
from ._system.files import PathLike
from ._system.time_limit import or_warning
from ._watch.logs import Ranks
from ._watch.processes import Ending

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


class EnvironmentDumpCallback(pl.Callback):
    """Writes the record of each `fit` into the trainer's root directory and into its checkpoints.

    Args:
        filename: Of the first record; later ones get `_v1`, `_v2` and so on.
        async_dump: Write the files in the background.
        lock: A lock or a record that every node must match, or all ranks stop.
        on_drift: What to do when the environment differs from that of the checkpoint being resumed.
        watch: Also record what the fit reads and loads, and how it ends, as `nshenv.watch` does.
        options: The rest is as for `nshenv.record_run`, such as `ignore`, `patch` or `root_config`.

    Example:
        trainer = lightning.Trainer(callbacks=[EnvironmentDumpCallback(on_drift="error")])
    """

    def __init__(
        self,
        filename: str = DEFAULT_FILENAME,
        async_dump: bool = True,
        lock: EnvironmentConfig | PathLike | None = None,
        on_drift: OnDrift = "warn",
        *,
        cls: type[EnvironmentConfig] = EnvironmentConfig,
        watch: bool = False,
        **options: Unpack[Keywords],
    ) -> None:
        self._options = Options.of_keywords(dict(options, lock=lock, on_drift=on_drift), filename, cls)
        self.filename = filename
        self.async_dump = async_dump
        self._watches = watch
        self._is_due = False
        self._resumed: object = None
        self._attempt: Training | None = None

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
        self._resumed = checkpoint.get(CHECKPOINT_KEY) or ""

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Sharded strategies load the checkpoint only after this hook.
        if not trainer.strategy.restore_checkpoint_after_setup:
            self._begin(trainer, pl_module)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._begin(trainer, pl_module)

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end(exception)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self._attempt:
            self._attempt.end(Ending.by(error))
        self._attempt = None

    def _begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Record and judge a fit, once."""
        if not self._is_due:
            return
        self._is_due = False
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        attempt = self._attempt = Training(self._options, trainer.default_root_dir, ranks)
        attempt.resumed = self._resumed
        own_params = self._options.capture.get("params")
        nodes = attempt.capture_nodes(lambda: _run_of(trainer, pl_module, own_params), trainer.num_nodes > 1)
        strategy: Any = trainer.strategy
        attempt.begin_together(nodes, strategy, self._watches, self.async_dump)
        if attempt.checkpoint_text:
            strategy.save_checkpoint = functools.partial(_save_with_record, strategy, attempt.checkpoint_text)
        if attempt.document and trainer.loggers:
            failure = "The loggers were not told of the environment"
            or_warning(failure, attempt.deadline, lambda: _tell_loggers(trainer, attempt.record()))


def _save_with_record(strategy: Any, text: str, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
    """Add the record to a checkpoint. For one of weights alone, Lightning would call no callback."""
    type(strategy).save_checkpoint(strategy, {**checkpoint, CHECKPOINT_KEY: text}, *args, **kwargs)


def _attribute(holder: object, name: str) -> Any:
    """Return an attribute, or None. A user's property may raise anything, and that must not cost the record."""
    try:
        return getattr(holder, name)
    except Exception:
        return None


def _run_of(trainer: pl.Trainer, pl_module: pl.LightningModule, own_params: object) -> dict[str, Any]:
    """Return the options of a capture. `trainer.log_dir` is a collective call, so it is not among them."""
    datamodule = getattr(trainer, "datamodule", None)
    holders = (trainer, pl_module, datamodule)
    configs = (_attribute(holder, name) for holder in holders for name in ("config", "hparams"))
    config = next((c for c in configs if isinstance(c, BaseModel) or dataclasses.is_dataclass(c)), None)
    params = _hyperparameters(_attribute(pl_module, "hparams"), _attribute(datamodule, "hparams"), own_params)
    run = {"root_config": config, "model": pl_module, "datamodule": datamodule, "params": params}
    if hasattr(getattr(config, "directory", None), "resolve_subdirectory"):
        return run  # nshtrainer's config names the directories itself.
    folders = {
        "base_dir": trainer.default_root_dir,
        "log_dir": _attribute(trainer.loggers[0], "log_dir") if trainer.loggers else None,
        "checkpoint_dir": getattr(trainer.checkpoint_callback, "dirpath", None),
    }
    return run | {name: folder for name, folder in folders.items() if "://" not in str(folder)}


def _hyperparameters(of_model: object, of_data: object, own: object) -> dict[str, Any]:
    """Return the model's hyperparameters, the datamodule's under `datamodule`, and the user's `own`."""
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
            text = "  \n".join(f"{key}: {value}" for key, value in facts.items())
            logger.experiment.add_text("nshenv", text)
        else:
            logger.log_hyperparams(facts)

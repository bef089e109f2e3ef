"""A Lightning callback that records each fit and guards it against drift."""

import dataclasses
import functools
import importlib.util
import logging
import math
import sys
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from typing_extensions import Unpack

from ._compare.diff import diff
from ._compare.sources import Source
from ._git.patch import Limits
from ._model.capture import DEFAULT_TIMEOUT
from ._model.options import CaptureOptions, require_known_options
from ._model.selection import Terms
from ._observer.observer import observers
from ._probes.torch import noting_callers_threads, process_group
from ._runs.attempt import Attempt
from ._runs.history import History
from ._runs.policy import OnDrift, Policy
from ._runs.watching.declaring import declare
from ._runs.watching.from_within import WatchFromWithin, as_started
from ._runs.watching.logs import Ranks
from ._sections.root import EnvironmentConfig, version_number
from ._storage.any_record import AnyRecord
from ._storage.checkpoints import CHECKPOINT_KEY, CHECKPOINT_TAG
from ._storage.folders import DEFAULT_FILENAME
from ._storage.load import from_text
from ._storage.save import to_json
from ._system.errors import MissingExtraError, NshenvError, warn
from ._system.time_limit import deadline_in, in_background, or_warning
from .cluster._gather import gather_with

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
    _watching: WatchFromWithin | None = None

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
        self._policy = Policy.of(lock, on_drift, ignore, include, cls)
        require_known_options(cls, options)
        self.filename, self.async_dump = filename, async_dump
        self._cls, self._options, self._watches = cls, options, watch
        self._limits = Limits(max_file_size, max_patch_size) if patch else None
        self._tagged_record: str | None = None
        self._resumed_record: object = None
        self._is_due = False
        self._writer: threading.Thread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None, "_watching": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In the first release these two were private, and there was no `cls`.
        renamed = {"_filename": "filename", "_async_dump": "async_dump"}
        vars(self).update({"_cls": EnvironmentConfig}, **{renamed.get(key, key): state[key] for key in state})

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._resumed_record, self._is_due = None, True

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._resumed_record = checkpoint.get(CHECKPOINT_KEY)
        is_guarded = self._is_due and self._policy.on_drift == "error" and trainer.is_global_zero
        if is_guarded and self._resumed_record is None:
            _log.warning("Drift cannot be measured: this callback did not write a record into the checkpoint")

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
        """Wait for the background write, which gives up at the attempt's deadline, and complete a watch."""
        writer, watching, self._writer, self._watching = self._writer, self._watching, None, None
        if writer:
            writer.join()
        if watching:
            watching.finish(error)

    def _begin(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Record and judge a fit. Every rank takes part in the same collectives, whatever happens to one."""
        if not self._is_due:
            return
        self._is_due = False
        attempt = Attempt(self._policy, self._limits if trainer.is_global_zero else None, math.inf)

        def capture() -> EnvironmentConfig:
            # The time starts here, since the wait for the other ranks is not nshenv's.
            attempt.deadline = deadline_in(self._options.get("timeout", DEFAULT_TIMEOUT))
            return attempt.capture(self._cls, {**_run_of(trainer, pl_module), **self._options})

        nodes = gather_with(capture, self._cls) if trainer.num_nodes > 1 and process_group() else []
        history = History(trainer.default_root_dir, self.filename)
        watches = self._watches and history.observer is None and not history.is_remote
        verdict: tuple[str | None, NshenvError | None] = (None, None)
        if trainer.is_global_zero:
            with noting_callers_threads():
                own = (
                    []
                    if nodes
                    else or_warning("The environment was not recorded", math.inf, lambda: [capture()])
                )
            nodes = own or nodes
            if nodes and watches:
                nodes[0] = as_started(nodes[0], trainer.world_size)
            verdict = (
                self._record(trainer, attempt, history, nodes)
                if nodes
                else (None, self._policy.unchecked_lock())
            )
        self._tagged_record, refusal = trainer.strategy.broadcast(verdict)
        if refusal:
            # A process that exits while gloo's thread still holds the broadcast's tensors aborts.
            trainer.strategy.barrier()
            raise refusal
        _stamp_weights_only_checkpoints(trainer, self._tagged_record)
        if watches:
            ranks = Ranks(trainer.global_rank, trainer.world_size)
            self._watching = WatchFromWithin(
                nodes[0] if nodes and trainer.is_global_zero else None, history, ranks, (), self._limits
            )
        if trainer.is_global_zero:
            declare(_hyperparameters_of(trainer, pl_module))

    def _record(
        self, trainer: pl.Trainer, attempt: Attempt, history: History, nodes: list[EnvironmentConfig]
    ) -> tuple[str | None, NshenvError | None]:
        """Judge and write the attempt on rank 0. Return the text for its checkpoints, and what must stop it."""
        record, failure = nodes[0], "The environment was not fully recorded"
        tagged = or_warning(failure, math.inf, lambda: CHECKPOINT_TAG + to_json(record))
        self._policy.warn_of_empty_inclusions(record)
        attempt.adapt_to(history)
        refusal = attempt.judge(nodes, self._earlier)
        or_warning(failure, math.inf, lambda: self._warn_if_nodes_differ(nodes))
        write = functools.partial(attempt.write, history, record, attempt.code(record), refusal)
        if refusal or self._watches or history.observer or not self.async_dump:
            write()
        else:
            self._writer = in_background(write)
        or_warning(
            "The loggers were not told of the environment",
            attempt.deadline,
            lambda: _tell_loggers(trainer, record),
        )
        return tagged, refusal

    def _warn_if_nodes_differ(self, nodes: list[EnvironmentConfig]) -> None:
        between = diff(*nodes, ignore=(*self._policy.ignore, "context", "seed")) if len(nodes) > 1 else None
        if between:
            _log.warning("The nodes of this run differ. %s", between)

    def _earlier(self) -> list[EnvironmentConfig]:
        if not isinstance(self._resumed_record, str):
            return []
        try:
            return [
                from_text(
                    self._resumed_record.removeprefix(CHECKPOINT_TAG), "the checkpoint's record", AnyRecord
                )
            ]
        except NshenvError as error:
            warn("Drift cannot be measured", error)
            return []


def _attribute(holder: object, name: str) -> Any:
    """A user's property may raise anything, and that must not cost the record."""
    try:
        return getattr(holder, name)
    except Exception:
        return None


def _run_of(trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
    """The arguments of a capture. `trainer.log_dir` is a collective call, so it is not among them."""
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

"""A callback for Hugging Face's `Trainer` that records each training and guards it against drift."""

import atexit
import dataclasses
import functools
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ._attempt.attempt import Attempt
from ._attempt.options import OnDrift, Options
from ._attempt.ranks import Decision, Team
from ._attempt.trainer import Resumed, begin_training
from ._code.patch import Limits
from ._compare.rule import Terms
from ._probes.hugging_face import (
    model_settings,
    note_what_is_resolved,
    optimizer_settings,
    pretrained_inputs,
    scheduler_settings,
)
from ._probes.inputs import as_paths
from ._probes.request import CaptureOptions
from ._probes.schedulers.launcher import process_group
from ._sections.root import EnvironmentConfig
from ._storage.checkpoints import CHECKPOINT_KEY, CHECKPOINT_TAG
from ._storage.finding import DEFAULT_FILENAME
from ._system.errors import MissingExtraError
from ._system.files import PathLike, write_atomically
from ._system.time_limit import deadline_in, or_warning
from ._watch.launch import ending_by
from ._watch.logs import Ranks

__all__ = ["EnvironmentDumpCallback"]

try:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.utils import hub
except ModuleNotFoundError as error:
    raise MissingExtraError("transformers") from error

note_what_is_resolved(hub)

# These say where a run's files go, what it is called, or which rank this is.
_CONTEXT_ARGUMENTS = (
    "output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "local_rank", "hub_model_id", "hub_token",
)  # fmt: skip

_unfinished: dict[str, Attempt] = {}
"""The trainings that have begun and not ended, by their record's name. A callback hears of no exception."""


class EnvironmentDumpCallback(TrainerCallback):
    """Writes the record of each `train()` into the output directory and into each of its checkpoints.

    Args:
        filename: Of the first record; later ones get `_v1`, `_v2` and so on.
        lock: A lock or a record that every node must match, or all ranks stop.
        on_drift: What to do when the environment differs from that of the checkpoint being resumed.
        watch: Also record what the training reads and loads, and how it ends.
        options: Passed to the capture; `params` and `inputs` add to the trainer's. The rest is as for `record_run`.
    """

    def __init__(
        self,
        filename: str = DEFAULT_FILENAME,
        *,
        lock: EnvironmentConfig | PathLike | None = None,
        on_drift: OnDrift = "warn",
        ignore: Terms = (),
        patch: bool = True,
        max_file_size: int = Limits.untracked_file,
        max_patch_size: int = Limits.patch,
        include: Terms = (),
        cls: type[EnvironmentConfig] = EnvironmentConfig,
        watch: bool = True,
        **options: Unpack[CaptureOptions],
    ) -> None:
        limits = Limits(max_file_size, max_patch_size) if patch else None
        self._options = Options.parse(options, lock, on_drift, ignore, include, filename, limits, cls)
        self._filename = filename
        self._watches = watch

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        earlier = _unfinished.pop(self._filename, None)
        if earlier:
            earlier.end(None)
        ranks = Ranks(args.process_index, args.world_size)
        attempt = Attempt(self._options, args.output_dir or ".", ranks, may_be_uploaded=True)

        def find_options() -> dict[str, Any]:
            find = functools.partial(
                _run_of, args, state.max_steps, parts, self._options.capture, attempt.writes
            )
            return (
                or_warning("The trainer's arguments and model are not recorded", attempt.deadline, find) or {}
            )

        # The trainer saves its callbacks' states with each checkpoint, and has them back after a resume.
        saved: Any = state.stateful_callbacks
        resumed = Resumed(saved.get(CHECKPOINT_KEY)) if state.global_step else None
        begin_training(attempt, _team_of(ranks), resumed, find_options, watch=self._watches)
        _unfinished[self._filename] = attempt
        saved.pop(CHECKPOINT_KEY, None)
        if attempt.checkpoint_text:
            saved[CHECKPOINT_KEY] = attempt.checkpoint_text

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        attempt = _unfinished.get(self._filename)
        # A search's checkpoints lie in folders whose names a callback is not told.
        if attempt and attempt.checkpoint_text and args.should_save and not state.is_hyper_param_search:
            file = Path(args.output_dir or ".", f"checkpoint-{state.global_step}", self._filename)
            content = attempt.checkpoint_text.removeprefix(CHECKPOINT_TAG).encode()
            or_warning(
                f"{file} was not written",
                deadline_in(self._options.timeout),
                lambda: write_atomically(file, content, overwrite=True) if file.parent.is_dir() else None,
            )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        attempt = _unfinished.pop(self._filename, None)
        if attempt:
            attempt.end(ending_by(None))


@atexit.register
def _end_unfinished() -> None:
    """Complete the record of a training that an exception broke off, if that also ended the program."""
    error: BaseException | None = getattr(sys, "last_value", None)
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    is_from_training = any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames)
    while _unfinished:
        _unfinished.popitem()[1].end(ending_by(error) if is_from_training else None)


def _team_of(ranks: Ranks) -> Team:
    distributed = process_group()
    if not distributed or ranks.count == 1:
        return Team(False, lambda value: value, lambda: None)

    def broadcast(value: Decision) -> Decision:
        values = [value]
        distributed.broadcast_object_list(values, src=0)
        return values[0]

    return Team(True, broadcast, distributed.barrier)


def _parameters_of(args: TrainingArguments, steps: int, parts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the training arguments, and the settings of the model, the optimizer and the scheduler."""
    names = (field.name for field in dataclasses.fields(args) if field.init)
    return {name: getattr(args, name) for name in names if name not in _CONTEXT_ARGUMENTS} | {
        "model": model_settings(parts["model"]),
        "optimizer": optimizer_settings(parts["optimizer"], args),
        "scheduler": scheduler_settings(parts["lr_scheduler"], args, steps),
    }


def _run_of(
    args: TrainingArguments,
    steps: int,
    parts: Mapping[str, Any],
    given: Mapping[str, Any],
    is_first_rank: bool,
) -> dict[str, Any]:
    """Return the options of a capture. Only the first rank spends time on parameters and inputs."""
    model = parts.get("model")
    folder = os.path.abspath(args.output_dir or ".")
    run = {"model": model, "seed": args.seed, "base_dir": folder, "checkpoint_dir": folder}
    run["log_dir"] = getattr(args, "logging_dir", None)
    if not is_first_rank:
        return run
    # Under an empty name, the user's own parameters keep their keys as they are.
    own_params = {} if given.get("params") is None else {"": given["params"]}
    pretrained = pretrained_inputs(model, parts.get("processing_class") or parts.get("tokenizer"))
    inputs = [*pretrained, *as_paths(given.get("inputs") or ())]
    return run | {"params": _parameters_of(args, steps, parts) | own_params, "inputs": inputs}

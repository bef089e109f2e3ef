"""A callback for Hugging Face's `Trainer` that records each training and guards it against drift."""

import atexit
import dataclasses
import sys
import traceback
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from ._attempt.options import Options
from ._attempt.program import AllKeywords, Training
from ._probes import hugging_face
from ._probes.inputs import as_paths
from ._probes.launcher import process_group
from ._sections.root import EnvironmentConfig
from ._storage.checkpoints import CHECKPOINT_KEY, CHECKPOINT_TAG
from ._storage.numbering import DEFAULT_FILENAME
from ._system.errors import MissingExtraError
from ._system.files import write_atomically
from ._system.time_limit import deadline_in, or_warning
from ._watch.logs import Ranks
from ._watch.processes import Ending

__all__ = ["EnvironmentDumpCallback"]

try:
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.utils import hub
except ModuleNotFoundError as error:
    raise MissingExtraError("transformers") from error

hugging_face.note_what_is_resolved(hub)

# These say where a run's files go, what it is called, or which rank this is.
_CONTEXT_ARGUMENTS = (
    "output_dir", "logging_dir", "run_name", "resume_from_checkpoint", "local_rank", "hub_model_id", "hub_token",
)  # fmt: skip

_unfinished: dict[str, Training] = {}
"""The trainings that have begun and not ended, by their record's name. A callback hears of no exception."""


class EnvironmentDumpCallback(TrainerCallback):
    """Writes the record of each `train()` into the output directory and into each of its checkpoints.

    Args:
        filename: Of the first record; later ones get `_v1`, `_v2` and so on.
        lock: A lock or a record that every node must match, or all ranks stop.
        on_drift: What to do when the environment differs from that of the checkpoint being resumed.
        watch: Also record what the training reads and loads, and how it ends.
        options: Passed to the capture; `params` and `inputs` add to the trainer's. The rest is as for `record_run`.

    Example:
        trainer = transformers.Trainer(model, arguments, callbacks=[EnvironmentDumpCallback()])
    """

    def __init__(
        self,
        filename: str = DEFAULT_FILENAME,
        *,
        cls: type[EnvironmentConfig] = EnvironmentConfig,
        watch: bool = True,
        **options: Unpack[AllKeywords],
    ) -> None:
        self._options = Options.of_keywords(options, filename, cls)
        self._watches = watch

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        earlier = _unfinished.pop(self._options.filename, None)
        if earlier:
            earlier.end(None)
        attempt = Training(self._options, args.output_dir or ".", Ranks(args.process_index, args.world_size))
        attempt.may_be_uploaded = True
        # The trainer saves its callbacks' states with each checkpoint, and has them back after a resume.
        saved: Any = state.stateful_callbacks
        if state.global_step:
            attempt.resumed = saved.get(CHECKPOINT_KEY) or ""

        def find_options() -> dict[str, Any]:
            failure = "The trainer's arguments and model are not recorded"
            return or_warning(failure, attempt.deadline, lambda: _run_of(attempt, args, state, parts)) or {}

        nodes = attempt.capture_nodes(find_options, gathers=args.world_size > 1)
        attempt.begin_together(nodes, _ProcessGroup() if process_group() else None, self._watches)
        _unfinished[self._options.filename] = attempt
        saved.pop(CHECKPOINT_KEY, None)
        if attempt.checkpoint_text:
            saved[CHECKPOINT_KEY] = attempt.checkpoint_text

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        attempt = _unfinished.get(self._options.filename)
        # A search's checkpoints lie in folders whose names a callback is not told.
        if attempt and attempt.checkpoint_text and args.should_save and not state.is_hyper_param_search:
            file = Path(args.output_dir or ".", f"checkpoint-{state.global_step}", self._options.filename)
            content = attempt.checkpoint_text.removeprefix(CHECKPOINT_TAG).encode()
            or_warning(
                f"{file} was not written",
                deadline_in(self._options.timeout),
                lambda: write_atomically(file, content, overwrite=True) if file.parent.is_dir() else None,
            )

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        attempt = _unfinished.pop(self._options.filename, None)
        if attempt:
            attempt.end(Ending(0))


@atexit.register
def _end_unfinished() -> None:
    """Complete the record of a training that an exception broke off, if that also ended the program."""
    error: BaseException | None = getattr(sys, "last_value", None)
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    is_from_training = any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames)
    while _unfinished:
        _unfinished.popitem()[1].end(Ending.by(error) if is_from_training else None)


class _ProcessGroup:
    """The collectives of `torch.distributed`."""

    def broadcast(self, value: Any) -> Any:
        values = [value]
        process_group().broadcast_object_list(values, src=0)
        return values[0]

    def barrier(self) -> None:
        process_group().barrier()


def _run_of(attempt: Training, args: TrainingArguments, state: TrainerState, parts: Any) -> dict[str, Any]:
    """Return the options of a capture. Only the first rank spends time on parameters and inputs."""
    model = parts.get("model")
    run = {"model": model, "seed": args.seed, "checkpoint_dir": attempt.folder}
    run["log_dir"] = getattr(args, "logging_dir", None)
    if not attempt.writes:
        return run
    names = (field.name for field in dataclasses.fields(args) if field.init)
    params = {name: getattr(args, name) for name in names if name not in _CONTEXT_ARGUMENTS}
    params["model"] = hugging_face.model_settings(model)
    params["optimizer"] = hugging_face.optimizer_settings(parts["optimizer"], args)
    params["scheduler"] = hugging_face.scheduler_settings(parts["lr_scheduler"], args, state.max_steps)
    given = attempt.options.capture
    if given.get("params") is not None:
        params[""] = given["params"]  # Under an empty name, the user's own keep their keys as they are.
    tokenizer = parts.get("processing_class") or parts.get("tokenizer")
    inputs = [*hugging_face.pretrained_inputs(model, tokenizer), *as_paths(given.get("inputs") or ())]
    return run | {"params": params, "inputs": inputs}

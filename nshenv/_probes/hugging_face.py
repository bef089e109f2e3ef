"""What a Hugging Face `Trainer` was given: where its model came from, its state, the optimizer and the scheduler."""

import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any

from .._system.text import printable
from .inputs import HUB_PREFIX, hub_entry

_log = logging.getLogger("nshenv")
_resolved_folders: set[str] = set()

# Saving a model adds these to its config, so they would differ after a resume.
_ADDED_BY_SAVING = ("transformers_version", "architectures", "_name_or_path", "dtype", "torch_dtype")
_MOST_WRAPPERS = 4


def note_what_is_resolved(hub: Any) -> None:
    """Wrap the function of `transformers.utils.hub` that finds a repository's files, to learn their revision.

    A model of transformers 4 keeps its revision, but one of later versions may not.
    """
    resolve: Any = getattr(hub, "cached_files", None)

    @functools.wraps(resolve)
    def noting(*arguments: Any, **options: Any) -> Any:
        files = resolve(*arguments, **options)
        _resolved_folders.update(os.path.dirname(file) for file in files or () if isinstance(file, str))
        return files

    if resolve is not None:
        hub.cached_files = noting


def _sources_of(name: str, kept_revision: str | None) -> list[str]:
    if os.path.exists(name):
        return [name]
    cache = sys.modules["huggingface_hub.constants"].HF_HUB_CACHE
    folder = Path(cache, f"models--{name.replace('/', '--')}")
    if kept_revision:
        return [str(folder / "snapshots" / kept_revision)]
    entries = {path: hub_entry(path) for path in sorted(_resolved_folders)}
    resolved = [path for path, entry in entries.items() if entry and entry[0] == HUB_PREFIX + name]
    if resolved:
        return resolved
    snapshots = [str(path) for path in folder.glob("snapshots/*")]
    is_alone = len(snapshots) == 1
    outcome = "taken to be the only one in the default cache" if is_alone else "unknown"
    advice = "to be sure of it, import nshenv.transformers before loading it"
    _log.warning("The revision of %s is %s; %s", printable(name), outcome, advice)
    return snapshots if is_alone else [HUB_PREFIX + name]


def pretrained_inputs(model: object, tokenizer: object) -> list[str]:
    """Return the folders, local or in the Hugging Face cache, of whichever of the two was pretrained."""
    config = getattr(model, "config", None)
    revisions = {
        getattr(tokenizer, "name_or_path", None): None,
        getattr(config, "name_or_path", None): getattr(config, "_commit_hash", None),
    }
    return [path for name, revision in revisions.items() if name for path in _sources_of(str(name), revision)]


def _unwrapped(part: Any, attribute: str) -> Any:
    """Return what lies within Accelerate's and DeepSpeed's wrappers, which each hold it under this name."""
    for _ in range(_MOST_WRAPPERS):
        part = getattr(part, attribute, None) or part
    return part


def model_settings(model: Any) -> dict[str, Any]:
    """Return a model's config, and what a program can change without changing that."""
    config = getattr(model, "config", None)
    items = config.to_diff_dict().items() if config is not None and hasattr(config, "to_diff_dict") else ()
    weights = dict(model.named_parameters())
    return {name: value for name, value in items if name not in _ADDED_BY_SAVING} | {
        "dtype": ", ".join(sorted({str(item.dtype).removeprefix("torch.") for item in weights.values()})),
        "attn_implementation": getattr(config, "_attn_implementation", None),
        "frozen": [name for name, item in weights.items() if not item.requires_grad],
    }


def optimizer_settings(wrapped: Any, args: Any) -> dict[str, Any]:
    """Return an optimizer's class and settings. Its groups' are left out where the training arguments tell them."""
    optimizer = _unwrapped(wrapped, "optimizer")
    # A switch that is off is left out, since new releases of torch and loading a state add some.
    settings = {
        name: value
        for name, value in getattr(optimizer, "defaults", {}).items()
        if name not in ("lr", "weight_decay") and value is not None and value is not False
    }
    groups = getattr(optimizer, "param_groups", ())
    # A scheduler changes `lr`, and most keep the first value beside it.
    rates = [group.get("initial_lr", group.get("lr")) for group in groups]
    decays = [group.get("weight_decay") for group in groups]
    if any(rate != args.learning_rate for rate in rates):
        settings["lr"] = rates
    if decays != [args.weight_decay, 0.0]:
        settings["weight_decay"] = decays
    return {"class": type(optimizer).__name__, **settings}


def scheduler_settings(wrapped: Any, args: Any, steps: int) -> dict[str, Any]:
    """Return a scheduler's class, and for one of transformers' its function and any settings of its own."""
    scheduler = _unwrapped(wrapped, "scheduler")
    settings: dict[str, Any] = {"class": type(scheduler).__name__}
    function = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    if isinstance(function, functools.partial):
        told = {"num_training_steps": steps, "num_warmup_steps": args.get_warmup_steps(steps)}
        settings |= {name: value for name, value in function.keywords.items() if told.get(name) != value}
        function = function.func
    return settings | {"function": getattr(function, "__name__", None)}

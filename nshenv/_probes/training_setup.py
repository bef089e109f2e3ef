"""What a Hugging Face `Trainer` was given beside its arguments: the model's state, the optimizer and the scheduler."""

import functools
from typing import Any

# Saving a model adds these to its config, so they would differ after a resume.
_ADDED_BY_SAVING = ("transformers_version", "architectures", "_name_or_path", "dtype", "torch_dtype")
_MOST_WRAPPERS = 4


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

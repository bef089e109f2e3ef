"""Marks: a few fixed samples of the weights and gradients, at optimizer steps 1, 2, 4, 8 and so on.

This runs inside the training loop of people who did not ask for it. It draws no random number, calls no collective,
reads only this rank's shards, keeps no tensor alive, and between two marks does nothing but count.
"""

from __future__ import annotations

import struct
import weakref

from .torch_state import SWITCHES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_VALUES_PER_MARK = (320, 96, 32, 32)
"""For each optimizer in the order of their first steps. Later ones get no marks."""
_LEAST_PER_TENSOR = 4
_MOST_PER_TENSOR = 32
_LONGEST_NAME = 80
_GOLDEN_RATIO = 0.6180339887498949
_KNOWN_DEVICES = ("cpu", "cuda")
_BY_PRECISION = ("float64", "float32", "tf32", "float16", "bfloat16")
_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")


def _name_of(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def _local_values(tensor: Any, torch: Any) -> Any:
    """Return the real numbers that this process holds of a tensor; None if they cannot be read plainly."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's shard.
    # Any other subclass may compute, communicate, or hold no data at all.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.device.type not in _KNOWN_DEVICES or tensor.is_nested or not tensor.numel():
        return None
    tensor = tensor.detach()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor if _name_of(tensor.dtype) in _BY_PRECISION else None


def _samples(tensor: Any, count: int, torch: Any) -> list[float]:
    """Return values at places that depend on a tensor's size alone. Where there is no tensor, they are zero."""
    values = None if tensor is None else _local_values(tensor, torch)
    if values is None:
        return [0.0] * count
    places = [int(values.numel() * (number * _GOLDEN_RATIO % 1)) for number in range(1, count + 1)]
    return list(values.take(torch.tensor(places, device=values.device)).tolist())


def _named_parameters(module: Any, prefix: str, seen: set[int]) -> Iterator[tuple[int, str]]:
    """Yield the id and the name of each parameter. The module's own methods may have been overridden."""
    seen.add(id(module))
    for name, parameter in vars(module).get("_parameters", {}).items():
        yield id(parameter), prefix + name
    for name, child in vars(module).get("_modules", {}).items():
        if child is not None and id(child) not in seen:
            yield from _named_parameters(child, prefix if name in _WRAPPERS else f"{prefix}{name}.", seen)


def _names_of(wanted: set[int], modules: list[Any]) -> dict[int, str]:
    """Return the names of some parameters, as the outermost module that holds the most of them has them."""
    children = {id(child) for module in modules for child in vars(module).get("_modules", {}).values()}
    roots = [module for module in modules if id(module) not in children]
    tables = [
        {key: name for key, name in _named_parameters(root, "", set()) if key in wanted} for root in roots
    ]
    names: dict[int, str] = {}
    for table in sorted(tables, key=len):
        names.update(table)
    return names


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _lowest(precisions: Any) -> str:
    return max(precisions, key=_BY_PRECISION.index, default="float32")


def _steps_taken(optimizer: Any, was_loaded: bool) -> int | None:
    """Return how many steps an optimizer had taken before this process; None if it was resumed and does not count."""
    state = next(iter(optimizer.state.values()), None)
    if isinstance(state, dict) and "step" in state:
        return int(state["step"])
    return None if state or was_loaded else 0


class Track:
    """The marks of one optimizer."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.was_loaded = False
        self.step = 0
        self.is_stepping = False
        self.weights: list[float] | None = None
        """The samples from before the present step, if that gets a mark."""
        self._chosen: list[int] = []
        self._count = 0
        self._format = "f"

    def describe(self, optimizer: Any, modules: list[Any], torch: Any) -> dict[str, Any]:
        """Choose the tensors to sample, and return what a record says of them."""
        parameters = _parameters_of(optimizer)
        local = {index: _local_values(parameter, torch) for index, parameter in enumerate(parameters)}
        usable = [index for index in local if local[index] is not None and parameters[index].requires_grad]
        dtypes = {_name_of(local[index].dtype) for index in usable}
        self._format = "d" if dtypes == {"float64"} else "f"
        room = _VALUES_PER_MARK[self.number] * struct.calcsize("f") // struct.calcsize(self._format)
        most = min(len(usable), room // _LEAST_PER_TENSOR)
        self._chosen = [usable[number * (len(usable) - 1) // max(most - 1, 1)] for number in range(most)]
        self._count = min(room // max(most, 1), _MOST_PER_TENSOR)
        names = _names_of({id(parameters[index]) for index in self._chosen}, modules)
        return {
            "tensors": [
                names.get(id(parameters[index]), f"#{index}")[-_LONGEST_NAME:] for index in self._chosen
            ],
            "sizes": [local[index].numel() for index in self._chosen],
            "dtype": _lowest(dtypes),
            "start": _steps_taken(optimizer, self.was_loaded),
        }

    def sample(self, optimizer: Any, torch: Any, *, of_gradients: bool) -> list[float]:
        parameters = _parameters_of(optimizer)
        values = []
        for index in self._chosen:
            parameter = parameters[index] if index < len(parameters) else None
            values += _samples(
                getattr(parameter, "grad", None) if of_gradients else parameter, self._count, torch
            )
        return values

    def packed(self, values: list[float]) -> str:
        return struct.pack(f"<{len(values)}{self._format}", *values).hex()


class Marks:
    """Follows a process's optimizers. `note` takes what is to be logged."""

    def __init__(self, note: Any) -> None:
        self._note = note
        self._tracks: weakref.WeakKeyDictionary[Any, Track | None] = weakref.WeakKeyDictionary()
        self._loaded: weakref.WeakSet[Any] = weakref.WeakSet()
        self._count = 0

    def loaded(self, optimizer: Any) -> None:
        """Note that an optimizer has been given a saved state. Its steps so far were no training."""
        self._loaded.add(optimizer)
        track = self._tracks.get(optimizer)
        # A distributed checkpoint takes one empty step first, to have a state to load into.
        if track and track.step == 1:
            self._tracks[optimizer] = Track(track.number)

    def before_step(self, optimizer: Any, torch: Any, modules: Any, is_marking: Any) -> Track | None:
        """Count a step, and sample the weights if it gets a mark."""
        if optimizer not in self._tracks:
            self._tracks[optimizer] = Track(self._count) if self._count < len(_VALUES_PER_MARK) else None
            self._count += 1
        track = self._tracks[optimizer]
        # A subclass's step calls its base's, and each is hooked.
        if track is None or track.is_stepping:
            return None
        track.is_stepping = True
        track.step += 1
        track.weights = None
        if track.step & (track.step - 1) or not is_marking():
            return track
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return track
        if track.step == 1:
            track.was_loaded = optimizer in self._loaded
            self._note(optimizer=track.number, head=track.describe(optimizer, list(modules.values()), torch))
        track.weights = track.sample(optimizer, torch, of_gradients=False)
        return track

    def after_step(self, optimizer: Any, torch: Any, autocast: set[Any]) -> None:
        """Complete a mark. With a closure, as under Lightning, there are gradients only now."""
        track = self._tracks.get(optimizer)
        if track is None:
            return
        track.is_stepping = False
        weights, track.weights = track.weights, None
        if weights:
            gradients = track.sample(optimizer, torch, of_gradients=True)
            precision = _lowest(
                {
                    "float64",
                    *set(map(_name_of, autocast)).intersection(_BY_PRECISION),
                    *_tf32_in_use(optimizer, torch),
                }
            )
            mark = {"weights": track.packed(weights), "gradients": track.packed(gradients)}
            self._note(optimizer=track.number, step=track.step, mark=mark, precision=precision)


def _tf32_in_use(optimizer: Any, torch: Any) -> list[str]:
    on_gpu = [parameter for parameter in _parameters_of(optimizer) if parameter.device.type == "cuda"]
    has_convolutions = any(parameter.ndim > 2 for parameter in on_gpu)
    is_used = SWITCHES["matmul_allow_tf32"](torch) or (
        has_convolutions and SWITCHES["cudnn_allow_tf32"](torch)
    )
    return ["tf32"] if on_gpu and is_used else []

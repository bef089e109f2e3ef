"""What the observer learns from inside other libraries. Every patch that a watch makes to one is here."""

from __future__ import annotations

import os
import sys

from .patches import after_import, hide_from_compiler, imported, wrap
from .variables import GUARD_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LARGEST_PLAIN_SEED = 1 << 53
_MOST_UNSEEDED = 20
_MAP_NORESERVE = 0x4000
"""Without this flag, Linux refuses a private map that is larger than its memory."""
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def _as_recorded(seed: Any) -> int | str:
    """Return a seed as a number or, if it is text, an array or huge, as a checksum of that."""
    if hasattr(seed, "__index__") and not getattr(seed, "ndim", 0) and abs(int(seed)) < _LARGEST_PLAIN_SEED:
        return int(seed)
    from zlib import crc32

    return f"crc32:{crc32(ascii(seed.tolist() if hasattr(seed, 'tolist') else seed).encode()):08x}"


def _users_line() -> str | None:
    """Return the line of the user's code that has called into `random` or numpy; None if a library did."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (
        "random",
        "numpy",
        __name__.split(".")[0],
    ):
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else "<"
    is_of_library = "-packages/" in file or file.startswith(("<", _STANDARD_LIBRARY))
    return None if is_of_library else f"{os.path.basename(file)}:{frame.f_lineno}"


def _map_read_only_files_privately() -> None:
    """Have a writable `mmap` succeed on an input that a rerun's guard has opened read-only.

    The native library cannot do this: with `mmap` wrapped there, UCX fails to install its own memory hooks.
    """
    import mmap

    class Map(mmap.mmap):
        def __new__(cls, fileno: int, length: int, *arguments: Any, **options: Any) -> Map:
            try:
                return super().__new__(cls, fileno, length, *arguments, **options)
            except PermissionError:
                offset = arguments[3] if len(arguments) > 3 else options.get("offset", 0)
                return super().__new__(cls, fileno, length, mmap.MAP_PRIVATE | _MAP_NORESERVE, offset=offset)

    vars(mmap)["mmap"] = Map


class Libraries:
    """Follows the seeds, the optimizers, the files behind a cached data set, and what trainers log.

    `tell` calls a method of each observer, given its name and arguments, and keeps its failures from the program.
    """

    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell
        self.torchs_own_seed: int | None = None
        self.seeds: dict[str, int | str] = {}
        self.modules: Any = None
        """The modules that have been built, by id, from which the marks get their tensors' names."""
        self._without_seed: set[str] = set()
        self._first_states: dict[str, tuple[Callable[[], object], object]] = {}
        """For each global generator, how to read its state, and the state that it began with."""
        self._follows_optimizers = False
        self._came_late = {name for name in ("torch", "random", "numpy.random") if name in sys.modules}
        after_import("torch", self._patch_torch)
        after_import("random", self._patch_random)
        after_import("numpy.random", self._patch_numpy)
        after_import("transformers.trainer_callback", self._patch_transformers)
        after_import("lightning.pytorch.trainer.trainer", self._patch_lightning)
        after_import("pytorch_lightning.trainer.trainer", self._patch_lightning)
        after_import("datasets.builder", self._patch_datasets)
        if GUARD_VARIABLE in os.environ:
            _map_read_only_files_privately()

    def _patch_torch(self, torch: Any) -> None:
        if "torch" not in self._came_late:
            self.torchs_own_seed = torch.default_generator.initial_seed()
        if torch.manual_seed is torch.random.manual_seed:
            wrap(torch.random, "manual_seed", after=lambda *_, **_options: self._tell("log_state"))
            torch.manual_seed = torch.random.manual_seed

    def follow_optimizers(self) -> None:
        """Have each observer hear of every optimizer's steps."""
        if not self._follows_optimizers:
            self._follows_optimizers = True
            after_import("torch", self._hook_optimizers)

    def _hook_optimizers(self, torch: Any) -> None:
        import weakref

        # An older torch lacks this, and gets no marks. To torch.compile, each hook is then a function that returns.
        is_compiling = torch.compiler.is_dynamo_compiling
        tell = self._tell
        self.modules = weakref.WeakValueDictionary()
        modules = self.modules

        def before_step(optimizer: Any, _arguments: Any, _options: Any) -> None:
            if not is_compiling():
                tell("before_step", optimizer, torch)

        def after_step(optimizer: Any, _arguments: Any, _options: Any) -> None:
            if not is_compiling():
                tell("after_step", optimizer, torch)

        def on_registration(module: Any, _name: str, _part: Any) -> None:
            if not is_compiling():
                modules[id(module)] = module

        def on_autocast(context: Any, *_: Any, **_options: Any) -> None:
            if context._enabled:
                tell("entered_autocast", context.fast_dtype)

        def on_load(optimizer: Any, *_: Any, **_options: Any) -> None:
            # Accelerate moves a new optimizer's state to its device in this way.
            frame: Any = sys._getframe()
            while frame and not (
                frame.f_code.co_name == "__init__" and "accelerate" in frame.f_code.co_filename
            ):
                frame = frame.f_back
            if frame is None:
                tell("loaded_state", optimizer)

        for hook in (before_step, after_step, on_registration):
            hide_from_compiler(hook)
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(before_step)
        optimizers.register_optimizer_step_post_hook(after_step)
        wrap(optimizers.Optimizer, "load_state_dict", after=on_load)
        wrap(torch.autocast, "__init__", after=on_autocast)
        torch.nn.modules.module.register_module_module_registration_hook(on_registration)
        torch.nn.modules.module.register_module_parameter_registration_hook(on_registration)

    def set_seed(self, name: str, seed: Any) -> None:
        self._first_states.pop(name, None)
        if seed is None:
            self.seeds.pop(name, None)
            self._without_seed.add(f"{name} was seeded by the system")
        else:
            self.seeds[name] = _as_recorded(seed)

    def add_unseeded(self, name: str) -> None:
        line = _users_line()
        if line and len(self._without_seed) < _MOST_UNSEEDED:
            self._without_seed.add(f"{line} made a {name} generator with no seed")

    def _note_first_state(self, name: str, read_state: Callable[[], object]) -> None:
        if name not in self._came_late:
            self._first_states[name] = (read_state, read_state())

    def _patch_random(self, random: Any) -> None:
        shared = random.seed.__self__

        def seeded(generator: Any, a: Any = None, *_: Any, **_options: Any) -> None:
            if generator is shared:
                self._tell("seeded", "random", a)
            elif a is None:
                self._tell("made_without_seed", "random")

        wrap(random.Random, "seed", after=seeded)
        random.seed = shared.seed
        self._note_first_state("random", random.getstate)

    def _patch_numpy(self, random: Any) -> None:
        wrap(random, "seed", after=lambda seed=None: self._tell("seeded", "numpy", seed))
        self._note_first_state("numpy", lambda: (random.get_state()[1][0], random.get_state()[2]))
        # Each generator that is given no seed asks this function for one.
        wrap(random.bit_generator, "randbits", after=lambda _: self._tell("made_without_seed", "numpy"))

    def _patch_datasets(self, builder: Any) -> None:
        # With a warm cache, `load_dataset` never opens the files that it was given.
        wrap(
            builder.DatasetBuilder, "as_dataset", after=lambda made, *_, **_options: self._tell("built", made)
        )

    def _patch_transformers(self, callbacks: Any) -> None:
        def logged(
            _handler: Any, _arguments: Any, _state: Any, _control: Any, logs: Any = None, **_: Any
        ) -> None:
            self._tell("add_metrics", logs or {})

        wrap(callbacks.CallbackHandler, "on_log", after=logged)

    def _patch_lightning(self, trainers: Any) -> None:
        # Only at the end of a fit or a test: reading a metric waits for the GPU.
        wrap(
            trainers.Trainer,
            "_teardown",
            before=lambda trainer: self._tell("add_lightnings_metrics", trainer),
        )

    def unseeded(self) -> list[str]:
        """Return a sentence for each source of randomness that was used with no seed."""
        found = set(self._without_seed)
        for name, (read_state, first) in self._first_states.items():
            if read_state() != first:
                found.add(f"{name} was used and never seeded")
        return sorted(found)


def notebook_cells() -> list[str]:
    shell = getattr(imported("IPython"), "get_ipython", lambda: None)()
    return list(map(str, shell.history_manager.input_hist_raw[1:])) if shell else []

"""The two ways in which the observer reaches into other libraries: after their import, and around one function."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether an exception came out of a function that was given the frame which it interrupted."""
    step = error.__traceback__
    while step and step.tb_next:
        given = list(step.tb_next.tb_frame.f_locals.values())
        given += [item for value in given if type(value) is tuple for item in value]
        if any(value is step.tb_frame for value in given):
            return True
        step = step.tb_next
    return False


def imported(name: str) -> Any:
    """Return a module if its import has finished; else None."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _quietly(action: Callable[..., object], /, *arguments: Any, **options: Any) -> None:
    try:
        action(*arguments, **options)
    except Exception as error:  # A library with other internals is no reason to end the job.
        if is_from_signal_handler(error):
            raise


def _unnoticed(function: Any) -> Any:
    """Return a function whose frame `warnings` and `logging` pass over when they look for a caller.

    Else a warning would seem to come from here, and escape the program's filters. They know importlib's by name.
    """
    function.__code__ = function.__code__.replace(
        co_filename="<nshenv's wrapper, as unseen as importlib._bootstrap>"
    )
    return function


class _ImportWatcher:
    """A finder that leaves the finding to the others, and acts when some modules have been run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                # A loader that has a path serves this module alone.
                if hasattr(spec.loader, "path"):
                    self._act_after(spec.loader, name)
                return spec
        return None

    def _act_after(self, loader: Any, name: str) -> None:
        def exec_module(module: Any) -> None:
            del loader.exec_module
            loader.exec_module(module)
            for action in self.waiting.pop(name, ()):
                _quietly(action, module)

        loader.exec_module = _unnoticed(exec_module)


_watcher = _ImportWatcher()


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Do something with a module: now if it is imported, and else when it has been."""
    if name in sys.modules:
        _quietly(action, sys.modules[name])
        return
    _watcher.waiting.setdefault(name, []).append(action)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def hide_from_compiler(function: Any, *, with_callees: bool = True) -> None:
    """Have torch.compile, once it is imported, never take a call of a function for something to compile."""

    def hide(frames: Any) -> None:
        if hasattr(frames, "set_code_exec_strategy"):
            actions = frames.FrameAction
            strategy = frames.FrameExecStrategy(
                actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT
            )
            frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            frames.skip_code(function.__code__)

    after_import("torch._dynamo.eval_frame", hide)


def wrap(owner: Any, name: str, before: Any = None, after: Any = None) -> None:
    """Replace a function of a module or class by one that also calls `before` and `after` with its arguments."""
    function = getattr(owner, name)
    # While torch.compile reads through a call, this is true, and the rest of ours is as if it were not there.
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        is_traced = is_compiling()
        if before and not is_traced:
            _quietly(before, *arguments, **options)
        result = function(*arguments, **options)
        if after and not is_traced:
            _quietly(after, *arguments, **options)
        return result

    # Pickle finds a function by these names, as when `numpy.random.seed` is given to a spawned worker.
    is_method = isinstance(owner, type)
    wrapper.__module__ = owner.__module__ if is_method else owner.__name__
    wrapper.__qualname__ = f"{owner.__qualname__}.{name}" if is_method else name
    wrapper.__name__ = name
    wrapper.__doc__ = function.__doc__
    vars(wrapper)["__wrapped__"] = function
    hide_from_compiler(_unnoticed(wrapper), with_callees=False)
    hide_from_compiler(_quietly)
    setattr(owner, name, wrapper)

"""Lets `torch.load(weights_only=True)`, the default since torch 2.6, open a checkpoint that holds a record.

Lightning pickles a model's hyperparameters, and torch unpickles only the classes that it was told of. nshenv
must not import torch, so it tells torch at once if that is imported, and otherwise when it is.

`import nshenv` imports this file, so it imports the standard library only.
"""

import contextlib
import copyreg
import importlib
import sys
from typing import Any

_FIRST_TORCH = "2.6"
"""Earlier ones unpickle anything by default, and cannot be given a global's name."""

_waiting: list[tuple[Any, str]] = []


def _tell_torch() -> None:
    add_safe_globals = getattr(sys.modules.get("torch.serialization"), "add_safe_globals", None)
    if add_safe_globals is None:
        return
    entries, _waiting[:] = list(_waiting), []
    # This may run inside `import torch`, which must not fail for it. torch's version compares as a version.
    with contextlib.suppress(Exception):
        if sys.modules["torch"].__version__ >= _FIRST_TORCH:
            add_safe_globals(entries)


def allow(value: Any, name: str | None = None) -> None:
    """Let torch unpickle a class or function, which a pickle knows by `name` or else by its own."""
    # Given with its name, an entry also outlives someone else's `with torch.serialization.safe_globals(...)`.
    _waiting.append((value, name or f"{value.__module__}.{value.__qualname__}"))
    _tell_torch()


def allow_enum(cls: Any) -> None:
    """Let torch unpickle the members of an enum."""
    allow(cls)
    # Early releases of Python 3.11 pickle a member as a call of `getattr`, which torch must go on refusing.
    # All others pickle it by value.
    if sys.version_info[:2] == (3, 11) and getattr(cls.__reduce_ex__, "__module__", None) == "enum":
        copyreg.pickle(cls, lambda member: (cls, (member.value,)))


class _TorchWatcher:
    """A finder that finds nothing. It only learns, from the imports that torch makes, that torch is there."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if _waiting and name.startswith("torch."):
            _tell_torch()


def new_section(name: str) -> Any:
    """Return an unfilled instance of one of nshenv's models, for unpickling.

    Pickles name this function in place of the class, since a bare `import nshenv` defines no model yet.
    """
    package = importlib.import_module("nshenv")
    cls = getattr(package, name) if name.endswith("Config") else package.Section
    return cls.__new__(cls)


def install() -> None:
    """Begin to tell torch of nshenv's classes."""
    allow(new_section)
    if "torch" not in sys.modules:
        sys.meta_path.insert(0, _TorchWatcher())

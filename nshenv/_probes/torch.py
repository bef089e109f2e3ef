"""torch's build, read from its files; its switches, if it is already imported; and the BLAS that is loaded."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from .._model.capture import current, not_looked_at
from .._observer.audit import loaded_libraries
from .._regex import regex
from .._system import time_limit
from .._system.files import read_text
from . import once
from .interpreter import interpreter
from .metadata import installed

_ASSIGNED_STRING = regex(r"""(?m)^(\w+)(?::[^=\n]*)? *= *["']([^"'\n]*)["']""")
_callers_threads: ContextVar[int | None] = ContextVar("nshenv_torch_threads", default=None)

# MKL loads further libraries of its own at the first call, which would tell only when the process was asked.
_BLAS = regex(r"lib(\w*openblas|mkl_rt|mkl_core|blis|blas\.|flexiblas|armpl|nvpl_blas|satlas|tatlas).*")


def imported_torch() -> Any:
    """Return the module, if this process has imported it and is the one being described."""
    return None if current().python else sys.modules.get("torch")


def switch(read: Callable[[Any], Any]) -> Callable[[], Any]:
    """Make a field's reader of a function of the torch module. Without torch imported, it is not recorded."""

    def reader() -> Any:
        torch = imported_torch()
        if torch is None:
            not_looked_at()
            return None
        return read(torch)

    return reader


@contextlib.contextmanager
def noting_callers_threads() -> Iterator[None]:
    """Note torch's number of threads for the readers in a block. OpenMP keeps one for each thread that asks."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    can_ask = isinstance(count, types.BuiltinFunctionType) and not time_limit.is_supervised()
    token = _callers_threads.set(count() if count and can_ask else _callers_threads.get())
    try:
        yield
    finally:
        _callers_threads.reset(token)


def thread_count(torch: Any) -> Any:
    """Return the number that the caller's thread gave, or else this thread's."""
    return _callers_threads.get() or torch.get_num_threads()


def package_folders() -> list[str]:
    """Return where the torch package may lie, the likeliest first."""
    folders = [os.path.join(entry, "torch") for entry in interpreter().installed_path]
    imported_file = getattr(imported_torch(), "__file__", None)
    if imported_file:
        folders.insert(0, os.path.dirname(imported_file))
    copies = installed().copies.get("torch")
    source = copies[0].editable_folder() if copies else None
    if source:
        folders.append(os.path.join(source, "torch"))
    return folders


@once
def build_facts() -> dict[str, str] | None:
    """Return the strings assigned in `torch/version.py`; None if torch is not installed."""
    for folder in package_folders():
        text = read_text(os.path.join(folder, "version.py"))
        if text is not None:
            return dict(_ASSIGNED_STRING.findall(text))
    return None


def build_fact(name: str) -> str | None:
    """Return one of `build_facts`, such as `cuda` or `__version__`."""
    return (build_facts() or {}).get(name)


def build_if_installed() -> object:
    return None if build_facts() is None else "torch"


def blas_among(paths: Iterable[str]) -> list[str]:
    return sorted({name for name in map(os.path.basename, paths) if _BLAS.fullmatch(name)})


def loaded_blas() -> list[str] | None:
    """Return this process's BLAS libraries. It is not recorded until numpy or torch has had the chance to load one."""
    paths = [] if current().python or not sys.modules.keys() & {"numpy", "torch"} else loaded_libraries()
    if not paths:
        not_looked_at()
        return None
    return blas_among(paths)

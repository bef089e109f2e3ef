"""Where a class, or the main program, is defined."""

import os
import re
import sys
from pathlib import Path

from .._model.capture import shared
from .._system.files import sha256_of

_WRAPPED_MODULE_NAMES = ("_orig_mod", "_fsdp_wrapped_module", "module")


def class_of(obj: object) -> type:
    """Return a class as it is, or an instance's class.

    `torch.compile`, DDP, FSDP and DataParallel are seen through, to the model that they wrap.
    """
    while type(obj).__module__.startswith("torch."):
        children = getattr(obj, "__dict__", {}).get("_modules") or {}
        wrapped = [children[name] for name in _WRAPPED_MODULE_NAMES if name in children]
        if len(children) != 1 or not wrapped:
            break
        obj = wrapped[0]
    return obj if isinstance(obj, type) else type(obj)


def _source_file_of_module(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    if not isinstance(file, str) or file.endswith((".so", ".pyd", ".pyc")) or not os.path.isfile(file):
        return None
    return Path(os.path.abspath(file))


def _find_source_file(cls: type | None) -> Path | None:
    if cls is None:
        return _source_file_of_module("__main__")
    file = _source_file_of_module(cls.__module__)
    if file is None:
        return None
    name = re.escape(cls.__name__.partition("[")[0].encode())
    return file if re.search(rb"(?m)^[ \t]*class +" + name + rb"(?!\w)", file.read_bytes()) else None


def source_file(cls: type | None) -> Path | None:
    """Return the file that defines a class; for None, here and below, the main program's.

    A class made by `exec` or in C names a module that does not define it, and so has no file.
    """
    return shared(_find_source_file, cls)


def name(cls: type | None) -> str:
    """Return the class's own name, or the main script's without its suffix."""
    if cls is not None:
        return cls.__name__
    script = source_file(None)
    return script.stem if script else "__main__"


def module_name(cls: type | None) -> str:
    """Return the name of the class's module. A spawned process imports `__main__` under another name."""
    return "__main__" if cls is None or cls.__module__ == "__mp_main__" else cls.__module__


def full_name(cls: type | None) -> str:
    """Return the module's name and the class's qualified name."""
    return "__main__" if cls is None else f"{module_name(cls)}.{cls.__qualname__}"


def source_sha256(cls: type | None) -> str | None:
    """Return the digest of the whole source file."""
    file = source_file(cls)
    return sha256_of(file) if file else None

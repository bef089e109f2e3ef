"""Where a class, or the main program, is defined."""

import os
import re
import sys
from pathlib import Path

from .._system.files import sha256_of
from . import once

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


@once
def source_file(cls: type | None) -> Path | None:
    """Return the file that defines a class; for None, here and below, the main program's.

    A class made by `exec` or in C names a module that does not define it, and so has no file.
    """
    file = getattr(sys.modules.get("__main__" if cls is None else cls.__module__), "__file__", None)
    if not isinstance(file, str) or file.endswith((".so", ".pyd", ".pyc")) or not os.path.isfile(file):
        return None
    if cls is not None:
        name = re.escape(cls.__name__.partition("[")[0].encode())
        if not re.search(rb"(?m)^[ \t]*class +" + name + rb"(?!\w)", Path(file).read_bytes()):
            return None
    return Path(os.path.abspath(file))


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
    return "__main__" if cls is None else f"{module_name(cls)}.{cls.__qualname__}"


def source_sha256(cls: type | None) -> str | None:
    file = source_file(cls)
    return sha256_of(file) if file else None

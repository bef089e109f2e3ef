"""Where a class of the run (its config, model or datamodule) is defined."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.capture import shared
from .._model.markers import Kind
from .._model.section import Section


class EnvironmentClassInformationConfig(Section):
    """A class and the file that defines it. Paths are null for a class from a notebook, `exec` or C."""

    name: Annotated[str | None, Kind.CONTEXT] = None
    """Name of the class."""

    module: Annotated[str | None, Kind.CONTEXT] = None
    """Name of its module."""

    full_name: Annotated[str | None, Kind.CONTEXT] = None
    """Module and qualified name."""

    file_path: Annotated[Path | None, Kind.CONTEXT] = None
    """The file that the module was loaded from."""

    source_file_path: Annotated[Path | None, Kind.CONTEXT] = None
    """The source file that defines the class."""

    source_sha256: Annotated[str | None, Kind.CODE] = None
    """SHA-256 of the whole source file, as it is on disk at the capture."""

    @classmethod
    def from_class(cls, cls_: type) -> Self:
        return cls._collect(
            name=lambda: cls_.__name__,
            module=lambda: _module_name(cls_),
            full_name=lambda: f"{_module_name(cls_)}.{cls_.__qualname__}",
            file_path=lambda: shared(source_of, cls_),
            source_file_path=lambda: shared(source_of, cls_),
            source_sha256=lambda: _digest(shared(source_of, cls_)),
        )

    @classmethod
    def from_instance(cls, instance: object) -> Self:
        return cls.from_class(class_of(instance))

    @classmethod
    def from_current_environment(cls, obj: object = None) -> Self:
        """Describe a class or an instance; given nothing, the main program."""
        if obj is not None:
            return cls.from_class(class_of(obj))
        main = _file_of("__main__")
        return cls._collect(
            name=lambda: main.stem if main else "__main__",
            module=lambda: "__main__",
            full_name=lambda: "__main__",
            file_path=lambda: main,
            source_file_path=lambda: main,
            source_sha256=lambda: _digest(main),
        )


def class_of(obj: object) -> type:
    """`torch.compile`, DDP, FSDP and DataParallel are seen through, to the model that they wrap."""
    while type(obj).__module__.startswith("torch."):
        children = getattr(obj, "__dict__", {}).get("_modules") or {}
        wrapped = [
            children[name] for name in ("_orig_mod", "_fsdp_wrapped_module", "module") if name in children
        ]
        if len(children) != 1 or not wrapped:
            break
        obj = wrapped[0]
    return obj if isinstance(obj, type) else type(obj)


def _module_name(cls: type) -> str:
    # A spawned process imports the main script under another name.
    return "__main__" if cls.__module__ == "__mp_main__" else cls.__module__


def _file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    is_python = isinstance(file, str) and not file.endswith((".so", ".pyd", ".pyc")) and os.path.isfile(file)
    return Path(os.path.abspath(str(file))) if is_python else None


def source_of(cls: type) -> Path | None:
    """The file of the class's module, if it defines the class. One made by `exec` or in C only names it."""
    if not (file := _file_of(cls.__module__)):
        return None
    name = re.escape(cls.__name__.partition("[")[0].encode())
    return file if re.search(rb"(?m)^[ \t]*class +" + name + rb"(?!\w)", file.read_bytes()) else None


def _digest(file: Path | None) -> str | None:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file else None

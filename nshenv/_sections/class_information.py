"""Where a class of the run (its config, model or datamodule) is defined."""

from pathlib import Path
from typing import Annotated

from typing_extensions import Self

from .._model.markers import Kind, ReadFrom
from .._probes import classes
from . import checks
from .base import Section


class EnvironmentClassInformationConfig(Section):
    """A class and the file that defines it. Paths are null for a class from a notebook, `exec` or C."""

    name: Annotated[str | None, Kind.CONTEXT, ReadFrom(classes.name)] = None
    """Name of the class."""

    module: Annotated[str | None, Kind.CONTEXT, ReadFrom(classes.module_name)] = None
    """Name of its module."""

    full_name: Annotated[str | None, Kind.CONTEXT, ReadFrom(classes.full_name)] = None
    """Module and qualified name."""

    file_path: Annotated[Path | None, Kind.CONTEXT, ReadFrom(classes.source_file)] = None
    """The file that the module was loaded from."""

    source_file_path: Annotated[Path | None, Kind.CONTEXT, ReadFrom(classes.source_file)] = None
    """The source file that defines the class."""

    source_sha256: Annotated[str | None, Kind.CODE, checks.SHA256, ReadFrom(classes.source_sha256)] = None
    """SHA-256 of the whole source file, as it is on disk at the capture."""

    @classmethod
    def from_class(cls, cls_: type) -> Self:
        """Describe a class."""
        return cls._describing(cls_)

    @classmethod
    def from_instance(cls, instance: object) -> Self:
        """Describe an object's class, seeing through torch's wrappers."""
        return cls.from_class(classes.class_of(instance))

    @classmethod
    def from_current_environment(cls, obj: object = None) -> Self:
        """Describe a class or an instance; given nothing, the main program."""
        return cls._describing(None) if obj is None else cls.from_instance(obj)

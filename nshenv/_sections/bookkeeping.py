"""What a record says of itself: the fields that could not be read, and those that a subclass adds."""

from typing import Annotated

from .._model.markers import Kind
from . import checks
from .base import Section


class EnvironmentProblemConfig(Section):
    """A field that could not be read, or not in full."""

    field: Annotated[str | None, Kind.VOLATILE] = None
    """Dotted path of the field."""

    message: Annotated[str | None, Kind.VOLATILE] = None
    """What went wrong."""


class EnvironmentSubclassFieldConfig(Section):
    """What a program that lacks the record's class must know to compare one of that class's own fields."""

    kind: Annotated[str | None, Kind.VOLATILE, checks.KIND] = None
    """The field's kind, such as `inputs`."""

    alias: Annotated[list[str] | None, Kind.VOLATILE] = None
    """The steps of its path as the file spells them, if an alias makes that differ."""

    is_set: Annotated[bool | None, Kind.VOLATILE] = None
    """Whether it is a set, whose order means nothing."""

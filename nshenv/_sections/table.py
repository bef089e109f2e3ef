"""The field table of the record, read from the sections' markers without pydantic.

Importing pydantic and defining the models takes longer than most commands do. Yet the sections are the one place
where a field is written down. So their modules are imported a second time, under another package name, in which
`base` and `record` are replaced by the plain classes below. The same class statements then give plain classes.
"""

import importlib
import sys
import types
from datetime import datetime, timedelta
from typing import Annotated, Any

from .._model.fields import Fields, FieldTable, PlainSection, fields_of
from .._model.types import AtLeast

_PLAIN_PACKAGE = "nshenv._plain_sections"
_PLAIN_BASE = {
    "Section": PlainSection,
    "Record": PlainSection,
    "Count": Annotated[int, AtLeast(0)],
    "FormatNumber": Annotated[int, AtLeast(1)],
    "NonNegative": Annotated[float, AtLeast(0)],
    "Duration": timedelta,
    "Moment": datetime,
    "Triple": tuple[float, float, float],
}


def _plain_sections() -> dict[str, Fields]:
    package = types.ModuleType(_PLAIN_PACKAGE)
    package.__path__ = sys.modules[__package__].__path__
    sys.modules[_PLAIN_PACKAGE] = package
    for name in ("base", "record"):
        module = types.ModuleType(f"{_PLAIN_PACKAGE}.{name}")
        vars(module).update(_PLAIN_BASE)
        sys.modules[module.__name__] = module
    importlib.import_module(f"{_PLAIN_PACKAGE}.root")
    sections: dict[str, Fields] = {}
    # They must not stay: `inspect`, and so pydantic, finds a module by its file.
    for name in [name for name in list(sys.modules) if name.startswith(_PLAIN_PACKAGE)]:
        for value in vars(sys.modules.pop(name)).values():
            if isinstance(value, type) and PlainSection in value.__mro__:
                sections[value.__name__] = fields_of(value)
    return sections


SECTIONS = _plain_sections()
"""The fields of each section, by the name of its class."""
FIELDS = FieldTable(SECTIONS["EnvironmentConfig"])


def with_own_fields_renamed(values: dict[str, Any]) -> dict[str, Any]:
    """Return a stored record's values, with `own_params` for a subclass's own field named `params`, and so on.

    A subclass could once have such a field. Its record is of a format that lacked ours, or says that ours was
    not recorded.
    """
    version = values.get("schema_version")
    if version not in (1, 2):
        return values
    not_recorded = values.get("not_recorded")
    renamed = {}
    for name, value in values.items():
        field = FIELDS.top.get(name)
        is_later = field is not None and field.since > 1 and field.kind.is_significant and value is not None
        lacks_ours = field is not None and (
            field.since > version or (isinstance(not_recorded, list) and name in not_recorded)
        )
        renamed[f"own_{name}" if is_later and lacks_ours else name] = value
    return renamed

"""Writing a record."""

import json
from typing import Any

from .._sections.root import EnvironmentConfig
from .._system.errors import NshenvError
from .._system.files import PathLike, write_atomically
from .._system.text import encodable


def _indented(value: Any) -> str:
    return json.dumps(value, indent=1).replace("\n", "\n ")


def _line_per_package(packages: dict[str, dict[str, Any]]) -> str:
    lines = []
    for name, fields in packages.items():
        present = {field: value for field, value in fields.items() if value is not None}
        lines.append(f"  {json.dumps(name)}: {json.dumps(present, separators=(',', ':'))}")
    return "{\n" + ",\n".join(lines) + "\n }"


def to_json(record: EnvironmentConfig) -> str:
    """JSON in ASCII, with a line per package and no nulls in it, so that it stays small and suits grep."""
    try:
        fields = encodable(record.model_dump(mode="json", by_alias=True))
    except ValueError:
        # pydantic cannot write a key that holds a byte which is not UTF-8.
        mended = type(record).model_validate(encodable(record.model_dump(by_alias=True)))
        fields = mended.model_dump(mode="json", by_alias=True)
    lines = (
        f" {json.dumps(name)}: "
        + (_line_per_package if name == "python_packages" and value else _indented)(value)
        for name, value in fields.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


def save(record: EnvironmentConfig, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a record as JSON. The file appears whole or not at all, and its folder is created."""
    if not isinstance(record, EnvironmentConfig):
        raise NshenvError(f"save takes an EnvironmentConfig and then a path, not a {type(record).__name__}")
    write_atomically(path, to_json(record).encode(), overwrite=overwrite)

"""Reading what a watch recorded, from a record that may have had none."""

from typing import Any

from .._sections.root import EnvironmentConfig


def run_field(record: EnvironmentConfig, name: str) -> Any:
    """Return a field of a record's `run`; None if the run was not watched."""
    run = record.run
    return None if run is None else getattr(run, name)

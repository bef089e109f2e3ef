"""What to read of this environment, so that it can be compared with a record or a lock."""

from collections.abc import Iterable
from typing import Any

from .._probes.inputs import RecordedInputs
from .._sections.root import EnvironmentConfig


def options_for(input_names: Iterable[str], has_builds: bool) -> dict[str, Any]:
    """Return the options of a capture that reads these inputs again, and the builds if the other side has them."""
    inputs = RecordedInputs(dict.fromkeys(input_names))
    return {**({"inputs": inputs} if inputs else {}), **({"builds": True} if has_builds else {})}


def options_to_match(record: EnvironmentConfig) -> dict[str, Any]:
    """Return the options of a capture that covers what a record does."""
    has_builds = any(package.build for package in (record.python_packages or {}).values())
    return options_for(record.inputs or (), has_builds)

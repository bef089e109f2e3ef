"""Command lines."""

import os
from collections.abc import Sequence


def is_nshenv_command(argv: Sequence[str]) -> bool:
    """Return whether a record's `argv` is that of nshenv's own command line, and so of no run."""
    return os.path.basename(argv[0]) == "nshenv" or list(argv[:2]) == ["-m", "nshenv"]

"""The commands for jobs on a cluster."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def resume(
    folder: Annotated[Path, Argument(metavar="DIR", help="The checkpoints' folder, or the run's root.")],
    pipeline_stages: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Number of pp<k> folders; by default the most that any has."),
    ] = None,
) -> None:
    """Print the newest complete checkpoint. Exits 1 if there is none yet, 2 if it is unclear which is newest."""
    from ..cluster import resolve_resume_path

    path = resolve_resume_path(folder, pipeline_stages=pipeline_stages)
    if path is None:
        raise Exit(1)
    sys.stdout.buffer.write(os.fsencode(path) + b"\n")
